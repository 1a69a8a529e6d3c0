"""One call of a quantum layer in a module, and checks of the gates that it makes. No circuit is run."""

from typing import Any, NamedTuple

import pennylane as qp
import torch

from pennylane_qntk.circuits.autodiff import double_precision
from pennylane_qntk.circuits.source import alone_in_pennylane, qnode_source
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.layers.batch_meaning import BatchMeaning
from pennylane_qntk.models.layers.forward import runs_on_engines
from pennylane_qntk.support.fallbacks import fall_back, user_line


class Gates(NamedTuple):
    """The names and wires of a circuit's operators, and their parameters with the samples first."""

    outline: list[Any]
    parameters: list[Any]

    def match(self, other: "Gates", tolerance: float) -> bool:
        """Whether both are the same circuit, up to `tolerance` times the size of each parameter."""
        return self.outline == other.outline and all(
            one.shape == two.shape and _are_close(one, two, tolerance)
            for one, two in zip(self.parameters, other.parameters, strict=True)
        )


class LayerCall(NamedTuple):
    """A call of a layer, whose circuit was read as `model`. It `varies` if a gradient passes through."""

    name: str
    layer: Any
    inputs: Any
    weights: dict[str, Any]
    model: CircuitModel
    varies: bool

    @property
    def is_stock(self) -> bool:
        return not runs_on_engines(self.layer)

    @property
    def truncates(self) -> bool:
        """Whether the layer's own forward pass casts its weights and outputs to integers."""
        return self.is_stock and not (self.inputs.is_floating_point() or self.inputs.is_complex())

    @property
    def label(self) -> str:
        return type(self.layer).__name__ + (f" {self.name!r}" if self.name else "")

    def makes_same_gates(self, widened: "LayerCall", tolerance: float) -> bool:
        """Whether this call makes the gates that the same call makes in double precision."""
        if self.name != widened.name or self.inputs.shape != widened.inputs.shape:
            return False
        pairs = zip(*([call.inputs, *call.weights.values()] for call in (self, widened)), strict=True)
        if all(narrow.dtype == wide.dtype and torch.equal(narrow, wide) for narrow, wide in pairs):
            return True
        try:
            gates = self._vectorised_gates()
            with double_precision("torch"):
                return gates.match(widened._vectorised_gates(), tolerance)
        except Exception as error:
            reason = "torch.vmap cannot run the circuit's function"
            fall_back("a layer's gates are compared one sample at a time", reason, user_line(error))
        for sample, wide_sample in zip(self._samples(), widened._samples(), strict=True):
            narrow = self._gates_if_any(sample)
            with double_precision("torch"):
                wide = widened._gates_if_any(wide_sample)
            if narrow is not None and (wide is None or not narrow.match(wide, tolerance)):
                return False
        return True

    def refuse_indexing_of_the_batch(self) -> None:
        """Refuse a stock layer that is written for one sample, if its own forward pass runs on this batch."""
        shape, name = self.inputs.shape, self.layer.input_arg
        if not self.is_stock or len(shape) != 2 or shape[0] != shape[1] or shape[0] == 1:
            return
        with alone_in_pennylane():
            if BatchMeaning(self.model).differs(self.model.data.rows):
                raise ValueError(
                    f"{self.label} gives other numbers for this batch than for each sample alone. It has "
                    f"{shape[0]} samples of {shape[1]} features, so {name}[0] picks a sample and not a "
                    f"feature. Write {name}[..., 0], or use pq.nn.QuantumLayer."
                )

    def _samples(self) -> Any:
        return self.inputs.reshape(-1, *self.model.data.shape)

    def _vectorised_gates(self) -> Gates:
        outline: list[Any] = []

        def parameters(sample: Any) -> list[Any]:
            gates = self._gates(sample)
            outline.extend(gates.outline)
            return gates.parameters

        return Gates(outline, torch.vmap(parameters)(self._samples()))

    def _gates_if_any(self, inputs: Any) -> Gates | None:
        """Return the gates, or None if the circuit rejects `inputs` and so has no result to match."""
        try:
            return self._gates(inputs)
        except Exception:
            return None

    def _gates(self, inputs: Any) -> Gates:
        weights = {name: weight.detach().clone() for name, weight in self.weights.items()}
        if self.is_stock and not self.truncates:
            weights = {name: weight.to(inputs) for name, weight in weights.items()}
        arguments = {self.layer.input_arg: inputs.clone(), **weights}
        with alone_in_pennylane():
            tape = qnode_source(self.layer.qnode).build(**arguments)[0]
        operators = [*tape.operations, *(m.obs for m in tape.measurements if m.obs is not None)]
        return Gates(
            [(op.name, op.wires.tolist(), len(op.data)) for op in operators],
            [_as_tensor(value) for op in operators for value in op.data],
        )


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return torch.stack([_as_tensor(item) for item in value])
    if not torch.is_tensor(value):
        value = torch.tensor(qp.math.asarray(value.data if hasattr(value, "tocsr") else value))
    return value.to(torch.promote_types(value.dtype, torch.float64))


def _are_close(one: Any, other: Any, tolerance: float) -> bool:
    difference = (one.cpu() - other.cpu()).abs().nan_to_num(0)
    return not one.numel() or bool(difference.max() <= tolerance * (1 + one.abs().nan_to_num(0).max().cpu()))
