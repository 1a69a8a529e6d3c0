"""Fresh values for the parameters of any module, by the rules that its own layers have."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from pennylane.qnn import TorchLayer

from pennylane_qntk.arrays import Array
from pennylane_qntk.engines.seam import Block
from pennylane_qntk.nn.functional import Functional


def redraw(function: Functional, blocks: Sequence[Block], draws: int, seed: int) -> list[Array]:
    """Return ``(draws, size)`` values for each block. The module and torch's generator stay as they are."""
    found = [np.empty((draws, block.original.numel())) for block in blocks]
    with function.borrowed({}), torch.random.fork_rng([]), torch.no_grad():
        scratch = _replace_tensors(function)
        torch.default_generator.manual_seed(seed)
        for draw in range(draws):
            for block in blocks:  # so that a parameter without a rule shows
                scratch[id(block.original)].fill_(math.nan)
            _reset(function)
            for block, values in zip(blocks, found, strict=True):
                values[draw] = scratch[id(block.original)].numpy().ravel()
                if not draw and not np.isfinite(values[0]).all():
                    raise ValueError(
                        f"No reset_parameters() sets the parameter {block.names[0]}. Say how to draw it, as "
                        f"in init={{{block.names[0]!r}: lambda rng, shape: rng.normal(size=shape)}}."
                    )
    return found


def _replace_tensors(function: Functional) -> dict[int, torch.Tensor]:
    """Give the borrowed module copies to write to, and return them by the ``id`` of their originals."""
    scratch: dict[int, torch.Tensor] = {}
    for part in function.parts.values():
        attributes = vars(part)
        for table in (attributes["_parameters"], attributes["_buffers"]):
            for name, tensor in table.items():
                if tensor is not None:
                    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
                    copy = tensor.detach().to("cpu", dtype, copy=True)
                    if isinstance(tensor, torch.nn.Parameter):
                        copy = torch.nn.Parameter(copy, requires_grad=False)
                    table[name] = scratch.setdefault(id(tensor), copy)
        if "qnode_weights" in attributes:  # TorchLayer's second reference to its parameters
            attributes["qnode_weights"] = attributes["_parameters"]
    return scratch


def _reset(function: Functional) -> None:
    """Children go first, as they do in a constructor, so that a parent can overrule them."""
    for part in reversed(function.parts.values()):
        if isinstance(part, TorchLayer):
            for angles in part.parameters(recurse=False):
                angles.uniform_(0, math.tau)
        for name in ("reset_parameters", "_reset_parameters"):
            if hasattr(type(part), name):
                getattr(part, name)()
                break
