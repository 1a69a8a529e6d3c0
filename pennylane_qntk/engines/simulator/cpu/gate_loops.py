"""Applies one operation to a block of the state, forwards or backwards.

`ket` is the state and `bra` the gradient of an output by the state. A rotation is the matrix
``[[a, b], [-conj(b), conj(a)]]``. Its *torque* is twice the output's derivative by a further rotation
about X, Y and Z, from which the derivative by every angle fused into it follows.
"""

from typing import Any

from pennylane_qntk.engines.simd.lanes import (
    conjugate,
    exp_i,
    imag,
    multiply_add,
    real,
    times_i,
    trade_lanes,
    trailing_zeros,
    zero_like,
)
from pennylane_qntk.engines.simulator.cpu.tables import ABOUT_X, ABOUT_Y, MATRIX, PHASE, TRADE, X, Y
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.numba_jit import inlined, routine


@routine
def fuse(operations: Array, factors: Array, nodes: Any, turns: Any, gates: Any) -> None:
    """Multiply each operation's factors into its ``a, b``, keeping their ``exp(-i angle / 2)`` in `turns`."""
    for k in range(len(operations)):
        operation = operations[k]
        if operation.kind >= MATRIX:
            continue
        b = zero_like(gates[0])
        a = b + 1.0
        for f in range(operation.first, operation.stop):
            turn = turns[f] = exp_i(nodes[factors[f].node] * -factors[f].half_scale)
            if factors[f].axis == X:
                across = zero_like(turn) + times_i(imag(turn))
            elif factors[f].axis == Y:
                across = zero_like(turn) + imag(turn)
            else:
                a, b = turn * a, turn * b
                continue
            a, b = real(turn) * a - across * conjugate(b), real(turn) * b + across * conjugate(a)
        gates[2 * k], gates[2 * k + 1] = a, b


@routine
def distribute(operations: Array, factors: Array, turns: Any, torques: Any, adjoints: Any) -> None:
    """Carry each torque back through its factors, adding each one's derivative to its node."""
    for k in range(len(operations)):
        operation, torque = operations[k], torques + 3 * k
        for f in range(operation.stop - 1, operation.first - 1 if operation.trains else operation.stop, -1):
            axis, node = factors[f].axis, factors[f].node
            adjoints[node] = multiply_add(torque[axis], factors[f].half_scale, adjoints[node])
            second, third = (axis + 1) % 3, (axis + 2) % 3
            plane = (torque[second] + times_i(torque[third])) * (turns[f] * turns[f])
            torque[second], torque[third] = real(plane), imag(plane)


@inlined
def _turn(a: Any, b: Any, u: Any, v: Any) -> tuple[Any, Any]:
    return multiply_add(a, u, b * v), multiply_add(conjugate(a), v, -conjugate(b) * u)


@inlined
def _rotate(ket: Any, i: int, flip: int, masks: Array, span: int, count: int, a: Any, b: Any) -> None:
    for step in range(1, count + 1):
        ket[i], ket[i ^ flip] = _turn(a, b, ket[i], ket[i ^ flip])
        i ^= masks[span + trailing_zeros(step)]


@inlined
def _unrotate(
    ket: Any, bra: Any, i: int, flip: int, masks: Array, span: int, count: int, a: Any, b: Any
) -> tuple[Any, Any, Any]:
    """Undo a rotation on `ket` and `bra`, and return its torque."""
    x = y = z = zero_like(real(a))
    a, b = conjugate(a), -b
    for step in range(1, count + 1):
        j = i ^ flip
        u, v, p, q = ket[i], ket[j], bra[i], bra[j]
        x = x + imag(multiply_add(conjugate(p), v, conjugate(q) * u))
        y = y + real(multiply_add(conjugate(q), u, -conjugate(p) * v))
        z = z + imag(multiply_add(conjugate(p), u, -conjugate(q) * v))
        ket[i], ket[j] = _turn(a, b, u, v)
        bra[i], bra[j] = _turn(a, b, p, q)
        i ^= masks[span + trailing_zeros(step)]
    return x, y, z


@routine
def _multiply(
    state: Any,
    i: int,
    operation: Any,
    masks: Array,
    entries: Array,
    first: int,
    stop: int,
    spare: Any,
    adjoint: bool,
) -> None:
    """Apply the sparse matrix ``entries[first:stop]``, or its `adjoint`."""
    slots, width = operation.slots, operation.flip
    for step in range(1, (1 << operation.rank) + 1):
        for slot in range(width):
            spare[slot] = state[i ^ masks[slots + slot]]
            state[i ^ masks[slots + slot]] = 0.0
        for k in range(first, stop):
            row, column, value = entries[k].row, entries[k].column, entries[k].value
            if adjoint:
                row, column, value = column, row, value.conjugate()
            address = i ^ masks[slots + row]
            state[address] = multiply_add(spare[column], value, state[address])
        i ^= masks[operation.span + trailing_zeros(step)]


@routine
def _trade(state: Any, i: int, operation: Any, masks: Array) -> None:
    flip, span, bit = operation.flip, operation.span, operation.slots
    for step in range(1, (1 << operation.rank) + 1):
        state[i], state[i ^ flip] = trade_lanes(state[i], state[i ^ flip], bit)
        i ^= masks[span + trailing_zeros(step)]


@routine
def copy_block(operation: Any, block: int, masks: Array, source: Any, target: Any) -> None:
    i = block ^ operation.start
    for step in range(1, (1 << operation.rank) + 1):
        target[i] = source[i]
        i ^= masks[operation.span + trailing_zeros(step)]


@routine
def apply(operation: Any, block: int, masks: Array, entries: Array, gate: Any, ket: Any, spare: Any) -> None:
    """Move a block of `ket` to after the operation."""
    i, flip, span, count = block ^ operation.start, operation.flip, operation.span, 1 << operation.rank
    a, b = gate[0], gate[1]
    if operation.kind == MATRIX:
        _multiply(ket, i, operation, masks, entries, operation.first, operation.stop, spare, False)
    elif operation.kind == TRADE:
        _trade(ket, i, operation, masks)
    elif operation.kind == PHASE:
        for step in range(1, count + 1):
            ket[i] = a * ket[i]
            i ^= masks[span + trailing_zeros(step)]
    elif operation.kind == ABOUT_X:
        _rotate(ket, i, flip, masks, span, count, real(a), times_i(imag(b)))
    elif operation.kind == ABOUT_Y:
        _rotate(ket, i, flip, masks, span, count, real(a), real(b))
    else:
        _rotate(ket, i, flip, masks, span, count, a, b)


@routine
def undo(
    operation: Any,
    block: int,
    masks: Array,
    entries: Array,
    gate: Any,
    ket: Any,
    bra: Any,
    torque: Any,
    spare: Any,
) -> None:
    """Add this block's share to the operation's torque, and move `ket` and `bra` to before it."""
    i, flip, span, count = block ^ operation.start, operation.flip, operation.span, 1 << operation.rank
    a, b = gate[0], gate[1]
    x = y = z = zero_like(real(a))
    if operation.kind == MATRIX:
        _multiply(ket, i, operation, masks, entries, operation.stop, operation.end, spare, False)
        _multiply(bra, i, operation, masks, entries, operation.first, operation.stop, spare, True)
    elif operation.kind == TRADE:
        _trade(ket, i, operation, masks)
        _trade(bra, i, operation, masks)
    elif operation.kind == PHASE:
        for step in range(1, count + 1):
            u, p = ket[i], bra[i]
            z = z + imag(conjugate(p) * u)
            ket[i], bra[i] = conjugate(a) * u, conjugate(a) * p
            i ^= masks[span + trailing_zeros(step)]
    elif operation.kind == ABOUT_X:
        x = _unrotate(ket, bra, i, flip, masks, span, count, real(a), times_i(imag(b)))[0]
    elif operation.kind == ABOUT_Y:
        y = _unrotate(ket, bra, i, flip, masks, span, count, real(a), real(b))[1]
    else:
        x, y, z = _unrotate(ket, bra, i, flip, masks, span, count, a, b)
    torque[0], torque[1], torque[2] = torque[0] + x, torque[1] + y, torque[2] + z
