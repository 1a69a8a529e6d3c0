"""The tables that describe a circuit to the compiled loops. It is data, so nothing is compiled for it.

A *span* is a range of `masks` that generates a set of addresses by XOR; see `frame.Frame`.
"""

from typing import NamedTuple

import numpy as np

from pennylane_qntk.support.arrays import Array

X, Y, Z = range(3)
ABOUT_X, ABOUT_Y, ROTATE, PHASE, MATRIX, SAVE, TRADE = range(7)


def _record(*integers: str, **others: type) -> np.dtype:
    return np.dtype([*((name, np.int64) for name in integers), *others.items()], align=True)


# Operations that run back to back on one cache-sized block, for each block in the span.
PASS = _record("first", "stop", "span", "rank")
# Acts on addresses ``start ^ span`` and their partners ``^ flip``. A rotation or phase is the product of
# ``factors[first:stop]``. A matrix is ``entries[first:stop]``, on the `flip` addresses at ``masks[slots:]``;
# ``entries[stop:end]`` is its inverse. A save copies the state to backup `flip` for the backward pass.
# A trade swaps the wire at `flip` with lane bit `slots`.
OPERATION = _record("kind", "start", "flip", "span", "rank", "first", "stop", "slots", "end", "trains")
# A rotation about `axis` by ``2 * half_scale * values[node]``. Halved, a finite angle cannot overflow.
FACTOR = _record("axis", "node", half_scale=np.float64)
ENTRY = _record("row", "column", value=np.complex128)
# The initial state has ``scale * values[node] * values[other]`` at `address`.
AMPLITUDE = _record("address", "node", "other", scale=np.complex128)
OUTCOME = _record("node", "first", "stop")
# Adds ``conj(ket[left ^ i]) w(i) ket[right ^ i]`` over the span to an outcome, where ``w(i)`` sums
# ``signs[first:stop]``, each negated if ``i & mask`` has odd parity. With `left` at `LINEAR` the first
# factor is left out. Only the real part counts. Wires in the lanes are flipped and signed alike.
LINEAR = -1
TERM = _record("left", "right", "span", "rank", "first", "stop", "lane_flip", "lane_sign")
SIGN = _record("mask", value=np.complex128)


class Tables(NamedTuple):
    """One simulation. Its state has `size` amplitudes; `first_trained` is -1 if the initial state trains."""

    size: int
    widest_matrix: int
    first_trained: int
    backups: int
    is_spread: bool
    masks: Array
    passes: Array
    operations: Array
    factors: Array
    entries: Array
    amplitudes: Array
    outcomes: Array
    terms: Array
    signs: Array
