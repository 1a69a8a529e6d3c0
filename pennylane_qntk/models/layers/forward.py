"""The forward pass of a quantum layer: tensors in, the engines, and tensors in torch's graph out."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pennylane_qntk.engines.options import Options
from pennylane_qntk.inputs.data import Data, read_data
from pennylane_qntk.models.autodiff.for_torch import derivative
from pennylane_qntk.models.autodiff.rules import Rows
from pennylane_qntk.models.layers.circuit import (
    LayerCircuit,
    RandomCircuit,
    SampleForm,
    kept_circuit,
    require_fixed,
)
from pennylane_qntk.models.layers.random_circuit import DrawnCircuit
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array, ArrayType, finite_array

_DEFAULT_OPTIONS = Options()


class _LayerRows(Rows):
    """One forward pass of a layer. Its derivatives use the same reading of the circuit.

    The circuit is read in `point`, the first place where `torch.func` hands over plain tensors.
    """

    model: Any = None
    form: SampleForm
    refusal = (
        "A quantum layer has first and second derivatives, but a third was asked for. Detach the second, "
        'or use qp.qnn.TorchLayer with diff_method="backprop".'
    )

    def __init__(
        self, circuit: LayerCircuit, inputs: Tensor, shapes: dict[str, torch.Size], precision: torch.dtype
    ) -> None:
        self._circuit, self._shapes, self._precision, self._device = circuit, shapes, precision, inputs.device
        self._samples, self._sample_shape = inputs.shape[:-1].numel(), tuple(inputs.shape[-1:])
        self._type = ArrayType("torch", str(inputs.dtype).removeprefix("torch."))
        self.features = inputs.shape[-1:].numel() * (1 + inputs.is_complex())
        self._records = torch.is_grad_enabled()
        self.notice(inputs)

    def notice(self, features: Tensor) -> None:
        self.follows_features |= self._records and features.requires_grad

    def point(self, features: Tensor, weights: Array, rows: int) -> tuple[Data, int]:
        circuit = self._circuit
        data = read_data(features, circuit.input_name)._replace(shape=self._sample_shape, type=self._type)
        if self.model is None or self.follows_features > self.model.readings.data_varies:
            # Further rows are the batches of `torch.vmap`, which the circuit never sees together.
            batch, first = data.take(slice(self._samples)), weights if weights.ndim == 1 else weights[0]
            like = torch.empty(0, dtype=self._precision, device=self._device)
            self.model, self.form = circuit.read(batch, first, self._shapes, self.follows_features, like)
        if weights.ndim > 1:
            finite_array(weights, "weights")
        return data._replace(shape=self.form.shape), 0 if self.model.readings.data_varies else self.features


@torch.compiler.disable
def quantum_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Run any `qp.qnn.TorchLayer`, with its current parameters and options, as `QuantumLayer` would."""
    if not torch.is_tensor(inputs):
        raise TypeError(
            f"{layer.input_arg} must be a tensor, got {type(inputs).__name__}. Use torch.as_tensor."
        )
    weights = current_weights(layer, layer.qnode_weights)
    options = vars(layer).get("engine_options", _DEFAULT_OPTIONS)
    circuit = kept_circuit(vars(layer), "_layer_circuit", layer, options)
    result_type = _result_type(inputs, weights)
    if not inputs.shape[:-1].numel():
        return _no_outputs(circuit, inputs, weights, result_type)
    if circuit.drawn is None:
        generator_state = torch.get_rng_state() if circuit.is_unread else None
        try:
            return _outputs(circuit, inputs, weights, result_type)
        except RandomCircuit as error:
            circuit.drawn = DrawnCircuit(circuit, error.takes_batches)
        if generator_state is not None:  # so that a seed gives the draws that it gives in TorchLayer
            torch.set_rng_state(generator_state)
    return circuit.drawn(inputs, weights, lambda fixed, rows: _outputs(fixed, rows, {}, result_type))


def _outputs(circuit: LayerCircuit, inputs: Tensor, weights: dict[str, Tensor], result_type: Any) -> Tensor:
    """Evaluate a circuit that is not random on a batch that is not empty."""
    # Nothing is rounded on its way in: the wider of the two precisions carries both.
    precision = functools.reduce(torch.promote_types, (w.dtype for w in weights.values()), result_type)
    rows = _LayerRows(circuit, inputs, {name: weight.shape for name, weight in weights.items()}, precision)
    batch = inputs.shape[:-1]
    features = torch.view_as_real(inputs.resolve_conj()) if inputs.is_complex() else inputs
    features = features.reshape(batch.numel(), rows.features).to(precision)
    parts = [weight.reshape(-1) for weight in weights.values()] or [torch.empty(0)]
    flat = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(inputs.device, precision)
    outputs = derivative(rows, features, flat.expand(len(features), -1), None)
    require_fixed(rows.model)  # later samples may have taken other branches
    signature = rows.model.signature
    if signature.is_complex:  # torch has no complex numbers of every narrow precision
        outputs = outputs.to(torch.promote_types(result_type, torch.float32))
        outputs = torch.complex(outputs[:, ::2], outputs[:, 1::2])
    else:
        outputs = outputs.to(result_type)
    return outputs.reshape((*batch, *rows.form.result_shape(signature.shape)))


def _no_outputs(
    circuit: LayerCircuit, inputs: Tensor, weights: dict[str, Tensor], result_type: Any
) -> Tensor:
    """Return the result for an empty batch. Its shape comes from reading the circuit, which is not run."""
    sample = inputs.new_zeros(1, inputs.shape[-1])
    sample[:, 0] = 1  # which is a state and a bit string too
    model, form = circuit.read_tensors(sample, weights)
    # An empty view of this keeps the result in torch's graph.
    total: Any = sum(t.real.sum().to(inputs.device, result_type) for t in (inputs, *weights.values()))
    total = total * 1j if model.signature.is_complex else total
    return total.expand(*inputs.shape[:-1], *form.result_shape(model.signature.shape))


def runs_on_engines(layer: Any) -> bool:
    """Whether a `qp.qnn.TorchLayer` is a `QuantumLayer`, which calls `quantum_forward` by itself."""
    return hasattr(type(layer), "_run_circuit")


def current_weights(layer: Any, names: Iterable[str]) -> dict[str, Tensor]:
    """Return the tensors that the layer holds now for the weights of these `names`."""
    # TorchLayer looks attributes up on its QNode first, which would hide a weight called "shots".
    parameters = vars(layer)[compat.PARAMETERS]
    return {name: parameters[name] if name in parameters else getattr(layer, name) for name in names}


def _result_type(inputs: Tensor, weights: dict[str, Tensor]) -> torch.dtype:
    """Return the precision of the inputs, or for integer ones that of the weights."""
    for name, weight in weights.items():
        if not weight.is_floating_point():
            raise TypeError(f"{name} must hold real floats, but has dtype {weight.dtype}. Convert it.")
    if inputs.is_floating_point() or inputs.is_complex():
        return inputs.dtype.to_real()
    return next((weight.dtype for weight in weights.values()), torch.get_default_dtype())
