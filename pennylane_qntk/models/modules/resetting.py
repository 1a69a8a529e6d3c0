"""Fresh values for the parameters of any module, by the rules that its own layers have."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pennylane.qnn import TorchLayer

from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.models.modules.functional import Functional
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.fallbacks import is_library


def redraw(function: Functional, blocks: Sequence[Block], draws: int, seed: int) -> list[Array]:
    """Return ``(draws, size)`` values for each block. The module and torch's generator stay as they are."""
    if all(is_library(type(part).__module__) for part in function.parts.values()):
        at_once = draws_of_layers(function.module, draws, torch.Generator().manual_seed(seed))
        if all(block.names[0] in at_once for block in blocks):
            return [at_once[block.names[0]] for block in blocks]
    drawn = [np.empty((draws, block.size)) for block in blocks]
    with function.borrowed({}), torch.random.fork_rng([]), torch.no_grad():
        scratch = _replace_tensors(function)
        torch.default_generator.manual_seed(seed)
        for draw in range(draws):
            for block in blocks:  # so that a parameter without a rule shows
                scratch[id(block.original)].fill_(math.nan)
            _reset(function)
            for block, values in zip(blocks, drawn, strict=True):
                values[draw] = scratch[id(block.original)].numpy().ravel()
                if not draw and not np.isfinite(values[0]).all():
                    raise ValueError(
                        f"No reset_parameters() sets the parameter {block.names[0]}. Say how to draw it, as "
                        f"in init={{{block.names[0]!r}: lambda rng, shape: rng.normal(size=shape)}}."
                    )
    return drawn


def draws_of_layers(module: Any, draws: int, generator: Any) -> dict[str, Array]:
    """Return values ``(draws, size)``, by parameter name, from the layers that make all draws at once."""
    return {
        f"{prefix}.{name}".removeprefix("."): values.reshape(draws, -1).numpy()
        for prefix, part in module.named_modules()
        if hasattr(type(part), "draw")
        for name, values in part.draw(draws, generator).items()
    }


def _replace_tensors(function: Functional) -> dict[int, torch.Tensor]:
    """Give the borrowed module copies to write to, and return them by the ``id`` of their originals."""
    scratch: dict[int, torch.Tensor] = {}
    for part in function.parts.values():
        attributes = vars(part)
        for table in (attributes[compat.PARAMETERS], attributes[compat.BUFFERS]):
            for name, tensor in table.items():
                if tensor is not None:
                    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
                    copy = tensor.detach().to("cpu", dtype, copy=True)
                    if isinstance(tensor, torch.nn.Parameter):
                        copy = torch.nn.Parameter(copy, requires_grad=False)
                    table[name] = scratch.setdefault(id(tensor), copy)
        if "qnode_weights" in attributes:  # TorchLayer's second reference to its parameters
            attributes["qnode_weights"] = attributes[compat.PARAMETERS]
    return scratch


def _reset(function: Functional) -> None:
    """Reset every submodule. Children go first, as in a constructor, so a parent can overrule them."""
    for part in reversed(function.parts.values()):
        if isinstance(part, TorchLayer):
            for angles in part.parameters(recurse=False):
                angles.uniform_(0, math.tau)
        for name in compat.TORCH_RESETS:
            if hasattr(type(part), name):
                getattr(part, name)()
                break
