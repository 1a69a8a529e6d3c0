"""How the kernel changes with the weights: the meta-kernel, the effective kernel and its drift."""

from typing import Any

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics, require_frozen


def meta_kernel(jacobian: Any, hessians: Any) -> Array:
    """Return the dQNTK ``mu[a, b, c] = H_a[J_b, J_c]`` (eq 15, 45), shape ``(A, M, M)``.

    `jacobian` has shape ``(M, P)`` and `hessians` ``(A, P, P)``. Each may hold training or test rows.

    >>> meta_kernel([[1, 2]], [[[0, 1], [1, 0]]])
    array([[[4.]]])
    """
    slopes = checks.matrix(jacobian, "jacobian")
    bends = checks.matrices(hessians, "hessians", slopes.shape[1])
    with quiet_blas(len(bends) * slopes.size * sum(slopes.shape)):
        return slopes @ bends @ slopes.T


def effective_kernel(jacobian: Any, derivative: Any) -> Array:
    """Return ``K^E = (J + H[u]) (J + H[u])^T`` (S19, S112): the kernel at an offset ``u`` from a point.

    `jacobian` is ``J`` at that point and `derivative` is ``H[u] = hessians @ u``, both ``(M, P)``. The
    result is exact for a quadratic model, and otherwise right to first order in ``u``.
    """
    slopes, change = _slopes_and_change(jacobian, derivative)
    moved = slopes + change
    return inner_products(moved, moved)


def delta_kernel(jacobian: Any, derivative: Any) -> Array:
    """Return ``K^Delta = J H[u]^T + H[u] J^T`` (eq 21, 39): the first-order part of `effective_kernel`.

    >>> delta_kernel([[1, 2]], [[0.5, 0]]), effective_kernel([[1, 2]], [[0.5, 0]])
    (array([[1.]]), array([[6.25]]))
    """
    half = inner_products(*_slopes_and_change(jacobian, derivative))
    return half + half.T


def kernel_drift(frozen: FrozenDynamics, mu: Any, t: Any) -> Array:
    """Return ``K(t) - K(0)`` in training, to first order in the residual (S25), shape ``(M, M)``.

    `mu` is the training outputs' `meta_kernel`. A sequence of times adds a leading axis.
    """
    require_frozen(frozen)
    size, spectrum = frozen.descent.n_outputs, frozen.spectrum
    tensor = checks.shaped(mu, "mu", (size,) * 3, "the meta-kernel of the training outputs")
    coordinates = frozen.coordinates(t)
    # The displacement is J^T times these amounts of each output.
    amounts = inner_products(np.atleast_2d(coordinates) / spectrum.singular_values, spectrum.output_vectors)
    half = inner_products(amounts, tensor.reshape(-1, size)).reshape(*coordinates.shape[:-1], size, size)
    return half + half.swapaxes(-1, -2)


def _slopes_and_change(jacobian: Any, derivative: Any) -> tuple[Array, Array]:
    slopes = checks.matrix(jacobian, "jacobian")
    return slopes, checks.shaped(derivative, "derivative", slopes.shape, "hessians @ offset")
