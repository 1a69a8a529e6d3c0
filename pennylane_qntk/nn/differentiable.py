"""Ties the Jacobian of any model into torch's autograd, so that a kernel can be part of a loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pennylane_qntk.arrays import Array, device_for_doubles, to_numpy
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.engines.seam import Model
from pennylane_qntk.engines.torch_refusal import refusing

_ONCE = "The Jacobian and the kernel can be differentiated once only. Do not differentiate their gradient."


class _Jacobian(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Any, model: Model, data: Data, weights: Array) -> Any:
        # The rows may be the caller's own memory, which can change before the backward pass.
        ctx.problem = model, data._replace(rows=data.rows.copy()), weights
        ctx.save_for_backward(link)
        return torch.as_tensor(model.jacobian(data, weights)[1], device=link.device)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Any, ...]:
        """The gradient is ``sum_a H_a[upstream_a]``: each output has its own direction."""
        model, data, weights = ctx.problem
        directions = upstream.numpy(force=True).reshape(len(data.rows), -1, len(weights))
        samples, width, _ = directions.shape
        total = np.zeros(len(weights))
        for output in range(width):
            cotangents = np.zeros((samples, width))
            cotangents[:, output] = 1
            total += model.hessian_along(data, weights, directions[None, :, output], cotangents)[0].sum(
                axis=0
            )
        gradient = torch.as_tensor(total, device=upstream.device)
        return refusing(gradient, [*ctx.saved_tensors, upstream], _ONCE), None, None, None


def linked_jacobian(model: Model, data: Data, weights: Array, originals: Sequence[Any], device: Any) -> Any:
    """Return the Jacobian as a function of `originals`, the arrays that `weights` was read from."""
    pieces = [
        value if isinstance(value, torch.Tensor) else torch.tensor(to_numpy(value, "weights").copy())
        for value in originals
    ]
    link = torch.cat([piece.to(device_for_doubles(device)).double().reshape(-1) for piece in pieces])
    return _Jacobian.apply(link, model, data, weights)


def kernel(left: Any, right: Any, is_complex: bool) -> Any:
    """Return the kernel of two Jacobians in torch: for complex ones, the doubled kernel."""
    if is_complex:
        left, right = (torch.cat([jacobian, jacobian.conj()]) for jacobian in (left, right))
    return left @ right.mH
