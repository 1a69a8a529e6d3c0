"""A batch of samples: how it is read and checked, and how batches of different dtypes are joined."""

import math
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.inputs.frames import Names, as_frame, column_names, column_order, row_index
from pennylane_qntk.support.arrays import NUMPY_DOUBLE, Array, ArrayType, array_type, finite_array, to_numpy

# Selects every sample of a batch.
ALL = slice(None)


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

    @property
    def samples(self) -> int:
        return len(self.rows)

    def take(self, chosen: slice | Array) -> "Data":
        """Return the batch of the `chosen` samples."""
        return self._replace(rows=self.rows[chosen])

    def copy(self) -> "Data":
        """Return the batch in memory of its own, for use after the caller's array may have changed."""
        return self._replace(rows=self.rows.copy())

    def sample(self, row: Array) -> Array:
        """Return a copy of one row in NumPy, with the shape and dtype of the user's samples."""
        row = row.view(np.complex128) if self.kind == "c" else row
        return row.astype(self.type.numpy_dtype).reshape(self.shape)[()]


NO_DATA = Data(np.empty((1, 0)), (0,), NUMPY_DOUBLE, "")


def read_data(value: Any, name: str, like: Data | None = None) -> Data:
    """Return `value` as a checked batch. It must have the sample shape and column names of any `like`."""
    if like is NO_DATA:
        raise ValueError(f"{name} was given, but the circuit takes no data. Name its data with inputs=.")
    columns = index = None
    if type(value) is not np.ndarray:
        value = as_frame(value)
        columns, index = column_names(value), row_index(value)
    given = to_numpy(value, name)
    if like is not None and (order := column_order(columns, name, like.columns, f"{like.name} has")):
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

    def converted(data: Data) -> Data:
        turns_complex = common.kind == "c" and data.kind != "c"
        rows = data.rows.astype(np.complex128).view(np.float64) if turns_complex else data.rows
        return data._replace(type=common, rows=rows)

    return [converted(data) for data in batches]
