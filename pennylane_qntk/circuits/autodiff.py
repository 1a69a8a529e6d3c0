"""Differentiates a circuit's pre-processing with autograd, torch or JAX, where the tracer cannot."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import autograd
import numpy as np
import pennylane as qp
from autograd.tracer import Box

from pennylane_qntk.circuits.tracer.traced import nested
from pennylane_qntk.inputs.weights import leaves_of
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array, ArrayType, is_tensor, library_of, to_numpy

_TORCH_EXITS = ("item", "tolist", "numpy", "__array__", "__float__", "__complex__")
_TORCH_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")


def derivatives(
    function: Callable[[Any], Any], point: Array, library: str, order: int, device: Any = None
) -> list[Array]:
    """Return the derivatives of a vector function up to `order`, the zeroth excepted."""
    differentiate = _torch_jacobian if library == "torch" else autograd.jacobian
    differentiate = sys.modules["jax"].jacfwd if library == "jax" else differentiate
    tensors = []
    with double_precision(library):
        for _ in range(order):
            function = differentiate(function)
            tensors.append(to_numpy(function(native(point, library, device)), "a derivative"))
    return tensors


def gradient(function: Callable[[Any], Any], point: Array, library: str, device: Any = None) -> Array:
    """Return the gradient of a scalar function, by one backward pass."""
    with double_precision(library):
        variables = native(point, library, device)
        if library == "torch":
            total = function(variables.requires_grad_().clone())
            return to_numpy(sys.modules["torch"].autograd.grad(total, variables)[0], "a derivative")
        return np.asarray((autograd if library == "numpy" else sys.modules["jax"]).grad(function)(variables))


def require_followed(values: Iterable[Any]) -> None:
    """Raise if NumPy has hidden one of autograd's numbers inside another, which loses its slope."""
    for value in values:
        for entry in value.flat if isinstance(value, np.ndarray) and value.dtype == object else [value]:
            inner = entry
            while (
                isinstance(inner, Box)
                and isinstance(compat.boxed_value(inner), Box)
                and compat.trace_level(compat.boxed_value(inner)) < compat.trace_level(inner)
            ):
                inner = compat.boxed_value(inner)  # a higher derivative
            held = compat.boxed_value(inner) if isinstance(inner, Box) else None
            if isinstance(held, Box) or getattr(held, "dtype", None) == np.dtype(object):
                raise TypeError("NumPy's own functions are applied to an ArrayBox")


def weighted_real_part(value: Any, factors: list[float]) -> Any:
    """Return the sum of `factors` times the real parts of the entries of `value`, in its own library."""
    if isinstance(value, np.ndarray):  # of objects that autograd follows
        value = autograd.numpy.array(value.tolist())
    value = qp.math.real(value) if "complex" in str(value.dtype) else value
    if not value.shape:
        return value * factors[0]
    weights = native(np.reshape(factors, value.shape), library_of(value), getattr(value, "device", None))
    return (value * weights).sum()


def run(function: Callable[[Any], Any], point: Array, library: str, device: Any = None) -> None:
    """Call `function` as its derivative would, so that PennyLane takes the same branches."""
    with double_precision(library):
        if library == "numpy":
            autograd.make_vjp(function)(point.copy())
        elif library == "torch":
            function(native(point, library, device).requires_grad_().clone())
        else:
            sys.modules["jax"].jvp(function, *[(native(point, library),)] * 2)


def held_as(array: Any, held: ArrayType, device: Any = None, trains: bool = False) -> Any:
    """Return a copy of NumPy numbers in the library and dtype of `held`."""
    if held.library == "torch":
        torch = sys.modules["torch"]
        return torch.tensor(np.array(array), dtype=getattr(torch, held.dtype, None), device=device)
    if held.library == "jax":
        jax = sys.modules["jax"]
        with jax.ensure_compile_time_eval():
            return jax.device_put(np.array(array, jax.dtypes.canonicalize_dtype(jax.numpy.dtype(held.dtype))))
    copy = np.array(array, held.numpy_dtype)
    return qp.numpy.tensor(copy, requires_grad=trains) if held.library == "autograd" else copy[()]


def native(array: Any, library: str, device: Any = None) -> Any:
    """Return a copy of a NumPy array in `library`, with the same dtype."""
    return held_as(array, ArrayType(library, array.dtype.name), device)


@contextlib.contextmanager
def following_gradients() -> Iterator[None]:
    """Switch torch's autograd on, whatever the caller has switched off."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextlib.contextmanager
def double_precision(library: str) -> Iterator[None]:
    """Open a block in which `library` can differentiate in double precision."""
    if library == "jax":
        import jax.experimental

        with (jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64)(True):
            yield
    elif library == "torch":
        with following_gradients(), widening_torch():
            yield
    else:
        yield


def lets_numbers_out(function: Callable[[Any], Any], point: Array, library: str, device: Any) -> bool:
    """Whether `function` makes plain numbers of its argument, as with ``item()``. Autograd itself raises."""
    if library == "torch":
        exits: list[bool] = []

        def watch(operation: Any, args: Any, kwargs: Any) -> Any:
            name = getattr(operation, "__name__", "")
            is_rebuilt = name in _TORCH_CONSTRUCTORS and args and not is_tensor(args[-1], "torch")
            if name in _TORCH_EXITS or is_rebuilt:
                exits.extend(getattr(value, "requires_grad", False) for value in leaves_of(args))
            return operation(*args, **kwargs)

        with intercepting_torch(watch):
            run(function, point, library, device)
        return any(exits)
    if library == "jax":
        jax = sys.modules["jax"]

        def abstractly(variables: Any) -> None:
            with jax.ensure_compile_time_eval():
                function(variables)

        try:
            with double_precision(library):
                jax.eval_shape(abstractly, point)
        except jax.errors.JAXTypeError as error:
            return not isinstance(error, jax.errors.TracerBoolConversionError)
    return False


def _torch_jacobian(function: Callable[[Any], Any]) -> Any:
    jacobian = sys.modules["torch"].autograd.functional.jacobian
    return lambda point: jacobian(lambda variables: function(variables.clone()), point, create_graph=True)


def widening_torch() -> Any:
    """Return a context in which torch takes mixed precision, as in a product of matrices, for double."""
    torch = sys.modules["torch"]

    def widened(value: Any) -> Any:
        return value.double() if torch.is_tensor(value) and value.dtype == torch.float32 else value

    def retry_widened(operation: Any, args: Any, kwargs: Any) -> Any:
        try:
            return operation(*args, **kwargs)
        except RuntimeError:
            name = getattr(operation, "__name__", "")
            if name.endswith("_") and name not in ("__matmul__", "__rmatmul__"):
                raise  # it may write to its argument
            return operation(*nested(widened, args), **nested(widened, kwargs))

    return intercepting_torch(retry_widened)


def intercepting_torch(handle: Callable[[Any, Any, Any], Any]) -> Any:
    """Return a context in which each call of torch goes to ``handle(function, args, kwargs)``."""
    mode = _intercepting_mode()()
    mode.handle = handle
    return mode


@functools.cache
def _intercepting_mode() -> Any:
    import torch

    class Intercepting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handle(function, args, kwargs or {})

    return Intercepting
