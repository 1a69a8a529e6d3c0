"""Reads an Aer noise model by Aer's own rules."""

import copy
import warnings
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from qiskit.circuit import Gate, ParameterExpression
from qiskit_aer.noise import NoiseModel

from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array


class Step(NamedTuple):
    """An instruction on physical qubits."""

    operation: Any
    qubits: tuple[int, ...]

    @property
    def label(self) -> str:
        """The name under which Aer looks for its error."""
        return (isinstance(self.operation, Gate) and self.operation.label) or self.operation.name

    @property
    def has_symbols(self) -> bool:
        """Whether an angle is symbolic. Qiskit's ``is_parameterized`` misses those of controlled gates."""
        return any(isinstance(value, ParameterExpression) for value in self.operation.params)


def steps_of(circuit: Any) -> list[Step]:
    return [
        Step(item.operation, tuple(circuit.find_bit(qubit).index for qubit in item.qubits))
        for item in circuit.data
        if item.name != "barrier"
    ]


def active_qubits(steps: Sequence[Step]) -> set[int]:
    """Return the qubits that are acted on. Delays, which scheduling puts on all qubits, do not count."""
    return {qubit for step in steps if step.operation.name != "delay" for qubit in step.qubits}


class Noise:
    """Looks up the errors of an Aer noise model at each use, and so sees every change to it."""

    def __init__(self, model: Any) -> None:
        self._model = NoiseModel() if model is None else model
        self._gates = getattr(self._model, compat.LOCAL_GATE_ERRORS)
        self._readouts = getattr(self._model, compat.LOCAL_READOUT_ERRORS)

    def error(self, label: str, qubits: tuple[int, ...]) -> Any:
        """Return the error for these qubits in this order, else the all-qubit one, else None.

        It follows its gate, but precedes a measurement.
        """
        local = self._gates.get(label, {})
        return local[qubits] if qubits in local else compat.default_gate_errors(self._model).get(label)

    def key(self) -> Hashable:
        """Describe the whole model. Aer gives each error that it makes or combines an id of its own."""
        model = self._model
        gates = [*self._gates.items(), (None, compat.default_gate_errors(model))]
        readouts = {**self._readouts, None: compat.default_readout_error(model)}
        return (
            tuple((name, *errors, *(error.id for error in errors.values())) for name, errors in gates),
            tuple((at, error.probabilities.tobytes()) for at, error in readouts.items() if error is not None),
            tuple(model.basis_gates),
            len(compat.custom_noise_passes(model)),
        )

    def adds_instructions(self, steps: Sequence[Step]) -> bool:
        """Whether Aer runs the model's custom passes, which it does only for circuits with delays."""
        has_passes = bool(compat.custom_noise_passes(self._model))
        return has_passes and any(step.operation.name == "delay" for step in steps)

    def mixes(self, steps: Sequence[Step]) -> bool:
        """Whether the state may become mixed."""
        return self.adds_instructions(steps) or any(
            step.operation.name == "reset" or self.error(step.label, step.qubits) is not None
            for step in steps
        )

    def read_out(self, probabilities: Array, qubits: Sequence[int]) -> Array:
        """Return rows of probabilities of `qubits` (the first most significant) as they are recorded."""
        for position, qubit in enumerate(qubits):
            error = self._readouts.get((qubit,), compat.default_readout_error(self._model))
            if error is not None:
                split = probabilities.reshape(len(probabilities) << position, 2, -1)
                probabilities = (error.probabilities.T @ split).reshape(probabilities.shape)
        return probabilities

    def on(self, qubits: Collection[int]) -> Any:
        """Return the model without errors on other qubits, which Aer would convert at every run."""

        def kept(errors: dict[tuple[int, ...], Any]) -> dict[tuple[int, ...], Any]:
            return {at: error for at, error in errors.items() if all(qubit in qubits for qubit in at)}

        model = copy.copy(self._model)
        setattr(model, compat.LOCAL_GATE_ERRORS, {name: kept(errors) for name, errors in self._gates.items()})
        setattr(model, compat.LOCAL_READOUT_ERRORS, kept(self._readouts))
        return model

    def warn_of_gaps(self, steps: Sequence[Step]) -> None:
        """Warn of noise that the model seems to describe, but that Aer does not apply."""
        local = self._gates
        pairs = {
            step.qubits
            for step in steps
            if len(step.qubits) == 2 and local.get(step.label) and self.error(step.label, step.qubits) is None
        }
        if pairs:
            warnings.warn(
                f"The two-qubit gates on qubits {sorted(pairs)} are noiseless: the noise model has errors "
                "only for other pairs, and qiskit.aer never routes. Use pq.noisy_device(backend, wires).",
                stacklevel=2,
            )
        measured = {step.qubits[0] for step in steps if step.operation.name == "measure"}
        joint = [qubits for qubits in self._readouts if len(qubits) > 1 and measured & set(qubits)]
        if joint:
            warnings.warn(
                f"The joint readout errors on qubits {joint} have no effect, because Aer measures one qubit "
                "at a time. Give each qubit its own readout error.",
                stacklevel=2,
            )


def error_key(error: Any) -> Hashable:
    """Identify an error by its id, which Aer renews at each change, and its weights, for direct edits."""
    if error is None:
        return None
    weights = error.rates if hasattr(error, "rates") else error.probabilities
    return error.id, tuple(weights), tuple(map(len, getattr(error, "circuits", ())))
