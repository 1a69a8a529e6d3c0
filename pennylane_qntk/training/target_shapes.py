"""Finds the shape in which a loss of the user's own pairs each target with its output.

The shapes alone cannot tell: ``z - y`` and ``z[:, 0] - y`` need different ones for the same outputs. So the
loss is run once on made-up outputs, and each of its operations is watched.
"""

import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from autograd.extend import VJPNode, register_notrace
from autograd.numpy.numpy_vjps import nograd_functions
from autograd.tracer import trace

from pennylane_qntk.models.layout import Layout
from pennylane_qntk.support.arrays import Array

Shape = tuple[int, ...]

# Every other loss of torch.nn.functional pairs its arguments entry by entry.
_TAKE_CLASS_INDICES = ("cross_entropy", "nll_loss", "multi_margin_loss")


class _Operation(NamedTuple):
    """The shapes of the operands that depend on the outputs, of the other arrays, and of the result.

    `result` is None for a function that is known to work entry by entry, but returns a sum.
    """

    varying: list[Shape]
    constant: list[Shape]
    result: Shape | None

    def stretches(self, targets: Shape, outputs: Shape) -> bool:
        """Whether it repeats the targets or the outputs to make their shapes fit."""
        for shape in self.varying if targets in self.constant else ():
            # With one target for each output, only a dropped axis is a slip: ``z.T - y`` means all pairs.
            if targets == outputs and (len(shape) >= len(targets) or math.prod(shape) != math.prod(targets)):
                continue
            axes = zip(reversed(shape), reversed(targets), strict=False)
            if shape and all(a == b or 1 in (a, b) for a, b in axes):
                common = np.broadcast_shapes(shape, targets)
                is_repeated = math.prod(common) > min(math.prod(shape), math.prod(targets))
                if is_repeated and self.result in (None, common):
                    return True
        return False


def without_broadcasting(loss: Any, targets: Array, layout: Layout) -> Array:
    """Return `targets`, with axes of length one added or dropped if `loss` needs that to pair them.

    Integers become floats if it fails on them. Targets that it would broadcast in any case are refused.
    """
    shape, is_integer = layout.shape, targets.dtype.kind in "iu"
    if not targets.shape or (targets.shape == shape and 1 not in shape and not is_integer):
        return targets
    outputs, is_broadcast = layout.outputs(np.linspace(0.25, 0.75, layout.rows)), False
    candidates = list(_reshaped(targets, shape))
    if is_integer:
        candidates += _reshaped(targets.astype(float), shape)
    for candidate in candidates:
        operations = _operations(loss, outputs, candidate)
        if operations is None:
            continue
        if not any(step.stretches(candidate.shape, shape) for step in operations):
            return candidate
        is_broadcast = True
    if is_broadcast:
        raise ValueError(
            f"y has shape {targets.shape}, which loss would broadcast against the outputs, of shape {shape}. "
            "Give one target for each, and keep the two in one shape inside the loss. If you mean to repeat "
            f"y, pass np.broadcast_to(y, {shape})."
        )
    return targets


def _reshaped(targets: Array, shape: Shape) -> Iterator[Array]:
    yield targets
    squeezed = targets.squeeze()
    if squeezed.shape == tuple(size for size in shape if size != 1):
        yield targets.reshape(shape)
    if squeezed.shape != targets.shape and squeezed.shape == shape[:1]:
        yield squeezed


def _operations(loss: Any, outputs: Array, targets: Array) -> list[_Operation] | None:
    """Return the steps of the loss, or None if it fails on these shapes in both libraries."""
    for watch in (_in_autograd, _in_torch) if "torch" in sys.modules else (_in_autograd,):
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                return watch(loss, outputs, targets.copy())
        except Exception:  # `objective_of` reports a loss that fails on every shape
            continue
    return None


class _WatchingNode(VJPNode):
    """A node of autograd's graph that adds its operation to a list, which all nodes of one run share."""

    def initialize_root(self) -> None:
        super().initialize_root()
        self.operations: list[_Operation] = []

    def __init__(self, value: Any, fun: Any, args: Any, kwargs: Any, argnums: Any, parents: Any) -> None:
        super().__init__(value, fun, args, kwargs, argnums, parents)
        self.operations = parents[0].operations
        shapes = {place: arg.shape for place, arg in enumerate(args) if isinstance(arg, np.ndarray)}
        varying = [shapes.pop(place) for place in argnums if place in shapes]
        self.operations.append(_Operation(varying, list(shapes.values()), getattr(value, "shape", ())))


for _function in nograd_functions:
    register_notrace(_WatchingNode, _function)


def _in_autograd(loss: Any, outputs: Array, targets: Array) -> list[_Operation]:
    root = _WatchingNode.new_root()
    trace(root, lambda boxed: loss(boxed, targets), outputs.copy())
    return root.operations


def _in_torch(loss: Any, outputs: Array, targets: Array) -> list[_Operation]:
    import torch

    operations: list[_Operation] = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            value = func(*args, **(kwargs or {}))
            if isinstance(value, torch.Tensor):
                tensors = [v for v in (*args, *(kwargs or {}).values()) if isinstance(v, torch.Tensor)]
                name = getattr(func, "__name__", "")
                is_paired = name.endswith(("_loss", "kl_div")) and name not in _TAKE_CLASS_INDICES
                varying = [tuple(tensor.shape) for tensor in tensors if tensor.requires_grad]
                constant = [tuple(tensor.shape) for tensor in tensors if not tensor.requires_grad]
                operations.append(_Operation(varying, constant, None if is_paired else tuple(value.shape)))
            return value

    arguments = torch.tensor(outputs, requires_grad=True), torch.tensor(targets)
    with torch.enable_grad(), Watching():
        loss(*arguments)
    return operations
