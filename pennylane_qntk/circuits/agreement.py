"""Compares a traced tape with the tape of a plain run."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import pennylane as qp
from autograd.tracer import Box

from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.circuits.parameters import is_library_class, peek, undisguised
from pennylane_qntk.circuits.tracer.rounding import DOUBLE_BITS, agreement_at, significant_bits
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import adopted
from pennylane_qntk.support.arrays import Array, is_tensor

# These differ from run to run, and do not change what the circuit does.
_LABELS = ("id", "meas_uid")
# A value of mid-circuit measurements has a branch for each combination of their results.
_MOST_COMPARED_MEASUREMENTS = 6
_GATE_MODULES = ("pennylane.ops.qubit.", "pennylane.ops.op_math.controlled_ops")

Pair = tuple[Any, Any, Any]


class Mismatch(Untraceable):
    """Two runs of one function gave different circuits."""


def require_same(ours: Any, plain: Any, bits: int = DOUBLE_BITS) -> None:
    """Raise `Mismatch` unless two tapes, or lists of them, are one circuit.

    `bits` is the lowest precision that was used on the way.
    """
    require_close(paired(ours, plain), None, bits)


def require_close(pairs: Iterable[Pair], node_values: Array | None, bits: int) -> None:
    """Raise `Mismatch` unless the `paired` numbers agree. Traced ones may be taken at `node_values`."""
    least = agreement_at(bits)
    for owner, one, other in pairs:
        if type(one) is Real and node_values is not None:
            value = other.item() if is_tensor(other, "torch") and not other.ndim else other
            if isinstance(value, float) and abs(node_values[one.node] - value) <= least * (1 + abs(value)):
                continue
        tolerance = agreement_at(min(bits, _bits_of(one), _bits_of(other)))
        if not are_close(peek(one, node_values), peek(other), tolerance):
            name = getattr(owner, "name", None) or "a measurement"
            raise Mismatch(f"a plain run of the circuit gives {name} other parameters than its trace")


def are_close(one: Array, other: Array, tolerance: float) -> bool:
    """Whether two arrays have one shape and agree, also in where they are not finite."""
    if one.shape != other.shape:
        return False
    one, other = one + 0j, other + 0j
    with np.errstate(all="ignore"):
        sizes = abs(other)
        is_finite = np.isfinite(sizes)
        is_close = abs(one - other) <= tolerance * (1 + sizes.max(initial=0, where=is_finite))
    return bool(np.where(is_finite, is_close, ~np.isfinite(one)).all())


def paired(ours: Any, plain: Any) -> list[Pair]:
    """Return the operator and both values wherever there are numbers. Raise if anything else differs."""
    pairs: list[Pair] = []

    def visit(one: Any, other: Any, owner: Any) -> None:
        kind: Any = type(one)
        if one is other:
            return
        if kind is Real and type(other) is np.float64:
            pairs.append((owner, one, other))
        elif _is_fixed_gate(kind) and type(other) is kind:
            if one.wires.labels != other.wires.labels:
                raise _other_gates(other)
            for value, other_value in zip(one.data, other.data, strict=True):
                visit(value, other_value, other)
        elif is_numeric(one) and is_numeric(other):
            pairs.append((owner, adopted(one), other))
        elif isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
            for item, other_item in zip(one, other, strict=True):
                visit(item, other_item, owner)
        elif kind is not type(other) or isinstance(one, list | tuple):
            raise _other_gates(owner or other)
        elif isinstance(one, str | range | qp.wires.Wires):
            if one != other:
                raise _other_gates(owner)
        else:
            owner = other if isinstance(one, qp.operation.Operator) else owner
            visit(_contents(one), _contents(other), owner)

    visit(ours, plain, None)
    return pairs


@functools.lru_cache(512)
def _is_fixed_gate(kind: type) -> bool:
    """Whether `kind` is one of PennyLane's gates of a fixed size, which have no settings."""
    return kind.__module__.startswith(_GATE_MODULES) and type(getattr(kind, "num_wires", None)) is int


def _contents(value: Any) -> Any:
    """Return what must agree in two objects of one type, or None for a type that is not compared."""
    if isinstance(value, qp.operation.Operator):
        return _parts_of(value)
    if isinstance(value, qp.measurements.MeasurementProcess):
        return next((part for part in (value.obs, value.mv) if part is not None), value.wires)
    if isinstance(value, qp.tape.QuantumScript):
        return [value.operations, value.measurements]
    if isinstance(value, qp.ops.MeasurementValue):  # PennyLane lists its measurements in a random order
        is_small = len(value.measurements) <= _MOST_COMPARED_MEASUREMENTS
        return [sorted(map(str, value.wires)), sorted(value.branches.values()) if is_small else None]
    return [item for item in value.items() if item[0] not in _LABELS] if isinstance(value, dict) else None


def _parts_of(op: Any) -> list[Any]:
    if isinstance(op, qp.ops.CompositeOp):
        return list(op.operands)
    parts = [op.wires, op.data, op.hyperparameters] if op.hyperparameters else [op.wires, *op.data]
    if isinstance(op, qp.ops.Conditional):
        parts.append(op.meas_val)
    if not is_library_class(type(op)):  # its decomposition or its matrix is the user's code too
        op = op if any(map(is_tensor, op.data)) else undisguised(op)
        parts.append(op.decomposition() if op.has_decomposition else op.matrix() if op.has_matrix else None)
    return parts


def is_numeric(value: Any) -> bool:
    """Whether `value` is a number or an array, of any library."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufcO"
    return isinstance(value, numbers.Number | np.bool_ | Box) or is_tensor(value)


def _bits_of(value: Any) -> int:
    if type(value) in (Real, float, np.float64):
        return DOUBLE_BITS
    dtype_name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    return significant_bits(dtype_name.replace("complex64", "float32"))


def _other_gates(owner: Any) -> Mismatch:
    where = f", at {owner.name}" if isinstance(owner, qp.operation.Operator) else ""
    return Mismatch(f"a plain run of the circuit gives other gates than its trace{where}")
