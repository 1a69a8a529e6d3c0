"""Complex outputs as real ones, and the paper's complex kernels as views of the real theory.

With the loss ``1/2 sum |eps|^2``, a model with ``M`` complex outputs trains exactly as the real model
``[Re z1, Im z1, Re z2, ...]`` does, at the same learning rate. The paper works with ``[z; conj z]`` instead.
"""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.blas import inner_products

# The unit with which each axis of the meta-kernel is doubled.
META_KERNEL_UNITS = (1j, -1j, -1j)


def stack(array: Any, axis: int = 0) -> Array:
    """Return each real part followed by its imaginary part along `axis`, as in the rows of a forecast.

    >>> stack([1 + 2j, 3j])
    array([1., 2., 0., 3.])
    """
    values = np.atleast_1d(finite_array(array, "array", allow_complex=True))
    axis = normalize_axis_index(axis, values.ndim)
    shape = (*values.shape[:axis], 2 * values.shape[axis], *values.shape[axis + 1 :])
    return np.stack([values.real, values.imag], axis=axis + 1).reshape(shape)


def unstack(array: Any, axis: int = 0) -> Array:
    """Return the complex array that `stack` turns into this one.

    >>> unstack([1, 2, 0, 3])
    array([1.+2.j, 0.+3.j])
    """
    values = np.atleast_1d(finite_array(array, "array"))
    if np.moveaxis(values, axis, 0).shape[0] % 2:
        raise ValueError(
            f"array has shape {values.shape}, but axis {axis} must have even length. "
            "Give each real part, then its imaginary part."
        )
    real, imaginary = _parts(values, axis)
    return real + 1j * imaginary


def kernel_blocks(jacobian: Any, jacobian2: Any = None) -> tuple[Array, Array]:
    """Return ``K+ = J J2^H`` and ``K- = J J2^T``, each ``(M, M2)``. ``J2`` defaults to ``J``.

    >>> plus, minus = kernel_blocks([[1 + 1j]])
    >>> plus, minus
    (array([[2.+0.j]]), array([[0.+2.j]]))
    """
    left = right = checks.matrix(jacobian, "jacobian", allow_complex=True).astype(np.complex128, copy=False)
    if jacobian2 is not None:
        right = checks.matrix(jacobian2, "jacobian2", columns=left.shape[1], allow_complex=True)
    return inner_products(left, right.conj()), inner_products(left, right)


def doubled_kernel(jacobian: Any, jacobian2: Any = None) -> Array:
    """Return ``[[K+, K-], [conj K-, conj K+]]``, shape ``(2M, 2M2)``.

    One step multiplies ``[eps; conj eps]`` by ``I - (eta/2) KK``. The eigenvalues are twice those of the
    stacked model's kernel.
    """
    plus, minus = kernel_blocks(jacobian, jacobian2)
    return np.block([[plus, minus], [minus.conj(), plus.conj()]])


def doubled_meta_kernel(mu_real: Any) -> Array:
    """Turn the stacked model's meta-kernel into the paper's (S177), keeping its shape ``(2M, 2M, 2M)``.

    The result is ``mu[a, b, c] = HH_a[conj JJ_b, conj JJ_c]``, with ``JJ = [J; conj J]`` and
    ``HH = [H; conj H]``. The three axes may differ in length, as they do with test rows.
    """
    tensor = finite_array(mu_real, "mu_real")
    if tensor.ndim != 3 or any(size % 2 for size in tensor.shape):
        raise ValueError(
            f"mu_real has shape {tensor.shape}, but needs three axes of even length. "
            "Pass the meta-kernel of the stacked model."
        )
    for axis, unit in enumerate(META_KERNEL_UNITS):
        tensor = doubled(tensor, axis, unit)
    return tensor


def doubled(stacked: Array, axis: int = 0, unit: complex = 1j) -> Array:
    """Return ``[re + unit im; re - unit im]`` along an axis whose entries are ``re`` and ``im`` in turn."""
    real, imaginary = _parts(stacked, axis)
    return np.concatenate([real + unit * imaginary, real - unit * imaginary], axis=axis)


def undoubled(vector: Array, unit: complex = 1j) -> Array:
    """Return the vector whose product with a stacked axis is that of `vector` with the `doubled` one."""
    upper, lower = vector.reshape(2, -1)
    return np.column_stack([upper + lower, unit * (upper - lower)]).ravel()


def _parts(stacked: Array, axis: int) -> tuple[Array, Array]:
    real_rows = np.arange(0, stacked.shape[axis], 2)
    return stacked.take(real_rows, axis), stacked.take(real_rows + 1, axis)
