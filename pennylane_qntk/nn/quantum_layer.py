"""`qp.qnn.TorchLayer` on this package's engines."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import pennylane as qp
from torch import Tensor

from pennylane_qntk.engines.options import Keywords, Options, takes_options
from pennylane_qntk.models.layers.forward import current_weights, quantum_forward
from pennylane_qntk.nn.portable import PortableQNode
from pennylane_qntk.support.checks import instance_of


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
        **options: ``jit``, ``engine`` and the rest of `Options`. ``inputs`` and ``argnums`` raise a
            `TypeError`, since `weight_shapes` says which arguments train.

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

    @takes_options
    def __init__(
        self,
        qnode: Any,
        weight_shapes: dict[str, Any],
        init_method: Callable[..., Any] | dict[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        instance_of(qnode, "qnode", qp.QNode, "Decorate it with @qp.qnode(device)")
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
        return current_weights(self, self._named_weights) if self._initialized else self._named_weights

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
        """Run the engines. The transforms replace this, below the two methods that subclasses override."""
        return quantum_forward(self, inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "qnode": PortableQNode(self.qnode)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "qnode": state["qnode"].qnode})
