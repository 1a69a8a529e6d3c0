"""NumPy's functions that select, fill and rearrange, and the rule for all that have none of their own."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pennylane_qntk.circuits.tracer.reductions  # noqa: F401 (it adds its rules to the table)
from pennylane_qntk.circuits import scalar_functions as f
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.tracer.dtypes import (
    as_dtype,
    converted,
    dtype_of,
    lifted,
    numbers_as,
    promoted_dtype,
    selected,
    stopped,
)
from pennylane_qntk.circuits.tracer.rounding import agreement_at, rounding_of, significant_bits
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import (
    ANY_OTHER_FUNCTION,
    BOOL,
    NUMPY_RULES,
    Traced,
    graph_in,
    mapped,
    nested,
    objects_of,
    pinned,
    present_values,
)
from pennylane_qntk.circuits.tracer.ufuncs import absolute
from pennylane_qntk.support.arrays import Array

# These move the entries of their first argument, and return a view of it whenever NumPy does.
_REARRANGING = (
    *(np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims, np.copy),
    *(np.flip, np.flipud, np.fliplr, np.roll, np.rot90, np.tile, np.repeat, np.broadcast_to, np.resize),
    *(np.diagonal, np.take, np.take_along_axis, np.delete, np.split, np.array_split, np.hsplit, np.vsplit),
)
_JOINING = (np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack)


def moved(run: Callable[[list[Any]], Array], operands: Any, sources: Sequence[int], dtype: Any) -> Any:
    """Return the result of a function that only moves the entries of some `operands`, and fills in zeros.

    `run` gets the operands, with serial numbers, as floats, in the arrays at the positions `sources`.
    """
    graph = graph_in(operands)
    pool = [np.zeros(1, object)]

    def numbered(source: Any) -> Array:
        start = sum(map(len, pool))
        pool.append(numbers_as(source, dtype, graph).ravel())
        return np.arange(start, start + len(pool[-1]), dtype=float).reshape(np.shape(source))

    serial_numbers = run([nested(numbered, v) if k in sources else v for k, v in enumerate(operands)])
    if np.isnan(serial_numbers).any():
        graph.refuse("an index is out of range")
    entries = np.concatenate(pool)[serial_numbers.astype(np.intp).ravel()]
    return as_dtype(entries.reshape(serial_numbers.shape), dtype, graph)


def _rearranging(function: Any) -> Callable[..., Any]:
    def rearrange(a: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = nested(pinned, (args, kwargs))
        if not isinstance(a, Traced):
            return function(a, *args, **kwargs)
        return nested(a.like, function(a.objects(), *args, **kwargs))

    return rearrange


def _joining(function: Any) -> Callable[..., Any]:
    def join(arrays: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        graph, dtype = graph_in(arrays), np.dtype(dtype or dtype_of(list(arrays)))
        numbers = [numbers_as(a, dtype, graph) for a in arrays]
        return as_dtype(function(numbers, *args, **kwargs), dtype, graph)

    return join


def _where(condition: Any, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(pinned(condition != 0))
    graph, dtype = graph_in([condition, branches]), promoted_dtype(*branches)

    def choose(truth: Any, if_true: Any, if_false: Any) -> Any:
        return selected(truth, if_true, if_false) if type(truth) is Real else if_true if truth else if_false

    numbers = (numbers_as(branch, dtype, graph) for branch in branches)
    return as_dtype(mapped(choose, numbers_as(condition, BOOL, graph), *numbers), dtype, graph)


def clipped(value: Any, low: Any, high: Any, slope_at_bounds: bool) -> Any:
    """Return `value` within its bounds. At a bound, torch's slope is 1 and autograd's is 0."""
    bounds = [(bound, side) for bound, side in ((low, 1.0), (high, -1.0)) if bound is not None]
    graph, dtype = graph_in([value, low, high]), promoted_dtype(value, *(bound for bound, _ in bounds))
    numbers = numbers_as(value, dtype, graph)
    for bound, side in bounds:

        def clip(number: Any, limit: Any, side: float = side) -> Any:
            # The result is continuous, so it needs no care for how a near tie is decided.
            margin = (lifted(number, graph) - limit) * side
            margin.note_kink()
            outside = margin.apply(f.LESS, 0.0)
            return selected(
                outside if slope_at_bounds else outside + margin.apply(f.EQUAL, 0.0), limit, number
            )

        numbers = mapped(clip, numbers, numbers_as(bound, dtype, graph))
    return as_dtype(numbers, dtype, graph)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return clipped(a, min if a_min is None else a_min, max if a_max is None else a_max, False)


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype == BOOL:
        a.graph.refuse("np.round of booleans has half precision")
    if a.dtype.kind != "f" and decimals >= 0:
        return a.copy()
    scale = 10.0 ** abs(decimals)
    return (np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale).astype(a.dtype)


def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    graph = graph_in([a, b])

    def is_close(one: Any, other: Any) -> Real:
        # A tolerance is there to keep ties away, so rounding needs no care.
        one, other = lifted(one, graph), lifted(other, graph)
        distance, limit = absolute(stopped(one - other)), absolute(stopped(other)) * rtol + atol
        close = distance.apply(f.LESS, limit) + distance.apply(f.EQUAL, limit)
        if type(one) is Real and one.node in graph.norms:
            graph.norm_tests.add(close.node)
        return close

    return as_dtype(mapped(is_close, objects_of(a), objects_of(b)), BOOL, graph)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    """Return a constant array that is traced all the same, since traced entries may be assigned to it."""
    dtype, graph = np.dtype(dtype or a.dtype), graph_in([a, fill_value])
    numbers = np.broadcast_to(numbers_as(fill_value, dtype, graph), a.shape if shape is None else shape)
    return as_dtype(numbers.copy(), dtype, graph)


def _part(name: str, val: Any) -> Any:
    """Return the part "real" or "imag" of an array."""
    if val.dtype.kind != "c":
        return val if name == "real" else np.zeros(val.shape, val.dtype)[()]
    if not val.shape:
        return getattr(val, name)
    return as_dtype(mapped(operator.attrgetter(name), val.objects()), np.finfo(val.dtype).dtype, val.graph)


def _nan_to_num(x: Any, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind in "biu":
        return x.copy()
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return _where(np.isnan(x), nan, _where(x == np.inf, high, _where(x == -np.inf, low, x)))


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = np.moveaxis(a, axis, 0)
    for _ in range(n):
        a = a[1:] != a[:-1] if a.dtype == BOOL else a[1:] - a[:-1]
    return np.moveaxis(a, 0, axis)


def _any_other_function(graph: Graph, function: Any, args: Any, kwargs: Any) -> Any:
    """Let NumPy's own code work on traced entries, and compare with what it gives for their values."""
    first_new = len(graph.values)
    real_args, real_kwargs = nested(_with_values, (args, kwargs))
    with np.errstate(all="ignore"):
        expected = function(*real_args, **real_kwargs)
        args, kwargs = nested(lambda v: v.objects() if isinstance(v, Traced) else v, (args, kwargs))
        result = function(*args, **kwargs)

    def checked(entries: Any, plain: Any) -> Any:
        if isinstance(plain, list | tuple):
            return type(plain)(map(checked, entries, plain))
        if graph_in(entries) is None and np.asarray(entries).dtype != object:
            if not np.array_equal(entries, plain):
                graph.refuse(f"np.{function.__name__} cannot be traced")
            return plain
        dtype = np.asarray(plain).dtype
        bits = significant_bits(dtype.name)
        traced = converted(entries, dtype, graph)
        tolerance = agreement_at(bits)
        if traced.shape != np.shape(plain) or not np.allclose(
            _with_values(traced), plain, tolerance, tolerance
        ):
            graph.refuse(f"np.{function.__name__} cannot be traced")
        for number in objects_of(traced).flat if dtype.kind == "f" else ():
            if type(number) is Real and number.node >= first_new:
                rounding_of(graph).doubt(number.node, bits)
        return traced

    return checked(result, expected)


def _with_values(value: Any) -> Any:
    """Return the present numbers of a traced value in its dtype, and anything else unchanged."""
    if not isinstance(value, Traced):
        return value
    values: Array = present_values(value)
    return (values if value.dtype.kind == "c" else values.real).astype(value.dtype)[()]


_RULES: dict[Any, Callable[..., Any]] = {
    ANY_OTHER_FUNCTION: _any_other_function,
    **{function: _rearranging(function) for function in _REARRANGING},
    **{function: _joining(function) for function in _JOINING},
    np.shape: operator.attrgetter("shape"),
    np.ndim: operator.attrgetter("ndim"),
    np.size: lambda a, axis=None: np.size(a.objects(), axis),
    np.real: lambda val: _part("real", val),
    np.imag: lambda val: _part("imag", val),
    np.angle: lambda z: np.arctan2(z.imag, z.real),
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.result_type: lambda *items: np.result_type(*(i.dtype if isinstance(i, Traced) else i for i in items)),
    np.real_if_close: lambda a: a if np.any(a.imag) else a.real,
    np.full_like: _full_like,
    np.ones_like: lambda a, *args, **kwargs: _full_like(a, 1, *args, **kwargs),
    **dict.fromkeys(
        [np.zeros_like, np.empty_like], lambda a, *args, **kwargs: _full_like(a, 0, *args, **kwargs)
    ),
    np.where: _where,
    np.nonzero: _where,
    np.clip: _clip,
    **dict.fromkeys([np.round, np.around], _round),
    np.fix: np.trunc,
    np.isclose: _isclose,
    np.allclose: lambda *args, **kwargs: all(np.ravel(_isclose(*args, **kwargs))),
    np.nan_to_num: _nan_to_num,
    np.diff: _diff,
    np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
}
NUMPY_RULES.update(_RULES)
