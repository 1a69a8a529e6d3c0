"""Lays primitives and measurements out as rows of the tables that the compiled loops read."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pennylane_qntk.circuits.gates import Gate
from pennylane_qntk.circuits.parameters import trains
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import objects_of
from pennylane_qntk.circuits.unitaries import is_unitary
from pennylane_qntk.engines.simulator.cpu import tables
from pennylane_qntk.engines.simulator.cpu.frame import Frame
from pennylane_qntk.engines.simulator.cpu.spread import Trade
from pennylane_qntk.engines.simulator.cpu.terms import terms_of
from pennylane_qntk.engines.simulator.density import columns
from pennylane_qntk.engines.simulator.lowering import Flip, Matrix, Phase, Primitive, Wire, trained
from pennylane_qntk.support.arrays import Array

# Undoing channels magnifies rounding errors. Beyond this factor, the state is restored from a backup.
_MAX_GROWTH = 1e3
_ROUNDING = 1e-16
_ONE_AXIS = {tables.X: tables.ABOUT_X, tables.Y: tables.ABOUT_Y}


class Writer:
    """Follows the frame through a circuit, appending rows to the tables."""

    def __init__(self, initial: Gate | None, is_mixed: bool, one: int) -> None:
        self.frame, self._is_mixed, self._one = Frame(), is_mixed, one
        self._masks: list[int] = []
        self._passes: list[tuple[int, ...]] = []
        self._operations: list[tuple[int, ...]] = []
        self._factors: list[tuple[int, int, float]] = []
        self._entries: list[Array] = []
        self._entry_count = self._backups = 0
        # The backward pass undoes every operation after the first that trains.
        self._rewinds = self._trains_initial = bool(initial and trains(initial.parameters))
        self._growth = 1.0
        self._amplitudes = self._prepare(initial)

    def _prepare(self, initial: Gate | None) -> Array:
        """Return the table of the initial amplitudes."""
        if initial is None:
            return np.array([(0, self._one, self._one, 1)], tables.AMPLITUDE)
        wires = list(initial.op.wires)
        self.frame.include(wires[::-1] + columns(wires)[::-1] * self._is_mixed)
        parts = [
            (index, *self._scaled(part, unit))
            for index, value in enumerate(objects_of(initial.parameters[0]))
            for unit, part in ((1, value.real), (1j, value.imag))
            if type(part) is Real or part
        ]
        indices, nodes, scales = map(np.array, zip(*parts, strict=True))
        addresses = self.frame.offsets(wires)[indices]
        if not self._is_mixed:
            return _table(tables.AMPLITUDE, addresses, nodes, self._one, scales)
        pairs = (addresses[:, None] ^ self.frame.offsets(columns(wires))[indices]).ravel()
        rows, others = nodes.repeat(len(nodes)), np.tile(nodes, len(nodes))
        return _table(tables.AMPLITUDE, pairs, rows, others, np.outer(scales, scales.conj()).ravel())

    def add_pass(self, primitives: Sequence[Primitive]) -> None:
        """Append primitives that run together on each block of the state."""
        body = list(itertools.dropwhile(lambda primitive: primitive.only_flips, primitives))
        for primitive in primitives[: len(primitives) - len(body)]:
            for step in primitive.steps:
                self._add(step, ())
        outside = self.frame.masks.keys() - {wire for primitive in body for wire in primitive.wires}
        blocks = self._span(self.frame.masks.keys() - outside)
        first = len(self._operations)
        for primitive in body:
            for step in primitive.steps:
                self._add(step, outside)
        self._passes.append((first, len(self._operations), *blocks))

    def finish(self, measurements: Sequence[tuple[Any, range]]) -> tables.Tables:
        """Append the measurements, each given with the nodes of its outcomes, and return all tables."""
        outcomes, terms, signs = [], [], []
        term_count = sign_count = 0
        for measurement, nodes in measurements:
            new = terms_of(measurement, self.frame, self._is_mixed)
            outcomes.append(_table(tables.OUTCOME, nodes, *_ranges(new.term_counts, len(nodes), term_count)))
            places = *self._store(new.span), *_ranges(new.sign_counts, len(new.right), sign_count)
            terms.append(_table(tables.TERM, new.left, new.right, *places, new.lane_flips, new.lane_signs))
            signs.append(_table(tables.SIGN, new.sign_masks, new.sign_values))
            term_count, sign_count = term_count + len(terms[-1]), sign_count + len(signs[-1])
        operations = np.array(self._operations, tables.OPERATION)
        first_trained = next(iter(np.flatnonzero(operations["trains"])), len(operations))
        return tables.Tables(
            1 << len(self.frame.masks),
            int(operations["flip"][operations["kind"] == tables.MATRIX].max(initial=0)),
            -1 if self._trains_initial else int(first_trained),
            self._backups,
            bool(self.frame.lanes),
            np.array(self._masks, np.int64),
            np.array(self._passes, tables.PASS),
            operations,
            np.array(self._factors, tables.FACTOR),
            _join(self._entries, tables.ENTRY),
            self._amplitudes,
            _join(outcomes, tables.OUTCOME),
            _join(terms, tables.TERM),
            _join(signs, tables.SIGN),
        )

    def _add(self, step: Any, outside: Collection[Wire]) -> None:
        frame = self.frame
        if type(step) is Trade:
            frame.include([step.entering])
            flip, span = frame.masks[step.entering], self._span({*outside, step.entering})
            self._emit(tables.TRADE, frame.origin, flip, *span, 0, 0, frame.lanes[step.leaving])
            return frame.trade(*step)
        controls = frame.open_controls(step.controls)
        if controls is None:
            return
        if type(step) is Flip:
            return frame.flip(step.target, controls)
        targets = [] if type(step) is Phase else step.targets if type(step) is Matrix else [step.target]
        frame.include(targets)
        start = frame.address(controls)
        span = self._span({*outside, *targets, *(wire for wire, _ in controls)})
        if type(step) is Matrix:
            return self._add_matrix(step, start, span, outside)
        first = len(self._factors)
        self._factors += [(axis, *self._scaled(angle, scale / 2)) for axis, angle, scale in step.factors]
        axes = {factor.axis for factor in step.factors}
        kind = _ONE_AXIS.get(axes.pop(), tables.ROTATE) if len(axes) == 1 else tables.ROTATE
        kind = kind if targets else tables.PHASE
        flip = frame.masks[targets[0]] if targets else 0
        self._emit(kind, start, flip, *span, first, len(self._factors), 0, 0, trained(step.factors))
        self._rewinds |= trained(step.factors)

    def _add_matrix(self, step: Matrix, start: int, span: tuple[int, int], outside: Collection[Wire]) -> None:
        inverse = step.entries.conj().T
        if self._rewinds and not is_unitary(step.entries, 1e-12):
            self._growth /= max(np.linalg.svdvals(step.entries)[-1], 1e-300)
            if self._growth < _MAX_GROWTH:
                inverse = np.linalg.inv(step.entries)
            else:
                self._emit(tables.SAVE, self.frame.origin, self._backups, *self._span(outside))
                self._backups, self._growth, inverse = self._backups + 1, 1.0, 0 * inverse
        bounds = [self._entry_count]
        for matrix in (step.entries, inverse):
            places = np.nonzero(np.abs(matrix) > _ROUNDING)
            self._entries.append(_table(tables.ENTRY, *places, matrix[places]))
            bounds.append(bounds[-1] + len(places[0]))
        first, stop, self._entry_count = bounds
        self._emit(tables.MATRIX, start, len(inverse), *span, first, stop, len(self._masks), bounds[-1])
        self._masks += self.frame.offsets(step.targets).tolist()

    def _emit(self, *fields: int) -> None:
        """Append a row of `tables.OPERATION`, with zeros for its remaining fields."""
        self._operations.append(fields + (0,) * (len(tables.OPERATION.names or ()) - len(fields)))

    def _scaled(self, value: Any, scale: Any) -> tuple[int, Any]:
        return (value.node, scale) if type(value) is Real else (self._one, scale * value)

    def _span(self, without: Collection[Wire]) -> tuple[int, int]:
        return self._store(self.frame.span(without))

    def _store(self, generators: Sequence[int]) -> tuple[int, int]:
        start = len(self._masks)
        self._masks += [*generators, 0]  # the last step of a Gray-code loop reads one past the end
        return start, len(generators)


def _ranges(counts: Any, size: int, start: int) -> tuple[Array, Array]:
    """Return where `size` consecutive ranges of these lengths begin and end."""
    stops = start + np.full(size, counts, np.int64).cumsum()
    return stops - counts, stops


def _table(dtype: Any, *columns: Any) -> Array:
    table = np.empty(np.broadcast(*columns).shape, dtype)
    for name, column in zip(dtype.names, columns, strict=True):
        table[name] = column
    return table


def _join(parts: Sequence[Array], dtype: Any) -> Array:
    # The view restores the very dtype object, by which Numba recognises a type quickly.
    return np.concatenate([np.empty(0, dtype), *parts]).view(dtype)
