"""A density matrix as the state of twice as many wires: one copy for its rows, one for its columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.engines.simulator.cpu.tables import Y
from pennylane_qntk.engines.simulator.lowering import (
    Channel,
    Controls,
    Flip,
    Matrix,
    Phase,
    Primitive,
    Rotation,
    Wire,
)


class Column(NamedTuple):
    """The copy of `wire` that indexes columns. The marker keeps it apart from a wire named by a tuple."""

    wire: Wire
    marker: object = Ellipsis


def columns(wires: Sequence[Wire]) -> list[Wire]:
    return [Column(wire) for wire in wires]


def doubled(primitive: Primitive) -> Primitive:
    """Return `primitive` on a density matrix: a gate on the rows and its conjugate on the columns."""
    steps: list[Any] = []
    for step in primitive.steps:
        if type(step) is Channel:  # acts on both at once
            both = sum(np.kron(kraus, kraus.conj()) for kraus in step.operators)
            steps.append(Matrix([*step.targets, *columns(step.targets)], (), both))
        else:
            steps += [step, _conjugate(step)]
    changes, reads = ([*wires, *columns(wires)] for wires in (primitive.changes, primitive.reads))
    return Primitive(changes, reads, steps)


def _conjugate(step: Any) -> Any:
    controls: Controls = tuple((Column(wire), value) for wire, value in step.controls)
    if type(step) is Flip:
        return Flip(Column(step.target), controls)
    if type(step) is Matrix:
        return Matrix(columns(step.targets), controls, step.entries.conj())
    factors = [f if f.axis == Y else f._replace(scale=-f.scale) for f in step.factors]
    if type(step) is Phase:
        return Phase(controls, factors)
    return Rotation(Column(step.target), controls, factors)
