"""Keys that are equal only if two circuits, or two sets of constants, must give the same program."""

import enum
import types
from collections.abc import Hashable
from typing import Any

import numpy as np
import pennylane as qp
from pennylane.measurements import ExpectationMP

from pennylane_qntk.circuits.parameters import is_library_class
from pennylane_qntk.circuits.tracer.scalars import Complex, Real, Typed
from pennylane_qntk.circuits.tracer.traced import Traced, TracedArray, adopted
from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import is_tensor, to_numpy

_PLAIN = {int, float, complex, str, bool, bytes, range, type(None), np.float64, np.int64, np.complex128}
_UNCHANGING = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, np.ufunc, enum.Enum)
# Beyond this, reading the circuit again is quicker than describing its arguments.
_MOST_OBJECTS = 256


class Opaque(Exception):
    """The value could change without its key changing."""


def fingerprint(value: Any, *, opens_objects: bool = False) -> Hashable:
    """Describe `value` by its content.

    A user's own operator may read a global when it decomposes, so it is `Opaque`, as is any unknown object.
    With `opens_objects`, as under ``jit``, functions and classes stand for themselves, and other objects are
    described by their attributes.
    """
    opened: dict[int, int] = {}

    def describe(value: Any) -> Any:
        kind = type(value)
        if kind is Real:
            return value.node
        if kind is Block:
            return (kind, value.start, value.shape, value.type)
        if kind in _PLAIN:
            return (kind, value)
        if issubclass(kind, tuple | list):
            return (kind, *map(describe, value))
        if kind is qp.wires.Wires:
            return (kind, *value.labels)
        if kind is Typed:
            return value.number.node
        if kind is TracedArray:
            return (value.shape, value.dtype.kind, *map(describe, value.entries.flat))
        if kind is Complex:
            return (kind, describe(value.real), describe(value.imag))
        if issubclass(kind, dict):
            return (kind, *value, *map(describe, value.values()))
        if issubclass(kind, np.ndarray | np.generic) or is_tensor(value):
            return describe_array(adopted(value))
        if kind is ExpectationMP and value.obs is not None and value.obs.pauli_rep is not None:
            return (kind, describe(value.wires), describe(value.obs.pauli_rep))  # quicker for long sums
        if isinstance(value, type):
            if opens_objects or is_library_class(value):
                return value
            raise Opaque
        if is_library_class(kind) and compat.can_flatten(value):
            return (kind, describe(compat.flatten_operator(value)))
        if not opens_objects:
            raise Opaque
        return describe_object(value)

    def describe_array(value: Any) -> Any:
        if isinstance(value, Traced):
            return describe(value)
        if value.dtype == object:
            return (value.shape, *map(describe, np.asarray(value).flat))
        array = to_numpy(value, "a constant")
        return (type(value), str(value.dtype), array.shape, array.tobytes())

    def describe_object(value: Any) -> Any:
        if isinstance(value, _UNCHANGING):
            return (type(value), value)
        if isinstance(value, types.MethodType):
            return (value.__func__, describe(value.__self__))
        if isinstance(value, set | frozenset):
            return frozenset(map(describe, value))
        if id(value) in opened:
            return ("seen", opened[id(value)])
        opened[id(value)] = len(opened)
        try:
            recipe = value.__reduce_ex__(2)  # what pickle would store: attributes, slots and arguments
        except TypeError:
            raise Opaque from None
        if isinstance(recipe, str) or any(recipe[3:]) or len(opened) > _MOST_OBJECTS:
            raise Opaque
        return describe(recipe[:3])

    return describe(value)
