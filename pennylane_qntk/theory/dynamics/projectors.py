"""The paper's algorithm projectors, as operators that are diagonal in the kernel's eigenbasis."""

from typing import Any

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics, require_frozen


class AlgorithmProjectors:
    """``X_parallel``, ``Z_A`` and ``Z_B`` (eq 42, 44): how the limit of training depends on the optimiser.

    Each method contracts the last two of the four indices with an ``(M, M)`` matrix, in ``O(M^2 r)`` time.
    For a singular kernel they act on its non-zero modes. Gradient flow drops every term in ``eta``.

    Attributes:
        x_parallel_eigenvalues: ``X_ij = 1 / (lam_i + lam_j - eta lam_i lam_j)``, shape ``(r, r)``.
        z_a_eigenvalues: ``1 / (lam_i lam_j) - X_ij / lam_j``.
        z_b_eigenvalues: Those of ``Z_A`` plus ``eta X_ij / 2``.

    >>> frozen = FrozenDynamics.from_kernel([[1.0]], [1], [0], learning_rate=0.75)
    >>> AlgorithmProjectors(frozen).z_b([[1.0]])
    array([[0.5]])
    """

    def __init__(self, frozen: FrozenDynamics) -> None:
        require_frozen(frozen)
        self._modes = frozen.spectrum.output_vectors
        eta = 0.0 if frozen.descent.flow else frozen.descent.step_size
        eigenvalues = frozen.spectrum.eigenvalues[:, None]
        rho = 1 - eta * eigenvalues
        self.x_parallel_eigenvalues = 1 / (eigenvalues + rho * eigenvalues.T)
        # As a product, which keeps its digits when lam_j is far below lam_i.
        self.z_a_eigenvalues = rho / eigenvalues * self.x_parallel_eigenvalues
        self.z_b_eigenvalues = self.z_a_eigenvalues + eta / 2 * self.x_parallel_eigenvalues

    def x_parallel(self, matrix: Any) -> Array:
        """Return ``eta sum_k (I - eta K)^k matrix (I - eta K)^k``."""
        return self._apply(self.x_parallel_eigenvalues, matrix)

    def z_a(self, matrix: Any) -> Array:
        """Return ``sum_cd Z_A[a, b, c, d] matrix[c, d]``."""
        return self._apply(self.z_a_eigenvalues, matrix)

    def z_b(self, matrix: Any) -> Array:
        """Return ``sum_cd Z_B[a, b, c, d] matrix[c, d]``."""
        return self._apply(self.z_b_eigenvalues, matrix)

    def _apply(self, eigenvalues: Array, matrix: Any) -> Array:
        modes = self._modes
        values = checks.shaped(matrix, "matrix", (len(modes),) * 2, "one row and column for each output")
        with quiet_blas(modes.size * len(modes)):
            return modes @ (eigenvalues * (modes.T @ values @ modes)) @ modes.T
