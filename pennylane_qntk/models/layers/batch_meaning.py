"""Checks that a layer's circuit means the same for a whole batch as for each of its samples alone.

The engines run each sample alone, while `qp.qnn.TorchLayer` hands the circuit the batch. For code such as
``inputs / inputs.max()`` the two differ, and only the user knows which one is meant.
"""

from typing import Any

import numpy as np

from pennylane_qntk.circuits.agreement import require_same
from pennylane_qntk.circuits.broadcasting import tape_at
from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.circuits.reader import Reading
from pennylane_qntk.circuits.tracer.rounding import significant_bits
from pennylane_qntk.inputs.data import Data
from pennylane_qntk.support.arrays import Array

# A prime, so that no slice of the features has this length by chance.
_LARGEST_TRIAL_BATCH = 67


class BatchMeaning:
    """A circuit's function at flat `weights`, on batches of samples like those of `data`."""

    def __init__(self, reading: Reading, data: Data, weights: Array) -> None:
        self._reading, self._data, self._weights = reading, data, weights
        self._needs_a_batch_axis = len(data.shape) > 1

    def refuse_mixing(self) -> None:
        """Raise if a sample of the data has other gates in the batch than alone."""
        if self._differs(self._data.rows) and self.takes_batches():
            name = self._data.name
            raise ValueError(
                f"The circuit mixes the samples of {name}: one sample's gates depend on the rest of the "
                f"batch, as with {name}.max() or {name}.mean(0). To act on each sample, name the last axis, "
                f"as in {name}.mean(-1, keepdim=True). To use the batch, move that step out of the circuit."
            )

    def may_mix(self) -> bool:
        """Whether another batch could mix though this one does not, as with ``x.max().clamp(min=1)``."""
        first = self._data.rows[0]
        extremes = [100 * (abs(first) + 1), -100 * (abs(first) + 1), 0 * first]
        with np.errstate(all="ignore"):  # the extremes may not fit the dtype
            return self._differs(np.array([first, *extremes])) and self.takes_batches()

    def takes_batches(self) -> bool:
        """Whether the function is written for batches too, and does not just run on one of a lucky size."""
        size = min(self._data.shape[-1] + 1, _LARGEST_TRIAL_BATCH)
        return self._batch_tape(self._data.rows[:1].repeat(size, axis=0)) is not None

    def _batch_tape(self, rows: Array) -> Any:
        """Return None if the function does not run on this batch."""
        try:
            tape = self._reading.runs.on_batches(len(rows)).tape(rows.ravel(), self._weights)[0]
            return tape if tape.batch_size == len(rows) or self._needs_a_batch_axis else None
        except Exception:  # it is written for one sample
            return None

    def _differs(self, rows: Array) -> bool:
        """Whether any of the rows has other gates in the batch than alone."""
        tape, trace, runs = self._batch_tape(rows), self._reading.trace, self._reading.runs
        if tape is None:
            return False
        doubtful = np.ones(len(rows), bool)
        if trace is not None:
            try:
                doubtful = ~trace.agrees_with_batch(tape, rows, self._weights)
            except (Untraceable, ValueError):  # other gates or shapes, which the samples' own runs explain
                doubtful[:] = True
        bits = significant_bits(runs.data_type.dtype)
        for index in np.flatnonzero(doubtful).tolist():
            try:
                require_same(
                    tape_at(runs.tape(rows[index], self._weights)[0], 0), tape_at(tape, index), bits=bits
                )
            except Untraceable:
                return True
        return False
