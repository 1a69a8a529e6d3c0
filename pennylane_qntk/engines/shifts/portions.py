"""Keeps a local simulator's lists of shots within ``max_memory``, by asking for them in portions."""

from collections.abc import Iterator, Sequence

import numpy as np
import pennylane as qp
from scipy.sparse import csr_array, hstack, vstack

from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.on_device import DeviceSampler
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, Prepared, Sampler
from pennylane_qntk.engines.traits import traits_of
from pennylane_qntk.support.arrays import Array

# PennyLane's simulators list every wire of every shot as an integer, and copy that list.
_BYTES_PER_BIT, _BYTES_PER_SHOT = 24, 32


def within_memory(sampler: Sampler, context: RunContext) -> Sampler:
    """Return `sampler`, in portions if it draws its shots in this machine's memory."""
    is_local = (
        isinstance(context.device, qp.devices.DefaultQubit) or traits_of(context.device).amplitudes_per_wire
    )
    if isinstance(sampler, DeviceSampler) and is_local:
        return _Portions(sampler, len(context.device.wires or ()), context.options.memory_limit() // 2)
    return sampler


class _Portions(Sampler):
    """A device runs one tape at a time, so it is the shots of one tape that must fit in `room` bytes."""

    def __init__(self, sampler: Sampler, wires: int, room: int) -> None:
        self._sampler, self._wires, self._room = sampler, wires, room
        self.device_stream = sampler.device_stream

    def prepare(self, experiment: Experiment) -> Prepared:
        wires = {wire for op in experiment.example for wire in op.wires} | set(experiment.wires)
        fitting = max(1, self._room // (_BYTES_PER_SHOT + _BYTES_PER_BIT * max(len(wires), self._wires)))
        shots, whole = experiment.shots, self._sampler.prepare(experiment)
        if shots is None or shots <= fitting:
            return whole._replace(payload=([whole], fitting // (shots or 1)))
        count, rest = divmod(shots, fitting)
        portions = [self._sampler.prepare(experiment._replace(shots=fitting))] * count
        portions += [self._sampler.prepare(experiment._replace(shots=rest))] if rest else []
        return whole._replace(payload=(portions, 1))

    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        pieces = [
            (portion, rows)
            for prepared, points in work
            for rows in _groups(prepared, points)
            for portion in prepared.payload[0]
        ]
        results = iter(self._sampler.run(pieces, context))
        return [
            _joined([[next(results) for _ in prepared.payload[0]] for _ in _groups(prepared, points)])
            for prepared, points in work
        ]


def _groups(prepared: Prepared, points: Array) -> Iterator[Array]:
    """Cut `points` into the groups whose shots fit together, since one tape may carry a whole group."""
    step = prepared.payload[1]
    return (points[start : start + step] for start in range(0, len(points), step))


def _joined(counts: list[list[Counts]]) -> Counts:
    """Join ``counts[group][portion]``: groups hold different points, and portions more shots of the same."""
    if len(counts) == len(counts[0]) == 1:
        return counts[0][0]
    shots = sum(part.shots or 0 for part in counts[0]) or None
    bits, places = np.unique(
        np.vstack([part.bits for row in counts for part in row]), axis=0, return_inverse=True
    )
    rows, start = [], 0
    for row in counts:
        shares = hstack([part.frequencies * ((part.shots or 1) / (shots or 1)) for part in row], format="csr")
        columns = places.ravel()[start + shares.indices]
        rows.append(csr_array((shares.data, columns, shares.indptr), shape=(shares.shape[0], len(bits))))
        start += shares.shape[1]
    frequencies = vstack(rows, format="csr")
    frequencies.sum_duplicates()
    return Counts(bits, frequencies, shots)
