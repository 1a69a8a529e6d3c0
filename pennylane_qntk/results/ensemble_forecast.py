"""The outputs of many linearised models, before, during and after their training."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pennylane_qntk.models.layout import Layout
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.theory import Estimate, FrozenDynamics
from pennylane_qntk.theory.ensembles.moments import JointMoments, RunningMoments, covariance_of, mean_of

_BLOCK_NUMBERS = 1 << 20
# The running sums, before and after a member is added, and their terms.
_LOSS_COPIES = 16
# A variance below this share of the mean square is rounding.
_ROUNDING = 1e-16


class EnsembleForecast:
    """Statistics over initialisations at a step ``t``, at ``math.inf``, or at a sequence of those.

    Attributes:
        members: The `FrozenDynamics` of each draw.
        max_learning_rate: The rate at which the first of them turns unstable.
    """

    def __init__(self, members: Sequence[FrozenDynamics], view: View) -> None:
        self.members, self._view = tuple(members), view
        self.max_learning_rate = min(member.max_learning_rate for member in members)

    def train(self, t: Any) -> JointMoments:
        """Return the mean of the training outputs, in the model's shape, and their covariance, ``(M, M)``."""
        return self._moments(t, FrozenDynamics.train, self._view.train)

    def test(self, t: Any) -> JointMoments:
        """Return the same for the outputs on ``x_test``."""
        return self._moments(t, FrozenDynamics.test, self._view.require_test())

    def loss(self, t: Any) -> Estimate:
        """Return the mean of the members' training losses, which exceeds the loss of their mean output."""
        losses, times = RunningMoments(), self.members[0].descent.times(t)
        self._view.require_room(_LOSS_COPIES * times.size, f"The loss at {times.size} steps", "Ask for fewer")
        for member in self.members:
            block = self._steps_in_block(4 * member.spectrum.rank + 1)
            losses.add(member.descent.at(times, member.loss, block=block)[None])
        return Estimate(*(self._view.convert(np.asarray(part))[()] for part in losses.result().mean))

    def _moments(self, t: Any, read: Callable[[FrozenDynamics, Any], Array], layout: Layout) -> JointMoments:
        times, rows = self.members[0].descent.times(t), layout.rows
        flat = np.atleast_1d(times)
        numbers = 2 * len(flat) * rows * (rows + 1) + 5 * len(self.members) * rows
        what = f"The covariance of {rows} outputs at {len(flat)} steps"
        self._view.require_room(numbers, what, "Ask for fewer steps, or take the outputs from members")
        means, covariances = np.empty((2, len(flat), rows)), np.empty((2, len(flat), rows, rows))
        step, is_dominated = self._steps_in_block(len(self.members) * rows), False
        for start in range(0, len(flat), step):
            block = np.stack([read(member, flat[start : start + step]) for member in self.members], axis=1)
            for index, outputs in enumerate(block, start):
                means[:, index] = mean_of(outputs)
                covariance_of(outputs, outputs, covariances[:, index])
                is_dominated |= _one_draw_dominates(outputs)
        if is_dominated:
            warnings.warn(
                "One draw holds much of the variance, so these moments and their errors are unreliable. Late "
                "in training, a nearly singular kernel does that. Ask for an earlier step, or raise "
                "rank_tolerance.",
                RuntimeWarning,
                stacklevel=3,
            )
        convert, shape = self._view.convert, times.shape
        return JointMoments(
            Estimate(*(convert(part.reshape(shape + layout.shape)) for part in means)),
            Estimate(*(convert(part.reshape(*shape, rows, rows)) for part in covariances)),
        )

    def _steps_in_block(self, numbers_per_step: int) -> int:
        return max(1, min(_BLOCK_NUMBERS, self._view.max_memory // 128) // numbers_per_step)

    def __repr__(self) -> str:
        return f"<EnsembleForecast: {len(self.members)} draws, starting loss {self.loss(0)}>"


def _one_draw_dominates(outputs: Array) -> bool:
    """Whether one draw holds far more of the variance than a Gaussian one would."""
    squares = np.sum((outputs - outputs.mean(0)) ** 2, axis=1)
    total = squares.sum()
    is_rounding = total <= _ROUNDING * max(np.sum(outputs**2), outputs.size)
    # A Gaussian draw lies five standard deviations out once in two million; heavy tails go far beyond.
    return bool(not is_rounding and squares.max() > total * (0.1 + 25 / len(outputs)))
