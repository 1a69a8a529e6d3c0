"""Ridge regression with a measured kernel, which shot noise can make indefinite."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.theory.spectrum import require_symmetric

_ASYMMETRY = 1e-5  # passes a kernel that was computed in single precision


@dataclass(frozen=True)
class RidgeSolution:
    """The coefficients, the ridge they belong to, and the eigenvalue that forced a repair, if one did."""

    coefficients: Array
    ridge: float
    offending_eigenvalue: float | None = None


def gram_matrix(value: Any, name: str = "kernel") -> Array:
    """Return a symmetric copy of `value`, which may differ from its transpose by rounding only."""
    matrix = checks.matrix(value, name)
    require_symmetric(matrix, name, _ASYMMETRY)
    return (matrix + matrix.T) / 2


def solve_ridge(gram: Array, targets: Array, ridge: float, *, project: bool = False) -> RidgeSolution:
    """Solve ``(gram + ridge I) alpha = targets`` as long as ``gram + (ridge / 2) I`` is positive definite.

    Past that point the solution can be arbitrarily large. The ridge is then raised until the condition
    holds or, with `project`, the negative modes are left out of ``alpha``, and so out of test rows too.
    """
    with quiet_blas(len(gram) ** 3):
        try:
            _cholesky(gram, ridge / 2)
            return RidgeSolution(scipy.linalg.cho_solve(_cholesky(gram, ridge), targets), ridge)
        except np.linalg.LinAlgError:
            values, vectors = np.linalg.eigh(gram)
        lowest = float(values[0])
        if project:
            values, vectors = values[values > 0], vectors[:, values > 0]
        else:
            ridge = max(ridge, -2 * lowest)
        return RidgeSolution((vectors / (values + ridge)) @ (vectors.T @ targets), ridge, lowest)


def _cholesky(gram: Array, shift: float) -> tuple[Array, bool]:
    shifted = np.array(gram, order="F")
    shifted[np.diag_indices(len(gram))] += shift
    return scipy.linalg.cho_factor(shifted, overwrite_a=True, check_finite=False)
