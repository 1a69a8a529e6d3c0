"""Checks of the shape and range of arguments, whose errors name the argument and the fix."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pennylane_qntk.support.arrays import Array, finite_array, is_tensor, library_of, to_numpy

LARGEST_SEED = 2**62


def matrix(value: Any, name: str, *, columns: int | None = None, allow_complex: bool = False) -> Array:
    """Return `value` as a finite matrix. The result may share its memory."""
    array = finite_array(value, name, allow_complex=allow_complex)
    if array.ndim != 2 or not array.size:
        raise ValueError(
            f"{name} has shape {array.shape}, but must be a non-empty matrix. Give one row for each output."
        )
    if columns is not None and array.shape[1] != columns:
        raise ValueError(
            f"{name} has shape {array.shape}, but needs {columns} columns to match the training matrix. "
            "Give one row for each test output."
        )
    return array


def paired_matrix(value: Any, name: str, test_outputs: Any, *, columns: int) -> Array | None:
    """Return the matrix of the test rows, which is given exactly when their outputs are."""
    if (value is None) != (test_outputs is None):
        missing = name if value is None else "test_outputs"
        raise ValueError(f"{name} and test_outputs go together, but {missing} is None. Pass both or neither.")
    return None if value is None else matrix(value, name, columns=columns)


def shaped(value: Any, name: str, shape: tuple[int, ...], meaning: str) -> Array:
    """Return `value` as a finite real array of this shape. The result may share its memory."""
    array = finite_array(value, name)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}. Give {meaning}.")
    return array


def matrices(value: Any, name: str, size: int) -> Array:
    """Return `value` as a finite real array of square matrices. The result may share its memory."""
    array = finite_array(value, name)
    if array.shape[1:] != (size, size):
        raise ValueError(
            f"{name} has shape {array.shape}, but must have shape (rows, {size}, {size}). "
            "Give one square matrix for each output."
        )
    return array


def number(value: Any, name: str) -> float:
    """Return `value`, which may be an array with one entry, as a finite float."""
    array = finite_array(value, name)
    if array.size != 1:
        raise ValueError(f"{name} has shape {array.shape}, but must be one number.")
    return float(array.item())


def one_per_row(value: Any, name: str, rows: int) -> Array:
    """Return a copy of `value` with shape ``(rows,)``. Nothing is broadcast."""
    array = finite_array(value, name)
    if array.size != rows or array.shape not in {(), (rows,), (rows, 1)}:
        raise ValueError(
            f"{name} has shape {array.shape}, but must have shape ({rows},). "
            "Give one number for each row of the matrix, flattened sample by sample."
        )
    return array.flatten()


def magnitudes(value: Any, name: str) -> Array:
    """Return `value` as a non-empty vector without negative entries."""
    array = np.atleast_1d(finite_array(value, name))
    if array.ndim != 1 or not array.size or array.min() < 0:
        raise ValueError(f"{name} must be a flat, non-empty list of numbers of at least zero, got {value!r}.")
    return array


def magnitude(value: Any, name: str) -> float:
    """Return `value` as one finite float of at least zero."""
    array = finite_array(value, name)
    if array.ndim or array < 0:
        raise ValueError(f"{name} must be one number of at least zero, got {value!r}.")
    return float(array)


def positive_number(value: Any, name: str) -> float:
    """Return `value` as a finite float above zero."""
    array = to_numpy(value, name)
    if array.ndim or array.dtype.kind not in "iuf" or not 0 < array < math.inf:
        raise ValueError(f"{name} must be one finite number above zero, got {value!r}.")
    return float(array)


def whole_number(value: Any, name: str, *, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`. Whole floats such as 1e9 count."""
    value = value[()] if isinstance(value, np.ndarray) else value
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not is_number or not minimum <= value < math.inf or value != int(value):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def different_sizes(value: Any, name: str) -> list[int]:
    """Return `value` as a list of whole numbers, of which at least two differ."""
    sizes = [whole_number(size, name) for size in np.ravel(value)]
    if len(set(sizes)) < 2:
        raise ValueError(f"{name} must list at least two different {name}, got {value!r}.")
    return sizes


def instance_of(value: Any, name: str, kind: type, fix: str, what: str = "") -> None:
    """Refuse a `value` that is no `kind`. The error calls that `what`, or else by the name of the class."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {what or f'a {kind.__name__}'}, got {type(value).__name__}. {fix}.")


def one_of(value: Any, name: str, allowed: Sequence[Any]) -> None:
    """Refuse a `value` that is not among the `allowed`."""
    if np.ndim(value) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}.")


def checked_seed(seed: Any) -> int | np.random.Generator | None:
    """Return ``seed=`` as a whole number, a NumPy generator or None. A torch generator seeds a NumPy one."""
    if library_of(seed) == "torch" and not is_tensor(seed):
        return np.random.default_rng(int(sys.modules["torch"].randint(LARGEST_SEED, (), generator=seed)))
    return (
        seed
        if seed is None or isinstance(seed, np.random.Generator)
        else whole_number(seed, "seed", minimum=0)
    )
