"""Turns what ``loss=`` and ``y=`` were given into a loss of the flat outputs."""

import copy
import dataclasses
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any, Self

import autograd
import numpy as np

from pennylane_qntk.models.layout import Layout
from pennylane_qntk.models.model import Model
from pennylane_qntk.support.arrays import Array, finite_array, library_of, to_numpy
from pennylane_qntk.theory.dynamics.descent import Loss
from pennylane_qntk.training.objectives import (
    Batch,
    BinaryCrossEntropy,
    CrossEntropy,
    Objective,
    SquaredError,
)
from pennylane_qntk.training.target_shapes import without_broadcasting

SQUARED = ("sum", "mean")
NAMES = (*SQUARED, "cross_entropy", "binary_cross_entropy")

_MODULES = {
    "MSELoss": "mean",
    "CrossEntropyLoss": "cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy",
}
_DEFAULTS = {"reduction": "mean", "label_smoothing": 0, "ignore_index": -100}


def checked_loss(loss: Any) -> Any:
    """Return one of `NAMES`, or a callable. A torch module that equals a named loss gives that name."""
    if isinstance(loss, type) or not (callable(loss) or (isinstance(loss, str) and loss in NAMES)):
        raise ValueError(
            f"loss must be one of {', '.join(map(repr, NAMES))}, a function of (outputs, y), or an instance "
            f"of a torch loss, got {loss!r}."
        )
    if "torch" not in sys.modules or not isinstance(loss, sys.modules["torch"].nn.Module):
        return loss
    is_default = all(getattr(loss, name, value) == value for name, value in _DEFAULTS.items())
    if type(loss).__module__ == "torch.nn.modules.loss" and is_default and not list(loss.buffers()):
        return _MODULES.get(type(loss).__name__, loss)
    return copy.deepcopy(loss).cpu().double()


def squared_loss(loss: Any, user: str) -> Loss:
    """Return the name of a squared loss, for a `user` whose theory covers no other."""
    name: Loss = checked_loss(loss) if callable(loss) else loss
    if not isinstance(name, str) or name not in SQUARED:
        raise ValueError(
            f"{user} covers squared losses only: loss must be 'sum', 'mean' or MSELoss(), got {loss!r}. "
            "For classes, pass one-hot targets; pq.forecast and pq.train take any loss."
        )
    return name


def read_targets(model: Model, loss: Any, y: Any, order: int) -> tuple[Array | None, str]:
    """Return the targets and the array library that `objective_of` takes for a checked `loss`.

    Where circuits cost something, a user's loss is first tried on stand-ins, up to derivatives of `order`.
    """
    layout = model.layout(model.data)
    targets = _checked_targets(loss, y, layout)
    library = "torch" if "torch" in (library_of(y), library_of(model.convert(np.zeros(0)))) else "numpy"
    if callable(loss) and not model.is_free:
        outputs = layout.stand_in()
        with np.errstate(all="ignore"):
            try:
                objective = objective_of(loss, library, targets, layout, lambda: outputs)
            except ValueError as error:
                if error.__cause__ is None:  # it ran, and need not be finite at the stand-ins
                    return targets, library
                raise
            if order > 1:
                objective.curvature(outputs, outputs[:, None])
    return targets, library


def _checked_targets(loss: Any, y: Any, layout: Layout) -> Array | None:
    """Return a checked copy of `y`. A user's loss may need none."""
    if loss in SQUARED or (y is None and not callable(loss)):
        return layout.targets(y)
    if layout.is_complex:
        raise ValueError(
            f'loss={loss!r} needs real outputs, but the model\'s are complex. Use loss="sum" or "mean".'
        )
    if y is None:
        return None
    if callable(loss):
        finite_array(y, "y")
        given = to_numpy(y, "y")
        targets = given.astype(float if given.dtype.kind == "f" else given.dtype)
        return without_broadcasting(loss, targets, layout)
    targets = _class_probabilities(y, layout) if loss == "cross_entropy" else layout.targets(y)
    if (outside := targets[(targets < 0) | (targets > 1)]).size:
        raise ValueError(
            f"y holds {outside[0]}, but loss={loss!r} takes probabilities. For labels of -1 and 1, pass "
            "(y + 1) / 2."
        )
    return targets


def _class_probabilities(y: Any, layout: Layout) -> Array:
    if len(layout.shape) != 2 or layout.shape[1] < 2:
        raise ValueError(
            f'loss="cross_entropy" needs one output for each class, but the outputs have shape '
            f'{layout.shape}. For one logit, use loss="binary_cross_entropy".'
        )
    given, (samples, classes) = finite_array(y, "y"), layout.shape
    if given.size != samples or given.squeeze().ndim > 1:
        probabilities = layout.targets(y).reshape(layout.shape)
        if (wrong := np.flatnonzero(np.abs(probabilities.sum(axis=1) - 1) > 1e-5)).size:
            raise ValueError(
                f"y[{wrong[0]}] sums to {probabilities[wrong[0]].sum():g}, but probabilities of classes sum "
                "to 1. Normalise each row, or pass the class of each sample."
            )
        return probabilities.ravel()
    return one_hot(given, classes).ravel()


def one_hot(labels: Array, classes: int) -> Array:
    """Return a row for each label, with a one in the column of its class."""
    if (wrong := labels[~np.isin(labels, range(classes))]).size:
        raise ValueError(
            f"y holds {wrong[0]:g}, but the classes are 0 to {classes - 1}. Renumber the labels."
        )
    return (labels.reshape(-1, 1) == np.arange(classes)).astype(float)


def objective_of(
    loss: Any, library: str, targets: Any, layout: Layout, outputs: Callable[[], Array]
) -> Objective:
    """Bind a checked loss to its targets.

    A callable is tried on ``outputs()``, first in the user's `library`: methods such as ``std`` differ.
    """
    if not callable(loss):
        by_sample = targets.reshape(layout.shape[0], -1)
        if loss in SQUARED:
            return SquaredError(by_sample, loss)
        return CrossEntropy(by_sample) if loss == "cross_entropy" else BinaryCrossEntropy(by_sample)
    start, failures = outputs(), []
    for kind in (_TorchLoss, _AutogradLoss) if library == "torch" else (_AutogradLoss, _TorchLoss):
        try:
            objective = kind(targets, loss, layout.shape)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Output seems independent")
                at_start = np.append(objective.gradient(start), objective.value(start))
        except Exception as error:  # each library fails in its own way on the other's arrays
            failures.append(error)
            continue
        if not np.isfinite(at_start).all():
            raise ValueError("loss or its gradient is not finite at the starting outputs. Check its domain.")
        return objective
    if targets is None:
        raise TypeError(
            "loss failed with y=None. Pass the targets as y=, or write it as loss(outputs, y) and leave y "
            f"unused. The two attempts gave {failures[0]!r} and {failures[1]!r}."
        ) from failures[0]
    raise ValueError(
        f"loss could not be differentiated on outputs of shape {layout.shape} and y of shape "
        f"{targets.shape}. Write it as loss(outputs, y), returning one number, in torch or pennylane.numpy. "
        f"The two attempts gave {failures[0]!r} and {failures[1]!r}."
    ) from failures[0]


@dataclasses.dataclass(eq=False)
class _UserLoss(Objective):
    """A function `loss` of outputs in the model's `shape`, and of targets in any form or None."""

    loss: Callable[[Any, Any], Any]
    shape: tuple[int, ...]

    def of_batch(self, batch: Batch) -> Self:
        is_by_sample = np.shape(self.targets)[:1] == self.shape[:1]
        shape = (len(np.arange(self.shape[0])[batch]), *self.shape[1:])
        targets = self.targets[batch] if is_by_sample else self.targets
        return dataclasses.replace(self, targets=targets, shape=shape)


class _AutogradLoss(_UserLoss):
    def _function(self, outputs: Any) -> Any:
        return self.loss(outputs.reshape(self.shape), self.targets)

    def value(self, outputs: Array) -> float:
        return float(np.asarray(self._function(outputs)).item())

    def gradient(self, outputs: Array) -> Array:
        return np.asarray(autograd.grad(self._function)(outputs))

    def curvature(self, outputs: Array, slopes: Array) -> Array:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Output seems independent")  # a linear loss
            along, _ = autograd.make_hvp(self._function)(outputs)
            return np.array([along(column) for column in slopes.T]) @ slopes


class _TorchLoss(_UserLoss):
    @property
    def _torch(self) -> Any:
        return importlib.import_module("torch")

    def _function(self, outputs: Any) -> Any:
        targets = None if self.targets is None else self._torch.tensor(self.targets)
        return self.loss(outputs.reshape(self.shape), targets)

    def value(self, outputs: Array) -> float:
        return float(self._function(self._torch.tensor(outputs)).item())

    def gradient(self, outputs: Array) -> Array:
        with self._torch.enable_grad():
            return self._derivative(outputs, create_graph=False)[1].numpy()

    def curvature(self, outputs: Array, slopes: Array) -> Array:
        from torch.autograd import grad

        with self._torch.enable_grad():
            leaf, gradient = self._derivative(outputs, create_graph=True)
            if not gradient.requires_grad:  # a linear loss
                return np.zeros((slopes.shape[1],) * 2)
            bends = [
                grad(gradient, leaf, column, retain_graph=True, materialize_grads=True)[0].numpy(force=True)
                for column in self._torch.tensor(slopes.T)
            ]
        return np.array(bends) @ slopes

    def _derivative(self, outputs: Array, create_graph: bool) -> tuple[Any, Any]:
        leaf = self._torch.tensor(outputs, requires_grad=True)
        return leaf, self._torch.autograd.grad(self._function(leaf), leaf, create_graph=create_graph)[0]
