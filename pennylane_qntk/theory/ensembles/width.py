"""Statistics of a hybrid layer over its initialisations (Theorem 5 of Liu et al.)."""

from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.support.checks import magnitude, whole_number
from pennylane_qntk.theory.ensembles.moments import covariance_of, mean_of
from pennylane_qntk.theory.estimates import Estimate, PowerLaw, jackknife

# With two draws, leaving one out leaves no variance.
FEWEST_DRAWS = 3
# The most expectation values in one product.
FACTORS = 4
# Expectation values that are zero in theory come out below this, as do relative spreads.
_ROUNDING = 1e-13
_PAIRINGS = ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2))


class Preactivations:
    """The preactivations ``z_i(x) = sum_j W_ij q_j(x) + b_i`` of a layer, over its initialisations.

    Only the circuit is drawn. ``W`` and ``b`` are integrated exactly, through ``G = q q^T / width``, which
    leaves far less noise than drawing them. Every result is an `Estimate`.

    Args:
        expectations: ``q``, shape ``(draws, N, width)``, from independent draws. With shots, stack four
            measurements of the same draws along a new first axis, one for each factor of a product.
        weight_variance: ``C_W``; each entry of ``W`` has variance ``C_W / width``.
        bias_variance: ``C_b``, the variance of ``b``.

    >>> angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (20_000, 1, 3))
    >>> value, error = pq.theory.Preactivations(np.cos(angles)).kurtosis()
    >>> print(f"{value:.1f}", error < 0.01)
    0.5 True
    """

    def __init__(self, expectations: Any, weight_variance: float = 1.0, bias_variance: float = 0.0) -> None:
        given = np.array(finite_array(expectations, "expectations"))
        is_repeated = given.ndim == 4 and len(given) == FACTORS
        self._factors = list(given) if is_repeated else [given] * FACTORS
        self.expectations = given.mean(0) if is_repeated else given
        shape = self.expectations.shape
        if len(shape) != 3 or shape[0] < FEWEST_DRAWS or 0 in shape:
            raise ValueError(
                f"expectations has shape {shape}. Pass (draws, samples, width), with at least "
                f"{FEWEST_DRAWS} draws."
            )
        self.draws, self.samples, self.width = shape
        self.weight_variance = magnitude(weight_variance, "weight_variance")
        self.bias_variance = magnitude(bias_variance, "bias_variance")

    def two_point(self) -> Estimate:
        """Return ``E[z_i(a) z_i(b)] = C_W E[G_ab] + C_b``, shape ``(N, N)``. Between neurons it is zero."""
        q, again = self._factors[:2]
        mean, error = np.empty((2, self.samples, self.samples))
        with quiet_blas(q.size * self.samples):
            for a in range(self.samples):
                row = q @ again[:, a, :, None]
                row = (row if again is q else (row + again @ q[:, a, :, None]) / 2)[..., 0] / self.width
                mean[a], error[a] = mean_of(row)
        return Estimate(self.weight_variance * mean + self.bias_variance, self.weight_variance * error)

    def four_point(self, samples: Any = (0, 0, 0, 0), neurons: Any = (0, 0, 0, 0)) -> Estimate:
        """Return the connected ``E[z_i(a) z_j(b) z_k(c) z_l(d)]``, which is zero for a Gaussian process.

        It is ``C_W^2 Cov(G_ab, G_cd)``, summed over the ways to pair equal neurons.

        Args:
            samples: The rows ``(a, b, c, d)`` of the data.
            neurons: The labels ``(i, j, k, l)``. Only which of them are equal matters.
        """
        rows, labels = self._rows(samples), _four_indices(neurons, "neurons")
        left, right = np.zeros((2, self.draws, len(_PAIRINGS)))
        for column, (a, b, c, d) in enumerate(_PAIRINGS):
            if labels[a] == labels[b] and labels[c] == labels[d]:
                left[:, column] = self._products(rows[a], rows[b]).mean(1)
                right[:, column] = self._products(rows[c], rows[d], 1).mean(1)
        return jackknife(
            lambda x, y, xy: self.weight_variance**2 * (xy - x * y).sum(1), left, right, left * right
        )

    def kurtosis(self) -> Estimate:
        """Return the excess kurtosis ``3 C_W^2 Var(G_aa) / (C_W E[G_aa] + C_b)^2``, averaged over samples.

        This is the four-point function in units of the two-point one, so it does not fall merely because
        expectation values shrink with more qubits.
        """
        squares = np.array([np.mean(self._factors[k] * self._factors[k + 1], axis=2) for k in (0, 2)])
        scale = self.weight_variance * squares + self.bias_variance
        mean = scale.mean((0, 1))
        if (mean <= self.weight_variance * _ROUNDING**2).any():
            raise ValueError(
                f"The preactivation of sample {np.argmin(mean)} is zero in every draw, so it has no "
                "kurtosis. Choose observables that see the state, a weight_variance above zero, and enough "
                "shots if there are any."
            )
        shift = scale / mean - 1
        shift[..., np.abs(shift).max((0, 1)) < _ROUNDING] = 0
        return jackknife(
            lambda x, xx: np.mean(3 * (xx - x * x) / (1 + x) ** 2, axis=1), shift.mean(0), shift.prod(0)
        )

    def product_covariance(self, samples: Any = (0, 0, 0, 0)) -> Estimate:
        """Return ``Cov(q_j(a) q_j(b), q_k(c) q_k(d))``, shape ``(width, width)``.

        The theorem's orthogonality condition says that this matrix is diagonal.
        """
        a, b, c, d = self._rows(samples)
        return covariance_of(self._products(a, b), self._products(c, d, 1))

    def orthogonality(self, samples: Any = (0, 0, 0, 0)) -> Estimate:
        """Return the off-diagonal sum of `product_covariance`, in units of its diagonal's.

        It is zero under the orthogonality condition, and ``width - 1`` if all observables move together.
        The four-point function falls as ``1 / width`` while this stays bounded. For two different pairs of
        samples, the unit is the geometric mean of each pair's own.
        """
        a, b, c, d = self._rows(samples)
        left, right = self._products(a, b), self._products(c, d, 1)
        unit = min(np.abs(self.expectations).max(), 1)
        if unit < _ROUNDING or min(np.abs(left).max(), np.abs(right).max()) < _ROUNDING * unit**2:
            raise ValueError(
                f"The products of expectation values at samples={samples!r} are the same in every draw. "
                "Choose an ansatz that moves the observables."
            )

        def ratio(x: Array, y: Array, xx: Array, yy: Array, crossed: Array) -> Array:
            units = (xx - (x * x).sum(1)) * (yy - (y * y).sum(1))
            return (crossed - _off_diagonal(x, y)) / np.sqrt(units)

        squares = (left * self._products(a, b, 1)).sum(1), (right * self._products(c, d)).sum(1)
        if min(square.mean() for square in squares) <= 0:
            raise ValueError("Shot noise hides how the products vary. Use more shots or more draws.")
        return jackknife(ratio, left, right, *squares, _off_diagonal(left, right))

    def _products(self, a: int, b: int, pair: int = 0) -> Array:
        """Return ``q_j(a) q_j(b)`` less its mean, which would cost the covariances their digits.

        With shots, each `pair`, 0 or 1, has two measurements of its own.
        """
        products = self._factors[2 * pair][:, a] * self._factors[2 * pair + 1][:, b]
        return products - products.mean(0)

    def _rows(self, samples: Any) -> list[int]:
        rows = _four_indices(samples, "samples")
        if max(rows) >= self.samples:
            raise ValueError(f"samples={samples!r} must hold rows of the data, from 0 to {self.samples - 1}.")
        return rows

    def __repr__(self) -> str:
        return f"Preactivations(draws={self.draws}, samples={self.samples}, width={self.width})"


def _off_diagonal(left: Array, right: Array) -> Array:
    return left.sum(1) * right.sum(1) - (left * right).sum(1)


def _four_indices(values: Any, name: str) -> list[int]:
    if np.shape(values) != (4,):
        raise ValueError(f"{name} must hold four indices, as in (0, 0, 1, 1), got {values!r}.")
    return [whole_number(value, name, minimum=0) for value in values]


def meta_kernel_sizes(outputs: Array, kernels: Array, meta_kernels: Array) -> tuple[Estimate, Estimate]:
    """Return ``rms(mu)`` and ``rms(mu) rms(z) / mean(K)^2``, from diagonal entries of shape ``(draws, N)``.

    The second has no unit: it is about the share by which the kernel changes while an output moves by its
    own size.
    """
    z2, kernel, mu2 = (values.mean(1) for values in (outputs**2, kernels, meta_kernels**2))
    if not mu2.any():
        return Estimate(0.0, 0.0), Estimate(0.0, 0.0)
    return jackknife(np.sqrt, mu2), jackknife(lambda m, z, k: np.sqrt(m * z) / k**2, mu2, z2, kernel)


class WidthScan(NamedTuple):
    """How a family of networks changes with width.

    Attributes:
        kurtosis: The excess kurtosis of the last preactivations.
        meta_kernel: The root mean square of ``mu[a, a, a]``, or None if it was not asked for.
        relative_meta_kernel: The same in units of ``mean(K)^2 / rms(z)``, or None.
        ensembles: The `Preactivations` at each width.
    """

    kurtosis: PowerLaw
    meta_kernel: PowerLaw | None
    relative_meta_kernel: PowerLaw | None
    ensembles: tuple[Preactivations, ...]
