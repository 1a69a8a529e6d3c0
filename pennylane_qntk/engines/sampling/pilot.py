"""The size of a Jacobian's shot noise, found without running a circuit."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.engines.choice import by_sampler
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.sampling.sampler import Counts, Experiment, Prepared, Sampler
from pennylane_qntk.engines.session import Session

_SHOTS, _DRAWS, _SAMPLES = 128, 256, 8


class _CoinTosses(Sampler):
    """Every bit string is equally likely, which gives a Pauli word its largest variance."""

    def prepare(self, experiment: Experiment) -> Prepared:
        return Prepared(None, tuple(experiment.wires), _SHOTS, 0.0, 8 * _SHOTS)

    def prepare_calibration(
        self, qubits: Sequence[Hashable], ones: Sequence[int], shots: int | None
    ) -> Prepared:
        raise ValueError("Coin tosses cannot be calibrated.")

    def run(self, work: Sequence[tuple[Prepared, Array]], session: Session) -> list[Counts]:
        sizes = [(len(points), _SHOTS, len(prepared.qubits)) for prepared, points in work]
        return [Counts.from_samples(session.random.integers(2, size=size, dtype=np.uint8)) for size in sizes]


def error_of_one_shot(model: CircuitModel, data: Data, weights: Array) -> float:
    """Return the largest standard error of a Jacobian entry at one shot a circuit, over a few samples."""
    options = dataclasses.replace(model.choice.session.options, mitigation=None, seed=0, max_executions=None)
    choice = by_sampler("pilot", "", _CoinTosses(), Session(options))
    pilot = CircuitModel(model.source, model.call, choice, model.max_memory, False)
    # The largest inputs usually give the largest angle derivatives.
    chosen = np.argsort(np.linalg.norm(data.rows, axis=1))[-_SAMPLES:]
    draws = pilot.noisy_jacobian(data._replace(rows=data.rows[chosen]), weights, _DRAWS)[2].jacobian_draws
    return float(np.sqrt(np.mean(draws**2, axis=0).max() * _SHOTS))
