"""A model as one operation of torch, for autograd, forward mode and `torch.func`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pennylane_qntk.inputs.data import Data
from pennylane_qntk.inputs.weights import requiring_gradients
from pennylane_qntk.models.autodiff.rules import HIGHEST_ORDER, POINT, Rows, order, pull_back, push_forward
from pennylane_qntk.models.model import Model
from pennylane_qntk.support.arrays import Array, device_for_doubles, to_numpy

_ONCE = "The Jacobian and the kernel can be differentiated once only. Do not differentiate their gradient."


class _Derivative(torch.autograd.Function):
    """`Rows.derivative`. The features may be None, and so may the first of the vectors."""

    @staticmethod
    def forward(rows: Rows, features: Any, weights: Tensor, *vectors: Any) -> Tensor:
        rows.notice(features)
        is_shared = len(weights) == 1 or weights.stride(0) == 0
        flat = to_numpy(weights[0] if is_shared else weights, "weights")
        arrays = [v if v is None else to_numpy(v, "a gradient") for v in vectors]
        result = rows.derivative(features, flat, len(weights), arrays)
        return torch.from_numpy(result).to(weights.device, weights.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.rows, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, (features, weights, *vectors), wanted = ctx.rows, ctx.saved_tensors, ctx.needs_input_grad[1:]
        gradients: list[Tensor | None] = [None] * len(wanted)
        if incoming is None:
            return None, *gradients
        rows.follows_features |= wanted[0]
        if (wanted[0] or wanted[1]) and order(vectors) < HIGHEST_ORDER:  # else `derivative` has set a guard
            joined = derivative(rows, features, weights, *pull_back(vectors, POINT, incoming))
            gradients[0] = joined[:, : rows.features] if wanted[0] else None
            gradients[1] = joined[:, rows.features :] if wanted[1] else None
        for operand in range(len(vectors)):
            if wanted[2 + operand]:
                pulled = pull_back(vectors, operand, incoming)
                gradients[2 + operand] = derivative(rows, features, weights, *pulled)
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *moves: Any) -> Tensor:
        rows, (features, weights, *vectors) = ctx.rows, ctx.saved_tensors
        rows.follows_features |= moves[0] is not None
        changes = [(operand, move) for operand, move in enumerate(moves[2:]) if move is not None]
        if moves[0] is not None or moves[1] is not None:
            point = [(weights, moves[1])] if features is None else [(features, moves[0]), (weights, moves[1])]
            parts = [torch.zeros_like(value) if move is None else move for value, move in point]
            changes.append((POINT, torch.cat(parts, dim=1)))
        terms = [derivative(rows, features, weights, *push_forward(vectors, *change)) for change in changes]
        return functools.reduce(torch.add, terms)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], rows: Rows, *tensors: Any) -> tuple[Tensor, int]:
        rows.notice(tensors[0])
        is_gradient_at_one_point = len(tensors) == 3 and axes[1] is axes[2] is None
        if is_gradient_at_one_point and info.batch_size > (width := rows.model.signature.width):
            # jacrev asks for one gradient for each output of the whole batch, and all come from one Jacobian.
            units = torch.eye(width).to(tensors[1])[:, None].expand(width, len(tensors[1]), width)
            jacobian = _as_more_rows(rows, width, [*tensors[:2], units], [None, None, 0])
            return torch.einsum("bnd,dnv->bnv", tensors[2].movedim(axes[3], 0), jacobian), 0
        return _as_more_rows(rows, info.batch_size, tensors, axes[1:]), 0


# torch inspects this at every call, which is slow unless it is stored.
_Derivative.forward.__signature__ = inspect.signature(_Derivative.forward)  # type: ignore[attr-defined]


def _as_more_rows(rows: Rows, copies: int, tensors: Sequence[Any], axes: Sequence[int | None]) -> Tensor:
    """Evaluate `copies` of the batch at once. Each tensor has them along its axis, or is the same in all."""

    def folded(tensor: Tensor, axis: int | None) -> Tensor:
        stacked = tensor.expand(copies, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        return stacked.flatten(0, 1)

    flat = [t if t is None else folded(t, axis) for t, axis in zip(tensors, axes, strict=True)]
    return _Derivative.apply(rows, *flat).unflatten(0, (copies, -1))


class _Guard(torch.autograd.Function):
    """The identity, which raises only if a derivative really passes through it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Tensor:
        raise NotImplementedError(ctx.message)

    jvp = backward


def derivative(rows: Rows, features: Tensor | None, weights: Tensor, *vectors: Tensor | None) -> Tensor:
    """Return the derivative that `vectors` name, in torch's graph."""
    # Only the point is guarded: torch's own hvp differentiates once more, but in the vectors alone.
    if order(vectors) == HIGHEST_ORDER:
        features, weights = (t if t is None else _Guard.apply(t, rows.refusal) for t in (features, weights))
    return _Derivative.apply(rows, features, weights, *vectors)


def outputs(rows: Rows, weights: Tensor) -> Tensor:
    """Return the outputs, in double precision, at a row of `weights` for each sample."""
    return derivative(rows, None, weights.to(device_for_doubles(weights.device)).double(), None)


def refusing(value: Tensor, tensors: Sequence[Tensor], message: str) -> Tensor:
    """Return `value`, such that asking for its gradient to one of `tensors` raises instead of giving zero."""
    zeros = [tensor.reshape(-1)[:0].real.sum().to(value.device) for tensor in tensors]
    return value + _Guard.apply(sum(zeros), message) if zeros and torch.is_grad_enabled() else value


class _KnownGradients(Rows):
    """Rows whose one gradient has been measured already, as a part of the Jacobian."""

    known: Array

    def derivative(self, features: Any, weights: Array, rows: int, vectors: Sequence[Array | None]) -> Array:
        return self.known if len(vectors) == 1 else super().derivative(features, weights, rows, vectors)


def linked_jacobian(model: Model, data: Data, given: Any = None) -> Tensor:
    """Return the Jacobian as a function of the user's weights. `given` is a second batch as passed."""
    originals, jacobian = model.originals, model.jacobian(data, model.weights)[1]
    if model.arguments is None:
        message = "The kernel of a tape is not differentiable. Transform the QNode instead."
        return refusing(model.convert(jacobian), requiring_gradients(originals), message)
    device, width, kept = model.convert(np.zeros(0)).device, model.signature.width, data.copy()
    pieces = [v if torch.is_tensor(v) else torch.tensor(to_numpy(v, "weights").copy()) for v in originals]
    weights = torch.cat([piece.to(device).double().reshape(-1) for piece in pieces]).expand(data.samples, -1)
    by_output = []
    for output, unit in enumerate(torch.eye(width).to(weights)):
        rows = _KnownGradients(model, kept, _ONCE)
        rows.known = jacobian[output::width]
        by_output.append(derivative(rows, None, weights, unit.expand(data.samples, width)))
    others = requiring_gradients([model.arguments, given]) + model.outside_tensors(data)
    return refusing(
        torch.stack(by_output, dim=1).flatten(0, 1) if width > 1 else by_output[0],
        [tensor for tensor in others if not any(tensor is original for original in originals)],
        "The Jacobian and the kernel have gradients to the weights only. Detach the data and the other "
        "tensors, or make the steps that produce them part of the module.",
    )
