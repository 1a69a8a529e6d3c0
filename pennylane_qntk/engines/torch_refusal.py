"""Makes torch's backward pass raise where a result has no gradient, instead of giving zero."""

from collections.abc import Iterable
from typing import Any

import torch

from pennylane_qntk.arrays import device_for_doubles


class _Refusal(torch.autograd.Function):
    """Zero, with a backward pass that raises. Autograd enters it only if that gradient is asked for."""

    @staticmethod
    def forward(ctx: Any, message: str, tensor: Any) -> Any:
        ctx.message = message
        return torch.zeros((), dtype=torch.float64, device=device_for_doubles(tensor.device))

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        raise NotImplementedError(ctx.message)


def refusing(value: Any, tensors: Iterable[Any], message: str) -> Any:
    """Return `value`, such that asking for its gradient to one of `tensors` raises instead of giving zero."""
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            value = value + _Refusal.apply(message, tensor).to(value.device)
    return value
