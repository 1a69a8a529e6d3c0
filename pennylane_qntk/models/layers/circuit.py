"""A layer's QNode as a model: which form of sample it expects, and the arguments to read it with."""

import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from pennylane.measurements import DensityMatrixMP, ExpectationMP, PurityMP, VarianceMP

from pennylane_qntk.circuits.plain import first_accepted
from pennylane_qntk.circuits.source import alone_in_pennylane, qnode_source
from pennylane_qntk.engines.options import Options
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.inputs.data import Data, read_data
from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.layers.batch_meaning import BatchMeaning
from pennylane_qntk.models.qnodes import QNodeBuilder
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.support.arrays import Array, ArrayType, finite_array, to_numpy

_RANKS = {ExpectationMP: 0, VarianceMP: 0, PurityMP: 0, DensityMatrixMP: 2}
_REAL_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class SampleForm(NamedTuple):
    """The shape in which the circuit gets a sample, and the rank of its result where engines lose that."""

    shape: tuple[int, ...]
    result_rank: int | None = None

    def result_shape(self, flat: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which PennyLane gives a result that has the shape `flat` on the engines."""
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
    """Reads a layer's QNode into models, and keeps what it learns from call to call.

    Attributes:
        drawn: Once the circuit has proved random, the `DrawnCircuit` that runs it.
    """

    def __init__(self, qnode: Any, input_name: str, options: Options) -> None:
        self.qnode, self.input_name, self.options = qnode, input_name, options
        self._builder = QNodeBuilder(qnode, options, continues=True)
        self._sample_shapes: dict[Hashable, tuple[int, ...]] = {}
        self._never_mixing: weakref.WeakSet[Readings] = weakref.WeakSet()
        self.drawn: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Become None in a copy or a pickle of the layer, which then reads its circuit afresh."""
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
        call = self._call(data, weights, shapes, like)
        if data.shape not in self._sample_shapes:
            self._find_sample_shape(call, data, weights)
        data = data._replace(shape=self._sample_shapes.get(data.shape, data.shape))
        model = self._builder.model_of(call._replace(data=data), inputs_vary)
        readings = model.read()
        if readings not in self._never_mixing:
            self._check_batch(model)
        tape, bare = readings.first.plain_run
        return model, SampleForm(data.shape, _RANKS.get(type(tape.measurements[0])) if bare else None)

    def read_tensors(self, inputs: Any, weights: dict[str, Any]) -> tuple[CircuitModel, SampleForm]:
        """Do as `read` does, for the tensors that the layer's forward pass gets."""
        data = read_data(inputs.reshape(-1, *inputs.shape[-1:]), self.input_name)
        flat = np.concatenate([np.empty(0), *(to_numpy(w, name) for name, w in weights.items())], axis=None)
        return self.read(data, flat, {name: w.shape for name, w in weights.items()}, inputs.requires_grad)

    def _call(self, data: Data, weights: Array, shapes: dict[str, torch.Size], like: Any) -> Call:
        dtype = _REAL_DTYPES.get(data.type.dtype, data.type.dtype)
        if data.kind == "i":
            dtype = "float64" if like is None else str(like.dtype).removeprefix("torch.")
        blocks, start, held = {}, 0, ArrayType("torch", dtype)
        for name, shape in shapes.items():
            blocks[name], start = Block(start, tuple(shape), held, (name,), like), start + shape.numel()
        if not np.isfinite(weights).all():
            for name, block in blocks.items():
                finite_array(block.cut(weights), name)
        slots = {self.input_name: None, **blocks}
        return Call(slots, 0, self.input_name, data, weights, list(blocks.values()))

    def _check_batch(self, model: CircuitModel) -> None:
        meaning = BatchMeaning(model)
        with alone_in_pennylane():
            require_fixed(model, meaning)
            if model.data.samples > 1:
                meaning.refuse_mixing()
                if self.options.jit and not meaning.may_mix():
                    self._never_mixing.add(model.readings)

    def _find_sample_shape(self, call: Call, data: Data, weights: Array) -> None:
        """Note the shape in which to pass a sample: bare, or with a batch axis if the circuit needs one."""

        def batch_size(shape: tuple[int, ...]) -> float | None:
            source, sample = qnode_source(self.qnode), data._replace(shape=shape)
            try:
                with alone_in_pennylane():
                    return first_accepted(source, call, sample, data.rows[0], weights)[1][0].batch_size
            except Exception:  # if neither shape works, the reader meets the same fault and explains it
                return math.nan

        if (bare := batch_size(data.shape)) is not None and batch_size((1, *data.shape)) in (None, 1):
            self._sample_shapes[data.shape] = (1, *data.shape)
        elif bare is None or not math.isnan(bare):
            self._sample_shapes[data.shape] = data.shape


def kept_circuit(kept: dict[str, Any], key: str, layer: Any, options: Options) -> LayerCircuit:
    """Return ``kept[key]``, after replacing it if it is not for the layer's QNode and these `options`."""
    circuit = kept.get(key)
    if circuit is None or circuit.qnode is not layer.qnode or circuit.options != options:
        circuit = kept[key] = LayerCircuit(layer.qnode, layer.input_arg, options)
    return circuit


def require_fixed(model: CircuitModel, meaning: BatchMeaning | None = None) -> None:
    """Raise if the readings so far depend on random numbers or on a tensor from outside."""
    if model.readings.outside_tensors:
        raise ValueError(
            "The circuit uses a tensor that requires a gradient but is not one of its arguments, so it "
            "would not train. Add it to weight_shapes, pass it in with the inputs, or detach it."
        )
    if model.is_random:
        raise RandomCircuit(bool(meaning and model.data.shape and meaning.takes_batches(declared=True)))
