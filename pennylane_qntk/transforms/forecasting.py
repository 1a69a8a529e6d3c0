"""Gathers the derivatives that each theory of training needs."""

from typing import Any

import numpy as np

from pennylane_qntk.arrays import one_of
from pennylane_qntk.engines.memory import require
from pennylane_qntk.results.forecast import Forecast
from pennylane_qntk.results.forecast_inputs import ForecastInputs, has_closed_form
from pennylane_qntk.results.layout import View
from pennylane_qntk.results.losses import read_targets
from pennylane_qntk.results.measurement import jacobians_held, measure
from pennylane_qntk.theory.spectrum import factoring_entries
from pennylane_qntk.transforms.dispatch import apply
from pennylane_qntk.transforms.preflight import check_rank_tolerance, try_loss
from pennylane_qntk.transforms.problem import Problem
from pennylane_qntk.transforms.recipe import Recipe

# Outputs, targets, residuals and their passing copies.
_VECTORS = 8
THEORIES = ("frozen", "dqntk", "hessian")


def forecast(
    model: Any = None,
    /,
    *,
    learning_rate: Any,
    theory: str = "frozen",
    loss: Any = "sum",
    momentum: float | None = None,
    nesterov: bool | None = None,
    weight_decay: float | None = None,
    flow: bool = False,
    rank_tolerance: float | None = None,
    **options: Any,
) -> Any:
    """Transform a QNode into a `Forecast` of ``weights -= learning_rate * gradient``.

    The result takes the QNode's arguments, the targets ``y=`` and optional test inputs ``x_test=``.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        learning_rate: The step size. It must be below the stability limit. For a rate for each group, pass
            a ``torch.optim.SGD``, its parameter groups, or a dict from the name of a parameter,
            submodule or QNode argument to its rate. Eigenvalues and limits then refer to the largest rate.
            A ``qp.GradientDescentOptimizer`` or ``qp.MomentumOptimizer`` works too.
        theory: ``"frozen"`` holds the kernel at its starting value: one Jacobian, and an error of second
            order in the starting residual. ``"dqntk"`` adds the complete first correction: one derivative of
            the Jacobian for each mode, and third order. ``"hessian"`` is for the approach to a minimum at
            which a large residual remains.
        loss: ``"sum"`` for ``1/2 sum (z - y)^2``, ``"mean"`` for ``torch.nn.MSELoss``, ``"cross_entropy"`` or
            ``"binary_cross_entropy"`` for the mean loss of logits, a torch loss, or a function of
            ``(outputs, y)`` in torch or ``pennylane.numpy``, which gets None if there are no targets.
        momentum: As in ``torch.optim.SGD``. By default that of the optimiser, with its buffers, or none.
        nesterov: Likewise.
        weight_decay: Likewise. The loss that is reported leaves the penalty out. These three, and losses
            other than the first two, need ``theory="frozen"`` and whole steps.
        flow: Forecast gradient flow, at real times, in place of whole steps.
        rank_tolerance: Singular values below this fraction of the largest count as zero. Default 1e-8.
            With shots, so do those that noise alone could produce.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(weights):
    ...     qp.RY(weights[0], 0)
    ...     return qp.expval(qp.X(0))
    >>> future = pq.forecast(circuit, learning_rate=0.5)(np.zeros(1), y=0.1)
    >>> future.train([0, 1, math.inf]).round(3).tolist()
    [[0.0], [0.05], [0.1]]
    """
    recipe = Recipe(learning_rate, loss, momentum, nesterov, weight_decay)
    one_of(theory, "theory", THEORIES)
    one_of(flow, "flow", (False, True))
    check_rank_tolerance(rank_tolerance)

    def compute(problem: Problem, y: Any = None, x_test: Any = None) -> Forecast:
        problem, rule = recipe.applied_to(problem)
        is_stepped = not has_closed_form(recipe.loss, rule)
        if is_stepped and (flow or theory != "frozen"):
            raise ValueError(
                f"{'flow=True' if flow else f'theory={theory!r}'} covers a squared loss without momentum or "
                'weight_decay only. Use theory="frozen" and whole steps, or train pq.linearize(order=2).'
            )
        test = None if x_test is None else problem.other_data(x_test, "x_test")
        view = problem.view(test)._replace(max_memory=problem.model.max_memory)
        targets, library = read_targets(recipe.loss, y, view.train), recipe.loss_library(problem, y)
        try_loss(problem, recipe.loss, library, targets, order=2)
        _require_room(theory, is_stepped, view, problem)
        second_order = [(problem.data, 2, theory != "frozen"), (test, 2, theory == "dqntk")]
        problem.require_budget(
            (problem.data, 1, problem.model.measurement_runs),
            (test, 1, 1),
            *(need for need in second_order if need[2]),
        )
        inputs = ForecastInputs(
            theory=theory,
            loss=recipe.loss,
            loss_library=library,
            rule=rule,
            flow=flow,
            rank_tolerance=rank_tolerance,
            targets=targets,
            weights=problem.weights,
            **_measured_inputs(problem),
        )
        if test is not None:
            inputs.test_outputs, inputs.test_jacobian = problem.jacobian(test)
        if theory == "hessian":
            curvature = problem.curvature(
                problem.data, np.eye(len(problem.weights)), inputs.outputs - targets
            )
            inputs.curvature = (curvature + curvature.T) / 2
        if theory == "dqntk":
            inputs.directions = directions = inputs.frozen.spectrum.require_weight_vectors().T
            inputs.derivatives = problem.hessian_along(problem.data, directions)
            inputs.test_derivatives = None if test is None else problem.hessian_along(test, directions)
        return Forecast(inputs, view)

    return apply(model, compute, ("y", "x_test"), options)


def _measured_inputs(problem: Problem) -> dict[str, Any]:
    """Return what a forecast keeps of a measurement. Of the Jacobian's noise, that is only the floor."""
    measured = measure(problem.model, problem.data, problem.weights)
    kept = {"outputs": measured.outputs, "jacobian": measured.jacobian, "noise_floor": measured.noise_floor()}
    if measured.noise is not None:
        kept |= {"output_errors": measured.noise.outputs, "error_shares": measured.noise.shares}
    return kept


def _require_room(theory: str, is_stepped: bool, view: View, problem: Problem) -> None:
    weights, training_rows = len(problem.weights), view.train.rows
    test_rows = view.test.rows if view.test else 0
    rows, modes = training_rows + test_rows, min(training_rows, weights)
    kept = rows * (weights + _VECTORS) + test_rows * modes
    further = {
        "frozen": is_stepped * (4 * training_rows * modes + 4 * weights * modes + 16 * modes**2),
        "dqntk": 2 * modes * rows * weights,
        "hessian": 5 * weights**2 + 2 * rows * weights,
    }
    copies = jacobians_held(problem.model) - 1
    kept, noise = kept + copies * training_rows, copies * training_rows * weights
    entries = kept + max(noise, factoring_entries(training_rows, weights) + further[theory])
    what = f'A forecast with theory="{theory}" for {rows} outputs and {weights} weights'
    require(8 * entries, problem.model.max_memory, what, "Pass fewer samples")
