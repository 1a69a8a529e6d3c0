"""A model's outputs and Jacobian with their shot noise, and the figures that are unbiased in spite of it."""

from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.engines.shifts.noise_copies import ShotNoise
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.theory.shot_noise import (
    LossOfOutputs,
    is_quadratic,
    noise_floor,
    quadratic_bias,
    sample_covariances,
)

# A correction is unbiased with any number of draws, and this many add little to the noise of the shots.
NOISE_DRAWS = 16
# An error bar is itself a result, which this many draws give to 6%.
ERROR_DRAWS = 128


class Measurement(NamedTuple):
    """``z`` and ``J`` for a batch of `samples`, shapes ``(M,)`` and ``(M, P)``. Exact ones have no `noise`.

    Both are unbiased, so a product of two of their entries is too large by the covariance of the two. Each
    sample has shots of its own, so that only products within one sample need a correction.
    """

    outputs: Array
    jacobian: Array
    noise: ShotNoise | None
    samples: int

    def kernel(self, layout: Layout) -> Array:
        """Return the unbiased kernel, shape ``(M, M)``."""
        return layout.unbiased_kernel(self.jacobian, self.kernel_bias())

    def kernel_bias(self) -> Array | None:
        """Return what shots add to each sample's diagonal block of ``J J^T``, shape ``(N, d, d)``."""
        if self.noise is None:
            return None
        return sample_covariances(self.noise.jacobian, self.noise.shares, self.samples)

    def kernel_diagonal(self) -> Array:
        """Return the unbiased diagonal of ``J J^T``, shape ``(M,)``."""
        squares = np.vecdot(self.jacobian, self.jacobian)
        if self.noise is not None:
            squares -= self.noise.shares @ np.vecdot(self.noise.jacobian, self.noise.jacobian)
        return squares

    def loss_bias(self, loss: LossOfOutputs | None = None) -> float:
        """Return what shots add to a `loss` of the outputs, by default ``1/2 sum (z - y)^2`` for any ``y``.

        Only for a quadratic loss can they tell. Any other gives zero.
        """
        if self.noise is None:
            return 0.0
        errors, _, shares = self.noise
        if loss is None:
            return float(shares @ np.vecdot(errors, errors)) / 2
        return quadratic_bias(loss, self.outputs, errors, shares) if is_quadratic(loss, self.outputs) else 0.0

    def jacobian_errors(self) -> Array:
        """Return the standard error of each entry of ``J``."""
        if self.noise is None:
            return np.zeros(self.jacobian.shape)
        draws = self.noise.jacobian_draws
        return np.sqrt(np.einsum("rap,rap->ap", draws, draws) / len(draws))

    def noise_floor(self) -> float | None:
        """Return the singular value of ``J`` that its noise can reach alone."""
        return None if self.noise is None else noise_floor(self.noise.jacobian_draws)

    def scale_columns(self, scales: Array | None) -> None:
        """Multiply each column of ``J`` by its scale in place, where memory holds no second copy."""
        if scales is not None and self.jacobian.size:
            self.jacobian[...] *= scales
            if self.noise is not None:
                self.noise.jacobian[...] *= scales

    def of_columns(self, columns: Any, scales: Array | None = None) -> "Measurement":
        """Return the measurement for some of the weights, with each column of ``J`` times its scale."""

        def chosen(rows: Array) -> Array:
            return rows[..., columns] if scales is None else rows[..., columns] * scales[columns]

        noise = self.noise and self.noise._replace(jacobian=chosen(self.noise.jacobian))
        return self._replace(jacobian=chosen(self.jacobian), noise=noise)
