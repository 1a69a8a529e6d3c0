"""One circuit as a function of a flat vector of parameters, and the evaluations its derivatives need."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from scipy.sparse import csr_array

from pennylane_qntk.circuits.amplitudes import Amplitudes
from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.parameters import in_numpy, trains, varies
from pennylane_qntk.circuits.program import Circuit
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import objects_of
from pennylane_qntk.engines.shifts.bases import Basis
from pennylane_qntk.engines.shifts.rules import AMPLITUDE_RULE, Move, Rule, rules, stencil
from pennylane_qntk.engines.shifts.sampler import Experiment
from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.support.arrays import Array

# Up to here, a shifted angle is right to 1e-9.
_LARGEST_SHIFTED = 1e7


class Design(NamedTuple):
    """The `moves` to evaluate, and the matrix from their results to the value and its derivatives."""

    moves: list[Move]
    combination: Any


class ShiftedCircuit:
    """A circuit as a function of one flat vector, which holds the entries of all gates that vary.

    Entry ``k`` is ``scales[k]`` times the value of node ``nodes[k]``. Those in `trained` have derivatives.
    """

    def __init__(self, circuit: Circuit, one: int, defers: bool = False) -> None:
        self._shots = circuit.shots
        self.measurements = [measurement for measurement, _ in circuit.measurements]
        self._kept_amplitudes = None
        if type(self.measurements[0]) is Amplitudes:
            self._kept_amplitudes = self.measurements[0].indices
            self.measurements = [qp.measurements.StateMP(wires=self.measurements[0].wires)]
        self.outcome_counts = [len(nodes) for _, nodes in circuit.measurements]
        # Each gate, with the place of each of its parameters and whether that is complex.
        self._gates: list[tuple[Any, list[tuple[Block, bool]]]] = []
        self._rules: dict[int, Rule] = {}
        self._trained_state: slice | None = None
        parts: list[Any] = []
        for op, parameters in circuit.gates:
            if not varies(parameters):
                rebind = varies(op) or isinstance(op, qp.QubitUnitary)
                self._gates.append((bind(op, parameters) if rebind else in_numpy(op), []))
                continue
            slots = []
            for position, value in enumerate(parameters):
                start, is_complex = len(parts), np.iscomplexobj(value)
                for entry in objects_of(value).flat:
                    parts += [entry.real, entry.imag] if is_complex else [entry]
                slots.append((Block(start, np.shape(value) + (2,) * is_complex), is_complex))
                if not trains(value):
                    continue
                if isinstance(op, qp.StatePrep):
                    self._trained_state, rule = slice(start, len(parts)), AMPLITUDE_RULE
                else:
                    rule = rules(op, self._kept_amplitudes is not None, defers)[position]
                self._rules |= {k: rule for k in range(start, len(parts)) if trains(parts[k])}
            self._gates.append((op, slots))
        self.nodes = np.array([part.node if type(part) is Real else one for part in parts], np.int64)
        self.scales = np.array([1.0 if type(part) is Real else part for part in parts], float)
        self.trained = np.array(list(self._rules), np.int64)
        self.example = [op for op, _ in self._gates]
        self.design = functools.cache(self._design)
        self.wires = {wire for item in (*self.example, *self.measurements) for wire in item.wires}

    def experiment(self, basis: Basis) -> Experiment:
        """Return the circuit followed by the change to `basis`."""

        def operations(parameters: Array) -> list[Any]:
            bound = [
                bind(op, [_cut(parameters, *slot) for slot in slots]) if slots else op
                for op, slots in self._gates
            ]
            return bound + basis.rotations

        varying = [op for op, slots in self._gates if slots]
        broadcasts = (
            bool(varying)
            and all(op.name in qp.ops.qubit.attributes.supports_broadcasting for op in varying)
            and not any(isinstance(op, qp.ops.MidMeasure) for op in self.example)
        )
        example, shots = self.example + basis.rotations, self._shots.total_shots
        return Experiment(
            operations, len(self.nodes), basis.wires, shots, example, broadcasts, basis.mid_circuit
        )

    def evaluations(self, order: int) -> int:
        """Count the evaluations for one sample. At second order this is a bound, quick at any size."""
        first = sum(map(len, self._rules.values()))
        if order < 2 or first < 200:
            return len(self.design(order).moves)
        return 1 + first + first * (first + 1) // 2

    def _design(self, order: int) -> Design:
        first_order = list(self._rules.values())
        derivatives = [
            parameters
            for degree in range(order + 1)
            for parameters in itertools.combinations_with_replacement(range(len(first_order)), degree)
        ]
        columns: dict[Move, int] = {}
        entries = [
            (coefficient, row, columns.setdefault(move, len(columns)))
            for row, parameters in enumerate(derivatives)
            for move, coefficient in stencil(parameters, first_order).items()
        ]
        coefficients, *places = zip(*entries, strict=True)
        shape = (len(derivatives), len(columns))
        return Design(list(columns), csr_array((coefficients, places), shape=shape))

    def points(self, parameters: Array, order: int) -> tuple[Array, Array]:
        """Return each sample's parameters at each move, and the factor by which to scale each result."""
        moves = self.design(order).moves
        if len(moves) > 1 and (largest := abs(parameters[:, self.trained]).max()) > _LARGEST_SHIFTED:
            raise Refused(
                f"A trained angle reaches {largest:.3g}, so rounding would swallow the shifts that give its "
                "derivative on a device. Rescale the data, or take the angle modulo 4 pi."
            )
        points = np.repeat(parameters[:, None], len(moves), axis=1)
        for column, move in enumerate(moves):
            for k, multiplier, shift in move:
                points[:, column, self.trained[k]] = multiplier * parameters[:, self.trained[k]] + shift
        points = points.reshape(len(parameters) * len(moves), -1)
        if self._trained_state is None:
            return points, np.ones(len(points))
        amplitudes = points[:, self._trained_state]
        norms = np.linalg.norm(amplitudes, axis=1)
        amplitudes /= norms[:, None]  # a device prepares unit vectors only
        return points, norms**2 if self._kept_amplitudes is None else norms

    def outcomes_in(self, results: Array) -> Array:
        """Return the outcomes in rows of a device's flattened results."""
        if self._kept_amplitudes is None:
            return results.real
        return np.ascontiguousarray(results[:, self._kept_amplitudes], complex).view(float)


def _cut(parameters: Array, block: Block, is_complex: bool) -> Any:
    values = block.cut(parameters)
    return values[..., 0] + 1j * values[..., 1] if is_complex else values


def bind(op: Any, parameters: Any) -> Any:
    """Return `op` with other `parameters`, which may be symbols."""
    if isinstance(op, qp.StatePrep):
        # Devices decompose the two classes differently, and so give them different noise.
        kind = qp.AmplitudeEmbedding if isinstance(op, qp.AmplitudeEmbedding) else qp.StatePrep
        return kind(parameters[0], op.wires, validate_norm=False)
    if isinstance(op, qp.ops.Conditional):
        return qp.ops.Conditional(op.meas_val, bind(op.base, parameters))
    return qp.pytrees.unflatten(parameters, qp.pytrees.flatten(op)[1])
