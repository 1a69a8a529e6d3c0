"""Arrays of traced numbers, which circuits, NumPy and `qp.math` take for NumPy arrays.

A traced value reports a NumPy class and dtype, so that code which branches on them does what it does for real
input. Each operation is done as NumPy would do it, or the trace is given up. The graph remembers that, since
the circuit may catch the exception.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.support.arrays import Array, library_of, to_numpy

# By NumPy function, or by the name of a ufunc. The modules in `tracer` fill it.
NUMPY_RULES: dict[Any, Callable[..., Any]] = {}
ANY_OTHER_FUNCTION = "any other function"

BOOL, INT, FLOAT, COMPLEX = map(np.dtype, (bool, np.int64, np.float64, np.complex128))

# The `TorchRecorder` that is following real tensors just now, if any.
torch_recorder: ContextVar[Any] = ContextVar("torch_recorder", default=None)


def adopted(value: Any) -> Any:
    """Return a tensor's traced twin, or its numbers, while tensors are recorded. Leave all else as it is."""
    recorder = torch_recorder.get()
    return recorder.in_numpy(value) if recorder is not None and library_of(value) == "torch" else value


def remembering(method: Callable[..., Any]) -> Callable[..., Any]:
    """Turn any error in a method of a traced value into a failure of the trace."""

    @functools.wraps(method)
    def remembered(self: "Traced", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Untraceable:
            raise
        except Exception as error:
            if isinstance(error, IndexError) and "jax" not in self.graph.imitated:  # JAX would clamp it
                raise
            self.graph.refuse(f"the tracer cannot follow this step ({type(error).__name__}: {error})")

    return remembered


class Traced:
    """What traced scalars and arrays share."""

    __slots__ = ("graph",)
    __array_priority__ = 1000  # autograd's and SciPy's operators then defer to ours
    graph: Graph
    shape: tuple[int, ...]
    dtype: Any
    device = "cpu"

    def objects(self) -> Array:
        """Return the entries as an object array. Those of an array are shared with it."""
        raise NotImplementedError

    @remembering
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name not in NUMPY_RULES:
            self.graph.refuse(f"the tracer has no rule for np.{name}")
        result = NUMPY_RULES[name](*inputs, **options)
        if out is None:
            return result
        if isinstance(out[0], Traced) or out[0].dtype == object:
            out[0][...] = result if isinstance(out[0], Traced) else result.objects()
            return out[0]
        self.graph.note_replaced(out[0])  # ``plain += traced`` binds only one name to the result
        return result.astype(out[0].dtype)

    @remembering
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if rule := NUMPY_RULES.get(function):
            return rule(*args, **kwargs)
        return NUMPY_RULES[ANY_OTHER_FUNCTION](self.graph, function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """torch accepts an argument that has this method, and a `TorchRecorder` then takes the call."""
        graph: Graph = graph_in([args, kwargs])
        graph.refuse(f"torch's {function.__name__} is applied to NumPy arrays")

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "graph" and hasattr(self.__class__, name):
            self.graph.refuse(f"the tracer has no rule for .{name}")
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    @remembering
    def __getitem__(self, index: Any) -> Any:
        return self.like(self.objects()[nested(pinned, index)])

    def like(self, entries: Any) -> Any:
        """Return an array of `entries`, or the only entry, with this value's dtype."""
        if type(entries) is np.ndarray:
            if entries.ndim:
                return TracedArray(entries, self.dtype, self.graph)
            entries = entries[()]
        return entries if isinstance(entries, Traced) else self.dtype.type(entries)

    def copy(self, order: Any = "C") -> Any:
        return self.like(self.objects().copy(order))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __str__(self) -> str:
        # PennyLane hashes operators by the text of their weights. Code that spells out data needs its value.
        if not is_live(self):
            self.graph.refuse("the data is turned into text")
        return repr(self)

    def __format__(self, specification: str) -> str:
        return str(self)

    @remembering
    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return NUMPY_RULES[np.astype](self, dtype, copy=copy)

    @remembering
    def reshape(self, *shape: Any, order: Any = "C") -> Any:
        return self.like(self.objects().reshape(*shape, order=order))

    @remembering
    def transpose(self, *axes: Any) -> Any:
        return self.like(self.objects().transpose(*axes))

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def view(self, kind: Any = np.ndarray) -> Any:
        """Return the same memory. autograd's NumPy casts results to its own array type."""
        if not (isinstance(kind, type) and issubclass(kind, np.ndarray)):
            self.graph.refuse("an array's memory is read as another dtype")
        return self

    def tolist(self) -> Any:
        """Return Python's numbers, which have double precision whatever the dtype was."""
        if self.dtype.kind in "iu" and self.dtype != INT:
            self.graph.refuse(f"Python's integers are taken from an array of {self.dtype.name}")
        self.graph.has_python_numbers = True
        return self.astype({"b": BOOL, "f": FLOAT, "c": COMPLEX}.get(self.dtype.kind, INT)).objects().tolist()

    @remembering
    def item(self, *index: Any) -> Any:
        return self.like(self.objects().item(*index)).tolist()

    T = property(transpose)


class TracedArray(Traced):
    """Stands in for a NumPy array. Its `entries` are traced scalars of its dtype, or Python numbers."""

    __slots__ = ("dtype", "entries")
    __class__ = np.ndarray  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, entries: Array, dtype: Any, graph: Graph) -> None:
        self.entries, self.dtype, self.graph = entries, dtype, graph

    def objects(self) -> Array:
        return self.entries

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TracedArray, (self.entries, self.dtype, self.graph)

    shape = property(lambda self: self.entries.shape)
    ndim = property(lambda self: self.entries.ndim)
    size = property(lambda self: self.entries.size)
    real = property(lambda self: np.real(self))
    imag = property(lambda self: np.imag(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        entries = self.entries
        plain = [k for k, entry in enumerate(entries.flat) if not isinstance(entry, Traced)]
        if dtype is not None and np.dtype(dtype).kind != "O":
            if len(plain) < entries.size:
                subject = "weights are" if is_live(self) else "data is"
                self.graph.refuse(f"the {subject} converted to plain numbers")
            return entries.astype(dtype)
        if len(plain) == entries.size:
            return entries.astype(self.dtype)
        for k in plain if self.dtype.kind in "fc" else ():
            # ``np.sin`` calls each entry's ``sin``, which a plain number lacks.
            entries.flat[k] = NUMPY_RULES["constant"](entries.flat[k], self.dtype, self.graph)
        return entries.copy() if copy else entries

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Any]:
        return map(self.like, self.entries)

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    @remembering
    def __setitem__(self, index: Any, value: Any) -> None:
        value = NUMPY_RULES["assigned"](value, self.dtype, self.graph)
        if isinstance(index, Traced) and index.dtype == BOOL and index.shape == self.shape and not value.ndim:
            index, value = ..., np.where(index, value, self)  # a mask needs no branch for each pattern
        self.entries[nested(pinned, index)] = value.objects()[()]

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        self[...] = np.sort(self, axis)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __repr__(self) -> str:
        return repr(self.entries.tolist())


def wrap(value: Any) -> Any:
    """Turn an object array of untyped numbers into a traced array, its only entry, or a plain array."""
    if not issubclass(type(value), np.ndarray) or value.dtype != object:
        return value
    value = np.asarray(value)
    if value.ndim == 0:
        return value[()]
    traced = next((entry for entry in value.flat if isinstance(entry, Traced)), None)
    if traced is None:
        return np.array(value.tolist()).reshape(value.shape)
    is_complex = any(isinstance(entry, complex) for entry in value.flat)
    return TracedArray(value, COMPLEX if is_complex else FLOAT, traced.graph)


def objects_of(value: Any) -> Array:
    """Return any array-like as an object array of `Real`, `Complex` and Python numbers, without its dtype."""
    if isinstance(value, Traced) or isinstance(value := adopted(value), Traced):
        entries = value.objects()
        if value.dtype == FLOAT or value.dtype == COMPLEX:
            return entries
    else:
        entries = np.asarray(value if library_of(value) == "numpy" else to_numpy(value, "a constant"))
        if entries.dtype != object:
            return entries.astype(object)
    return mapped(_untyped, entries)


def _untyped(entry: Any) -> Any:
    if isinstance(entry, Traced):
        return entry.number
    return _untyped(entry.item()) if isinstance(entry, np.generic | np.ndarray) else entry


def mapped(function: Callable[..., Any], *arrays: Array) -> Array:
    """Apply `function` to the entries of broadcast object arrays. The result is always an array."""
    if len(arrays) == 1:
        return np.fromiter(map(function, arrays[0].flat), object, arrays[0].size).reshape(arrays[0].shape)
    together = np.broadcast(*arrays)
    results = itertools.starmap(function, together)
    return np.fromiter(results, object, together.size).reshape(together.shape)


def real_parts(numbers: Array) -> list[Any]:
    """Return the real and the imaginary part of each entry of an object array, in turn."""
    return [part for number in numbers.flat for part in (number.real, number.imag)]


def nodes_in(value: Any) -> list[int]:
    """Return the nodes of the real and imaginary parts of every traced entry."""
    return [part.node for part in real_parts(objects_of(value)) if isinstance(part, Traced)]


def is_live(value: Any) -> bool:
    """Whether any traced entry of `value` has a derivative."""
    return any(isinstance(part, Traced) and part.live for part in real_parts(objects_of(value)))


def present_values(value: Any, node_values: Any = None) -> Array:
    """Return the complex numbers that traced entries stand for, now or at other `node_values`."""

    def number(part: Any) -> float:
        if not isinstance(part, Traced):
            return part
        return (part.graph.values if node_values is None else node_values)[part.node]

    entries = objects_of(value)
    return np.reshape([complex(number(e.real), number(e.imag)) for e in entries.flat], entries.shape)


def graph_in(values: Any) -> Any:
    """Return the graph of the first traced value in nested containers or object arrays, or None."""
    if isinstance(values, Traced):
        return values.graph
    if isinstance(values, np.ndarray):
        values = values.ravel().tolist() if values.dtype == object else ()
    elif isinstance(values, dict):
        values = list(values.values())
    return next(filter(None, map(graph_in, values)), None) if isinstance(values, list | tuple) else None


def nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to whatever lies inside lists, tuples and dicts."""
    if type(value) is dict:
        return {key: nested(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(nested(function, item) for item in value)
    return function(value)


def pinned(value: Any) -> Any:
    """Return traced integers or booleans as plain ones. The trace holds for samples that share them."""
    return value.objects().astype(value.dtype)[()] if isinstance(value, Traced) else value


def _operator(ufunc: Any, reflected: bool = False) -> Callable[[Traced, Any], Any]:
    """Return the method for a binary operator. With a tensor as the other operand, torch does the step."""

    def method(self: Traced, other: Any) -> Any:
        is_numeric = hasattr(other, "dtype") or isinstance(other, list | tuple | int | float | complex)
        if (recorder := torch_recorder.get()) is not None and library_of(other) == "torch":
            self = recorder.tensor_of(self, other)
            python_operator = getattr(operator, f"__{_OPERATORS[ufunc]}__")
            return python_operator(other, self) if reflected else python_operator(self, other)
        if not is_numeric:
            return NotImplemented
        return self.__array_ufunc__(ufunc, "__call__", *((other, self) if reflected else (self, other)))

    return method


def _in_place(name: str) -> Callable[[TracedArray, Any], TracedArray]:
    def method(self: TracedArray, other: Any) -> TracedArray:
        self[...] = getattr(self, name)(other)
        return self

    return method


def as_method(function: Any) -> Callable[..., Any]:
    """Return a NumPy function in a form that binds to an instance."""
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


_COMPARISONS: dict[Any, str] = {np.less: "lt", np.less_equal: "le", np.greater: "gt", np.greater_equal: "ge"}
_COMPARISONS |= {np.equal: "eq", np.not_equal: "ne"}
_ARITHMETIC: dict[Any, str] = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv"}
_ARITHMETIC |= {np.power: "pow", np.floor_divide: "floordiv", np.remainder: "mod", np.matmul: "matmul"}
_ARITHMETIC |= {np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"}
_ARITHMETIC |= {np.left_shift: "lshift", np.right_shift: "rshift"}
_OPERATORS: dict[Any, str] = _COMPARISONS | _ARITHMETIC

for _ufunc, _name in _OPERATORS.items():
    setattr(Traced, f"__{_name}__", _operator(_ufunc))
    if _ufunc in _ARITHMETIC:
        setattr(Traced, f"__r{_name}__", _operator(_ufunc, reflected=True))
        setattr(TracedArray, f"__i{_name}__", _in_place(f"__{_name}__"))
for _name, _ufunc in {"neg": np.negative, "pos": np.positive, "abs": np.abs, "invert": np.invert}.items():
    setattr(Traced, f"__{_name}__", as_method(_ufunc))
for _name in (
    *("all", "any", "argmax", "argmin", "argsort", "clip", "conj", "conjugate", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "squeeze"),
    *("std", "sum", "swapaxes", "take", "trace", "var"),
):
    setattr(Traced, _name, as_method(getattr(np, _name)))
