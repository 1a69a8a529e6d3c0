"""The form of a model's weights as plain data: nested containers, with a `Place` for each trained array."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pennylane_qntk.arrays import scalar_or_array


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one array lies in the flat weights."""

    start: int
    shape: tuple[int, ...]

    def cut(self, weights: Any) -> Any:
        piece = weights[..., self.start : self.start + math.prod(self.shape)]
        return piece.reshape((*weights.shape[:-1], *self.shape))


class _Columns(np.ndarray):
    """Tells pieces of the flat weights from constants that lie beside them."""


def structure_of(unflatten: Callable[[Any], Any], size: int) -> Any:
    def place(leaf: Any) -> Any:
        if not isinstance(leaf, _Columns):
            return leaf
        return Place(int(leaf.flat[0]) if leaf.size else 0, leaf.shape[1:])

    return mapped(unflatten(np.arange(size)[None].view(_Columns)), place)


def unflatten(structure: Any, weights: Any) -> Any:
    """Give flat weights, with any leading axes, this form."""
    return mapped(
        structure, lambda leaf: scalar_or_array(leaf.cut(weights)) if isinstance(leaf, Place) else leaf
    )


def paired(structure: Any, weights: Any) -> Iterator[tuple[Place, Any]]:
    """Yield each place with its array in `weights`. Raises `LookupError` if they differ in form."""
    if isinstance(structure, Place):
        yield structure, weights
    elif isinstance(structure, dict):
        if not isinstance(weights, Mapping):
            raise LookupError
        for key, item in structure.items():
            if any(paired(item, item)):  # constants may be left out
                yield from paired(item, weights[key])
    elif isinstance(structure, list | tuple):
        if not isinstance(weights, list | tuple) or len(weights) != len(structure):
            raise LookupError
        for item, given in zip(structure, weights, strict=True):
            yield from paired(item, given)


def leaves_by_path(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each leaf of nested containers, after the keys and positions that lead to it."""
    if isinstance(tree, dict | list | tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves_by_path(item, (*path, key))
    else:
        yield path, tree


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Return the same containers, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        return {key: mapped(item, function) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([mapped(item, function) for item in tree])
    return function(tree)
