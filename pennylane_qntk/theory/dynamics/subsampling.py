"""Chooses a few samples to stand for many, so that none that matters is left out by chance."""

from collections.abc import Sequence

import numpy as np

from pennylane_qntk.support.arrays import Array


def representatives(sizes: Sequence[Array], count: int) -> tuple[Array, Array]:
    """Return `count` samples in ascending order, and for how many samples each one stands.

    Each array of `sizes` has a number of at least zero for every sample. A sample's chance grows with its
    share of each, and one with a large share is certain. The order of the samples matters only among ties.
    """
    samples = len(sizes[0])
    importance = np.full(samples, 1 / samples)
    for size in sizes:
        if total := size.sum():
            importance += size / total
    order = np.argsort(-importance, kind="stable")
    importance = importance[order]
    rest = np.cumsum(importance[::-1])[::-1]
    certain = int(np.count_nonzero(importance[: count - 1] * np.arange(count, 1, -1) >= rest[: count - 1]))
    # The others are taken at equal steps of their summed chances.
    chances = importance[certain:] * (count - certain) / rest[certain]
    taken = np.searchsorted(np.cumsum(chances), np.arange(count - certain) + 0.5)
    chosen = order[np.r_[:certain, certain + taken]]
    multiplicities = np.r_[np.ones(certain), 1 / chances[taken]]
    ascending = np.argsort(chosen)
    return chosen[ascending], multiplicities[ascending]
