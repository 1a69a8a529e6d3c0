"""Averages over random draws with their standard errors, and the laws fitted to them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.support.arrays import Array, finite_array


class Estimate(NamedTuple):
    """A number or an array, and its standard error."""

    value: Any
    error: Any

    def __repr__(self) -> str:
        if np.ndim(self.value):
            return f"Estimate(value={self.value!r}, error={self.error!r})"
        return f"{self.value:.4g} +- {self.error:.2g}"


def jackknife(statistic: Callable[..., Array], *columns: Array) -> Estimate:
    """Estimate a function of the means of `columns`, whose first axis counts independent draws.

    `statistic` must keep that axis. Leaving each draw out in turn gives the error, and removes the leading
    bias: a covariance comes out unbiased.
    """
    draws = len(columns[0])
    means = [column.mean(0, keepdims=True) for column in columns]
    whole = statistic(*means)[0]
    others = (mean + (mean - column) / (draws - 1) for mean, column in zip(means, columns, strict=True))
    shifts = statistic(*others) - whole
    return Estimate(whole - (draws - 1) * shifts.mean(0), np.sqrt((draws - 1) * shifts.var(0)))


class Law:
    """Independent estimates at several sizes, and a line through their logarithms.

    The fit is least squares, weighted by the relative errors.
    """

    _unit = "size"
    _kind: str
    _parameter: str  # the property that sums up the fit

    def __init__(self, sizes: Any, estimates: Sequence[Any], name: str = "value") -> None:
        plural = f"{self._unit}s"
        self.sizes, self.name = np.array(finite_array(sizes, plural)), name
        if self.sizes.ndim != 1 or len(np.unique(self.sizes)) < 2 or self.sizes.min() <= 0:
            raise ValueError(f"{plural} must list at least two different positive numbers, got {sizes!r}.")
        pairs = np.array(finite_array(estimates, "estimates"))
        if pairs.shape != (len(self.sizes), 2):
            raise ValueError(
                f"estimates has shape {pairs.shape}. Pass one (value, error) pair for each of the "
                f"{len(self.sizes)} {plural}."
            )
        self.values, self.errors = pairs.T

    @property
    def has_fit(self) -> bool:
        """Whether every value and error is above zero, as logarithms need."""
        return bool(self._usable().all())

    @property
    def misfit(self) -> float:
        """Chi-square for each degree of freedom. Far above one, the points follow no single law."""
        residuals = np.log(self.fitted(self.sizes) / self.values) * self.values / self.errors
        return float(residuals @ residuals) / max(len(self.sizes) - 2, 1)

    def fitted(self, sizes: Any) -> Array:
        """Return the fitted line at `sizes`."""
        centre, level, slope, _ = self._fit()
        return np.exp(level + slope * (self._abscissa(finite_array(sizes, f"{self._unit}s")) - centre))

    def _abscissa(self, sizes: Array) -> Array:
        return sizes

    def _usable(self) -> Array:
        return (self.values > 0) & (self.errors > 0)

    def _fit(self) -> tuple[float, float, float, float]:
        """Return the points' weighted centre ``x`` and ``y``, the slope through it, and the slope's error."""
        if not self.has_fit:
            index = np.argmin(self._usable())
            raise ValueError(
                f"The {self.name} is {Estimate(self.values[index], self.errors[index])} at {self._unit} "
                f"{self.sizes[index]:g}, so no {self._kind} fits. Leave that {self._unit} out."
            )
        x, y, weights = self._abscissa(self.sizes), np.log(self.values), (self.values / self.errors) ** 2
        centre, level = np.average(x, weights=weights), np.average(y, weights=weights)
        spread = weights @ (x - centre) ** 2
        return centre, level, float(weights @ ((x - centre) * (y - level)) / spread), float(spread**-0.5)

    def __repr__(self) -> str:
        fit = "no fit"
        if self.has_fit:
            fit = f"{self._parameter} {getattr(self, self._parameter)}, misfit {self.misfit:.2g}"
        return f"{type(self).__name__}({self.name}: {fit})"


class PowerLaw(Law):
    """A `Law` proportional to ``width ** slope``.

    Args:
        widths: At least two different positive numbers.
        estimates: A ``(value, error)`` pair for each width.
        name: What was measured, for messages and figures.

    >>> law = pq.theory.PowerLaw([1, 10, 100], [(2.0, 0.02), (0.2, 0.002), (0.02, 0.0002)])
    >>> law.slope
    -1 +- 0.0031
    """

    _unit, _kind, _parameter = "width", "power law", "slope"

    def __init__(self, widths: Any, estimates: Sequence[Any], name: str = "value") -> None:
        super().__init__(widths, estimates, name)
        self.widths = self.sizes

    @property
    def slope(self) -> Estimate:
        """The exponent, with the error that the draws alone give it."""
        return Estimate(*self._fit()[2:])

    def _abscissa(self, sizes: Array) -> Array:
        return np.log(sizes)


class ExponentialLaw(Law):
    """A `Law` proportional to ``exp(-rate * size)``, with the arguments of `PowerLaw`.

    >>> pq.theory.ExponentialLaw([1, 2, 3], [(4.0, 0.04), (2.0, 0.02), (1.0, 0.01)]).factor
    0.5 +- 0.0035
    """

    _kind, _parameter = "exponential", "factor"

    @property
    def rate(self) -> Estimate:
        """The rate of decay, with the error that the draws alone give it. It is negative for growth."""
        _, _, slope, error = self._fit()
        return Estimate(-slope, error)

    @property
    def factor(self) -> Estimate:
        """``exp(-rate)``: what one more qubit or layer multiplies the value by."""
        rate, error = self.rate
        return Estimate(math.exp(-rate), math.exp(-rate) * error)


class ConcentrationScan(NamedTuple):
    """How the kernel of a family of circuits changes with its size.

    Attributes:
        kernel: The mean of ``K[a, a]`` over outputs and draws.
        gradient: The same for each weight: the mean square derivative, which a barren plateau shrinks.
        spread: The standard deviation between draws of the mean ``K[a, a]``.
    """

    kernel: ExponentialLaw
    gradient: ExponentialLaw
    spread: ExponentialLaw
