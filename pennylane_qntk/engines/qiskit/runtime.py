"""Shots from Qiskit Runtime's Sampler, on the backend of a ``qiskit.remote`` device."""

import base64
import copy
import functools
import io
import math
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit import qpy
from qiskit_ibm_runtime import SamplerOptions, SamplerV2
from scipy.sparse import csr_array

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.qiskit.conversion import REGISTER, Transpiled, Transpiler, counts_of
from pennylane_qntk.engines.qiskit.descriptions import describe, describe_backend, describe_call
from pennylane_qntk.engines.qiskit.jobs import Jobs, Order, Tallies
from pennylane_qntk.engines.qiskit.noise import steps_of
from pennylane_qntk.engines.qiskit.packing import Demand, Limits, Piece, pack
from pennylane_qntk.engines.qiskit.record import JobRecord, digest
from pennylane_qntk.engines.run import Run, RunContext, current_run
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, Prepared, Sampler
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array

JOB_EXECUTIONS = 10_000_000

# Aer seeds the circuits of a job this far apart, and simulated shots one apart. With more shots than this,
# neighbouring circuits can repeat each other's.
_AER_SEED_SPACING = 2113

# The options that change what is measured. The others may be changed between a failure and its resumption.
_PHYSICAL_OPTIONS = ("dynamical_decoupling", "execution", "experimental", "simulator", "twirling")

_device_streams: weakref.WeakKeyDictionary[Any, np.random.Generator] = weakref.WeakKeyDictionary()


class _RepeatedCircuit(NamedTuple):
    """A circuit that runs `repeats` times with `shots` shots. `key` names it in the record."""

    transpiled: Transpiled
    repeats: int
    shots: int
    key: str | None


class _Pub(NamedTuple):
    """A circuit with rows of parameter values: one of the Sampler's inputs. Its fields enter job keys."""

    circuit: Any
    values: Array
    repeats: int
    shots: int
    kept_shots: int

    def as_tuple(self) -> tuple[Any, Array, int]:
        values = self.values if self.repeats == 1 else np.repeat(self.values[:, None], self.repeats, axis=1)
        return self.circuit, values, self.shots


_Batch = list[list[_Pub]]


class RuntimeSampler(Sampler):
    """Packs circuits into Runtime jobs, and records them so that a failed call can resume."""

    is_remote = True

    def __init__(self, source: Source, context: RunContext) -> None:
        device = source.device
        self._device, self._checkpoint = device, context.options.checkpoint
        self._transpiler = Transpiler(
            device.compile_backend, device.wires, compat.transpile_arguments(device), source.folds
        )
        self._options = _sampler_options(compat.runtime_keywords(device))
        backend = device.backend
        self._service = getattr(backend, "service", None)
        self._is_local = self._service is None
        self._limits = Limits(
            int(context.options.max_job_executions or JOB_EXECUTIONS),
            _stated_limit(backend, "max_circuits", "max_experiments"),
            # Runtime deprecates unequal shots in a job, and locally they would start from one seed.
            equal_shots=True,
        )
        self._max_shots = _stated_limit(backend, "max_shots") or math.inf
        if self._is_local:
            self._max_shots = min(self._max_shots, _AER_SEED_SPACING)

    def prepare(self, experiment: Experiment) -> Prepared:
        transpiled, key = self._transpiler.experiment(experiment), None
        if not self._is_local and transpiled.at_point is None:
            key = self._circuit_key(experiment)
            transpiled = self._recorded_circuit(key) or transpiled
        if experiment.shots is None:
            warnings.warn(
                f"qiskit.remote cannot compute exact values, so each circuit gets "
                f"{self._options.default_shots} shots. Set shots= on the QNode.",
                stacklevel=2,
            )
        return self._prepared(transpiled, experiment.shots, key)

    def prepare_calibration(
        self, qubits: Sequence[Hashable], ones: Sequence[int], shots: int | None
    ) -> Prepared:
        return self._prepared(self._transpiler.calibration(qubits, ones), shots, None)

    def jobs(self, work: Sequence[tuple[Prepared, int]]) -> int:
        return len(self._pack(work, self._limits))

    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        # A session may be opened after the transform is made, and it brings its own backend.
        mode = self._device.session or self._device.backend
        backend = SamplerV2(mode=mode).backend()
        run = current_run()
        batch, history = self._batch(work, [run.history, self._setting(context, backend)])
        record = self._record(run, digest([history, 0]))
        # Recorded jobs draw their seeds too, so that a resumed run equals an unbroken one.
        seeds = context.stream(self.device_stream).integers(1, 2**53, len(batch)).tolist()
        orders = [
            Order(
                digest([history, position]),
                functools.partial(self._submit, mode, pubs, seed),
                functools.partial(_tallies, pubs),
            )
            for position, (pubs, seed) in enumerate(zip(batch, seeds, strict=True))
        ]
        for prepared, _ in work:
            _record_circuit(record, prepared.payload)
        tallies = iter(Jobs(record, backend.name, self._service).complete(orders))
        run.history = history
        return [_counts([next(tallies) for _ in points], prepared) for prepared, points in work]

    def _batch(self, work: Sequence[tuple[Prepared, Array]], before: list[Any]) -> tuple[_Batch, str]:
        """Return the pubs of each job, and the digest of them and all that came `before`."""

        def packed(limits: Limits) -> tuple[_Batch, str]:
            batch = [
                [pub for piece in pieces for pub in _pubs(*work[piece.demand], piece)]
                for pieces in self._pack([(prepared, len(points)) for prepared, points in work], limits)
            ]
            return batch, digest([*before, describe(batch)])

        if not self._is_local and len({prepared.payload.shots for prepared, _ in work}) > 1:
            # A record without an owner may hold paid jobs of unequal shots.
            batch, history = packed(self._limits._replace(equal_shots=False))
            if JobRecord(self._checkpoint).read(digest([history, 0])) is not None:
                return batch, history
        return packed(self._limits)

    def _record(self, run: Run, first_key: str) -> JobRecord:
        """Return the run's record, which its first batch claims."""
        record = JobRecord(self._checkpoint)
        if record.folder not in run.records:
            record.claim(first_key, digest([describe_call(run.call), run.planned]))
            run.records[record.folder] = record
            run.on_success.append(record.retire)
        return run.records[record.folder]

    def _setting(self, context: RunContext, backend: Any) -> Any:
        """Describe all that changes a job's counts besides its circuits."""
        options = {name: getattr(self._options, name) for name in _PHYSICAL_OPTIONS}
        return describe_backend(backend, self._is_local), describe([options, context.options.seed])

    def _prepared(self, transpiled: Transpiled, shots: int | None, key: str | None) -> Prepared:
        total: int = shots or self._options.default_shots
        repeats, width = max(1, math.ceil(total / self._max_shots)), len(transpiled.qubits)
        size = total * math.ceil(width / 8) + min(total, 2**width) * (128 + 2 * width)
        circuit = _RepeatedCircuit(transpiled, repeats, math.ceil(total / repeats), key)
        return Prepared(circuit, transpiled.qubits, total, 0, size + 8 * len(transpiled.columns))

    @staticmethod
    def _pack(work: Sequence[tuple[Prepared, int]], limits: Limits) -> list[list[Piece]]:
        return pack([Demand(count, p.payload.repeats, p.payload.shots) for p, count in work], limits)

    @property
    def device_stream(self) -> np.random.Generator | None:  # type: ignore[override]
        seeds = self._options.simulator.seed_simulator, self._device.backend.options.get("seed_simulator")
        seed = next((seed for seed in seeds if isinstance(seed, int | np.integer)), None)
        return None if seed is None else _device_streams.setdefault(self._device, np.random.default_rng(seed))

    def _submit(self, mode: Any, pubs: Sequence[_Pub], seed: int) -> Any:
        options = copy.deepcopy(self._options)
        if self._is_local:
            options.simulator.seed_simulator = seed
        return SamplerV2(mode=mode, options=options).run([pub.as_tuple() for pub in pubs])

    def _circuit_key(self, experiment: Experiment) -> str:
        """Name a circuit as it was written: its transpiled form changes with the backend's calibration."""
        device = self._device
        setting = [device.backend.name, device.compile_backend.name, compat.transpile_arguments(device)]
        return digest(describe([setting, self._transpiler.as_written(experiment)]))

    def _recorded_circuit(self, key: str) -> Transpiled | None:
        """Return the circuit that an unfinished run began with, if the backend can still run it."""
        for entry in JobRecord(self._checkpoint).read_from_all_runs(key):
            (circuit,) = qpy.load(io.BytesIO(base64.b64decode(entry["qpy"])))
            target = self._device.backend.target
            steps = steps_of(circuit)
            if all(target.instruction_supported(step.operation.name, step.qubits) for step in steps):
                return Transpiled(circuit)
        return None


def _record_circuit(record: JobRecord, circuit: _RepeatedCircuit) -> None:
    if circuit.key is not None:
        stream = io.BytesIO()
        qpy.dump(circuit.transpiled.circuit, stream)
        record.read(circuit.key)  # refuses to overwrite a damaged or newer entry
        record.write(circuit.key, {"qpy": base64.b64encode(stream.getvalue()).decode()})


def _sampler_options(keywords: dict[str, Any]) -> Any:
    options = SamplerOptions()
    # Level 0 asks for no mitigation, which is what the Sampler does.
    given = {name: value for name, value in keywords.items() if (name, value) != ("resilience_level", 0)}
    try:
        options.update(**copy.deepcopy(given))
    except ValueError as error:
        raise Refused(
            f"Runtime's Sampler does not take the device's options {given}: {error}\nRemove the Estimator's "
            'options, and use mitigation="readout" in place of resilience.'
        ) from error
    if options.execution.meas_type in ("kerneled", "avg_kerneled"):
        raise Refused(f'meas_type={options.execution.meas_type!r} gives no bits. Use "classified".')
    return options


def _stated_limit(backend: Any, *names: str) -> int | None:
    return min(filter(None, (getattr(backend, name, None) for name in names)), default=None)


def _pubs(prepared: Prepared, points: Array, piece: Piece) -> list[_Pub]:
    repeated, shots = prepared.payload, prepared.shots
    assert shots is not None
    batches = repeated.transpiled.batches(points[piece.start : piece.stop])
    return [_Pub(circuit, values, repeated.repeats, repeated.shots, shots) for circuit, values in batches]


def _tallies(pubs: Sequence[_Pub], result: Any) -> Tallies:
    """Count the bit strings of each point in a job's result."""
    tallies = []
    for pub, pub_result in zip(pubs, result, strict=True):
        bits = pub_result.data[REGISTER]
        # Twirling rounds the shots up to a multiple of its randomisations.
        if bits.size != len(pub.values) * pub.repeats or bits.num_shots < pub.shots:
            raise ValueError(
                f"it holds {bits.size} circuits of {bits.num_shots} shots, but "
                f"{len(pub.values) * pub.repeats} of {pub.shots} were submitted."
            )
        for shots in bits.array.reshape(len(pub.values), pub.repeats * bits.num_shots, -1):
            counts = counts_of([type(bits)(shots[: pub.kept_shots], bits.num_bits)])
            strings = ((row + ord("0")).tobytes().decode() for row in counts.bits)
            numbers = np.rint(counts.frequencies.toarray()[0] * pub.kept_shots).astype(int).tolist()
            tallies.append(dict(zip(strings, numbers, strict=True)))
    return tallies


def _counts(tallies: Tallies, prepared: Prepared) -> Counts:
    columns = {string: k for k, string in enumerate(sorted(set().union(*tallies)))}
    bits = np.frombuffer("".join(columns).encode(), np.uint8).reshape(-1, len(prepared.qubits)) - ord("0")
    numbers = np.array([number for tally in tallies for number in tally.values()], float)
    places = [columns[string] for tally in tallies for string in tally]
    starts = np.cumsum([0, *map(len, tallies)])
    frequencies = csr_array((numbers / prepared.shots, places, starts), shape=(len(tallies), len(columns)))
    return Counts(bits, frequencies, prepared.shots)
