"""Runs tapes on the user's PennyLane device: for exact outcomes, or for counts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.source import Source, alone_in_pennylane
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, Prepared, Sampler
from pennylane_qntk.engines.shifts.shifted import ShiftedCircuit
from pennylane_qntk.engines.task import Cost
from pennylane_qntk.engines.traits import traits_of
from pennylane_qntk.support.arrays import Array, to_numpy
from pennylane_qntk.support.compat import device_stream, reseeded

Execute = Callable[[Sequence[Any]], Sequence[Any]]

# Rough, and used only to size the batches.
_SECONDS_PER_GATE = 2e-5
_BYTES_PER_GATE = 500
_BROADCAST_AMPLITUDES = 1 << 18
# For more wires, a list of shots is shorter than their probabilities.
_PROBABILITY_WIRES = 12


def device_executor(source: Source, context: RunContext) -> Execute:
    def execute(tapes: Sequence[Any]) -> Sequence[Any]:
        device = source.device
        if context.options.seed is not None and any(tape.shots for tape in tapes):
            device = reseeded(device, context.stream())
        with alone_in_pennylane():  # no cache: equal tapes with shots must each get their own draw
            return qp.execute(tapes, device, diff_method=None, cache=False, **source.execute_options)

    return execute


class _Tapes:
    """Makes the tapes of one parametrised circuit, broadcast where that is known to be quick and right."""

    def __init__(self, experiment: Experiment, measurements: Sequence[Any], device: Any) -> None:
        self._experiment, self._measurements = experiment, measurements
        self.qubits = len({wire for item in (*experiment.example, *measurements) for wire in item.wires})
        self._batch, traits = 1, traits_of(device)
        if experiment.broadcasts and traits.broadcasts:
            self._batch = max(1, _BROADCAST_AMPLITUDES // traits.amplitudes_per_wire**self.qubits)
        gates = (len(experiment.example) + 10) / self._batch**0.5
        self.seconds, self.size = (
            _SECONDS_PER_GATE * gates,
            int(_BYTES_PER_GATE * gates) + 8 * experiment.parameters,
        )

    def at(self, points: Array) -> list[Any]:
        step, shots = self._batch, self._experiment.shots
        batches = points if step == 1 else [points[k : k + step] for k in range(0, len(points), step)]
        with alone_in_pennylane():
            return [
                qp.tape.QuantumScript(
                    self._experiment.operations(batch), self._measurements, shots, trainable_params=[]
                )
                for batch in batches
            ]


def _run(work: Sequence[tuple[_Tapes, Array]], execute: Execute) -> list[Array]:
    """Return each circuit's results, flattened to one row for each point."""
    tapes = [maker.at(points) for maker, points in work]
    results = iter(execute([tape for own in tapes for tape in own]))

    def rows(tape: Any) -> Array:
        parts = [next(results)] if len(tape.measurements) == 1 else next(results)
        return np.hstack([to_numpy(part, "a result").reshape(tape.batch_size or 1, -1) for part in parts])

    return [np.concatenate([rows(tape) for tape in own]) for own in tapes]


class ExactBackend:
    """Asks a device without shots for the measurements themselves."""

    is_exact, is_remote = True, False

    def __init__(self, circuits: Sequence[ShiftedCircuit], device: Any, execute: Execute) -> None:
        self._circuits, self._execute = circuits, execute
        self._tapes = [
            _Tapes(
                Experiment(
                    circuit.operations, len(circuit.nodes), (), None, circuit.example, circuit.broadcasts
                ),
                circuit.measurements,
                device,
            )
            for circuit in circuits
        ]

    def cost(self, points: Sequence[int]) -> Cost:
        work = list(zip(self._tapes, points, strict=True))
        return Cost(sum(t.seconds * n for t, n in work), sum(t.size * n for t, n in work), 0, sum(points))

    def jobs(self, points: Sequence[int]) -> int:
        return 1

    def evaluate(self, points: Sequence[Array], copies: int) -> list[Array]:
        results = _run(list(zip(self._tapes, points, strict=True)), self._execute)
        return [
            np.tile(circuit.outcomes_in(rows), (copies, 1, 1))
            for circuit, rows in zip(self._circuits, results, strict=True)
        ]


class DeviceSampler(Sampler):
    """Asks a device with shots for its counts in each basis."""

    def __init__(self, device: Any, execute: Execute) -> None:
        self._device, self._execute, self.device_stream = device, execute, device_stream(device)

    def prepare(self, experiment: Experiment) -> Prepared:
        wires, shots = list(experiment.wires), experiment.shots
        lists_shots = len(wires) > _PROBABILITY_WIRES and shots is not None
        ask = qp.sample if lists_shots else qp.probs
        measurement = ask(wires=wires) if experiment.mid_circuit is None else ask(op=experiment.mid_circuit)
        tapes = _Tapes(experiment, [measurement], self._device)
        size = tapes.size + 16 * (len(wires) * (shots or 0) if lists_shots else 2 ** len(wires))
        return Prepared((tapes, lists_shots), tuple(wires), shots, tapes.seconds, size)

    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        results = _run([(prepared.payload[0], points) for prepared, points in work], self._execute)
        return [
            Counts.from_samples(rows.reshape(len(rows), -1, len(prepared.qubits)))
            if prepared.payload[1]
            else Counts.from_frequencies(rows.real.astype(float), prepared.shots)
            for (prepared, _), rows in zip(work, results, strict=True)
        ]
