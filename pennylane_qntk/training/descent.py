"""The one descent loop, and the gradient of a model's loss that it usually follows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from pennylane_qntk.inputs.data import ALL
from pennylane_qntk.models.measurement import Measurement
from pennylane_qntk.models.model import Model
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.training.objectives import Batch, Objective
from pennylane_qntk.training.optimizers import Optimizer


def descend(
    optimizer: Optimizer,
    weights: Array,
    gradient: Callable[[Array, Batch], Array],
    batches: Iterable[Batch] = itertools.repeat(ALL),
    state: Any = None,
) -> Iterator[tuple[Array, Any]]:
    """Take a step for each of `batches`, and yield the weights and the optimiser's state after it.

    By default every step is on all the samples, without end. Pass a `state` to go on from an earlier step.
    """
    state = optimizer.init(weights) if state is None else state
    for batch in batches:
        weights, state = optimizer.step(weights, gradient(weights, batch), state)
        yield weights, state


def jacobian_is_free(model: Model) -> bool:
    """Whether a gradient is best taken from the Jacobian.

    With one output a sample, or on a device, that costs no more. A random circuit needs it in any case, so
    that outputs and gradient come from one draw.
    """
    return model.signature.width == 1 or model.uses_shifts or model.is_random


def measure_gradient(
    model: Model, objective: Objective, weights: Array, batch: Batch, with_jacobian: bool
) -> tuple[Measurement, Array]:
    """Return a measurement on a `batch` of the model's data, and the gradient of its loss."""
    data = model.data
    if batch is not ALL:
        data, objective = data.take(batch), objective.of_batch(batch)
    if with_jacobian:
        measured = model.measure(data, weights)
        # Not BLAS, whose threads would spin on the cores that the next step needs.
        return measured, np.einsum("a,ap->p", objective.gradient(measured.outputs), measured.jacobian)
    measured = model.measure_outputs(data, weights)
    return measured, model.gradients(data, weights, objective.gradient(measured.outputs)).sum(axis=0)
