"""Losses as functions of the flat training outputs."""

import abc
import dataclasses
from typing import Any, Self

import numpy as np
import scipy.special

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.theory.dynamics.descent import Loss, loss_scale

# Which samples: a slice, or their indices.
Batch = slice | Array


@dataclasses.dataclass(eq=False)
class Objective(abc.ABC):
    """A loss of the flat outputs, shape ``(M,)``, against `targets` whose first axis is the samples."""

    targets: Any

    def of_batch(self, batch: Batch) -> Self:
        """Return the same loss of the outputs for some of the samples. A mean is then over those."""
        return dataclasses.replace(self, targets=self.targets[batch])

    @abc.abstractmethod
    def value(self, outputs: Array) -> float: ...

    @abc.abstractmethod
    def gradient(self, outputs: Array) -> Array: ...

    @abc.abstractmethod
    def curvature(self, outputs: Array, slopes: Array) -> Array:
        """Return ``slopes^T H slopes``, for the loss's Hessian ``H`` and `slopes` of shape ``(M, n)``."""


class ConvexObjective(Objective):
    """A convex loss that is flat along the same directions everywhere, so that its minimum can be found."""

    @abc.abstractmethod
    def root(self, outputs: Array, slopes: Array) -> Array:
        """Return ``R slopes``, where ``H = R^T R``."""

    def curvature(self, outputs: Array, slopes: Array) -> Array:
        root = self.root(outputs, slopes)
        return root.T @ root


@dataclasses.dataclass(eq=False)
class SquaredError(ConvexObjective):
    """``1/2 sum (z - targets)^2``, or with ``loss="mean"`` the mean square."""

    loss: Loss = "sum"

    @property
    def _scale(self) -> float:
        return loss_scale(self.loss, self.targets.size)

    def value(self, outputs: Array) -> float:
        residuals = outputs - self.targets.ravel()
        return self._scale / 2 * float(residuals @ residuals)

    def gradient(self, outputs: Array) -> Array:
        return self._scale * (outputs - self.targets.ravel())

    def root(self, outputs: Array, slopes: Array) -> Array:
        return self._scale**0.5 * slopes


@dataclasses.dataclass(eq=False)
class CrossEntropy(ConvexObjective):
    """The mean cross-entropy of logits. Each row of the targets, shape ``(N, d)``, sums to about one."""

    def __post_init__(self) -> None:
        self._shares = self.targets / len(self.targets)
        self._totals = self._shares.sum(axis=1, keepdims=True)

    def value(self, outputs: Array) -> float:
        return -float(np.sum(self._shares * self._log_softmax(outputs)))

    def gradient(self, outputs: Array) -> Array:
        return (self._totals * np.exp(self._log_softmax(outputs)) - self._shares).ravel()

    def root(self, outputs: Array, slopes: Array) -> Array:
        chances = np.exp(self._log_softmax(outputs))
        by_class = slopes.reshape(*chances.shape, slopes.shape[1])
        centred = by_class - chances[:, None] @ by_class
        centred *= np.sqrt(self._totals * chances)[:, :, None]
        return centred.reshape(slopes.shape)

    def _log_softmax(self, outputs: Array) -> Array:
        return scipy.special.log_softmax(outputs.reshape(self._shares.shape), axis=1)


class BinaryCrossEntropy(ConvexObjective):
    """The mean binary cross-entropy of logits, against probabilities."""

    def value(self, outputs: Array) -> float:
        ones = self.targets.ravel()
        return float(np.mean(ones * np.logaddexp(0, -outputs) + (1 - ones) * np.logaddexp(0, outputs)))

    def gradient(self, outputs: Array) -> Array:
        return (scipy.special.expit(outputs) - self.targets.ravel()) / len(outputs)

    def root(self, outputs: Array, slopes: Array) -> Array:
        variances = scipy.special.expit(outputs) * scipy.special.expit(-outputs)
        return np.sqrt(variances / len(outputs))[:, None] * slopes
