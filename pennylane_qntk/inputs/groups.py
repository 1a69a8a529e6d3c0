"""The groups into which ``split=`` divides the weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pennylane_qntk.inputs.weights import Block, WeightTree
from pennylane_qntk.support.arrays import Array, library_of

SPLITS = ("kind", "layer", "parameter", "argument")


def check_split(split: Any) -> Any:
    """Return one of `SPLITS`, or a dict from each label to a list of members."""
    if isinstance(split, str) and split in SPLITS:
        return split
    if isinstance(split, Mapping) and split:
        return {label: members_of(members) for label, members in split.items()}
    if isinstance(split, list | tuple) and split and all(isinstance(name, str) for name in split):
        return {name: [name] for name in split}
    raise ValueError(
        f"split must be one of {', '.join(map(repr, SPLITS))}, a list of names, or a dict from label to "
        f"names, modules or parameters, got {split!r}."
    )


def split_columns(split: Any, tree: WeightTree) -> dict[Any, Array]:
    """Return the columns of each group of a checked `split`."""
    groups: dict[Any, list[Block]] = {"quantum": [], "classical": []} if split == "kind" else {}
    if isinstance(split, dict):
        for label, members in split.items():
            groups[label] = [block for member in members for block in tree.select(member, "split")]
    else:
        for block in tree.blocks:
            groups.setdefault(_label(block, split), []).append(block)
    columns = np.arange(tree.blocks[-1].columns.stop)
    return {
        label: np.unique(np.concatenate([columns[:0], *(columns[block.columns] for block in members)]))
        for label, members in groups.items()
    }


def _label(block: Block, split: str) -> str:
    if split == "kind":
        return "quantum" if block.is_quantum else "classical"
    name = block.names[0]
    return (name.rpartition(".")[0] or name) if split == "layer" else name


def members_of(value: Any) -> list[Any]:
    """Return one name, module or tensor, or any iterable of them, as a list."""
    is_one = isinstance(value, str) or library_of(value) == "torch" or not isinstance(value, Iterable)
    # Named parameters come as pairs.
    return [value] if is_one else [item[-1] if isinstance(item, tuple) else item for item in value]
