"""Where each basis state lives in memory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from pennylane_qntk.engines.simulator.lowering import Controls, Wire
from pennylane_qntk.support.arrays import Array

# Addresses that differ only above these bits compete for the same cache sets.
_L1_SET_BITS, _L2_SET_BITS = 5, 9


class Frame:
    """A basis state's address is `origin` XOR the `masks` of the wires that are 1.

    X and CNOT only change this map, so they cost nothing at run time. A wire that no gate has put in
    superposition has a `known` value and no mask, and takes no memory.
    """

    def __init__(self) -> None:
        self.origin = 0
        self.masks: dict[Wire, int] = {}
        # The inverse map: a wire's value is the parity of ``(address ^ origin) & parities[wire]``.
        self.parities: dict[Wire, int] = {}
        self.lanes: dict[Wire, int] = {}  # see `spread`
        self.known: dict[Wire, bool] = defaultdict(bool)

    def include(self, wires: Iterable[Wire]) -> None:
        """Give each wire a mask, doubling the state. The new half holds zeros."""
        for wire in wires:
            if wire in self.masks:
                continue
            position = len(self.masks)
            bit = 1 << position
            scatter = (
                (position * 0x9E3779B1 >> 7) % min(bit, 1 << _L2_SET_BITS) if position >= _L1_SET_BITS else 0
            )
            for other, parity in self.parities.items():
                if (parity & scatter).bit_count() % 2:
                    self.parities[other] ^= bit
            self.masks[wire], self.parities[wire] = bit | scatter, bit
            if self.known.pop(wire, False):
                self.origin ^= self.masks[wire]

    def open_controls(self, controls: Controls) -> Controls | None:
        """Return the controls whose value is not known, or None if a known one does not match."""
        if any(wire not in self.masks and self.known[wire] != value for wire, value in controls):
            return None
        return tuple(control for control in controls if control[0] in self.masks)

    def flip(self, target: Wire, controls: Controls) -> None:
        if controls:
            ((control, value),) = controls
            self.include([target])
            self.masks[control] ^= self.masks[target]
            self.parities[target] ^= self.parities[control]
            if value:
                return
        if target in self.masks:
            self.origin ^= self.masks[target]
        else:
            self.known[target] ^= True

    def trade(self, leaving: Wire, entering: Wire) -> None:
        self.masks[leaving], self.parities[leaving] = self.masks.pop(entering), self.parities.pop(entering)
        self.lanes[entering] = self.lanes.pop(leaving)

    def address(self, controls: Controls) -> int:
        address = self.origin
        for wire, value in controls:
            address ^= self.masks[wire] * value
        return address

    def offsets(self, wires: Sequence[Wire]) -> Array:
        """Return the XOR of masks for each basis state of `wires`, the first being most significant."""
        offsets = np.zeros(1, np.int64)
        for wire in reversed(wires):
            offsets = np.concatenate([offsets, offsets ^ self.masks[wire]])
        return offsets

    def span(self, without: Collection[Wire]) -> list[int]:
        """Return generators of the addresses that the other wires reach, smallest stride first."""
        reduced: list[int] = []
        for wire, mask in self.masks.items():
            if wire not in without:
                for other in reduced:
                    mask = min(mask, mask ^ other)
                reduced.append(mask)
        return sorted(reduced)
