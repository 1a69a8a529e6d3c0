"""The linearised and quadratic models."""

from typing import Any, Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.inputs.data import Data
from pennylane_qntk.models.model import Model, Quantity
from pennylane_qntk.models.transforming import Subject, WithTestData, transform, verb
from pennylane_qntk.results.expansion import Expansion, Terms
from pennylane_qntk.results.view import View
from pennylane_qntk.support.checks import one_of


@verb
def linearize(
    model: Subject | None = None, /, *, order: int = 1, **options: Unpack[Keywords]
) -> WithTestData[Expansion]:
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

    def compute(model: Model, *, x_test: Any = None) -> Expansion:
        test = None if x_test is None else model.read_batch(x_test, "x_test")
        view, size = View.of(model, test), len(model.weights)
        what = f"An expansion of order={order} for {view.rows} outputs and {size} weights"
        model.require_room(view.rows * size + (order - 1) * (view.rows + 1) * size**2, what)
        needs: list[tuple[Quantity, int]] = [("jacobian", 1), ("hessian_along", order - 1)]
        model.require_budget(*((data, *need) for data in (model.data, test) for need in needs))

        def terms(data: Data) -> Terms:
            hessians = model.hessian_along(data, model.weights, np.eye(size)) if order == 2 else None
            return Terms(*model.jacobian(data, model.weights), hessians)

        return Expansion(model.weights, terms(model.data), test and terms(test), view)

    return transform(model, compute, options)
