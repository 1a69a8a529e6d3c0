"""The scalar functions that gate angles are built from, each with its first and second derivatives."""

import math

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.numba_jit import kernel

ADD, MULTIPLY, DIVIDE, POWER, ARCTAN2, KEEP, MAXIMUM, FMOD, NARROW = range(9)
SIN, COS, TANH, EXP, EXPM1, LOG, LOG1P, ERF, ROOT, ARCSIN, ARCCOS, ABS = range(9, 21)
# From here on the functions have no slope, and after STOP they are piecewise constant.
STOP, LESS, EQUAL, FLOOR, ROUND = range(21, 26)
PARTIAL = frozenset({DIVIDE, POWER, FMOD, LOG, LOG1P, ROOT, ARCSIN, ARCCOS})  # not finite everywhere


@kernel
def expand(code: int, a: float, b: float) -> tuple[float, float, float, float, float, float]:
    """Return f(a, b) and its derivatives by a, b, aa, ab and bb.

    ``KEEP`` is ``a if b else 0``, ``NARROW`` rounds ``a`` to ``b`` significant bits, and ``STOP`` is ``a``
    without its derivative. ``ROOT`` is the square root in a norm, which like ``abs`` has no slope at zero.
    """
    value = by_a = by_b = by_aa = by_ab = by_bb = 0.0
    if code == DIVIDE:
        value, by_a = a / b, 1 / b
        by_b, by_ab = -value * by_a, -by_a * by_a
        by_bb = -2 * by_b * by_a
    elif code == POWER:
        value = math.pow(a, b)
        if b != 0:
            by_a = b * math.pow(a, b - 1)
        if b != 0 and b != 1:
            by_aa = b * (b - 1) * math.pow(a, b - 2)
        if a != 0:
            log = math.log(a)
            by_b, by_bb, by_ab = value * log, value * log * log, value / a + by_a * log
    elif code == ARCTAN2:
        value, length = math.atan2(a, b), math.hypot(a, b)
        by_a, by_b = b / length / length, -a / length / length
        by_aa, by_ab, by_bb = 2 * by_a * by_b, by_b * by_b - by_a * by_a, -2 * by_a * by_b
    elif code == KEEP:
        if b != 0:
            value, by_a = a, 1.0
    elif code == MAXIMUM:  # autograd, torch and JAX all share the slope at a tie
        value = a if a > b or a != a else b
        by_a = 1.0 if a > b else 0.5 if a == b else 0.0
        by_b = 1 - by_a
    elif code == FMOD:
        value = np.fmod(a, b)
        by_a, by_b = 1.0, -np.rint((a - value) / b)
    elif code == NARROW:
        fraction, exponent = math.frexp(a)
        value, by_a = math.ldexp(np.rint(math.ldexp(fraction, int(b))), exponent - int(b)), 1.0
    elif code == SIN:
        value, by_a = math.sin(a), math.cos(a)
        by_aa = -value
    elif code == COS:
        value, by_a = math.cos(a), -math.sin(a)
        by_aa = -value
    elif code == TANH:
        value = math.tanh(a)
        by_a = 1 / math.cosh(a) ** 2
        by_aa = -2 * value * by_a
    elif code == EXP:
        value = by_a = by_aa = math.exp(a)
    elif code == EXPM1:
        value = math.expm1(a)
        by_a = by_aa = math.exp(a)
    elif code == LOG1P:
        value, by_a = math.log1p(a), 1 / (1 + a)
        by_aa = -by_a * by_a
    elif code == ERF:
        value, by_a = math.erf(a), 2 / math.sqrt(math.pi) * math.exp(-a * a)
        by_aa = -2 * a * by_a
    elif code == ROOT:
        value = math.sqrt(a)
        if a != 0:
            by_a = 0.5 / value
            by_aa = -0.5 * by_a / a
    elif code == LOG:
        value, by_a, by_aa = math.log(a), 1 / a, -1 / (a * a)
    elif code <= ARCCOS:
        value = math.asin(a) if code == ARCSIN else math.acos(a)
        by_a = (1 if code == ARCSIN else -1) / math.sqrt(1 - a * a)
        by_aa = a * by_a / (1 - a * a)
    elif code == ABS:
        value, by_a = abs(a), np.sign(a)
    elif code == STOP:
        value = a
    elif code == LESS:
        value = 1.0 if a < b else 0.0
    elif code == EQUAL:
        value = 1.0 if a == b else 0.0
    elif code == FLOOR:
        value = np.floor(a)
    else:
        value = np.rint(a)
    return value, by_a, by_b, by_aa, by_ab, by_bb


@kernel
def replay(values: Array, steps: Array) -> None:
    """Fill each row of `values` from its leaves. A step is ``(code, node, a, b)``."""
    for row in range(len(values)):
        for k in range(len(steps)):
            code, a, b = steps[k, 0], values[row, steps[k, 2]], values[row, steps[k, 3]]
            value = a + b if code == ADD else a * b if code == MULTIPLY else expand(code, a, b)[0]
            values[row, steps[k, 1]] = value


@kernel
def pull_back(values: Array, adjoints: Array, steps: Array) -> None:
    """Carry `adjoints` back through `steps`, at the `values` of one sample."""
    for k in range(len(steps) - 1, -1, -1):
        code, adjoint, a, b = steps[k, 0], adjoints[steps[k, 1]], steps[k, 2], steps[k, 3]
        if adjoint != 0:
            by_a, by_b = (1.0, 1.0) if code == ADD else (values[b], values[a])
            if code > MULTIPLY:
                _, by_a, by_b, _, _, _ = expand(code, values[a], values[b])
            adjoints[a] += adjoint * by_a
            adjoints[b] += adjoint * by_b
