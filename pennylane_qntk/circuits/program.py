"""What an engine runs: circuits whose parameters and outcomes are nodes of one graph."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.amplitudes import Amplitudes
from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.circuits.gates import Gate, has_coefficient
from pennylane_qntk.circuits.graph import Arithmetic, Graph
from pennylane_qntk.circuits.parameters import peek, settled, trains, varies
from pennylane_qntk.circuits.readout import Readout, assemble
from pennylane_qntk.circuits.scalar_functions import ADD, MULTIPLY
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import Traced, nodes_in, objects_of, real_parts, wrap
from pennylane_qntk.circuits.unitaries import as_rotations
from pennylane_qntk.circuits.whole_state import Density
from pennylane_qntk.support.arrays import Array, to_numpy


class Draft(NamedTuple):
    """One tape after decomposition, with parameters of any kind."""

    gates: list[Gate]
    readouts: list[Readout]
    shots: Any


class Circuit(NamedTuple):
    """One tape as an engine takes it.

    Each parameter is a float, a `Real`, or an array of plain or traced numbers. A measurement is an
    expectation of a fixed observable, probabilities or `Amplitudes`, with the nodes it fills.
    """

    gates: list[Gate]
    measurements: list[tuple[Any, range]]
    shots: Any


class Signature(NamedTuple):
    """One sample's output: `shape` is ``()`` or ``(d,)``. It takes `width` real numbers."""

    shape: tuple[int, ...]
    is_complex: bool
    width: int


@dataclass(eq=False)
class Program:
    """A circuit read once, for every sample and all weights that satisfy its guards."""

    circuits: list[Circuit]
    arithmetic: Arithmetic
    variables: range
    one: int
    outputs: Array
    signature: Signature
    guard_nodes: Array
    guard_values: Array
    pins_weights: bool
    engines: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        code, _, _, _, slope_a, slope_b = self.arithmetic.late.T
        scales = (code == MULTIPLY) & ((slope_a < 0) | (slope_b < 0))
        # If so, cotangents reach the outcomes before any circuit has run.
        self.linear_readout = bool(np.all((code == ADD) | scales))

    @functools.cached_property
    def angle_nodes(self) -> Array:
        """The nodes that gates take as parameters, and the constant one, in ascending order."""
        return np.unique([self.one, *_parameter_nodes(self.circuits)])

    @functools.cached_property
    def outcome_nodes(self) -> Array:
        """The nodes that measurements fill, circuit by circuit."""
        return np.array(
            [node for c in self.circuits for _, nodes in c.measurements for node in nodes], np.int64
        )


def build_program(
    graph: Graph, drafts: Sequence[Draft], combine: Callable[[Any], Any], bare: bool, batch: int | None
) -> Program:
    """Finish a trace. `combine` maps the tapes' results to the circuit's, a `bare` measurement or several."""
    circuits, results = [], []
    for draft in drafts:
        gates = [part for gate in draft.gates for part in _final_gates(gate, graph)]
        circuit = Circuit(gates, [], draft.shots)

        def measure(measurement: Any, circuit: Circuit = circuit) -> Any:
            scalar = isinstance(measurement, qp.measurements.ExpectationMP)
            nodes = graph.outcomes(1 if scalar else _outcome_count(measurement))
            circuit.measurements.append((measurement, nodes))
            return Real(graph, nodes[0]) if scalar else real_array(graph, nodes)

        measured = [
            assemble(readout._replace(parameters=tuple(map(_number, readout.parameters))), measure)
            for readout in draft.readouts
        ]
        results.append(measured[0] if len(measured) == 1 else tuple(measured))
        if circuit.measurements:
            circuits.append(circuit)
    parts = list(_result_arrays(combine(tuple(results))))
    entries = np.concatenate([part.reshape(batch or 1, -1) for part in parts], axis=1).ravel()
    is_complex = any(isinstance(entry, complex) for entry in entries)
    reals = map(_real, real_parts(entries) if is_complex else entries)
    outputs = [real.node if type(real) is Real else graph.constant(real) for real in reals]
    graph.require_generic()
    if graph.failure:
        raise graph.failure
    arithmetic = graph.finish([*outputs, *_parameter_nodes(circuits)])
    return Program(
        circuits,
        arithmetic,
        range(graph.first_variable, graph.leaves),
        graph.one,
        np.array(outputs, np.int64),
        Signature(() if bare and parts[0].ndim == 0 else (len(entries),), is_complex, len(outputs)),
        np.array(list(graph.guards), np.int64),
        np.array(list(graph.guards.values()), np.float64),
        graph.leaves - 1 in graph.guards,
    )


def _outcome_count(measurement: Any) -> int:
    if type(measurement) is Amplitudes:
        return 2 * len(measurement.indices)
    if type(measurement) is Density:
        return 4 ** len(measurement.wires)
    return 2 ** len(measurement.mv if isinstance(measurement.mv, list) else measurement.wires)


def real_array(graph: Graph, nodes: range) -> Any:
    """Return `nodes` as a traced vector."""
    return wrap(np.fromiter((Real(graph, node) for node in nodes), object, len(nodes)))


def _final_gates(gate: Gate, graph: Graph) -> list[Gate]:
    """Return `gate` with the parameters that a `Circuit` holds. A trained matrix becomes rotations."""
    op = gate.op
    parameters = tuple(map(_number, gate.parameters))
    if any(isinstance(value, Traced) and value.graph is not graph for value in parameters):
        raise Untraceable("a traced value was kept from an earlier call")
    if isinstance(op, qp.QubitUnitary) and varies(parameters):
        if not trains(parameters):
            graph.pin_leaves(graph.first_variable)
            return [Gate(op, (peek(parameters[0]),))]
        return as_rotations(Gate(op, parameters), graph)
    if not varies(op) and has_coefficient(op):
        return [Gate(op, parameters)]
    return [Gate(op, tuple(value if np.ndim(value) else _real(value) for value in parameters))]


def _number(value: Any) -> Any:
    """Return a parameter as a traced value, or as dense NumPy numbers that no one else holds."""
    value = settled(value)
    if type(value) is float or isinstance(value, Traced):
        return value
    if hasattr(value, "toarray"):
        return value.toarray().squeeze()
    return np.array(to_numpy(value, "a gate parameter"))[()]


def _real(value: Any) -> Any:
    if type(value) is Real:
        return value
    if isinstance(value.imag, Traced) or value.imag:
        raise Untraceable(f"the complex number {value} stands where a real one must")
    return value.real if type(value.real) is Real else float(value.real)


def _parameter_nodes(circuits: Sequence[Circuit]) -> Iterator[int]:
    for value in (value for circuit in circuits for gate in circuit.gates for value in gate.parameters):
        if type(value) is Real:
            yield value.node
        elif isinstance(value, Traced):
            yield from nodes_in(value)


def _result_arrays(result: Any) -> Iterator[Array]:
    if type(result) in (list, tuple):
        for item in result:
            yield from _result_arrays(item)
    else:
        yield objects_of(result)
