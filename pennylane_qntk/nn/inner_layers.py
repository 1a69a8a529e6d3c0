"""The quantum layers inside a module: run on this package's engines, or replaced by stand-ins."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
import torch

from pennylane_qntk.arrays import Array, to_numpy
from pennylane_qntk.circuits.arguments import Data, read_data
from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.options import Options
from pennylane_qntk.nn.derivatives import generic
from pennylane_qntk.nn.functional import Overrides
from pennylane_qntk.nn.layer_circuit import IDLE_WEIGHT, LayerCircuit, SampleForm
from pennylane_qntk.nn.layer_gates import LayerInputs
from pennylane_qntk.nn.precision import as_written
from pennylane_qntk.nn.quantum_layer import QuantumLayer, quantum_forward


class Reading(NamedTuple):
    """One call of a quantum layer, read but not run. `varies` says whether a gradient passes through it."""

    model: CircuitModel
    data: Data
    weights: Array
    varies: bool


class _Layout(NamedTuple):
    """How a layer takes one sample, and what it returns for it."""

    form: SampleForm
    shape: tuple[int, ...]
    is_complex: bool


class InnerLayers:
    """Gives the attributes that redirect the quantum layers of one module, by layer name."""

    def __init__(self, options: Options, kept: dict[str, LayerCircuit]) -> None:
        """`options` that were given override a layer's own. `kept` holds traces from call to call."""
        self._changes = options.given
        self._changes.pop("progress", None)
        if options.seed is not None:  # one stream, or every chunk and layer would get the same shots
            self._changes["seed"] = np.random.default_rng(options.seed)
        self._kept = kept
        self._tuple_lengths: dict[str, int] = {}
        self._layouts: dict[tuple[str, tuple[int, ...]], _Layout] = {}
        self._models: set[CircuitModel] = set()

    @property
    def are_exact(self) -> bool:
        """Whether every layer that has been read is free of shot noise."""
        return all(model.is_exact for model in self._models)

    @property
    def are_free_to_run(self) -> bool:
        """Whether every layer that has been read is exact, and runs on no device."""
        return self.are_exact and all(model.choice.name == "compiled" for model in self._models)

    def on_engines(self, layers: Mapping[str, Any]) -> Overrides:
        found = self._overrides(
            layers, lambda _, layer, x: quantum_forward(layer, x, self._options_of(layer))
        )
        for name, layer in layers.items():  # the layer's own circuit keeps its traces and its stream of shots
            found[name]["_layer_circuit"] = self._circuit(name, layer)
        return found

    def stand_ins(
        self,
        layers: Mapping[str, Any],
        readings: list[Reading] | None = None,
        calls: list[LayerInputs] | None = None,
        casts: bool = False,
    ) -> Overrides:
        """Replace each circuit by a cheap, exact function of the same shape and dtype.

        With `readings`, every call is read with all its samples and listed there. `calls` lists the inputs.
        With `casts`, a stock layer returns integers for integer inputs, as it does in its own forward pass.
        """

        def stand_in(name: str, layer: Any, inputs: Any) -> Any:
            weights = {key: layer._parameters.get(key) for key in layer.qnode_weights}
            weights = {key: getattr(layer, key) if w is None else w for key, w in weights.items()}
            key = name, tuple(inputs.shape[-1:])
            if key not in self._layouts or readings is not None:
                reading, self._layouts[key] = self._read(name, layer, inputs, weights)
                if readings is not None:
                    readings.append(reading)
            layout = self._layouts[key]
            if calls is not None:
                calls.append(LayerInputs(name, layer, inputs.detach().clone(), weights, layout.form.shape))
            return _like_a_circuit(inputs, weights, layout)

        return self._overrides(layers, stand_in, casts)

    def _overrides(
        self, layers: Mapping[str, Any], run: Callable[[str, Any, Any], Any], casts: bool = False
    ) -> Overrides:
        found: Overrides = {}
        for name, layer in layers.items():
            own = as_written()(functools.partial(run, name, layer))
            # Below forward, so that a subclass's own steps and the stock layout of axes stay.
            if isinstance(layer, QuantumLayer):
                found[name] = {"_run_circuit": own}
            elif type(layer)._evaluate_qnode is qp.qnn.TorchLayer._evaluate_qnode:
                found[name] = {"_evaluate_qnode": functools.partial(self._as_stock, name, own, casts)}
            else:
                raise TypeError(
                    f"{type(layer).__name__} overrides TorchLayer._evaluate_qnode, which the engines "
                    "replace. Derive it from pq.nn.QuantumLayer, or move its own steps to forward."
                )
        return found

    def _as_stock(self, name: str, run: Callable[[Any], Any], casts: bool, inputs: Any) -> Any:
        outputs = run(inputs)
        outputs = outputs if inputs.is_complex() else outputs.real
        outputs = outputs.to(inputs.dtype) if casts else outputs
        # A layer on its own has nothing after it that relies on the stock layout, with the batch second.
        if name and self._tuple_lengths[name] > 1:
            return outputs.chunk(self._tuple_lengths[name], dim=-1)
        return outputs

    def _options_of(self, layer: Any) -> Options:
        own = vars(layer).get("engine_options") or Options(progress=False)
        return dataclasses.replace(own, **self._changes)

    def _circuit(self, name: str, layer: Any) -> LayerCircuit:
        circuit, options = self._kept.get(name), self._options_of(layer)
        if circuit is None or circuit.qnode is not layer.qnode or circuit.options != options:
            circuit = LayerCircuit(layer.qnode, layer.input_arg, tuple(layer.qnode_weights), options)
        self._kept[name] = circuit
        return circuit

    def _read(self, name: str, layer: Any, inputs: Any, weights: dict[str, Any]) -> tuple[Reading, _Layout]:
        data = read_data(inputs.reshape(-1, *inputs.shape[-1:]), layer.input_arg)
        given = weights or {IDLE_WEIGHT: torch.zeros(())}
        flat = np.concatenate([to_numpy(value, key) for key, value in given.items()], axis=None)
        model, form = self._circuit(name, layer).read(
            data, flat, {key: w.shape for key, w in given.items()}, inputs.requires_grad
        )
        data = data._replace(shape=form.shape)
        signature = model.signature(data, flat)
        self._models.add(model)
        if not isinstance(layer, QuantumLayer):
            with alone_in_pennylane(), qp.queuing.AnnotatedQueue():
                sample = torch.tensor(data.sample(data.rows[0]))
                returned = layer.qnode.func(**{layer.input_arg: sample}, **weights)
            self._tuple_lengths[name] = len(returned) if isinstance(returned, tuple) else 0
        varies = any(tensor.requires_grad for tensor in (inputs, *weights.values()))
        layout = _Layout(form, form.result_shape(signature.shape), signature.is_complex)
        return Reading(model, data, flat, varies), layout


def _like_a_circuit(inputs: Any, weights: dict[str, Any], layout: _Layout) -> Any:
    """Return values that depend on every input and weight, and pass for probabilities or a state."""
    features = torch.atleast_1d(inputs.real + inputs.imag if inputs.is_complex() else inputs).double()
    pattern = generic(features.shape[-1:], inputs.device)
    # The asinh keeps the rounding of large features from growing.
    phase = (features.asinh() * pattern).sum(-1, keepdim=True) / pattern.norm()
    phase = phase + sum(weight.double().sum() for weight in weights.values())
    values = (2 + (phase + torch.arange(math.prod(layout.shape), device=inputs.device)).sin()) / 4
    values = values / values.sum(-1, keepdim=True) if values.shape[-1] > 1 else values
    floating = [t.dtype for t in (inputs, *weights.values()) if t.is_floating_point() or t.is_complex()]
    values = values.to(floating[0].to_real() if floating else torch.get_default_dtype())
    return (values.sqrt() + 0j if layout.is_complex else values).reshape((*inputs.shape[:-1], *layout.shape))
