"""The non-zero modes of a tangent kernel: the one factorisation that every forecast uses."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.linalg

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import quiet_blas

_JACOBIAN_TOLERANCE = 1e-8
_KERNEL_TOLERANCE = 1e-7

# A generous size for the rounding error in one derivative of an output of order one.
_ENTRY_ROUNDING = 1e-14

_BLOCK_ROWS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """The thin SVD ``J = U diag(s) V^T`` cut at rank ``r``, so that ``K = U diag(s^2) U^T``.

    Attributes:
        singular_values: ``s``, shape ``(r,)``, positive and descending.
        output_vectors: ``U``, shape ``(M, r)``: the eigenvectors of the kernel, as columns.
        weight_vectors: ``V``, shape ``(P, r)``, or ``None`` if only the kernel is known.

    >>> spectrum = Spectrum.of_jacobian([[2.0, 0.0], [0.0, 1.0], [0.0, 0.0]])
    >>> spectrum.rank, spectrum.eigenvalues, spectrum.max_learning_rate
    (2, array([4., 1.]), 0.5)
    """

    singular_values: Array
    output_vectors: Array
    weight_vectors: Array | None = None

    @classmethod
    def of_jacobian(
        cls, jacobian: Any, *, rank_tolerance: float | None = None, noise_floor: float | None = None
    ) -> Self:
        """Factor an ``(M, P)`` Jacobian in ``O(M P min(M, P))`` time and ``O(M P)`` memory.

        Args:
            jacobian: One row for each output, one column for each weight.
            rank_tolerance: Singular values up to this fraction of the largest count as zero.
                The default is 1e-8, or more for single-precision input.
            noise_floor: Singular values up to this absolute size count as zero. The default,
                ``1e-14 (sqrt(M) + sqrt(P))``, gives rank 0 where a Jacobian is all rounding error.
        """
        matrix = checks.matrix(jacobian, "jacobian")
        default = max(_JACOBIAN_TOLERANCE, _precision_of(jacobian) * math.sqrt(min(matrix.shape)))
        tolerance = checked_tolerance(rank_tolerance, default)
        floor = _checked_floor(noise_floor, matrix.shape)
        left, values, right = _thin_svd(matrix)
        rank = _rank(values, tolerance, floor)
        return cls(values[:rank], left[:, :rank], right[:rank].T)

    @classmethod
    def of_kernel(
        cls, kernel: Any, *, rank_tolerance: float | None = None, noise_floor: float | None = None
    ) -> Self:
        """Factor a symmetric, positive semidefinite ``(M, M)`` kernel in ``O(M^3)`` time.

        Both cuts apply to singular values, the square roots of the eigenvalues, as in `of_jacobian`.
        Forming a kernel loses half of their digits, so `rank_tolerance` defaults to the larger of 1e-7
        and ``sqrt(M eps)``. Negative eigenvalues are refused unless they are small enough to be cut.
        """
        matrix = checks.matrix(kernel, "kernel")
        resolution = max(_KERNEL_TOLERANCE, math.sqrt(len(matrix) * _precision_of(kernel)))
        tolerance = checked_tolerance(rank_tolerance, resolution)
        floor = _checked_floor(noise_floor, matrix.shape)
        rounding = 10 * resolution**2
        require_symmetric(matrix, "kernel", rounding)
        with quiet_blas(len(matrix) ** 3):
            eigenvalues, vectors = np.linalg.eigh(matrix)
        lowest, highest = eigenvalues[[0, -1]]
        if -lowest > max(rounding * highest, tolerance**2 * highest, floor**2):
            raise ValueError(
                f"kernel must be positive semidefinite, but its eigenvalues run from {lowest:.6g} to "
                f"{highest:.6g}. Pass J @ J.T, or, if the negative ones are noise, set noise_floor above "
                f"{math.sqrt(-lowest):.3g}."
            )
        values = np.sqrt(eigenvalues[::-1].clip(min=0))
        rank = _rank(values, tolerance, floor)
        return cls(values[:rank], np.ascontiguousarray(vectors[:, ::-1][:, :rank]))

    @property
    def eigenvalues(self) -> Array:
        """The kernel's non-zero eigenvalues, descending."""
        return self.singular_values**2

    @property
    def rank(self) -> int:
        """The number of non-zero eigenvalues."""
        return len(self.singular_values)

    @property
    def max_learning_rate(self) -> float:
        """``2 / max eigenvalue``: the stability limit for the loss ``1/2 sum eps^2``. Infinite at rank 0."""
        return float(2 / self.eigenvalues[0]) if self.rank else math.inf

    def require_weight_vectors(self) -> Array:
        """Return `weight_vectors`, refusing a spectrum that came from a kernel."""
        if self.weight_vectors is None:
            raise ValueError("A kernel does not determine the weights. Use FrozenDynamics.from_jacobian.")
        return self.weight_vectors

    def __repr__(self) -> str:
        span = ", eigenvalues {:.4g} to {:.4g}".format(*self.eigenvalues[[0, -1]]) if self.rank else ""
        return f"<Spectrum: rank {self.rank} of {len(self.output_vectors)}{span}>"


def rounding_floor(shape: tuple[int, ...]) -> float:
    """Return the largest singular value that rounding alone gives a Jacobian of outputs of order one."""
    return _ENTRY_ROUNDING * sum(map(math.sqrt, shape))


def _precision_of(value: Any) -> float:
    """Return the machine epsilon of the values as the user stored them, in any array library."""
    is_single = str(getattr(value, "dtype", "")).endswith("float32")
    return 2.0**-23 if is_single else 2.0**-52


def checked_tolerance(rank_tolerance: float | None, default: float = 0.0) -> float:
    """Return a valid `rank_tolerance`, or `default` for None."""
    if rank_tolerance is None:
        return default
    tolerance = checks.magnitude(rank_tolerance, "rank_tolerance")
    if tolerance >= 1:
        raise ValueError(
            f"rank_tolerance is a fraction of the largest singular value, but is {rank_tolerance!r}. "
            "Choose a value below 1."
        )
    return tolerance


def _checked_floor(noise_floor: float | None, shape: tuple[int, ...]) -> float:
    return rounding_floor(shape) if noise_floor is None else checks.magnitude(noise_floor, "noise_floor")


def _rank(singular_values: Array, tolerance: float, floor: float) -> int:
    return int(np.count_nonzero(singular_values > max(tolerance * singular_values[0], floor)))


def factoring_entries(rows: int, columns: int) -> int:
    """Return how many numbers `Spectrum.of_jacobian` holds at its peak, beside the Jacobian itself."""
    if blocks := _blocks(rows, columns):
        triangles = len(blocks) * columns
        return (rows + triangles + 4 * blocks[0].stop) * columns + factoring_entries(triangles, columns)
    # LAPACK works on a copy, and NumPy copies its results out.
    return 3 * rows * columns + 6 * min(rows, columns) ** 2


def _blocks(rows: int, columns: int) -> list[slice]:
    """Cut a tall matrix into blocks of rows. One that is not tall enough to gain from it gives none."""
    count = rows // max(_BLOCK_ROWS, 16 * columns)
    return [slice(n * rows // count, (n + 1) * rows // count) for n in range(count)] if count > 3 else []


def _thin_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return ``U``, ``s`` and ``V^T``. A tall matrix goes block by block, so that only ``U`` is as large."""
    columns = matrix.shape[1]
    if not (blocks := _blocks(*matrix.shape)):
        return _direct_svd(matrix)
    left, triangles = np.empty(matrix.shape), np.empty((len(blocks), columns, columns))
    with quiet_blas(blocks[0].stop * columns**2):
        for block, triangle in zip(blocks, triangles, strict=True):
            left[block], triangle[:] = np.linalg.qr(matrix[block])
        rotations, values, right = _thin_svd(triangles.reshape(-1, columns))
        for block, rotation in zip(blocks, rotations.reshape(triangles.shape), strict=True):
            left[block] = left[block] @ rotation
    return left, values, right


def _direct_svd(matrix: Array) -> tuple[Array, Array, Array]:
    with quiet_blas(matrix.size * min(matrix.shape)):
        try:
            return np.linalg.svd(matrix, full_matrices=False)
        except np.linalg.LinAlgError:  # divide and conquer can fail to converge; QR iteration is sturdier
            return scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")


def require_symmetric(kernel: Array, name: str, tolerance: float) -> None:
    """Refuse a kernel that differs from its transpose by more than `tolerance` times its largest entry."""
    if kernel.shape[0] != kernel.shape[1]:
        raise ValueError(
            f"{name} has shape {kernel.shape}, but must be square. Give the kernel of the training samples."
        )
    asymmetry = kernel - kernel.T
    row, column = np.unravel_index(asymmetry.argmax(), kernel.shape)
    if asymmetry[row, column] > tolerance * np.abs(kernel).max():
        raise ValueError(
            f"{name} must be symmetric, but kernel[{row}, {column}] is {kernel[row, column]} and "
            f"kernel[{column}, {row}] is {kernel[column, row]}. If that is noise, pass (K + K.T) / 2."
        )
