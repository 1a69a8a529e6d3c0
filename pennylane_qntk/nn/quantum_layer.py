"""`qp.qnn.TorchLayer` on this package's engines."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pennylane as qp
import torch
from torch import Tensor

from pennylane_qntk.arrays import to_numpy
from pennylane_qntk.circuits.arguments import read_data
from pennylane_qntk.engines.options import Options
from pennylane_qntk.nn.drawn_circuit import DrawnCircuit
from pennylane_qntk.nn.functions import Outputs
from pennylane_qntk.nn.layer_call import LayerCall
from pennylane_qntk.nn.layer_circuit import IDLE_WEIGHT, LayerCircuit, RandomCircuit
from pennylane_qntk.nn.portable import PortableQNode

_DEFAULT_OPTIONS = Options()


class QuantumLayer(qp.qnn.TorchLayer):
    """A QNode as a torch module, with the constructor and the ``state_dict`` of `qp.qnn.TorchLayer`.

    The last axis of the inputs holds one sample's features, and any others are batch axes. One expectation
    value gives shape ``batch``; anything else is joined into ``(*batch, outputs)``. First and second
    derivatives, in weights and inputs, work with autograd and `torch.func`.

    Args:
        qnode: The circuit, written for one sample, with an argument called ``inputs``.
        weight_shapes: The shape of each other argument.
        init_method: A ``torch.nn.init`` function, or a dict with one or a tensor for each weight. By default,
            weights are uniform on ``[0, 2 pi]``.
        **options: ``jit``, ``engine`` and the rest of `Options`, except ``inputs`` and ``argnums``.

    >>> import torch
    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(inputs, weights):
    ...     qp.AngleEmbedding(inputs, range(2))
    ...     qp.BasicEntanglerLayers(weights, range(2))
    ...     return qp.expval(qp.Z(0)), qp.expval(qp.Z(1))
    >>> QuantumLayer(circuit, {"weights": (3, 2)})(torch.rand(5, 2)).shape
    torch.Size([5, 2])
    """

    _named_weights: dict[str, Any]

    def __init__(
        self,
        qnode: Any,
        weight_shapes: dict[str, Any],
        init_method: Callable[..., Any] | dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(qnode, qp.QNode):
            raise TypeError(f"qnode must be a QNode, got {qnode!r}. Decorate it with @qp.qnode(device).")
        if fixed := sorted({"inputs", "argnums"} & set(options)):
            raise TypeError(
                f"QuantumLayer takes no {fixed[0]}=: its data is the argument {self.input_arg!r}, and its "
                "weights are those in weight_shapes. Freeze one with requires_grad_(False)."
            )
        super().__init__(qnode, weight_shapes, init_method)
        self._named_weights = dict.fromkeys(self._named_weights)
        self._input_arg = self.input_arg  # set_input_argument would otherwise change it for existing layers
        self.engine_options = Options(**options)

    @property
    def qnode_weights(self) -> dict[str, Any]:
        """The tensors that the circuit gets now, whatever has replaced or reparametrised them."""
        if not self._initialized:
            return self._named_weights
        return {name: _current(self, name) for name in self._named_weights}

    @qnode_weights.setter
    def qnode_weights(self, weights: dict[str, Any]) -> None:
        self._named_weights = weights

    @property
    def func(self) -> Callable[..., Any]:
        """The circuit with the weights filled in. `qp.draw` does that only for a class named TorchLayer."""

        @functools.wraps(self.qnode.func)
        def circuit(*inputs: Tensor, **given: Any) -> Any:
            named = {self.input_arg: inputs[0]} if inputs else {}
            return self.qnode.func(**{**self.qnode_weights, **named, **given})

        return circuit

    def forward(self, inputs: Tensor) -> Tensor:
        """Run the circuit on each sample of `inputs`."""
        return self._evaluate_qnode(inputs)

    def _evaluate_qnode(self, x: Tensor) -> Tensor:
        return self._run_circuit(x)

    def _run_circuit(self, inputs: Tensor) -> Tensor:
        """The transforms replace this, below both methods that subclasses of TorchLayer override."""
        return quantum_forward(self, inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "qnode": PortableQNode(self.qnode)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "qnode": state["qnode"].qnode})


@torch.compiler.disable
def quantum_forward(layer: Any, inputs: Tensor, options: Options | None = None) -> Tensor:
    """Run any `qp.qnn.TorchLayer`, with its current parameters, as `QuantumLayer` would.

    `options` defaults to the layer's own. Their ``inputs`` and ``argnums`` are ignored.
    """
    if not torch.is_tensor(inputs):
        raise TypeError(
            f"{layer.input_arg} must be a tensor, got {type(inputs).__name__}. Use torch.as_tensor."
        )
    weights = {name: _current(layer, name) for name in layer.qnode_weights}
    circuit = _circuit_of(layer, tuple(weights), options)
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
    weights = weights or {IDLE_WEIGHT: torch.zeros((), dtype=result_type, device=inputs.device)}
    # Nothing is rounded on its way in: the wider of the two precisions carries both.
    precision = functools.reduce(torch.promote_types, (w.dtype for w in weights.values()), result_type)
    call = LayerCall(circuit, inputs, {name: weight.shape for name, weight in weights.items()})
    batch = inputs.shape[:-1]
    rows = torch.view_as_real(inputs.resolve_conj()) if inputs.is_complex() else inputs
    rows = rows.reshape(batch.numel(), call.features).to(precision)
    parts = [weight.reshape(-1) for weight in weights.values()]
    flat = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(inputs.device, precision)
    outputs = Outputs.apply(call, False, rows, flat.expand(len(rows), -1))
    if call.signature.is_complex:  # torch has no complex numbers of every narrow precision
        outputs = outputs.to(torch.promote_types(result_type, torch.float32))
        outputs = torch.complex(outputs[:, ::2], outputs[:, 1::2])
    else:
        outputs = outputs.to(result_type)
    return outputs.reshape((*batch, *call.form.result_shape(call.signature.shape)))


def _no_outputs(
    circuit: LayerCircuit, inputs: Tensor, weights: dict[str, Tensor], result_type: Any
) -> Tensor:
    """Return the result for an empty batch. Its shape comes from reading the circuit, which is not run."""
    given = weights or {IDLE_WEIGHT: torch.zeros(())}
    sample = inputs.new_zeros(1, inputs.shape[-1])
    sample[:, 0] = 1  # which is a state and a bit string too
    data = read_data(sample, circuit.input_name)
    flat = np.concatenate([to_numpy(weight, name) for name, weight in given.items()], axis=None)
    model, form = circuit.read(data, flat, {name: weight.shape for name, weight in given.items()}, False)
    signature = model.signature(data, flat)
    link: Any = sum(
        tensor.real.sum().to(inputs.device, result_type) for tensor in (inputs, *weights.values())
    )
    return (link * (1j if signature.is_complex else 1)).expand(
        *inputs.shape[:-1], *form.result_shape(signature.shape)
    )


def _current(layer: Any, name: str) -> Tensor:
    # TorchLayer looks attributes up on its QNode first, which would hide a weight called "shots".
    return layer._parameters[name] if name in layer._parameters else getattr(layer, name)


def _circuit_of(layer: Any, weight_names: tuple[str, ...], options: Options | None) -> LayerCircuit:
    options = options or vars(layer).get("engine_options", _DEFAULT_OPTIONS)
    circuit = vars(layer).get("_layer_circuit")
    if circuit is None or circuit.qnode is not layer.qnode or circuit.options != options:
        circuit = LayerCircuit(layer.qnode, layer.input_arg, weight_names, options)
        vars(layer)["_layer_circuit"] = circuit
    return circuit


def _result_type(inputs: Tensor, weights: dict[str, Tensor]) -> torch.dtype:
    """Return the precision of the inputs, or for integer ones that of the weights."""
    for name, weight in weights.items():
        if not weight.is_floating_point():
            raise TypeError(f"{name} must hold real floats, but has dtype {weight.dtype}. Convert it.")
    if inputs.is_floating_point() or inputs.is_complex():
        return inputs.dtype.to_real()
    return next((weight.dtype for weight in weights.values()), torch.get_default_dtype())
