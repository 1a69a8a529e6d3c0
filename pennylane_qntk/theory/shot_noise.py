"""What shot noise in a Jacobian does to its kernel."""

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.blas import quiet_blas


def sample_covariances(errors: Array, shares: Array, samples: int) -> Array:
    """Return ``sum_r shares[r] E_r E_r^T`` within each sample, shape ``(N, d, d)``.

    `errors` holds the ``E_r``, shape ``(R, M, P)``.
    """
    blocks = errors.reshape(len(errors), samples, errors.shape[1] // samples, errors.shape[2])
    return np.einsum("r,rnap,rnbp->nab", shares, blocks, blocks)


def noise_floor(draws: Array) -> float:
    """Return the singular value that errors like `draws` can produce alone. A mode below it may not exist."""
    with quiet_blas(int(draws.size * min(draws.shape[1:]))):
        sizes = np.linalg.svdvals(draws)[:, 0]
    return float(sizes.mean() + 3 * sizes.std()) if len(draws) > 1 else 1.5 * float(sizes[0])
