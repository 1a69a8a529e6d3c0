"""The quantum layers inside a module: run on this package's engines, or replaced by stand-ins."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
import torch

from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.options import Options
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.layers.circuit import LayerCircuit, SampleForm
from pennylane_qntk.models.layers.forward import current_weight, quantum_forward, runs_on_engines
from pennylane_qntk.models.modules.derivatives import generic
from pennylane_qntk.models.modules.functional import Overrides
from pennylane_qntk.models.modules.layer_gates import LayerInputs
from pennylane_qntk.models.modules.precision import as_written
from pennylane_qntk.support import compat


class LayerUse(NamedTuple):
    """One call of a quantum layer, read but not run. `varies` says whether a gradient passes through it."""

    model: CircuitModel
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
        self._models: dict[Any, CircuitModel] = {}

    @property
    def are_exact(self) -> bool:
        """Whether every layer that has been read is free of shot noise."""
        return all(model.is_exact for model in self._models.values())

    @property
    def are_free_to_run(self) -> bool:
        """Whether every layer that has been read is exact, and runs on no device."""
        return all(model.is_free for model in self._models.values())

    def on_engines(self, layers: Mapping[str, Any]) -> Overrides:
        overrides = self._overrides(
            layers, lambda _, layer, x: quantum_forward(layer, x, self._options_of(layer))
        )
        for name, layer in layers.items():  # the layer's own circuit keeps its traces and its stream of shots
            overrides[name]["_layer_circuit"] = self._circuit(name, layer)
        return overrides

    def stand_ins(
        self,
        layers: Mapping[str, Any],
        uses: list[LayerUse] | None = None,
        calls: list[LayerInputs] | None = None,
        casts: bool = False,
    ) -> Overrides:
        """Replace each circuit by a cheap, exact function of the same shape and dtype.

        With `uses`, every call is read with all its samples and listed there. `calls` lists the inputs.
        With `casts`, a stock layer returns integers for integer inputs, as it does in its own forward pass.
        """

        def stand_in(name: str, layer: Any, inputs: Any) -> Any:
            weights = {key: current_weight(layer, key) for key in layer.qnode_weights}
            key = name, tuple(inputs.shape[-1:])
            if key not in self._layouts or uses is not None:
                use, self._layouts[key] = self._read(name, layer, inputs, weights)
                if uses is not None:
                    uses.append(use)
            layout = self._layouts[key]
            if calls is not None:
                calls.append(LayerInputs(name, layer, inputs.detach().clone(), weights, layout.form.shape))
            return _like_a_circuit(inputs, weights, layout)

        return self._overrides(layers, stand_in, casts)

    def _overrides(
        self, layers: Mapping[str, Any], run: Callable[[str, Any, Any], Any], casts: bool = False
    ) -> Overrides:
        overrides: Overrides = {}
        for name, layer in layers.items():
            replaced = as_written()(functools.partial(run, name, layer))
            # Below forward, so that a subclass's own steps and the stock layout of axes stay.
            if runs_on_engines(layer):
                overrides[name] = {"_run_circuit": replaced}
            elif getattr(type(layer), compat.EVALUATE_QNODE) is getattr(
                qp.qnn.TorchLayer, compat.EVALUATE_QNODE
            ):
                overrides[name] = {
                    compat.EVALUATE_QNODE: functools.partial(self._as_stock, name, replaced, casts)
                }
            else:
                raise TypeError(
                    f"{type(layer).__name__} overrides TorchLayer._evaluate_qnode, which the engines "
                    "replace. Derive it from pq.nn.QuantumLayer, or move its own steps to forward."
                )
        return overrides

    def _as_stock(self, name: str, run: Callable[[Any], Any], casts: bool, inputs: Any) -> Any:
        outputs = run(inputs)
        outputs = outputs if inputs.is_complex() else outputs.real
        outputs = outputs.to(inputs.dtype) if casts else outputs
        # A layer on its own has nothing after it that relies on the stock layout, with the batch second.
        if name and self._tuple_lengths[name] > 1:
            return outputs.chunk(self._tuple_lengths[name], dim=-1)
        return outputs

    def _options_of(self, layer: Any) -> Options:
        of_layer = vars(layer).get("engine_options") or Options(progress=False)
        return dataclasses.replace(of_layer, **self._changes)

    def _circuit(self, name: str, layer: Any) -> LayerCircuit:
        circuit, options = self._kept.get(name), self._options_of(layer)
        if circuit is None or circuit.qnode is not layer.qnode or circuit.options != options:
            circuit = LayerCircuit(layer.qnode, layer.input_arg, options)
        self._kept[name] = circuit
        return circuit

    def _read(self, name: str, layer: Any, inputs: Any, weights: dict[str, Any]) -> tuple[LayerUse, _Layout]:
        model, form = self._circuit(name, layer).read_tensors(inputs, weights)
        self._models[model.readings] = model
        if not runs_on_engines(layer):
            with alone_in_pennylane(), qp.queuing.AnnotatedQueue():
                sample = torch.tensor(model.data.sample(model.data.rows[0]))
                returned = layer.qnode.func(**{layer.input_arg: sample}, **weights)
            self._tuple_lengths[name] = len(returned) if isinstance(returned, tuple) else 0
        varies = any(tensor.requires_grad for tensor in (inputs, *weights.values()))
        return LayerUse(model, varies), _Layout(
            form, form.result_shape(model.signature.shape), model.signature.is_complex
        )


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
