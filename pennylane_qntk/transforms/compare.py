"""Ranks ansatzes by forecasts of their training, over random initialisations."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Unpack

import numpy as np
import pennylane as qp

from pennylane_qntk.engines.options import Keywords, Options, takes_options
from pennylane_qntk.inputs.binding import Binder
from pennylane_qntk.inputs.data import ALL, require_same_index
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.transforming import transform
from pennylane_qntk.results.comparison import Candidate, Comparison
from pennylane_qntk.results.plan import Plan
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.checks import whole_number
from pennylane_qntk.support.progress import Progress
from pennylane_qntk.theory import Estimate
from pennylane_qntk.theory.dynamics import advice
from pennylane_qntk.theory.dynamics.descent import Loss
from pennylane_qntk.theory.ensembles.moments import mean_of
from pennylane_qntk.training.descent import descend, measure_gradient
from pennylane_qntk.training.losses import squared_loss
from pennylane_qntk.training.objectives import Batch, SquaredError
from pennylane_qntk.training.optimizers import SGD
from pennylane_qntk.transforms.diagnose import Diagnosis, require_room
from pennylane_qntk.transforms.plan import plan_jacobian

_CURVE_POINTS = 60


class _Start(NamedTuple):
    """A model, and the arguments that call it at one initialisation."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, compute: Callable[[Model], Any], options: Any) -> Any:
        return transform(self.model, compute, options)(*self.args, **self.kwargs)


class _OfTask(Protocol):
    def __call__(self, X: Any = None, y: Any = None) -> Comparison: ...


class _Draw(NamedTuple):
    """What is forecast from one start."""

    curve: Array
    alignment: float
    effective_rank: float
    learning_rate: float | None


@takes_options
def compare(
    ansatzes: Mapping[str, Any],
    /,
    *,
    steps: int = 200,
    warmup: int | None = None,
    draws: int = 8,
    loss: Any = "sum",
    **options: Unpack[Keywords],
) -> _OfTask:
    """Return a function from ``(X, y)`` to a `Comparison`: the ansatzes, ranked by forecast training loss.

    Each initialisation takes a few real steps at the rate that `diagnose` recommends for it, because the
    kernel changes most at first. The kernel is then frozen to forecast the rest. Circuits without data, as in
    VQE, take ``y=`` alone.

    Args:
        ansatzes: A dict from name to ``(qnode, weights)``, or to a function from an integer seed to a torch
            module. ``weights`` is a shape, filled with uniform angles; a dict of shapes by argument name; or
            a function from a NumPy generator to the weights, or to a dict of arguments.
        steps: The length of the training run that you plan.
        warmup: The number of real steps, at one Jacobian each. By default, a tenth of `steps`.
        draws: The number of initialisations of each ansatz.
        loss: As in `diagnose`.
        **options: See `Options`. ``seed`` also fixes the initialisations, and ``max_executions`` bounds each.

    >>> def build(gate):
    ...     @qp.qnode(qp.device("default.qubit"))
    ...     def circuit(x, weights):
    ...         qp.RY(x, 0)
    ...         gate(weights[0], 0)
    ...         return qp.expval(qp.Z(0))
    ...     return circuit
    >>> X = np.linspace(0, 3, 10)
    >>> ansatzes = {"RZ": (build(qp.RZ), 1), "RY": (build(qp.RY), 1)}
    >>> pq.compare(ansatzes, seed=0)(X, y=-np.cos(X)).ranking
    ['RY', 'RZ']
    """
    if not isinstance(ansatzes, Mapping) or not ansatzes or not all(isinstance(n, str) for n in ansatzes):
        raise TypeError(f"ansatzes must be a dict such as {{'name': (qnode, shape)}}, got {ansatzes!r}.")
    steps, draws = whole_number(steps, "steps"), whole_number(draws, "draws", minimum=2)
    real_steps = steps // 10 if warmup is None else whole_number(warmup, "warmup", minimum=0)
    if real_steps > steps:
        raise ValueError(f"warmup={warmup} is more than steps={steps}. Lower it.")
    loss = squared_loss(loss, "compare")
    checked = Options(**options)
    starters = {name: _starter(name, ansatz, checked.inputs) for name, ansatz in ansatzes.items()}
    times = np.unique(np.r_[0, np.geomspace(1, steps, _CURVE_POINTS).round()]).astype(np.int64)

    def compared(X: Any = None, y: Any = None) -> Comparison:
        if y is None:
            raise TypeError("compare ranks by training loss, so it needs targets. Pass them as y=.")
        forecast = functools.partial(_forecast, y, loss, real_steps, times)

        def checked_plan(model: Model) -> Plan:
            _checked_targets(model, y, real_steps)
            return plan_jacobian(model)

        # One seed for all, so that an ansatz's figures do not depend on what it is listed with.
        seed = int(np.random.default_rng(checked.seed).integers(2**63))

        def options_of(draw: int) -> Any:
            return options if checked.seed is None else {**options, "seed": seed + 1 + draw}

        runs, candidates = {}, []
        for name, starter in starters.items():  # a fault in the last must not waste the circuits of the first
            with _naming(name):
                starts = map(starter, [X] * draws, [np.random.default_rng(seed)] * draws)
                first = next(starts)
                runs[name] = itertools.chain([first], starts), first.run(checked_plan, options)
        for name, (starts_of_one, cost) in runs.items():
            with _naming(name):
                drawn = [start.run(forecast, options_of(k)) for k, start in enumerate(starts_of_one)]
                candidates.append(_candidate(name, drawn, cost))
        candidates.sort(key=lambda candidate: (candidate.loss.value, candidate.n_weights))
        return Comparison(candidates=tuple(candidates), steps=times, warmup=real_steps, draws=draws)

    return compared


@contextlib.contextmanager
def _naming(ansatz: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened in the ansatz {ansatz!r}.")
        raise


def _checked_targets(model: Model, y: Any, warmup: int) -> Array:
    """Return the flat targets, or refuse a start that could not be forecast. No circuit runs."""
    require_same_index(model.data.row_index, model.data.name, y)
    targets = model.layout(model.data).targets(y)
    require_room(model, has_targets=True)
    jacobians = (1 + warmup + bool(warmup)) * model.measurement_runs
    model.require_budget((model.data, "jacobian", jacobians), (model.data, "hessian_along", 1))
    return targets


def _forecast(y: Any, loss: Loss, warmup: int, times: Array, model: Model) -> _Draw:
    """Take `warmup` real steps from one start, and forecast the rest."""
    objective = SquaredError(_checked_targets(model, y, warmup), loss)
    start = Diagnosis(model, y, loss, None)
    frozen, losses = start.frozen(), []

    def gradient(weights: Array, batch: Batch) -> Array:
        measured, slopes = measure_gradient(model, objective, weights, batch, with_jacobian=True)
        losses.append(objective.value(measured.outputs) - frozen.descent.loss_scale * measured.loss_bias())
        return slopes

    if warmup and start.recommended:
        optimizer = SGD.plain(start.recommended, len(model.weights))
        with Progress(warmup, False):
            *_, (weights, _) = descend(optimizer, model.weights, gradient, [ALL] * warmup)
        moved = Diagnosis(model.at(weights), y, loss, None, has_advice=False)
        # A kernel that has grown must not make the forecast itself unstable.
        stable_rate = 0.9 * frozen.descent.stability_limit(moved.spectrum.eigenvalues)
        frozen = moved.frozen(min(start.recommended, stable_rate))
    is_real = times < len(losses)
    curve = np.r_[np.array(losses)[times[is_real]], frozen.loss(times[~is_real] - len(losses))]
    return _Draw(curve, start.alignment, advice.effective_rank(start.spectrum.eigenvalues), start.recommended)


def _candidate(name: str, drawn: list[_Draw], cost: Plan) -> Candidate:
    """Average the forecasts of one ansatz."""
    curves, alignments, effective_ranks, rates = zip(*drawn, strict=True)
    return Candidate(
        name=name,
        loss=_mean([curve[-1] for curve in curves]),
        curve=_mean(curves),
        alignment=_mean(alignments),
        effective_rank=_mean(effective_ranks),
        learning_rate=min((rate for rate in rates if rate is not None), default=None),
        n_weights=cost.shape[1],
        qubits=cost.qubits,
        circuits=cost.circuits,
        shots=cost.shots,
    )


def _mean(draws: Any) -> Estimate:
    mean, error = mean_of(np.array(draws))
    return Estimate(mean, error) if mean.ndim else Estimate(float(mean), float(error))


def _starter(name: str, ansatz: Any, inputs: Any) -> Callable[[Any, np.random.Generator], _Start]:
    """Return the function that draws one start of an ansatz, given the data and a generator."""
    if isinstance(ansatz, tuple | list) and len(ansatz) == 2 and isinstance(ansatz[0], qp.QNode):
        return functools.partial(_qnode_start, ansatz[0], ansatz[1], inputs)
    if callable(ansatz) and not isinstance(ansatz, qp.QNode) and not hasattr(ansatz, "parameters"):
        return lambda X, random: _Start(ansatz(int(random.integers(2**31))), (X,), {})
    raise TypeError(
        f"ansatzes[{name!r}] is a {type(ansatz).__name__}, which does not say how to draw weights. "
        "Pass (qnode, shape), or a function from a seed to a new module."
    )


def _qnode_start(qnode: Any, weights: Any, inputs: Any, X: Any, random: np.random.Generator) -> _Start:
    binder = Binder(qnode.func, inputs)
    parameters, data = binder.signature.parameters, binder.data_name()
    if callable(weights):
        drawn = weights(random)
    elif isinstance(weights, Mapping):
        drawn = {name: _angles(shape, random) for name, shape in weights.items()}
    else:
        drawn = _angles(weights, random)
    others = [name for name in parameters if name != data]
    if not isinstance(drawn, Mapping) or not set(drawn) <= set(others):
        drawn = dict.fromkeys(others[:1], drawn)
    for name in others:
        parameter = parameters[name]
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in drawn and parameter.default is parameter.empty and not is_variadic:
            raise TypeError(
                f"The circuit's argument {name} gets no weights from {weights!r}. Give a dict with a shape "
                f"for each of {others}, or a function that returns a dict of their values."
            )
    if data is None and X is not None:
        raise ValueError("X was given, but the circuit takes no data. Leave X out, or name it with inputs=.")
    if data is not None and X is None:
        raise TypeError(f"The circuit takes its data as {data}, but none was given. Pass it before y=.")
    return _Start(qnode, (), {**drawn, **({} if data is None else {data: X})})


def _angles(shape: Any, random: np.random.Generator) -> Array:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise TypeError(
            f"The weights must be given as a shape or as a function of a generator, got {shape!r}. "
            "Pass weights.shape: compare draws the values itself."
        )
    return random.uniform(0, 2 * math.pi, shape)
