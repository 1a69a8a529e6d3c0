"""Depolarising noise and shot noise, from the distribution of one test's outcome."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.support.arrays import Array

# Each test gives 1 or this value, and its mean is the overlap.
LOW_OUTCOMES = {"swap": -1.0, "ancilla_free": -1.0, "inversion": 0.0}


class PairDimensions:
    """Gives the dimension ``D`` of each entry: two to the number of wires on which either sample acts."""

    def __init__(self, wires: Sequence[Sequence[tuple[Hashable, ...]]]) -> None:
        """`wires` holds the wires of each sample of each batch."""
        patterns = {pattern for batch in wires for pattern in batch}
        every = list({wire for pattern in patterns for wire in pattern})
        self._common = 2.0 ** len(every) if all(len(pattern) == len(every) for pattern in patterns) else None
        masks = {pattern: np.packbits([wire in pattern for wire in every]) for pattern in patterns}
        self._masks = [np.array([masks[pattern] for pattern in batch]) for batch in wires]

    def __call__(self, rows: Array, columns: Array) -> Array | float:
        if self._common is not None:
            return self._common
        return 2.0 ** np.bitwise_count(self._masks[0][rows] | self._masks[-1][columns]).sum(axis=-1)


class Outcomes(NamedTuple):
    """Simulates `shots` tests of each pair of states, both depolarised with strength `depolarizing`.

    The methods take values with the `rows` and `columns` of their entries. Only noise needs `dimensions`.
    """

    method: str
    shots: int | None
    depolarizing: float
    dimensions: PairDimensions | None
    random: np.random.Generator

    def measure(self, overlaps: Array, rows: Array, columns: Array) -> Array:
        """Return estimates of noiseless `overlaps`."""
        noisy = (1 - self._lost) * overlaps + self._lost * self._mixed_overlap(rows, columns)
        if self.shots is None:
            return noisy
        return self._mean(self.random.binomial(self.shots, self._chance(noisy)))

    def depolarize(self, estimates: Array, rows: Array, columns: Array) -> Array:
        """Add the noise to shots already taken, by replacing some with shots on a fully mixed state."""
        if self.shots is None:
            return self.measure(estimates, rows, columns)
        ones = np.rint(self._chance(estimates) * self.shots).astype(np.int64)
        gained = self._lost * self._chance(self._mixed_overlap(rows, columns))
        kept = self.random.binomial(ones, 1 - self._lost + gained)
        return self._mean(kept + self.random.binomial(self.shots - ones, gained))

    def _mixed_overlap(self, rows: Array, columns: Array) -> Any:
        return 0.0 if self.dimensions is None else 1 / self.dimensions(rows, columns)

    @property
    def _lost(self) -> float:
        """The chance that noise replaces either of the two states."""
        return 1 - (1 - self.depolarizing) ** 2

    def _chance(self, means: Array) -> Array:
        """Return the probability of the outcome 1, for tests with these means."""
        low = LOW_OUTCOMES[self.method]
        return np.clip((means - low) / (1 - low), 0, 1)  # against rounding only

    def _mean(self, ones: Array) -> Array:
        low = LOW_OUTCOMES[self.method]
        return low + (1 - low) * (ones / self.shots)
