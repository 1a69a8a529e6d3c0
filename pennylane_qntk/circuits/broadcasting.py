"""Splits a tape with broadcast parameters into one tape for each of their values."""

from collections.abc import Callable, Sequence
from typing import Any

import pennylane as qp


def broadcast_flags(op: Any) -> list[bool]:
    """Return whether each of an operator's parameters has a batch axis.

    Unlike ``qp.transforms.broadcast_expand``, this knows operators that are made of others.
    """
    if op.batch_size is None:
        return [False] * len(op.data)
    if isinstance(op, qp.ops.CompositeOp):
        return [flag for operand in op.operands for flag in broadcast_flags(operand)]
    if isinstance(op, qp.ops.Exp | qp.ops.SProd):
        return [qp.math.ndim(op.data[0]) > 0, *broadcast_flags(op.base)][: len(op.data)]
    if isinstance(op, qp.ops.SymbolicOp):
        return broadcast_flags(op.base)
    return [qp.math.ndim(value) > ndim for value, ndim in zip(op.data, op.ndim_params, strict=True)]


def tape_at(tape: Any, index: int) -> Any:
    """Return the tape for one value of the broadcast parameters."""

    def chosen(op: Any) -> Any:
        if op.batch_size is None:
            return op
        position = min(index, op.batch_size - 1)
        values = [v[position] if flag else v for v, flag in zip(op.data, broadcast_flags(op), strict=True)]
        return qp.ops.functions.bind_new_parameters(op, values)

    return tape.copy(operations=[chosen(op) for op in tape.operations])


@qp.transform
def split_broadcast(tape: Any) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    """Give each value of the broadcast parameters a tape, and stack the results."""
    if tape.batch_size is None:
        return (tape,), lambda results: results[0]

    def stacked(results: Sequence[Any]) -> Any:
        if len(tape.measurements) == 1:
            return qp.math.stack(list(results))
        return tuple(qp.math.stack(list(column)) for column in zip(*results, strict=True))

    return [tape_at(tape, index) for index in range(tape.batch_size)], stacked
