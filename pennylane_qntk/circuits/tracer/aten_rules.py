"""What torch's ATen operations compute, written with NumPy's functions of traced arrays.

torch has already turned methods, views and composite functions into these, and has found the result's dtype.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import special

from pennylane_qntk.circuits.tracer import common_rules as common
from pennylane_qntk.circuits.tracer.array_functions import clipped, moved
from pennylane_qntk.circuits.tracer.common_rules import Rules, from_numpy
from pennylane_qntk.circuits.tracer.dtypes import converted
from pennylane_qntk.circuits.tracer.reductions import vector_norm
from pennylane_qntk.circuits.tracer.traced import Traced, graph_in, nested, pinned
from pennylane_qntk.support.arrays import ArrayType

# These read only the shape and dtype of their argument.
SHAPE_ONLY = {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
SHAPE_ONLY |= {f"new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full")}


@functools.cache
def numpy_dtype(dtype: Any) -> Any:
    return ArrayType("torch", str(dtype).removeprefix("torch.")).numpy_dtype


def lower(name: str, read: Callable[[Any], Any], args: Any, options: dict[str, Any], result: Any) -> Any:
    """Return the traced value of the operation that gave `result`. `read` gives a tensor's traced value."""
    values, settings = nested(lambda item: read(item) if torch.is_tensor(item) else item, (args, options))

    def in_dtype(dtype: Any) -> Any:
        return nested(
            lambda v: v.astype(numpy_dtype(dtype), copy=False) if isinstance(v, Traced) else v, values
        )

    if name in _IN_RESULT_DTYPE:
        settings.pop("dtype", None)
        return _IN_RESULT_DTYPE[name](*in_dtype(result.dtype), **settings)
    if name in common.COMPARISONS:
        return common.COMPARISONS[name](*in_dtype(torch.result_type(*args)))
    if name in _AS_GIVEN:
        return _AS_GIVEN[name](*values, **settings)
    if name == "index_put" and _fills_a_mask(*values):
        return _where(values[1][0], values[2], values[0])
    if name in _MOVED_ARGUMENTS and not (name == "index_put" and any(args[3:])) and "reduce" not in options:
        return _moved(name, values, settings, numpy_dtype(result.dtype))
    graph_in([values, settings]).refuse(f"the tracer has no rule for torch's {name}")


def _moved(name: str, values: Any, settings: dict[str, Any], dtype: Any) -> Any:
    """Let torch itself move the entries, by running the operation on their serial numbers."""
    sources = _MOVED_ARGUMENTS[name]

    def run(operands: list[Any]) -> Any:
        for k, value in enumerate(values):
            is_number = isinstance(value, int | float) and not isinstance(value, Traced)
            if k in sources:
                operands[k] = float(operands[k]) if is_number else nested(torch.from_numpy, operands[k])
        operands = nested(lambda v: torch.as_tensor(pinned(v)) if isinstance(v, Traced) else v, operands)
        return getattr(torch.ops.aten, name)(*operands, **settings).numpy()

    return moved(run, values, sources, dtype)


def _fills_a_mask(target: Any, indices: Any, value: Any, accumulate: bool = False) -> bool:
    mask = indices[0]
    is_mask = len(indices) == 1 and mask.dtype == bool and mask.shape == target.shape
    return is_mask and not value.shape and not accumulate


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return np.where(condition != 0 if condition.dtype != bool else condition, if_true, if_false)


def _axes(dim: Any) -> Any:
    """Return torch's `dim` as NumPy's ``axis``. An empty list means all axes."""
    return dim if dim is None or isinstance(dim, int) else tuple(dim) or None


def _reduction(function: Any) -> Callable[..., Any]:
    return lambda a, dim=None, keepdim=False: function(a, _axes(dim), keepdims=keepdim)


def _spread(function: Any) -> Callable[..., Any]:
    def spread(a: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        return function(a, _axes(dim), ddof=1 if correction is None else correction, keepdims=keepdim)

    return spread


def _extreme(whole: Any, place: Any) -> Callable[..., Any]:
    """Return the rule of ``max`` or ``min``, which along an axis gives the places too."""

    def extreme(a: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return whole(a)
        places = place(a, dim, keepdims=True)  # along an axis, only the first of a tie has a slope
        positions = np.indices(a.shape, sparse=True)[dim]
        values = np.sum(np.where(places == positions, a, np.zeros_like(a)), dim, keepdims=keepdim)
        return values, places if keepdim else np.squeeze(places, dim)

    return extreme


def _sort(a: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    keys = -a.astype(float) if descending else a
    values = np.sort(keys, dim)
    return -values if descending else values, np.argsort(keys, dim, kind="stable")  # as on the CPU


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return a // b
    return a / b if rounding_mode is None else np.trunc(a / b)


def _plus_multiple(a: Any, b: Any, alpha: Any = 1) -> Any:
    return np.add(a, b if alpha == 1 else alpha * b)


def _minus_multiple(a: Any, b: Any, alpha: Any = 1) -> Any:
    return a - (b if alpha == 1 else alpha * b)


def _plus_product(start: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return _plus_multiple(start if beta == 1 else beta * start, a @ b, alpha)


def _layer_norm(a: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(-len(shape), 0))
    mean, scale = np.mean(a, axes, keepdims=True), 1 / np.sqrt(np.var(a, axes, keepdims=True) + eps)
    return (a - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias), mean, scale


def _item(a: Any) -> Any:
    return {"b": bool, "f": float, "c": complex}.get(a.dtype.kind, int)(a.item())


# Their operands are first converted to the dtype of the result.
_IN_RESULT_DTYPE: Rules = {
    **common.ELEMENTWISE,
    **from_numpy("log2", "log10", "logaddexp", "hypot", "trunc", "round", "fmod", "remainder"),
    **from_numpy("reciprocal", "maximum", "minimum", "fmax", "fmin", "deg2rad", "rad2deg", "nan_to_num"),
    **from_numpy("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "cumsum", "cumprod"),
    **from_numpy("floor_divide", "heaviside", "trace", "dot"),
    **dict.fromkeys(["mm", "mv", "bmm"], np.matmul),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _plus_product),
    **dict.fromkeys(["__rshift__", "bitwise_right_shift"], np.right_shift),
    **dict.fromkeys(["__lshift__", "bitwise_left_shift"], np.left_shift),
    "add": _plus_multiple,
    "sub": _minus_multiple,
    "rsub": lambda a, b, alpha=1: _minus_multiple(b, a, alpha),
    "mul": np.multiply,
    "div": _divide,
    "sgn": np.sign,
    "frac": lambda a: a - np.trunc(a),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "clamp": lambda a, min=None, max=None: clipped(a, min, max, True),
    "clamp_min": lambda a, min: clipped(a, min, None, True),
    "clamp_max": lambda a, max: clipped(a, None, max, True),
    "hardtanh": lambda a, min_val=-1.0, max_val=1.0: clipped(a, min_val, max_val, False),
    "sigmoid": special.expit,
    "silu": lambda a: a * special.expit(a),
    "relu": common.relu,
    "leaky_relu": common.leaky_relu,
    "elu": common.elu,
    "gelu": common.gelu,
    "softplus": lambda a, beta=1.0, threshold=20.0: common.softplus(a, beta, threshold),
    "logsumexp": _reduction(common.log_sum_exp),
    "_softmax": lambda a, dim, _: np.exp(common.log_softmax(a, dim)),
    "_log_softmax": lambda a, dim, _: common.log_softmax(a, dim),
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "prod", "amax", "amin")},
    "polar": lambda size, angle: size * np.exp(1j * angle),
}
_AS_GIVEN: Rules = {
    **from_numpy("abs", "angle", "isnan", "isinf", "logical_and", "logical_or", "logical_xor", "logical_not"),
    **{name: _reduction(getattr(np, name)) for name in ("any", "all", "argmax", "argmin", "count_nonzero")},
    **dict.fromkeys(["clone", "_to_copy"], lambda a, **_: a),
    **dict.fromkeys(
        ["copy", "fill"], lambda target, source, *_: converted(source, target.dtype, target.graph)
    ),
    "zero": np.zeros_like,
    "conj_physical": np.conjugate,
    "where": _where,
    "masked_fill": lambda a, mask, value: _where(mask, converted(value, a.dtype, a.graph), a),
    "max": _extreme(np.max, np.argmax),
    "min": _extreme(np.min, np.argmin),
    "median": lambda a: np.sort(a, None)[(a.size - 1) // 2],
    "sort": _sort,
    "var": _spread(np.var),
    "std": _spread(np.std),
    "linalg_vector_norm": lambda a, ord=2, dim=None, keepdim=False, dtype=None: vector_norm(
        a.astype(numpy_dtype(dtype) if dtype else a.dtype), ord, _axes(dim), keepdim
    ),
    "native_layer_norm": _layer_norm,
    "nonzero": lambda a: np.argwhere(pinned(a != 0)),
    "equal": lambda a, b: a.shape == b.shape and bool(np.all(a == b)),
    "allclose": np.allclose,
    "_local_scalar_dense": _item,
}
# These only move entries about, and the positions of the arguments that supply them.
_MOVED_ARGUMENTS = {
    **dict.fromkeys(["cat", "stack", "repeat", "flip", "roll", "rot90", "tril", "triu", "diag_embed"], (0,)),
    **dict.fromkeys(["index", "index_select", "gather", "take", "masked_select", "embedding"], (0,)),
    **dict.fromkeys(["diagonal_copy", "block_diag", "reflection_pad1d", "replication_pad1d"], (0,)),
    **dict.fromkeys(["index_put", "constant_pad_nd"], (0, 2)),
    **dict.fromkeys(["scatter", "index_fill", "index_copy"], (0, 3)),
}
