"""NumPy's elementwise functions. NumPy itself resolves the dtypes, and a rule gives each number."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from pennylane_qntk.circuits import scalar_functions as f
from pennylane_qntk.circuits.graph import INEXACT
from pennylane_qntk.circuits.tracer.dtypes import (
    as_dtype,
    dtype_of,
    is_nonzero,
    lifted,
    numbers_as,
    rounded_to,
    selected,
    stopped,
    truncated,
)
from pennylane_qntk.circuits.tracer.rounding import rounding_of
from pennylane_qntk.circuits.tracer.scalars import Complex, Real, Scalar
from pennylane_qntk.circuits.tracer.traced import NUMPY_RULES, as_method, graph_in, mapped

Rules = dict[Any, Callable[..., Any]]


def less(a: Real, b: Any) -> Real:
    return a.decide(f.LESS, b)


def equal(a: Any, b: Any) -> Real:
    if type(a) is Complex or isinstance(b, complex):
        return 1.0 - is_nonzero(a - b)
    return a.decide(f.EQUAL, b)


def maximum(a: Real, b: Any) -> Real:
    return a.apply(f.MAXIMUM, b)


def minimum(a: Real, b: Any) -> Real:
    return -maximum(-a, -b)


def absolute(a: Any) -> Any:
    if type(a) is Complex:
        return lifted(a.squared_modulus(), a.graph).modulus()
    a.note_kink()
    size = a.apply(f.ABS)
    a.graph.squares[size.node] = (a * a).node
    return size


def sign(a: Real) -> Real:
    return less(a.lift(0.0), a) - less(a, 0.0)


def _power(a: Any, b: Any) -> Any:
    if type(b) in (int, float) and b == 2:
        return a * a
    if type(a) is Complex:
        if type(b) not in (int, float) or b % 1 or not 0 < b < 64:
            a.graph.refuse("a complex number is raised to a power")
        return functools.reduce(operator.mul, [a] * int(b))
    if type(b) in (int, float) and b > 2 and b % 2 == 0 and a.node in a.graph.squares:
        return _power(a * a, b / 2)
    return a.apply(f.POWER, b)


def _fmod(a: Real, b: Any) -> Real:
    """Return C's remainder. It jumps, so it takes its operands with the digits of the user's library."""
    graph, rounding, b = a.graph, rounding_of(a.graph), a.lift(b)
    if (graph.flags[a.node] | graph.flags[b.node]) & INEXACT:
        (a / b).decide(f.FLOOR)
    return Real(graph, graph.apply(f.FMOD, rounding.as_held(a.node), rounding.as_held(b.node)))


def _wraps_around(a: Real, b: Any) -> Real:
    """Return 1 where the remainder of ``a / b`` has another sign than `b`."""
    return (_fmod(a, b) * b).apply(f.LESS, 0.0)


def _remainder(a: Real, b: Any) -> Real:
    return _fmod(a, b) + a.lift(b).apply(f.KEEP, _wraps_around(a, b))


def _floor_divide(a: Real, b: Any) -> Real:
    return ((a - _fmod(a, b)) / b).apply(f.ROUND) - _wraps_around(a, b)


def _exp(a: Any) -> Any:
    if type(a) is Real:
        return a.apply(f.EXP)
    return Complex(np.cos(a.imag), np.sin(a.imag), a.graph) * np.exp(a.real)


def _log_add_exp(a: Real, b: Any) -> Real:
    larger = maximum(a, b).stopped()
    return larger + (_exp(a - larger) + _exp(b - larger)).apply(f.LOG)


def _arcsinh(a: Real) -> Real:
    side = 1.0 - 2.0 * a.apply(f.LESS, 0.0)
    return side * (side * a + a * a / (1.0 + (1.0 + a * a).apply(f.POWER, 0.5))).apply(f.LOG1P)


def _bits_and(a: Real, mask: Any) -> Real:
    if type(mask) is Real or mask < 0:
        a.graph.refuse("& between integers is traced only with a constant on its right")
    bits = [2.0**k for k in range(int(mask).bit_length()) if int(mask) >> k & 1]
    return sum((_remainder(_floor_divide(a, bit), 2.0) * bit for bit in bits), a.lift(0.0))


def _size(a: Any) -> Real:
    return absolute(stopped(a))


# Their results need no rounding: the dtype holds them already.
_SELECTING: Rules = {
    np.less: less,
    np.greater: lambda a, b: less(a.lift(b), a),
    np.less_equal: lambda a, b: less(a, b) + equal(a, b),  # not "not greater", which NaN is too
    np.greater_equal: lambda a, b: less(a.lift(b), a) + equal(a, b),
    np.equal: equal,
    np.not_equal: lambda a, b: 1.0 - equal(a, b),
    np.logical_and: lambda a, b: is_nonzero(a) * is_nonzero(a.lift(b)),
    np.logical_or: lambda a, b: maximum(is_nonzero(a), is_nonzero(a.lift(b))),
    np.logical_xor: lambda a, b: 1.0 - equal(is_nonzero(a), is_nonzero(a.lift(b))),
    np.logical_not: lambda a: 1.0 - is_nonzero(a),
    np.isnan: lambda a: 1.0 - _size(a).apply(f.EQUAL, _size(a)),
    np.isinf: lambda a: _size(a).apply(f.EQUAL, math.inf),
    np.isfinite: lambda a: _size(a).apply(f.LESS, math.inf),
    np.maximum: maximum,
    np.minimum: minimum,
    np.fmax: lambda a, b: selected(equal(a, a), selected(equal(a.lift(b), b), maximum(a, b), a), b),
    np.fmin: lambda a, b: selected(equal(a, a), selected(equal(a.lift(b), b), minimum(a, b), a), b),
    np.sign: sign,
    np.heaviside: lambda a, b: selected(equal(a, 0.0), b, less(a.lift(0.0), a)),
    np.floor: lambda a: a.decide(f.FLOOR),
    np.ceil: lambda a: -(-a).decide(f.FLOOR),
    np.rint: lambda a: a.decide(f.ROUND),
    np.trunc: truncated,
    np.positive: lambda a: a,
    np.conjugate: lambda a: a if type(a) is Real else a.conjugate(),
    np.fmod: _fmod,
}
# IEEE 754 fixes every bit of these.
_EXACT: Rules = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.square: lambda a: a * a,
    np.sqrt: lambda a: _power(a, 0.5),
    np.reciprocal: lambda a: 1.0 / a,
    np.absolute: absolute,
    np.fabs: absolute,
    np.remainder: _remainder,
    np.floor_divide: _floor_divide,
    np.bitwise_and: _bits_and,
    np.left_shift: lambda a, b: a * 2.0**b,
    np.right_shift: lambda a, b: _floor_divide(a, 2.0**b),
}
# Each of these is one step of a graph.
_STEPS: dict[Any, int] = {np.sin: f.SIN, np.cos: f.COS, np.tanh: f.TANH, np.log: f.LOG, np.log1p: f.LOG1P}
_STEPS |= {np.arcsin: f.ARCSIN, np.arccos: f.ARCCOS, np.arctan: f.ARCTAN2}
_STEPS |= {np.expm1: f.EXPM1, special.erf: f.ERF}
# Libraries differ in the last bits of these.
_INEXACT: Rules = {
    **{ufunc: operator.methodcaller("apply", code) for ufunc, code in _STEPS.items()},
    np.power: _power,
    np.float_power: _power,
    np.exp: _exp,
    np.exp2: lambda a: a.lift(2.0).apply(f.POWER, a),
    np.log2: lambda a: a.apply(f.LOG) / math.log(2),
    np.log10: lambda a: a.apply(f.LOG) / math.log(10),
    np.logaddexp: _log_add_exp,
    np.cbrt: lambda a: sign(a) * _power(absolute(a), 1 / 3),
    np.hypot: lambda a, b: (a * a + b * b).modulus(),
    np.tan: lambda a: a.apply(f.SIN) / a.apply(f.COS),
    np.arctan2: lambda a, b: a.apply(f.ARCTAN2, b),
    np.sinh: lambda a: (a.apply(f.EXPM1) - (-a).apply(f.EXPM1)) / 2.0,
    np.cosh: lambda a: (_exp(a) + _exp(-a)) / 2.0,
    np.arcsinh: _arcsinh,
    np.arccosh: lambda a: (a + _power((a - 1.0) * (a + 1.0), 0.5)).apply(f.LOG),
    np.arctanh: lambda a: (a.apply(f.LOG1P) - (-a).apply(f.LOG1P)) / 2.0,
    **dict.fromkeys([np.deg2rad, np.radians], lambda a: a * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda a: a * (180 / math.pi)),
    special.expit: lambda a: _exp(-_log_add_exp(-a, 0.0)),
}
_RULES = _SELECTING | _EXACT | _INEXACT
# What NumPy's arithmetic means for booleans.
_ON_BOOLEANS: Rules = {np.add: np.logical_or, np.bitwise_or: np.logical_or, np.bitwise_and: np.logical_and}
_ON_BOOLEANS |= {np.bitwise_xor: np.logical_xor, np.invert: np.logical_not}
_ON_COMPLEX_NUMBERS = {np.add, np.subtract, np.multiply, np.divide, np.negative, np.positive, np.square}
_ON_COMPLEX_NUMBERS |= {np.absolute, np.conjugate, np.exp, np.power, np.equal, np.not_equal, np.isfinite}


@functools.cache
def _resolved_dtypes(ufunc: Any, dtypes: tuple[Any, ...]) -> tuple[Any, ...]:
    return ufunc.resolve_dtypes((*dtypes, None))


def _apply(ufunc: Any, *operands: Any) -> Any:
    """Apply the rule of `ufunc` to each entry, with NumPy's dtypes and rounding."""
    graph = graph_in(operands)
    *dtypes, result_dtype = _resolved_dtypes(ufunc, tuple(map(dtype_of, operands)))
    if ufunc not in _SELECTING and "raise" in np.geterr().values():
        graph.refuse("np.errstate makes some samples raise an error")
    if result_dtype == np.float16 and np.result_type(*map(dtype_of, operands)).kind != "f":
        # Inside an object array, NumPy skips the conversion to float that it would have made before.
        graph.refuse(f"np.{ufunc.__name__} of booleans or bytes has half precision")
    if dtypes[0].kind == "b":
        ufunc = _ON_BOOLEANS.get(ufunc, ufunc)
    is_whole_reciprocal = ufunc is np.reciprocal and dtypes[0].kind != "f"
    needs_reals = dtypes[0].kind == "c" and ufunc not in _ON_COMPLEX_NUMBERS
    if ufunc not in _RULES or is_whole_reciprocal or needs_reals:
        graph.refuse(f"the tracer has no rule for np.{ufunc.__name__} of {dtypes[0].name}")
    rule, arrays = _RULES[ufunc], [numbers_as(*pair, graph) for pair in zip(operands, dtypes, strict=True)]
    numbers = mapped(lambda first, *others: rule(lifted(first, graph), *others), *arrays)
    if ufunc in _SELECTING:
        return as_dtype(numbers, result_dtype, graph)
    is_square = ufunc is np.power and type(operands[1]) in (int, float) and operands[1] == 2
    return rounded_to(numbers, result_dtype, graph, inexact=ufunc in _INEXACT and not is_square)


def _outer(ufunc: Any, a: Any, b: Any) -> Any:
    return ufunc(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), np.reshape(b, np.shape(b)))


for _ufunc in [*_RULES, *_ON_BOOLEANS]:
    NUMPY_RULES[_ufunc.__name__] = functools.partial(_apply, _ufunc)
    NUMPY_RULES[f"{_ufunc.__name__}.outer"] = functools.partial(_outer, _ufunc)
# In an object array, NumPy calls the method that is named after the function.
for _ufunc in [*_INEXACT, np.sqrt, np.rint, np.fabs, np.fmod]:
    setattr(Scalar, _ufunc.__name__, as_method(_ufunc))
