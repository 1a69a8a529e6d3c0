"""What an engine is asked to compute, and what that costs."""

from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.support.arrays import Array


class NotFinite(FloatingPointError):
    """Angles, outputs or derivatives are not finite. The one argument is the index of the sample."""


class Request(NamedTuple):
    """The derivatives that are wanted of each sample.

    Attributes:
        passes: The number of backward passes, each of which gives one gradient.
        dual: Whether every number comes with its derivative along a direction.
        copies: One for the result, and one more for each draw of its shot noise.
    """

    passes: int = 0
    dual: bool = False
    copies: int = 1

    @property
    def order(self) -> int:
        return bool(self.passes) + self.dual


class Cost(NamedTuple):
    """The price of some work. In a sum, memory, qubits and calibrations are shared and the rest adds up."""

    seconds: float = 0.0
    memory: int = 0
    qubits: int = 0
    circuits: int = 0
    shots: int = 0
    jobs: int = 0
    calibration_circuits: int = 0
    calibration_shots: int = 0

    def __add__(self, other: "Cost") -> "Cost":  # type: ignore[override]
        fields = zip(self._fields, self, other, strict=True)
        merged: list[Any] = [a + b if name in _ADDING else max(a, b) for name, a, b in fields]
        return Cost(*merged)

    def times(self, count: int) -> "Cost":
        """Return the price of doing the same work `count` times, one after another."""
        return self._replace(**{name: count * getattr(self, name) for name in _ADDING})


_ADDING = ("seconds", "circuits", "shots", "jobs")


class Task(NamedTuple):
    """A batch for an engine, with the arrays for its results.

    `weights` and each of `directions` have one row, or one for each sample.
    The results go into ``outputs[direction, sample, 0, output]`` and
    ``gradients[direction, sample, output, variable]``, where those are not None. With `directions` both
    receive their derivatives. With ``cotangents[sample, output]`` the one gradient is that weighted sum's.
    With `copies` the first axis holds the result and then draws of its shot noise.
    """

    data: Array
    weights: Array
    directions: Array | None
    cotangents: Array | None
    outputs: Array | None
    gradients: Array | None
    copies: int = 1

    def part(self, directions: slice, samples: slice | Array) -> "Task":
        """Return the task for some of the directions and samples. With slices it shares the results."""
        along = self.directions
        if along is not None:
            along = np.ascontiguousarray(along[directions, samples if along.shape[1] > 1 else slice(None)])
        return Task(
            self.data[samples],
            self.weights[samples] if len(self.weights) > 1 else self.weights,
            along,
            None if self.cotangents is None else self.cotangents[samples],
            None if self.outputs is None else self.outputs[directions, samples],
            None if self.gradients is None else self.gradients[directions, samples],
            self.copies,
        )

    @property
    def results(self) -> tuple[Array | None, Array | None]:
        return self.outputs, self.gradients

    @property
    def request(self) -> Request:
        passes = 0 if self.gradients is None else self.gradients.shape[2]
        return Request(passes, self.directions is not None, self.copies)

    @property
    def direction_count(self) -> int:
        return self.copies if self.directions is None else len(self.directions)
