"""Optimisers: how a gradient moves the weights."""

import abc
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from pennylane_qntk.support.arrays import Array


class Optimizer(abc.ABC):
    """A rule for one step. It holds its settings, such as a rate for each weight, but no state of a run."""

    @abc.abstractmethod
    def init(self, weights: Array) -> Any:
        """Return the state before the first step."""

    @abc.abstractmethod
    def step(self, weights: Array, gradient: Array, state: Any) -> tuple[Array, Any]:
        """Return the next weights and state, and change neither argument. Leading axes are separate runs."""

    @property
    def largest_rate(self) -> float | None:
        """The largest learning rate, if the rule has one."""
        return None

    @property
    def scales(self) -> Array | None:
        """The factors on the Jacobian's columns that give the kernel which governs the steps, if any."""
        return None

    @property
    def is_monotone(self) -> bool:
        """Whether, at a stable rate, every step on the full batch lowers the loss plus `penalty`."""
        return False

    def penalty(self, weights: Array) -> float:
        """Return what the rule adds to the loss that it really minimises."""
        return 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class SGD(Optimizer):
    """The rule of ``torch.optim.SGD``. Each array has one entry for each weight.

    Attributes:
        learning_rate: The step size, or an array of them.
        momentum: The share of the velocity that a step keeps, below one.
        nesterov: Whether the step looks ahead along the velocity.
        decay: The weight decay.
        pull: The gradient of the decay at zero weights, which is zero unless `about` has moved the origin.
        velocity: The momentum buffer at the start.
    """

    learning_rate: Any
    momentum: Array
    nesterov: Array
    decay: Array
    pull: Array
    velocity: Array

    @classmethod
    def plain(cls, learning_rate: float, size: int) -> "SGD":
        """Return ``weights -= learning_rate * gradient`` for `size` weights."""
        zeros = np.zeros(size)
        return cls(learning_rate, zeros, zeros > 0, zeros, zeros, zeros)

    @functools.cached_property
    def is_plain(self) -> bool:
        return not (self.momentum.any() or self.decay.any())

    @property
    def is_monotone(self) -> bool:
        return not (self.momentum * self.learning_rate).any()

    @property
    def largest_rate(self) -> float:
        return float(np.max(self.learning_rate))

    @property
    def scales(self) -> Array | None:
        """With several rates, the factors on the Jacobian's columns that give the kernel at the largest."""
        return np.sqrt(self.learning_rate / self.largest_rate) if np.ndim(self.learning_rate) else None

    def init(self, weights: Array) -> Array:
        return self.velocity

    def step(self, weights: Array, gradient: Array, state: Array) -> tuple[Array, Array]:
        if self.is_plain:
            return weights - self.learning_rate * gradient, state
        force = gradient + self.penalty_gradient(weights)
        velocity = self.momentum * state + force
        direction = np.where(self.nesterov, force + self.momentum * velocity, velocity)
        return weights - self.learning_rate * direction, velocity

    def about(self, start: Array) -> "SGD":
        """Return the rule that takes the same steps at one rate on ``u``: ``weights = start + scales u``.

        The methods from `coasting` on are for such a rule.
        """
        scales = np.ones(len(start)) if self.scales is None else self.scales
        settings = self.momentum * (scales > 0), self.nesterov & (scales > 0), scales**2 * self.decay
        pull, velocity = scales * self.penalty_gradient(start), scales * self.velocity
        return SGD(self.largest_rate, *settings, pull, velocity)

    def without_pull(self) -> "SGD":
        """Return the rule that the difference of two runs follows."""
        return dataclasses.replace(self, pull=np.zeros(len(self.pull)))

    def penalty(self, weights: Array) -> float:
        if self.is_plain:
            return 0.0
        decays = self.decay > 0
        return float(np.sum(self.penalty_gradient(weights)[decays] ** 2 / self.decay[decays])) / 2

    def penalty_gradient(self, weights: Array) -> Array:
        return self.pull + self.decay * weights

    def coasting(self) -> Array:
        """Return the displacement that the starting velocity causes in all."""
        kept = self.momentum ** (1 + self.nesterov)
        return -self.learning_rate * kept / (1 - self.momentum) * self.velocity

    def stability_limit(self, curvature: Array) -> float:
        """Return the rate at which steps start to bounce on a loss of this Hessian, decay not included."""
        room = np.sqrt(2 * (1 + self.momentum) / (1 + 2 * self.momentum * self.nesterov))
        relative = (curvature + np.diag(self.decay)) / np.outer(room, room)
        steepest = float(np.linalg.eigvalsh(relative).max(initial=0))
        return 1 / steepest if steepest else math.inf

    def factors(self, curvature: Array) -> Array:
        """Return how much one step shrinks each mode of a loss of this Hessian, in ascending order."""
        size = len(curvature)
        displacements, velocities = np.hsplit(np.eye(2 * size), 2)
        velocities = velocities * (not self.is_plain)
        after = self.without_pull().step(displacements, displacements @ curvature, velocities)
        # A mode has two roots, of which the larger lasts.
        return np.sort(np.abs(np.linalg.eigvals(np.hstack(after))))[size:]
