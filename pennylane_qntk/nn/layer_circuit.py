"""A layer's QNode as a model: which form of sample it expects, and the arguments to read it with."""

import copy
import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from pennylane.measurements import DensityMatrixMP, ExpectationMP, PurityMP, VarianceMP
from torch.overrides import TorchFunctionMode

from pennylane_qntk.arrays import Array, to_numpy
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.circuits.autodiff import double_precision
from pennylane_qntk.circuits.reader import METHODS
from pennylane_qntk.circuits.source import alone_in_pennylane, qnode_source
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.qnode_models import QNodeModels

# Engines need at least one weight, so a layer without any gets one that its circuit ignores.
IDLE_WEIGHT = "idle_weight"
# Two dropout masks are often the same.
_REDRAWS = 3


class SampleForm(NamedTuple):
    """The shape in which the circuit gets a sample, and the rank of its result where engines lose that."""

    shape: tuple[int, ...]
    result_rank: int | None = None

    def result_shape(self, flat: tuple[int, ...]) -> tuple[int, ...]:
        if self.result_rank == 2:
            side = round(flat[0] ** 0.5)
            return (side, side) if side * side == flat[0] else flat
        return () if self.result_rank == 0 and flat == (1,) else flat


class LayerCircuit:
    """What a layer remembers between calls."""

    def __init__(self, qnode: Any, input_name: str, weight_names: tuple[str, ...], options: Options) -> None:
        self.qnode, self.input_name, self.options = qnode, input_name, options
        self._reading = qnode if weight_names else copy.copy(qnode)
        if not weight_names:
            self._reading.func = lambda **arguments: qnode.func(**{input_name: arguments[input_name]})
        chosen = dataclasses.replace(options, inputs=input_name)
        self._models = QNodeModels(self._reading, chosen)
        self._forms: dict[Hashable, SampleForm] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the layer gets None, and reads its own circuit."""
        return type(None), ()

    def read(
        self, data: Data, weights: Array, shapes: dict[str, torch.Size], inputs_vary: bool
    ) -> tuple[CircuitModel, SampleForm]:
        """Return the model for samples like these, and the form in which it takes them."""
        if self._reading is not self.qnode:
            vars(self._reading).update(vars(self.qnode), func=self._reading.func)
        arguments, start = {}, 0
        for name, shape in shapes.items():
            # As tensors, so that torch differentiates whatever the tracer cannot.
            arguments[name] = torch.from_numpy(weights[start : start + shape.numel()].reshape(shape))
            start += shape.numel()
        sample = np.asarray(data.sample(data.rows[0]))
        form = self._forms.get(data.shape) or self._find_form(sample, arguments)
        sample = sample.reshape(form.shape)
        call = self._models.binder.bind_named({self.input_name: sample[None]}, arguments)
        model = self._models.model_of(call, inputs_vary)
        with _GradientWatch() as watch:
            model.signature(data._replace(shape=form.shape), weights)
        # Another tape is built only on suspicion: it would cost as much as the reading.
        if watch.has_seen and (found := self._try(sample, arguments)):
            _refuse_outsiders(found[0])
            if METHODS[model.method].startswith("autodiff"):
                self._refuse_randomness(found[0], sample, arguments)
        return model, form

    def _refuse_randomness(self, first: Any, sample: Array, weights: dict[str, Any]) -> None:
        """A circuit that cannot be traced is read again in the backward pass, with other random numbers."""
        for _ in range(_REDRAWS):
            second = self._try(sample, weights)
            if second is not None and not _same_parameters(first, second[0]):
                raise ValueError(
                    "The circuit draws random numbers, and cannot be traced, so its gradient would belong to "
                    "another draw. Apply noise and dropout before the layer, or by a parametrization."
                )

    def _find_form(self, sample: Array, weights: dict[str, Any]) -> SampleForm:
        """Prefer the bare sample. Add a batch axis only if the circuit needs it and keeps it apart."""
        shape, found = sample.shape, self._try(sample, weights)
        if found is None or found[0].batch_size is not None:
            batched = self._try(sample[None], weights)
            if batched is not None and batched[0].batch_size in (None, 1):
                shape, found = (1, *shape), batched
                self._refuse_mixing(found[0], sample, weights)
        if found is None:  # the engine meets the same fault, and explains it
            return SampleForm(shape)
        tape, bare = found
        _refuse_outsiders(tape)
        ranks = {ExpectationMP: 0, VarianceMP: 0, PurityMP: 0, DensityMatrixMP: 2}
        rank = ranks.get(type(tape.measurements[0])) if bare else None
        self._forms[sample.shape] = SampleForm(shape, rank)
        return self._forms[sample.shape]

    def _try(self, inputs: Array, weights: dict[str, Any]) -> tuple[Any, bool] | None:
        """Return the tape for real tensors and whether its result is bare, or None if it cannot be built."""
        source = qnode_source(self._reading)
        with alone_in_pennylane(), double_precision("torch"):
            arguments = {name: value.clone() for name, value in weights.items()}
            try:
                tape, bare = source.build(**arguments, **{self.input_name: torch.tensor(inputs)})
                tape.batch_size  # noqa: B018 (PennyLane checks the parameters' shapes only here)
            except Exception:
                return None
        return tape, bare

    def _refuse_mixing(self, alone: Any, sample: Array, weights: dict[str, Any]) -> None:
        other = np.roll(sample, 1) if sample.dtype.kind == "i" else np.roll(sample, 1) * 0.7 + 0.1
        for index, pair in enumerate(([sample, other], [other, sample])):
            together = self._try(np.stack(pair), weights)
            if together is None:
                return
            for own, shared in zip(_parameters(alone), _parameters(together[0]), strict=False):
                if not (torch.is_tensor(own) and torch.is_tensor(shared)):
                    continue
                own, shared = to_numpy(own, "a parameter"), to_numpy(shared, "a parameter")
                shared = shared[index] if shared.shape != own.shape and shared.ndim else shared
                if own.size != shared.size or not np.allclose(own.ravel(), shared.ravel(), equal_nan=True):
                    raise ValueError(
                        f"The circuit mixes the samples of {self.input_name}: one sample's gates depend on "
                        "the rest of the batch. Move that step into a layer of its own before this one."
                    )


class _GradientWatch(TorchFunctionMode):
    """Notes whether a tensor that requires a gradient is touched."""

    has_seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen = self.has_seen or _requires_grad([args, list((kwargs or {}).values())])
        return function(*args, **(kwargs or {}))


def _requires_grad(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_requires_grad, value))
    return torch.is_tensor(value) and value.requires_grad


def _refuse_outsiders(tape: Any) -> None:
    if _requires_grad(_parameters(tape)):
        raise ValueError(
            "The circuit uses a tensor that requires a gradient but is not one of its arguments, so it "
            "would not train. Add it to weight_shapes, pass it in with the inputs, or detach it."
        )


def _same_parameters(first: Any, second: Any) -> bool:
    one, other = (
        [to_numpy(v, "a parameter") for v in _parameters(tape) if torch.is_tensor(v)]
        for tape in (first, second)
    )
    return len(one) == len(other) and all(
        a.shape == b.shape and np.allclose(a, b, equal_nan=True) for a, b in zip(one, other, strict=True)
    )


def _parameters(tape: Any) -> list[Any]:
    return tape.get_parameters(trainable_only=False)
