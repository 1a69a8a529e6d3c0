"""Notices a circuit that draws random numbers, even when two draws happen to give the same gates."""

import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.parameters import inner_operators
from pennylane_qntk.support import compat


def generators_among(values: Iterable[Any]) -> list[Any]:
    """Return the global random generators, and those among `values`."""
    of_torch = [sys.modules["torch"].default_generator] if "torch" in sys.modules else []
    return [random, compat.numpy_global_stream, *of_torch, *filter(_is_generator, values)]


def states_of(generators: list[Any]) -> list[Any]:
    """Return the states of `generators`, in a form that ``==`` compares."""
    return [_state_of(generator) for generator in generators]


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
