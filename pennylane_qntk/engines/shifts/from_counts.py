"""Outcomes from counts: plain or with readout errors undone, and random copies that show the shot noise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from pennylane_qntk.engines.shifts.bases import Basis, Lookup, Parity
from pennylane_qntk.engines.shifts.noise_copies import standard_noise
from pennylane_qntk.engines.shifts.sampler import Counts, all_bits, to_indices
from pennylane_qntk.support.arrays import Array

# Up to this many measured qubits, every bit string is calibrated. Beyond it, errors count as independent.
COMPLETE_QUBITS = 4
MAX_MITIGATED_LOOKUP = 12
_WORST_CONDITION = 50


def calibration_patterns(qubits: int) -> Array:
    """Return the bit strings that a readout calibration prepares, one in each row."""
    return all_bits(qubits) if qubits <= COMPLETE_QUBITS else np.repeat([[0], [1]], qubits, axis=1)


def jittered(counts: Counts, copies: int, random: np.random.Generator) -> Any:
    """Return the frequencies, and below them ``copies - 1`` Gaussian draws about them; see `noise_copies`.

    Their covariance, ``(diag f - f f^T) / (shots - 1)``, is an unbiased estimate of that of the frequencies.
    """
    frequencies = counts.frequencies
    if copies == 1 or counts.shots is None:
        return vstack([frequencies] * copies, format="csr") if copies > 1 else frequencies
    if counts.shots < 2:
        raise ValueError("Shot noise cannot be estimated from shots=1. Use at least two shots.")
    starts, lengths, shares = frequencies.indptr[:-1], np.diff(frequencies.indptr), frequencies.data
    noise = standard_noise(copies, len(shares), random) * np.sqrt(shares / (counts.shots - 1))
    noise -= shares * np.repeat(np.add.reduceat(noise, starts, axis=1), lengths, axis=1)
    offsets = np.concatenate([[0], np.cumsum(np.tile(lengths, copies))])
    shape = (copies * len(lengths), frequencies.shape[1])
    return csr_array(((shares + noise).ravel(), np.tile(frequencies.indices, copies), offsets), shape=shape)


class Correction:
    """Undoes the readout errors seen in the counts of `calibration_patterns`."""

    def __init__(self, bits: Sequence[Array], frequencies: Sequence[Array]) -> None:
        qubits = bits[0].shape[1]
        self.is_complete = qubits <= COMPLETE_QUBITS
        if self.is_complete:
            columns = zip(bits, frequencies, strict=True)
            confusion = np.transpose([np.bincount(to_indices(b), f, 2**qubits) for b, f in columns])
        else:
            ones = np.transpose([f @ b for b, f in zip(bits, frequencies, strict=True)])
            confusion = np.stack([1 - ones, ones], axis=1)
        worst = np.max(np.linalg.cond(confusion))
        if not worst < _WORST_CONDITION ** (qubits if self.is_complete else 1):
            raise ValueError(
                f"The readout calibration cannot be inverted (condition number {worst:.3g}): a qubit's "
                "readout says almost nothing. Use other qubits, more shots, or mitigation=None."
            )
        # inverse[..., true, read]
        self.inverse = np.linalg.inv(confusion)


def corrections(calibration: Sequence[Counts], copies: int, random: np.random.Generator) -> list[Correction]:
    """Return a correction for each copy, so that error bars include the calibration's shot noise."""
    draws = [jittered(counts, copies, random).toarray() for counts in calibration]
    return [Correction([counts.bits for counts in calibration], rows) for rows in zip(*draws, strict=True)]


def add_outcomes(
    table: Array, basis: Basis, bits: Array, frequencies: Any, correction: Correction | None = None
) -> None:
    """Add one basis's share to ``table[point, outcome]``."""
    if correction is not None and correction.is_complete:
        frequencies, bits = frequencies @ correction.inverse[:, to_indices(bits)].T, all_bits(bits.shape[1])
        correction = None
    sums: dict[int, Array] = {}
    for term in basis.terms:
        if type(term) is Parity:
            sums[term.outcome] = sums.get(term.outcome, 0) + term.weight * _parities(term, bits, correction)
            continue
        assert type(term) is Lookup
        chances = frequencies @ _indicators(term, bits, correction)
        chances = chances if isinstance(chances, np.ndarray) else chances.toarray()
        if term.values is None:
            table[:, term.outcome : term.outcome + chances.shape[1]] += chances
        else:
            table[:, term.outcome] += chances @ term.values
    if sums:
        table[:, list(sums)] += frequencies @ np.transpose(list(sums.values()))


def _parities(term: Parity, bits: Array, correction: Correction | None) -> Array:
    if correction is None:
        return 1.0 - 2.0 * (bits[:, term.positions].sum(axis=1) % 2)
    signs = correction.inverse[:, 0] - correction.inverse[:, 1]
    return signs[term.positions, bits[:, term.positions]].prod(axis=1)


def _indicators(term: Lookup, bits: Array, correction: Correction | None) -> Any:
    """Return the weight that each string read gives to each true value of the term's bits."""
    if correction is None:
        places = (np.arange(len(bits)), to_indices(bits[:, term.positions]))
        return csr_array((np.ones(len(bits)), places), shape=(len(bits), 2 ** len(term.positions)))
    weights = np.ones((len(bits), 1))
    for position in term.positions:
        inverse = correction.inverse[position].T[bits[:, position]]
        weights = (weights[:, :, None] * inverse[:, None]).reshape(len(bits), -1)
    return weights
