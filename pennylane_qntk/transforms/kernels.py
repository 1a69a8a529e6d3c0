"""The Jacobian and the tangent kernel."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pennylane_qntk.arrays import Array, one_of
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.engines.memory import require
from pennylane_qntk.results.layout import Layout
from pennylane_qntk.results.measurement import NOISE_DRAWS, Measurement, jacobians_held, measure
from pennylane_qntk.theory.estimates import Estimate
from pennylane_qntk.transforms.dispatch import apply
from pennylane_qntk.transforms.groups import Rates, check_split, split_columns
from pennylane_qntk.transforms.problem import Problem
from pennylane_qntk.transforms.tapes import tape_transform

# An error bar is itself a result, which this many draws give to 6%.
_ALL = slice(None)
_ERROR_DRAWS = 128


def _jacobian(problem: Problem, *, errors: bool = False) -> Any:
    layout = problem.layout(problem.data)
    if errors:
        _require_spread(problem)
    if errors or layout.is_complex:
        size = 8 * layout.rows * len(problem.weights) * (1 + errors) * (1 + layout.is_complex)
        what = f"A Jacobian of {layout.rows} outputs and {len(problem.weights)} weights"
        require(size, problem.model.max_memory, what + " with its errors" * errors, "Pass fewer samples")
    problem.require_budget((problem.data, 1, 1))
    if errors:
        return Estimate(*(problem.convert(layout.jacobian(part)) for part in _with_errors(problem, layout)))
    if problem.tracks_gradients():
        return layout.jacobian(problem.linked_jacobian(problem.data))
    return problem.convert(layout.jacobian(problem.jacobian(problem.data)[1]))


def _require_spread(problem: Problem) -> None:
    if problem.engine == "torch" and not problem.model.is_exact:
        raise ValueError(
            "errors=True takes a QNode, not a module with shots. Repeat the call to see its spread."
        )
    if problem.model.measurement_runs > 1:
        raise ValueError("errors=True cannot estimate a spread from shots=1. Use more shots.")


def _with_errors(problem: Problem, layout: Layout) -> tuple[Array, Array]:
    """Return the Jacobian and its standard errors. The draws are held for a few samples at a time."""
    model, data, shape = problem.model, problem.data, (layout.rows, len(problem.weights))
    if model.is_exact:
        return problem.jacobian(data)[1], np.zeros(shape)
    jacobian, spread, width = np.empty(shape), np.empty(shape), layout.rows // len(data.rows)
    step = max(1, model.max_memory // 4 // (8 * jacobians_held(model, _ERROR_DRAWS) * width * (shape[1] + 1)))
    for start in range(0, len(data.rows), step):
        part, rows = (
            data._replace(rows=data.rows[start : start + step]),
            np.s_[start * width : (start + step) * width],
        )
        measured = measure(model, part, problem.weights, _ERROR_DRAWS)
        jacobian[rows], spread[rows] = measured.jacobian, measured.jacobian_errors()
    return jacobian, spread


@tape_transform(_jacobian, lambda problem: [1])
def jacobian(model: Any = None, /, *, errors: bool = False, **options: Any) -> Any:
    """Transform a QNode into its Jacobian over a batch: ``J[a, p] = d z_a / d theta_p``, shape ``(M, P)``.

    ``N`` samples with ``d`` outputs give ``M = N d`` rows, sample by sample. Columns follow the order of
    the arguments, each flattened in C order. For ``qp.state()`` it is complex. Given a tape, it returns
    ``(tapes, postprocessing)``. With torch weights, the result can be differentiated once.

    Args:
        model: A QNode written for one sample, a torch module, or a tape. Leave it out to get a decorator.
        errors: Return an `Estimate`: the result, and the standard error that shots give each entry.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(x, weights):
    ...     qp.RY(x * weights[0], 0)
    ...     return qp.expval(qp.X(0))
    >>> pq.jacobian(circuit)([1.0, 2.0], np.zeros(1))
    array([[1.],
           [2.]])
    """
    one_of(errors, "errors", (False, True))
    return apply(model, functools.partial(_jacobian, errors=bool(errors)), (), options)


def _qntk(
    problem: Problem, x2: Any = None, *, split: Any = None, rates: Rates | None = None, errors: bool = False
) -> Any:
    groups: dict[Any, Any] = {None: _ALL} if split is None else split_columns(split, problem.blocks())
    scales = None if rates is None else np.sqrt(rates.of_columns(problem.blocks()))
    other = problem.data if x2 is None else problem.other_data(x2, "x2")
    layout = problem.layout(problem.data)
    rows = layout.rows
    columns = rows if x2 is None else problem.layout(other).rows
    if errors:
        _require_spread(problem)
    count, has_noise = len(problem.weights), errors or x2 is None
    held = jacobians_held(problem.model, _ERROR_DRAWS if errors else NOISE_DRAWS) if has_noise else 1
    # Choosing or scaling columns copies them. Errors are summed from kernels of the draws.
    jacobians = (
        (rows + columns * (x2 is not None)) * count * held * (1 + (split is not None or rates is not None))
    )
    kept = rows * columns * (1 + layout.is_complex) * (len(groups) - 1) * (1 + errors)
    size = 8 * (jacobians + kept + layout.kernel_numbers(columns, count) * (1 + 3 * errors))
    if size > problem.model.max_memory:
        fix = "Use jacobian or forecast, which never form it, or pass fewer samples"
        require(size, problem.model.max_memory, f"A {rows} x {columns} kernel", fix)
    batches = [problem.data] if x2 is None else [problem.data, other]
    if not errors and problem.tracks_gradients(x2):
        kernel = _linked_kernel(problem, layout, batches, x2, scales)
    else:
        kernel = _plain_kernel(problem, layout, batches, scales, errors)
    return (
        kernel(groups[None]) if split is None else {label: kernel(chosen) for label, chosen in groups.items()}
    )


def _plain_kernel(
    problem: Problem, layout: Layout, batches: list[Data], scales: Array | None, errors: bool
) -> Callable[[Any], Any]:
    """Return the kernel as a function of the columns that it sums."""
    if not problem.model.is_exact:
        runs = problem.model.measurement_runs if len(batches) == 1 else 1
        problem.require_budget(*[(data, 1, runs) for data in batches])
    if errors:
        measurements = [measure(problem.model, data, problem.weights, _ERROR_DRAWS) for data in batches]
    elif len(batches) == 1:
        measurements = [measure(problem.model, problem.data, problem.weights)]
    else:  # two batches have independent shots, and so no bias
        measurements = [Measurement(*problem.jacobian(data), None, len(data.rows)) for data in batches]

    def kernel(chosen: Any) -> Any:
        is_whole = chosen is _ALL and scales is None
        parts = measurements if is_whole else [m.of_columns(chosen, scales) for m in measurements]
        left, right = parts[0].jacobian, parts[-1].jacobian
        value = parts[0].kernel(layout) if len(parts) == 1 else layout.kernel(left, right)
        if not errors:
            return problem.convert(value)
        squares = np.zeros(value.shape)
        if parts[0].noise is not None and parts[-1].noise is not None:
            for one, other in zip(parts[0].noise.jacobian_draws, parts[-1].noise.jacobian_draws, strict=True):
                squares += abs(layout.kernel(one, right) + layout.kernel(left, other)) ** 2 / _ERROR_DRAWS
        return Estimate(problem.convert(value), problem.convert(np.sqrt(squares, out=squares)))

    return kernel


def _linked_kernel(
    problem: Problem, layout: Layout, batches: list[Data], x2: Any, scales: Array | None
) -> Callable[[Any], Any]:
    """The same in torch's graph. There the product of two independent estimates avoids the bias of shots."""
    from pennylane_qntk.nn.differentiable import kernel as torch_kernel

    is_paired = len(batches) == 1 and not problem.model.is_exact
    batches = batches * (1 + is_paired)
    problem.require_budget(*[(data, 1, 1) for data in batches])
    jacobians = [layout.jacobian(problem.linked_jacobian(data, x2)) for data in batches]
    if is_paired:
        problem.require_one_draw("a kernel with shots whose weights require a gradient")
    if scales is not None:
        jacobians = [jacobian * problem.convert(scales) for jacobian in jacobians]

    def kernel(chosen: Any) -> Any:
        value = torch_kernel(jacobians[0][:, chosen], jacobians[-1][:, chosen], layout.is_complex)
        return (value + value.mH) / 2 if is_paired else value

    return kernel


def _kernel_runs(problem: Problem) -> list[int]:
    is_paired = problem.tracks_gradients() and not problem.model.is_exact
    return [1] * (2 if is_paired else problem.model.measurement_runs)


@tape_transform(_qntk, _kernel_runs)
def qntk(
    model: Any = None,
    /,
    *,
    split: Any = None,
    learning_rate: Any = None,
    errors: bool = False,
    **options: Any,
) -> Any:
    """Transform a QNode into its quantum neural tangent kernel ``K = J J^T``, shape ``(M, M)``.

    The result takes the QNode's arguments with a batch as the data. With ``x2=`` it gives the kernel
    against a second batch, ``(M, M2)``. A circuit without data, as in VQE, counts as one sample. With
    shots the kernel is unbiased, so it can have small negative eigenvalues. Complex
    outputs give the doubled kernel ``[[K+, K-], [conj K-, conj K+]]``. Given a tape,
    it returns ``(tapes, postprocessing)``. With torch weights, the result can be differentiated once.

    Args:
        model: A QNode written for one sample, a torch module, or a tape. Leave it out to get a decorator.
        split: Return a dict with each group's share of the kernel. ``"kind"`` gives ``"quantum"`` and
            ``"classical"``; ``"layer"`` and ``"parameter"`` go by name, and for a QNode by ``"argument"``.
            For your own groups, pass a list of names, or a dict from label to names, modules or parameters.
        learning_rate: Weigh each column by its rate, ``J diag(rates) J^T``. Takes what `forecast` takes.
        errors: Return an `Estimate`: the result, and the standard error that shots give each entry.
        **options: See `Options`.

    >>> @pq.qntk(jit=True)
    ... @qp.qnode(qp.device("default.qubit"))
    ... def kernel(x, weights):
    ...     qp.RY(x * weights[0], 0)
    ...     return qp.expval(qp.X(0))
    >>> kernel([1.0, 2.0], np.zeros(1), x2=[3.0])
    array([[3.],
           [6.]])
    """
    one_of(errors, "errors", (False, True))
    compute = functools.partial(
        _qntk,
        split=None if split is None else check_split(split),
        rates=None if learning_rate is None else Rates(learning_rate),
        errors=bool(errors),
    )
    return apply(model, compute, ("x2",), options)
