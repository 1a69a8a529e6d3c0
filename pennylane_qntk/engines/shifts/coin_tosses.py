"""Shots with the largest possible noise, which need no circuit."""

import numpy as np

from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.engine import EngineCandidate
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.offers import on_sampler
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, LocalSampler, Prepared
from pennylane_qntk.support.arrays import Array

SHOTS = 128


class _CoinTosses(LocalSampler):
    """Draws every bit string with equal chance, which gives a Pauli word its largest variance."""

    def prepare(self, experiment: Experiment) -> Prepared:
        def toss(points: Array, random: np.random.Generator, memory: int) -> Counts:
            size = (len(points), SHOTS, len(experiment.wires))
            return Counts.from_samples(random.integers(2, size=size, dtype=np.uint8))

        return Prepared(toss, tuple(experiment.wires), SHOTS, 0.0, 8 * SHOTS)


def offer_coin_tosses(source: Source, context: RunContext, reason: str) -> EngineCandidate:
    """Offer shifts whose `SHOTS` shots are coin tosses, to find the size of the noise without a circuit."""
    return on_sampler("coin tosses", reason, _CoinTosses(), context)
