"""A layer's QNode as a model: which form of sample it expects, and the arguments to read it with."""

import copy
import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from pennylane.measurements import DensityMatrixMP, ExpectationMP, PurityMP, VarianceMP

from pennylane_qntk.arrays import Array, ArrayType, finite_array
from pennylane_qntk.circuits.arguments import Call, Data, Leaf
from pennylane_qntk.circuits.plain import first_accepted
from pennylane_qntk.circuits.source import alone_in_pennylane, qnode_source
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.qnode_models import QNodeModels
from pennylane_qntk.nn.batch_meaning import BatchMeaning

# Engines need at least one weight, so a layer without any gets one that its circuit ignores.
IDLE_WEIGHT = "idle_weight"
_RANKS = {ExpectationMP: 0, VarianceMP: 0, PurityMP: 0, DensityMatrixMP: 2}
_REAL_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class SampleForm(NamedTuple):
    """The shape in which the circuit gets a sample, and the rank of its result where engines lose that."""

    shape: tuple[int, ...]
    result_rank: int | None = None

    def result_shape(self, flat: tuple[int, ...]) -> tuple[int, ...]:
        if self.result_rank == 2:
            side = round(flat[0] ** 0.5)
            return (side, side) if side * side == flat[0] else flat
        return () if self.result_rank == 0 and flat == (1,) else flat


class RandomCircuit(ValueError):
    """The circuit draws random numbers, so no reading of it serves both passes of a layer."""

    def __init__(self, takes_batches: bool) -> None:
        super().__init__(
            "A quantum layer's circuit draws random numbers, so the module has no single kernel. "
            "Call model.eval() first, or take the random step out."
        )
        self.takes_batches = takes_batches


class LayerCircuit:
    """What a layer remembers between calls.

    Attributes:
        drawn: Once the circuit has proved random, the `DrawnCircuit` that runs it.
    """

    def __init__(self, qnode: Any, input_name: str, weight_names: tuple[str, ...], options: Options) -> None:
        self.qnode, self.input_name, self.options = qnode, input_name, options
        self._reading = qnode if weight_names else copy.copy(qnode)
        if not weight_names:
            self._reading.func = lambda **arguments: qnode.func(**{input_name: arguments[input_name]})
        self._models = QNodeModels(self._reading, options)
        self._sample_shapes: dict[Hashable, tuple[int, ...]] = {}
        self._never_mixing: weakref.WeakSet[CircuitModel] = weakref.WeakSet()
        self.drawn: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the layer gets None, and reads its own circuit."""
        return type(None), ()

    @property
    def is_unread(self) -> bool:
        return not self._sample_shapes

    def read(
        self, data: Data, weights: Array, shapes: dict[str, torch.Size], inputs_vary: bool, like: Any = None
    ) -> tuple[CircuitModel, SampleForm]:
        """Return the model for the batch `data`, and the form in which it takes a sample.

        The flat `weights` follow the order of `shapes`. The circuit gets them in the precision of its inputs,
        as in `qp.qnn.TorchLayer`, or beside integers in that of the tensor `like`, and on that one's device.
        """
        if self._reading is not self.qnode:
            vars(self._reading).update(vars(self.qnode), func=self._reading.func)
        call = self._call(data, weights, shapes, like)
        if data.shape not in self._sample_shapes:
            self._find_sample_shape(call, data, weights)
        call.data = data = data._replace(shape=self._sample_shapes.get(data.shape, data.shape))
        model = self._models.model_of(call, inputs_vary)
        model.signature(data, weights)
        reading = model.readings.first
        tape, bare = reading.plain_run
        if model not in self._never_mixing:
            self._check_batch(model, BatchMeaning(reading, data, weights), len(data.rows))
        return model, SampleForm(data.shape, _RANKS.get(type(tape.measurements[0])) if bare else None)

    def _call(self, data: Data, weights: Array, shapes: dict[str, torch.Size], like: Any) -> Call:
        dtype = _REAL_DTYPES.get(data.type.dtype, data.type.dtype)
        if data.kind == "i":
            dtype = "float64" if like is None else str(like.dtype).removeprefix("torch.")
        slots: dict[str, Any] = {self.input_name: None}
        start, held = 0, ArrayType("torch", dtype)
        for name, shape in shapes.items():
            slots[name], start = Leaf(start, tuple(shape), held), start + shape.numel()
        if not np.isfinite(weights).all():
            for name in shapes:
                finite_array(slots[name].cut(weights), name)
        call = Call(slots, 0, None)
        call.data_name, call.data_library = self.input_name, "torch"
        call.originals = [] if like is None else [like.new_empty(0)]
        return call

    def _check_batch(self, model: CircuitModel, meaning: BatchMeaning, samples: int) -> None:
        with alone_in_pennylane():
            require_fixed(model, meaning)
            if samples > 1:
                meaning.refuse_mixing()
                if self.options.jit and not meaning.may_mix():
                    self._never_mixing.add(model)

    def _find_sample_shape(self, call: Call, data: Data, weights: Array) -> None:
        """Prefer the bare sample. Add a batch axis only if the circuit needs it."""

        def batch_size(shape: tuple[int, ...]) -> float | None:
            source, sample = qnode_source(self._reading), data._replace(shape=shape)
            try:
                with alone_in_pennylane():
                    return first_accepted(source, call, sample, data.rows[0], weights)[1][0].batch_size
            except Exception:  # if neither shape works, the reader meets the same fault and explains it
                return math.nan

        if (bare := batch_size(data.shape)) is not None and batch_size((1, *data.shape)) in (None, 1):
            self._sample_shapes[data.shape] = (1, *data.shape)
        elif bare is None or not math.isnan(bare):
            self._sample_shapes[data.shape] = data.shape


def require_fixed(model: CircuitModel, meaning: BatchMeaning | None = None) -> None:
    """Raise if the readings so far depend on random numbers or on a tensor from outside."""
    if model.readings.outsiders:
        raise ValueError(
            "The circuit uses a tensor that requires a gradient but is not one of its arguments, so it "
            "would not train. Add it to weight_shapes, pass it in with the inputs, or detach it."
        )
    if model.redraws:
        raise RandomCircuit(meaning is not None and bool(model.call.data.shape) and meaning.takes_batches())
