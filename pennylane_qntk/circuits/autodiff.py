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
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array, library_of, to_numpy

_TORCH_EXITS = ("item", "tolist", "numpy", "__array__", "__float__", "__complex__")
_TORCH_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")


def derivatives(
    function: Callable[[Any], Any], point: Array, library: str, order: int, device: Any = None
) -> list[Array]:
    """Return the derivatives of a vector function up to `order`, the zeroth excepted."""
    differentiate = {"numpy": autograd.jacobian, "torch": _torch_jacobian, "jax": _jax_jacobian}[library]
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
    return (
        value * native(np.reshape(factors, value.shape), library_of(value), getattr(value, "device", None))
    ).sum()


def run(function: Callable[[Any], Any], point: Array, library: str, device: Any = None) -> None:
    """Call `function` as its derivative would, so that PennyLane takes the same branches."""
    with double_precision(library):
        if library == "numpy":
            autograd.make_vjp(function)(point.copy())
        elif library == "torch":
            function(native(point, library, device).requires_grad_().clone())
        else:
            sys.modules["jax"].jvp(function, *[(native(point, library),)] * 2)


def native(array: Any, library: str, device: Any = None) -> Any:
    """Return a copy of a NumPy array in `library`."""
    if library == "torch":
        return sys.modules["torch"].tensor(np.array(array), device=device)
    return array.copy() if library == "numpy" else qp.math.asarray(np.array(array), like=library)


@contextlib.contextmanager
def following_gradients() -> Iterator[None]:
    """Switch torch's autograd on, whatever the caller has switched off."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextlib.contextmanager
def double_precision(library: str) -> Iterator[None]:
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
        with _lost_torch_gradients() as losses:
            run(function, point, library, device)
        return bool(losses)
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


@contextlib.contextmanager
def _lost_torch_gradients() -> Iterator[list[str]]:
    """List the calls in the block that make plain numbers or a new leaf of a tensor that has a gradient."""
    torch, names = sys.modules["torch"], []

    def requires_grad(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(requires_grad, value))
        return getattr(value, "requires_grad", False)

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function, "__name__", "")
            is_rebuilt = name in _TORCH_CONSTRUCTORS and args and not torch.is_tensor(args[-1])
            if (name in _TORCH_EXITS or is_rebuilt) and requires_grad(args):
                names.append(name)
            return function(*args, **(kwargs or {}))

    with Watch():
        yield names


def _jax_jacobian(function: Callable[[Any], Any]) -> Any:
    import jax

    return jax.jacfwd(function)


def _torch_jacobian(function: Callable[[Any], Any]) -> Any:
    import torch

    return lambda point: torch.autograd.functional.jacobian(
        lambda variables: function(variables.clone()), point, create_graph=True
    )


@functools.cache
def _widening_mode() -> Any:
    import torch

    def widened(value: Any) -> Any:
        return value.double() if torch.is_tensor(value) and value.dtype == torch.float32 else value

    class Widening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            try:
                return function(*args, **(kwargs or {}))
            except RuntimeError:
                name = getattr(function, "__name__", "")
                if name.endswith("_") and name not in ("__matmul__", "__rmatmul__"):
                    raise  # it may write to its argument
                args, kwargs = nested(widened, (args, kwargs or {}))
                return function(*args, **kwargs)

    return Widening


def widening_torch() -> Any:
    """Return a context in which torch takes mixed precision, as in a product of matrices, for double."""
    return _widening_mode()()
