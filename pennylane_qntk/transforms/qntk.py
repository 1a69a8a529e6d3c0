"""The tangent kernel."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.inputs.data import ALL, Data
from pennylane_qntk.inputs.groups import check_split, split_columns
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.models.measurement import ERROR_DRAWS, NOISE_DRAWS, Measurement
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.tapes import tape_transform
from pennylane_qntk.models.transforming import Subject, WithSecondBatch, transform, verb
from pennylane_qntk.support.arrays import Array, UserArray
from pennylane_qntk.support.checks import one_of
from pennylane_qntk.theory.estimates import Estimate
from pennylane_qntk.training.learning_rates import LearningRates

Kernel = UserArray | Estimate | dict[Any, UserArray | Estimate]
# The kernel as a function of the columns that it sums.
_OfColumns = Callable[[Any], Any]


def _qntk(split: Any, rates: LearningRates | None, errors: bool, model: Model, *, x2: Any = None) -> Kernel:
    groups: dict[Any, Any] = {None: ALL} if split is None else split_columns(split, model.tree)
    scales = None if rates is None else np.sqrt(rates.of_columns(model.tree))
    batches = [model.data] if x2 is None else [model.data, model.read_batch(x2, "x2")]
    layout, count = model.layout(model.data), len(model.weights)
    rows = layout.rows
    columns = rows if x2 is None else model.layout(batches[1]).rows
    if errors:
        model.require_error_bars()
    held = model.jacobians_held(ERROR_DRAWS if errors else NOISE_DRAWS) if errors or x2 is None else 1
    # Choosing or scaling columns copies them. Errors are summed from kernels of the draws.
    copies = held * (1 + (split is not None or rates is not None))
    jacobians = (rows + columns * (x2 is not None)) * count * copies
    kept = rows * columns * (1 + layout.is_complex) * (len(groups) - 1) * (1 + errors)
    size = jacobians + kept + layout.kernel_numbers(columns, count) * (1 + 3 * errors)
    if 8 * size > model.max_memory:
        fix = "Use jacobian or forecast, which never form it, or pass fewer samples"
        model.require_room(size, f"A {rows} x {columns} kernel", fix)
    if not errors and model.tracks_gradients(x2):
        kernel = _linked_kernel(model, layout, batches, x2, scales)
    else:
        kernel = _plain_kernel(model, layout, batches, scales, errors)
    return kernel(ALL) if split is None else {label: kernel(chosen) for label, chosen in groups.items()}


def _plain_kernel(
    model: Model, layout: Layout, batches: list[Data], scales: Array | None, errors: bool
) -> _OfColumns:
    """Measure the Jacobians, and return their kernel, unbiased under shots."""
    if not model.is_exact:
        runs = model.measurement_runs if len(batches) == 1 else 1
        model.require_budget(*[(data, "jacobian", runs) for data in batches])
    weights, draws = model.weights, ERROR_DRAWS if errors else NOISE_DRAWS
    if errors or len(batches) == 1:
        measurements = [model.measure(data, weights, draws) for data in batches]
    else:  # two batches have independent shots, and so no bias
        measurements = [Measurement(*model.jacobian(data, weights), None, data.samples) for data in batches]

    def kernel(chosen: Any) -> Any:
        is_whole = chosen is ALL and scales is None
        parts = measurements if is_whole else [each.of_columns(chosen, scales) for each in measurements]
        left, right = parts[0].jacobian, parts[-1].jacobian
        value = model.convert(parts[0].kernel(layout) if len(parts) == 1 else layout.kernel(left, right))
        if not errors:
            return value
        squares = np.zeros(value.shape)
        if parts[0].noise is not None and parts[-1].noise is not None:
            for one, other in zip(parts[0].noise.jacobian_draws, parts[-1].noise.jacobian_draws, strict=True):
                squares += abs(layout.kernel(one, right) + layout.kernel(left, other)) ** 2 / ERROR_DRAWS
        return Estimate(value, model.convert(np.sqrt(squares, out=squares)))

    return kernel


def _linked_kernel(
    model: Model, layout: Layout, batches: list[Data], x2: Any, scales: Array | None
) -> _OfColumns:
    """Return the kernel in torch's graph. With shots it is the product of two independent estimates."""
    from pennylane_qntk.models.autodiff.for_torch import linked_jacobian

    is_paired = len(batches) == 1 and not model.is_exact
    batches = batches * (1 + is_paired)
    model.require_budget(*[(data, "jacobian", 1) for data in batches])
    factors = [layout.kernel_rows(linked_jacobian(model, data, x2)) for data in batches]
    if is_paired:
        model.require_one_draw("a kernel with shots whose weights require a gradient")
    if scales is not None:
        factors = [factor * model.convert(scales) for factor in factors]

    def kernel(chosen: Any) -> Any:
        value = factors[0][:, chosen] @ factors[-1][:, chosen].mH
        return (value + value.mH) / 2 if is_paired else value

    return kernel


def _kernel_runs(model: Model) -> list[int]:
    is_paired = model.tracks_gradients() and not model.is_exact
    return [1] * (2 if is_paired else model.measurement_runs)


@tape_transform(functools.partial(_qntk, None, None, False), _kernel_runs)
@verb
def qntk(
    model: Subject | None = None,
    /,
    *,
    split: Any = None,
    learning_rate: Any = None,
    errors: bool = False,
    **options: Unpack[Keywords],
) -> WithSecondBatch[UserArray]:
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
    split = None if split is None else check_split(split)
    rates = None if learning_rate is None else LearningRates(learning_rate)
    return transform(model, functools.partial(_qntk, split, rates, bool(errors)), options)
