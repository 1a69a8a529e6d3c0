"""Turns any `Sampler` into outcomes at shifted parameters."""

import functools
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.program import Program
from pennylane_qntk.engines.run import RunContext, current_run
from pennylane_qntk.engines.shifts import from_counts
from pennylane_qntk.engines.shifts.bases import Basis, Lookup, measurement_bases
from pennylane_qntk.engines.shifts.engine import ShiftEngine
from pennylane_qntk.engines.shifts.sampler import Prepared, Sampler
from pennylane_qntk.engines.shifts.shifted import ShiftedCircuit
from pennylane_qntk.engines.task import Cost, Request
from pennylane_qntk.support.arrays import Array

_NO_PARAMETERS = np.empty((1, 0))


class SampledShiftEngine(ShiftEngine):
    """Measures each circuit in its bases on a `Sampler`, and undoes readout errors if the options ask."""

    def __init__(
        self,
        program: Program,
        sampler: Sampler,
        context: RunContext,
        order: int = 0,
        growth: int = 0,
        defers: bool = False,
    ) -> None:
        super().__init__(program, order, growth, defers)
        self._sampler, self._context = sampler, context
        self._mitigates = context.options.mitigation is not None
        # The constant part of each circuit's outcomes, and each basis with the index of its circuit.
        self._constants: list[Array] = []
        self._bases: list[tuple[int, Basis, Prepared]] = []
        for index, circuit in enumerate(self.circuits):
            bases, constants = measurement_bases(circuit.measurements, circuit.outcome_counts)
            if self._mitigates:
                _require_mitigable(circuit, bases)
            self._constants.append(constants)
            self._bases += [(index, basis, sampler.prepare(circuit.experiment(basis))) for basis in bases]
        self.is_exact = not any(prepared.shots for _, _, prepared in self._bases)
        self.is_remote = sampler.is_remote
        self._calibrations: dict[Hashable, list[Prepared]] = {}
        for _, _, prepared in self._bases if self._mitigates else ():
            qubits, key = _sorted(prepared.qubits), self._calibration_key(prepared)
            if key not in self._calibrations:
                patterns = from_counts.calibration_patterns(len(qubits)).tolist()
                self._calibrations[key] = [
                    sampler.prepare_calibration(qubits, ones, prepared.shots) for ones in patterns
                ]

    def points_cost(self, counts: Sequence[int]) -> Cost:
        work = self._work(counts)
        calibrations = [prepared for group in self._calibrations.values() for prepared in group]
        return Cost(
            seconds=sum(prepared.seconds * count for prepared, count in work),
            memory=sum(prepared.size * count for prepared, count in work),
            circuits=sum(count for _, count in work),
            shots=sum((prepared.shots or 0) * count for prepared, count in work),
            calibration_circuits=len(calibrations),
            calibration_shots=sum(prepared.shots or 0 for prepared in calibrations),
        )

    def batch_jobs(self, request: Request, samples: int) -> int:
        # As in a run, only the first batch that needs a calibration carries it.
        missing = self._missing(priced := current_run().priced)
        priced.update(missing)
        calibrations = [(prepared, 1) for group in missing.values() for prepared in group]
        counts = [samples * count for count in self.point_counts(request)]
        return self._sampler.jobs(calibrations + self._work(counts))

    def outcomes_at(self, points: Sequence[Array], copies: int) -> list[Array]:
        context, calibrations = self._context, current_run().calibrations
        missing = self._missing(calibrations)
        work = [(prepared, _NO_PARAMETERS) for group in missing.values() for prepared in group]
        work += self._work(points)
        executions = sum((prepared.shots or 0) * len(rows) for prepared, rows in work)
        with context.job(executions, self.is_remote):
            results = iter(self._sampler.run(work, context))
        for key, group in missing.items():
            calibrations[key] = [next(results) for _ in group]
        random = context.stream(self._sampler.device_stream)
        corrections = functools.cache(lambda key: from_counts.corrections(calibrations[key], copies, random))
        tables = [np.tile(c, (copies, len(rows), 1)) for c, rows in zip(self._constants, points, strict=True)]
        for (index, basis, prepared), counts in zip(self._bases, results, strict=True):
            table, frequencies = tables[index], from_counts.jittered(counts, copies, random)
            if not self._mitigates:
                from_counts.add_outcomes(table.reshape(-1, table.shape[2]), basis, counts.bits, frequencies)
                continue
            # A calibration lists its qubits in sorted order, so that bases can share it.
            order = [prepared.qubits.index(qubit) for qubit in _sorted(prepared.qubits)]
            basis, bits, rows = _reordered(basis, order), counts.bits[:, order], table.shape[1]
            for k, fix in enumerate(corrections(self._calibration_key(prepared))):
                from_counts.add_outcomes(table[k], basis, bits, frequencies[k * rows : (k + 1) * rows], fix)
        return tables

    def _calibration_key(self, prepared: Prepared) -> Hashable:
        # The layers of a module share a run, but perhaps neither their device nor their shots.
        return id(self._context.device), _sorted(prepared.qubits), prepared.shots

    def _missing(self, known: Container[Hashable]) -> dict[Hashable, list[Prepared]]:
        return {key: group for key, group in self._calibrations.items() if key not in known}

    def _work(self, points: Sequence[Any]) -> list[tuple[Prepared, Any]]:
        """Pair each basis with its circuit's entry of `points`."""
        return [(prepared, points[index]) for index, _, prepared in self._bases]


def _sorted(qubits: Sequence[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(qubits, key=repr))


def _reordered(basis: Basis, order: list[int]) -> Basis:
    terms = [term._replace(positions=[order.index(p) for p in term.positions]) for term in basis.terms]
    return basis._replace(terms=terms)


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
