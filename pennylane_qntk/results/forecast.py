"""A forecast of gradient descent, in the model's own shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array, UserArray
from pennylane_qntk.support.memory import slices
from pennylane_qntk.theory import Reliability
from pennylane_qntk.training.forecast_inputs import ForecastInputs

# The arrays of outputs or weights that are held for each step of a block, and those of checking the steps.
_WORKING_COPIES, _TIME_COPIES = 4, 3


class Forecast:
    """How training will go.

    Each method takes a step ``t``, ``math.inf`` for the limit, or a sequence of those, which adds a leading
    axis to the result.

    Attributes:
        inputs: The settings and derivatives that it was made from, and that `save` stores.
        dynamics: The forecast on flat NumPy arrays, from `pennylane_qntk.theory`.
        eigenvalues: The non-zero eigenvalues of the kernel at the start, descending.
        rank: Their number.
        loss_floor: The limit of the loss, or NaN if that is not known.
        max_learning_rate: The rate at which the forecast turns unstable.
        fastest_rate: How fast the residual falls along the best mode, as ``-log`` of its factor per step.
        slowest_rate: The same for the worst mode, which sets the speed of convergence.
    """

    def __init__(self, inputs: ForecastInputs, view: View) -> None:
        self.inputs, self.view = inputs, view
        self.dynamics: Any = inputs.dynamics(view.train)
        self._layout, self._convert = view.train, view.convert

    eigenvalues = property(
        lambda self: self._convert(self._layout.eigenvalues(self.dynamics.spectrum.eigenvalues))
    )
    rank = property(lambda self: self.dynamics.spectrum.rank)
    loss_floor = property(lambda self: self.dynamics.loss_floor)
    max_learning_rate = property(lambda self: self.dynamics.max_learning_rate)
    fastest_rate = property(lambda self: self.dynamics.fastest_rate)
    slowest_rate = property(lambda self: self.dynamics.slowest_rate)

    def loss(self, t: Any) -> UserArray:
        """Return the training loss. With shots, a quadratic one is unbiased and so can be negative."""
        return self._convert(self._at(t, self.dynamics.loss, 1))

    def train(self, t: Any) -> UserArray:
        """Return the outputs on the training data, shape ``(N,)`` or ``(N, d)``."""
        return self._convert(self._layout.outputs(self._at(t, self.dynamics.train, self._layout.rows)))

    def residuals(self, t: Any) -> UserArray:
        """Return the training outputs minus the targets."""
        return self._convert(self._layout.outputs(self._at(t, self.dynamics.residuals, self._layout.rows)))

    def test(self, t: Any) -> UserArray:
        """Return the outputs on ``x_test``."""
        layout = self.view.require_test()
        return self._convert(layout.outputs(self._at(t, self.dynamics.test, layout.rows)))

    def weights(self, t: Any) -> Any:
        """Return the weights in the form they were given, or a tuple if several arguments train."""
        flat = self._at(t, self.dynamics.displacement, len(self.inputs.weights))
        flat *= 1.0 if self.inputs.scales is None else self.inputs.scales
        flat += self.inputs.weights
        return self.view.weights(flat)

    def reliability(self, t: float = math.inf) -> Reliability:
        """Say how far the forecast can be trusted at step `t`; see `pennylane_qntk.theory.Reliability`."""
        return self.dynamics.reliability(self._times(t, 0))

    def _times(self, t: Any, numbers: int) -> Array:
        """Return checked times, if there is room for this many `numbers` at each."""
        count = len(t) if isinstance(t, list | tuple | range) else math.prod(getattr(t, "shape", ()))
        what = f"A forecast at {count} steps"
        self.view.require_room(count * (numbers + _TIME_COPIES), what, "Ask for fewer")
        times: Array = self.dynamics.descent.times(t)
        table = self.dynamics.working_entries(np.atleast_1d(times))
        what, fix = 'theory="dqntk" before its limit', "Ask for math.inf or pass fewer samples"
        self.view.require_room(count * numbers + table, what, fix)
        return times

    def _at(self, t: Any, read: Callable[[Array], Array], numbers: int) -> Array:
        """Call `read` on blocks of the times, whose working arrays are small beside `max_memory`."""
        times = self._times(t, numbers)
        width = self.view.rows + len(self.inputs.weights)
        block = max(1, self.view.max_memory // 4 // (8 * _WORKING_COPIES * width))
        if times.size <= block:
            return read(times)
        # The latest time goes first, so that a table which depends on it is built once.
        result = np.empty((len(times), *read(times[times < math.inf].max(initial=0)).shape))
        for part in slices(len(times), block):
            result[part] = read(times[part])
        return result

    def __repr__(self) -> str:
        floor, outputs, loss = self.loss_floor, math.prod(self._layout.shape), self.dynamics.loss(0)
        start = f"<Forecast: kernel of rank {self.rank} on {outputs} outputs, loss {loss:.4g}"
        if math.isnan(floor):
            return f"{start} at the start, with no known limit>"
        return f"{start} to {floor:.4g}; {self.reliability()}>"
