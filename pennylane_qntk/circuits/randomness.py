"""Notices a circuit that draws random numbers, even when two draws happen to give the same gates."""

import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.parameters import inner_operators
from pennylane_qntk.fallbacks import is_library

# How far from the circuit's function, and in how large containers, to look for generators.
_DEPTH, _MOST_ITEMS = 10, 64
_PLAIN = (int, float, str, bool, type(None), np.ndarray, types.ModuleType, type)
# The libraries whose objects hold a user's generators.
_HOLDERS = ("argparse", "pennylane_qntk", "scipy.stats", "types")


class Generators:
    """The global random generators, and those that `roots`, a function and its arguments, refer to."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._generators: list[Any] = [random, np.random.mtrand._rand]
        if "torch" in sys.modules:
            self._generators.append(sys.modules["torch"].default_generator)
        level, seen = list(roots), set[int]()
        for _ in range(_DEPTH):
            level = [value for value in level if not isinstance(value, _PLAIN) and id(value) not in seen]
            seen.update(map(id, level))
            self._generators += filter(_is_generator, level)
            level = [inner for value in level for inner in _referents(value)]

    def states(self) -> list[Any]:
        return [_state_of(generator) for generator in self._generators]


def has_random_template(op: Any) -> bool:
    """Whether `op` has other gates each time that it is decomposed, like ``qp.QDrift`` without a seed."""
    if not op.hyperparameters and not isinstance(op, qp.ops.CompositeOp):
        return False
    seed = op.hyperparameters.get("seed", 0)
    return seed is None or _is_generator(seed) or any(map(has_random_template, inner_operators(op)))


def _is_generator(value: Any) -> bool:
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return not isinstance(value, random.SystemRandom)
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator)


def _state_of(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return _comparable(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _comparable(generator.get_state(legacy=False))
    return generator.get_state().numpy().tobytes()


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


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
