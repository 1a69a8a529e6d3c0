"""Separates a tape's structure, which is compiled once, from the numbers that change between calls."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from pennylane.operation import Operator
from scipy import sparse

from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.fingerprint import fingerprint
from pennylane_qntk.circuits.parameters import varies
from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import to_numpy

# Parameters are pooled by whether they have derivatives, and whether they are broadcast.
FIXED, FIXED_BATCH, TRAINED, TRAINED_BATCH = range(4)

# Their meaning depends on the execution's settings, so PennyLane's preprocessing goes first.
_DYNAMIC = (qp.ops.MidMeasure, qp.ops.Conditional, qp.allocation.Allocate)


class Slot(NamedTuple):
    """The place of one sample's value of a parameter."""

    pool: int
    start: int
    shape: tuple[int, ...]


class Node(NamedTuple):
    """An operator or a measurement, as PennyLane flattens it."""

    kind: Any
    children: Any
    metadata: Any


class SparseRows(NamedTuple):
    """A sparse matrix as plain arrays, so that its entries are part of the key."""

    arrays: tuple[Any, Any, Any]
    shape: tuple[int, int]


class TapeStructure:
    """A tape as a `tree` with slots, and the `pools` of parameters that fill them.

    Tapes with equal `key` differ only in their pools. Raises `Unsupported` or `Opaque` where the engine
    could miss a derivative or a change.
    """

    def __init__(self, tape: Any) -> None:
        self.tape = tape
        self.pools: list[list[Any]] = [[], [], [], []]
        self.sizes = [0, 0, 0, 0]
        self.libraries: set[str] = set()
        self.tree = (
            [self._node(op, True) for op in tape.operations],
            [self._node(measurement, False) for measurement in tape.measurements],
        )
        self.key: Hashable = fingerprint(self.tree)

    def _visit(self, value: Any, gate: Any, batched: bool = False) -> Any:
        """Return the tree of `value`. `gate` is the operator that holds it, or None in a measurement."""
        if isinstance(value, list | tuple):
            return type(value)([self._visit(item, gate, batched) for item in value])
        if isinstance(value, Operator):
            return self._node(value, gate is not None)
        if isinstance(value, qp.measurements.MeasurementProcess):
            raise Unsupported("it takes a snapshot")
        if gate is None and sparse.issparse(value):
            rows = value.tocsr(copy=True)
            return SparseRows((rows.data, rows.indices, rows.indptr), rows.shape)
        if value is None or isinstance(value, qp.wires.Wires):
            return value
        return self._parameter(value, gate, batched)

    def _node(self, value: Any, is_gate: bool) -> Node:
        children, metadata = compat.flatten_operator(value)
        if isinstance(value, _DYNAMIC) or _hides_derivative(metadata):
            raise Unsupported(f"{value} is more than a function of its parameters")
        if is_gate and value.batch_size not in (None, self.tape.batch_size):
            raise Unsupported(f"{value} is broadcast, but the operator around it does not say so")
        if not is_gate or value.batch_size is None or any(isinstance(child, Operator) for child in children):
            return Node(type(value), self._visit(children, value if is_gate else None), metadata)
        pairs = zip(children, value.ndim_params, strict=True)
        slots = tuple(self._visit(child, value, qp.math.ndim(child) > ndim) for child, ndim in pairs)
        return Node(type(value), slots, metadata)

    def _parameter(self, value: Any, gate: Any, batched: bool) -> Any:
        """Pool a parameter and return its `Slot`, or return its value if that belongs to the structure."""
        if type(value) is not float:
            self.libraries.add(qp.math.get_interface(value))
        trained = varies(value)
        if not trained:
            value = np.array(to_numpy(value, "a parameter"))[()]
        shape = tuple(value.shape[batched:])
        is_complex = "complex" in str(value.dtype)
        # The entries of a matrix are not free, so the engine cannot vary them one by one.
        free = not is_complex and not (shape and gate is not None and gate.has_matrix)
        if not (trained or batched or (gate is not None and free and value.dtype.kind == "f")):
            return value
        if not free:
            raise Unsupported("a matrix or a complex parameter varies")
        pool = TRAINED * trained + batched
        slot = Slot(pool, self.sizes[pool], shape)
        self.pools[pool].append(value)
        self.sizes[pool] += math.prod(shape)
        return slot


def rebuild(tree: Any, pools: Sequence[Any]) -> Any:
    """Return the operators and measurements of `tree`, filled from one flat array for each pool."""
    if type(tree) is Slot:
        return Block(tree.start, tree.shape).cut(pools[tree.pool])
    if type(tree) is SparseRows:
        return sparse.csr_matrix(tree.arrays, tree.shape, copy=True)
    if type(tree) is Node:
        return compat.unflatten_operator(tree.kind, rebuild(tree.children, pools), tree.metadata)
    if isinstance(tree, list | tuple):
        return type(tree)([rebuild(item, pools) for item in tree])
    return tree


def _hides_derivative(metadata: Any) -> bool:
    if isinstance(metadata, dict):
        metadata = list(metadata.values())
    if isinstance(metadata, list | tuple):
        return any(map(_hides_derivative, metadata))
    return varies(metadata)
