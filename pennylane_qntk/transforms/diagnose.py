"""Gathers what a `Report` says about one model at one set of weights."""

import dataclasses
import math
from typing import Any, Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.rounding_error import RoundingError
from pennylane_qntk.models.transforming import Subject, WithTargets, transform, verb
from pennylane_qntk.results.report import Report
from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.theory import Descent, FrozenDynamics, Spectrum
from pennylane_qntk.theory.dynamics import advice
from pennylane_qntk.theory.dynamics.descent import Loss, loss_scale, stability_limit
from pennylane_qntk.theory.dynamics.laziness import Departure, Probe
from pennylane_qntk.theory.dynamics.subsampling import representatives
from pennylane_qntk.theory.spectrum import checked_tolerance
from pennylane_qntk.training.learning_rates import one_rate
from pennylane_qntk.training.losses import squared_loss

_PROBED_ROWS = 4096


@verb
def diagnose(
    model: Subject | None = None,
    /,
    *,
    learning_rate: Any = None,
    target_loss: float | None = None,
    loss: Any = "sum",
    rank_tolerance: float | None = None,
    **options: Unpack[Keywords],
) -> WithTargets[Report]:
    """Transform a QNode into a `Report`: its spectrum, a learning rate, a step count and how far they hold.

    The result takes the QNode's arguments and optional targets ``y=``. It costs one Jacobian and its SVD.
    Targets add second derivatives: on all the data for the rate, and on 4096 outputs for the verdict.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        learning_rate: The rate to count steps at. By default, the recommended one.
        target_loss: The loss to count steps to. By default, nine tenths of the way to the floor.
        loss: ``"sum"`` for ``1/2 sum |z - y|^2``, or ``"mean"`` for ``torch.nn.MSELoss``.
        rank_tolerance: As in `forecast`.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(weights):
    ...     qp.RZ(weights[0], 0)
    ...     qp.RY(weights[1], 0)
    ...     return qp.expval(qp.X(0))
    >>> report = pq.diagnose(circuit, learning_rate=0.1)(np.zeros(2), y=0.1)
    >>> report.rank, report.idle_weights, report.verdict, report.steps_to_target
    (1, array([0]), 'lazy', 11.0)
    """
    loss = squared_loss(loss, "diagnose")
    rate = None if learning_rate is None else one_rate(learning_rate, "diagnose")
    target = None if target_loss is None else checks.magnitude(target_loss, "target_loss")
    checked_tolerance(rank_tolerance)

    def compute(model: Model, *, y: Any = None) -> Report:
        if y is None and (rate, target) != (None, None):
            raise TypeError("learning_rate= and target_loss= serve to count steps. Pass the targets as y=.")
        return Diagnosis(model, y, loss, rank_tolerance).report(rate, target)

    return transform(model, compute, options)


def require_room(model: Model, has_targets: bool) -> None:
    """Refuse a `Diagnosis` that would not fit in memory."""
    rows, weights = model.layout(model.data).rows, len(model.weights)
    numbers = (2 + model.jacobians_held()) * rows * weights
    if has_targets and model.uses_shifts:
        numbers += _probed_samples(model) * rows // model.data.samples * weights**2
    model.require_room(numbers, f"A report on {rows} outputs and {weights} weights")


def _probed_samples(model: Model) -> int:
    samples = model.data.samples
    return min(samples, max(_PROBED_ROWS * samples // model.layout(model.data).rows, 1))


class Diagnosis:
    """The derivatives of a model at its weights, factored once. `has_advice` adds second derivatives."""

    def __init__(
        self, model: Model, y: Any, loss: Loss, rank_tolerance: float | None, has_advice: bool = True
    ) -> None:
        self._model, self._loss, data = model, loss, model.data
        self._layout = layout = model.layout(data)
        self._targets = None if y is None else layout.targets(y)
        self._loss_scale = loss_scale(loss, layout.rows)
        has_advice = has_advice and y is not None
        require_room(model, has_advice)
        model.require_budget((data, "jacobian", model.measurement_runs), (data, "hessian_along", has_advice))
        slopes = self._factor(rank_tolerance)
        self.recommended: float | None = None
        if has_advice and self._targets is not None:
            self._residuals = self.outputs - self._targets
            self.alignment = advice.alignment(self.spectrum, self._targets)
            self._probe = self._second_order(*self._representatives(slopes))
            self._sharpness, bound = advice.steepness(self.spectrum, self._probe)
            self.recommended = 1 / bound / self._loss_scale if self.spectrum.rank else None

    def _factor(self, rank_tolerance: float | None) -> Array:
        """Measure and factor the Jacobian, and return the squared length of each of its rows."""
        model = self._model
        measured = model.measure(model.data, model.weights)
        self.outputs, jacobian, noise = measured.outputs, measured.jacobian, measured.noise
        self._noise = measured.noise_floor() or 0.0
        self._output_noise = None if noise is None else (noise.outputs, noise.shares)
        rounding = RoundingError(model, self.outputs, jacobian, self._targets)
        floor = max(self._noise, rounding.floor)
        self.spectrum = Spectrum.of_jacobian(jacobian, rank_tolerance=rank_tolerance, noise_floor=floor)
        # Idle columns must not make up the weakest mode, even together, or the rank would need them.
        weakest = float(self.spectrum.singular_values.min(initial=math.inf))
        self._is_idle = rounding.idle_columns(floor, weakest / math.sqrt(len(model.weights) + 1))
        return np.vecdot(jacobian, jacobian)

    def _representatives(self, slopes: Array) -> tuple[Array, Array]:
        """Return the samples on which the verdict is reached, and for how many each stands."""
        model, samples = self._model, self._model.data.samples
        count = _probed_samples(model)
        if count == samples:
            return np.arange(samples), np.ones(samples)
        sizes = [slopes, self._residuals**2]
        if not model.uses_shifts:  # an outlier may show in its curvature alone
            direction = np.random.default_rng(0).normal(size=(1, len(model.weights)))
            bends = model.hessian_along(model.data, model.weights, direction)[0]
            sizes.append(np.vecdot(bends, bends))
        return representatives([size.reshape(samples, -1).sum(axis=1) for size in sizes], count)

    def _second_order(self, chosen: Array, multiplicities: Array) -> Probe:
        model, data = self._model, self._model.data
        residuals = self._residuals.reshape(data.samples, -1)
        probed, width = data.take(chosen), residuals.shape[1]

        def outputs(displacement: Array) -> Array:
            return model.outputs(probed, model.weights + displacement)

        probe = Probe(
            rows=(width * chosen[:, None] + np.arange(width)).ravel(),
            along=lambda direction: model.hessian_along(probed, model.weights, direction[None])[0],
            curvature=lambda directions: model.total_gradient(data, residuals, directions),
            outputs=outputs if model.is_exact else None,
            multiplicities=multiplicities.repeat(width),
        )
        if not model.uses_shifts:
            return probe
        # Shift rules measure the whole Hessian for any direction, so each is measured once and kept.
        identity, others = np.eye(len(model.weights)), np.setdiff1d(np.arange(data.samples), chosen)
        hessians = model.hessian_along(probed, model.weights, identity)
        curvature = np.einsum("a,paq->pq", residuals[chosen].ravel(), hessians)
        if len(others):
            curvature += model.total_gradient(data.take(others), residuals[others], identity)
        return dataclasses.replace(
            probe,
            along=lambda direction: np.tensordot(direction, hessians, 1),
            curvature=lambda directions: directions @ curvature,
        )

    def frozen(self, learning_rate: float | None = None) -> FrozenDynamics:
        """Return the frozen forecast, by default at the recommended rate. Its loss is unbiased."""
        # With no recommendation the rank is 0, and every rate gives the same forecast.
        rate = learning_rate or self.recommended or 1.0
        descent = Descent(learning_rate=rate, n_outputs=self._layout.rows, loss=self._loss)
        frozen = FrozenDynamics(self.spectrum, descent, self.outputs, self._targets)
        if self._output_noise is not None:
            frozen.remove_loss_bias(*self._output_noise)
        return frozen

    def report(self, learning_rate: float | None, target_loss: float | None) -> Report:
        report = self._kernel_report()
        if self._targets is None:
            return report
        frozen = self.frozen(learning_rate)
        target = advice.default_target(frozen) if target_loss is None else target_loss
        verdict, reliable_steps = self._verdict(frozen, target)
        return dataclasses.replace(
            report,
            hessian_learning_rate=self._stability_limit(self._sharpness),
            recommended_learning_rate=self.recommended,
            learning_rate=learning_rate or self.recommended,
            initial_loss=float(frozen.loss(0)),
            loss_floor=frozen.loss_floor,
            target_loss=target,
            steps_to_target=advice.steps_to(frozen, target),
            reliable_steps=reliable_steps,
            verdict=verdict,
            alignment=self.alignment,
            label_shares=advice.mode_shares(self.spectrum, self._targets),
            residual_shares=advice.mode_shares(self.spectrum, self._residuals),
            probed_outputs=len(self._probe.rows),
        )

    def _kernel_report(self) -> Report:
        spectrum, eigenvalues = self.spectrum, self.spectrum.eigenvalues
        idle, redundant = advice.spare_weights(spectrum, self._is_idle)
        return Report(
            n_outputs=self._layout.rows,
            n_weights=len(self._model.weights),
            loss=self._loss,
            eigenvalues=self._layout.eigenvalues(eigenvalues),
            rank=spectrum.rank,
            effective_rank=advice.effective_rank(eigenvalues),
            condition_number=float(eigenvalues[0] / eigenvalues[-1]) if spectrum.rank else math.inf,
            noise_level=float(self._layout.eigenvalues(np.array(self._noise**2))),
            idle_weights=idle,
            redundant_weights=redundant,
            max_learning_rate=self._stability_limit(eigenvalues[:1].sum()),
            fastest_learning_rate=self._stability_limit(np.sum(eigenvalues[:1] + eigenvalues[-1:])),
        )

    def _stability_limit(self, curvature: Any) -> float:
        return stability_limit(float(curvature), self._loss_scale)

    def _verdict(self, frozen: FrozenDynamics, target: float) -> tuple[str, float]:
        rounding = 1e-14 * np.linalg.norm(np.abs(self.outputs) + np.abs(self._residuals))
        if np.linalg.norm(frozen.mode_residuals) <= rounding:
            return "stationary", 0.0
        departure = Departure(frozen, self._probe)
        reliable_steps = departure.reliable_steps()
        if target >= frozen.loss(0):  # nothing to count, so judge the way to the default target
            target = advice.default_target(frozen)
        is_lazy = advice.is_lazy(frozen, departure, reliable_steps, target)
        return "lazy" if is_lazy else "not lazy", reliable_steps
