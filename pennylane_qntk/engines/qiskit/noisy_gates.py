"""A transpiled circuit and its Aer noise as gates and channels for the compiled simulator."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pennylane as qp
from cachetools import LRUCache
from pennylane_qiskit.converter import QISKIT_OPERATION_MAP
from qiskit.circuit import Gate, ParameterExpression
from qiskit.circuit.library import UGate
from qiskit.quantum_info import Choi, Operator

from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.qiskit.conversion import Transpiled
from pennylane_qntk.engines.qiskit.noise import Noise, Step, active_qubits, error_key
from pennylane_qntk.engines.shifts.simulated_shots import Probabilities
from pennylane_qntk.support.arrays import Array

MAX_MIXED_QUBITS = 9
MAX_PURE_QUBITS = 16

_PENNYLANE_NAMES = {gate: name for name, gate in QISKIT_OPERATION_MAP.items()} | {UGate: "U3"}
_RESET = [np.array([[1.0, 0], [0, 0]]), np.array([[0, 1.0], [0, 0]])]


class _Recent(threading.local):
    def __init__(self) -> None:
        self.simulators: LRUCache[Any, Probabilities] = LRUCache(64)


_recent = _Recent()


def simulator(transpiled: Transpiled, steps: Sequence[Step], noise: Noise) -> Probabilities:
    """Return the measured qubits' probabilities, before readout errors, from the circuit's parameters."""
    if transpiled.at_point is not None:
        raise Unsupported("a gate is transpiled anew for each sample")
    if noise.adds_instructions(steps):
        raise Unsupported("the noise model adds relaxation to the circuit's delays")
    active, limit = active_qubits(steps), MAX_MIXED_QUBITS if noise.mixes(steps) else MAX_PURE_QUBITS
    if len(active) > limit:
        raise Unsupported(f"the circuit has {len(active)} active qubits (at most {limit} are compiled)")
    errors = {(step.label, step.qubits): noise.error(step.label, step.qubits) for step in steps}
    key = (transpiled, *map(error_key, errors.values()))
    if key not in _recent.simulators:
        symbols = list(transpiled.circuit.parameters)
        kept = [step for step in steps if active.issuperset(step.qubits)]
        with alone_in_pennylane():
            _recent.simulators[key] = Probabilities(
                lambda values: _operations(kept, noise, dict(zip(symbols, values, strict=True))),
                len(symbols),
                transpiled.qubits,
            )
    return _recent.simulators[key]


def _operations(steps: Sequence[Step], noise: Noise, values: dict[Any, Any]) -> list[Any]:
    operations: list[Any] = []
    channels: dict[str, list[Array]] = {}
    for step in steps:
        operations += _gate(step, values, is_first=not operations)
        if (error := noise.error(step.label, step.qubits)) is not None:
            if error.num_qubits != len(step.qubits):
                raise Unsupported(f"the error of {step.label} is not on all of its qubits")
            if error.id not in channels:
                channels[error.id] = _kraus_operators(error)
            operations.append(qp.QubitChannel(channels[error.id], step.qubits[::-1]))
    return operations


def _gate(step: Step, values: dict[Any, Any], is_first: bool) -> list[Any]:
    """Return a step as PennyLane operators. A matrix's wires are reversed, to match Qiskit's bit order."""
    operation, qubits = step
    if operation.name in ("measure", "delay", "id"):
        return []
    if operation.name == "reset":
        return [qp.QubitChannel(_RESET, qubits)]
    if operation.name == "initialize" and is_first:
        return [qp.StatePrep(np.array(operation.params, complex), qubits[::-1])]
    if operation.name == "cx":
        return [qp.CNOT(qubits)]
    if isinstance(operation, Gate) and not step.has_symbols:
        return [qp.QubitUnitary(Operator(operation).data, qubits[::-1])]
    if isinstance(operation, Gate) and operation.base_class in _PENNYLANE_NAMES:
        angles = [_traced(angle, values) for angle in operation.params]
        return [getattr(qp, _PENNYLANE_NAMES[operation.base_class])(*angles, qubits)]
    raise Unsupported(f"the transpiled circuit has the instruction {operation.name}")


def _traced(angle: Any, values: dict[Any, Any]) -> Any:
    """Return `angle` at the traced `values` of its symbols. Transpiling only adds and scales angles."""
    if not isinstance(angle, ParameterExpression):
        return angle
    symbols = sorted(angle.parameters, key=str)
    total = float(angle.bind(dict.fromkeys(symbols, 0.0)))
    for symbol in symbols:
        slope = angle.gradient(symbol)
        if getattr(slope, "parameters", None):
            raise Unsupported(f"the transpiled angle {angle} is not linear")
        total = total + complex(slope).real * values[symbol]
    return total


def _kraus_operators(error: Any) -> list[Array]:
    """Return an error's Kraus operators. Qiskit's conversion would drop weights below 1e-8."""
    weights, vectors = np.linalg.eigh(Choi(error.to_quantumchannel()).data)
    size = 2**error.num_qubits
    return [
        np.sqrt(weight) * vector.reshape(size, size).T
        for weight, vector in zip(weights, vectors.T, strict=True)
        if weight > 1e-15
    ]
