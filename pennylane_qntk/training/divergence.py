"""Notices a run that diverges, or that still bounces at its end."""

import math
from collections import deque

import numpy as np

from pennylane_qntk.support.arrays import Array

_BLOW_UP = 1e12
# A bounded output cannot blow up: the loss jumps about instead. So many bad steps in a window mean that.
_BAD_STEPS, _WINDOW = 15, 60


class DivergenceWatch:
    """Follows the loss of a run, which `is_repeatable` without shots and `is_monotone` without momentum."""

    def __init__(self, is_repeatable: bool, is_monotone: bool) -> None:
        self._is_repeatable, self._is_monotone, self._fell = is_repeatable, is_monotone, False
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._reversals: deque[bool] = deque(maxlen=_WINDOW)
        self._bad: deque[int] = deque(maxlen=_BAD_STEPS)

    def has_diverged(self, step: int, loss: float, weights: Array) -> bool:
        """Record the next step, and return whether the loss has blown up or too many steps were bad.

        A step is bad if the loss rose, and either the weights leapt or all gain is lost.
        """
        if not step:
            self._first, self._weights, self._update = loss, weights, 0 * weights
        before, update = self._losses[-1] if step else loss, weights - self._weights
        self._losses.append(loss)
        self._reversals.append(self._is_monotone or bool(np.sum(update * self._update) < 0))
        self._weights, self._update = weights, update
        if not abs(loss) <= _BLOW_UP * max(abs(self._first), 1):
            return True
        if loss <= before + 1e-9 * abs(before) + 1e-24:
            self._fell = True
            return False
        # A steady rise may be a catapult, which lands in a flatter minimum: it counts once.
        is_lost = self._is_repeatable and self._is_monotone and self._fell and loss > self._first
        self._fell = False
        if is_lost or np.abs(update).max() > math.pi / 2:
            self._bad.append(step)
        return len(self._bad) == _BAD_STEPS and step - self._bad[0] < _WINDOW

    def oscillates(self) -> bool:
        """Whether the loss kept rising in the last steps. Under momentum it may, but only in slow swings."""
        last = np.array(self._losses)
        rises = (np.diff(last) > 1e-6 * np.abs(last[1:]) + 1e-20) & np.array(self._reversals)[1:]
        return self._is_repeatable and int(rises.sum()) >= _BAD_STEPS
