"""Sums, products, extremes, norms and sorting of traced arrays, with NumPy's arguments and dtypes."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pennylane_qntk.circuits import scalar_functions as f
from pennylane_qntk.circuits.errors import SampleDependent
from pennylane_qntk.circuits.tracer.dtypes import (
    as_dtype,
    converted,
    dtype_of,
    lifted,
    numbers_as,
    promoted_dtype,
    rounded_to,
    selected,
)
from pennylane_qntk.circuits.tracer.scalars import Complex, Real
from pennylane_qntk.circuits.tracer.traced import BOOL, FLOAT, INT, NUMPY_RULES, graph_in, mapped, objects_of
from pennylane_qntk.circuits.tracer.ufuncs import less, maximum

# Sorting without branches compares every pair of entries.
_MOST_SORTED = 256


def _reduced(combine: Callable[[list[Any]], Any], value: Any, dtype: Any, axis: Any, keepdims: bool) -> Any:
    """Return an object array of `combine` of the numbers along `axis`, converted to `dtype` first."""
    graph = graph_in(value)
    numbers = numbers_as(value, dtype, graph)
    axes = tuple(range(numbers.ndim)) if axis is None or not numbers.ndim else axis
    axes = normalize_axis_tuple(axes, numbers.ndim)
    kept = [1 if k in axes else size for k, size in enumerate(numbers.shape) if keepdims or k not in axes]
    rows = np.moveaxis(numbers, axes, range(-len(axes), 0))
    rows = rows.reshape(math.prod(kept), math.prod(numbers.shape[k] for k in axes))
    results = (combine([lifted(number, graph) for number in row]) for row in rows)
    return np.fromiter(results, object, len(rows)).reshape(kept)


def _along(change: Callable[[list[Any]], Any], value: Any, dtype: Any, axis: int | None) -> Any:
    """Return an object array in which `change` has replaced each list of numbers along `axis`."""
    graph = graph_in(value)
    numbers = numbers_as(value, dtype, graph)
    numbers, axis = (numbers.flatten(), 0) if axis is None else (numbers.copy(), axis)
    rows = np.moveaxis(np.atleast_1d(numbers), axis, -1)
    for index in np.ndindex(rows.shape[:-1]):
        rows[index] = np.fromiter(change([lifted(n, graph) for n in rows[index]]), object, rows.shape[-1])
    return numbers


def _accumulator(value: Any, dtype: Any) -> Any:
    return np.sum(np.empty(0, dtype_of(value)), dtype=dtype).dtype


def _floating(value: Any) -> Any:
    dtype = dtype_of(value)
    return dtype if dtype.kind in "fc" else FLOAT


def _folding(operation: Any, if_empty: float) -> Callable[..., Any]:
    def fold(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        def combine(row: list[Any]) -> Any:
            return functools.reduce(operation, row) if row else if_empty

        dtype = _accumulator(a, dtype)
        return rounded_to(_reduced(combine, a, dtype, axis, keepdims), dtype, graph_in(a), inexact=True)

    return fold


def _accumulating(operation: Any) -> Callable[..., Any]:
    def accumulate(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        dtype = _accumulator(a, dtype)
        numbers = _along(lambda row: itertools.accumulate(row, operation), a, dtype, axis)
        return rounded_to(numbers, dtype, graph_in(a), inexact=True)

    return accumulate


_sum = _folding(operator.add, 0.0)


def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    total = _sum(a, axis, dtype or _floating(a), keepdims=keepdims)
    return total / (a.size // total.size)


def _squared_sizes(value: Any) -> Any:
    return value.real * value.real + value.imag * value.imag if value.dtype.kind == "c" else value * value


def _variance(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    total = _sum(_squared_sizes(a - _mean(a, axis, keepdims=True)), axis, keepdims=keepdims)
    return total / max(a.size // total.size - ddof, 0)


def _deviation(a: Any, *args: Any, **kwargs: Any) -> Any:
    variance = _variance(a, *args, **kwargs)
    roots = mapped(lambda number: lifted(number, a.graph).modulus(), objects_of(variance))
    return rounded_to(roots, variance.dtype, a.graph)


def _largest(row: list[Real]) -> Real:
    """Return the largest entry. Those that tie share the slope equally, as in autograd, torch and JAX."""
    largest = functools.reduce(maximum, [number.stopped() for number in row])
    if not any(number.live for number in row):
        return largest
    ties = [number.apply(f.EQUAL, largest) for number in row]
    slopes = [(number - number.stopped()).apply(f.KEEP, tie) for number, tie in zip(row, ties, strict=True)]
    return largest + functools.reduce(operator.add, slopes) / functools.reduce(operator.add, ties)


def _first_largest(row: list[Real]) -> Real:
    place, best = row[0].lift(0.0), row[0]
    for index, number in enumerate(row[1:], 1):
        place, best = selected(less(best, number), float(index), place), maximum(best, number)
    return place


def _choosing(
    choose: Callable[[list[Real]], Real], result: Any = None, operands: Any = None
) -> Callable[..., Any]:
    """Return a reduction that rounds nothing. `result` and `operands` are dtypes, by default the array's."""

    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype.kind == "c" and operands is None:
            a.graph.refuse("complex numbers are ordered")
        return as_dtype(_reduced(choose, a, operands or a.dtype, axis, keepdims), result or a.dtype, a.graph)

    return reduce


def _negated(row: list[Real]) -> list[Real]:
    return [-number for number in row]


def _in_order(row: list[Real], items: list[Any]) -> list[Real]:
    """Return `items` in the stable order that sorts `row`."""
    if len(row) > _MOST_SORTED:
        row[0].graph.refuse(f"more than {_MOST_SORTED} numbers are sorted")
    ranks = [row[0].lift(0.0)] * len(row)
    for early, late in itertools.combinations(range(len(row)), 2):
        swapped = less(row[late], row[early])
        ranks[early], ranks[late] = ranks[early] + swapped, ranks[late] + (1.0 - swapped)
    pairs = [(rank, rank.lift(item)) for rank, item in zip(ranks, items, strict=True)]
    return [
        functools.reduce(
            operator.add, (item.apply(f.KEEP, rank.apply(f.EQUAL, place)) for rank, item in pairs)
        )
        for place in range(len(row))
    ]


def _sort(a: Any, axis: int | None = -1) -> Any:
    return as_dtype(_along(lambda row: _in_order(row, row), a, a.dtype, axis), a.dtype, a.graph)


def _argsort(a: Any, axis: int | None = -1, kind: str | None = None, stable: bool | None = None) -> Any:
    if kind != "stable" and not stable:  # the order of equal entries is then NumPy's secret
        ordered = np.moveaxis(_sort(a, axis), axis or 0, 0)
        if np.any(ordered[1:] == ordered[:-1]):
            a.graph.refuse("equal numbers are put in order by argsort", SampleDependent)
    return as_dtype(_along(lambda row: _in_order(row, list(range(len(row)))), a, a.dtype, axis), INT, a.graph)


def _median(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    def middle(row: list[Real]) -> Real:
        ordered = _in_order(row, row)
        return (ordered[(len(row) - 1) // 2] + ordered[len(row) // 2]) / 2.0

    return rounded_to(_reduced(middle, a, a.dtype, axis, keepdims), _floating(a), a.graph)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the norm of vectors, or the Frobenius norm of matrices."""
    x = x.astype(_floating(x), copy=False)
    if ord is not None and ord != "fro" and (x.ndim if axis is None else np.size(axis)) != 1:
        x.graph.refuse("the only norm of a matrix that is traced is Frobenius's")
    return vector_norm(x, 2 if ord is None or ord == "fro" else ord, axis, keepdims)


def vector_norm(x: Any, power: float, axis: Any, keepdims: bool) -> Any:
    """Return the `power` norm of all the entries along `axis`."""
    if math.isinf(power):
        return (np.max if power > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if power != 2:
        total = _sum(abs(x) ** power if power else (x != 0) * 1.0, axis, keepdims=keepdims)
        return total if power in (0, 1) else total ** (1 / power)

    def length(row: list[Any]) -> Real:
        squares = [number.squared_modulus() if type(number) is Complex else number * number for number in row]
        return lifted(functools.reduce(operator.add, squares), x.graph).modulus()

    lengths = rounded_to(_reduced(length, x, x.dtype, axis, keepdims), np.finfo(x.dtype).dtype, x.graph, True)
    x.graph.norms.update(number.node for number in objects_of(lengths).flat)
    return lengths


def _contracting(function: Any) -> Callable[..., Any]:
    """Return `function`, a sum of products of its first two arguments, for traced arrays."""

    def contract(a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        graph, dtype = graph_in([a, b]), np.result_type(dtype_of(a), dtype_of(b))
        numbers = function(numbers_as(a, dtype, graph), numbers_as(b, dtype, graph), *args, **kwargs)
        totals = rounded_to(objects_of(numbers), INT if dtype == BOOL else dtype, graph, inexact=True)
        return converted(totals, BOOL, graph) if dtype == BOOL else totals

    return contract


def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    graph, dtype = graph_in(operands), promoted_dtype(*operands)
    if dtype == BOOL:
        graph.refuse("np.einsum is applied to booleans")
    numbers = np.einsum(subscripts, *(numbers_as(operand, dtype, graph) for operand in operands))
    return rounded_to(objects_of(numbers), dtype, graph, inexact=True)


_max, _min = _choosing(_largest), _choosing(lambda row: -_largest(_negated(row)))
_RULES: dict[Any, Callable[..., Any]] = {
    np.sum: _sum,
    np.prod: _folding(operator.mul, 1.0),
    np.cumsum: _accumulating(operator.add),
    np.cumprod: _accumulating(operator.mul),
    np.mean: _mean,
    np.var: _variance,
    np.std: _deviation,
    **dict.fromkeys([np.max, np.amax], _max),
    **dict.fromkeys([np.min, np.amin], _min),
    np.ptp: lambda *args, **kwargs: _max(*args, **kwargs) - _min(*args, **kwargs),
    np.argmax: _choosing(_first_largest, INT),
    np.argmin: _choosing(lambda row: _first_largest(_negated(row)), INT),
    np.any: _choosing(lambda row: functools.reduce(maximum, row), BOOL, BOOL),
    np.all: _choosing(lambda row: functools.reduce(operator.mul, row), BOOL, BOOL),
    np.count_nonzero: lambda a, axis=None, keepdims=False: _sum(a != 0, axis, keepdims=keepdims),
    np.sort: _sort,
    np.argsort: _argsort,
    np.median: _median,
    np.linalg.norm: norm,
    np.einsum: _einsum,
    np.trace: lambda a, *args, **kwargs: _sum(np.diagonal(a, *args, **kwargs), -1),
    "matmul": _contracting(np.matmul),
    **{function: _contracting(function) for function in (np.dot, np.inner, np.tensordot)},
}
NUMPY_RULES.update(_RULES)
for _method, _function in {
    "add.reduce": np.sum,
    "multiply.reduce": np.prod,
    "maximum.reduce": np.max,
    "minimum.reduce": np.min,
    "add.accumulate": np.cumsum,
    "multiply.accumulate": np.cumprod,
}.items():
    NUMPY_RULES[_method] = lambda a, axis=0, rule=_RULES[_function], **options: rule(a, axis, **options)
