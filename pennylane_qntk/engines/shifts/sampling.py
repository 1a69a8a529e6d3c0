"""Turns any `Sampler` into outcomes at shifted parameters."""

import functools
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.engines.run import RunContext, current_run
from pennylane_qntk.engines.shifts import from_counts
from pennylane_qntk.engines.shifts.bases import Basis, Lookup, measurement_bases
from pennylane_qntk.engines.shifts.portions import within_memory
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, Prepared, Sampler
from pennylane_qntk.engines.shifts.shifted import ShiftedCircuit
from pennylane_qntk.engines.task import Cost
from pennylane_qntk.support.arrays import Array

_NO_PARAMETERS = np.empty((1, 0))


class _Circuit(NamedTuple):
    bases: list[tuple[Basis, Prepared]]
    constants: Array


class SampledBackend:
    """The `Backend` that measures each circuit in its bases on a `Sampler`, and undoes readout errors."""

    def __init__(self, circuits: Sequence[ShiftedCircuit], sampler: Sampler, context: RunContext) -> None:
        sampler = within_memory(sampler, context)
        self._sampler, self._context = sampler, context
        self._mitigates = context.options.mitigation is not None
        self._circuits = [self._prepare(circuit) for circuit in circuits]
        self._prepared = [prepared for circuit in self._circuits for _, prepared in circuit.bases]
        self.is_exact = not any(prepared.shots for prepared in self._prepared)
        self.is_remote = sampler.is_remote
        self._calibrations: dict[Hashable, list[Prepared]] = {}
        for prepared in self._prepared if self._mitigates else ():
            qubits, key = _sorted(prepared.qubits), self._calibration_key(prepared)
            if key not in self._calibrations:
                patterns = from_counts.calibration_patterns(len(qubits)).tolist()
                self._calibrations[key] = [
                    sampler.prepare_calibration(qubits, ones, prepared.shots) for ones in patterns
                ]

    def cost(self, points: Sequence[int]) -> Cost:
        work = self._work(points)
        calibrations = [prepared for own in self._calibrations.values() for prepared in own]
        return Cost(
            seconds=sum(prepared.seconds * count for prepared, count in work),
            memory=sum(prepared.size * count for prepared, count in work),
            qubits=0,
            circuits=sum(count for _, count in work),
            shots=sum((prepared.shots or 0) * count for prepared, count in work),
            calibration_circuits=len(calibrations),
            calibration_shots=sum(prepared.shots or 0 for prepared in calibrations),
        )

    def jobs(self, points: Sequence[int]) -> int:
        """As in a run, only the first batch that needs a calibration carries it."""
        priced = current_run().priced
        missing = self._missing(priced)
        priced.update(missing)
        return self._sampler.jobs([(p, 1) for own in missing.values() for p in own] + self._work(points))

    def evaluate(self, points: Sequence[Array], copies: int) -> list[Array]:
        context, calibrations = self._context, current_run().calibrations
        missing = self._missing(calibrations)
        work = [(prepared, _NO_PARAMETERS) for own in missing.values() for prepared in own] + self._work(
            points
        )
        executions = sum((prepared.shots or 0) * len(rows) for prepared, rows in work)
        with context.job(executions, self.is_remote):
            results = iter(self._sampler.run(work, context))
        for key, own in missing.items():
            calibrations[key] = [next(results) for _ in own]
        corrections = functools.cache(lambda key: self._corrections(calibrations[key], copies))
        tables = []
        for circuit, rows in zip(self._circuits, points, strict=True):
            table = np.tile(circuit.constants, (copies, len(rows), 1))
            for basis, prepared in circuit.bases:
                counts = next(results)
                frequencies = from_counts.jittered(
                    counts, copies, context.stream(self._sampler.device_stream)
                )
                if not self._mitigates:
                    from_counts.add_outcomes(
                        table.reshape(-1, table.shape[2]), basis, counts.bits, frequencies, None
                    )
                    continue
                order = [prepared.qubits.index(qubit) for qubit in _sorted(prepared.qubits)]
                for k, correction in enumerate(corrections(self._calibration_key(prepared))):
                    own_rows = frequencies[k * len(rows) : (k + 1) * len(rows)]
                    from_counts.add_outcomes(
                        table[k], _reordered(basis, order), counts.bits[:, order], own_rows, correction
                    )
            tables.append(table)
        return tables

    def _calibration_key(self, prepared: Prepared) -> Hashable:
        """The layers of a module share a run, but perhaps neither their device nor their shots."""
        return id(self._context.device), _sorted(prepared.qubits), prepared.shots

    def _missing(self, known: Container[Hashable]) -> dict[Hashable, list[Prepared]]:
        return {key: own for key, own in self._calibrations.items() if key not in known}

    def _corrections(self, calibration: Sequence[Counts], copies: int) -> list[from_counts.Correction]:
        """One for each copy, so that error bars include the calibration's own shot noise."""
        random = self._context.stream(self._sampler.device_stream)
        draws = [from_counts.jittered(counts, copies, random).toarray() for counts in calibration]
        bits = [counts.bits for counts in calibration]
        return [from_counts.Correction(bits, [own[k] for own in draws]) for k in range(copies)]

    def _work(self, points: Sequence[Any]) -> list[tuple[Prepared, Any]]:
        pairs = zip(self._circuits, points, strict=True)
        return [(prepared, own) for circuit, own in pairs for _, prepared in circuit.bases]

    def _prepare(self, circuit: ShiftedCircuit) -> _Circuit:
        bases, constants = measurement_bases(circuit.measurements, circuit.outcome_counts)
        if self._mitigates:
            _require_mitigable(circuit, bases)
        prepared = []
        for basis in bases:

            def operations(parameters: Array, basis: Basis = basis) -> list[Any]:
                return circuit.operations(parameters) + basis.rotations

            shots, example = circuit.shots.total_shots, circuit.example + basis.rotations
            experiment = Experiment(
                operations,
                len(circuit.nodes),
                basis.wires,
                shots,
                example,
                circuit.broadcasts,
                basis.mid_circuit,
            )
            prepared.append((basis, self._sampler.prepare(experiment)))
        return _Circuit(prepared, constants)


def _sorted(qubits: Sequence[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(qubits, key=repr))


def _reordered(basis: Basis, order: list[int]) -> Basis:
    return basis._replace(
        terms=[term._replace(positions=[order.index(p) for p in term.positions]) for term in basis.terms]
    )


def _require_mitigable(circuit: ShiftedCircuit, bases: Sequence[Basis]) -> None:
    lookups = [len(term.positions) for basis in bases for term in basis.terms if type(term) is Lookup]
    if any(isinstance(op, qp.operation.Channel) for op in circuit.example):
        problem = "calibrates the device's readout, and cannot undo channels that are written in the circuit"
    elif any(basis.mid_circuit is not None for basis in bases):
        problem = "does not cover statistics of mid-circuit measurements"
    elif max(lookups, default=0) > from_counts.MAX_MITIGATED_LOOKUP:
        problem = f"covers probabilities of at most {from_counts.MAX_MITIGATED_LOOKUP} wires"
    else:
        return
    raise Refused(f'mitigation="readout" {problem}. Pass mitigation=None.')
