"""Refuses the calls of a QNode whose fault shows only in the tape of one sample."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.arrays import copied
from pennylane_qntk.circuits.arguments import Binder, Call, Leaf, leaves_of
from pennylane_qntk.engines.seam import Model


class CallChecks:
    """Checks the calls of one circuit. It runs the circuit's code only where there is cause for doubt."""

    def __init__(self, function: Any, binder: Binder) -> None:
        self._function, self._trains_by_default = function, binder.argnums is None
        self._checked_lengths: set[Hashable] = set()

    def __call__(self, model: Model, call: Call) -> None:
        if len(call.slots) > 2:
            self._refuse_second_batch(model, call)

    def _refuse_second_batch(self, model: Model, call: Call) -> None:
        """Refuse a second batch of samples, which would be taken for weights or for a constant.

        Weights may have as many rows as the data by chance. So an argument counts as a batch only if the
        circuit also broadcasts when it is given one sample.
        """
        samples = len(call.data.rows)
        if samples < 2 or not model.signature(call.data, call.weights).shape:
            return
        lengths = {
            name: _length(value)
            for name, value in call.slots.items()
            if self._trains_by_default or name not in call.trained
        }
        suspects, key = [name for name in lengths if lengths[name] == samples], (samples, *lengths.items())
        if not suspects or key in self._checked_lengths:
            return
        if self._tape_of_first_sample(call).batch_size is not None:
            raise ValueError(
                f"{' and '.join(suspects)} and the data, {call.data_name}, have {samples} rows each, and the "
                "circuit broadcasts for a single sample. Only one argument can vary by sample: pass "
                f"np.stack([{call.data_name}, {suspects[-1]}], axis=1) as the data, and split it inside the "
                "circuit. If you mean to broadcast, list the weights in argnums=, and move constants inside."
            )
        self._checked_lengths.add(key)

    def _tape_of_first_sample(self, call: Call) -> Any:
        originals, sample = iter(call.originals), call.data.sample(call.data.rows[0])
        if call.data_library != "numpy":
            sample = qp.math.asarray(np.asarray(sample), like=call.data_library)

        def as_given(leaf: Any) -> Any:
            return copied(next(originals) if type(leaf) is Leaf else leaf)

        args, kwargs = call.placed(sample, as_given)
        return qp.tape.make_qscript(self._function)(*args, **kwargs)


def _length(value: Any) -> int:
    """Return the length of an argument's first axis, or 0 if it is not an array or a container of them."""
    if shape := getattr(value, "shape", ()):
        return int(shape[0]) if isinstance(shape, tuple) else 0
    if isinstance(value, dict):
        return max(map(_length, leaves_of(value)), default=0)
    return len(value) if isinstance(value, list | tuple) and type(value) is not Leaf else 0
