"""Sorts a call's arguments into data, weights and constants."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.arrays import (
    NUMPY_DOUBLE,
    Array,
    ArrayType,
    ScalarWeight,
    array_type,
    finite_array,
    library_of,
    require_concrete,
    scalar_or_array,
    to_numpy,
)
from pennylane_qntk.circuits.labels import Names, as_frame, column_names, positions_by_name, row_index

DATA_NAMES = ("inputs", "x", "X", "features", "data")
AUTO = "auto"
# Only the wording of an error depends on these.
_WEIGHT_NAMES = ("w", "weight", "weights", "params", "parameters", "theta", "thetas")

Reference = int | str


class Leaf(NamedTuple):
    """The place of one weight array in the flat weight vector, and the type in which the user holds it."""

    start: int
    shape: tuple[int, ...]
    type: ArrayType = NUMPY_DOUBLE

    def cut(self, weights: Any) -> Any:
        """Return this array's part of flat weights, which may have leading axes."""
        if not self.shape:
            return weights[self.start] if weights.ndim == 1 else weights[..., self.start]
        return weights[..., self.start : self.start + math.prod(self.shape)].reshape(
            *weights.shape[:-1], *self.shape
        )


class Data(NamedTuple):
    """A batch of samples as rows of real numbers. Complex samples alternate real and imaginary parts.

    A batch that came as a data frame keeps the names of its `columns`, and its pandas `row_index`.
    """

    rows: Array
    shape: tuple[int, ...]
    type: ArrayType
    name: str
    columns: Names | None = None
    row_index: Any = None

    @property
    def kind(self) -> str:
        return self.type.kind

    def sample(self, row: Array) -> Array:
        """Return a copy of one row in NumPy, with the shape and dtype of the user's samples."""
        row = row.view(np.complex128) if self.kind == "c" else row
        return row.astype(self.type.numpy_dtype).reshape(self.shape)[()]


NO_DATA = Data(np.empty((1, 0)), (0,), NUMPY_DOUBLE, "")


def read_data(value: Any, name: str, like: Data | None = None) -> Data:
    """Check a batch. With `like`, its samples must have that batch's shape, and its columns by name."""
    if like is NO_DATA:
        raise ValueError(f"{name} was given, but the circuit takes no data. Name its data with inputs=.")
    columns = index = None
    if type(value) is not np.ndarray:
        value = as_frame(value)
        columns, index = column_names(value), row_index(value)
    given = to_numpy(value, name)
    if like is not None and columns is not None and like.columns is not None and columns != like.columns:
        order = positions_by_name(columns, like.columns)
        if order is None:
            raise ValueError(
                f"{name} has the columns {list(columns)}, but {like.name} has {list(like.columns)}. "
                f"Give both the same columns, or pass {name}.to_numpy() to match them by position."
            )
        given, columns = given[:, order], like.columns
    if given.ndim == 0:
        raise ValueError(f"{name} must be a batch of samples, got {given.item()!r}. Put it in a list.")
    if given.size == 0:
        raise ValueError(f"{name} is empty (shape {given.shape}). Pass at least one sample.")
    shape = given.shape[1:]
    if like is not None and shape != like.shape:
        if math.prod(shape) != 1 or math.prod(like.shape) != 1:
            raise ValueError(
                f"{name} has shape {given.shape}, but each sample of {like.name} has shape {like.shape}. "
                f"Pass a batch of shape {('N', *like.shape)}."
            )
        shape = like.shape
    rows = np.ascontiguousarray(finite_array(given, name, allow_complex=True)).reshape(len(given), -1)
    return Data(rows.view(np.float64), shape, array_type(value, given), name, columns, index)


def require_same_index(data_index: Any, data_name: str, targets: Any, name: str = "y") -> None:
    """Refuse pandas targets whose index is not that of the data, which is None if it has none.

    They are not aligned, because one index may have been reset while the order was kept.
    """
    index = None if data_index is None else row_index(targets)
    if index is not None and len(index) == len(data_index) and not index.equals(data_index):
        raise ValueError(
            f"{name} and {data_name} have different indices, which begin {list(index[:5])} and "
            f"{list(data_index[:5])}. Pass {name}.loc[{data_name}.index] to pair them by label, or "
            f"{name}.to_numpy() to pair them by position."
        )


def promoted(*batches: Data) -> list[Data]:
    """Return the batches in one type that holds the numbers of all, so that their rows can be joined.

    The dtype follows NumPy's promotion, and the array library is that of the first batch.
    """
    common = batches[0].type
    if any(data.type.dtype != common.dtype for data in batches):
        common = common._replace(dtype=np.result_type(*(data.type.numpy_dtype for data in batches)).name)
    return [
        data._replace(type=common, rows=data.rows.astype(np.complex128).view(np.float64))
        if common.kind == "c" != data.kind
        else data._replace(type=common)
        for data in batches
    ]


class ArgumentNames(NamedTuple):
    """The arguments of a call, apart from the data: those that train, the rest, and those passed by name."""

    trained: list[str]
    constant: list[str]
    keywords: list[str]


class Call:
    """One call's arguments, with holes where the data and the weights go."""

    def __init__(self, slots: dict[str, Any], positional: int, data_name: str | None) -> None:
        self.slots, self.positional, self.data_name = slots, positional, data_name
        self.data = NO_DATA if data_name is None else read_data(slots[data_name], data_name)
        self.data_library = "numpy" if data_name is None else library_of(slots[data_name])
        if data_name is not None:
            slots[data_name] = None
        for name, value in slots.items():
            if value is not None and type(value) is not np.ndarray:
                _require_concrete_leaves(value, name)
        self.trained: list[str] = []
        self.originals: list[Any] = []
        self.weights = np.empty(0)

    def take_weights(self, names: Sequence[str], trains: Callable[[Any], bool]) -> None:
        """Move the leaves of these arguments for which `trains` holds into the flat weight vector."""
        arrays: list[Array] = []
        end = 0

        def take(leaf: Any, name: str) -> Any:
            nonlocal end
            if not trains(leaf):
                return leaf
            given = to_numpy(leaf, name)
            arrays.append(finite_array(given, name))
            start, end = end, end + given.size
            self.originals.append(leaf)
            if name not in self.trained[-1:]:
                self.trained.append(name)
            return Leaf(start, given.shape, array_type(leaf, given))

        for name in names:
            self.slots[name] = map_leaves(self.slots[name], lambda leaf, name=name: take(leaf, name))  # type: ignore[misc]
        if arrays:
            self.weights = np.concatenate(arrays, axis=None)
        if not len(self.weights):
            raise ValueError(
                f"None of the arguments {list(self.slots)} holds weights to train. Pass them as floating "
                "arrays, name them with argnums=, or pass inputs=None if the circuit takes no data."
            )

    @property
    def names(self) -> ArgumentNames:
        constant = [name for name in self.slots if name not in (self.data_name, *self.trained)]
        return ArgumentNames(self.trained, constant, list(self.slots)[self.positional :])

    @property
    def library(self) -> str:
        """The array library that the circuit is written for."""
        libraries = {*map(library_of, self.originals), self.data_library} - {"numpy"}
        return libraries.pop() if libraries else "numpy"

    def fill(
        self, sample: Any, weights: Any, constant: Callable[[Any], Any] = lambda value: value
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return ``(args, kwargs)`` for one sample and a flat weight vector of any array type."""

        def place(leaf: Any) -> Any:
            return leaf.cut(weights) if type(leaf) is Leaf else constant(leaf)

        return self.placed(sample, place)

    def placed(self, sample: Any, place: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return ``(args, kwargs)`` for one sample, with `place` applied to each `Leaf` and constant."""
        filled = {name: map_leaves(value, place) for name, value in self.slots.items()}
        if self.data_name is not None:
            filled[self.data_name] = sample
        items = list(filled.items())
        return [value for _, value in items[: self.positional]], dict(items[self.positional :])

    def unflatten(self, weights: Any) -> Any:
        """Give flat weights, with any leading axes, the form of the trained argument (a tuple if several)."""

        def place(leaf: Any) -> Any:
            if type(leaf) is not Leaf:
                return leaf
            return leaf.cut(weights) if leaf.shape else scalar_or_array(weights[..., leaf.start])

        trees = tuple(map_leaves(self.slots[name], place) for name in self.trained)
        return trees[0] if len(trees) == 1 else trees


class Binder:
    """Applies the rules for `inputs` and `argnums` to the calls of one function.

    With `needs_data`, as for a feature map, a lone argument is the data and not the weights.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Reference | None = AUTO,
        argnums: Reference | Sequence[Reference] | None = None,
        *,
        needs_data: bool = False,
    ) -> None:
        self.signature = inspect.signature(function)
        if isinstance(inputs, list | tuple):
            raise ValueError(
                f"inputs={inputs!r} must name one argument. Put all that varies by sample in one array, "
                "and split it inside the circuit."
            )
        self.inputs, self.needs_data = inputs, needs_data
        self.argnums = [argnums] if isinstance(argnums, int | str | np.integer) else argnums
        self._layouts: dict[Hashable, tuple[list[str], list[str], str | None]] = {}

    def bind_data(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Return a call without weights: every argument but the data is a constant."""
        pattern = (len(args), *kwargs)
        if pattern not in self._layouts:
            self._layouts[pattern] = self._layout(args, kwargs)
        positional, keywords, data_name = self._layouts[pattern]
        slots = dict(zip(positional, args, strict=True))
        for name in keywords:
            slots[name] = kwargs[name]
        return Call(slots, len(args), data_name)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = self.bind_data(args, kwargs)
        slots, data_name = call.slots, call.data_name
        if self.argnums is None:
            others = {name: value for name, value in slots.items() if name != data_name}
            lone = next(iter(others.values())) if len(others) == 1 else None
            call.take_weights(
                list(others), _is_numeric if type(lone) is np.ndarray else _default_rule(others)
            )
            return call
        names = list(slots)
        chosen = {self._resolve(reference, names, "argnums") for reference in self.argnums}
        if data_name in chosen:
            raise ValueError(
                f"argnums={self.argnums} includes the data argument {data_name!r}. "
                "Leave it out, or pass inputs=None."
            )
        call.take_weights([name for name in slots if name in chosen], _is_numeric)
        return call

    def _layout(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[str], list[str], str | None]:
        self.signature.bind(*args, **kwargs)
        parameters = self.signature.parameters
        named = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positional = [named[i] if i < len(named) else f"args[{i}]" for i in range(len(args))]
        keywords = [name for name in parameters if name in kwargs] + [
            k for k in kwargs if k not in parameters
        ]
        passed = dict(zip(positional, args, strict=True)) | {name: kwargs[name] for name in keywords}
        return positional, keywords, self.data_name(passed)

    def data_name(self, passed: dict[str, Any] | None = None) -> str | None:
        """Return the name of the argument that holds the data, or None if there is no data.

        `passed` holds one call's arguments by name. Without it, the answer comes from the signature alone.
        """
        parameters = self.signature.parameters
        if passed is None:
            passed = {name: None for name, p in parameters.items() if p.kind != p.VAR_KEYWORD}
            needed = [name for name in passed if parameters[name].default is inspect.Parameter.empty]
        else:
            needed = list(passed)
        if self.inputs is None:
            if self.needs_data:
                raise ValueError(
                    f"A kernel needs data, but inputs=None says that none of {list(passed)} holds any. "
                    "Leave inputs= out, or name the data with it."
                )
            return None
        if self.inputs != AUTO:
            return self._resolve(self.inputs, list(passed), "inputs")
        named_as_data = [name for name in passed if name in DATA_NAMES]
        if len(named_as_data) == 1 and (len(passed) > 1 or len(parameters) > 1):
            return named_as_data[0]
        if len(needed) <= 1 and len(named_as_data) <= 1:
            return next(iter(needed or passed), None) if self.needs_data else None
        hints = " or ".join(f"inputs={name!r}" for name in named_as_data or _likely_data(passed))
        raise ValueError(
            f"Cannot tell which of the arguments {list(passed)} is the data. Name it, as in {hints}"
            + ("." if self.needs_data else ", or pass inputs=None if there is none.")
            + " Only one argument can vary by sample: stack several into one array, and split it inside "
            "the circuit."
        )

    def _resolve(self, reference: Reference, names: list[str], option: str) -> str:
        if isinstance(reference, int | np.integer) and not isinstance(reference, bool):
            declared = [name for name, p in self.signature.parameters.items() if p.kind != p.VAR_POSITIONAL]
            order = declared if set(names) <= set(declared) else names
            if -len(order) <= reference < len(order) and order[reference] in names:
                return order[reference]
        elif reference in names:
            return str(reference)
        raise ValueError(
            f"{option}={reference!r} is not among the arguments passed, {names}. Name one of them."
        )


def _likely_data(passed: dict[str, Any]) -> list[str]:
    """Return the arguments that look most like a batch: unmarked arrays that are not named as weights."""

    def doubts(name: str) -> tuple[bool, bool, bool]:
        value = passed[name]
        is_marked = any(getattr(leaf, "requires_grad", False) for leaf in leaves_of(value))
        is_batch = isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))
        return not is_batch, is_marked, name.lower() in _WEIGHT_NAMES

    fewest = min(map(doubts, passed))
    return [name for name in passed if doubts(name) == fewest]


def _default_rule(arguments: dict[str, Any]) -> Callable[[Any], bool]:
    leaves = [(name, leaf) for name, value in arguments.items() for leaf in leaves_of(value)]
    if any(getattr(leaf, "requires_grad", False) for _, leaf in leaves):
        return lambda leaf: getattr(leaf, "requires_grad", False)
    kinds = {_kind(leaf): (name, leaf) for name, leaf in leaves}
    for trained, doubtful in _PRECEDENCE:
        if trained not in kinds:
            continue
        for kind in doubtful:
            if kind in kinds:
                name, leaf = kinds[kind]
                raise ValueError(
                    f"{name} holds integers ({leaf!r}), which may be weights or settings. "
                    "Convert it to floats to train it, or list the arguments that train in argnums=."
                )
        return lambda leaf, trained=trained: _kind(leaf) == trained  # type: ignore[misc]
    return lambda leaf: False


# The first kind present trains. The kinds beside it are refused, and all others are constants.
_PRECEDENCE = (
    ("float array", ("integer array",)),
    ("integer array", ("float",)),
    ("float", ("integer list", "integer")),
    ("integer list", ()),
    ("integer", ()),
)


def _require_concrete_leaves(value: Any, name: str) -> None:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _require_concrete_leaves(item, name)
    elif type(value) is not float:
        require_concrete(value, name)


def _is_numeric(leaf: Any) -> bool:
    return _kind(leaf) != "other"


def _kind(leaf: Any) -> str:
    if type(leaf) in (np.ndarray, ScalarWeight) and leaf.dtype.kind == "f":
        return "float array"
    if isinstance(leaf, float | np.floating):
        return "float"
    if isinstance(leaf, int | np.integer):
        return "other" if isinstance(leaf, bool) else "integer"
    if isinstance(leaf, np.generic) or not (isinstance(leaf, list | tuple) or hasattr(leaf, "__array__")):
        return "other"
    if library_of(leaf) == "torch":
        kind = to_numpy(leaf, "an argument").dtype.kind
    else:
        dtype = np.asarray(leaf).dtype
        kind = "f" if "float" in dtype.name else dtype.kind  # NumPy gives bfloat16 no kind
    if kind in "iu":
        return "integer list" if isinstance(leaf, list | tuple) else "integer array"
    return "float array" if kind in "fc" else "other"


def _number_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a rectangular nest of plain numbers, else None."""
    if isinstance(value, int | float | np.number):
        return ()
    if type(value) not in (list, tuple):
        return None
    shapes = set(map(_number_shape, value))
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else (len(value), *shape)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each leaf of nested containers. A rectangular list of numbers is one leaf."""
    if type(value) is np.ndarray:
        return function(value)
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple) and type(value) is not Leaf and _number_shape(value) is None:
        items = [map_leaves(item, function) for item in value]
        return getattr(value, "_make", type(value))(items)
    return function(value)


def leaves_of(value: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return iter(found)


def requiring_gradients(values: Any) -> list[Any]:
    """Return the torch tensors that require a gradient among any nested `values`."""
    return [v for v in leaves_of(values) if library_of(v) == "torch" and getattr(v, "requires_grad", False)]
