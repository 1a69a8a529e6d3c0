"""Measurements as outcomes: sums of Pauli words, sparse matrices, probabilities, amplitudes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.amplitudes import Amplitudes
from pennylane_qntk.circuits.readout import sparse_matrix
from pennylane_qntk.circuits.whole_state import Density
from pennylane_qntk.engines.simulator.cpu.frame import Frame
from pennylane_qntk.engines.simulator.cpu.tables import LINEAR
from pennylane_qntk.engines.simulator.density import Column, columns
from pennylane_qntk.engines.simulator.lowering import Wire


class Terms(NamedTuple):
    """Rows for the term and sign tables. Term ``k`` has ``sign_counts[k]`` signs; outcome ``k`` has
    ``term_counts[k]`` terms. All run over the addresses that `span` generates."""

    term_counts: Any
    left: Any
    right: Any
    span: Sequence[int]
    sign_counts: Any
    sign_masks: Any
    sign_values: Any
    lane_flips: Any = 0
    lane_signs: Any = 0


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


def terms_of(measurement: Any, frame: Frame, is_mixed: bool) -> Terms:
    wires = list(measurement.wires)
    if type(measurement) is Amplitudes:
        addresses = np.full(len(measurement.indices), frame.origin)
        for k, wire in enumerate(reversed(wires)):
            addresses ^= (measurement.indices >> k & 1) * frame.masks[wire]
        ones = np.ones(2 * len(addresses), np.int64)
        return Terms(
            ones, LINEAR * ones, addresses.repeat(2), [], ones, 0 * ones, np.resize([1, -1j], len(ones))
        )
    if type(measurement) is Density:
        addresses = frame.offsets([*wires, *columns(wires)]) ^ frame.origin
        ones = np.ones(len(addresses), np.int64)
        return Terms(
            ones, LINEAR * ones, addresses, _summed_over(frame, wires, True), ones, 0 * ones, (1 - 1j) * ones
        )
    if isinstance(measurement, qp.measurements.ProbabilityMP):
        rows = others = np.arange(2 ** len(wires))
        counts, values = np.ones_like(rows), np.ones(len(rows))
    elif type(measurement) is PauliSum:
        return _pauli_sum(measurement.words, frame, is_mixed)
    else:
        matrix = sparse_matrix(measurement.obs, wires)
        matrix = ((matrix + matrix.conj().T) / 2).tocoo()
        counts, rows, others, values = np.array([matrix.nnz]), matrix.row, matrix.col, matrix.data
    addresses, ones = frame.offsets(wires) ^ frame.origin, np.ones(len(rows), np.int64)
    left, right = addresses[rows], addresses[others]
    if is_mixed:
        left, right = LINEAR * ones, right ^ frame.offsets(columns(wires))[rows]
    return Terms(counts, left, right, _summed_over(frame, wires, is_mixed), ones, 0 * ones, values)


def _summed_over(frame: Frame, fixed: Sequence[Wire], is_mixed: bool) -> list[int]:
    """Return the span of the other wires. For a density matrix that is its diagonal, to take the trace."""
    if not is_mixed:
        return frame.span(fixed)
    others = [wire for wire in frame.masks if type(wire) is not Column and wire not in fixed]
    return [frame.masks[wire] ^ frame.masks[Column(wire)] for wire in others]


def _pauli_sum(words: Any, frame: Frame, is_mixed: bool) -> Terms:
    """Words that flip the same wires share one pass over the state."""
    groups: dict[tuple[int, int, int], list[tuple[int, complex]]] = defaultdict(list)
    for word, coefficient in words.items():
        flip, parity, lane_flip, lane_sign, value = 0, 0, 0, 0, complex(coefficient)
        for wire, letter in word.items():
            if wire in frame.lanes:
                lane_flip ^= frame.lanes[wire] * (letter != "Z")
                lane_sign ^= frame.lanes[wire] * (letter != "X")
            else:
                flip ^= frame.masks[Column(wire) if is_mixed else wire] * (letter != "Z")
                parity ^= frame.parities[wire] * (letter != "X")
            value *= 1j if letter == "Y" else 1
        groups[flip, lane_flip, lane_sign].append((parity, value))
    signs = [sign for group in groups.values() for sign in group]
    flipped = [frame.origin ^ flip for flip, _, _ in groups]
    left, right = ([LINEAR] * len(groups), flipped) if is_mixed else (flipped, [frame.origin] * len(groups))
    return Terms(
        [len(groups)],
        left,
        right,
        _summed_over(frame, [], is_mixed),
        [len(group) for group in groups.values()],
        [parity for parity, _ in signs],
        [value for _, value in signs],
        [key[1] for key in groups],
        [key[2] for key in groups],
    )
