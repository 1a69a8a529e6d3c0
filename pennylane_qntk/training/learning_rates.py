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
_SETTINGS = {"momentum": 0.0, "nesterov": False, "weight_decay": 0.0}


# A rate, "lr", with any further settings, in the form of torch's parameter groups.
Group = Mapping[str, Any]


class LearningRates:
    """Reads ``learning_rate=`` as parameter groups. It does so at each call, so that a scheduler is seen.

    `settings` holds momentum, nesterov and weight_decay, or None for each that is left to the
    optimiser. Without it, they are refused.
    """

    def __init__(self, value: Any, settings: Mapping[str, Any] | None = None) -> None:
        self._allowed = _HARMLESS if settings is None else _HARMLESS | set(_SETTINGS)
        self._settings = {name: given for name, given in (settings or {}).items() if given is not None}
        if isinstance(value, Mapping):
            value = {name: _rate(rate, f"learning_rate[{name!r}]") for name, rate in value.items()}
        elif isinstance(value, list | tuple) and value and all(isinstance(g, Mapping) for g in value):
            # "params" is often a generator, which could be read only once.
            value = [{**group, "params": members_of(group.get("params", ()))} for group in value]
        elif not (hasattr(value, "param_groups") or is_pennylane(value)):
            value = positive_number(value, "learning_rate")
        self._value, self._is_common = value, isinstance(value, float) or is_pennylane(value)
        for group in self._groups():
            self._settings_of(group)

    @property
    def common(self) -> float | None:
        """The rate, if it is one number for all weights."""
        return self._groups()[0]["lr"] if self._is_common else None

    def of_columns(self, tree: WeightTree) -> Array:
        """Return the rate of each weight."""
        return rates_of_columns(self._groups_by_block(tree), tree, "learning_rate")

    def optimizer(self, tree: WeightTree) -> SGD:
        """Return the optimiser for these weights, with the momentum that the user's has gathered."""
        size, state = tree.blocks[-1].columns.stop, getattr(self._value, "state", {})
        momentum, nesterov, decay, velocity = (np.zeros(size, kind) for kind in (float, bool, float, float))
        for block, group in zip(tree.blocks, self._groups_by_block(tree), strict=True):
            columns, settings = block.columns, self._settings_of(group)
            momentum[columns], nesterov[columns], decay[columns] = settings
            if group and state and settings[0]:
                buffer = state.get(block.original, {}).get("momentum_buffer")
                velocity[columns] = 0 if buffer is None else finite_array(buffer, "momentum_buffer").ravel()
        return SGD(self.common or self.of_columns(tree), momentum, nesterov, decay, np.zeros(size), velocity)

    def _settings_of(self, group: Group) -> tuple[float, bool, float]:
        """Return a group's checked momentum, nesterov and weight decay."""
        settings = {**_SETTINGS, **self._settings, **group}
        momentum, decay = (magnitude(settings[name], name) for name in ("momentum", "weight_decay"))
        one_of(settings["nesterov"], "nesterov", (False, True))
        if momentum >= 1:
            raise ValueError(f"momentum={momentum} never lets the weights come to rest. Choose one below 1.")
        if group and settings["nesterov"] and not momentum:
            raise ValueError("nesterov=True needs a momentum above zero. Pass momentum= too.")
        if momentum and settings.get("dampening"):
            raise ValueError(
                f"learning_rate has dampening={settings['dampening']!r}, which is not supported. Set it to 0."
            )
        return momentum, bool(settings["nesterov"]), decay

    def _groups_by_block(self, tree: WeightTree) -> list[Group]:
        """Return each block's group. One that the optimiser was not given has an empty one, and stays put."""
        blocks = tree.blocks
        if self._is_common:
            return self._groups() * len(blocks)
        if isinstance(self._value, dict):
            rates = map(_only_rate, blocks, tree.look_up(self._value, "learning_rate"))
            return [{"lr": rate} for rate in rates]
        return groups_of_blocks(self._groups(), blocks)

    def _groups(self) -> list[Group]:
        """Return the groups as they are now, checked."""
        groups = _as_groups(self._value)
        for number, group in enumerate(groups):
            for key, value in group.items():
                if key not in self._allowed and not isinstance(value, str) and np.any(value):
                    raise ValueError(
                        f"learning_rate has {key}={value!r}, which is not plain gradient descent. "
                        "Turn it off, or watch your own loop with pq.nn.KernelMonitor."
                    )
            if "lr" not in group:
                raise ValueError(f'Group {number} of learning_rate has no "lr". Give every group its rate.')
        for name, value in self._settings.items():
            if groups and all(name in group for group in groups):
                raise ValueError(
                    f"{name}={value!r} would be ignored: learning_rate has its own. Set it there."
                )
        return [{**group, "lr": _rate(group["lr"], 'learning_rate\'s "lr"')} for group in groups]


def groups_of_blocks(groups: Sequence[Group], blocks: Sequence[Block]) -> list[Group]:
    """Return the group that lists each block's tensor, or an empty one if none does."""
    pairs = [(id(tensor), group) for group in groups for tensor in group["params"]]
    owners = dict(pairs)
    if len(owners) < len(pairs) or len({id(block.original) for block in blocks}) < len(blocks):
        raise ValueError(
            "A tensor appears twice in the optimiser's groups or in the arguments. Pass each once."
        )
    return [owners.get(id(block.original), {}) for block in blocks]


def rates_of_columns(groups: Sequence[Group], tree: WeightTree, option: str) -> Array:
    """Return the rate of each weight from each block's group. `option` names the groups in an error."""
    rates = [float(group.get("lr", 0.0)) for group in groups]
    if not any(rates):
        raise ValueError(
            f"{option} gives none of the weights {tree.names} a rate above zero. "
            "If it is an optimiser, build it on this model's parameters."
        )
    return np.repeat(rates, [block.size for block in tree.blocks])


def one_rate(value: Any, user: str) -> float:
    """Return the rate of plain descent, for a `user` whose theory has the same one for all weights."""
    rate = LearningRates(value).common
    if rate is None:
        raise TypeError(
            f"{user} takes one learning_rate for all weights, got a {type(value).__name__}. Pass a number; "
            "pq.forecast and pq.train take a rate for each group."
        )
    return rate


def _as_groups(value: Any) -> Sequence[Group]:
    if isinstance(value, list):
        return value
    if isinstance(value, float | dict):
        return [{"lr": rate} for rate in (value.values() if isinstance(value, dict) else [value])]
    if is_pennylane(value):
        return [_pennylane_group(value)]
    kind = type(value)
    if (kind.__module__, kind.__name__) != ("torch.optim.sgd", "SGD"):
        raise ValueError(
            f"learning_rate is a {kind.__name__}, but only torch.optim.SGD can be represented. Pass one, "
            "give yours to pq.train as optimizer=, or run it on pq.linearize."
        )
    return value.param_groups


def is_pennylane(value: Any) -> bool:
    """Whether `value` is one of PennyLane's optimisers, or derives from one."""
    return any(kind.__module__.startswith("pennylane.optimize") for kind in type(value).__mro__)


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
