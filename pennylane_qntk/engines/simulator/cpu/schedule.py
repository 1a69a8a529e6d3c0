"""The runs of the simulator that a circuit needs, and the tables that describe each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.amplitudes import Amplitudes
from pennylane_qntk.circuits.gates import Gate, expand
from pennylane_qntk.circuits.parameters import trains
from pennylane_qntk.circuits.program import Circuit
from pennylane_qntk.circuits.whole_state import Density
from pennylane_qntk.engines.simulator.cones import Cone, Cones, Measured
from pennylane_qntk.engines.simulator.cpu import tables as t
from pennylane_qntk.engines.simulator.cpu.ordering import in_passes
from pennylane_qntk.engines.simulator.cpu.spread import LANE_WIRES, with_trades
from pennylane_qntk.engines.simulator.cpu.writer import Writer, join
from pennylane_qntk.engines.simulator.density import columns, doubled
from pennylane_qntk.engines.simulator.lowering import Lowering, is_native
from pennylane_qntk.engines.simulator.observables import PauliSum, as_pauli_sum

# A block of the state and of its gradient, 2 ** 8 amplitudes each, is about the size of an L1 cache.
BLOCK_WIRES = 8
_FEWEST_SPREAD_WIRES = 8


class Simulation:
    """Some measurements and their light cone. Cheap to make, so its size can be checked first."""

    def __init__(self, initial: Gate | None, cone: Cone, measurements: Sequence[Measured], one: int) -> None:
        self.initial, self.cone, self.measurements, self.one = initial, cone, measurements, one
        widest = max((len(primitive.wires) for primitive in cone.primitives), default=0)
        self.can_spread = (
            initial is None
            and not cone.is_mixed
            and len(cone.wires) >= max(_FEWEST_SPREAD_WIRES, widest + LANE_WIRES)
            and all(type(measurement) is PauliSum for measurement, _ in measurements)
        )

    def tables(self, spread: bool) -> t.Tables:
        primitives, wires, is_mixed = self.cone
        writer, width, spread = Writer(self.one), BLOCK_WIRES, spread and self.can_spread
        trains_initial = bool(self.initial and trains(self.initial.parameters))
        amplitudes = writer.prepare(self.initial, is_mixed, trains_initial)
        if is_mixed:
            primitives, wires = list(map(doubled, primitives)), wires + columns(wires)
        if spread:
            width += LANE_WIRES
            lanes, primitives = with_trades(
                [p for own in in_passes(primitives, (), width) for p in own], wires
            )
            writer.frame.lanes = {wire: 1 << k for k, wire in enumerate(lanes)}
        for own in in_passes(primitives, [*writer.frame.masks, *writer.frame.lanes], width):
            writer.add_pass(own)
        writer.frame.include(wire for wire in wires if wire not in writer.frame.lanes)
        outcomes, terms, signs = writer.observe(self.measurements, is_mixed)
        operations = np.array(writer.operations, t.OPERATION)
        first_trained = next(iter(np.flatnonzero(operations["trains"])), len(operations))
        return t.Tables(
            1 << len(writer.frame.masks),
            int(operations["flip"][operations["kind"] == t.MATRIX].max(initial=0)),
            -1 if trains_initial else int(first_trained),
            writer.backups,
            spread,
            np.array(writer.masks, np.int64),
            np.array(writer.passes, t.PASS),
            operations,
            np.array(writer.factors, t.FACTOR),
            join(writer.entries, t.ENTRY),
            amplitudes,
            outcomes,
            terms,
            signs,
        )


def simulations(circuit: Circuit, one: int) -> list[Simulation]:
    gates = circuit.gates
    initial = gates[0] if gates and isinstance(gates[0].op, qp.StatePrep) else None
    shared = [(as_pauli_sum(m), nodes) for m, nodes in circuit.measurements if not _has_own_basis(m)]
    bases: list[tuple[list[Gate], list[Measured]]] = [([], shared)] * bool(shared) + [
        (expand(m.diagonalizing_gates(), is_native), [(m, nodes)])
        for m, nodes in circuit.measurements
        if _has_own_basis(m)
    ]
    found = []
    for rotations, measurements in bases:
        lowering = Lowering()
        for gate in [*gates[initial is not None :], *rotations]:
            lowering.add(gate)
        primitives = lowering.finish()
        cones = Cones(primitives, list(initial.op.wires) if initial else [])
        first = measurements[0][0]
        if type(first) is Amplitudes:
            parts: Any = [(cones.holding([lowering.global_phase(), *primitives], first.wires), measurements)]
        elif type(first) is Density:
            parts = [(cones.holding(primitives, first.wires)._replace(is_mixed=True), measurements)]
        else:
            parts = cones.split(measurements)
        found += [Simulation(initial, cone, own, one) for cone, own in parts]
    return found


def _has_own_basis(measurement: Any) -> bool:
    return isinstance(measurement, qp.measurements.ProbabilityMP) and measurement.obs is not None
