"""Runs tapes on the user's PennyLane device: for exact outcomes, or for counts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.source import Source, alone_in_pennylane
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.bases import Basis
from pennylane_qntk.engines.shifts.engine import ShiftEngine
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, Prepared, Sampler
from pennylane_qntk.engines.task import Cost, Request
from pennylane_qntk.engines.traits import traits_of
from pennylane_qntk.support.arrays import Array, to_numpy
from pennylane_qntk.support.compat import device_stream, reseeded
from pennylane_qntk.support.memory import slices

Execute = Callable[[Sequence[Any]], Sequence[Any]]

# Rough, and used only to size the batches.
_SECONDS_PER_GATE = 2e-5
_BYTES_PER_GATE = 500
_BROADCAST_AMPLITUDES = 1 << 18
# For more wires, a list of shots is shorter than their probabilities.
_PROBABILITY_WIRES = 12
# PennyLane's simulators list every wire of every shot as an integer, and copy that list.
_BYTES_PER_BIT, _BYTES_PER_SHOT = 24, 32


def device_executor(source: Source, context: RunContext) -> Execute:
    """Return the function that runs tapes on the device of `source`."""

    def execute(tapes: Sequence[Any]) -> Sequence[Any]:
        device = source.device
        if context.options.seed is not None and any(tape.shots for tape in tapes):
            device = reseeded(device, context.stream())
        with alone_in_pennylane():  # no cache: equal tapes with shots must each get their own draw
            return qp.execute(tapes, device, diff_method=None, cache=False, **source.execute_options)

    return execute


class _Tapes:
    """Makes the tapes of one parametrised circuit, broadcast where that is known to be quick and right.

    No tape gets more than `most_shots` over all its points. A point that needs more gets a tape for each of
    its `portions` of shots.
    """

    def __init__(
        self, experiment: Experiment, measurements: Sequence[Any], device: Any, most_shots: int | None = None
    ) -> None:
        self._operations, self._measurements = experiment.operations, measurements
        self._batch, traits, shots = 1, traits_of(device), experiment.shots
        if experiment.broadcasts and traits.broadcasts:
            qubits = len({wire for item in (*experiment.example, *measurements) for wire in item.wires})
            self._batch = max(1, _BROADCAST_AMPLITUDES // traits.amplitudes_per_wire**qubits)
        gates = (len(experiment.example) + 10) / self._batch**0.5
        self.seconds = _SECONDS_PER_GATE * gates
        self.size = int(_BYTES_PER_GATE * gates) + 8 * experiment.parameters
        self.portions: list[Any] = [shots]
        if shots and most_shots:
            self._batch = max(1, min(self._batch, most_shots // shots))
            self.portions = [part.stop - part.start for part in slices(shots, most_shots)]

    def at(self, points: Array) -> list[Any]:
        batches = points if self._batch == 1 else [points[rows] for rows in slices(len(points), self._batch)]
        with alone_in_pennylane():
            return [
                qp.tape.QuantumScript(self._operations(batch), self._measurements, shots, trainable_params=[])
                for batch in batches
                for shots in self.portions
            ]


def _run(work: Sequence[tuple[_Tapes, Array]], execute: Execute) -> list[Array]:
    """Return each circuit's results, flattened to one row for each point."""
    groups = [maker.at(points) for maker, points in work]
    results = iter(execute([tape for tapes in groups for tape in tapes]))

    def flattened(tape: Any) -> Array:
        parts = [next(results)] if len(tape.measurements) == 1 else next(results)
        columns = [to_numpy(part, "a result").reshape(tape.batch_size or 1, -1) for part in parts]
        return (columns[0] if len(columns) == 1 else np.hstack(columns)).ravel()

    return [
        np.concatenate([flattened(tape) for tape in tapes]).reshape(len(points), -1)
        for tapes, (_, points) in zip(groups, work, strict=True)
    ]


class ExactShiftEngine(ShiftEngine):
    """Asks a device without shots for the measurements themselves."""

    def __init__(self, program: Program, device: Any, execute: Execute, order: int, growth: int) -> None:
        super().__init__(program, order, growth)
        self._execute = execute
        self._tapes = [_Tapes(c.experiment(Basis([], [], [])), c.measurements, device) for c in self.circuits]

    def points_cost(self, counts: Sequence[int]) -> Cost:
        work = list(zip(self._tapes, counts, strict=True))
        return Cost(sum(t.seconds * n for t, n in work), sum(t.size * n for t, n in work), 0, sum(counts))

    def batch_jobs(self, request: Request, samples: int) -> int:
        return 1

    def outcomes_at(self, points: Sequence[Array], copies: int) -> list[Array]:
        results = _run(list(zip(self._tapes, points, strict=True)), self._execute)
        return [
            np.tile(circuit.outcomes_in(rows), (copies, 1, 1))
            for circuit, rows in zip(self.circuits, results, strict=True)
        ]


class DeviceSampler(Sampler):
    """Asks a device with shots for its counts in each basis, and keeps a simulator within `max_memory`."""

    def __init__(self, device: Any, execute: Execute, max_memory: int) -> None:
        self._device, self._execute, self._max_memory = device, execute, max_memory
        self.device_stream = device_stream(device)

    def prepare(self, experiment: Experiment) -> Prepared:
        wires, shots = list(experiment.wires), experiment.shots
        lists_shots = len(wires) > _PROBABILITY_WIRES and shots is not None
        ask = qp.sample if lists_shots else qp.probs
        measurement = ask(wires=wires) if experiment.mid_circuit is None else ask(op=experiment.mid_circuit)
        tapes = _Tapes(experiment, [measurement], self._device, self._most_shots(experiment))
        size = tapes.size + 16 * (len(wires) * (shots or 0) if lists_shots else 2 ** len(wires))
        return Prepared((tapes, lists_shots), tuple(wires), shots, tapes.seconds, size)

    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        results = _run([(prepared.payload[0], points) for prepared, points in work], self._execute)
        return [_counts(rows, prepared) for (prepared, _), rows in zip(work, results, strict=True)]

    def _most_shots(self, experiment: Experiment) -> int | None:
        """Return how many shots of one tape fit in half of the memory, if this machine draws them."""
        device = self._device
        if not (isinstance(device, qp.devices.DefaultQubit) or traits_of(device).amplitudes_per_wire):
            return None
        used = {wire for op in experiment.example for wire in op.wires} | set(experiment.wires)
        bits = max(len(used), len(device.wires or ()))
        return max(1, self._max_memory // 2 // (_BYTES_PER_SHOT + _BYTES_PER_BIT * bits))


def _counts(rows: Array, prepared: Prepared) -> Counts:
    """Read each point's row, which holds the shots or the frequencies of its portions one after another."""
    tapes, lists_shots = prepared.payload
    if lists_shots:
        return Counts.from_samples(rows.reshape(len(rows), -1, len(prepared.qubits)))
    frequencies = rows.real.astype(float)
    if len(tapes.portions) > 1:
        frequencies = np.average(frequencies.reshape(len(rows), len(tapes.portions), -1), 1, tapes.portions)
    return Counts.from_frequencies(frequencies, prepared.shots)
