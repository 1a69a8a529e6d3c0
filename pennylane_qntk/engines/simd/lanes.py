"""A Numba number type that holds one value for each of eight samples, in SIMD registers.

A number may have an imaginary part, and a tangent that follows the product rule. The type says which
parts exist, so absent ones cost nothing, and a loop written once also runs on dual numbers: there it
returns its own derivative along a direction. LLVM splits the vectors on CPUs with narrower registers.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.types import CPointer

from pennylane_qntk.engines.simd.tiles import LANES
from pennylane_qntk.support.compat import cgutils
from pennylane_qntk.support.numba_jit import inlined, routine

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDICES = ir.VectorType(ir.IntType(32), LANES)
_ZERO = ir.Constant(_VECTOR, [0.0] * LANES)

# A part is (power of i, power of the infinitesimal).
Part = tuple[int, int]
Number = dict[Part, Any]


class _WithParts(types.Type):
    def __init__(self, parts: Any) -> None:
        self.parts = tuple(sorted(parts))
        super().__init__(f"{type(self).__name__}{self.parts}")


class Lanes(_WithParts):
    """A number for each lane."""


class RowPointer(_WithParts):
    """A pointer to consecutive `Lanes`."""


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.ArrayType(_VECTOR, len(kind.parts)))


@register_model(RowPointer)
class _RowPointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RowPointer) -> None:
        super().__init__(manager, kind, _VECTOR.as_pointer())


class _NoCode:
    """Stands in for an LLVM builder, to find which parts a result has."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: _ZERO


def _unpack(context: Any, builder: Any, kind: Any, value: Any) -> Number:
    if isinstance(kind, Lanes):
        return {part: builder.extract_value(value, k) for k, part in enumerate(kind.parts)}
    if isinstance(kind, types.Complex):
        scalars = [builder.extract_value(value, k) for k in range(2)]
    else:
        scalars = [context.cast(builder, value, kind, types.float64)]
    firsts = (builder.insert_element(_ZERO, scalar, ir.IntType(32)(0)) for scalar in scalars)
    everywhere = ir.Constant(_INDICES, None)
    return {(k, 0): builder.shuffle_vector(first, _ZERO, everywhere) for k, first in enumerate(firsts)}


def _constant(value: float) -> Any:
    return ir.Constant(_VECTOR, [value] * LANES)


def _pack(builder: Any, number: Number) -> Any:
    return cgutils.pack_array(builder, [number[part] for part in sorted(number)], _VECTOR)


def _implement(function: Any, arity: int, rule: Callable[..., Number]) -> None:
    """Make ``rule(builder, *numbers)`` the meaning of `function` when an operand is `Lanes`."""

    def result_type(*kinds: Any) -> Lanes | None:
        if not any(isinstance(kind, Lanes) for kind in kinds):
            return None
        if not all(isinstance(kind, Lanes | types.Number) for kind in kinds):
            return None
        return Lanes(rule(_NoCode(), *(_unpack(_NoCode(), _NoCode(), kind, None) for kind in kinds)))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = [_unpack(context, builder, *pair) for pair in zip(signature.args, values, strict=True)]
        return _pack(builder, rule(builder, *numbers))

    typers = (lambda a: result_type(a), lambda a, b: result_type(a, b), lambda a, b, c: result_type(a, b, c))
    type_callable(function)(lambda context: typers[arity - 1])
    for kinds in itertools.product((Lanes, types.Number), repeat=arity):
        if Lanes in kinds:
            lower_builtin(function, *kinds)(emit)


def _operation(rule: Callable[..., Number]) -> Any:
    """Turn ``rule(builder, *numbers)`` into a function of the numbers, for use in compiled loops."""
    _implement(rule, rule.__code__.co_argcount - 1, rule)
    return rule


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    if isinstance(builder, _NoCode):
        return _ZERO
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64")
    return builder.call(function, vectors)


def _negate(builder: Any, a: Number) -> Number:
    return {part: builder.fneg(vector) for part, vector in a.items()}


def _add(builder: Any, a: Number, b: Number) -> Number:
    return a | b | {part: builder.fadd(a[part], b[part]) for part in sorted(a.keys() & b.keys())}


@_operation
def multiply_add(builder: Any, a: Number, b: Number, c: Number) -> Number:
    """``a * b + c``"""
    total = dict(c)
    for ((i, s), left), ((j, t), right) in itertools.product(a.items(), b.items()):
        if s + t < 2:
            part, factor = (i ^ j, s + t), builder.fneg(left) if i & j else left
            if part in total:
                total[part] = _call(builder, "fmuladd", factor, right, total[part])
            else:
                total[part] = builder.fmul(factor, right)
    return total


_implement(operator.neg, 1, _negate)
_implement(operator.add, 2, _add)
_implement(operator.sub, 2, lambda builder, a, b: _add(builder, a, _negate(builder, b)))
_implement(operator.mul, 2, lambda builder, a, b: multiply_add(builder, a, b, {}))


@_operation
def conjugate(builder: Any, a: Number) -> Number:
    return {part: builder.fneg(vector) if part[0] else vector for part, vector in a.items()}


@_operation
def real(builder: Any, a: Number) -> Number:
    return {part: vector for part, vector in a.items() if not part[0]}


@_operation
def imag(builder: Any, a: Number) -> Number:
    return {(0, t): vector for (i, t), vector in a.items() if i}


@_operation
def times_i(builder: Any, a: Number) -> Number:
    return {(1 - i, t): builder.fneg(vector) if i else vector for (i, t), vector in a.items()}


@_operation
def zero_like(builder: Any, a: Number) -> Number:
    return dict.fromkeys(a, _ZERO)


def _shuffle(source: Callable[[int], int]) -> Any:
    """Return the operation whose lane ``k`` is lane ``source(k)`` of its two operands laid end to end."""
    order = ir.Constant(_INDICES, [source(lane) for lane in range(LANES)])
    return _operation(
        lambda builder, a, b: {part: builder.shuffle_vector(a[part], b[part], order) for part in a}
    )


def _shuffles(bit: int) -> tuple[Any, Any, Any]:
    return (
        _shuffle(lambda lane: lane ^ bit),
        _shuffle(lambda lane: (lane & ~bit) + LANES * bool(lane & bit)),
        _shuffle(lambda lane: (lane | bit) + LANES * bool(lane & bit)),
    )


(_flip_1, _low_1, _high_1), (_flip_2, _low_2, _high_2), (_flip_4, _low_4, _high_4) = map(_shuffles, (1, 2, 4))


@inlined
def flip_lanes(a: Any, bits: int) -> Any:
    """Move lane ``k`` to lane ``k ^ bits``."""
    a = _flip_1(a, a) if bits & 1 else a
    a = _flip_2(a, a) if bits & 2 else a
    return _flip_4(a, a) if bits & 4 else a


@routine
def sum_lanes(a: Any) -> Any:
    a = a + _flip_1(a, a)
    a = a + _flip_2(a, a)
    return a + _flip_4(a, a)


@inlined
def trade_lanes(a: Any, b: Any, bit: int) -> tuple[Any, Any]:
    """Swap the lanes of `a` whose number has `bit` with the lanes of `b` whose number lacks it."""
    if bit == 1:
        return _low_1(a, b), _high_1(a, b)
    if bit == 2:
        return _low_2(a, b), _high_2(a, b)
    return _low_4(a, b), _high_4(a, b)


# pi/2 as a sum of two doubles. With a fused multiply-add that reduces angles up to 1e15 to full accuracy.
_QUARTER_TURN = (math.pi / 2, 6.123233995736766e-17)
_LARGEST_REDUCED = 1e14


def _redo_large_angles(builder: Any, angles: Any, result: Number) -> Number:
    """Take the lanes of ``exp(i angles)`` that are too large for `_QUARTER_TURN` from the C library."""
    if isinstance(builder, _NoCode):
        return result
    is_large = builder.fcmp_ordered(">", _call(builder, "fabs", angles), _constant(_LARGEST_REDUCED))
    no_lanes = ir.IntType(LANES)(0)
    slots = {part: cgutils.alloca_once_value(builder, vector) for part, vector in result.items()}
    any_large = builder.icmp_unsigned("!=", builder.bitcast(is_large, no_lanes.type), no_lanes)
    with builder.if_then(any_large, likely=False):
        for part, name in (((0, 0), "cos"), ((1, 0), "sin")):
            builder.store(builder.select(is_large, _call(builder, name, angles), result[part]), slots[part])
    return {part: builder.load(slot) for part, slot in slots.items()}


@_operation
def exp_i(builder: Any, angle: Number) -> Number:
    """``cos(angle) + i sin(angle)``. The C library has no vector form, and eight calls cost a small gate."""
    turns = _call(builder, "rint", builder.fmul(angle[0, 0], _constant(2 / math.pi)))
    rest = angle[0, 0]
    for piece in _QUARTER_TURN:
        rest = _call(builder, "fma", turns, _constant(-piece), rest)
    square = builder.fmul(rest, rest)
    series = []
    for odd in (0, 1):
        total = _ZERO
        for k in range(8, -1, -1):
            coefficient = _constant((-1) ** k / math.factorial(2 * k + odd))
            total = _call(builder, "fmuladd", total, square, coefficient)
        series.append(builder.fmul(total, rest) if odd else total)
    # Multiply by i ** turns: with turns reduced to -2..2, that is (1 - |turns|) + i turns (2 - |turns|).
    whole_turns = _call(builder, "rint", builder.fmul(turns, _constant(0.25)))
    turns = _call(builder, "fmuladd", whole_turns, _constant(-4.0), turns)
    size = _call(builder, "fabs", turns)
    quadrant = {
        (0, 0): builder.fsub(_constant(1.0), size),
        (1, 0): builder.fmul(turns, builder.fsub(_constant(2.0), size)),
    }
    result = multiply_add(builder, quadrant, {(0, 0): series[0], (1, 0): series[1]}, {})
    result = _redo_large_angles(builder, angle[0, 0], result)
    return multiply_add(builder, result, {(1, 1): angle[0, 1]}, result) if (0, 1) in angle else result


def _row_address(builder: Any, kind: RowPointer, pointer: Any, index: Any, part: int = 0) -> Any:
    first = builder.mul(index, index.type(len(kind.parts)))
    return builder.gep(pointer, [builder.add(first, index.type(part))])


type_callable(operator.getitem)(
    lambda _: lambda rows, index: Lanes(rows.parts) if isinstance(rows, RowPointer) else None
)
type_callable(operator.setitem)(
    lambda _: lambda rows, index, value: types.none if isinstance(rows, RowPointer) else None
)
type_callable(operator.add)(lambda _: lambda rows, count: rows if isinstance(rows, RowPointer) else None)


@lower_builtin(operator.getitem, RowPointer, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, (pointer, index) = signature.args[0], values
    addresses = {part: _row_address(builder, kind, pointer, index, k) for k, part in enumerate(kind.parts)}
    return _pack(builder, {part: builder.load(address, align=8) for part, address in addresses.items()})


@lower_builtin(operator.setitem, RowPointer, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    number = _unpack(context, builder, signature.args[2], values[2])
    if not number.keys() <= set(kind.parts):
        raise TypeError(f"{signature.args[2]} does not fit in {kind}")
    for k, part in enumerate(kind.parts):
        builder.store(number.get(part, _ZERO), _row_address(builder, kind, values[0], values[1], k), align=8)
    return context.get_dummy_value()


@lower_builtin(operator.add, RowPointer, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _row_address(builder, signature.args[0], *values)


@intrinsic
def rows(_: Any, array: Any) -> Any:
    """Point at the start of a contiguous array of `PLAIN` or `DUAL` rows."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = context.make_array(array)(context, builder, values[0]).data
        return builder.bitcast(start, _VECTOR.as_pointer())

    return RowPointer((0, t) for t in range(len(array.dtype.fields)))(array), emit


@intrinsic
def as_complex(_: Any, pointer: Any) -> Any:
    """Read pairs of real rows as complex ones."""
    kind = RowPointer((i, t) for i in (0, 1) for _, t in pointer.parts)
    return kind(pointer), lambda context, builder, signature, values: values[0]


@intrinsic
def scalars(_: Any, pointer: Any) -> Any:
    """Point at a row's doubles: the value in each lane, then any tangents."""
    kind = CPointer(types.float64)
    return kind(pointer), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(kind)
    )


@intrinsic
def has_tangents(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda *_: ir.IntType(1)((0, 1) in pointer.parts)


@intrinsic
def is_zero(_: Any, number: Any) -> Any:
    """Whether every part is zero in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        nonzero = no_lanes = ir.IntType(LANES)(0)
        for vector in _unpack(context, builder, number, values[0]).values():
            differs = builder.fcmp_unordered("!=", vector, _ZERO)
            nonzero = builder.or_(nonzero, builder.bitcast(differs, no_lanes.type))
        return builder.icmp_unsigned("==", nonzero, no_lanes)

    return types.boolean(number), emit


@intrinsic
def is_set(_: Any, flag: Any) -> Any:
    """Whether the byte ``flag[0]``, which another thread writes, is not zero. Loops read it anew."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        byte = builder.load_atomic(context.make_array(flag)(context, builder, values[0]).data, "monotonic", 1)
        return builder.icmp_unsigned("!=", byte, byte.type(0))

    return types.boolean(flag), emit


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, _, values: builder.cttz(values[0], ir.IntType(1)(1))


@intrinsic
def count_ones(_: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, _, values: builder.ctpop(values[0])
