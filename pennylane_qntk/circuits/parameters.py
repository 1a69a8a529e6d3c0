"""The parameters of operators: whether they vary, what they hold now, and converting them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
import pennylane as qp
from autograd.tracer import Box, getval
from scipy import sparse

from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import (
    Traced,
    TracedArray,
    adopted,
    is_live,
    objects_of,
    present_values,
    wrap,
)
from pennylane_qntk.support.arrays import is_tensor, library_of, to_numpy

_LIBRARY_MODULES = ("pennylane.", "pennylane_qntk.")
_SETTLED_TYPES = (Real, float, int, complex, np.float64)


def is_library_class(kind: type) -> bool:
    """Whether PennyLane or this package defines `kind`. A user's own operator may do anything."""
    return kind.__module__.startswith(_LIBRARY_MODULES)


def varies(value: Any) -> bool:
    """Whether `value` holds anything that is traced or that an autodiff follows."""
    if type(value) is TracedArray:
        value = value.entries
    if isinstance(value, Traced | Box):
        return True
    if isinstance(value, list | tuple):
        return any(map(varies, value))
    if isinstance(value, qp.operation.Operator):
        return varies(value.data) or varies(list(value.hyperparameters.values()))
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(varies, value.flat))
    return library_of(value) != "numpy" and qp.math.requires_grad(value)


def trains(value: Any) -> bool:
    """Whether `value` has a derivative, and does not just change from sample to sample."""
    if isinstance(value, list | tuple):
        return any(map(trains, value))
    if isinstance(value, qp.operation.Operator):
        return trains(value.data) or trains(list(value.hyperparameters.values()))
    if isinstance(value, Traced | np.ndarray) and varies(value):
        return any(isinstance(entry, Box) for entry in objects_of(value).flat) or is_live(value)
    return varies(value)


def peek(value: Any, node_values: Any = None) -> Any:
    """Return the present numbers in `value`, or those at other `node_values`, leaving no guard."""
    if sparse.issparse(value):
        return value.toarray().squeeze()
    if isinstance(value, Traced) or (isinstance(value, np.ndarray) and value.dtype == object):
        entries = objects_of(value)
        if any(isinstance(entry, Box) for entry in entries.flat):
            return np.reshape([getval(entry) for entry in entries.flat], entries.shape)
        return present_values(entries, node_values)
    return to_numpy(qp.math.detach(value) if library_of(value) == "jax" else getval(value), "a parameter")


def take_apart(op: Any) -> tuple[Sequence[Any], Callable[[Sequence[Any]], Any]]:
    """Return the parameters of an operator or a measurement, and a function that makes one with others."""
    if isinstance(op, qp.measurements.MeasurementProcess):
        leaves, rebuild = take_apart(op.obs) if op.obs is not None else ((), lambda _: None)
        return leaves, lambda others: _copy_with(op, "obs", rebuild(others))
    if isinstance(op, qp.ops.Conditional):
        leaves, rebuild = take_apart(op.base)
        return leaves, lambda others: qp.ops.Conditional(op.meas_val, rebuild(others))
    if is_library_class(type(op)) and inner_operators(op):
        leaves, structure = qp.pytrees.flatten(op)
        return leaves, lambda others: qp.pytrees.unflatten(others, structure)
    return op.data, lambda others: _copy_with(op, "data", tuple(others))


def _copy_with(op: Any, name: str, value: Any) -> Any:
    # No constructor runs: a user's may take other arguments, and PennyLane's validate the numbers again.
    changed = copy.copy(op)
    setattr(changed, name, value)
    return changed


def take_tape_apart(tape: Any, is_wanted: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Any], Any]]:
    """Return the wanted parameters of a tape, and a function that makes a tape with others in their place."""
    parts = [(item, *take_apart(item)) for item in tape]

    def rebuild_tape(others: Sequence[Any]) -> Any:
        replacements, items, count = iter(others), [], len(tape.operations)
        for item, leaves, rebuild in parts:
            replaced = [next(replacements) if is_wanted(leaf) else leaf for leaf in leaves]
            items.append(rebuild(replaced) if any(map(is_wanted, leaves)) else item)
        return tape.copy(operations=items[:count], measurements=items[count:])

    return [leaf for _, leaves, _ in parts for leaf in leaves if is_wanted(leaf)], rebuild_tape


def inner_operators(op: Any) -> list[Any]:
    """Return the operators that `op` is made of, such as the base of an adjoint or the terms of a sum."""
    if isinstance(op, qp.ops.CompositeOp):
        return list(op.operands)
    groups = (value if isinstance(value, list | tuple) else [value] for value in op.hyperparameters.values())
    return [item for group in groups for item in group if isinstance(item, qp.operation.Operator)]


def in_numpy(op: Any) -> Any:
    """Return a fixed operator with double-precision NumPy parameters."""
    return _converted(op, lambda value: settled(to_numpy(value, op.name)[()] if is_tensor(value) else value))


def undisguised(op: Any) -> Any:
    """Return an operator or a measurement whose parameters are safe to decompose and to keep.

    Traced ones are in double precision, and no longer in a bare object array, which NumPy takes for real.
    Plain arrays are copied, since the user may change them later, and leave ``qp.numpy``, for which
    ``qp.exp`` has a faulty matrix.
    """
    return _converted(op, settled)


def undisguised_tape(tape: Any) -> Any:
    """Return a tape of `undisguised` operators and measurements."""
    operations, measurements = ([*map(undisguised, items)] for items in (tape.operations, tape.measurements))
    return tape.copy(operations=operations, measurements=measurements)


def settled(value: Any) -> Any:
    """Return one parameter in the form that `undisguised` gives it."""
    if type(value) in _SETTLED_TYPES:
        return value
    value = adopted(value)
    if isinstance(value, Traced) or (isinstance(value, np.ndarray) and value.dtype == object):
        entries = objects_of(value)
        if any(isinstance(entry, Box) for entry in entries.flat):
            return anp.array(entries.tolist())
        return wrap(entries.copy())
    if isinstance(value, np.ndarray):
        return np.array(value)[()]
    return value.copy() if sparse.issparse(value) else value


def _converted(op: Any, convert: Callable[[Any], Any]) -> Any:
    operator = op.obs if isinstance(op, qp.measurements.MeasurementProcess) else op
    if operator is None or all(type(value) in _SETTLED_TYPES for value in operator.data):
        return op
    leaves, rebuild = take_apart(op)
    others = [convert(leaf) for leaf in leaves]
    return op if all(new is old for new, old in zip(others, leaves, strict=True)) else rebuild(others)
