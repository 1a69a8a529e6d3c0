"""Users' values in, checked NumPy arrays out, and results back in the user's array library."""

import copy
import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# A result in the library of the user's weights: a NumPy array, unless those are torch's or JAX's.
UserArray = Array | Any

_DOUBLE = np.dtype(np.float64)
_EXACT_INTEGERS = 2**53
_LIBRARIES = {"torch": "torch", "jax": "jax", "jaxlib": "jax"}


def library_of(value: Any) -> str:
    """Return "torch", "jax" or "numpy", without importing any of them."""
    kind: Any = type(value)
    return _library_of_class(kind)


@functools.lru_cache(512)
def _library_of_class(kind: type) -> str:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_LIBRARIES[package] for package in packages if package in _LIBRARIES), "numpy")


def is_tensor(value: Any, library: str | None = None) -> bool:
    """Whether `value` is an array of torch or JAX, or of that one `library`."""
    actual = library_of(value)
    is_of_library = actual != "numpy" and library in (None, actual)
    return is_of_library and hasattr(value, "shape") and hasattr(value, "dtype")


class ArrayType(NamedTuple):
    """How the user holds an array: its `library`, where ``qp.numpy`` is "autograd", and its dtype's name."""

    library: str
    dtype: str

    @property
    def kind(self) -> str:
        """The letter "c" for complex numbers, "f" for real ones, and "i" for integers and booleans."""
        return "c" if "complex" in self.dtype else "f" if "float" in self.dtype else "i"

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The dtype in NumPy, or where it has none, as for ``bfloat16``, one that holds the same numbers."""
        if self.dtype in np.sctypeDict and np.dtype(self.dtype).kind in "biufc":
            return np.dtype(self.dtype)
        return np.dtype({"c": np.complex64, "f": np.float32, "i": np.int64}[self.kind])


NUMPY_DOUBLE = ArrayType("numpy", "float64")


class ScalarWeight(np.float64):
    """A scalar among a result's weights. Unlike a plain one, it trains beside arrays when passed back."""

    __module__ = "numpy"  # from which PennyLane tells a value's array library

    def __reduce__(self) -> tuple[Any, ...]:
        return scalar_or_array, (np.array(self),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def scalar_or_array(weights: Any) -> Any:
    """Return a NumPy array without axes as a `ScalarWeight`, and anything else unchanged."""
    return ScalarWeight(weights) if type(weights) is np.ndarray and not weights.ndim else weights


def array_type(value: Any, converted: Array) -> ArrayType:
    """Return the type of `value`, given its `to_numpy`. Lists and pandas objects count as that array."""
    if type(value) is np.ndarray and value.dtype is _DOUBLE:
        return NUMPY_DOUBLE
    if (library := library_of(value)) != "numpy":
        return ArrayType(library, str(value.dtype).removeprefix("torch."))
    is_autograd = isinstance(value, np.ndarray) and hasattr(value, "requires_grad")
    return ArrayType("autograd" if is_autograd else "numpy", converted.dtype.name)


def to_numpy(value: Any, name: str) -> Array:
    """Return `value` as a plain numeric array of its own kind (bool, integer, real or complex)."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if library_of(value) == "torch" and hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
    require_concrete(value, name)
    if type(value) is np.ndarray and value.dtype == object and value.ndim:
        value = value.tolist()
    if isinstance(value, list | tuple) and _needs_converting_by_item(value):
        value = [to_numpy(item, name) for item in value]
    require_unmasked(value, name)
    try:
        array = np.asarray(value)
        if array.dtype == object:  # pandas gives this for columns of mixed or nullable types
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give every row the same length.") from error
    if array.dtype.type.__module__ == "ml_dtypes":  # JAX's bfloat16 and its like
        return array.astype(np.float64 if "float" in array.dtype.name else np.int64)
    if array.dtype.kind not in "biufc":
        entries = np.asarray(value, dtype=object).flat
        culprit = next((entry for entry in entries if not isinstance(entry, numbers.Number)), value)
        raise TypeError(f"{name} must hold numbers only, but holds {culprit!r}. Drop or encode it.")
    return array


def _needs_converting_by_item(values: Sequence[Any]) -> bool:
    """Whether a list holds what ``np.asarray`` would fail on, or would strip of its mask."""
    return any(
        _needs_converting_by_item(item)
        if isinstance(item, list | tuple)
        else library_of(item) == "torch" or np.ma.isMaskedArray(item) or tracing_library(item)
        for item in values
        if type(item) is not float
    )


def require_unmasked(value: Any, name: str) -> None:
    """Refuse an array with masked entries, whose hidden values a conversion would bring back."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Drop or fill them.")


def require_concrete(value: Any, name: str) -> None:
    """Refuse a value that autograd or JAX is tracing."""
    if library := tracing_library(value):
        raise TypeError(
            f"{name} is being traced by {library}, but results are differentiable only with torch, and "
            "cannot be compiled. Pass the weights as torch tensors with requires_grad=True, or make this "
            "call outside the function that is being transformed."
        )


def tracing_library(value: Any) -> str | None:
    """Return the name of the library that is tracing `value`, if autograd or JAX is."""
    if type(value).__module__.startswith("autograd."):
        return "autograd (qp.grad)"
    jax = sys.modules.get("jax")
    return "JAX (jax.grad, jax.jit or jax.vmap)" if jax and isinstance(value, jax.core.Tracer) else None


def copied(value: Any) -> Any:
    """Return a copy of an array that could be changed in place, and anything else unchanged."""
    if library_of(value) == "torch" and hasattr(value, "detach"):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list | tuple) else value


def finite_array(value: Any, name: str, *, allow_complex: bool = False) -> Array:
    """Return `value` in double precision, refusing NaN and infinity. The result may share its memory."""
    array = to_numpy(value, name)
    if array.dtype is not _DOUBLE:
        if array.dtype.kind == "c" and not allow_complex:
            raise TypeError(
                f"{name} must be real, but has dtype {array.dtype}. Split it into two real parts."
            )
        if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
            _require_exact_in_double(array, name)
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)
    finite = np.isfinite(array)
    if np.count_nonzero(finite) != array.size:
        index = tuple(int(i) for i in np.argwhere(~finite)[0])
        where = f"{name}{list(index)}" if index else name
        raise ValueError(f"{where} is {array[index]}, but must be finite. Drop or replace it.")
    return array


def _require_exact_in_double(integers: Array, name: str) -> None:
    for value in integers[(integers > _EXACT_INTEGERS) | (integers < -_EXACT_INTEGERS)].tolist():
        if float(value) != value:
            raise ValueError(
                f"{name} holds the integer {value}, which double precision would round. Reduce or split it "
                "first, or convert it with astype(float) if its last digits do not matter."
            )


def device_for_doubles(device: Any) -> Any:
    """Return a torch device, or the CPU in place of Apple's ``mps``, which has no float64."""
    return sys.modules["torch"].device("cpu") if device.type == "mps" else device


def converter_like(references: Sequence[Any]) -> Callable[[Any], Any]:
    """Return a function that moves NumPy arrays to the library and device of the first tensor given."""
    for reference in references:
        if (library := library_of(reference)) != "numpy":
            break
    else:
        return lambda array: array
    if library == "torch":
        torch, device = sys.modules["torch"], device_for_doubles(reference.device)
        return lambda array: torch.as_tensor(np.require(array, requirements=["C", "W"]), device=device)
    jax, device = sys.modules["jax"], reference.device
    # Without x64, JAX would round to single precision; NumPy keeps the digits.
    return lambda array: jax.device_put(array, device) if jax.config.jax_enable_x64 else array
