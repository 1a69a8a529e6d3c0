"""The meta-kernel, whole or contracted with vectors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol, Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.tapes import tape_transform
from pennylane_qntk.models.transforming import Subject, transform, verb
from pennylane_qntk.support.arrays import Array, UserArray, finite_array
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.theory.amplitudes import META_KERNEL_UNITS, doubled, undoubled


class WithContraction(Protocol):
    def __call__(
        self, *args: Any, x_test: Any = None, contract: Sequence[Any] | None = None, **kwargs: Any
    ) -> UserArray: ...


def _dqntk(model: Model, *, x_test: Any = None, contract: Sequence[Any] | None = None) -> UserArray:
    data = model.data if x_test is None else model.joined_with(model.read_batch(x_test, "x_test"))
    layout, weights = model.layout(data), len(model.weights)
    model.require_one_draw("the meta-kernel")
    vectors = _read_vectors(contract, layout.rows, layout.is_complex)
    sizes = [layout.rows if vector is None else 1 for vector in vectors]
    # With shots, the product of a Jacobian with itself would be biased.
    runs = 1 if model.is_exact else 2
    tensors = 8 if layout.is_complex else 2 * runs - 1
    slopes = (min(*sizes[1:], weights) + min(sizes[1:])) * weights
    size = sizes[0] * (tensors * sizes[1] * sizes[2] + slopes) + runs * layout.rows * weights
    shape = tuple(layout.rows for vector in vectors if vector is None)
    what = f"A meta-kernel of shape {shape}"
    model.require_room(size, what, "Contract it with vectors, as in contract=(None, u, v)")

    model.require_budget((data, "jacobian", runs), (data, "hessian_along", 1))
    jacobians = [model.jacobian(data, model.weights)[1] for _ in range(runs)]
    if layout.is_complex:
        result = _contract_doubled(model, data, jacobians, vectors)
    else:
        result = _contract(model, data, jacobians, *vectors)
    if runs > 1 and vectors[1] is None and vectors[2] is None:
        result = (result + result.swapaxes(1, 2)) / 2
    return model.convert(result.reshape(shape))


def _contract(model: Model, data: Any, jacobians: list[Array], first: Any, second: Any, third: Any) -> Array:
    """Return ``H_a[J_b, J_c]``. An axis with a vector is summed with it, to length one."""
    left = jacobians[0] if second is None else (second @ jacobians[0])[None]
    right = jacobians[-1] if third is None else (third @ jacobians[-1])[None]
    if len(left) > len(right):
        return _contract(model, data, jacobians, first, third, second).swapaxes(1, 2)
    weights = left.shape[1]
    directions = left if len(left) <= weights else np.eye(weights)
    if first is None:
        slopes = model.hessian_along(data, model.weights, directions).swapaxes(0, 1)
    else:
        slopes = model.total_gradient(data, first, directions)[None]
    if directions is not left:
        with quiet_blas(int(slopes.size * len(left))):
            slopes = left @ slopes
    return inner_products(slopes.reshape(-1, weights), right).reshape(len(slopes), len(left), len(right))


def _contract_doubled(model: Model, data: Any, jacobians: list[Array], vectors: list[Any]) -> Array:
    """Return `_contract` for complex outputs: the real tensor, with each axis doubled by its unit."""
    # Each axis is kept, or contracted with the real and the imaginary part of a vector in turn.
    parts_by_axis: list[list[tuple[complex, Any]]] = []
    for vector, unit in zip(vectors, META_KERNEL_UNITS, strict=True):
        real = None if vector is None else undoubled(vector, unit)
        parts_by_axis.append([(1, None)] if real is None else [(1, real.real), (1j, real.imag)])
    result: Any = 0
    for combination in itertools.product(*parts_by_axis):
        factors, parts = zip(*combination, strict=True)
        result = result + math.prod(factors) * _contract(model, data, jacobians, *parts)
    for axis, (vector, unit) in enumerate(zip(vectors, META_KERNEL_UNITS, strict=True)):
        result = doubled(result, axis, unit) if vector is None else result
    return result


def _read_vectors(contract: Sequence[Any] | None, rows: int, is_complex: bool) -> list[Any]:
    if contract is None:
        return [None] * 3
    if not isinstance(contract, tuple | list) or len(contract) != 3:
        raise ValueError(f"contract must hold a vector or None for each of the three axes, got {contract!r}.")
    vectors = [
        None if v is None else finite_array(v, "contract", allow_complex=is_complex).ravel() for v in contract
    ]
    for vector in vectors:
        if vector is not None and len(vector) != rows:
            raise ValueError(
                f"contract holds a vector of length {len(vector)}, but the axes have length {rows}."
            )
    return vectors


@tape_transform(_dqntk, lambda model: [2] if model.is_exact else [1, 1, 2])
@verb
def dqntk(model: Subject | None = None, /, **options: Unpack[Keywords]) -> WithContraction:
    """Transform a QNode into its meta-kernel ``mu[a, b, c] = H_a[J_b, J_c]``, shape ``(M, M, M)``.

    ``H_a`` is the exact Hessian of output ``a``. The cost is that of ``min(M, P)`` derivatives of the
    Jacobian. Without data the shape is ``(1, 1, 1)``. Complex outputs give the doubled tensor,
    ``(2M, 2M, 2M)``. Given a tape, it returns ``(tapes, postprocessing)``.

    The result takes the QNode's arguments and two keywords. ``x_test=`` appends test rows to all three
    axes. ``contract=(u, v, w)`` sums each axis with its vector, or keeps it where that is None, without
    forming the tensor.

    Args:
        model: A QNode written for one sample, a torch module, or a tape. Leave it out to get a decorator.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(x, weights):
    ...     qp.RY(x + weights[0], 0)
    ...     return qp.expval(qp.Z(0))
    >>> X, ones = np.linspace(0, 1, 5000), np.ones(5000)
    >>> pq.dqntk(circuit)(X[:4], np.zeros(1)).shape
    (4, 4, 4)
    >>> pq.dqntk(circuit)(X, np.zeros(1), contract=(None, ones, ones)).shape
    (5000,)
    """
    return transform(model, _dqntk, options)
