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
    objects_of,
    present_values,
    wrap,
)
from pennylane_qntk.support.arrays import is_tensor, library_of, to_numpy

_LIBRARY_MODULES = ("pennylane.", "pennylane_qntk.")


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
        entries = objects_of(value).ravel().tolist()
        if any(isinstance(entry, Box) for entry in entries):
            return True
        return any(type(part) is Real and part.live for entry in entries for part in (entry.real, entry.imag))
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
        return ((), lambda _: op) if op.obs is None else _take_apart_inside(op.obs, _measuring(op))
    if isinstance(op, qp.ops.Conditional):
        return _take_apart_inside(op.base, lambda base: qp.ops.Conditional(op.meas_val, base))
    if is_library_class(type(op)) and inner_operators(op):
        leaves, structure = qp.pytrees.flatten(op)
        return leaves, lambda others: qp.pytrees.unflatten(others, structure)

    def rebuild(others: Sequence[Any]) -> Any:
        # No constructor runs: a user's may take other arguments, and PennyLane's validate the numbers again.
        rebuilt = copy.copy(op)
        rebuilt.data = tuple(others)
        return rebuilt

    return op.data, rebuild


def _take_apart_inside(inner: Any, around: Callable[[Any], Any]) -> tuple[Any, Callable[[Any], Any]]:
    leaves, rebuild = take_apart(inner)
    return leaves, lambda others: around(rebuild(others))


def _measuring(measurement: Any) -> Callable[[Any], Any]:
    def with_observable(observable: Any) -> Any:
        changed = copy.copy(measurement)
        changed.obs = observable
        return changed

    return with_observable


def inner_operators(op: Any) -> list[Any]:
    """Return the operators that `op` is made of, such as the base of an adjoint or the terms of a sum."""
    if isinstance(op, qp.ops.CompositeOp):
        return list(op.operands)
    groups = (value if isinstance(value, list | tuple) else [value] for value in op.hyperparameters.values())
    return [item for group in groups for item in group if isinstance(item, qp.operation.Operator)]


def in_numpy(op: Any) -> Any:
    """Return a fixed operator with double-precision NumPy parameters."""
    return _converted(
        op, lambda value: _settled(to_numpy(value, op.name)[()]) if is_tensor(value) else _settled(value)
    )


def undisguised(op: Any) -> Any:
    """Return an operator or a measurement whose parameters are safe to decompose and to keep.

    Traced ones are in double precision, and no longer in a bare object array, which NumPy takes for real.
    Plain arrays are copied, since the user may change them later, and leave ``qp.numpy``, for which
    ``qp.exp`` has a faulty matrix.
    """
    return _converted(op, _settled)


def _settled(value: Any) -> Any:
    if type(value) in (Real, float):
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
    if operator is None or all(_stays(value) for value in operator.data):
        return op
    leaves, rebuild = take_apart(op)
    others = [convert(leaf) for leaf in leaves]
    return op if all(new is old for new, old in zip(others, leaves, strict=True)) else rebuild(others)


def _stays(value: Any) -> bool:
    return type(value) in (Real, float, int, complex, np.float64)
