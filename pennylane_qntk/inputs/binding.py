"""Sorts a call's arguments into data, weights and constants."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.inputs.data import NO_DATA, Data, read_data
from pennylane_qntk.inputs.weights import Block, WeightTree, leaves_of, map_leaves
from pennylane_qntk.support.arrays import (
    Array,
    ScalarWeight,
    array_type,
    finite_array,
    library_of,
    require_concrete,
    to_numpy,
)

DATA_NAMES = ("inputs", "x", "X", "features", "data")
AUTO = "auto"
# Only the wording of an error depends on these.
_WEIGHT_NAMES = ("w", "weight", "weights", "params", "parameters", "theta", "thetas")

Reference = int | str


class ArgumentNames(NamedTuple):
    """The arguments of a call, apart from the data: those that train, the rest, and those passed by name."""

    trained: list[str]
    constant: list[str]
    keywords: list[str]


class Call(NamedTuple):
    """One call of a circuit, sorted into data, weights and constants.

    Attributes:
        slots: The arguments by name, with a `Block` for each array of weights and None for the data.
        positional: How many of them are passed by position.
        weights: The values of all `blocks`, flat.
    """

    slots: dict[str, Any]
    positional: int
    data_name: str | None
    data: Data
    weights: Array = np.empty(0)
    blocks: Sequence[Block] = ()

    @property
    def trained(self) -> list[str]:
        """The names of the arguments that hold weights."""
        return list(dict.fromkeys(block.names[0] for block in self.blocks))

    @property
    def tree(self) -> WeightTree:
        """The form of the argument that trains, or of a tuple of them if there are several."""
        trees = tuple(self.slots[name] for name in self.trained)
        return WeightTree(trees[0] if len(trees) == 1 else trees, list(self.blocks))

    @property
    def names(self) -> ArgumentNames:
        constant = [name for name in self.slots if name not in (self.data_name, *self.trained)]
        return ArgumentNames(self.trained, constant, list(self.slots)[self.positional :])

    @property
    def library(self) -> str:
        """The array library that the circuit is written for."""
        types = [*(block.type for block in self.blocks), self.data.type]
        libraries = [*(held.library for held in types), *map(library_of, self.slots.values())]
        return next((library for library in libraries if library in ("torch", "jax")), "numpy")

    def placed(self, sample: Any, place: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return ``(args, kwargs)`` for one sample, with `place` applied to each `Block` and constant."""
        filled = {name: map_leaves(value, place) for name, value in self.slots.items()}
        if self.data_name is not None:
            filled[self.data_name] = sample
        items = list(filled.items())
        return [value for _, value in items[: self.positional]], dict(items[self.positional :])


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
        data = NO_DATA
        if data_name is not None:
            data, slots[data_name] = read_data(slots[data_name], data_name), None
        for name, value in slots.items():
            if value is not None and type(value) is not np.ndarray:
                for leaf in leaves_of(value):
                    require_concrete(leaf, name)
        return Call(slots, len(args), data_name, data)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Return the call with its weights moved into one flat vector."""
        call = self.bind_data(args, kwargs)
        slots, data_name = call.slots, call.data_name
        if self.argnums is None:
            others = {name: value for name, value in slots.items() if name != data_name}
            lone = next(iter(others.values())) if len(others) == 1 else None
            trains = _is_numeric if type(lone) is np.ndarray else _default_rule(others)
            return _with_weights(call, list(others), trains)
        chosen = {self._resolve(reference, list(slots), "argnums") for reference in self.argnums}
        if data_name in chosen:
            raise ValueError(
                f"argnums={self.argnums} includes the data argument {data_name!r}. "
                "Leave it out, or pass inputs=None."
            )
        return _with_weights(call, [name for name in slots if name in chosen], _is_numeric)

    def _layout(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[str], list[str], str | None]:
        """Return the names of a call's positional arguments, of its keywords, and of its data."""
        self.signature.bind(*args, **kwargs)
        parameters = self.signature.parameters
        named = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positional = [named[i] if i < len(named) else f"args[{i}]" for i in range(len(args))]
        keywords = [name for name in {**parameters, **kwargs} if name in kwargs]  # the declared ones first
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
        or_none = "" if self.needs_data else ", or pass inputs=None if there is none"
        raise ValueError(
            f"Cannot tell which of the arguments {list(passed)} is the data. Name it, as in {hints}{or_none}."
            " Only one argument can vary by sample: stack several into one array, and split it inside "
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


def _with_weights(call: Call, names: Sequence[str], trains: Callable[[Any], bool]) -> Call:
    """Make a `Block` of each leaf of these arguments for which `trains` holds."""
    slots, arrays, blocks, end = call.slots, list[Array](), list[Block](), 0

    def as_block(leaf: Any) -> Any:
        nonlocal end
        if not trains(leaf):
            return leaf
        given = to_numpy(leaf, name)
        arrays.append(finite_array(given, name))
        blocks.append(Block(end, given.shape, array_type(leaf, given), (name,), leaf))
        end += given.size
        return blocks[-1]

    for name in names:
        slots[name] = map_leaves(slots[name], as_block)
    if not end:
        raise ValueError(
            f"None of the arguments {list(slots)} holds weights to train. Pass them as floating "
            "arrays, name them with argnums=, or pass inputs=None if the circuit takes no data."
        )
    return Call(slots, call.positional, call.data_name, call.data, np.concatenate(arrays, axis=None), blocks)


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
    """Return the test for whether a leaf trains, in a call without ``argnums``."""
    leaves = [(name, leaf) for name, value in arguments.items() for leaf in leaves_of(value)]
    if any(getattr(leaf, "requires_grad", False) for _, leaf in leaves):
        return lambda leaf: getattr(leaf, "requires_grad", False)
    kinds = {_kind(leaf): (name, leaf) for name, leaf in leaves}
    trained = next((kind for kind in _PRECEDENCE if kind in kinds), "")
    for kind in _PRECEDENCE.get(trained, ()):
        if kind in kinds:
            name, leaf = kinds[kind]
            raise ValueError(
                f"{name} holds integers ({leaf!r}), which may be weights or settings. "
                "Convert it to floats to train it, or list the arguments that train in argnums=."
            )
    return lambda leaf: _kind(leaf) == trained


# The first kind present trains. The kinds beside it are refused, and all others are constants.
_PRECEDENCE = {
    "float array": ["integer array"],
    "integer array": ["float"],
    "float": ["integer list", "integer"],
    "integer list": [],
    "integer": [],
}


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
