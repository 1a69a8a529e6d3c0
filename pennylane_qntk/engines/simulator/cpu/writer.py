"""Lays primitives and measurements out as rows of the kernels' tables."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pennylane_qntk.circuits.gates import Gate
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import objects_of
from pennylane_qntk.circuits.unitaries import is_unitary
from pennylane_qntk.engines.simulator.cpu import tables as t
from pennylane_qntk.engines.simulator.cpu.frame import Frame
from pennylane_qntk.engines.simulator.cpu.spread import Trade
from pennylane_qntk.engines.simulator.density import columns
from pennylane_qntk.engines.simulator.lowering import (
    Flip,
    Matrix,
    Phase,
    Primitive,
    Wire,
    trained,
)
from pennylane_qntk.engines.simulator.observables import terms_of
from pennylane_qntk.support.arrays import Array

# Undoing channels magnifies rounding errors. Beyond this factor, the state is restored from a backup.
_MAX_GROWTH = 1e3
_ROUNDING = 1e-16
_ONE_AXIS = {t.X: t.ABOUT_X, t.Y: t.ABOUT_Y}


class Writer:
    """Follows the frame through a circuit, appending rows to the tables."""

    def __init__(self, one: int) -> None:
        self.one, self.frame = one, Frame()
        self.masks: list[int] = []
        self.passes: list[tuple[int, ...]] = []
        self.operations: list[tuple[int, ...]] = []
        self.factors: list[tuple[int, int, float]] = []
        self.entries: list[Array] = []
        self.entry_count = self.backups = 0
        self._rewinds = False
        self._growth = 1.0

    def prepare(self, initial: Gate | None, is_mixed: bool, is_trained: bool) -> Array:
        if initial is None:
            return np.array([(0, self.one, self.one, 1)], t.AMPLITUDE)
        self._rewinds, wires = is_trained, list(initial.op.wires)
        self.frame.include(wires[::-1] + columns(wires)[::-1] * is_mixed)
        parts = [
            (index, *self._scaled(part, unit))
            for index, value in enumerate(objects_of(initial.parameters[0]))
            for unit, part in ((1, value.real), (1j, value.imag))
            if type(part) is Real or part
        ]
        indices, nodes, scales = map(np.array, zip(*parts, strict=True))
        addresses = self.frame.offsets(wires)[indices]
        if not is_mixed:
            return _table(t.AMPLITUDE, addresses, nodes, self.one, scales)
        pairs = (addresses[:, None] ^ self.frame.offsets(columns(wires))[indices]).ravel()
        return _table(
            t.AMPLITUDE,
            pairs,
            nodes.repeat(len(nodes)),
            np.tile(nodes, len(nodes)),
            np.outer(scales, scales.conj()).ravel(),
        )

    def add_pass(self, primitives: Sequence[Primitive]) -> None:
        body = list(itertools.dropwhile(lambda primitive: primitive.only_flips, primitives))
        for primitive in primitives[: len(primitives) - len(body)]:
            for step in primitive.steps:
                self._add(step, ())
        outside = self.frame.masks.keys() - {wire for primitive in body for wire in primitive.wires}
        blocks = self._span(self.frame.masks.keys() - outside)
        first = len(self.operations)
        for primitive in body:
            for step in primitive.steps:
                self._add(step, outside)
        self.passes.append((first, len(self.operations), *blocks))

    def observe(
        self, measurements: Sequence[tuple[Any, range]], is_mixed: bool
    ) -> tuple[Array, Array, Array]:
        outcomes, terms, signs = [], [], []
        term_count = sign_count = 0
        for measurement, nodes in measurements:
            found = terms_of(measurement, self.frame, is_mixed)
            span = self._store(found.span)
            outcomes.append(_table(t.OUTCOME, nodes, *_ranges(found.term_counts, term_count)))
            terms.append(
                _table(
                    t.TERM,
                    found.left,
                    found.right,
                    *span,
                    *_ranges(found.sign_counts, sign_count),
                    found.lane_flips,
                    found.lane_signs,
                )
            )
            signs.append(_table(t.SIGN, found.sign_masks, found.sign_values))
            term_count, sign_count = term_count + len(terms[-1]), sign_count + len(signs[-1])
        return join(outcomes, t.OUTCOME), join(terms, t.TERM), join(signs, t.SIGN)

    def _add(self, step: Any, outside: Collection[Wire]) -> None:
        frame = self.frame
        if type(step) is Trade:
            frame.include([step.entering])
            flip, span = frame.masks[step.entering], self._span({*outside, step.entering})
            self.operations.append(
                (t.TRADE, frame.origin, flip, *span, 0, 0, frame.lanes[step.leaving], 0, 0)
            )
            return frame.trade(*step)
        controls = frame.open_controls(step.controls)
        if controls is None:
            return
        if type(step) is Flip:
            return frame.flip(step.target, controls)
        targets = [] if type(step) is Phase else step.targets if type(step) is Matrix else [step.target]
        frame.include(targets)
        start, span = (
            frame.address(controls),
            self._span({*outside, *targets, *(wire for wire, _ in controls)}),
        )
        if type(step) is Matrix:
            return self._add_matrix(step, start, span, outside)
        first = len(self.factors)
        self.factors += [
            (factor.axis, *self._scaled(factor.angle, factor.scale / 2)) for factor in step.factors
        ]
        axes = {factor.axis for factor in step.factors}
        kind = _ONE_AXIS.get(axes.pop(), t.ROTATE) if len(axes) == 1 else t.ROTATE
        kind = kind if targets else t.PHASE
        flip = frame.masks[targets[0]] if targets else 0
        self.operations.append(
            (kind, start, flip, *span, first, len(self.factors), 0, 0, trained(step.factors))
        )
        self._rewinds |= trained(step.factors)

    def _add_matrix(self, step: Matrix, start: int, span: tuple[int, int], outside: Collection[Wire]) -> None:
        inverse = step.entries.conj().T
        if self._rewinds and not is_unitary(step.entries, 1e-12):
            self._growth /= max(np.linalg.svdvals(step.entries)[-1], 1e-300)
            if self._growth < _MAX_GROWTH:
                inverse = np.linalg.inv(step.entries)
            else:
                self.operations.append(
                    (t.SAVE, self.frame.origin, self.backups, *self._span(outside), 0, 0, 0, 0, 0)
                )
                self.backups, self._growth, inverse = self.backups + 1, 1.0, 0 * inverse
        bounds = [self.entry_count]
        for matrix in (step.entries, inverse):
            found = np.nonzero(np.abs(matrix) > _ROUNDING)
            self.entries.append(_table(t.ENTRY, *found, matrix[found]))
            bounds.append(bounds[-1] + len(found[0]))
        first, stop, self.entry_count = bounds
        self.operations.append(
            (t.MATRIX, start, len(inverse), *span, first, stop, len(self.masks), self.entry_count, 0)
        )
        self.masks += self.frame.offsets(step.targets).tolist()

    def _scaled(self, value: Any, scale: Any) -> tuple[int, Any]:
        return (value.node, scale) if type(value) is Real else (self.one, scale * value)

    def _span(self, without: Collection[Wire]) -> tuple[int, int]:
        return self._store(self.frame.span(without))

    def _store(self, generators: Sequence[int]) -> tuple[int, int]:
        start = len(self.masks)
        self.masks += [*generators, 0]  # the last step of a Gray-code loop reads one past the end
        return start, len(generators)


def _ranges(counts: Any, start: int) -> tuple[Array, Array]:
    stops = start + np.cumsum(counts, dtype=np.int64)
    return stops - counts, stops


def _table(dtype: Any, *columns: Any) -> Array:
    table = np.empty(len(columns[0]), dtype)
    for name, column in zip(dtype.names, columns, strict=True):
        table[name] = column
    return table


def join(tables: Sequence[Array], dtype: Any) -> Array:
    # The view restores the very dtype object, by which Numba recognises a type quickly.
    return np.concatenate([np.empty(0, dtype), *tables]).view(dtype)
