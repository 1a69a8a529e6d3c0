"""Turns ``optimizer=``, a name or an optimiser of torch or PennyLane, into an `Optimizer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.inputs.weights import WeightTree
from pennylane_qntk.support.arrays import finite_array
from pennylane_qntk.support.checks import magnitude, one_of
from pennylane_qntk.training.adaptive import Adagrad, Adam, AdamW, Adaptive, RMSprop
from pennylane_qntk.training.learning_rates import (
    Group,
    LearningRates,
    groups_of_blocks,
    is_pennylane,
    rates_of_columns,
)
from pennylane_qntk.training.optimizers import Optimizer

_BY_NAME: dict[str, type[Adaptive]] = {"adam": Adam, "adamw": AdamW, "rmsprop": RMSprop, "adagrad": Adagrad}
# Each of PennyLane's classes, with its rule and torch's names for its attributes.
_PENNYLANE: dict[type, tuple[type[Adaptive], dict[str, str]]] = {
    qp.AdamOptimizer: (Adam, {"beta1": "beta1", "beta2": "beta2"}),
    qp.RMSPropOptimizer: (RMSprop, {"alpha": "decay"}),
    qp.AdagradOptimizer: (Adagrad, {}),
}


class OptimizerRecipe:
    """Reads ``optimizer=`` with ``learning_rate=`` and the `settings` of `LearningRates`.

    An optimiser object is read at each call, with the state that it has gathered, and is never changed.
    """

    def __init__(self, optimizer: Any, learning_rate: Any, settings: Mapping[str, Any]) -> None:
        self._given = {name: value for name, value in settings.items() if value is not None}
        self._object = None if isinstance(optimizer, str) else optimizer
        self._rule, self._rates = _rule_of(optimizer), None
        if self._object is not None and learning_rate is not None:
            raise ValueError(
                "optimizer= is an object with its own rate. Leave learning_rate= out, or name the optimiser."
            )
        if self._rule is None:
            if self._object is None and learning_rate is None:
                raise TypeError('optimizer="sgd" needs a learning_rate=. pq.diagnose recommends one.')
            self._rates = LearningRates(learning_rate if self._object is None else self._object, settings)
        elif self._object is None:
            self._rates = LearningRates(self._rule.DEFAULTS["lr"] if learning_rate is None else learning_rate)
        for name, value in self._given.items() if self._rule else ():
            if self._object is not None or name not in _BY_NAME[optimizer].DEFAULTS:
                raise ValueError(
                    f"{name}={value!r} would be ignored by this optimizer=. Leave it out, or set it there."
                )
            magnitude(value, name)

    def optimizer(self, tree: WeightTree) -> Optimizer:
        """Return the optimiser for these weights."""
        if any("initial_lr" in group for group in getattr(self._object, "param_groups", ())):
            raise ValueError(
                "optimizer= has a scheduler attached, which train cannot follow. Pass one without it, or "
                "watch your own loop with pq.nn.KernelMonitor."
            )
        if self._rule is None:
            assert self._rates is not None
            return self._rates.optimizer(tree)
        groups, sizes = self._groups(tree), [block.size for block in tree.blocks]
        settings = {
            name: np.repeat([float(group.get(name, default)) for group in groups], sizes)
            for name, default in self._rule.DEFAULTS.items()
        }
        if self._rates is None:
            settings["lr"] = rates_of_columns(groups, tree, "optimizer=")
        else:
            settings["lr"] = self._rates.of_columns(tree)
        start = {name: np.zeros(sum(sizes)) for name in self._rule.STATE}
        gathered = getattr(self._object, "state", {})
        for block in tree.blocks if gathered else ():
            for name, value in gathered.get(block.original, {}).items():
                if name in start:
                    start[name][block.columns] = finite_array(value, f"The optimiser's {name}").ravel()
        return self._rule(settings, start, is_pennylane(self._object))

    def _groups(self, tree: WeightTree) -> list[Group]:
        """Return each block's settings, under torch's names."""
        given = self._object
        if given is None:
            return [self._given] * len(tree.blocks)
        if not is_pennylane(given):
            return [*map(_torch_group, groups_of_blocks(given.param_groups, tree.blocks))]
        if given.accumulation is not None:
            raise ValueError(
                f"optimizer= is a {type(given).__name__} that has taken steps, whose state cannot be "
                "matched to the weights. Pass a new one, or call its reset()."
            )
        attributes = {"lr": "stepsize", "eps": "eps"} | _PENNYLANE[type(given)][1]
        group = {name: getattr(given, attribute) for name, attribute in attributes.items()}
        return [group] * len(tree.blocks)


def _rule_of(optimizer: Any) -> type[Adaptive] | None:
    """Return the adaptive rule, or None for SGD. Classes must match exactly: a subclass may differ."""
    kind = type(optimizer)
    if isinstance(optimizer, str):
        one_of(optimizer, "optimizer", ("sgd", *_BY_NAME))
        return _BY_NAME.get(optimizer)
    if kind in _PENNYLANE:
        return _PENNYLANE[kind][0]
    name = kind.__name__.lower()
    if kind in (qp.GradientDescentOptimizer, qp.MomentumOptimizer) or (
        kind.__module__ == f"torch.optim.{name}" and name in ("sgd", *_BY_NAME)
    ):
        return _BY_NAME.get(name)
    raise TypeError(
        f"optimizer= is a {kind.__name__}, but must be the name of SGD, Adam, AdamW, RMSprop or Adagrad, "
        "or one of those from torch or PennyLane. Run any other on pq.linearize."
    )


def _torch_group(group: Group) -> Group:
    """Return a parameter group with one number under each name."""
    if group.get("maximize"):
        raise ValueError("optimizer= has maximize=True. Turn it off, and negate the loss.")
    return {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))}
