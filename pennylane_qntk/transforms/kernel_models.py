"""Tangent kernels as functions of two batches, for kernel methods."""

import inspect
import pickle
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pennylane as qp

from pennylane_qntk.arrays import Array, copied, to_numpy
from pennylane_qntk.blas import inner_products
from pennylane_qntk.circuits.arguments import AUTO, ArgumentNames, Binder, map_leaves
from pennylane_qntk.circuits.labels import positions_by_name
from pennylane_qntk.engines.memory import require
from pennylane_qntk.engines.pickling import dumps
from pennylane_qntk.results.history import History
from pennylane_qntk.results.structure import Place, leaves_by_path, mapped, structure_of
from pennylane_qntk.transforms.dispatch import apply
from pennylane_qntk.transforms.problem import Problem
from pennylane_qntk.transforms.weight_batches import WeightBatches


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

    def __init__(
        self, model: Any, /, *args: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        self.model, self._options = model, options
        self._transformed = apply(model, self._kernel, ("_other",), options)
        # An optimiser may go on to change the arrays in place.
        self._args, self._kwargs = mapped(args, copied), mapped(dict(kwargs or {}), copied)
        # For each array of weights, its values at every point that the mean runs over.
        self._points: dict[str, Array] | list[Array] | None = None
        # Where each array of a QNode's `_points` lies in the trained arguments.
        self._paths: list[tuple[Any, ...]] | None = None
        self._position, self._data_name, self._constants = 0, "", {}
        if isinstance(model, qp.QNode):
            self._position, self._data_name = _data_slot(model, options.get("inputs", AUTO))
        else:
            self._constants = _constants_of(model)
            self._points = {
                name: to_numpy(value, name)[None].copy()
                for name, value in model.named_parameters()
                if value.requires_grad
            }

    def __call__(self, X: Any, X2: Any = None) -> Array:
        if not isinstance(self.model, qp.QNode):
            self._require_same_constants()
        args, kwargs = list(self._args), dict(self._kwargs)
        if self._position <= len(args):
            args.insert(self._position, X)
        else:
            kwargs[self._data_name] = X
        return self._transformed(*args, **kwargs, _other=X2)

    def _kernel(self, problem: Problem, _other: Any) -> Array:
        data, points, batches = problem.data, self._flat_points(problem), WeightBatches(problem)
        other = data if _other is None else problem.other_data(_other, "X2")
        is_square = other.type.dtype == data.type.dtype and np.array_equal(other.rows, data.rows)
        shape = len(data.rows), len(other.rows)
        what = f"A {shape[0]} x {shape[1]} kernel"
        require(16 * shape[0] * shape[1], problem.model.max_memory, what, "Pass fewer samples")
        runs = len(points) * (problem.model.measurement_runs if is_square else 1)
        problem.require_budget((data, 1, runs), (None if is_square else other, 1, runs))
        total = np.zeros(shape)
        second = 0 if is_square else 2 * problem.layout(other).rows * points.shape[1]
        for chunk in batches.chunks(points, data, second):
            if is_square:
                jacobians, bias = batches.jacobians_and_bias(data, chunk)
                left = right = _features(jacobians, shape[0])
                if bias is not None:
                    total[np.diag_indices(shape[0])] -= np.einsum("snaa->n", bias)
            else:  # two batches have independent shots, and so no bias
                left, right = (_features(batches.jacobians(b, chunk)[1], len(b.rows)) for b in (data, other))
            total += inner_products(left, right)
        total /= len(points)
        return total

    def _flat_points(self, problem: Problem) -> Array:
        if self._points is None:
            return problem.weights[None]
        blocks, points = problem.blocks(), self._points
        expected: Any = [tuple(np.shape(block.original)) for block in blocks]
        if isinstance(points, dict):
            expected = {block.names[0]: shape for block, shape in zip(blocks, expected, strict=True)}
            found: Any = {name: values.shape[1:] for name, values in points.items()}
        else:
            points = self._in_order_of_columns(points, problem)
            found = [values.shape[1:] for values in points]
        if found != expected:
            raise ValueError(
                f"The kernel holds weights of shapes {found}, but the model trains {expected}. Make it from "
                "the model, the arguments and the argnums= that gave those weights."
            )
        arrays = [points[name] for name in expected] if isinstance(points, dict) else points
        return np.hstack([values.reshape(len(values), -1) for values in arrays], dtype=float)

    def _in_order_of_columns(self, points: list[Array], problem: Problem) -> list[Array]:
        """Match the arrays by their keys, as a dict may be in another order than it was in training."""
        if self._paths is None:
            return points
        structure = structure_of(problem.view(None).unflatten, len(problem.weights))
        paths = [path for path, leaf in leaves_by_path(structure) if isinstance(leaf, Place)]
        order = positions_by_name(self._paths, paths)
        if order is None:
            raise ValueError(
                f"The history holds weights at {self._paths}, but the model trains {paths}. Make the kernel "
                "from the model, the arguments and the argnums= that gave those weights."
            )
        return [points[place] for place in order]

    def _require_same_constants(self) -> None:
        now = _constants_of(self.model)
        for name, before in self._constants.items():
            if name not in now or now[name].tobytes() != before.tobytes():
                raise ValueError(
                    f"The module's buffer or frozen parameter {name} has changed since the kernel was made. "
                    "Make the kernel again, or make it from a copy of the module."
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Nothing in it changes, so scikit-learn's clones share it, its traces and its device."""
        return self

    def __getstate__(self) -> bytes:
        return dumps({name: value for name, value in vars(self).items() if name != "_transformed"})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
        if "_paths" not in vars(self):  # the first format, in which NumPy scalars stand for weights
            self._paths = None
            self._args, self._kwargs = (
                tuple(map_leaves(value, _scalar_as_array) for value in self._args),
                map_leaves(self._kwargs, _scalar_as_array),
            )
        self._transformed = apply(self.model, self._kernel, ("_other",), self._options)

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

    def __init__(
        self,
        model: Any,
        history: History,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(history, History):
            raise TypeError(
                f"history must be a History, got {type(history).__name__}. Record one with pq.train."
            )
        super().__init__(model, *args, kwargs=kwargs, **options)
        tree = history.weights
        if not isinstance(model, qp.QNode):
            if not isinstance(tree, dict):
                raise ValueError(
                    "history is that of a QNode, but the model is a module. Pass its own history."
                )
            self._points = {name: to_numpy(values, name).copy() for name, values in tree.items()}
            return
        structure = structure_of(history.view.unflatten, len(history.records[0].weights))
        self._paths = [path for path, leaf in leaves_by_path(structure) if isinstance(leaf, Place)]
        recorded, self._arguments = dict(leaves_by_path(tree)), history.arguments
        self._points = [to_numpy(recorded[path], "history").copy() for path in self._paths]
        if not args and not kwargs:
            points = iter(self._points)
            start = mapped(structure, lambda leaf: np.array(next(points)[0]) if type(leaf) is Place else leaf)
            names = history.arguments or _only_possible_names(model, self._data_name)
            _require_same_arguments(names, names._replace(constant=[]))
            is_several = len(names.trained) > 1 and isinstance(start, tuple)
            values = dict(zip(names.trained, start if is_several else (start,), strict=False))
            self._kwargs = {name: values.pop(name) for name in names.keywords if name in values}
            self._args = tuple(values.values())

    def _flat_points(self, problem: Problem) -> Array:
        if self._arguments is not None and (names := problem.argument_names) is not None:
            _require_same_arguments(self._arguments, names)
        return super()._flat_points(problem)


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


def _data_slot(qnode: Any, inputs: Any) -> tuple[int, str]:
    """Return the position and the name of the data argument."""
    binder = Binder(qnode.func, inputs, needs_data=True)
    parameters, name = binder.signature.parameters, binder.data_name()
    if name is None:
        raise ValueError("A kernel needs data, but the circuit takes no arguments. Give it one for the data.")
    is_keyword = parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    return sys.maxsize if is_keyword else list(parameters).index(name), name


def _scalar_as_array(leaf: Any) -> Any:
    return np.array(leaf) if isinstance(leaf, np.floating) else leaf


def _constants_of(module: Any) -> dict[str, Array]:
    frozen = [(name, value) for name, value in module.named_parameters() if not value.requires_grad]
    return {name: to_numpy(value, name).copy() for name, value in [*frozen, *module.named_buffers()]}
