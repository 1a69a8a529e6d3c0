"""Means, spreads and covariances over random draws, with their standard errors."""

from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.support.memory import slices
from pennylane_qntk.theory.estimates import Estimate

_BLOCK_NUMBERS = 1 << 14


class Moments(NamedTuple):
    """The mean of each entry over the draws, and its variance between them. Both are unbiased."""

    mean: Estimate
    variance: Estimate

    @property
    def spread(self) -> Estimate:
        """The standard deviation between draws. A variance that shots made negative counts as zero."""
        value, error = self.variance
        value = (value + abs(value)) / 2
        # To first order this is error / (2 spread), but it stays finite at zero.
        return Estimate(value**0.5, (value + error) ** 0.5 - value**0.5)


class JointMoments(NamedTuple):
    """The mean of the outputs, and their covariance, whose ``M`` rows go sample by sample."""

    mean: Estimate
    covariance: Estimate


class RunningMoments:
    """Collects `Moments` chunk by chunk, in memory that does not grow with the number of draws."""

    def __init__(self) -> None:
        self._count = 0
        self._origin: Any = None
        self._sums: list[Any] = [0.0] * 5

    def add(self, first: Array, second: Array | None = None) -> None:
        """Add draws along the first axis.

        `second` measures the same draws with independent noise, which then stays out of the variance.
        """
        if self._origin is None:  # powers about a distant origin would lose their digits
            self._origin = first.mean(0)
        value = first - self._origin
        if second is None:
            square = value * value
        else:
            other = second - self._origin
            value, square = (value + other) / 2, value * other
        self._count += len(value)
        products = ((value, value), (square, square), (value, square))
        terms = [value.sum(0), square.sum(0), *(np.einsum("s...,s...->...", *pair) for pair in products)]
        self._sums = [total + term for total, term in zip(self._sums, terms, strict=True)]

    def result(self) -> Moments:
        """Return the moments of two or more draws."""
        v, s, vv, ss, vs = (total / self._count for total in self._sums)
        noise_of_mean = np.maximum(vv - v * v, 0) / (self._count - 1)
        scatter = (ss - s * s) - 4 * v * (vs - v * s) + 4 * v * v * (vv - v * v)
        return Moments(
            Estimate(self._origin + v, np.sqrt(noise_of_mean)),
            Estimate(s - v * v + noise_of_mean, np.sqrt(np.maximum(scatter, 0) / (self._count - 1))),
        )


def mean_of(values: Array) -> Estimate:
    """Return the mean over the draws along the first axis."""
    return Estimate(values.mean(0), values.std(0, ddof=1) / np.sqrt(len(values)))


def covariance_of(left: Array, right: Array, out: Array | None = None) -> Estimate:
    """Return the covariance of each column of `left` with each of `right`. Rows are draws.

    The value and its error are written to the two matrices of `out`, and no third one is formed.
    """
    draws = len(left)
    left, right = (left - left.mean(0)).T, (right - right.mean(0)).T
    value, error = np.empty((2, len(left), len(right))) if out is None else out
    squares = right**2
    for rows in slices(len(left), max(len(left) // 16, _BLOCK_NUMBERS // len(right))):
        mean = inner_products(left[rows], right) / draws
        scatter = np.maximum(inner_products(left[rows] ** 2, squares) / draws - mean**2, 0)
        value[rows], error[rows] = mean * draws / (draws - 1), np.sqrt(scatter / (draws - 1))
    return Estimate(value, error)


def joint_moments(first: Array, second: Array | None = None) -> JointMoments:
    """Return the moments of draws of shape ``(draws, M)``. `second` is as in `RunningMoments.add`."""
    if second is None:
        return JointMoments(mean_of(first), covariance_of(first, first))
    value, error = covariance_of(first, second)
    # The outputs of one sample share their shots, so only the pair gives a covariance without them.
    symmetric = Estimate((value + value.T) / 2, (error + error.T) / 2)
    return JointMoments(mean_of((first + second) / 2), symmetric)
