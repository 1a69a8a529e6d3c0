"""Random weights for an ensemble: the default rules, and the user's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pennylane_qntk.models.model import Model
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.checks import LARGEST_SEED

Rule = Callable[[np.random.Generator, tuple[int, ...]], Any]
Init = Rule | Mapping[str, Rule] | None


def check_init(init: Any) -> None:
    """Refuse an ``init=`` that is neither a rule nor a dict of them."""
    rules = init.values() if isinstance(init, Mapping) else [] if init is None else [init]
    if not all(map(callable, rules)):
        raise TypeError(
            "init must be a function such as lambda rng, shape: rng.normal(0, 0.1, shape), or a dict from "
            f"names to such functions, got {init!r}."
        )


def new_seed(seed: Any) -> int:
    """Return the seed of one call's draws, whose stream is not the one that the shots take from `seed`."""
    random = seed if isinstance(seed, np.random.Generator) else np.random.default_rng(seed).spawn(1)[0]
    return int(random.integers(LARGEST_SEED))


def draw_weights(model: Model, init: Init, draws: int, seed: int) -> Array:
    """Return flat weights, shape ``(draws, P)``."""
    blocks, random, count = model.tree.blocks, np.random.default_rng(seed), len(model.weights)
    # Each array of weights is drawn whole, and then copied into place.
    model.require_room(2 * draws * count, f"{draws} draws of {count} weights", "Lower draws")
    by_name = init if isinstance(init, Mapping) else {} if init is None else {"": init}
    rules = model.tree.look_up(by_name, "init")
    without_rule = [block for block, rule in zip(blocks, rules, strict=True) if not rule]
    defaults = dict(zip(without_rule, model.default_draws(without_rule, draws, seed), strict=True))
    weights = np.empty((draws, count))
    for block, rule in zip(blocks, rules, strict=True):
        shape, name = (draws, *block.shape), f"init's result for {block.names[0]}"
        if not rule:
            values = random.uniform(0, math.tau, shape) if (default := defaults[block]) is None else default
        elif (values := finite_array(rule[-1](random, shape), name)).shape != shape:
            raise ValueError(
                f"{name} has shape {values.shape}. Return the shape that it is given, {shape}, whose first "
                "axis counts the draws."
            )
        weights[:, block.columns] = values.reshape(draws, -1)
    return weights
