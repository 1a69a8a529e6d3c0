"""What a training run means by its loss, its learning rate and its time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pennylane_qntk.support.arrays import Array, to_numpy
from pennylane_qntk.support.checks import positive_number
from pennylane_qntk.support.memory import slices

Loss = Literal["sum", "mean"]


def loss_scale(loss: Loss, n_outputs: int) -> float:
    """Return the user's loss divided by ``1/2 sum eps^2``."""
    return 2 / n_outputs if loss == "mean" else 1.0


def stability_limit(curvature: float, scale: float) -> float:
    """Return the rate at which whole steps stop converging along a mode, for a loss of this `loss_scale`."""
    return 2 / curvature / scale if curvature > 0 else math.inf


@dataclass(frozen=True, kw_only=True)
class Descent:
    """The rule ``weights -= learning_rate * gradient``, or its continuous form.

    The formulas of the theory are written for ``1/2 sum eps^2``. This class converts to and from the
    user's convention, and gives the decay of a mode from its curvature under that loss.

    Attributes:
        learning_rate: The rate as the user's optimiser takes it.
        n_outputs: ``M``, the number of training outputs.
        loss: ``"sum"`` for ``1/2 sum eps^2``, or ``"mean"`` for ``mean eps^2`` (``torch.nn.MSELoss``).
        flow: Whether time is continuous, ``d weights / dt = -learning_rate * gradient``.

    >>> Descent(learning_rate=0.5, n_outputs=10, loss="mean").step_size
    0.1
    """

    learning_rate: float
    n_outputs: int
    loss: Loss = "sum"
    flow: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "learning_rate", positive_number(self.learning_rate, "learning_rate"))
        if self.loss not in ("sum", "mean"):
            raise ValueError(
                f'loss must be "sum" (half the sum of squares) or "mean" (mean square), got {self.loss!r}.'
            )
        if not isinstance(self.flow, bool | np.bool_):
            raise TypeError(f"flow must be True or False, got {self.flow!r}.")

    @property
    def loss_scale(self) -> float:
        """The user's loss divided by ``1/2 sum eps^2``."""
        return loss_scale(self.loss, self.n_outputs)

    @property
    def step_size(self) -> float:
        """``eta``: the rate that takes the same steps on ``1/2 sum eps^2``."""
        return self.learning_rate * self.loss_scale

    def loss_of(self, residuals: Array) -> Array:
        """Return the user's loss of residuals that lie along the last axis."""
        return self.loss_scale / 2 * np.vecdot(residuals, residuals)

    def stability_limit(self, curvatures: Array) -> float:
        """Return the learning rate at which whole steps stop converging along the steepest mode."""
        return stability_limit(float(curvatures.max(initial=0)), self.loss_scale)

    def require_stable(self, curvatures: Array) -> None:
        """Refuse a learning rate at or above the stability limit. Gradient flow has none."""
        limit = self.stability_limit(curvatures)
        # The second test catches a rate that reaches the limit only through rounding.
        if not self.flow and (self.learning_rate >= limit or (self.step_size * curvatures >= 2).any()):
            raise ValueError(
                f"learning_rate={self.learning_rate!r} is at or above the stability limit {limit:.6g} for "
                f"loss={self.loss!r}, so descent does not converge. Choose a smaller learning_rate."
            )

    def times(self, t: Any) -> Array:
        """Return one time or a sequence of times as a checked float array of shape ``()`` or ``(T,)``."""
        times = to_numpy(_without_long_integers(t), "t")
        if times.dtype.kind not in "iuf" or times.ndim > 1:
            raise ValueError(
                f"t must be a real number or a flat sequence of them, got {times.dtype} values of shape "
                f"{times.shape}. Use, for example, 10, range(100) or math.inf."
            )
        times = times.astype(np.float64)
        if (invalid := times[~(times >= 0)]).size:
            raise ValueError(f"t must be at least zero, got {invalid[0]}. Use math.inf for the limit.")
        if not self.flow and (fractions := times[times != np.floor(times)]).size:
            raise ValueError(
                f"t counts whole steps, got {fractions[0]}. Round it, or set flow=True for continuous time."
            )
        return times

    def at(self, t: Any, evaluate: Callable[[Array], Array], *, block: int = 4096) -> Array:
        """Evaluate a function of checked times at `t`, in blocks so that a long curve needs little memory."""
        times = self.times(t)
        if not times.ndim:
            return evaluate(times[None])[0]
        if len(times) <= block:
            return evaluate(times)
        return np.concatenate([evaluate(times[part]) for part in slices(len(times), block)])

    def decay_rates(self, curvatures: Array) -> Array:
        """Return ``-log |rho|`` for each mode. It is infinite for a mode that one step removes.

        ``rho`` is ``1 - eta curvature`` for whole steps and ``exp(-eta curvature)`` for flow.
        """
        strides = self.step_size * curvatures
        if self.flow:
            return strides
        with np.errstate(divide="ignore"):
            # |rho| = 1 - min(stride, 2 - stride), and log1p keeps the digits of a tiny stride.
            return -np.log1p(-np.minimum(strides, 2 - strides))

    def remaining(self, curvatures: Array, times: Array, odd: Array | None = None) -> Array:
        """Return ``rho^t``, shape ``(T, r)``: the part of each mode that is left.

        For times between whole steps, `odd` says which continue the odd steps and which the even ones.
        """
        sizes = np.exp(-self._exponents(curvatures, times))
        return np.negative(sizes, out=sizes, where=self._is_flipped(curvatures, times, odd))

    def progress(self, curvatures: Array, times: Array, odd: Array | None = None) -> Array:
        """Return ``1 - rho^t``, shape ``(T, r)``, to full relative precision however small it is."""
        unsigned = -np.expm1(-self._exponents(curvatures, times))
        return np.subtract(2, unsigned, out=unsigned, where=self._is_flipped(curvatures, times, odd))

    def _exponents(self, curvatures: Array, times: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            exponents = np.outer(times, self.decay_rates(curvatures))
        exponents[times == 0] = 0  # also where the rate is infinite
        return exponents

    def _is_flipped(self, curvatures: Array, times: Array, odd: Array | None) -> Array | bool:
        """Return where ``rho^t`` is negative: on odd steps of the modes that overshoot."""
        overshoots = self.step_size * curvatures > 1
        if self.flow or not overshoots.any():
            return False
        is_odd = np.floor(times / 2) != times / 2 if odd is None else odd
        return is_odd[:, None] & overshoots


def _without_long_integers(t: Any) -> Any:
    """Turn Python integers into floats, since NumPy has no type for those beyond 64 bits."""
    if isinstance(t, range):
        return t.start + t.step * np.arange(len(t), dtype=np.float64)
    if isinstance(t, list | tuple):
        return [_without_long_integers(item) for item in t]
    return float(t) if type(t) is int else t
