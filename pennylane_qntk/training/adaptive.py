"""Optimisers that scale each weight's step by the size of its past gradients."""

import dataclasses
from typing import ClassVar

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.training.optimizers import Optimizer

# An array with one entry for each weight, under each of torch's names.
ByName = dict[str, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Adaptive(Optimizer):
    """A rule of torch's, with its `settings` and its `start`ing state for each weight.

    PennyLane's rules put ``eps`` elsewhere, which `as_pennylane` follows.
    """

    DEFAULTS: ClassVar[dict[str, float]]
    STATE: ClassVar[tuple[str, ...]]

    settings: ByName
    start: ByName
    as_pennylane: bool = False

    @property
    def largest_rate(self) -> float:
        return float(self.settings["lr"].max())

    def init(self, weights: Array) -> ByName:
        return self.start

    def _root(self, squares: Array) -> Array:
        eps = self.settings["eps"]
        return np.sqrt(squares + eps) if self.as_pennylane else np.sqrt(squares) + eps


class Adam(Adaptive):
    """``torch.optim.Adam``, and with ``decoupled_weight_decay`` ``AdamW``."""

    DEFAULTS: ClassVar = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8} | dict.fromkeys(
        ("weight_decay", "decoupled_weight_decay", "amsgrad"), 0.0
    )
    STATE = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def step(self, weights: Array, gradient: Array, state: ByName) -> tuple[Array, ByName]:
        rate, beta1, beta2, eps, decay, is_decoupled, amsgrad = map(self.settings.__getitem__, Adam.DEFAULTS)
        gradient = gradient + (1 - is_decoupled) * decay * weights
        step = state["step"] + 1
        mean = beta1 * state["exp_avg"] + (1 - beta1) * gradient
        square = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient**2
        largest = np.maximum(amsgrad * state["max_exp_avg_sq"], square)
        root, correction = np.sqrt(largest), np.sqrt(1 - beta2**step)
        size = (root + eps) / correction if self.as_pennylane else root / correction + eps
        weights = weights * (1 - is_decoupled * rate * decay) - rate / (1 - beta1**step) * mean / size
        return weights, dict(zip(self.STATE, (step, mean, square, largest), strict=True))


class AdamW(Adam):
    """``torch.optim.AdamW``, whose decay shrinks the weights apart from the gradient."""

    DEFAULTS: ClassVar = Adam.DEFAULTS | {"weight_decay": 1e-2, "decoupled_weight_decay": 1.0}


class RMSprop(Adaptive):
    """``torch.optim.RMSprop``."""

    DEFAULTS: ClassVar = {
        "lr": 1e-2,
        "alpha": 0.99,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "momentum": 0.0,
        "centered": 0.0,
    }
    STATE = ("square_avg", "grad_avg", "momentum_buffer")

    def step(self, weights: Array, gradient: Array, state: ByName) -> tuple[Array, ByName]:
        rate, alpha, _, decay, momentum, is_centred = map(self.settings.__getitem__, self.DEFAULTS)
        gradient = gradient + decay * weights
        square = alpha * state["square_avg"] + (1 - alpha) * gradient**2
        mean = alpha * state["grad_avg"] + (1 - alpha) * gradient
        velocity = momentum * state["momentum_buffer"] + gradient / self._root(square - is_centred * mean**2)
        return weights - rate * velocity, dict(zip(self.STATE, (square, mean, velocity), strict=True))


class Adagrad(Adaptive):
    """``torch.optim.Adagrad``."""

    DEFAULTS: ClassVar = {"lr": 1e-2, "lr_decay": 0.0, "eps": 1e-10, "weight_decay": 0.0}
    STATE = ("step", "sum")

    def step(self, weights: Array, gradient: Array, state: ByName) -> tuple[Array, ByName]:
        rate, slowing, _, decay = map(self.settings.__getitem__, self.DEFAULTS)
        gradient = gradient + decay * weights
        total = state["sum"] + gradient**2
        weights = weights - rate / (1 + state["step"] * slowing) * gradient / self._root(total)
        return weights, {"step": state["step"] + 1, "sum": total}
