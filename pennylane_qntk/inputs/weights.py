"""Weights as the user holds them, in nested containers, and as the one flat vector that models take."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pennylane_qntk.support.arrays import NUMPY_DOUBLE, ArrayType, library_of, scalar_or_array

Path = tuple[Any, ...]


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    """One array of weights, and its place in the flat vector.

    Attributes:
        start: Its first column.
        type: The library and dtype in which the user holds it.
        names: Its argument's name, or every name that it has in a module.
        original: The user's own object, if there is one.
        is_quantum: Whether it is an argument of a circuit.
    """

    start: int
    shape: tuple[int, ...]
    type: ArrayType = NUMPY_DOUBLE
    names: tuple[str, ...] = ()
    original: Any = None
    is_quantum: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.size)

    def cut(self, weights: Any) -> Any:
        """Return this array's part of flat `weights` of any library, which may have leading axes."""
        if not self.shape:
            return weights[self.start] if weights.ndim == 1 else weights[..., self.start]
        return weights[..., self.columns].reshape(*weights.shape[:-1], *self.shape)

    def is_named(self, name: str) -> bool:
        """Whether `name` is this array's or that of a submodule that holds it. ``""`` names all."""
        return not name or any(f"{full}.".startswith(f"{name}.") for full in self.names)


class WeightTree:
    """The form of a model's weights: a `structure` of nested containers, with a `Block` for each array."""

    def __init__(self, structure: Any, blocks: list[Block] | None = None) -> None:
        if blocks is None:
            blocks = [leaf for leaf in leaves_of(structure) if type(leaf) is Block]
        self.structure, self.blocks = structure, blocks

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(block.names[0] for block in self.blocks))

    @functools.cached_property
    def paths(self) -> list[Path]:
        """For each block, the keys and positions that lead to it."""
        return list(_paths_to_blocks(self.structure, ()))

    def unflatten(self, weights: Any) -> Any:
        """Give flat `weights`, with any leading axes, the form that the user knows."""

        def filled(leaf: Any) -> Any:
            if type(leaf) is not Block:
                return leaf
            return leaf.cut(weights) if leaf.shape else scalar_or_array(weights[..., leaf.start])

        return map_leaves(self.structure, filled)

    def arrays_in(self, weights: Any) -> list[Any]:
        """Return each block's array from `weights` in the user's form. Any other raises `LookupError`."""
        return [_follow(path, self.structure, weights) for path in self.paths]

    def select(self, member: Any, option: str) -> list[Block]:
        """Return the blocks that a name, a module or a tensor stands for. `option` names it in an error."""
        if isinstance(member, str):
            blocks = [block for block in self.blocks if block.is_named(member)]
        else:
            tensors = list(member.parameters()) if hasattr(member, "parameters") else [member]
            blocks = [block for block in self.blocks if any(block.original is tensor for tensor in tensors)]
            if not blocks and not any(getattr(tensor, "requires_grad", True) for tensor in tensors):
                return []
        if not blocks:
            what = repr(member) if isinstance(member, str) else f"a {type(member).__name__}"
            raise ValueError(
                f"{option} lists {what}, which holds no weights that train. Those are {self.names}."
            )
        return blocks

    def look_up(self, by_name: Mapping[str, Any], option: str) -> list[list[Any]]:
        """Return, for each block, the values of the most specific names in `by_name` that cover it."""
        for name in by_name:
            if not isinstance(name, str):
                raise TypeError(f"{option} must map names to values, but has a {type(name).__name__} as key.")
            self.select(name, option)
        depths = [
            {name: name.count(".") + bool(name) for name in by_name if block.is_named(name)}
            for block in self.blocks
        ]
        return [[by_name[name] for name in each if each[name] == max(each.values())] for each in depths]


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each leaf of nested containers. A rectangular list of numbers is one leaf."""
    if type(value) is np.ndarray:
        return function(value)
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple) and _number_shape(value) is None:
        return getattr(value, "_make", type(value))([map_leaves(item, function) for item in value])
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    """Return the leaves of nested containers, in the order of `map_leaves`."""
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return leaves


def requiring_gradients(values: Any) -> list[Any]:
    """Return the torch tensors that require a gradient among any nested `values`."""
    return [v for v in leaves_of(values) if library_of(v) == "torch" and getattr(v, "requires_grad", False)]


def _number_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a rectangular nest of plain numbers, else None."""
    if isinstance(value, int | float | np.number):
        return ()
    if type(value) not in (list, tuple):
        return None
    shapes = set(map(_number_shape, value))
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else (len(value), *shape)


def _paths_to_blocks(node: Any, path: Path) -> Iterator[Path]:
    if type(node) is Block:
        yield path
    elif isinstance(node, dict | list | tuple):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _paths_to_blocks(item, (*path, key))


def _follow(path: Path, node: Any, given: Any) -> Any:
    for key in path:
        is_same_sequence = isinstance(given, list | tuple) and len(given) == len(node)
        if not (isinstance(given, Mapping) if isinstance(node, dict) else is_same_sequence):
            raise LookupError(key)
        node, given = node[key], given[key]
    return given
