"""Gathers the derivatives that each theory of training needs."""

from typing import Any, Literal, Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.inputs.data import Data
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.transforming import Subject, WithTargetsAndTestData, transform, verb
from pennylane_qntk.results.forecast import Forecast
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.checks import one_of
from pennylane_qntk.theory.spectrum import checked_tolerance, factoring_entries
from pennylane_qntk.training.forecast_inputs import ForecastInputs, has_closed_form
from pennylane_qntk.training.learning_rates import LearningRates
from pennylane_qntk.training.losses import checked_loss, read_targets

# Outputs, targets, residuals and their passing copies.
_VECTORS = 8
THEORIES = ("frozen", "dqntk", "hessian")


@verb
def forecast(
    model: Subject | None = None,
    /,
    *,
    learning_rate: Any,
    theory: Literal["frozen", "dqntk", "hessian"] = "frozen",
    loss: Any = "sum",
    momentum: float | None = None,
    nesterov: bool | None = None,
    weight_decay: float | None = None,
    flow: bool = False,
    rank_tolerance: float | None = None,
    **options: Unpack[Keywords],
) -> WithTargetsAndTestData[Forecast]:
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
    settings = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
    rates = LearningRates(learning_rate, settings)
    loss = checked_loss(loss)
    one_of(theory, "theory", THEORIES)
    one_of(flow, "flow", (False, True))
    checked_tolerance(rank_tolerance)

    def compute(model: Model, *, y: Any = None, x_test: Any = None) -> Forecast:
        optimizer, data = rates.optimizer(model.tree), model.data
        rule = optimizer.about(model.weights)
        is_stepped = not has_closed_form(loss, rule)
        if is_stepped and (flow or theory != "frozen"):
            raise ValueError(
                f"{'flow=True' if flow else f'theory={theory!r}'} covers a squared loss without momentum or "
                'weight_decay only. Use theory="frozen" and whole steps, or train pq.linearize(order=2).'
            )
        test = None if x_test is None else model.read_batch(x_test, "x_test")
        view, (targets, library) = View.of(model, test), read_targets(model, loss, y, order=2)
        _require_room(theory, is_stepped, view, model)
        model.require_budget(
            (data, "jacobian", model.measurement_runs),
            (test, "jacobian", 1),
            (data, "hessian_along", theory != "frozen"),
            (test, "hessian_along", theory == "dqntk"),
        )
        inputs = ForecastInputs(
            theory=theory,
            loss=loss,
            loss_library=library,
            rule=rule,
            flow=flow,
            rank_tolerance=rank_tolerance,
            targets=targets,
            weights=model.weights,
            scales=optimizer.scales,
            **_measured_inputs(model, optimizer.scales),
        )
        _add_derivatives(inputs, model, test)
        return Forecast(inputs, view)

    return transform(model, compute, options)


def _measured_inputs(model: Model, scales: Array | None) -> dict[str, Any]:
    """Return what a forecast keeps of a measurement. Of the Jacobian's noise, that is only the floor."""
    measured = model.measure(model.data, model.weights)
    measured.scale_columns(scales)
    kept = {"outputs": measured.outputs, "jacobian": measured.jacobian, "noise_floor": measured.noise_floor()}
    if measured.noise is not None:
        kept |= {"output_errors": measured.noise.outputs, "error_shares": measured.noise.shares}
    return kept


def _add_derivatives(inputs: ForecastInputs, model: Model, test: Data | None) -> None:
    """Measure the test data, and the second derivatives that the theory needs."""
    scales, weights = 1.0 if inputs.scales is None else inputs.scales, model.weights
    if test is not None:
        inputs.test_outputs, inputs.test_jacobian = model.jacobian(test, weights)
        inputs.test_jacobian *= scales
    if inputs.theory == "hessian":
        residuals = inputs.outputs - inputs.targets
        curvature = model.total_gradient(model.data, residuals, np.eye(len(weights)) * scales) * scales
        inputs.curvature = (curvature + curvature.T) / 2
    if inputs.theory == "dqntk":
        inputs.directions = directions = inputs.frozen.spectrum.require_weight_vectors().T

        def along_modes(data: Data) -> Array:
            slopes = model.hessian_along(data, weights, directions * scales)
            return np.multiply(slopes, scales, out=slopes)

        inputs.derivatives, inputs.test_derivatives = along_modes(model.data), test and along_modes(test)


def _require_room(theory: str, is_stepped: bool, view: View, model: Model) -> None:
    weights, training_rows, rows = len(model.weights), view.train.rows, view.rows
    test_rows, modes = rows - training_rows, min(training_rows, weights)
    kept = rows * (weights + _VECTORS) + test_rows * modes
    further = {
        "frozen": is_stepped * (4 * training_rows * modes + 4 * weights * modes + 16 * modes**2),
        "dqntk": 2 * modes * rows * weights,
        "hessian": 5 * weights**2 + 2 * rows * weights,
    }
    copies = model.jacobians_held() - 1
    kept, noise = kept + copies * training_rows, copies * training_rows * weights
    entries = kept + max(noise, factoring_entries(training_rows, weights) + further[theory])
    what = f'A forecast with theory="{theory}" for {rows} outputs and {weights} weights'
    model.require_room(entries, what)
