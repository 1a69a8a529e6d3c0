"""One forward pass of a layer and the derivatives that follow it: tensors in, an engine, tensors out."""

import numpy as np
import torch
from torch import Tensor

from pennylane_qntk.arrays import Array, ArrayType, finite_array, to_numpy
from pennylane_qntk.circuits.arguments import Data, read_data
from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.nn.layer_circuit import LayerCircuit, SampleForm, require_fixed


class LayerCall:
    """Keeps the forward pass's reading of the circuit, so that the backward pass differentiates the same one.

    The circuit is read in `outputs`, the first place where `torch.func` hands over plain tensors.
    """

    form: SampleForm
    signature: Signature

    def __init__(self, circuit: LayerCircuit, inputs: Tensor, shapes: dict[str, torch.Size]) -> None:
        self._circuit, self._shapes, self._sample_shape = circuit, shapes, inputs.shape[-1:]
        self._type = ArrayType("torch", str(inputs.dtype).removeprefix("torch."))
        self._samples = inputs.shape[:-1].numel()
        self.features = self._sample_shape.numel() * (1 + inputs.is_complex())
        self._records, self._inputs_vary = torch.is_grad_enabled(), False
        self._model: CircuitModel | None = None
        self.notice(inputs)

    def notice(self, inputs: Tensor) -> None:
        """Note whether the inputs need a gradient. `torch.vmap` hides that until it unwraps them."""
        self._inputs_vary |= self._records and inputs.requires_grad

    def outputs(self, rows: Tensor, weights: Tensor) -> Tensor:
        self.notice(rows)
        model, data, flat = self._prepare(self._inputs_vary, rows, weights)
        found = model.outputs(data, flat)
        require_fixed(model)  # later samples may have taken other branches
        self.signature = model.signature(data, flat)
        return _like(found.reshape(len(rows), -1), weights)

    def gradients(self, with_inputs: bool, rows: Tensor, weights: Tensor, cotangents: Tensor) -> Tensor:
        model, data, flat = self._prepare(with_inputs, rows, weights)
        (vectors,), spoilt = _finite_rows(cotangents)
        return _like(self._widen(model, model.gradients(data, flat, vectors)), weights, spoilt)

    def tangents(self, with_inputs: bool, rows: Tensor, weights: Tensor, directions: Tensor) -> Tensor:
        model, data, flat = self._prepare(with_inputs, rows, weights)
        (along,), spoilt = _finite_rows(directions)
        found = model.tangents(data, flat, self._narrow(model, along))
        return _like(found.reshape(len(rows), -1), weights, spoilt)

    def curvature(
        self, with_inputs: bool, rows: Tensor, weights: Tensor, cotangents: Tensor, directions: Tensor
    ) -> Tensor:
        model, data, flat = self._prepare(with_inputs, rows, weights)
        (vectors, along), spoilt = _finite_rows(cotangents, directions)
        found = model.hessian_along(data, flat, self._narrow(model, along), vectors)[0]
        return _like(self._widen(model, found), weights, spoilt)

    def _prepare(self, with_inputs: bool, rows: Tensor, weights: Tensor) -> tuple[CircuitModel, Data, Array]:
        name = self._circuit.input_name
        data = read_data(rows, name)._replace(shape=tuple(self._sample_shape), type=self._type)
        shared = len(weights) == 1 or weights.stride(0) == 0
        flat = to_numpy(weights[0] if shared else weights, "weights")
        if self._model is None or (with_inputs and not self._model.data_varies):
            # Further rows are the batches of `torch.vmap`, which the circuit never sees together.
            batch, first = data._replace(rows=data.rows[: self._samples]), flat if shared else flat[0]
            self._model, self.form = self._circuit.read(batch, first, self._shapes, with_inputs, weights)
        if not shared:
            finite_array(flat, "weights")
        return self._model, data._replace(shape=self.form.shape), flat

    def _widen(self, model: CircuitModel, gradients: Array) -> Array:
        if model.data_varies:
            return gradients
        return np.concatenate([np.zeros((len(gradients), self.features)), gradients], axis=1)

    def _narrow(self, model: CircuitModel, directions: Array) -> Array:
        return directions[None, :, 0 if model.data_varies else self.features :]


def _finite_rows(*tensors: Tensor) -> tuple[list[Array], Array | None]:
    """Zero the samples whose vectors overflowed, and mark them. A loss scaler expects NaN, not an error."""
    arrays = [to_numpy(tensor, "a gradient") for tensor in tensors]
    if all(np.isfinite(array).all() for array in arrays):
        return arrays, None
    spoilt = ~np.isfinite(np.concatenate(arrays, axis=1)).all(axis=1)
    return [np.where(spoilt[:, None], 0.0, array) for array in arrays], spoilt


def _like(array: Array, reference: Tensor, spoilt: Array | None = None) -> Tensor:
    if spoilt is not None:
        array[spoilt] = np.nan
    return torch.from_numpy(array).to(reference.device, reference.dtype)
