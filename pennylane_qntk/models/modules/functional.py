"""A torch module as a pure function of flat weights, in double precision or in its own."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pennylane.qnn import TorchLayer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.models.modules.precision import Widening, wider, working_copies
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import device_for_doubles, finite_array
from pennylane_qntk.support.forks import fork_safe_lock

# Attributes to set for a while, by the name of the submodule.
Overrides = dict[str, dict[str, Any]]

_TABLES = (compat.PARAMETERS, compat.BUFFERS)
# Held while a module is borrowed.
_lock = fork_safe_lock()


class Functional:
    """A module, with any further `args` and `kwargs`, as a function of flat weights and a batch.

    Later changes to the module's buffers, frozen weights or mode are not seen.

    Attributes:
        blocks: The parameters that train, each once, in the order of ``parameters()``.
        weights: Their values, flat.
        layers: The quantum layers, by name.
        training: The mode of each submodule.
        is_widened: Whether the module runs in double precision. Weights and outputs are double either way.
    """

    def __init__(
        self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], evaluation: bool, with_frozen: bool
    ) -> None:
        self.module, self.parts = module, dict(module.named_modules())
        if any(isinstance(part, torch.jit.ScriptModule) for part in self.parts.values()):
            raise TypeError(
                "The module holds TorchScript code, whose weights cannot be replaced. Pass the original."
            )
        self.layers = {name: part for name, part in self.parts.items() if isinstance(part, TorchLayer)}
        self.training = {name: part.training and not evaluation for name, part in self.parts.items()}
        self.blocks = _trained_blocks(module, self.layers.values(), with_frozen)
        self.weights = np.concatenate(
            [finite_array(block.original, block.names[0]) for block in self.blocks], axis=None
        )
        self.device = device_for_doubles(self.blocks[0].original.device)
        self.is_widened = True
        self._slots = [
            (part, table, name, id(tensor))
            for part in self.parts.values()
            for table in _TABLES
            for name, tensor in vars(part)[table].items()
            if tensor is not None
        ]
        frozen = {id(p): p.detach() for p in module.parameters() if not p.requires_grad}
        buffers = {id(buffer): buffer.detach() for buffer in module.buffers()}
        constants = frozen, buffers, dict(enumerate(args)), kwargs
        with torch.inference_mode(False):
            self._constants = [working_copies(values, widen=False) for values in constants]
            self._widened_constants = [working_copies(values, widen=True) for values in constants]

    def in_own_precision(self) -> "Functional":
        """Return the same function with every dtype as the module has it."""
        function = copy.copy(self)
        function.is_widened = False
        return function

    def __call__(self, weights: Any, batch: Any) -> Any:
        """Return the outputs as one tensor. Call it inside `borrowed`."""
        frozen, buffers, args, kwargs = self._widened_constants if self.is_widened else self._constants
        state = dict(frozen)
        pieces = weights.split([block.size for block in self.blocks])
        for block, piece in zip(self.blocks, pieces, strict=True):
            piece = piece.view(block.shape)
            state[id(block.original)] = piece if self.is_widened else piece.to(block.original.dtype)
        # Copies, since a forward pass may write to its buffers and its input.
        state |= {key: buffer.clone() for key, buffer in buffers.items()}
        # Not torch.func.functional_call, which fails to restore a submodule that is registered twice.
        for part, table, name, key in self._slots:
            vars(part)[table][name] = state[key]
        with _Replacing(), Widening() if self.is_widened else contextlib.nullcontext():
            returned = self.module(batch.clone(), *args.values(), **kwargs)
        parts = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not parts or not all(isinstance(part, torch.Tensor) for part in parts):
            raise TypeError(
                f"The module must return a tensor or a tuple of tensors, got {type(returned).__name__}. "
                "Wrap it in a module that picks out the outputs."
            )
        for part in parts:
            if len(batch) > 1 and part.shape[:1] != batch.shape[:1]:
                raise ValueError(
                    f"The module returns shape {tuple(part.shape)} for a batch of {len(batch)} samples. "
                    "Its first axis must be the batch; in a TorchLayer, return a list and not a tuple."
                )
        joined = torch.cat([p.reshape(len(batch), -1) for p in parts], dim=1) if len(parts) > 1 else parts[0]
        return joined.to(wider(joined.dtype))

    @contextlib.contextmanager
    def borrowed(self, overrides: Overrides) -> Iterator[None]:
        """Set the module up to be called, and put everything back afterwards."""
        with (
            _lock,
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),  # the fused attention kernels have no second derivative
        ):
            saved = [(vars(part), dict(vars(part))) for part in self.parts.values()]
            try:
                for name, part in self.parts.items():
                    attributes = vars(part)
                    attributes.update(working_copies(attributes, self.is_widened))
                    attributes.update({table: dict(attributes[table]) for table in _TABLES})
                    attributes.update(overrides.get(name, {}), training=self.training[name])
                yield
            finally:
                for attributes, before in saved:
                    attributes.update(before)
                    for key in attributes.keys() - before.keys():
                        del attributes[key]


class _Replacing(TorchFunctionMode):
    """Replaces the functions of torch whose second derivatives are wrong."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(function, function)(*args, **(kwargs or {}))


def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """Compute ``layer_norm`` step by step. The second derivative of torch's is wrong under ``vmap``."""
    if tuple(x.shape[-len(normalized_shape) :]) != tuple(normalized_shape):  # torch explains the fault
        return torch.nn.functional.layer_norm(x, normalized_shape, weight, bias, eps)
    axes = tuple(range(-len(normalized_shape), 0))
    x = x - x.mean(axes, keepdim=True)
    x = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    """Compute ``weight_norm`` step by step. The second derivative of torch's holds the norm constant."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


_REPLACEMENTS: dict[Any, Any] = {
    torch.nn.functional.layer_norm: _layer_norm,
    compat.torch_weight_norm: _weight_norm,
}


def _trained_blocks(module: Any, layers: Any, with_frozen: bool) -> list[Block]:
    quantum = {id(parameter) for layer in layers for parameter in layer.parameters()}
    blocks: dict[int, Block] = {}
    start = 0
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if torch.nn.parameter.is_lazy(parameter):
            raise ValueError(f"The parameter {name} has no shape yet. Call the module on a batch first.")
        if (key := id(parameter)) in blocks:
            blocks[key].names += (name,)
        elif parameter.requires_grad or with_frozen:
            shape = tuple(parameter.shape)
            blocks[key] = Block(start, shape, names=(name,), original=parameter, is_quantum=key in quantum)
            start += parameter.numel()
    if not start:
        raise ValueError(
            f"{type(module).__name__} has no parameters to train. Register them as torch.nn.Parameter, "
            "with requires_grad=True."
        )
    return list(blocks.values())
