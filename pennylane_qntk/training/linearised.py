"""Training of the linearised model with any loss, momentum and weight decay."""

import functools
import math
from typing import Any

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.theory.dynamics.descent import Descent
from pennylane_qntk.theory.dynamics.forecasts import Curve, LinearDynamics, default_noise_floor
from pennylane_qntk.theory.dynamics.reliability import Reliability
from pennylane_qntk.theory.shot_noise import is_quadratic, quadratic_bias
from pennylane_qntk.theory.spectrum import Spectrum
from pennylane_qntk.training.descent import descend
from pennylane_qntk.training.objectives import Batch, ConvexObjective, Objective, SquaredError
from pennylane_qntk.training.optimizers import SGD

_MOST_STEPS = 1_000_000
_CHECKPOINT_STEPS = 256
_NEWTON_STEPS, _HALVINGS = 200, 50
# A loss that has flattened this much along some direction is falling towards infinity.
_FLATTENED = 1e-12
_GROWTH = 1e-7


class SteppedDynamics(LinearDynamics):
    """`SGD` at one rate, run on the linearised model, one step after another, at ``O(M min(M, P))`` each.

    Against real training the error is of second order in the distance that the weights move. The stability
    limit and the rates are those of the loss's curvature at the start. The limit is the minimum that descent
    reaches, and is known for a `ConvexObjective` only. Where there is none, `loss_floor` is NaN and
    ``t=math.inf`` raises `ValueError`.

    Args:
        jacobian: Derivatives of the training outputs, shape ``(M, P)``.
        outputs: The training outputs at the start, shape ``(M,)``.
        objective: The loss.
        rule: The optimiser.

    The other arguments are those of `FrozenDynamics.from_jacobian`.
    """

    def __init__(
        self,
        jacobian: Any,
        outputs: Any,
        objective: Objective,
        rule: SGD,
        *,
        test_jacobian: Any = None,
        test_outputs: Any = None,
        rank_tolerance: float | None = None,
        noise_floor: float | None = None,
    ) -> None:
        shape = checks.matrix(jacobian, "jacobian").shape
        descent = Descent(learning_rate=rule.learning_rate, n_outputs=shape[0])
        targets = objective.targets.ravel() if isinstance(objective, SquaredError) else np.zeros(shape[0])
        super().__init__(descent, outputs, targets)
        self._objective, self._outputs = objective, checks.one_per_row(outputs, "outputs", shape[0])
        test_matrix = checks.paired_matrix(test_jacobian, "test_jacobian", test_outputs, columns=shape[1])
        floor = default_noise_floor(shape, outputs, descent) if noise_floor is None else noise_floor
        self.spectrum = Spectrum.of_jacobian(jacobian, rank_tolerance=rank_tolerance, noise_floor=floor)

        with quiet_blas(math.prod(shape) * min(shape)):
            root = self.spectrum.require_weight_vectors() * self.spectrum.singular_values
            self._basis, self._rule = _reduced(root, rule)
            self._slopes = self.spectrum.output_vectors @ (root.T @ self._basis)
            self._curvature = objective.curvature(self._outputs, self._slopes)
            self.max_learning_rate = self._rule.stability_limit(self._curvature)
        if rule.learning_rate >= self.max_learning_rate:
            raise ValueError(
                f"learning_rate={rule.learning_rate!r} is at or above the stability limit "
                f"{self.max_learning_rate:.6g} for this loss, momentum and weight decay at the starting "
                "weights. Choose a smaller learning_rate."
            )
        if test_matrix is not None:
            self._set_test_rows(test_outputs, inner_products(test_matrix, self._basis.T))
        first = np.zeros(self._basis.shape[1]), self._rule.velocity
        self._checkpoints, self._latest = {0: first}, (0, first)

    @property
    def limit_exists(self) -> bool | None:
        """Whether the loss has a minimum at which the steps are stable. ``None`` if that is not known."""
        return not isinstance(self._limit, str) if isinstance(self._objective, ConvexObjective) else None

    @property
    def loss_floor(self) -> float:
        return float(self.loss(math.inf)) if self.limit_exists else math.nan

    @property
    def fastest_rate(self) -> float:  # type: ignore[override]
        return float(self._rates[0]) if len(self._rates) else 0.0

    @property
    def slowest_rate(self) -> float:  # type: ignore[override]
        return float(self._rates[-1]) if len(self._rates) else 0.0

    def train(self, t: Any) -> Array:
        return self._at(t, self._train)

    def _train(self, times: Array) -> Array:
        return self._outputs + inner_products(self._coordinates(times), self._slopes)

    def _residuals(self, times: Array) -> Array:
        if not isinstance(self._objective, SquaredError):
            raise ValueError('Only loss="sum" and loss="mean" have residuals. Use train(t) for the outputs.')
        return self._train(times) - self.targets

    def _loss(self, times: Array) -> Array:
        return np.array([self._objective.value(self._outputs_at(at)) for at in self._coordinates(times)])

    def _bias_curve(self, errors: Array, shares: Array) -> Curve | None:
        objective, outputs = self._objective, self._outputs
        if not is_quadratic(objective.value, outputs):
            return None
        gradients = np.array([objective.gradient(outputs + error) for error in errors])
        changes = gradients - objective.gradient(outputs)
        start = quadratic_bias(objective.value, outputs, errors, shares)
        return _NoiseDescent(self._rule, self._curvature, changes @ self._slopes, shares, start)

    def _displacement(self, times: Array) -> Array:
        return inner_products(self._coordinates(times), self._basis)

    def _reliability(self, times: Array) -> Reliability:
        if math.isinf(times[0]) and not self.limit_exists:
            return Reliability(math.nan, None, self.limit_exists)
        return Reliability(float(np.linalg.norm(self._coordinates(times))), None, self.limit_exists)

    def _outputs_at(self, coordinates: Array) -> Array:
        return self._outputs + self._slopes @ coordinates

    def _gradient(self, position: Array, _: Batch) -> Array:
        return self._objective.gradient(self._outputs_at(position)) @ self._slopes

    def _coordinates(self, times: Array) -> Array:
        if (late := times[(times > _MOST_STEPS) & (times < math.inf)]).size:
            raise ValueError(
                f"t={late[0]:g} is beyond the {_MOST_STEPS:,} steps that this forecast takes one by one. "
                "Use a smaller t, or math.inf for the limit."
            )
        coordinates = np.empty((len(times), self._basis.shape[1]))
        if (is_limit := np.isinf(times)).any():
            if isinstance(self._limit, str):
                raise ValueError(f"There is no forecast for t=inf: {self._limit}")
            coordinates[is_limit] = self._limit
        with quiet_blas(self._slopes.size), np.errstate(over="ignore", invalid="ignore"):
            for row in np.argsort(times)[: np.count_nonzero(~is_limit)]:
                coordinates[row] = self._after(int(times[row]))
        return coordinates

    def _after(self, steps: int) -> Array:
        done, (position, velocity) = self._latest
        mark = min(steps // _CHECKPOINT_STEPS, len(self._checkpoints) - 1) * _CHECKPOINT_STEPS
        if not mark <= done <= steps:
            done, (position, velocity) = mark, self._checkpoints[mark]
        path = descend(self._rule, position, self._gradient, state=velocity)
        for step in range(done + 1, steps + 1):
            position, velocity = next(path)
            if not np.isfinite(position).all():
                raise OverflowError(
                    f"The forecast is not finite from t={step} on: descent diverges, or leaves the domain "
                    "of the loss. Use a smaller t or learning_rate."
                )
            if not step % _CHECKPOINT_STEPS:
                self._checkpoints[step] = position, velocity
        self._latest = steps, (position, velocity)
        return position

    @functools.cached_property
    def _rates(self) -> Array:
        """``-log`` of each mode's factor, descending. Flat modes, whose factor is one, are left out."""
        with quiet_blas(len(self._curvature) ** 3):
            sizes = np.abs(np.linalg.eigvalsh(self._curvature + np.diag(self._rule.decay)))
            factors = self._rule.factors(self._curvature)
        flat = np.count_nonzero(sizes <= 4 * len(sizes) * np.finfo(float).eps * sizes.max())
        with np.errstate(divide="ignore"):
            return -np.log(np.delete(factors, np.argsort(np.abs(factors - 1))[:flat]))

    @functools.cached_property
    def _limit(self) -> Array | str:
        """The coordinates at which descent ends, or why they are not known."""
        if not isinstance(self._objective, ConvexObjective):
            return "the minimum of a loss of your own is not known. Use a finite t."
        with quiet_blas(self._slopes.size * self._slopes.shape[1]):
            minimum = self._minimum(self._objective)
            if minimum is None:
                return (
                    "the loss falls for ever as the weights grow, as it does when the classes can be "
                    "separated. Use a finite t, or add weight_decay."
                )
            curvature = self._objective.curvature(self._outputs_at(minimum), self._slopes)
            limit = self._rule.stability_limit(curvature)
            if self._rule.learning_rate >= limit or self._rule.factors(curvature)[-1] > 1 + _GROWTH:
                return "descent is unstable at the minimum. Use a finite t, or a smaller learning_rate."
        return minimum

    def _minimum(self, objective: ConvexObjective) -> Array | None:
        """Run Newton's method along the directions that descent can take, so that it ends where that does."""
        rule, zero = self._rule, np.zeros(len(self._outputs))
        mobility, position = 1 / np.sqrt(1 - rule.momentum), rule.coasting()
        root = np.vstack([objective.root(zero, self._slopes), np.diag(np.sqrt(rule.decay))])
        modes = Spectrum.of_jacobian(root * mobility, noise_floor=1e-14 * np.abs(self._slopes).max())
        if not modes.rank:
            return position
        # Along these directions the Hessian at zero outputs is the identity.
        directions = mobility[:, None] * modes.require_weight_vectors() / modes.singular_values
        slopes = self._slopes @ directions

        def gradient(position: Array, of_outputs: Array) -> Array:
            return of_outputs @ slopes + rule.penalty_gradient(position) @ directions

        def total(position: Array) -> float:
            return objective.value(self._outputs_at(position)) + rule.penalty(position)

        # Begin at the minimum of the expansion about zero outputs, where no logit has saturated yet.
        bend = objective.root(zero, self._outputs_at(position)[:, None])[:, 0] @ objective.root(zero, slopes)
        position = position - directions @ (gradient(position, objective.gradient(zero)) + bend)
        if isinstance(objective, SquaredError):
            return position
        for _ in range(_NEWTON_STEPS):
            outputs = self._outputs_at(position)
            hessian = objective.curvature(outputs, slopes) + directions.T * rule.decay @ directions
            if np.linalg.eigvalsh(hessian)[0] < _FLATTENED:
                return None
            step = np.linalg.solve(hessian, gradient(position, objective.gradient(outputs)))
            if np.abs(slopes @ step).max() < 1e-6:  # the next one would be about its square
                return position - directions @ step
            ceiling = total(position) + 1e-14 * (1 + abs(total(position)))
            for _ in range(_HALVINGS):
                if total(position - directions @ step) <= ceiling:
                    break
                step /= 2
            position = position - directions @ step
        return None


class _NoiseDescent:
    """The `Curve` of what noise adds to a quadratic loss. Each draw of it descends as the residual does.

    `forces` holds what each draw adds to the first gradient, and `start` what they add to the first loss.
    """

    def __init__(self, rule: SGD, curvature: Array, forces: Array, shares: Array, start: float) -> None:
        self._rule, self._curvature = rule.without_pull(), curvature
        self._forces, self._shares = forces, shares
        self._positions = self._velocities = np.zeros(forces.shape)
        self._biases = [start]

    def __call__(self, times: Array) -> Array:
        path = descend(self._rule, self._positions, self._gradients, state=self._velocities)
        for _ in range(len(self._biases), int(times[times < math.inf].max(initial=0)) + 1):
            self._positions, self._velocities = next(path)
            self._biases.append(self._bias_at(self._positions))
        return np.array([self._biases[int(time)] if time < math.inf else self._limit for time in times])

    @functools.cached_property
    def _limit(self) -> float:
        inverse = np.linalg.pinv(self._curvature + np.diag(self._rule.decay), hermitian=True)
        return self._bias_at(-self._forces @ inverse)

    def _gradients(self, positions: Array, _: Batch) -> Array:
        return self._forces + positions @ self._curvature

    def _bias_at(self, positions: Array) -> float:
        changes = np.vecdot(positions, self._forces + positions @ self._curvature / 2)
        return self._biases[0] + float(self._shares @ changes)


def _reduced(root: Array, rule: SGD) -> tuple[Array, SGD]:
    """Return orthonormal columns that hold the whole path, and the rule in their coordinates.

    Weights with equal settings move only along their rows of ``J^T``, their pull and their velocity.
    """
    forces = np.column_stack([root, rule.pull, rule.velocity])
    settings = np.column_stack([rule.momentum, rule.nesterov, rule.decay])
    pieces, leaders = [], []
    for setting in np.unique(settings, axis=0):
        members = np.flatnonzero((settings == setting).all(axis=1))
        span = np.linalg.qr(forces[members])[0]
        pieces.append(np.zeros((len(root), span.shape[1])))
        pieces[-1][members] = span
        leaders += [members[0]] * span.shape[1]
    basis = np.hstack(pieces)
    shared = rule.momentum[leaders], rule.nesterov[leaders], rule.decay[leaders]
    return basis, SGD(rule.learning_rate, *shared, rule.pull @ basis, rule.velocity @ basis)
