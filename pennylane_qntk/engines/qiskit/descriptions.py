"""Describes circuits, backends and options as plain data that is the same in every process."""

import dataclasses
import functools
import hashlib
import inspect
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from qiskit.circuit import ParameterExpression, QuantumCircuit
from qiskit.transpiler import CouplingMap, Target
from qiskit_aer.noise import NoiseModel

from pennylane_qntk.engines.options import Options
from pennylane_qntk.support.arrays import library_of, to_numpy

# The options that change a job are part of its key. The others may change before a run resumes.
_OPTION_NAMES = {field.name for field in dataclasses.fields(Options)}
_SETTINGS_MODULES = ("pennylane_qntk.training.learning_rates", "pennylane_qntk.training.recipes")


def describe(value: Any) -> Any:
    """Return `value` in a form that JSON holds. Values that run differently get different forms."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, Mapping):
        return {str(key): describe(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [describe(entry) for entry in value]
    if isinstance(value, ParameterExpression):
        return _expression(value)
    if isinstance(value, QuantumCircuit):
        return [value.num_qubits, value.num_clbits, [_instruction(value, item) for item in value.data]]
    if isinstance(value, NoiseModel):
        # Each error has a random id.
        return [describe({**error, "id": None}) for error in value.to_dict()["errors"]]
    if isinstance(value, Target):
        return {name: describe(dict(value[name])) for name in value.operation_names}
    if isinstance(value, CouplingMap):
        return sorted(value.get_edges())
    if isinstance(value, np.random.Generator):
        # Its state moves on during a failed call, so it is known by what seeded it.
        sequence: Any = value.bit_generator.seed_seq
        return describe([getattr(sequence, name, None) for name in ("entropy", "spawn_key")])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return describe({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return repr(value)


def describe_call(value: Any, depth: int = 12) -> Any:
    """Return what tells one call from another: functions by name, with the numbers and text that they hold.

    Most other objects count by their class alone, since a repeated call must get the same description.
    """
    if isinstance(value, bool | int | float | complex | str | None | np.generic):
        return describe(value)
    if hasattr(value, "shape") and (library_of(value) != "numpy" or hasattr(value, "__array__")):
        return describe(np.asarray(value) if library_of(value) == "numpy" else to_numpy(value, "an argument"))
    parts: list[Any] = []
    if isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.isfunction(value):
        # A user's function may hold counters or logs, which move on during a failed call.
        is_ours = str(value.__module__).startswith("pennylane_qntk.")
        parts = [value.__qualname__, inspect.getclosurevars(value).nonlocals if is_ours else None]
    elif isinstance(value, Mapping):
        parts = [(key, value[key]) for key in sorted(value, key=str) if key not in _OPTION_NAMES]
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif type(value).__module__ in _SETTINGS_MODULES:
        parts = [vars(value)]
    else:  # an optimiser of torch or PennyLane
        parts = [getattr(value, name, None) for name in ("param_groups", "stepsize")]
    return [type(value).__name__, [describe_call(part, depth - 1) for part in parts] if depth else None]


def describe_backend(backend: Any, is_local: bool) -> Any:
    """Describe hardware by its name, since its calibration drifts, and a simulator by its noise too."""
    if not is_local:
        return describe([backend.name, getattr(backend, "calibration_id", None)])
    target = backend.target
    return describe([backend.name, dict(backend.options.items()), target, target.qubit_properties])


def _expression(angle: ParameterExpression) -> Any:
    """Describe an angle by its symbols and its value at one point, since saving it may rearrange it."""
    point = {symbol: 1 + zlib.crc32(symbol.name.encode()) / 2**32 for symbol in angle.parameters}
    return [sorted(symbol.name for symbol in point), f"{float(angle.bind(point)):.11e}"]


def _instruction(circuit: QuantumCircuit, instruction: Any) -> Any:
    operation = instruction.operation
    bits = [circuit.find_bit(bit).index for bit in (*instruction.qubits, *instruction.clbits)]
    is_builtin = instruction.is_standard_gate() or operation.name == "unitary"
    definition = None if is_builtin else getattr(operation, "definition", None)
    label, unit, condition = (getattr(operation, name, None) for name in ("label", "unit", "condition"))
    if isinstance(condition, tuple) and condition[0] in circuit.clbits:
        condition = circuit.find_bit(condition[0]).index, condition[1]
    return describe([operation.name, bits, operation.params, label, unit, condition, definition])
