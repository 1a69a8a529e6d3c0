"""Notices a circuit that draws random numbers, even when two draws happen to give the same gates."""

import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.parameters import inner_operators
from pennylane_qntk.support import compat


class Generators:
    """The global random generators, and those among `values`."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._generators: list[Any] = [random, compat.numpy_global_stream]
        if "torch" in sys.modules:
            self._generators.append(sys.modules["torch"].default_generator)
        self._generators += filter(_is_generator, values)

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
