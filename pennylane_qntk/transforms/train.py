"""Real gradient descent, recorded."""

import functools
import itertools
import warnings
from typing import Any, Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.inputs.data import ALL, Data
from pennylane_qntk.models.measurement import Measurement
from pennylane_qntk.models.model import Model, NotFiniteError
from pennylane_qntk.models.transforming import Subject, WithTargetsAndTestData, transform, verb
from pennylane_qntk.results.history import History, Record, record_bytes
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.checks import whole_number
from pennylane_qntk.support.progress import Progress
from pennylane_qntk.training.descent import descend, jacobian_is_free, measure_gradient
from pennylane_qntk.training.divergence import DivergenceWatch
from pennylane_qntk.training.losses import checked_loss, objective_of, read_targets
from pennylane_qntk.training.objectives import Batch, Objective
from pennylane_qntk.training.optimizers import Optimizer
from pennylane_qntk.training.recipes import OptimizerRecipe

# The entries of one step in the lists of losses, and in the array made from them.
_STEP_BYTES = 96


@verb
def train(
    model: Subject | None = None,
    /,
    *,
    steps: int,
    learning_rate: Any = None,
    optimizer: Any = "sgd",
    stride: int = 1,
    loss: Any = "sum",
    momentum: float | None = None,
    nesterov: bool | None = None,
    weight_decay: float | None = None,
    **options: Unpack[Keywords],
) -> WithTargetsAndTestData[History]:
    """Transform a QNode into a run of an optimiser, by default plain descent, that returns its `History`.

    The result takes the QNode's arguments, the targets ``y=`` and optional test inputs ``x_test=``. The
    circuit is read once for the whole run. Ctrl-C returns what was recorded. A run whose loss blows up or
    keeps jumping about stops with a warning. Your weights are not changed.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        steps: The number of updates.
        learning_rate: The step size, or one for each group, as in `forecast`. Plain descent needs it.
        optimizer: ``"sgd"``, ``"adam"``, ``"adamw"``, ``"rmsprop"`` or ``"adagrad"``, with torch's formulas
            and defaults. Or such an optimiser of torch or PennyLane, which brings its own rate and settings.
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
    settings = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
    recipe, loss = OptimizerRecipe(optimizer, learning_rate, settings), checked_loss(loss)
    steps, stride = whole_number(steps, "steps", minimum=0), whole_number(stride, "stride")

    def compute(model: Model, *, y: Any = None, x_test: Any = None) -> History:
        optimizer, data = recipe.optimizer(model.tree), model.data
        test = None if x_test is None else model.read_batch(x_test, "x_test")
        view, (targets, library) = View.of(model, test), read_targets(model, loss, y, order=1)
        count, records = len(model.weights), len(range(0, steps, stride)) + 1
        record = record_bytes(view.train, count, count + view.rows - view.train.rows, not model.is_exact)
        # A step's measurement is held until the next one is done.
        measurements = 16 * model.jacobians_held() * view.train.rows * (count + 1)
        size = (records - 1) * record + measurements + _STEP_BYTES * steps
        model.require_room(size / 8, f"A history of {steps} steps at stride={stride}", "Raise stride")
        cheap_steps = 0 if jacobian_is_free(model) else steps + 1 - records
        model.require_budget(
            (data, "jacobian", (steps + 1 - cheap_steps) * model.measurement_runs),
            (data, "gradients", cheap_steps),
            (data, "outputs", callable(loss) + 2 * cheap_steps),
            (test, "outputs", records),
        )
        outputs = functools.partial(model.outputs, data, model.weights)
        objective = objective_of(loss, library, targets, view.train, outputs)
        recorder = _Recorder(model, test, objective, optimizer)
        status, advice = recorder.run(steps, stride), f" Lower learning_rate={optimizer.largest_rate}"
        if status == "interrupted":
            model.run.on_success.clear()  # the job records stay, so that the same call resumes
        if status != "finished":
            message = f"Training stopped at step {len(recorder.losses) - 1} of {steps}: {status}."
            warnings.warn(message + f"{advice}." * (status == "diverged"), RuntimeWarning, stacklevel=3)
        elif recorder.watch.oscillates():
            message = f"The loss still bounces up and down at the end.{advice} to converge."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return History(recorder.losses, recorder.records, status, view, model.argument_names)

    return transform(model, compute, options)


class _Recorder:
    """Runs the descent loop, and keeps what it measures. Jacobians get the optimiser's `scales`."""

    def __init__(self, model: Model, test: Data | None, objective: Objective, optimizer: Optimizer) -> None:
        self._model, self._test, self._objective = model, test, objective
        self._optimizer, self._scales = optimizer, optimizer.scales
        self.watch = DivergenceWatch(model.is_exact and not model.is_random, optimizer.is_monotone)
        self.losses: list[float] = []
        self.records: list[Record] = []
        self._latest: tuple[int, Array, Measurement] | None = None

    def run(self, steps: int, stride: int) -> str:
        """Train, and return how that ended."""
        model, status, is_free = self._model, "finished", jacobian_is_free(self._model)

        def gradient(weights: Array, batch: Batch) -> Array:
            nonlocal status
            is_due = (step := len(self.losses)) % stride == 0 or step == steps
            measured, slopes = measure_gradient(model, self._objective, weights, batch, is_due or is_free)
            measured.scale_columns(self._scales)
            record = self._record(step, weights, measured) if is_due else None
            loss = self._objective.value(measured.outputs)
            self.losses.append(loss - measured.loss_bias(self._objective.value))
            self._latest = step, weights, measured
            self.records += [record] if record else []
            if self.watch.has_diverged(step, loss + self._optimizer.penalty(weights), weights):
                status = "diverged"
            return slopes

        try:
            progress = Progress(steps + 1, model.progress, "step")
            with progress, np.errstate(over="ignore", invalid="ignore"):
                for _ in descend(self._optimizer, model.weights, gradient, itertools.repeat(ALL, steps + 1)):
                    if status != "finished":
                        break
                    progress.advance(1)
        except (KeyboardInterrupt, NotFiniteError) as error:
            if self._latest is None:
                raise
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "diverged"
        assert self._latest is not None
        step, weights, measured = self._latest
        del self.losses[step + 1 :]
        if not self.records or self.records[-1].step != step:
            self.records.append(self._record(step, weights, measured))
        return status

    def _record(self, step: int, weights: Array, measured: Measurement) -> Record:
        outputs, model = measured.outputs, self._model
        if not measured.jacobian.size:  # the step took its gradient without one
            measured = model.measure(model.data, weights)
            measured.scale_columns(self._scales)
        test_outputs = None if self._test is None else model.outputs(self._test, weights)
        return Record(step, weights, outputs, measured.jacobian, test_outputs, measured.kernel_bias())
