"""Derivatives of tapes of plain numbers, in the layouts of PennyLane's device interface.

They go through autograd, which reaches the engine where it takes the tape, and backpropagates elsewhere.
"""

from collections.abc import Callable, Sequence
from typing import Any

import autograd
import autograd.numpy as anp
import numpy as np


class Linearised:
    """One tape's `result`, and its derivatives in the trainable parameters. `run` executes a tape."""

    def __init__(self, tape: Any, run: Callable[[Any], Any]) -> None:
        self._single = len(tape.measurements) == 1
        self._parameters = tuple(np.asarray(value) * 1.0 for value in tape.get_parameters())

        def flat(parameters: Any) -> Any:
            result = run(tape.bind_new_parameters(list(parameters), tape.trainable_params))
            parts = (result,) if self._single else result
            self._layout = [(anp.shape(part), anp.iscomplexobj(part)) for part in parts]
            return anp.concatenate([anp.ravel(part) for part in parts])

        self._pull_back, self._outputs = autograd.make_vjp(flat)(self._parameters)
        self.result = self._per_measurement(self._cut(self._outputs))

    def vjp(self, cotangents: Any) -> tuple[Any, ...]:
        """Return the gradient of the result weighted by `cotangents`: one array for each parameter."""
        parts = [cotangents] if self._single else cotangents
        flat = np.concatenate([np.ravel(part) for part in parts])
        if flat.shape != self._outputs.shape:
            raise ValueError(
                f"cotangents has {flat.size} entries, but the tape has {self._outputs.size} outputs. "
                "Pass one cotangent in the shape of the result."
            )
        return tuple(self._pull_back(flat.astype(self._outputs.dtype)))

    def jvp(self, tangents: Sequence[Any]) -> Any:
        pairs = zip(tangents, self._parameters, strict=True)
        along = tuple(np.broadcast_to(tangent, value.shape).astype(value.dtype) for tangent, value in pairs)
        # The pull-back is linear, so its own pull-back is the push-forward.
        push_forward, _ = autograd.make_vjp(self._pull_back)(np.zeros_like(self._outputs))
        return self._per_measurement(self._cut(push_forward(along)))

    def jacobian(self) -> Any:
        """Return blocks by measurement, then by parameter, with the axes of the result first."""

        def row(index: int) -> Sequence[Any]:
            unit = np.zeros_like(self._outputs)
            unit[index] = 1
            real = self._pull_back(unit)
            if not np.iscomplexobj(unit):
                return real
            return [a + 1j * b for a, b in zip(real, self._pull_back(-1j * unit), strict=True)]

        rows = map(row, range(len(self._outputs)))
        columns = [self._cut(np.array(column)) for column in zip(*rows, strict=True)]
        blocks = [tuple(column[index] for column in columns) for index in range(len(self._layout))]
        return self._per_measurement([block[0] if len(block) == 1 else block for block in blocks])

    def _cut(self, flat: Any) -> list[Any]:
        ends = np.cumsum([int(np.prod(shape)) for shape, _ in self._layout])
        return [
            (part if is_complex else part.real).reshape(shape + flat.shape[1:])
            for part, (shape, is_complex) in zip(np.split(flat, ends[:-1]), self._layout, strict=True)
        ]

    def _per_measurement(self, parts: list[Any]) -> Any:
        return parts[0] if self._single else tuple(parts)
