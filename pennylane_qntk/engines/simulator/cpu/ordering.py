"""Orders primitives to keep the state small and in cache."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from pennylane_qntk.engines.simulator.lowering import Primitive, Wire


def in_passes(primitives: Sequence[Primitive], started: Iterable[Wire], width: int) -> list[list[Primitive]]:
    """Group primitives into passes that each touch at most `width` wires after their leading flips.

    A wire joins the state as late as possible, since every gate before that runs on half the memory.
    """
    wires = [primitive.wires for primitive in primitives]
    queues: dict[Wire, deque[int]] = defaultdict(deque)
    for k, touched in enumerate(wires):
        for wire in touched:
            queues[wire].append(k)

    def is_ready(k: int) -> bool:
        return all(queues[wire][0] == k for wire in wires[k])

    ready = set(filter(is_ready, range(len(primitives))))
    present = set(started)
    local: set[Wire] = set()
    passes: list[list[Primitive]] = [[]]

    def cost(k: int) -> tuple[bool, int, int]:
        free = not local and primitives[k].only_flips
        return not present.issuperset(wires[k]), 0 if free else len(set(wires[k]) - local), k

    while ready:
        _, extra, k = min(map(cost, ready))
        if local and len(local) + extra > width and len(present.union(wires[k])) > width:
            passes.append([])
            local = set()
            continue
        if local or not primitives[k].only_flips:
            local.update(wires[k])
        present.update(wires[k])
        passes[-1].append(primitives[k])
        ready.remove(k)
        for wire in wires[k]:
            queues[wire].popleft()
        ready.update(queues[wire][0] for wire in wires[k] if queues[wire] and is_ready(queues[wire][0]))
    return passes
