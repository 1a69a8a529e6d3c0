"""The record of a training run."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.inputs.binding import ArgumentNames
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array, UserArray
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.support.checks import whole_number

# The tuple, and the headers of its arrays.
_RECORD_OBJECT_BYTES = 800


class Record(NamedTuple):
    """The flat state of a model at one step."""

    step: int
    weights: Array
    outputs: Array
    jacobian: Array
    test_outputs: Array | None
    bias: Array | None = None  # of the kernel, from shot noise


def record_bytes(layout: Layout, columns: int, others: int, has_shots: bool) -> int:
    """Return the size of a `Record` whose Jacobian has these `columns`, with `others` numbers beside it."""
    bias = has_shots * layout.rows**2 // layout.shape[0]
    return 8 * (layout.rows * (columns + 1) + others + bias) + _RECORD_OBJECT_BYTES


class History:
    """What happened in training. Arrays have one entry for each of `steps`, except `loss`.

    Attributes:
        loss: The loss before each update and after the last, shape ``(steps + 1,)`` for a whole run.
        steps: The steps at which everything else was recorded: every ``stride``-th, and the last.
        status: ``"finished"``, ``"interrupted"`` or ``"diverged"``.
        records: The flat state at each of `steps`, which `view` puts in the model's shapes.
        arguments: The names of a QNode's arguments in the run. None for a module, or a file of version 1.
    """

    def __init__(
        self,
        losses: Sequence[float],
        records: Sequence[Record],
        status: str,
        view: View,
        arguments: ArgumentNames | None = None,
    ) -> None:
        self.view, self.records, self.arguments = view, records, arguments
        self._layout, self._convert = view.train, view.convert
        self.loss, self.status = self._convert(np.array(losses, float)), status
        self.steps = np.array([record.step for record in records], np.int64)

    @functools.cached_property
    def outputs(self) -> UserArray:
        """The outputs on the training data, shape ``(records, N)`` or ``(records, N, d)``."""
        return self._convert(self._layout.outputs(np.array([record.outputs for record in self.records])))

    @functools.cached_property
    def test_outputs(self) -> UserArray:
        """The outputs on ``x_test``."""
        rows = np.array([record.test_outputs for record in self.records])
        return self._convert(self.view.require_test().outputs(rows))

    @functools.cached_property
    def weights(self) -> Any:
        """The weights in the form they were given, each with a leading axis of records."""
        return self.view.weights(np.array([record.weights for record in self.records]))

    @functools.cached_property
    def eigenvalues(self) -> UserArray:
        """The kernel's eigenvalues in descending order, shape ``(records, min(M, P))``. The rest are zero."""
        shape = self.records[0].jacobian.shape
        with quiet_blas(shape[0] * shape[1] * min(shape)):
            if self.records[0].bias is not None:
                fix = "With shots, the eigenvalues need it. Train on fewer samples"
                self._require_room(2, "Factoring", fix)
                values = np.empty((len(self.records), min(shape)))
                for row, record in zip(values, self.records, strict=True):
                    row[:] = np.linalg.eigvalsh(self._kernel(record))[::-1][: len(row)]
                return self._convert(values)
            singular_values = [np.linalg.svdvals(record.jacobian) for record in self.records]
        return self._convert(self._layout.eigenvalues(np.square(singular_values)))

    def kernel(self, step: int = -1) -> UserArray:
        """Return the kernel at a recorded step. A negative one counts back from the last step."""
        record = self._record(step)
        self._require_room(1, "Forming", "Use kernel_entries")
        return self._convert(self._kernel(record))

    def kernel_entries(self, entries: Sequence[tuple[int, int]]) -> UserArray:
        """Return the kernel's ``(row, column)`` entries at each record, shape ``(records, len(entries))``."""
        pairs, size = np.asarray(entries), self._layout.rows
        are_pairs = pairs.shape[1:] == (2,) and pairs.dtype.kind in "iu"
        if not (are_pairs and ((-size <= pairs) & (pairs < size)).all()):
            raise ValueError(f"entries must list (row, column) pairs below {size}, got {entries!r}.")
        count, is_complex = len(self.records), self._layout.is_complex
        what = f"{len(pairs)} entries at {count} records"
        self.view.require_room((count + 4) * len(pairs) * (1 + is_complex), what, "Ask for fewer entries")
        values = np.empty((count, len(pairs)), complex if is_complex else float)
        for row, record in zip(values, self.records, strict=True):
            row[:] = self._layout.kernel_entries(record.jacobian, record.bias, *pairs.T)
        return self._convert(values)

    def _require_room(self, kernels: int, action: str, fix: str) -> None:
        rows, weights = self.records[0].jacobian.shape
        numbers = kernels * self._layout.kernel_numbers(rows, weights)
        self.view.require_room(numbers, f"{action} a {rows} x {rows} kernel", fix)

    def _kernel(self, record: Record) -> Array:
        return self._layout.unbiased_kernel(record.jacobian, record.bias)

    def _record(self, step: int) -> Record:
        last = self.records[-1].step
        wanted = whole_number(step, "step", minimum=-last - 1 if step < 0 else 0)
        wanted += last + 1 if wanted < 0 else 0
        position = min(int(np.searchsorted(self.steps, wanted)), len(self.steps) - 1)
        if self.steps[position] != wanted:
            raise ValueError(
                f"step={step} was not recorded. Take one of history.steps, such as {self.steps[position]}."
            )
        return self.records[position]

    def __repr__(self) -> str:
        first, last = self.loss[0], self.loss[-1]
        return f"<History: {self.status} at step {len(self.loss) - 1}, loss {first:.4g} to {last:.4g}>"
