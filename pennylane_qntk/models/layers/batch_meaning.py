"""Checks that a layer's circuit means the same for a whole batch as for each of its samples alone.

The engines run each sample alone, while `qp.qnn.TorchLayer` hands the circuit the batch. For code such as
``inputs / inputs.max()`` the two differ, and only the user knows which one is meant.
"""

from typing import Any

import numpy as np

from pennylane_qntk.circuits.agreement import require_same
from pennylane_qntk.circuits.broadcasting import tape_at
from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.circuits.tracer.rounding import significant_bits
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.support.arrays import Array

# A prime, so that no slice of the features has this length by chance.
_LARGEST_TRIAL_BATCH = 67


class BatchMeaning:
    """Compares the gates that the circuit of `model` makes for a batch with those for each sample."""

    def __init__(self, model: CircuitModel) -> None:
        self._reading, self._data, self._weights = model.readings.first, model.data, model.weights

    def refuse_mixing(self) -> None:
        """Raise if a sample of the data has other gates in the batch than alone."""
        if self.differs(self._data.rows) and self.takes_batches():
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
            return self.differs(np.array([first, *extremes])) and self.takes_batches()

    def takes_batches(self, declared: bool = False) -> bool:
        """Whether the function is written for batches too, and does not just run on one of a lucky size.

        With `declared`, the batch must also show in the tape's ``batch_size``.
        """
        size = min(self._data.shape[-1] + 1, _LARGEST_TRIAL_BATCH)
        return self._batch_tape(self._data.rows[:1].repeat(size, axis=0), declared) is not None

    def _batch_tape(self, rows: Array, declared: bool = False) -> Any:
        """Return the tape for all `rows` at once, or None if the function does not broadcast over them."""
        try:
            tape = self._reading.runs.on_batches(len(rows)).tape(rows.ravel(), self._weights)[0]
            if tape.batch_size == len(rows) or len(self._data.shape) > 1:
                return tape
            return None if declared or not _batched(tape, self._reading.plain_run[0], len(rows)) else tape
        except Exception:  # it is written for one sample
            return None

    def differs(self, rows: Array) -> bool:
        """Whether any of the rows has other gates in the batch than alone."""
        tape, trace, runs = self._batch_tape(rows), self._reading.trace, self._reading.runs
        if tape is None:
            return False
        doubtful = np.ones(len(rows), bool)
        if trace is not None:
            try:
                doubtful = ~trace.agrees_with_batch(tape, rows, self._weights)
            except (Untraceable, ValueError):  # other gates or shapes: the runs below decide
                doubtful[:] = True
        bits, undeclared = significant_bits(runs.data_type.dtype), None
        for index in np.flatnonzero(doubtful).tolist():
            try:
                alone, in_batch = tape_at(runs.tape(rows[index], self._weights)[0], 0), tape_at(tape, index)
                undeclared = _batched(in_batch, alone, len(rows)) if undeclared is None else undeclared
                if values := [value[index] for value in undeclared.values()]:
                    in_batch = in_batch.bind_new_parameters(values, list(undeclared))
                require_same(alone, in_batch, bits=bits)
            except Untraceable:
                return True
        return False


def _batched(tape: Any, alone: Any, samples: int) -> dict[int, Any]:
    """Return, by position, the parameters of `tape` that have a batch axis more than those of `alone`.

    Some templates, such as ``qp.TrotterProduct``, broadcast without declaring a ``batch_size``.
    """
    pairs = zip(*(each.get_parameters(trainable_only=False) for each in (tape, alone)), strict=False)
    return {
        position: value
        for position, (value, single) in enumerate(pairs)
        if getattr(value, "shape", ()) == (samples, *getattr(single, "shape", ()))
    }
