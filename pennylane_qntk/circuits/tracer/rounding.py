"""Makes comparisons, ``floor`` and ``%`` come out as they do in the user's own library and dtype.

A graph computes in double precision, which changes a smooth function only in its last digits. A step
function can jump on those digits, so its operands are computed a second time, rounded where the user's
library rounds. Where the library's last bits are unknown, as in a sum, that is done twice, a little too high
and a little too low. A guard then leaves out the samples for which the two disagree.
"""

import functools
import itertools
from collections.abc import Hashable

from pennylane_qntk.circuits import scalar_functions as f
from pennylane_qntk.circuits.errors import SampleDependent
from pennylane_qntk.circuits.graph import INEXACT, LATE, NARROWED, Graph

DOUBLE_BITS = 53
_SIGNIFICANT_BITS = {"float32": 24, "float16": 11, "bfloat16": 8}
# Sums of multiples of this, such as counts and quarters, are exact in any order.
_EXACT_STEP = 2.0**-8


def significant_bits(dtype_name: str) -> int:
    return _SIGNIFICANT_BITS.get(dtype_name, DOUBLE_BITS)


def agreement_at(bits: int) -> float:
    """Return how closely two ways of computing a number of order 1 agree, at this precision."""
    return min(max(1024 * 2.0**-bits, 1e-11), 0.05)


def rounding_of(graph: Graph) -> "Rounding":
    graph.rounding = graph.rounding or Rounding(graph)
    return graph.rounding


class Rounding:
    """Where the user's library rounds the nodes of one graph.

    Attributes:
        argument_bits: The lowest precision among the floating data and weights.
        may_skip_rounding: Whether the library keeps double precision at times, as ``qp.numpy`` does.
        markers: Constants of value 1. A product with one stands for rounding to its number of bits.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.argument_bits, self.may_skip_rounding = DOUBLE_BITS, False
        self.markers: dict[int, int] = {}
        self._leaf_bits: dict[int, int] = {}
        self._inexact_bits: dict[int, int] = {}
        self._origins: dict[int, tuple[int, int, int]] = {}
        self._recomputed: dict[int, dict[int, int]] = {-1: {}, 0: {}, 1: {}}

    def key(self) -> Hashable:
        """Describe the roundings that the graph's steps do not show."""
        return tuple(tuple(bits.items()) for bits in (self.markers, self._leaf_bits, self._inexact_bits))

    def fewest_bits(self) -> int:
        """Return the lowest precision that the user's library works in."""
        return min([self.argument_bits, *self.markers.values()])

    def narrow_leaves(self, nodes: range, bits: int) -> None:
        """Note that the user holds these leaves with `bits` significant bits."""
        self.argument_bits = min(self.argument_bits, bits)
        # Training moves the variables off the narrow grid. Other data stays on it.
        for node in nodes if nodes.start >= self._graph.first_variable else ():
            self._leaf_bits[node] = bits
            self._graph.flags[node] |= NARROWED

    def narrowed(self, node: int, bits: int) -> int:
        """Return a node of the same value, which the user's library rounds to `bits` significant bits."""
        marker = next((marker for marker, known in self.markers.items() if known == bits), None)
        if marker is None:
            marker = self._graph.append(1.0, NARROWED)
            self.markers[marker] = bits
        narrowed = self._graph.apply(f.MULTIPLY, node, marker)
        if self.may_skip_rounding:
            self.doubt(narrowed, bits)
        return narrowed

    def doubt(self, node: int, bits: int) -> None:
        """Note that the user's library may give other last bits for `node`."""
        if node >= self._graph.leaves and not self._graph.flags[node] & LATE:
            self._inexact_bits[node] = min(bits, self._inexact_bits.get(node, bits))
            self._graph.flags[node] |= INEXACT

    def decide(self, code: int, a: int, b: int) -> int:
        """Apply a piecewise constant function to the values that the user's library has for `a` and `b`."""
        graph = self._graph
        if not (graph.flags[a] | graph.flags[b]) & INEXACT:
            return graph.apply(code, self.as_held(a), self.as_held(b))
        if code == f.EQUAL:  # both sides of a near tie are unequal, so the order has to show it
            self.decide(f.LESS, a, b)
        high, low = (graph.apply(code, self.as_held(a, side), self.as_held(b, side)) for side in (1, -1))
        if not graph.pin(graph.apply(f.EQUAL, high, low)):
            graph.refuse("a comparison is decided by rounding errors for some samples", SampleDependent)
        return high

    def as_held(self, target: int, side: int = 0) -> int:
        """Return `target` with the user's roundings, and inexact steps pushed to one `side`, -1 or 1."""
        graph, done = self._graph, self._recomputed[side]
        affected = NARROWED | (INEXACT if side else 0)
        waiting = [target] if graph.flags[target] & affected else []
        while waiting:
            node = waiting[-1]
            step = self._origin(node)
            operands = [n for n in step[1:] if graph.flags[n] & affected and n not in done] if step else []
            waiting += operands
            if not operands and waiting.pop() not in done:
                done[node] = self._recompute(node, step, side)
        return done.get(target, target)

    def _recompute(self, node: int, step: tuple[int, int, int] | None, side: int) -> int:
        graph, done = self._graph, self._recomputed[side]
        if step is None:
            bits = self._leaf_bits.get(node)
            return node if bits is None else graph.apply(f.NARROW, node, graph.constant(float(bits)))
        code, a, b = step
        if b in self.markers:
            result = graph.apply(f.NARROW, done.get(a, a), graph.constant(float(self.markers[b])))
        else:
            result = graph.apply(code, done.get(a, a), done.get(b, b))
        if side and node in self._inexact_bits:
            # Unequal factors, so that the errors of two nodes do not cancel in their difference.
            factor = side * (4 + node * 0.618 % 1 * 8) * 2.0 ** -self._inexact_bits[node]
            error = graph.apply(f.MULTIPLY, self._size(node), graph.constant(factor))
            result = graph.apply(f.ADD, result, error)
        return result

    def _size(self, node: int) -> int:
        """Return what the error of `node` is proportional to: the sum of its terms' sizes, or 0 if exact."""
        graph, one = self._graph, self._graph.one
        terms, waiting, seen = [], [node], set()
        while waiting:
            step = self._origin(term := waiting.pop())
            if step is None or not (step[0] in (f.ADD, f.NARROW) or step[2] in self.markers):
                terms.append(graph.apply(f.STOP, term, one))
            elif term not in seen:
                seen.add(term)
                waiting += step[1:] if step[0] == f.ADD else step[1:2]
        scaled = [graph.apply(f.MULTIPLY, term, graph.constant(1 / _EXACT_STEP)) for term in terms]
        exact = [graph.apply(f.EQUAL, term, graph.apply(f.ROUND, term, one)) for term in scaled]
        add, multiply = (functools.partial(graph.apply, code) for code in (f.ADD, f.MULTIPLY))
        size = functools.reduce(add, [graph.apply(f.ABS, term, one) for term in terms])
        is_inexact = graph.apply(f.LESS, functools.reduce(multiply, exact), one)
        return graph.apply(f.KEEP, size, is_inexact)

    def _origin(self, node: int) -> tuple[int, int, int] | None:
        """Return the step that computes `node`, or None for a leaf or a constant."""
        if new := len(self._graph.steps) - len(self._origins):
            self._origins.update(
                (n, step) for step, n in itertools.islice(reversed(self._graph.steps.items()), new)
            )
        return self._origins.get(node)
