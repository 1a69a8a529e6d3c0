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
    """A gate acts on the rows, and its complex conjugate on the columns. A channel acts on both at once."""
    steps: list[Any] = []
    for step in primitive.steps:
        if type(step) is Channel:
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
    factors = [
        factor if factor.axis == Y else factor._replace(scale=-factor.scale) for factor in step.factors
    ]
    return (
        Phase(controls, factors) if type(step) is Phase else Rotation(Column(step.target), controls, factors)
    )
