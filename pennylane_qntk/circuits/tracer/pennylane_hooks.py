"""Teaches three parts of PennyLane about traced arrays, for as long as a circuit is being traced.

Each hook leaves all other arguments to the original, so code on other threads sees no difference.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.traced import Traced, graph_in, mapped, objects_of
from pennylane_qntk.circuits.tracer.dtypes import as_dtype, converted, dtype_of, stopped

_tensor = qp.numpy.tensor
_original_new, _original_ufunc = _tensor.__new__, _tensor.__array_ufunc__
# The function inside the decorator, so that the hook holds under whatever name it was imported.
_detach_cell = qp.math.detach.__closure__[qp.math.detach.__code__.co_freevars.index("fn")]
_original_detach = _detach_cell.cell_contents


class Hooks:
    """`saw_detach` says whether ``qp.math.detach`` has been called, on any kind of array."""

    saw_detach = False

    def detach(self, tensor: Any, like: str | None = None) -> Any:
        """``qp.math.detach`` would take a traced array for NumPy's, which has no gradient to stop."""
        self.saw_detach = True
        if not isinstance(tensor, Traced | np.ndarray) or (graph := graph_in(tensor)) is None:
            return _original_detach(tensor, like=like)
        return as_dtype(mapped(stopped, objects_of(tensor)), dtype_of(tensor), graph)


def _new(kind: type, array: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """``qp.numpy`` would turn each result into a tensor of bare objects, which has lost its dtype."""
    if not isinstance(array, Traced | np.ndarray) or (graph := graph_in(array)) is None:
        return _original_new(kind, array, dtype, *args, **kwargs)
    if isinstance(array, Traced):
        return array.astype(dtype or array.dtype, copy=False)
    return converted(array, np.dtype(dtype or dtype_of(array)), graph)


def _array_ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """A ``qp.numpy`` tensor would not let a traced operand take the call."""
    if any(isinstance(value, Traced) for value in (*inputs, *kwargs.get("out", ()))):
        return NotImplemented
    return _original_ufunc(self, ufunc, method, *inputs, **kwargs)


@contextlib.contextmanager
def hooked_into_pennylane() -> Iterator[Hooks]:
    """Install the hooks. Call it inside `alone_in_pennylane`."""
    before = _detach_cell.cell_contents, vars(_tensor)["__new__"], _tensor.__array_ufunc__
    hooks = Hooks()
    try:
        _install(hooks.detach, staticmethod(_new), _array_ufunc)
        yield hooks
    finally:
        _install(*before)


def _install(detach: Any, new: Any, array_ufunc: Any) -> None:
    _detach_cell.cell_contents, _tensor.__new__, _tensor.__array_ufunc__ = detach, new, array_ufunc
