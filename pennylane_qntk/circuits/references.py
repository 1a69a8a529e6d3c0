"""Finds the objects that the user's function refers to, without running it."""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.support.fallbacks import is_library

# How far from the circuit's function, and in how large containers, to look.
_DEPTH, _MOST_ITEMS = 10, 64
_PLAIN = (int, float, str, bool, type(None), np.ndarray, types.ModuleType, type)
# The libraries whose objects hold a user's generators.
_HOLDERS = ("argparse", "pennylane_qntk", "scipy.stats", "types")


def reachable(roots: Iterable[Any]) -> list[Any]:
    """Return `roots`, a function and its arguments, with what their closures, globals and attributes hold."""
    level, seen = list(roots), dict[int, Any]()
    for _ in range(_DEPTH):
        level = [value for value in level if not isinstance(value, _PLAIN) and id(value) not in seen]
        seen.update((id(value), value) for value in level)
        level = [inner for value in level for inner in _referents(value)]
    return list(seen.values())


def uses_type(value: Any) -> bool:
    """Whether `value` is a function of the user's that names ``type``, which sees through traced arrays."""
    return (
        isinstance(value, types.FunctionType)
        and not is_library(value.__module__)
        and "type" in _names_in(value.__code__)
    )


def _referents(value: Any) -> Iterator[Any]:
    if isinstance(value, types.FunctionType):
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # the variable has no value yet
                continue
        if not is_library(value.__module__):
            yield from value.__defaults__ or ()
            yield from (
                value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__
            )
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, qp.QNode):
        yield value.func
    elif isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_ITEMS:
            yield from value.values() if isinstance(value, dict) else value
    elif (module := type(value).__module__ or "").startswith(_HOLDERS) or not is_library(module):
        yield from getattr(value, "__dict__", {}).values()


@functools.lru_cache(256)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (
        name
        for constant in code.co_consts
        if isinstance(constant, types.CodeType)
        for name in _names_in(constant)
    )
    return (*code.co_names, *inner)
