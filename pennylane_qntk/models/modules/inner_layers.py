"""The quantum layers inside a module: run on this package's engines, or replaced by stand-ins."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pennylane as qp
import torch

from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.options import Options
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.layers.circuit import LayerCircuit, SampleForm, kept_circuit
from pennylane_qntk.models.layers.forward import current_weights, quantum_forward, runs_on_engines
from pennylane_qntk.models.modules.derivatives import generic
from pennylane_qntk.models.modules.functional import Overrides
from pennylane_qntk.models.modules.layer_gates import LayerCall
from pennylane_qntk.models.modules.precision import as_written
from pennylane_qntk.support import compat


class InnerLayers:
    """Makes the `Overrides` that redirect the quantum `layers` of one module.

    Attributes:
        models: One model for each reading of a layer so far.
    """

    def __init__(self, layers: Mapping[str, Any], options: Options, kept: dict[str, LayerCircuit]) -> None:
        """`options` that were given override those of a layer. `kept` holds traces from call to call."""
        self._layers, self._kept, self._changes = layers, kept, options.given
        self._changes.pop("progress", None)
        if options.seed is not None:  # one stream, or every chunk and layer would get the same shots
            self._changes["seed"] = np.random.default_rng(options.seed)
        self._tuple_lengths: dict[str, int] = {}
        self._last_read: dict[tuple[str, tuple[int, ...]], tuple[CircuitModel, SampleForm]] = {}
        self.models: dict[Any, CircuitModel] = {}

    def on_engines(self) -> Overrides:
        """Run each circuit on the engines, without touching the layer's traces and its stream of shots."""
        overrides = self._overrides(lambda _, layer, inputs: quantum_forward(layer, inputs))
        for name in self._layers:
            circuit = self._circuit(name)
            overrides[name] |= {"_layer_circuit": circuit, "engine_options": circuit.options}
        return overrides

    def stand_ins(
        self, calls: list[LayerCall] | None = None, read: bool = False, casts: bool = False
    ) -> Overrides:
        """Replace each circuit by a cheap, exact function of the same shape and dtype.

        Every call is listed in `calls`. With `read`, its model is read anew, on all its samples. With
        `casts`, a stock layer returns integers for integer inputs, as it does in its own forward pass.
        """

        def stand_in(name: str, layer: Any, inputs: Any) -> Any:
            weights, key = current_weights(layer, layer.qnode_weights), (name, tuple(inputs.shape[-1:]))
            if read or key not in self._last_read:
                self._last_read[key] = self._read(name, layer, inputs, weights)
            model, form = self._last_read[key]
            if calls is not None:
                varies = any(tensor.requires_grad for tensor in (inputs, *weights.values()))
                calls.append(LayerCall(name, layer, inputs.detach().clone(), weights, model, varies))
            shape = form.result_shape(model.signature.shape)
            return _like_a_circuit(inputs, weights, shape, model.signature.is_complex)

        return self._overrides(stand_in, casts)

    def _overrides(self, run: Callable[[str, Any, Any], Any], casts: bool = False) -> Overrides:
        overrides: Overrides = {}
        evaluate = compat.EVALUATE_QNODE
        for name, layer in self._layers.items():
            replaced = as_written()(functools.partial(run, name, layer))
            # Below forward, so that a subclass's own steps and the stock layout of axes stay.
            if runs_on_engines(layer):
                overrides[name] = {"_run_circuit": replaced}
            elif getattr(type(layer), evaluate) is getattr(qp.qnn.TorchLayer, evaluate):
                overrides[name] = {evaluate: functools.partial(self._as_stock, name, replaced, casts)}
            else:
                raise TypeError(
                    f"{type(layer).__name__} overrides TorchLayer._evaluate_qnode, which the engines "
                    "replace. Derive it from pq.nn.QuantumLayer, or move its own steps to forward."
                )
        return overrides

    def _as_stock(self, name: str, run: Callable[[Any], Any], casts: bool, inputs: Any) -> Any:
        """Return ``run(inputs)`` in the dtype and the layout that `qp.qnn.TorchLayer` gives it."""
        outputs = run(inputs)
        outputs = outputs if inputs.is_complex() else outputs.real
        outputs = outputs.to(inputs.dtype) if casts else outputs
        # A layer on its own has nothing after it that relies on the stock layout, with the batch second.
        if name and self._tuple_lengths[name] > 1:
            return outputs.chunk(self._tuple_lengths[name], dim=-1)
        return outputs

    def _circuit(self, name: str) -> LayerCircuit:
        layer = self._layers[name]
        options = vars(layer).get("engine_options") or Options(progress=False)
        return kept_circuit(self._kept, name, layer, dataclasses.replace(options, **self._changes))

    def _read(self, name: str, layer: Any, inputs: Any, weights: Any) -> tuple[CircuitModel, SampleForm]:
        model, form = self._circuit(name).read_tensors(inputs, weights)
        self.models[model.readings] = model
        if not runs_on_engines(layer):
            with alone_in_pennylane(), qp.queuing.AnnotatedQueue():
                sample = torch.tensor(model.data.sample(model.data.rows[0]))
                returned = layer.qnode.func(**{layer.input_arg: sample}, **weights)
            self._tuple_lengths[name] = len(returned) if isinstance(returned, tuple) else 0
        return model, form


def _like_a_circuit(inputs: Any, weights: dict[str, Any], shape: tuple[int, ...], is_complex: bool) -> Any:
    """Return values that depend on every input and weight, and pass for probabilities or a state."""
    features = torch.atleast_1d(inputs.real + inputs.imag if inputs.is_complex() else inputs).double()
    pattern = generic(features.shape[-1:], inputs.device)
    # The asinh keeps the rounding of large features from growing.
    phase = (features.asinh() * pattern).sum(-1, keepdim=True) / pattern.norm()
    phase = phase + sum(weight.double().sum() for weight in weights.values())
    values = (2 + (phase + torch.arange(math.prod(shape), device=inputs.device)).sin()) / 4
    values = values / values.sum(-1, keepdim=True) if values.shape[-1] > 1 else values
    floating = [t.dtype for t in (inputs, *weights.values()) if t.is_floating_point() or t.is_complex()]
    values = values.to(floating[0].to_real() if floating else torch.get_default_dtype())
    return (values.sqrt() + 0j if is_complex else values).reshape((*inputs.shape[:-1], *shape))
