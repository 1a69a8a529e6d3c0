"""The chain rule around a circuit: from data and weights to gate angles, and from outcomes to outputs."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pennylane_qntk.circuits.program import Program
from pennylane_qntk.engines.simd import chain_loops
from pennylane_qntk.engines.simd.tiles import DUAL, LANES, PLAIN, allocate, by_sample, reuse
from pennylane_qntk.engines.task import NotFinite, Request, Task
from pennylane_qntk.support.arrays import Array

_NONE = np.empty((1, 1, 0))
_PASS_BYTES = 1 << 24
_SECONDS_PER_NODE = 3e-10


class Sweep(Protocol):
    """The step between angles and outcomes, on the arrays of nodes that `chain_loops` describes."""

    def measure(self, values: Array) -> None:
        """Fill the nodes of the outcomes."""

    def pull_back(self, values: Array, adjoints: Array, measure: bool) -> None:
        """Carry `adjoints` from outcomes to angles. If `measure`, also fill the outcomes that they reach."""


class ChainRule:
    """Evaluates and differentiates the arithmetic of one program.

    With `reuses_memory` it works in this thread's buffers, so the sweep must not run another chain rule.
    """

    def __init__(self, program: Program, reuses_memory: bool = False) -> None:
        self._program, self._variables = program, np.array(program.variables, np.int64)
        self._passes = max(1, _PASS_BYTES // (program.arithmetic.nodes * DUAL.itemsize))
        self._allocate: Any = reuse if reuses_memory else lambda _, shape, dtype: allocate(shape, dtype)

    def holds_for(self, data: Array, weights: Array) -> Array:
        """Return which samples satisfy the program's guards."""
        values = self._load(data, weights, None)
        guarded = by_sample(values["value"][0][:, self._program.guard_nodes])[: len(data)]
        return (guarded == self._program.guard_values).all(axis=1)

    def seconds(self, request: Request) -> float:
        """Estimate the time for one sample."""
        return _SECONDS_PER_NODE * self._program.arithmetic.nodes * (1 + request.passes) * (1 + request.dual)

    def sample_bytes(self, request: Request) -> int:
        """Return the size of the nodes and adjoints of one sample."""
        rows = self._program.arithmetic.nodes * (1 + min(request.passes, self._passes))
        return rows * (DUAL if request.dual else PLAIN).itemsize // LANES * request.copies

    def apply(self, task: Task, request: Request, start: Callable[[Array], Sweep]) -> None:
        """Fill the results of `task`. `start` gets the nodes once they hold the angles."""
        program = self._program
        early, late = program.arithmetic.early, program.arithmetic.late
        values = self._load(task.data, task.weights, task.directions, task.copies)
        sweep = start(values)
        # A backward pass from every output finds all the outcomes on its way.
        measured = not (0 < request.passes <= self._passes and program.linear_readout)
        if measured:
            sweep.measure(values)
        if len(late):
            chain_loops.evaluate(values, late)
        for first in range(0, request.passes, self._passes):
            gradients = task.gradients[:, :, first : first + self._passes]  # type: ignore[index]
            shape = (*values.shape[:2], gradients.shape[2], values.shape[2])
            adjoints = self._allocate("adjoints", shape, values.dtype)
            if task.cotangents is None:
                chain_loops.seed(adjoints, program.outputs[first:], _NONE[0])
            else:
                chain_loops.seed(adjoints, program.outputs, task.cotangents)
            if len(late):
                chain_loops.pull_back(values, adjoints, late)
            sweep.pull_back(values, adjoints, not measured)
            if len(early):
                chain_loops.pull_back(values, adjoints, early)
            _unload(adjoints, self._variables, gradients)
        if task.outputs is not None:
            if len(late) and not measured:
                chain_loops.evaluate(values, late)
            _unload(values[:, :, None], program.outputs, task.outputs)

    def _load(self, data: Array, weights: Array, directions: Array | None, copies: int = 1) -> Array:
        arithmetic = self._program.arithmetic
        dtype, directions = (PLAIN, _NONE) if directions is None else (DUAL, directions)
        shape = (max(len(directions), copies), -(-len(data) // LANES), arithmetic.nodes)
        values = self._allocate("values", shape, dtype)
        constants = arithmetic.constant_nodes, arithmetic.constant_values
        chain_loops.load(values, data, weights, directions, *constants)
        if len(arithmetic.early):
            chain_loops.evaluate(values, arithmetic.early)
        return values


def _unload(source: Array, nodes: Array, target: Array) -> None:
    # One layout means one compiled loop.
    contiguous = target if target.flags.c_contiguous else np.empty(target.shape)
    if not chain_loops.unload(source, nodes, contiguous):
        raise NotFinite(int(np.argmin(np.isfinite(contiguous).all(axis=(0, 2, 3)))))
    if contiguous is not target:
        target[...] = contiguous
