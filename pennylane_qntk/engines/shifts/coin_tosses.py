"""Shots with the largest possible noise, which need no circuit."""

from collections.abc import Sequence

import numpy as np

from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.engine import Candidate
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.offers import on_sampler
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, Prepared, Sampler
from pennylane_qntk.support.arrays import Array

SHOTS = 128


class _CoinTosses(Sampler):
    """Every bit string is equally likely, which gives a Pauli word its largest variance."""

    def prepare(self, experiment: Experiment) -> Prepared:
        return Prepared(None, tuple(experiment.wires), SHOTS, 0.0, 8 * SHOTS)

    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        sizes = [(len(points), SHOTS, len(prepared.qubits)) for prepared, points in work]
        return [
            Counts.from_samples(context.stream().integers(2, size=size, dtype=np.uint8)) for size in sizes
        ]


def offer_coin_tosses(source: Source, context: RunContext, reason: str) -> Candidate:
    """Offer shifts whose `SHOTS` shots are coin tosses, to find the size of the noise without a circuit."""
    return on_sampler("coin tosses", reason, _CoinTosses(), context)
