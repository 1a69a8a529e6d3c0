"""The linearised and quadratic models, and the kernel as an operator that is never formed."""

import functools
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from pennylane_qntk.arrays import Array, finite_array, library_of, one_of
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.engines.memory import require
from pennylane_qntk.results.expansion import Expansion, Terms
from pennylane_qntk.transforms.dispatch import apply
from pennylane_qntk.transforms.problem import Problem

_CHUNK_BYTES = 1 << 26


def linearize(model: Any = None, /, *, order: int = 1, **options: Any) -> Any:
    """Transform a QNode into its `Expansion` about the given weights, on which any optimiser can run.

    The result takes the QNode's arguments and optional test inputs ``x_test=``.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        order: 1 for the linearised model, which holds the Jacobian. 2 for the quadratic model, which also
            holds every output's Hessian, ``8 M P^2`` bytes.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(weights):
    ...     qp.RY(weights[0], 0)
    ...     return qp.expval(qp.Z(0))
    >>> pq.linearize(circuit, order=2)(np.zeros(1))(np.array([0.2]))
    array([0.98])
    """
    one_of(order, "order", (1, 2))
    order = int(order)

    def compute(problem: Problem, x_test: Any = None) -> Expansion:
        test = None if x_test is None else problem.other_data(x_test, "x_test")
        view, size = problem.view(test), len(problem.weights)
        rows = view.train.rows + (view.test.rows if view.test else 0)
        what = f"An expansion of order={order} for {rows} outputs and {size} weights"
        needed = 8 * (rows * size + (order - 1) * (rows + 1) * size**2)
        require(needed, problem.model.max_memory, what, "Pass fewer samples")
        problem.require_budget(*((data, n + 1, 1) for data in (problem.data, test) for n in range(order)))

        def terms(data: Data) -> Terms:
            hessians = problem.hessian_along(data, np.eye(size)) if order == 2 else None
            return Terms(*problem.jacobian(data), hessians)

        from_jax = any(library_of(block.original) == "jax" for block in problem.blocks())
        return Expansion(
            problem.weights, terms(problem.data), None if test is None else terms(test), view, from_jax
        )

    return apply(model, compute, ("x_test",), options)


def kernel_operator(model: Any = None, /, **options: Any) -> Any:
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
    return apply(model, _operator, ("x2",), options)


def _operator(problem: Problem, x2: Any = None) -> LinearOperator:
    # Products come later, when the caller's arrays may have changed.
    left = right = problem.data._replace(rows=problem.data.rows.copy())
    if x2 is not None:
        right = problem.other_data(x2, "x2")
        right = right._replace(rows=right.rows.copy())
    layout = problem.layout(left)
    if not problem.model.is_exact:
        raise ValueError(
            "kernel_operator needs a model without shots: each product would spend new ones, and give "
            "another answer. Use jacobian, and multiply by that."
        )
    problem.require_one_draw("kernel_operator")
    product = functools.partial(_doubled_product if layout.is_complex else _product, problem)
    return LinearOperator(
        (layout.rows, problem.layout(right).rows),
        matvec=functools.partial(product, left, right),
        rmatvec=functools.partial(product, right, left),
        dtype=complex if layout.is_complex else float,
    )


def _product(problem: Problem, left: Data, right: Data, vector: Any) -> Array:
    """Return ``J_left J_right^T vector`` on the real rows."""
    vector = finite_array(vector, "The vector", allow_complex=True)
    if vector.dtype.kind == "c":
        return _product(problem, left, right, vector.real) + 1j * _product(problem, left, right, vector.imag)
    model, weights = problem.model, problem.weights
    cotangents = np.array(vector).reshape(len(right.rows), -1)
    step = max(1, min(_CHUNK_BYTES, model.max_memory // 4) // weights.nbytes)
    direction = np.zeros(len(weights))
    for start in range(0, len(right.rows), step):
        part = right._replace(rows=right.rows[start : start + step])
        direction += model.gradients(part, weights, cotangents[start : start + step]).sum(axis=0)
    return model.tangents(left, weights, direction[None])[0]


def _doubled_product(problem: Problem, left: Data, right: Data, vector: Any) -> Array:
    """The doubled kernel's rows are the amplitudes, then their conjugates."""
    plain, conjugate = np.asarray(vector).reshape(2, -1)
    rows = _product(problem, left, right, np.column_stack([plain + conjugate, 1j * (conjugate - plain)]))
    return np.concatenate([rows[::2] + 1j * rows[1::2], rows[::2] - 1j * rows[1::2]])
