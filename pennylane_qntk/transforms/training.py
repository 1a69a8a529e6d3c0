"""Real gradient descent, recorded."""

import math
import warnings
from collections import deque
from typing import Any

import numpy as np

from pennylane_qntk.arrays import Array, whole_number
from pennylane_qntk.engines.circuit_model import NotFiniteError
from pennylane_qntk.engines.memory import require
from pennylane_qntk.engines.workers import Progress
from pennylane_qntk.results.history import History, Record, record_bytes
from pennylane_qntk.results.losses import objective_of, read_targets
from pennylane_qntk.results.measurement import Measurement, jacobians_held, measure, measure_outputs
from pennylane_qntk.theory.losses import Objective
from pennylane_qntk.theory.sgd import UpdateRule
from pennylane_qntk.transforms.dispatch import apply
from pennylane_qntk.transforms.preflight import try_loss
from pennylane_qntk.transforms.problem import Problem
from pennylane_qntk.transforms.recipe import Recipe

_BLOW_UP = 1e12
# The entries of one step in the lists of losses, and in the array made from them.
_STEP_BYTES = 96
# A bounded output cannot blow up: the loss jumps about instead. So many bad steps in a window mean that.
_BAD_STEPS, _WINDOW = 15, 60


class _Watch:
    """Notices divergence. A step is bad if the loss rose, and the weights leapt or all gain is lost."""

    def __init__(self, monotone: bool) -> None:
        self._monotone = monotone
        self._bad: deque[int] = deque(maxlen=_BAD_STEPS)
        self._fell = False

    def diverged(self, losses: list[float], update: Array) -> bool:
        loss, step = losses[-1], len(losses) - 1
        if not abs(loss) <= _BLOW_UP * max(abs(losses[0]), 1):
            return True
        if not step or loss <= losses[-2] + 1e-9 * abs(losses[-2]) + 1e-24:
            self._fell = True
            return False
        # A steady rise may be a catapult, which lands in a flatter minimum: it counts once.
        lost = self._monotone and self._fell and loss > losses[0]
        self._fell = False
        if lost or np.abs(update).max() > math.pi / 2:
            self._bad.append(step)
        return len(self._bad) == _BAD_STEPS and step - self._bad[0] < _WINDOW


def _oscillates(losses: list[float], reversals: list[bool] | None) -> bool:
    """At a stable rate the loss never rises, beyond rounding. Under momentum it may, but in slow swings."""
    last = np.array(losses[-_WINDOW:])
    rises = np.diff(last) > 1e-6 * np.abs(last[1:]) + 1e-20
    if reversals is not None:
        rises &= np.array(reversals[len(losses) - len(last) : len(losses) - 1], bool)
    return int(rises.sum()) >= _BAD_STEPS


def train(
    model: Any = None,
    /,
    *,
    learning_rate: Any,
    steps: int,
    stride: int = 1,
    loss: Any = "sum",
    momentum: float | None = None,
    nesterov: bool | None = None,
    weight_decay: float | None = None,
    **options: Any,
) -> Any:
    """Transform a QNode into a run of ``weights -= learning_rate * gradient`` that returns its `History`.

    The result takes the QNode's arguments, the targets ``y=`` and optional test inputs ``x_test=``. The
    circuit is read once for the whole run. Ctrl-C returns what was recorded. A run whose loss blows up or
    keeps jumping about stops with a warning. Your weights are not changed.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        learning_rate: The step size, or one for each group, as in `forecast`.
        steps: The number of updates.
        stride: Record weights, outputs and kernel every so many steps. The loss is recorded at all.
        loss: ``"sum"`` for ``1/2 sum |z - y|^2``, or any other that `forecast` takes.
        momentum: As in `forecast`.
        nesterov: Likewise.
        weight_decay: Likewise.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(weights):
    ...     qp.RY(weights[0], 0)
    ...     return qp.expval(qp.X(0))
    >>> history = pq.train(circuit, learning_rate=0.5, steps=50, stride=10)(np.zeros(1), y=0.5)
    >>> history.loss.shape, history.weights[-1].round(4), history.kernel(50).round(4)
    ((51,), array([0.5236]), array([[0.75]]))
    """
    recipe = Recipe(learning_rate, loss, momentum, nesterov, weight_decay)
    steps, stride = whole_number(steps, "steps", minimum=0), whole_number(stride, "stride")

    def compute(problem: Problem, y: Any = None, x_test: Any = None) -> History:
        library = recipe.loss_library(problem, y)
        problem, rule = recipe.applied_to(problem)
        rate = rule.learning_rate
        test = None if x_test is None else problem.other_data(x_test, "x_test")
        view = problem.view(test)._replace(max_memory=problem.model.max_memory)
        layout, test_layout = view.train, view.test
        targets = read_targets(recipe.loss, y, layout)
        try_loss(problem, recipe.loss, library, targets, order=1)
        model, count, records = problem.model, len(problem.weights), len(range(0, steps, stride)) + 1
        record = record_bytes(
            layout, count, count + (test_layout.rows if test_layout else 0), not model.is_exact
        )
        # A step's measurement is held until the next one is done.
        size = (
            (records - 1) * record
            + 16 * jacobians_held(model) * layout.rows * (count + 1)
            + _STEP_BYTES * steps
        )
        require(size, model.max_memory, f"A history of {steps} steps at stride={stride}", "Raise stride")
        # Only a recorded step of a module with several outputs measures its Jacobian and that one's noise.
        measured = steps + 1 if _jacobian_is_free(problem) else records
        problem.require_budget(
            (problem.data, 1, steps + 1 + measured * (model.measurement_runs - 1)),
            (problem.data, 0, callable(recipe.loss) + 2 * (steps + 1 - measured)),
            (test, 0, records),
        )
        objective = objective_of(
            recipe.loss,
            library,
            targets,
            layout,
            lambda: problem.model.outputs(problem.data, problem.weights),
        )
        run = _Run(problem, test, objective, rule)
        status = run.descend(steps, stride)
        if status == "interrupted":
            problem.keep_job_records()
        if status == "finished" and run.is_repeatable and _oscillates(run.totals, run.reversals):
            message = (
                f"The loss still bounces up and down at the end. Lower learning_rate={rate} to converge."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if status != "finished":
            advice = f" Lower learning_rate={rate}." if status == "diverged" else ""
            message = f"Training stopped at step {len(run.losses) - 1} of {steps}: {status}.{advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return History(run.losses, run.records, status, view, problem.argument_names)

    return apply(model, compute, ("y", "x_test"), options)


def _jacobian_is_free(problem: Problem) -> bool:
    """With one output a sample, or on a device, the Jacobian costs no more than the gradient.

    A random circuit needs it in any case, so that outputs and gradient come from one draw.
    """
    has_one_output = problem.layout(problem.data).rows == len(problem.data.rows)
    return has_one_output or problem.uses_shifts or problem.redraws


class _Run:
    def __init__(self, problem: Problem, test: Any, objective: Objective, rule: UpdateRule) -> None:
        self._model, self._data, self._test = problem.model.without_progress(), problem.data, test
        self._show, self._weights = problem.model.progress, problem.weights
        self._objective, self._rule, self._scales = objective, rule, problem.scales
        self._jacobian_is_free = _jacobian_is_free(problem)
        self.is_repeatable = problem.model.is_exact and not problem.redraws
        self.losses: list[float] = []
        self.records: list[Record] = []
        # Descent lowers the measured loss plus the penalty of weight decay.
        self.totals: list[float] = []
        self.reversals: list[bool] | None = [] if rule.momentum.any() else None

    def descend(self, steps: int, stride: int) -> str:
        watch, latest, status = _Watch(self.is_repeatable and self.reversals is None), None, "finished"
        rule, is_plain = self._rule, self._rule.is_plain
        weights, update, velocity = self._weights, self._weights * 0, rule.velocity
        try:
            with (
                Progress(steps + 1, self._show, "step") as progress,
                np.errstate(over="ignore", invalid="ignore"),
            ):
                for step in range(steps + 1):
                    due = step % stride == 0 or step == steps
                    measured, gradient = self._measure(weights, due)
                    state = Record(step, weights, measured.outputs, None, None)  # type: ignore[arg-type]
                    state = self._complete(state, measured) if due else state
                    loss = self._objective.value(state.outputs)
                    self.losses.append(loss - measured.loss_bias(self._objective.value))
                    self.totals.append(loss + (0 if is_plain else rule.penalty(weights - self._weights)))
                    latest = state, measured
                    if due:
                        self.records.append(state)
                    if watch.diverged(self.totals, update * self._scales):
                        status = "diverged"
                        break
                    previous = update
                    if is_plain:
                        update = rule.learning_rate * gradient
                    else:
                        update, velocity = rule.step(weights - self._weights, velocity, gradient)
                    if self.reversals is not None:
                        self.reversals.append(bool(np.sum(update * previous) < 0))
                    weights = weights - update
                    progress.advance(1)
        except (KeyboardInterrupt, NotFiniteError) as error:
            if latest is None:
                raise
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "diverged"
        assert latest is not None
        state, measured = latest
        del self.losses[state.step + 1 :]
        if not self.records or self.records[-1].step != state.step:
            if not measured.jacobian.size:
                measured = measure(self._model, self._data, state.weights)
            self.records.append(self._complete(state, measured))
        return status

    def _measure(self, weights: Array, due: bool) -> tuple[Measurement, Array]:
        """Return a measurement, which has the Jacobian if that is `due` or free, and the gradient."""
        if due or self._jacobian_is_free:
            measured = measure(self._model, self._data, weights)
            # Not BLAS, whose threads would spin on the cores that the next step needs.
            return measured, np.einsum(
                "a,ap->p", self._objective.gradient(measured.outputs), measured.jacobian
            )
        measured = measure_outputs(self._model, self._data, weights)
        cotangents = self._objective.gradient(measured.outputs)
        return measured, self._model.gradients(self._data, weights, cotangents).sum(axis=0)

    def _complete(self, state: Record, measured: Measurement) -> Record:
        """Add to a step's weights and outputs all else that is recorded."""
        test_outputs = None if self._test is None else self._model.outputs(self._test, state.weights)
        return state._replace(
            jacobian=measured.jacobian, test_outputs=test_outputs, bias=measured.kernel_bias()
        )
