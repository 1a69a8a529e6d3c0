"""Gives the numbers of a graph the dtype that the user's code sees, and converts between dtypes."""

from typing import Any

import numpy as np

from pennylane_qntk.circuits import scalar_functions as f
from pennylane_qntk.circuits.errors import SampleDependent
from pennylane_qntk.circuits.graph import CONTINUOUS, Graph
from pennylane_qntk.circuits.tracer.rounding import DOUBLE_BITS, rounding_of, significant_bits
from pennylane_qntk.circuits.tracer.scalars import Complex, Real, Typed
from pennylane_qntk.circuits.tracer.traced import FLOAT, NUMPY_RULES, Traced, TracedArray, mapped, objects_of
from pennylane_qntk.support.arrays import Array, library_of, to_numpy

_PYTHON_NUMBERS = (int, float, complex)


def lifted(number: Any, graph: Graph) -> Any:
    """Return any number as a `Real` or `Complex` of `graph`."""
    if isinstance(number, Traced):
        return number
    if isinstance(number, complex):
        return Complex(number.real, number.imag, graph)
    return Real(graph, graph.constant(float(number)))


def dtype_of(value: Any) -> Any:
    """Return the dtype that NumPy would find. A Python number, which adapts to others, gives its type."""
    if type(value) in _PYTHON_NUMBERS:
        return type(value)
    if isinstance(value, Traced):
        return value.dtype
    if isinstance(value, list | tuple):
        return np.result_type(*{np.dtype(dtype_of(item)) for item in value} or [FLOAT])
    array = np.asarray(value) if library_of(value) == "numpy" else to_numpy(value, "a constant")
    return dtype_of(array.ravel().tolist()) if array.dtype == object else array.dtype


def promoted_dtype(*values: Any) -> Any:
    """Return the dtype in which NumPy combines `values`."""
    return np.result_type(*(v if type(v) in _PYTHON_NUMBERS else dtype_of(v) for v in values))


def leaves(graph: Graph, start: int, shape: tuple[int, ...], held: Any) -> Any:
    """Return the leaves from `start` on as an array of `shape`, held in the `ArrayType` `held`."""
    dtype = held.numpy_dtype
    rounding_of(graph).may_skip_rounding |= held.library == "autograd"
    nodes = range(start, start + int(np.prod(shape)) * (1 + (dtype.kind == "c")))
    numbers: list[Any] = [Real(graph, node) for node in nodes]
    if dtype.kind == "c":
        numbers = [Complex(*parts, graph) for parts in zip(numbers[::2], numbers[1::2], strict=True)]
    elif dtype.kind != "f":
        for node in nodes:
            graph.flags[node] &= ~CONTINUOUS
    elif (bits := significant_bits(held.dtype)) < DOUBLE_BITS:
        rounding_of(graph).narrow_leaves(nodes, bits)
    return as_dtype(np.fromiter(numbers, object, len(numbers)).reshape(shape), dtype, graph)


def as_dtype(numbers: Array, dtype: Any, graph: Graph) -> Any:
    """Return `numbers`, which `dtype` can hold as they are, as a traced array or scalar of that dtype."""
    if dtype.kind == "c":
        numbers = mapped(lambda n: Complex(n, 0.0, graph) if type(n) is Real else n, numbers)
    elif dtype != FLOAT:
        numbers = mapped(lambda n: Typed(n, dtype) if type(n) is Real else n, numbers)
    if numbers.ndim:
        return TracedArray(numbers, dtype, graph)
    return numbers[()] if isinstance(numbers[()], Traced) else _constant(numbers[()], dtype, graph)


def rounded_to(numbers: Array, dtype: Any, graph: Graph, inexact: bool = False) -> Any:
    """Return the exact results `numbers` as `dtype` holds them. If `inexact`, the last bits are unknown."""
    if dtype.kind in "iu":
        numbers = mapped(lambda number: _in_range(lifted(number, graph), dtype), numbers)
    elif dtype.kind == "f":
        bits = significant_bits(dtype.name)
        for number in numbers.flat if inexact else ():
            if type(number) is Real:
                rounding_of(graph).doubt(number.node, bits)
        numbers = narrowed(numbers, bits, graph)
    return as_dtype(numbers, dtype, graph)


def narrowed(numbers: Array, bits: int, graph: Graph) -> Array:
    """Mark real `numbers` as rounded to `bits` significant bits."""

    def narrow(number: Any) -> Any:
        if type(number) is not Real and f.expand(f.NARROW, float(number), float(bits))[0] == number:
            return number
        number = Real(graph, rounding_of(graph).narrowed(lifted(number, graph).node, bits))
        # Half precision that the circuit itself brings in changes more than last digits, so it is applied.
        is_applied = bits < min(significant_bits("float32"), rounding_of(graph).argument_bits)
        return number.apply(f.NARROW, float(bits)) if is_applied else number

    return mapped(narrow, numbers) if bits < DOUBLE_BITS else numbers


def numbers_as(value: Any, dtype: Any, graph: Graph) -> Array:
    """Return the numbers in `value`, converted as NumPy converts them to `dtype`."""
    numbers, source = objects_of(value), dtype_of(value)
    is_weak, source = type(value) in _PYTHON_NUMBERS, np.dtype(source)
    if source == dtype or dtype.kind == "c" or source.kind == "b":
        return numbers
    if dtype.kind == "b":
        return mapped(lambda number: is_nonzero(lifted(number, graph)), numbers)
    if source.kind == "c":
        numbers = mapped(lambda number: number.real, numbers)
    if dtype.kind == "f":
        is_exact = source.kind in "iu" or np.can_cast(source, dtype)
        return numbers if is_exact else narrowed(numbers, significant_bits(dtype.name), graph)
    if source.kind in "fc":
        numbers = mapped(lambda number: truncated(lifted(number, graph)), numbers)
    elif is_weak or np.can_cast(source, dtype):
        return numbers
    return mapped(lambda number: _in_range(lifted(number, graph), dtype), numbers)


def converted(value: Any, dtype: Any, graph: Graph) -> Any:
    """Return a traced copy of any array-like in `dtype`."""
    return as_dtype(numbers_as(value, dtype, graph).copy(order="K"), dtype, graph)


def stopped(number: Any) -> Any:
    """Return any number without its derivative."""
    if type(number) is Complex:
        return Complex(stopped(number.real), stopped(number.imag), number.graph)
    return number.stopped() if type(number) is Real else number


def is_nonzero(number: Any) -> Real:
    if type(number) is Complex:
        number = lifted(number.squared_modulus(), number.graph)
    return 1.0 - number.decide(f.EQUAL, 0.0)


def selected(condition: Real, if_true: Any, if_false: Any) -> Any:
    """Return one of two numbers by a `condition` of 0 or 1, without a branch."""
    if isinstance(if_true, complex) or isinstance(if_false, complex):
        parts = [selected(condition, getattr(if_true, p), getattr(if_false, p)) for p in ("real", "imag")]
        return Complex(parts[0], parts[1], condition.graph)
    lift = condition.lift
    return lift(if_true).apply(f.KEEP, condition) + lift(if_false).apply(f.KEEP, 1.0 - condition)


def truncated(number: Real) -> Real:
    """Return `number` rounded towards zero."""
    return selected(number.apply(f.LESS, 0.0), -(-number).decide(f.FLOOR), number.decide(f.FLOOR))


def _in_range(number: Real, dtype: Any) -> Real:
    """Leave out the samples for which an integer overflows, or outgrows the digits of a float."""
    limits, graph = np.iinfo(dtype), number.graph
    low, high = max(limits.min - 1, -(2.0**DOUBLE_BITS)), min(limits.max + 1, 2.0**DOUBLE_BITS)
    if not graph.pin((number.lift(low).apply(f.LESS, number) * number.apply(f.LESS, high)).node):
        graph.refuse(f"an integer overflows {dtype.name} for some samples", SampleDependent)
    return number


def _constant(number: Any, dtype: Any, graph: Graph) -> Any:
    """Return a plain number as a traced scalar of `dtype`."""
    number = lifted(complex(number) if dtype.kind == "c" else number, graph)
    return number if dtype == FLOAT or dtype.kind == "c" else Typed(number, dtype)


def _astype(value: Traced, dtype: Any, copy: bool = True) -> Any:
    if np.dtype(dtype).kind not in "biufc":
        value.graph.refuse(f"an array is converted to dtype {np.dtype(dtype)}")
    return value if value.dtype == dtype and not copy else converted(value, np.dtype(dtype), value.graph)


NUMPY_RULES.update({np.astype: _astype, "assigned": converted, "constant": _constant})
