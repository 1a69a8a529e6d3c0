"""What shot noise does to a kernel and to a loss."""

from collections.abc import Callable

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import quiet_blas

LossOfOutputs = Callable[[Array], float]


def sample_covariances(errors: Array, shares: Array, samples: int) -> Array:
    """Return ``sum_r shares[r] E_r E_r^T`` within each sample, shape ``(N, d, d)``.

    `errors` holds the ``E_r``, shape ``(R, M, P)``.
    """
    blocks = errors.reshape(len(errors), samples, errors.shape[1] // samples, errors.shape[2])
    return np.einsum("r,rnap,rnbp->nab", shares, blocks, blocks)


def is_quadratic(loss: LossOfOutputs, outputs: Array) -> bool:
    """Whether `loss` is a parabola towards zero, and along a random line far to both sides of `outputs`."""
    direction = np.random.default_rng(0).normal(size=len(outputs)) * (1 + np.abs(outputs))
    # The first line stays in the domain of a loss of probabilities, which a GPU may not survive leaving.
    return _is_parabola(loss, outputs, -outputs / 8) and _is_parabola(
        loss, outputs - 3 * direction, direction
    )


def _is_parabola(loss: LossOfOutputs, start: Array, step: Array) -> bool:
    try:
        with np.errstate(all="ignore"):
            values = np.array([loss(start + count * step) for count in range(7)])
    except (ArithmeticError, AssertionError, RuntimeError, ValueError):  # a parabola's domain has no end
        return False
    return bool(np.isfinite(values).all() and np.abs(np.diff(values, 3)).max() <= 1e-5 * np.abs(values).max())


def quadratic_bias(loss: LossOfOutputs, outputs: Array, errors: Array, shares: Array) -> float:
    """Return what noise adds to a quadratic `loss`, if its covariance is ``sum_r shares[r] e_r e_r^T``."""
    means = np.array([loss(outputs + error) + loss(outputs - error) for error in errors]) / 2
    return float(shares @ (means - loss(outputs)))


def noise_floor(draws: Array) -> float:
    """Return the singular value that errors like `draws` can produce alone. A mode below it may not exist."""
    with quiet_blas(int(draws.size * min(draws.shape[1:]))):
        sizes = np.linalg.svdvals(draws)[:, 0]
    return float(sizes.mean() + 3 * sizes.std()) if len(draws) > 1 else 1.5 * float(sizes[0])
