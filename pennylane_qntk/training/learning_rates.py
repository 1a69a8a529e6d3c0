"""Turns ``learning_rate=``, a number, a dict, parameter groups or an optimiser, into an `Optimizer`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.inputs.groups import members_of
from pennylane_qntk.inputs.weights import Block, WeightTree
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.checks import magnitude, one_of, positive_number
from pennylane_qntk.training.optimizers import SGD

# Entries of a parameter group that leave the step as it is.
_HARMLESS = {"params", "lr", "param_names", "initial_lr", "dampening", "foreach", "fused", "differentiable"}
_GROUP_RATE = 'learning_rate\'s "lr"'
_SETTINGS = {"momentum": 0.0, "nesterov": False, "weight_decay": 0.0}


class LearningRates:
    """What ``learning_rate=`` was given. An optimiser is read at each call, so a scheduler is seen.

    `settings` holds momentum, nesterov and weight_decay, or None for each that is left to the
    optimiser. Without it, they are refused.
    """

    def __init__(self, value: Any, settings: Mapping[str, Any] | None = None) -> None:
        self._settings = settings and {name: given for name, given in settings.items() if given is not None}
        self._has_groups = False
        self._is_pennylane = any(
            kind.__module__.startswith("pennylane.optimize") for kind in type(value).__mro__
        )
        if isinstance(value, Mapping):
            self._value: Any = {name: _rate(rate, f"learning_rate[{name!r}]") for name, rate in value.items()}
        elif hasattr(value, "param_groups"):
            self._value, self._has_groups = value, True
        elif isinstance(value, list | tuple) and value and all(isinstance(g, Mapping) for g in value):
            # "params" is often a generator, which could be read only once.
            self._value = [{**group, "params": members_of(group.get("params", ()))} for group in value]
            self._has_groups = True
        else:
            self._value = value if self._is_pennylane else positive_number(value, "learning_rate")
        for group in self._groups() if self._has_groups else [self._shared_group()]:
            self._settings_of(group)

    @property
    def common(self) -> float | None:
        """The rate, if it is one number for all weights."""
        if self._is_pennylane:
            return float(self._shared_group()["lr"])
        return self._value if isinstance(self._value, float) else None

    def _shared_group(self) -> Mapping[str, Any]:
        return self._groups()[0] if self._is_pennylane else {}

    def of_columns(self, tree: WeightTree) -> Array:
        """Return the rate of each weight."""
        if self.common is not None:
            rates = [self.common] * len(tree.blocks)
        elif self._has_groups:
            rates = [_rate(group["lr"], _GROUP_RATE) if group else 0.0 for group in self._owners(tree.blocks)]
        else:
            rates = list(map(_only_rate, tree.blocks, tree.look_up(self._value, "learning_rate")))
        if not any(rates):
            raise ValueError(
                f"learning_rate gives none of the weights {tree.names} a rate above zero. "
                "If it is an optimiser, build it on this model's parameters."
            )
        return np.repeat(rates, [block.size for block in tree.blocks])

    def optimizer(self, tree: WeightTree) -> SGD:
        """Return the optimiser for these weights, with the momentum that the user's has gathered."""
        blocks, size = tree.blocks, tree.blocks[-1].columns.stop
        momentum, nesterov, decay, velocity = (np.zeros(size, kind) for kind in (float, bool, float, float))
        state = getattr(self._value, "state", {}) if self._has_groups else {}
        groups = self._owners(blocks) if self._has_groups else [self._shared_group()] * len(blocks)
        for block, group in zip(blocks, groups, strict=True):
            columns, settings = block.columns, self._settings_of(group)
            momentum[columns], nesterov[columns], decay[columns] = settings
            if group and state and settings[0]:
                buffer = state.get(block.original, {}).get("momentum_buffer")
                velocity[columns] = 0 if buffer is None else finite_array(buffer, "momentum_buffer").ravel()
        return SGD(self.common or self.of_columns(tree), momentum, nesterov, decay, np.zeros(size), velocity)

    def _settings_of(self, group: Mapping[str, Any]) -> tuple[float, bool, float]:
        settings = {**_SETTINGS, **(self._settings or {}), **group}
        momentum, decay = (magnitude(settings[name], name) for name in ("momentum", "weight_decay"))
        one_of(settings["nesterov"], "nesterov", (False, True))
        if momentum >= 1:
            raise ValueError(f"momentum={momentum} never lets the weights come to rest. Choose one below 1.")
        if settings["nesterov"] and not momentum and (group or not self._has_groups):
            raise ValueError("nesterov=True needs a momentum above zero. Pass momentum= too.")
        if momentum and settings.get("dampening"):
            raise ValueError(
                f"learning_rate has dampening={settings['dampening']!r}, which is not supported. Set it to 0."
            )
        return momentum, bool(settings["nesterov"]), decay

    def _owners(self, blocks: Sequence[Block]) -> list[Mapping[str, Any]]:
        """Return each block's group. One that the optimiser was not given has none, and stays put."""
        pairs = [(id(p), group) for group in self._groups() for p in group["params"]]
        owners = dict(pairs)
        if len(owners) < len(pairs) or len({id(block.original) for block in blocks}) < len(blocks):
            raise ValueError("A tensor appears twice in learning_rate or in the arguments. Pass each once.")
        return [owners.get(id(block.original), {}) for block in blocks]

    def _groups(self) -> list[Mapping[str, Any]]:
        groups = getattr(self._value, "param_groups", self._value)
        kind = type(self._value)
        if self._is_pennylane:
            groups = [_pennylane_group(self._value)]
        elif groups is not self._value and (kind.__module__, kind.__name__) != ("torch.optim.sgd", "SGD"):
            raise ValueError(
                f"learning_rate is a {kind.__name__}, but only torch.optim.SGD can be represented. Pass one, "
                "run yours on pq.linearize, or watch your own loop with pq.nn.KernelMonitor."
            )
        allowed = _HARMLESS if self._settings is None else _HARMLESS | set(_SETTINGS)
        for number, group in enumerate(groups):
            for key, value in group.items():
                if key not in allowed and not isinstance(value, str) and np.any(value):
                    raise ValueError(
                        f"learning_rate has {key}={value!r}, which is not plain gradient descent. "
                        "Turn it off, or watch your own loop with pq.nn.KernelMonitor."
                    )
            if "lr" not in group:
                raise ValueError(f'Group {number} of learning_rate has no "lr". Give every group its rate.')
            _rate(group["lr"], _GROUP_RATE)
        for name, value in (self._settings or {}).items():
            if all(name in group for group in groups):
                raise ValueError(
                    f"{name}={value!r} would be ignored: learning_rate has its own. Set it there."
                )
        return list(groups)


def one_rate(value: Any, user: str) -> float:
    """Return the rate of plain descent, for a `user` whose theory has the same one for all weights."""
    rate = LearningRates(value).common
    if rate is None:
        raise TypeError(
            f"{user} takes one learning_rate for all weights, got a {type(value).__name__}. Pass a number; "
            "pq.forecast and pq.train take a rate for each group."
        )
    return rate


def _pennylane_group(optimiser: Any) -> dict[str, Any]:
    """Return the settings with which ``torch.optim.SGD`` takes the same steps."""
    kind = type(optimiser)
    # Nesterov's is left out: PennyLane's weights are not torch's, which are the look-ahead point.
    if kind not in (qp.GradientDescentOptimizer, qp.MomentumOptimizer):
        raise ValueError(
            f"learning_rate is a {kind.__name__}, but of PennyLane's only GradientDescentOptimizer "
            "and MomentumOptimizer can be represented. Pass one, or run yours on pq.linearize."
        )
    group = {"lr": positive_number(optimiser.stepsize, "learning_rate's stepsize")}
    if kind is qp.GradientDescentOptimizer:
        return group
    if optimiser.accumulation is not None:
        raise ValueError(
            "learning_rate is a MomentumOptimizer that has taken steps, whose momentum cannot be matched to "
            "the weights. Pass a new one, or call its reset()."
        )
    return group | {"momentum": optimiser.momentum}


def _only_rate(block: Block, rates: list[float]) -> float:
    if len(set(rates)) != 1:
        fault = f"the rates {sorted(set(rates))}" if rates else "no rate"
        raise ValueError(
            f"learning_rate gives {' = '.join(block.names)} {fault}. Give it one: 0 holds it fixed, "
            'and the name "" stands for all the rest.'
        )
    return rates[0]


def _rate(value: Any, name: str) -> float:
    is_zero = (isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0) and value == 0
    return 0.0 if is_zero else positive_number(value, name)
