"""Compares the gates that a quantum layer makes for two forms of the same inputs, without running them."""

from typing import Any, NamedTuple

import pennylane as qp
import torch

from pennylane_qntk.circuits.autodiff import double_precision
from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.models.layers.forward import runs_on_engines
from pennylane_qntk.models.modules.derivatives import Tolerances
from pennylane_qntk.models.modules.precision import wider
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


class LayerInputs(NamedTuple):
    """One call of a quantum layer in a module. Its circuit takes a sample in the shape `sample_shape`."""

    name: str
    layer: Any
    inputs: Any
    weights: dict[str, Any]
    sample_shape: tuple[int, ...]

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

    def makes_same_gates(self, widened: "LayerInputs", tolerance: float) -> bool:
        """Whether the circuit decides alike for this call and for the same one in double precision."""
        if self.name != widened.name or self.inputs.shape != widened.inputs.shape:
            return False
        pairs = zip(self._tensors(), widened._tensors(), strict=True)
        if all(own.dtype == wide.dtype and torch.equal(own, wide) for own, wide in pairs):
            return True
        try:
            own_gates = self._vectorised_gates()
            with double_precision("torch"):
                return own_gates.match(widened._vectorised_gates(), tolerance)
        except Exception as error:
            reason = "torch.vmap cannot run the circuit's function"
            fall_back("a layer's gates are compared one sample at a time", reason, user_line(error))
        for own_sample, wide_sample in zip(self._samples(), widened._samples(), strict=True):
            own = self._gates_if_any(own_sample)
            with double_precision("torch"):
                wide = widened._gates_if_any(wide_sample)
            if own is not None and (wide is None or not own.match(wide, tolerance)):
                return False
        return True

    def refuse_indexing_of_the_batch(self) -> None:
        """Refuse a stock layer that is written for one sample, if its own forward pass runs on this batch."""
        shape = self.inputs.shape
        if not self.is_stock or len(shape) != 2 or shape[0] != shape[1] or shape[0] == 1:
            return
        samples, whole = shape[0], self._gates_if_any(self.inputs)
        if whole is None:
            return
        tolerance, is_batched, is_same = Tolerances.of(torch.float32).outputs, False, True
        for index, alone in enumerate(map(self._gates_if_any, self._samples())):
            if alone is None or len(alone.parameters) != len(whole.parameters):
                return
            for own, shared in zip(alone.parameters, whole.parameters, strict=True):
                if shared.numel() == samples * own.numel():
                    is_batched, shared = True, shared.reshape(samples, -1)[index]
                if shared.numel() != own.numel():
                    return
                is_same = is_same and _are_close(own.ravel(), shared.ravel(), tolerance)
        if is_batched and not is_same:
            name = self.layer.input_arg
            raise ValueError(
                f"{self.label} gives other numbers for this batch than for each sample alone. It has "
                f"{samples} samples of {samples} features, so {name}[0] picks a sample and not a feature. "
                f"Write {name}[..., 0], or use pq.nn.QuantumLayer."
            )

    def _tensors(self) -> list[Any]:
        return [self.inputs, *self.weights.values()]

    def _samples(self) -> Any:
        return self.inputs.reshape(-1, *self.sample_shape)

    def _vectorised_gates(self) -> Gates:
        outline: list[Any] = []

        def parameters(sample: Any) -> list[Any]:
            gates = self._gates(sample)
            outline.extend(gates.outline)
            return gates.parameters

        return Gates(outline, torch.vmap(parameters)(self._samples()))

    def _gates_if_any(self, inputs: Any) -> Gates | None:
        """Return None if the circuit rejects `inputs`, so that it has no forward pass of its own to match."""
        try:
            return self._gates(inputs)
        except Exception:
            return None

    def _gates(self, inputs: Any) -> Gates:
        weights = {name: weight.detach().clone() for name, weight in self.weights.items()}
        if self.is_stock and not self.truncates:
            weights = {name: weight.to(inputs) for name, weight in weights.items()}
        with alone_in_pennylane(), qp.queuing.AnnotatedQueue() as queue:
            self.layer.qnode.func(**{self.layer.input_arg: inputs.clone()}, **weights)
        tape = qp.tape.QuantumScript.from_queue(queue)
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
    return value.to(torch.promote_types(wider(value.dtype), torch.float64))


def _are_close(one: Any, other: Any, tolerance: float) -> bool:
    difference = (one.cpu() - other.cpu()).abs().nan_to_num(0)
    return not one.numel() or bool(difference.max() <= tolerance * (1 + one.abs().nan_to_num(0).max().cpu()))
