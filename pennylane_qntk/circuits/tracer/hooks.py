"""Teaches parts of PennyLane and NumPy about traced arrays, for as long as a circuit is being read.

Each hook leaves all other arguments to the original, so code on other threads sees no difference.
"""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.tracer.dtypes import as_dtype, converted, dtype_of, stopped
from pennylane_qntk.circuits.tracer.traced import Traced, graph_in, mapped, objects_of
from pennylane_qntk.support import compat
from pennylane_qntk.support.fallbacks import is_library

_tensor = qp.numpy.tensor
_original_new, _original_ufunc = _tensor.__new__, _tensor.__array_ufunc__
# The function inside the decorator, so that the hook holds under whatever name it was imported.
_detach_cell = qp.math.detach.__closure__[qp.math.detach.__code__.co_freevars.index("fn")]
_original_detach = _detach_cell.cell_contents
_original_interface = qp.math.get_interface
_original_entropy = vars(random)[compat.ENTROPY_SOURCE]


class Hooks:
    """Notes whether ``qp.math.detach`` has been called, and whether a generator was made without a seed."""

    def __init__(self) -> None:
        self.saw_detach, self.saw_entropy, self._thread = False, False, threading.get_ident()

    def entropy(self, size: int) -> bytes:
        """Return the system's random bytes. A ``RandomState`` asks for them even if it has a seed."""
        if threading.get_ident() == self._thread:
            self.saw_entropy |= "RandomState" not in compat.frame_of_caller(2).f_code.co_names
        return _original_entropy(size)

    def detach(self, tensor: Any, like: str | None = None) -> Any:
        """Stop the gradient of a traced array, which ``qp.math.detach`` would take for NumPy's and leave."""
        self.saw_detach = True
        if not isinstance(tensor, Traced | np.ndarray) or (graph := graph_in(tensor)) is None:
            return _original_detach(tensor, like=like)
        return as_dtype(mapped(stopped, objects_of(tensor)), dtype_of(tensor), graph)


def _new(kind: type, array: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Keep a traced array as it is, where ``qp.numpy`` would make bare objects of it, without a dtype."""
    if not isinstance(array, Traced | np.ndarray) or (graph := graph_in(array)) is None:
        return _original_new(kind, array, dtype, *args, **kwargs)
    if isinstance(array, Traced):
        return array.astype(dtype or array.dtype, copy=False)
    return converted(array, np.dtype(dtype or dtype_of(array)), graph)


def _array_ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """Let a traced operand take the call of a ufunc, which a ``qp.numpy`` tensor would not."""
    if any(isinstance(value, Traced) for value in (*inputs, *kwargs.get("out", ()))):
        return NotImplemented
    return _original_ufunc(self, ufunc, method, *inputs, **kwargs)


def _interface(*values: Any) -> Any:
    """Give up if the user asks for the library of a traced array that stands in for one not of NumPy."""
    is_asked_by_user = not is_library(compat.frame_of_caller(1).f_globals.get("__name__"))
    if is_asked_by_user and (graph := graph_in(values)) is not None and graph.imitated:
        graph.refuse("the circuit asks which library an array belongs to")
    return _original_interface(*values)


def _has_attribute(value: Any, name: str) -> bool:
    """Hide a traced value's dtype from NumPy's mean and variance, which would make it a plain number."""
    return not isinstance(value, Traced) and hasattr(value, name)


@contextlib.contextmanager
def hooked_into_libraries() -> Iterator[Hooks]:
    """Install the hooks. Call it inside `alone_in_pennylane`."""
    hooks = Hooks()
    replacements = [
        (_detach_cell, "cell_contents", hooks.detach),
        (_tensor, "__new__", staticmethod(_new)),
        (_tensor, "__array_ufunc__", _array_ufunc),
        (qp.math, "get_interface", _interface),
        (random, compat.ENTROPY_SOURCE, hooks.entropy),
        (compat.numpy_reductions, "hasattr", _has_attribute),
    ]
    originals = [(owner, name, getattr(owner, name, hasattr)) for owner, name, _ in replacements]
    try:
        for replacement in replacements:
            setattr(*replacement)
        yield hooks
    finally:
        for original in originals:
            setattr(*original)
