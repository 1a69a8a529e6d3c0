"""Tangent kernels as functions of two batches, for kernel methods."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from typing import Any, Self, Unpack

import numpy as np

from pennylane_qntk.engines.options import Keywords, takes_options
from pennylane_qntk.inputs.binding import AUTO, ArgumentNames
from pennylane_qntk.inputs.frames import positions_by_name
from pennylane_qntk.inputs.weights import map_leaves
from pennylane_qntk.models.building import data_place, held_arrays
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.transforming import transform
from pennylane_qntk.models.weight_batches import WeightBatches
from pennylane_qntk.results.history import History
from pennylane_qntk.support.arrays import Array, copied
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.support.checks import instance_of
from pennylane_qntk.support.pickling import dumps
from pennylane_qntk.support.progress import Progress


class TangentKernel:
    """``kernel(X, X2)``: the inner products of the gradients, shape ``(N, N2)``, as a NumPy array.

    Several outputs are summed over, which is the trace of each block of `qntk`. With shots it is unbiased.
    It keeps the weights that it was made with, and can be pickled and cloned.

    Args:
        model: A QNode written for one sample, or a torch module.
        *args: The model's other arguments, in order, leaving out the data.
        kwargs: Those that go by name.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(x, weights):
    ...     qp.RY(x[0] * weights[0], 0)
    ...     return qp.expval(qp.X(0))
    >>> pq.TangentKernel(circuit, np.zeros(1))([[1.0], [2.0]], [[3.0]])
    array([[3.],
           [6.]])
    """

    @takes_options
    def __init__(
        self, model: Any, /, *args: Any, kwargs: Mapping[str, Any] | None = None, **options: Unpack[Keywords]
    ) -> None:
        self.model, self._options = model, options
        self._transformed = transform(model, self._kernel, options)
        self._keep_arguments(args, kwargs or {}, copied)  # an optimiser may change the arrays in place
        self._position, self._data_name = data_place(model, options.get("inputs", AUTO))
        self._constants, held = held_arrays(model, trained=False), held_arrays(model, trained=True)
        # For each array of weights, its values at every point that the mean runs over: by name if the model
        # holds them, else in the order of their `_paths` in the trained arguments.
        points = {name: array[None] for name, array in held.items()}
        self._points: dict[str, Array] | list[Array] | None = points or None
        self._paths: list[tuple[Any, ...]] | None = None

    def _keep_arguments(self, args: Any, kwargs: Any, change: Callable[[Any], Any]) -> None:
        self._args = tuple(map_leaves(value, change) for value in args)
        self._kwargs = map_leaves(dict(kwargs), change)

    def __call__(self, X: Any, X2: Any = None) -> Array:
        now = held_arrays(self.model, trained=False)
        for name, before in self._constants.items():
            if name not in now or now[name].tobytes() != before.tobytes():
                raise ValueError(
                    f"The module's buffer or frozen parameter {name} has changed since the kernel was made. "
                    "Make the kernel again, or make it from a copy of the module."
                )
        args, kwargs = list(self._args), dict(self._kwargs)
        if self._position <= len(args):
            args.insert(self._position, X)
        else:
            kwargs[self._data_name] = X
        return self._transformed(*args, **kwargs, _other=X2)

    def _kernel(self, model: Model, *, _other: Any = None) -> Array:
        data, points = model.data, self._flat_points(model)
        other = data if _other is None else model.read_batch(_other, "X2")
        is_square = other.type.dtype == data.type.dtype and np.array_equal(other.rows, data.rows)
        model.require_room(2 * data.samples * other.samples, f"A {data.samples} x {other.samples} kernel")
        runs = len(points) * (model.measurement_runs if is_square else 1)
        model.require_budget((data, "jacobian", runs), (other, "jacobian", runs * (not is_square)))
        total = np.zeros((data.samples, other.samples))
        batches = [WeightBatches(model, each) for each in (data, other)]
        extra = 0 if is_square else 2 * model.layout(other).rows * points.shape[1]
        with Progress(len(points), model.progress, "draw") as progress:
            for chunk in batches[0].chunks(points, progress, extra):
                if is_square:
                    jacobians, bias = batches[0].jacobians_and_bias(chunk)
                    left = right = _features(jacobians, data.samples)
                    if bias is not None:
                        total[np.diag_indices(data.samples)] -= np.einsum("snaa->n", bias)
                else:  # two batches have independent shots, and so no bias
                    left, right = map(_features, (each.jacobians(chunk)[1] for each in batches), total.shape)
                total += inner_products(left, right)
        total /= len(points)
        return total

    def _flat_points(self, model: Model) -> Array:
        """Return the flat weights at every point. Arrays go by their keys, whose order may have changed."""
        if self._points is None:
            return model.weights[None]
        tree, points, paths = model.tree, self._points, self._paths
        if isinstance(points, dict):
            points, paths = list(points.values()), [(name,) for name in points]
        order = range(len(points)) if paths is None else positions_by_name(paths, tree.paths)
        fix = "Make the kernel from the model, the arguments and the argnums= that gave those weights."
        if order is None:
            raise ValueError(
                f"Its history holds weights at {paths}, but the model trains {tree.paths}. {fix}"
            )
        shapes, expected = [points[k].shape[1:] for k in order], [block.shape for block in tree.blocks]
        if shapes != expected:
            raise ValueError(
                f"The kernel holds weights of shapes {shapes}, but the model trains {expected}. {fix}"
            )
        return np.hstack([points[k].reshape(len(points[k]), -1) for k in order], dtype=float)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return itself. Nothing in it changes, so scikit-learn's clones share its traces and device."""
        return self

    def __getstate__(self) -> bytes:
        return dumps({name: value for name, value in vars(self).items() if name != "_transformed"})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
        if "_paths" not in vars(self):  # the first format, in which NumPy scalars stand for weights
            self._paths = None
            self._keep_arguments(self._args, self._kwargs, _scalar_as_array)
        self._transformed = transform(self.model, self._kernel, self._options)

    def __repr__(self) -> str:
        name = getattr(self.model, "__name__", type(self.model).__name__)
        return f"<{type(self).__name__} of {name}>"


class PathKernel(TangentKernel):
    """The mean of the `TangentKernel` over the recorded steps of a training run.

    Each record counts once and costs one Jacobian, so train with ``stride=`` to make it cheaper. Every
    weight counts alike, whatever its learning rate was.

    Args:
        model: The QNode or module that was trained.
        history: Its `History`, from `train` or a monitor.
        *args: As in `TangentKernel`. A QNode needs them only if some of its arguments did not train.
        kwargs: Likewise.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(x, weights):
    ...     qp.RY(x[0] + weights[0], 0)
    ...     return qp.expval(qp.X(0))
    >>> history = pq.train(circuit, learning_rate=0.5, steps=20)([[0.0]], np.zeros(1), y=[0.5])
    >>> pq.PathKernel(circuit, history)([[0.0], [1.0]]).shape
    (2, 2)
    """

    _arguments: ArgumentNames | None = None

    @takes_options
    def __init__(
        self,
        model: Any,
        history: History,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        instance_of(history, "history", History, "Record one with pq.train")
        super().__init__(model, *args, kwargs=kwargs, **options)
        form, is_held = history.view.tree, self._points is not None
        if is_held and not isinstance(form.structure, dict):
            raise ValueError("history is that of a QNode, but the model is a module. Pass its own history.")
        recorded = np.array([record.weights for record in history.records])
        self._points, self._paths = [block.cut(recorded) for block in form.blocks], form.paths
        self._arguments = history.arguments
        if not (is_held or args or kwargs):
            start = form.unflatten(recorded[0])
            names = history.arguments or _only_possible_names(model, self._data_name)
            _require_same_arguments(names, names._replace(constant=[]))
            is_several = len(names.trained) > 1 and isinstance(start, tuple)
            values = dict(zip(names.trained, start if is_several else (start,), strict=False))
            self._kwargs = {name: values.pop(name) for name in names.keywords if name in values}
            self._args = tuple(values.values())

    def _flat_points(self, model: Model) -> Array:
        if self._arguments is not None and (names := model.argument_names) is not None:
            _require_same_arguments(self._arguments, names)
        return super()._flat_points(model)


def _only_possible_names(qnode: Any, data_name: str) -> ArgumentNames:
    """Return the arguments of a run whose history does not name them, if the signature leaves no choice."""
    others = [p for p in inspect.signature(qnode.func).parameters.values() if p.name != data_name]
    if len(others) > 1 and any(p.default is not p.empty for p in others):
        raise ValueError(
            "history does not say which of the circuit's optional arguments the run had. Pass the run's "
            "arguments after it, leaving out the data."
        )
    return ArgumentNames([p.name for p in others], [], [p.name for p in others if p.kind is p.KEYWORD_ONLY])


def _require_same_arguments(run: ArgumentNames, given: ArgumentNames) -> None:
    if run.trained != given.trained or not set(run.constant) <= set(given.constant):
        raise ValueError(
            f"The run trained {run.trained} with the constants {run.constant}, but the kernel would train "
            f"{given.trained} with {given.constant}. Pass the run's arguments after the history, in order or "
            "in kwargs={...}, leaving out the data, and its argnums= if it had any."
        )


def _features(jacobians: Array, samples: int) -> Array:
    """Return one row for each sample, with all points, outputs and weights along it."""
    return jacobians.reshape(len(jacobians), samples, -1).swapaxes(0, 1).reshape(samples, -1)


def _scalar_as_array(leaf: Any) -> Any:
    return np.array(leaf) if isinstance(leaf, np.floating) else leaf
