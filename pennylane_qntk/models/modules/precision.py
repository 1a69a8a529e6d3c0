"""Runs torch code in double precision, in the calling thread only."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pennylane_qntk.support.arrays import device_for_doubles

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_WIDER_CASTS = dict.fromkeys(
    (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16), torch.Tensor.double
)

_is_suspended: ContextVar[bool] = ContextVar("widening_is_suspended", default=False)


def wider(dtype: torch.dtype) -> torch.dtype:
    """Return the double-precision type for a floating one, and any other type as it is."""
    return _WIDER.get(dtype, dtype)


def working_copies(values: Mapping[Any, Any], widen: bool) -> dict[Any, Any]:
    """Return `values` with a copy of each tensor on its `device_for_doubles`, made `wider` if asked."""
    copies = dict(values)
    for key, value in values.items():
        if isinstance(value, torch.Tensor):
            value = value.to(device_for_doubles(value.device), copy=True)
            copies[key] = value.to(wider(value.dtype)) if widen else value
    return copies


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Suspend `Widening`, for code that keeps track of dtypes itself."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


class Widening(TorchFunctionMode):
    """Widens every ``dtype=`` and cast, and every result that would have torch's default dtype."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_suspended.get():
            return function(*args, **(kwargs or {}))
        function = _WIDER_CASTS.get(function, function)
        args = [_wider_argument(value) for value in args]
        kwargs = {key: _wider_argument(value) for key, value in (kwargs or {}).items()}
        result = function(*args, **kwargs)
        if not _is_narrow(result) or any(map(_is_narrow, (*args, *kwargs.values()))):
            return result
        # Torch chose the default dtype. The result is made again, as widening it would keep its rounding.
        if function in _SIZED_FACTORIES or not any(map(torch.is_tensor, (*args, *kwargs.values()))):
            return function(*args, **kwargs | {"dtype": wider(result.dtype)})
        if function in (torch.where, torch.Tensor.where):
            args = [_double(value) if isinstance(value, float) else value for value in args]
        else:
            args = [_double(value) if torch.is_tensor(value) else value for value in args]
        return function(*args, **kwargs).to(wider(result.dtype))


# These may take their sizes and bounds from tensors, and still give the default dtype.
_SIZED_FACTORIES = {
    *(torch.arange, torch.linspace, torch.logspace, torch.eye),
    *(torch.empty, torch.full, torch.ones, torch.zeros),
}


def _wider_argument(value: Any) -> Any:
    return wider(value) if type(value) is torch.dtype else value


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _WIDER


def _double(value: Any) -> Any:
    if not torch.is_tensor(value):
        return torch.tensor(value, dtype=torch.float64)
    return value if value.is_complex() else value.double()
