"""One sample to a tile: the eight lanes hold the basis states of three wires, instead of eight samples.

Gates act between rows only, so a wire is traded out of the lanes before a gate needs it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pennylane_qntk.engines.simulator.lowering import Primitive, Wire

LANE_WIRES = 3


class Trade(NamedTuple):
    """`leaving` moves from the lanes to the address bit of `entering`, which takes its lane bit."""

    leaving: Wire
    entering: Wire


def with_trades(primitives: Sequence[Primitive], wires: Sequence[Wire]) -> tuple[list[Wire], list[Primitive]]:
    """Return the wires that start in the lanes, and the primitives with the trades that they need."""
    uses: dict[Wire, list[float]] = defaultdict(lambda: [math.inf])
    for k in reversed(range(len(primitives))):
        for wire in primitives[k].wires:
            uses[wire].append(k)
    # Wires that start early fill the lanes while the state is still small.
    by_first_use = sorted(wires, key=lambda wire: uses[wire][-1])
    first = by_first_use[LANE_WIRES : 2 * LANE_WIRES]
    lanes, result = set(first), []
    started: set[Wire] = set()
    for primitive in primitives:
        for wire in primitive.wires:
            uses[wire].pop()
        for wire in primitive.wires:
            if wire in lanes:
                spare = [other for other in wires if other not in lanes and other not in primitive.wires]
                entering = max(spare, key=lambda other: (other in started, uses[other][-1]))
                lanes ^= {wire, entering}
                result.append(Primitive([wire, entering], [], [Trade(wire, entering)]))  # type: ignore[list-item]
        started.update(primitive.changes)
        result.append(primitive)
    return first, result
