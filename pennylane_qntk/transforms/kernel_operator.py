"""The kernel as an operator that is never formed."""

import functools
from typing import Any, Unpack

import numpy as np
from scipy.sparse.linalg import LinearOperator

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.inputs.data import Data
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.transforming import Subject, WithSecondBatch, transform, verb
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.theory.amplitudes import doubled, undoubled


@verb
def kernel_operator(
    model: Subject | None = None, /, **options: Unpack[Keywords]
) -> WithSecondBatch[LinearOperator]:
    """Transform a QNode into the kernel of `qntk` as a SciPy ``LinearOperator``, on NumPy vectors.

    The result takes the QNode's arguments and an optional ``x2=``. A product is one backward and one forward
    pass over the data: neither the kernel nor the Jacobian is held. The model must be free of shots.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(x, weights):
    ...     qp.RY(x * weights[0], 0)
    ...     return qp.expval(qp.X(0))
    >>> pq.kernel_operator(circuit)([1.0, 2.0], np.zeros(1)) @ np.array([1.0, 1.0])
    array([3., 6.])
    """
    return transform(model, _operator, options)


def _operator(model: Model, *, x2: Any = None) -> LinearOperator:
    left = model.data.copy()
    right = left if x2 is None else model.read_batch(x2, "x2").copy()
    layout = model.layout(left)
    if not model.is_exact:
        raise ValueError(
            "kernel_operator needs a model without shots: each product would spend new ones, and give "
            "another answer. Use jacobian, and multiply by that."
        )
    model.require_one_draw("kernel_operator")

    def product(left: Data, right: Data, vector: Any) -> Array:
        vector = finite_array(vector, "The vector", allow_complex=True)
        if layout.is_complex:
            return doubled(_real_rows_product(model, left, right, undoubled(vector, -1j)))
        return _real_rows_product(model, left, right, vector)

    return LinearOperator(
        (layout.rows, model.layout(right).rows),
        matvec=functools.partial(product, left, right),
        rmatvec=functools.partial(product, right, left),
        dtype=complex if layout.is_complex else float,
    )


def _real_rows_product(model: Model, left: Data, right: Data, vector: Array) -> Array:
    """Return ``J_left J_right^T vector``."""
    if vector.dtype.kind == "c":
        real = _real_rows_product(model, left, right, vector.real)
        return real + 1j * _real_rows_product(model, left, right, vector.imag)
    return model.tangents(left, model.weights, model.total_gradient(right, np.array(vector))[None])[0]
