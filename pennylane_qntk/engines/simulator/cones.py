"""Light cones: the gates that a measurement can see, and when to simulate each local term on its own."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pennylane as qp

from pennylane_qntk.engines.simulator.lowering import Channel, Primitive, Wire

# A measurement, and the nodes of its outcomes.
Measured = tuple[Any, range]

# A state this small costs less than the bookkeeping for its parts.
_UNSPLIT_AMPLITUDES = 2**8
_OVERHEAD_AMPLITUDES = 32


class PauliSum:
    """The expectation of Pauli words times real weights."""

    def __init__(self, words: dict[Any, float]) -> None:
        self.words = words
        self.wires = list(dict.fromkeys(wire for word in words for wire in word))


def as_pauli_sum(measurement: Any) -> Any:
    words = measurement.obs.pauli_rep if isinstance(measurement, qp.measurements.ExpectationMP) else None
    return measurement if words is None else PauliSum({word: complex(c).real for word, c in words.items()})


def support(measurement: Any) -> list[tuple[Wire, bool]]:
    """Return the measured wires, each with whether (a term of) the measurement is diagonal on it."""
    if type(measurement) is PauliSum:
        return [(wire, letter == "Z") for word in measurement.words for wire, letter in word.items()]
    return [(wire, isinstance(measurement, qp.measurements.ProbabilityMP)) for wire in measurement.wires]


class Cone(NamedTuple):
    """The primitives that some measurements can see."""

    primitives: list[Primitive]
    wires: list[Wire]  # those that need a place in the state
    is_mixed: bool

    @property
    def amplitudes(self) -> int:
        return 1 << len(self.wires) * (1 + self.is_mixed)

    @property
    def work(self) -> int:
        return (self.amplitudes + _OVERHEAD_AMPLITUDES) * (len(self.primitives) + 4)


class Cones:
    """Finds cones in time proportional to their own size, not the circuit's."""

    def __init__(self, primitives: Sequence[Primitive], prepared: Sequence[Wire]) -> None:
        self._primitives, self._prepared = primitives, prepared
        self._on_wire: dict[Wire, list[int]] = defaultdict(list)
        for k, primitive in enumerate(primitives):
            for wire in primitive.wires:
                self._on_wire[wire].append(k)

    def of(self, measurements: Iterable[Measured]) -> Cone:
        """Return the cone of `measurements`, without the primitives that commute with them."""
        supports = [pair for measurement, _ in measurements for pair in support(measurement)]
        off_diagonal = {wire for wire, is_diagonal in supports if not is_diagonal}
        seen: set[Wire] = set()
        waiting: list[int] = []

        def reach(wires: Iterable[Wire], before: int) -> None:
            for wire in wires:
                if wire not in seen:
                    seen.add(wire)
                    indices = self._on_wire[wire]
                    for k in indices[: bisect.bisect_left(indices, before)]:
                        heapq.heappush(waiting, -k)

        measured = [wire for wire, _ in supports]
        reach(measured, len(self._primitives))
        kept, last = [], None
        while waiting:
            k = -heapq.heappop(waiting)
            if k == last:  # it was reached on several wires
                continue
            primitive, last = self._primitives[k], k
            if not (seen.isdisjoint(primitive.changes) and off_diagonal.isdisjoint(primitive.reads)):
                kept.append(primitive)
                if not (primitive.only_flips and off_diagonal.isdisjoint(primitive.wires)):
                    off_diagonal.update(primitive.changes)
                reach(primitive.wires, k)
        return self.holding(kept[::-1], measured)

    def holding(self, primitives: list[Primitive], measured: Iterable[Wire]) -> Cone:
        """Return the cone that keeps all of `primitives`."""
        changed = (wire for primitive in primitives for wire in primitive.changes)
        is_mixed = any(type(primitive.steps[0]) is Channel for primitive in primitives)
        return Cone(primitives, list(dict.fromkeys([*self._prepared, *changed, *measured])), is_mixed)

    def split(self, measurements: Sequence[Measured]) -> list[tuple[Cone, Sequence[Measured]]]:
        """Return one cone for the measurements, or several if that is less work. Their outcomes add up."""
        whole = self.of(measurements)
        pieces = _pieces(measurements) if whole.amplitudes > _UNSPLIT_AMPLITUDES else []
        if len(pieces) < 2:
            return [(whole, measurements)]
        cones: dict[Any, Cone] = {}
        for piece in sorted(pieces, key=lambda piece: -len(piece[0].wires)):
            key = frozenset(support(piece[0]))
            cone = cones[key] = cones.get(key) or self.of([piece])
            if cone.amplitudes == whole.amplitudes:
                return [(whole, measurements)]
        groups = _nest([(cones[frozenset(support(piece[0]))], piece) for piece in pieces])
        parts: list[tuple[Cone, Sequence[Measured]]] = [(self.of(group), _merged(group)) for group in groups]
        return parts if sum(cone.work for cone, _ in parts) < whole.work else [(whole, measurements)]


def _pieces(measurements: Sequence[Measured]) -> list[Measured]:
    pieces: list[Measured] = []
    for measurement, nodes in measurements:
        if type(measurement) is PauliSum:
            pieces += [(PauliSum({word: weight}), nodes) for word, weight in measurement.words.items()]
        else:
            pieces.append((measurement, nodes))
    return pieces


def _nest(pieces: Sequence[tuple[Cone, Measured]]) -> list[list[Measured]]:
    """Put each piece with a larger one whose cone holds its wires."""
    groups: list[list[Measured]] = []
    holders: dict[Wire, list[tuple[set[Wire], list[Measured]]]] = defaultdict(list)
    for cone, piece in sorted(pieces, key=lambda pair: -len(pair[0].wires)):
        wires = set(cone.wires)
        candidates = holders[cone.wires[-1]] if wires else ()
        group = next((group for held, group in candidates if wires <= held), None)
        if group is None:
            groups.append(group := [])
            for wire in wires:
                holders[wire].append((wires, group))
        group.append(piece)
    return groups


def _merged(pieces: Sequence[Measured]) -> list[Measured]:
    """Join the words of each outcome again, so that they share passes over the state."""
    sums: dict[range, dict[Any, float]] = defaultdict(dict)
    for measurement, nodes in pieces:
        if type(measurement) is PauliSum:
            sums[nodes] |= measurement.words
    others = [piece for piece in pieces if type(piece[0]) is not PauliSum]
    return [(PauliSum(words), nodes) for nodes, words in sums.items()] + others
