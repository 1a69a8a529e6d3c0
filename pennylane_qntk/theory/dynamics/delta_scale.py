"""The paper's small parameter ``delta``."""

from dataclasses import dataclass
from typing import Any

from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.checks import positive_number


@dataclass(frozen=True)
class DeltaScale:
    """Converts from angles ``theta`` to the paper's ``phi``, with ``theta = theta* + delta phi``.

    The scale changes no physics: descent on ``phi`` is descent on ``theta`` at `angle_learning_rate`.
    Everything else in this package has ``delta = 1``.

    >>> scale = DeltaScale(0.5)
    >>> scale.kernel([[8]]), scale.angle_learning_rate(1)
    (array([[2.]]), 0.25)
    """

    delta: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", positive_number(self.delta, "delta"))

    def angle_learning_rate(self, learning_rate: float) -> float:
        """Return the rate on ``theta`` that takes the same steps as this rate on ``phi``."""
        return self.delta**2 * positive_number(learning_rate, "learning_rate")

    def jacobian(self, jacobian: Any) -> Array:
        """Return ``delta J``."""
        return self._scaled(jacobian, "jacobian", 1)

    def hessians(self, hessians: Any) -> Array:
        """Return ``delta^2 H``."""
        return self._scaled(hessians, "hessians", 2)

    def kernel(self, kernel: Any) -> Array:
        """Return ``delta^2 K`` (eq 8, 30)."""
        return self._scaled(kernel, "kernel", 2)

    def meta_kernel(self, mu: Any) -> Array:
        """Return ``delta^4 mu`` (eq 16, 45)."""
        return self._scaled(mu, "mu", 4)

    def _scaled(self, value: Any, name: str, power: int) -> Array:
        return self.delta**power * finite_array(value, name, allow_complex=True)
