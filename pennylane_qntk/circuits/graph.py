"""A record of the scalar arithmetic from data and weights to gate angles, and from outcomes to outputs."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pennylane_qntk.circuits import scalar_functions as functions
from pennylane_qntk.circuits.errors import SampleDependent, Untraceable
from pennylane_qntk.circuits.scalar_functions import ADD, DIVIDE, EQUAL, FMOD, KEEP, MULTIPLY, STOP
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.fallbacks import user_line

LIVE = 1  # the node has a derivative with respect to the variables
LATE = 2  # the node depends on a measured outcome
CONTINUOUS = 4  # the node takes another value for almost every sample or weight
NARROWED = 8  # the user's library computes the node, or one before it, in less than double precision
INEXACT = 16  # its last bits depend on the library, as those of a sum or a sine do
_NUDGE = 1e-4  # wider than the tolerances with which code tests for zero


class Arithmetic(NamedTuple):
    """A finished graph, as tables.

    A step is ``(code, node, a, b, slope_a, slope_b)``. A slope is the node that holds the derivative
    by that operand, or -1 where none is needed. `early` steps run before the circuits, `late` ones after.
    """

    nodes: int
    constant_nodes: Array
    constant_values: Array
    early: Array
    late: Array


class Graph:
    """The scalar steps of one trace. Its nodes are one sample's data, the weights, and all that follows.

    Every node has its value for the sample being traced. Python code that looks at a value leaves a
    *guard*: the trace then holds only for samples that give that node the same value.
    """

    def __init__(self, leaves: Sequence[float], first_variable: int) -> None:
        self.leaves = len(leaves)
        self.first_variable = first_variable
        self.values = list(leaves)
        self.flags = [CONTINUOUS] * first_variable + [CONTINUOUS | LIVE] * (len(leaves) - first_variable)
        self.steps: dict[tuple[int, int, int], int] = {}
        self.constants: dict[float | None, int] = {}
        self.guards: dict[int, float] = {}
        # Testing that a state has norm 1 selects no special circuit.
        self.norms: set[int] = set()
        self.norm_tests: set[int] = set()
        # The square of a modulus is smooth at zero, though the modulus is not.
        self.squares: dict[int, int] = {}
        self.rounding: Any = None  # the graph's `Rounding`, once it needs one
        self.failure: Untraceable | None = None
        # Traced NumPy arrays may stand in for those of these libraries, which differ in corner cases.
        self.imitated: set[str] = set()
        self.has_python_numbers = False  # which raise an error where NumPy's give infinity
        self._replaced: list[Any] = []
        self.first_branch: tuple[str, int] | None = None  # in the user's code
        self.finished = False
        self._table = np.empty((0, 4), np.int64)
        self.one = self.constant(1.0)

    def constant(self, value: float) -> int:
        key = value if value or math.copysign(1, value) > 0 else None  # arctan2 tells -0.0 from 0.0
        if key not in self.constants:
            self.constants[key] = self.append(value, 0)
        return self.constants[key]

    def outcomes(self, count: int) -> range:
        """Reserve nodes that an engine fills with measured values."""
        self.values += [0.0] * count
        self.flags += [LIVE | LATE] * count
        return range(len(self.values) - count, len(self.values))

    def apply(self, code: int, a: int, b: int) -> int:
        """Return the node of a scalar function of two nodes. A repeated step gives the same node."""
        key = (code, a, b)
        if key not in self.steps:
            if self.finished:
                self.refuse("a traced value was kept from an earlier call")
            if self.has_python_numbers and code in (DIVIDE, FMOD):
                self._require_nonzero(b)
            flags = self.flags[a] | self.flags[b]
            if code >= STOP:
                flags &= ~LIVE if code == STOP else LATE
            x, y = self.values[a], self.values[b]
            value = x + y if code == ADD else x * y if code == MULTIPLY else functions.expand(code, x, y)[0]
            self.steps[key] = self.append(value, flags)
            if code > MULTIPLY:  # room for the two slopes
                self.values += [0.0, 0.0]
                self.flags += [0, 0]
        return self.steps[key]

    def _require_nonzero(self, node: int) -> None:
        is_known = not self.flags[node] & LATE and self.constants.get(self.values[node]) != node
        if is_known and self.pin(self.apply(EQUAL, node, self.constant(0.0))):
            self.refuse("a Python number may be divided by zero", SampleDependent)

    def note_replaced(self, array: Array) -> None:
        """Note that a traced array takes the place of a plain one, which should have been updated in place.

        That is the same only if nothing else refers to its memory, which is then freed on this very line.
        """
        place = user_line()

        def forget(reference: Any) -> None:
            if user_line() == place:
                self._replaced = [entry for entry in self._replaced if entry[0] is not reference]

        self._replaced.append((weakref.ref(array if array.base is None else array.base, forget), place))

    def require_no_aliases(self) -> None:
        """Give up if an array in `note_replaced` has outlived its line."""
        for _, place in self._replaced:
            self.refuse("a plain array with a second name or a view is updated in place", place=place)

    def append(self, value: float, flags: int) -> int:
        """Add a node that no step computes."""
        self.values.append(value)
        self.flags.append(flags)
        return len(self.values) - 1

    def nudged(self, size: float, first: int) -> Array:
        """Return the leaves, with those from `first` on moved in a generic direction."""
        leaves = np.array(self.values[: self.leaves])
        leaves[first:] += size * generic_direction(self.leaves - first)
        return leaves

    def require_generic(self) -> None:
        """Refuse a branch that is taken only at exactly these weights.

        Code that drops a rotation because its angle is zero, say, drops the derivative with it.
        """
        guards = [node for node in self.guards if node >= self.leaves and node not in self.norm_tests]
        if guards:
            sides = self.replay([self.nudged(size, self.first_variable) for size in (-_NUDGE, _NUDGE)])
            if (sides[:, guards] != [self.guards[node] for node in guards]).all(axis=0).any():
                self.refuse("the weights are at a value that the circuit treats specially")

    def observe(self, node: int) -> float:
        """Return a node's value to Python, which is possible only if many samples share it."""
        if self.flags[node] & (LIVE | LATE):
            self.refuse("a value that depends on the weights is converted to a plain number")
        if self.flags[node] & CONTINUOUS:
            self.refuse("the data is converted to plain numbers")
        self.first_branch = self.first_branch or user_line()
        return self.pin(node)

    def pin(self, node: int) -> float:
        """Return a node's value, and leave a guard on it."""
        if self.finished:
            self.refuse("a traced value was kept from an earlier call")
        self.guards[node] = self.values[node]
        return self.values[node]

    def pin_leaves(self, stop: int) -> None:
        for node in range(stop):
            self.pin(node)

    def refuse(self, reason: str, kind: type[Untraceable] = Untraceable, place: Any = None) -> NoReturn:
        """Give up on this trace. That is remembered, in case the circuit catches the exception."""
        error = kind(reason)
        error.place = place or user_line()
        self.failure = self.failure or error
        raise error

    def replay(self, leaves: Any) -> Array:
        """Return every node's value for each row of other `leaves`."""
        values = np.empty((len(leaves), len(self.values)))
        values[:] = self.values
        values[:, : self.leaves] = leaves
        functions.replay(values, self._step_table())
        return values

    def holds_for(self, values: Array) -> Array:
        """Return which rows of a `replay` satisfy the guards."""
        return (values[:, list(self.guards)] == list(self.guards.values())).all(axis=1)

    def gradient(self, values: Array, nodes: Array, cotangents: Array) -> Array:
        """Return the derivatives of ``cotangents . values[nodes]`` by the variables."""
        adjoints = np.bincount(nodes, cotangents, len(values))
        functions.pull_back(values, adjoints, self._step_table())
        return adjoints[self.first_variable : self.leaves]

    def _step_table(self) -> Array:
        if len(self._table) != len(self.steps):
            rows = [(code, node, a, b) for (code, a, b), node in self.steps.items()]
            self._table = np.array(rows, np.int64)
        return self._table

    def finish(self, results: Iterable[int]) -> Arithmetic:
        """Return the steps that `results` and the guards need."""
        self.finished = True
        # What only a comparison needs gets no slopes, which could be infinite.
        differentiated = set(results)
        needed = {*differentiated, *self.guards, self.one}
        early: list[tuple[int, ...]] = []
        late: list[tuple[int, ...]] = []
        for (code, a, b), node in reversed(self.steps.items()):
            if node in needed:
                needed.update((a, b))
                slopes = {ADD: (self.one, self.one), MULTIPLY: (b, a)}.get(code, (node + 1, node + 2))
                live = self.flags[node] & LIVE if node in differentiated else 0
                if live:
                    differentiated.update((a,) if code == KEEP else (a, b))
                slope_a = slopes[0] if live & self.flags[a] else -1
                slope_b = slopes[1] if live & self.flags[b] else -1
                (late if self.flags[node] & LATE else early).append((code, node, a, b, slope_a, slope_b))
        fixed = [*self.constants.values(), *(self.rounding.markers if self.rounding else ())]
        constants = {node: self.values[node] for node in fixed if node in needed}
        return Arithmetic(
            len(self.values),
            np.array(list(constants), np.int64),
            np.array(list(constants.values()), np.float64),
            np.array(early[::-1], np.int64).reshape(-1, 6),
            np.array(late[::-1], np.int64).reshape(-1, 6),
        )


def generic_direction(size: int) -> Array:
    """Return a fixed vector whose entries are of order 1, and all different."""
    return 1 + np.cos(np.arange(size)) / 2
