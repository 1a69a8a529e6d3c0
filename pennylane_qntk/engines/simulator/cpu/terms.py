"""Writes measurements as terms on addresses: Pauli sums, sparse matrices, probabilities, amplitudes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.amplitudes import Amplitudes
from pennylane_qntk.circuits.readout import sparse_matrix
from pennylane_qntk.circuits.whole_state import Density
from pennylane_qntk.engines.simulator.cones import PauliSum
from pennylane_qntk.engines.simulator.cpu.frame import Frame
from pennylane_qntk.engines.simulator.cpu.tables import LINEAR
from pennylane_qntk.engines.simulator.density import Column, columns
from pennylane_qntk.engines.simulator.lowering import Wire


class TermColumns(NamedTuple):
    """One measurement's columns of `tables.TERM` and `tables.SIGN`. A single number fills its column.

    Outcome ``k`` has ``term_counts[k]`` terms, and term ``k`` has ``sign_counts[k]`` signs. All run over the
    addresses that `span` generates.
    """

    term_counts: Any
    left: Any
    right: Any
    span: Sequence[int]
    sign_values: Any
    sign_counts: Any = 1
    sign_masks: Any = 0
    lane_flips: Any = 0
    lane_signs: Any = 0


def terms_of(measurement: Any, frame: Frame, is_mixed: bool) -> TermColumns:
    """Return the terms whose sums are the outcomes of `measurement`."""
    wires = list(measurement.wires)
    if type(measurement) is PauliSum:
        return _pauli_sum(measurement.words, frame, is_mixed)
    if type(measurement) is Amplitudes:
        addresses = np.full(len(measurement.indices), frame.origin)
        for k, wire in enumerate(reversed(wires)):
            addresses ^= (measurement.indices >> k & 1) * frame.masks[wire]
        return TermColumns(1, LINEAR, addresses.repeat(2), [], np.tile([1, -1j], len(addresses)))
    if type(measurement) is Density:
        addresses = frame.offsets([*wires, *columns(wires)]) ^ frame.origin
        values = np.full(len(addresses), 1 - 1j)
        return TermColumns(1, LINEAR, addresses, _summed_over(frame, wires, True), values)
    if isinstance(measurement, qp.measurements.ProbabilityMP):
        rows = others = np.arange(2 ** len(wires))
        count, values = 1, np.ones(len(rows))
    else:
        matrix = sparse_matrix(measurement.obs, wires)
        matrix = ((matrix + matrix.conj().T) / 2).tocoo()
        count, rows, others, values = matrix.nnz, matrix.row, matrix.col, matrix.data
    addresses, span = frame.offsets(wires) ^ frame.origin, _summed_over(frame, wires, is_mixed)
    if is_mixed:
        entries = addresses[others] ^ frame.offsets(columns(wires))[rows]
        return TermColumns(count, LINEAR, entries, span, values)
    return TermColumns(count, addresses[rows], addresses[others], span, values)


def _summed_over(frame: Frame, fixed: Sequence[Wire], is_mixed: bool) -> list[int]:
    """Return the span of the other wires. For a density matrix that is its diagonal, to take the trace."""
    if not is_mixed:
        return frame.span(fixed)
    others = [wire for wire in frame.masks if type(wire) is not Column and wire not in fixed]
    return [frame.masks[wire] ^ frame.masks[Column(wire)] for wire in others]


def _pauli_sum(words: Any, frame: Frame, is_mixed: bool) -> TermColumns:
    """Return a term for each group of words that flip the same wires, and so share a pass over the state."""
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
    left, right = (LINEAR, flipped) if is_mixed else (flipped, [frame.origin] * len(groups))
    return TermColumns(
        len(groups),
        left,
        right,
        _summed_over(frame, [], is_mixed),
        [value for _, value in signs],
        [len(group) for group in groups.values()],
        [parity for parity, _ in signs],
        [key[1] for key in groups],
        [key[2] for key in groups],
    )
