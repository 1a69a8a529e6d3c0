"""The names that data frames give to their rows and columns, and how two sets of names are matched."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

Names = tuple[Hashable, ...]


def as_frame(value: Any) -> Any:
    """Return a list of pandas rows as one frame, whose columns they fill by name, and all else unchanged."""
    if isinstance(value, list | tuple) and value and all(map(_is_series, value)):
        return sys.modules["pandas"].DataFrame(list(value))
    return value


def column_names(value: Any) -> Names | None:
    """Return the names of a data frame's columns, or None for anything else."""
    columns = getattr(value, "columns", None)
    return None if columns is None else tuple(columns)


def row_index(value: Any) -> Any:
    """Return the index of a pandas frame or series, or None for anything else."""
    pandas = sys.modules.get("pandas")
    return value.index if pandas and isinstance(value, pandas.DataFrame | pandas.Series) else None


def positions_by_name(names: Sequence[Hashable], wanted: Sequence[Hashable]) -> list[int] | None:
    """Return the place in `names` of each wanted name, or None unless both hold the same names once each."""
    places = {name: place for place, name in enumerate(names)}
    if not len(places) == len(names) == len(wanted) or places.keys() != set(wanted):
        return None
    return [places[name] for name in wanted]


def column_order(columns: Names | None, name: str, wanted: Names | None, other: str) -> list[int] | None:
    """Return the place among `columns` of each that is `wanted`, or None if nothing has to move.

    An error calls them those of `name`, and puts the words `other` before those that are wanted.
    """
    if columns is None or wanted is None or columns == wanted:
        return None
    order = positions_by_name(columns, wanted)
    if order is None:
        raise ValueError(
            f"{name} has the columns {list(columns)}, but {other} {list(wanted)}. "
            f"Give both the same columns, or pass {name}.to_numpy() to match them by position."
        )
    return order


def _is_series(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series)
