"""The runs of the simulator that a circuit needs, and the tables that describe each."""

from collections.abc import Sequence
from typing import Any

import pennylane as qp

from pennylane_qntk.circuits.amplitudes import Amplitudes
from pennylane_qntk.circuits.gates import Gate, expand
from pennylane_qntk.circuits.program import Circuit
from pennylane_qntk.circuits.whole_state import Density
from pennylane_qntk.engines.simulator.cones import Cone, Cones, Measured, PauliSum, as_pauli_sum
from pennylane_qntk.engines.simulator.cpu.ordering import in_passes
from pennylane_qntk.engines.simulator.cpu.spread import LANE_WIRES, with_trades
from pennylane_qntk.engines.simulator.cpu.tables import Tables
from pennylane_qntk.engines.simulator.cpu.writer import Writer
from pennylane_qntk.engines.simulator.density import columns, doubled
from pennylane_qntk.engines.simulator.lowering import Lowering, is_native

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

    def tables(self, spread: bool) -> Tables:
        """Lay the simulation out, with one sample to a tile if `spread` and if that is possible."""
        primitives, wires, is_mixed = self.cone
        writer, width = Writer(self.initial, is_mixed, self.one), BLOCK_WIRES
        if is_mixed:
            primitives, wires = list(map(doubled, primitives)), wires + columns(wires)
        if spread and self.can_spread:
            width += LANE_WIRES
            ordered = [primitive for group in in_passes(primitives, (), width) for primitive in group]
            lanes, primitives = with_trades(ordered, wires)
            writer.frame.lanes = {wire: 1 << k for k, wire in enumerate(lanes)}
        for group in in_passes(primitives, [*writer.frame.masks, *writer.frame.lanes], width):
            writer.add_pass(group)
        writer.frame.include(wire for wire in wires if wire not in writer.frame.lanes)
        return writer.finish(self.measurements)


def simulations(circuit: Circuit, one: int) -> list[Simulation]:
    """Return a simulation for each basis and light cone of a circuit."""
    gates = circuit.gates
    initial = gates[0] if gates and isinstance(gates[0].op, qp.StatePrep) else None
    shared = [(as_pauli_sum(m), nodes) for m, nodes in circuit.measurements if not _changes_basis(m)]
    bases: list[tuple[list[Gate], list[Measured]]] = [([], shared)] * bool(shared) + [
        (expand(m.diagonalizing_gates(), is_native), [(m, nodes)])
        for m, nodes in circuit.measurements
        if _changes_basis(m)
    ]
    runs = []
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
        runs += [Simulation(initial, cone, measured, one) for cone, measured in parts]
    return runs


def _changes_basis(measurement: Any) -> bool:
    return isinstance(measurement, qp.measurements.ProbabilityMP) and measurement.obs is not None
