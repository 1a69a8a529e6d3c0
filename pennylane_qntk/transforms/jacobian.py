"""The Jacobian of a model over a batch."""

import functools
from typing import Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.models.measurement import ERROR_DRAWS
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.tapes import tape_transform
from pennylane_qntk.models.transforming import OfArguments, Subject, transform, verb
from pennylane_qntk.support.arrays import Array, UserArray
from pennylane_qntk.support.checks import one_of
from pennylane_qntk.support.memory import chunks
from pennylane_qntk.theory.estimates import Estimate


def _jacobian(errors: bool, model: Model) -> UserArray | Estimate:
    data, layout, count = model.data, model.layout(model.data), len(model.weights)
    if errors:
        model.require_error_bars()
    if errors or layout.is_complex:
        what = f"A Jacobian of {layout.rows} outputs and {count} weights" + " with its errors" * errors
        model.require_room(layout.rows * count * (1 + errors) * (1 + layout.is_complex), what)
    model.require_budget((data, "jacobian", 1))
    if errors:
        return Estimate(*(model.convert(layout.jacobian(part)) for part in _with_errors(model, layout)))
    if model.tracks_gradients():
        from pennylane_qntk.models.autodiff.for_torch import linked_jacobian

        return layout.jacobian(linked_jacobian(model, data))
    return model.convert(layout.jacobian(model.jacobian(data, model.weights)[1]))


def _with_errors(model: Model, layout: Layout) -> tuple[Array, Array]:
    """Return the Jacobian and its standard errors. The draws are held for a few samples at a time."""
    data, shape, width = model.data, (layout.rows, len(model.weights)), model.signature.width
    if model.is_exact:
        return model.jacobian(data, model.weights)[1], np.zeros(shape)
    jacobian, spread = np.empty(shape), np.empty(shape)
    sample_bytes = 8 * model.jacobians_held(ERROR_DRAWS) * width * (shape[1] + 1)
    for part in chunks(data.samples, sample_bytes, model.max_memory, most_bytes=model.max_memory):
        measured = model.measure(data.take(part), model.weights, ERROR_DRAWS)
        rows = slice(part.start * width, part.stop * width)
        jacobian[rows], spread[rows] = measured.jacobian, measured.jacobian_errors()
    return jacobian, spread


@tape_transform(functools.partial(_jacobian, False), lambda model: [1])
@verb
def jacobian(
    model: Subject | None = None, /, *, errors: bool = False, **options: Unpack[Keywords]
) -> OfArguments[UserArray]:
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
    return transform(model, functools.partial(_jacobian, bool(errors)), options)
