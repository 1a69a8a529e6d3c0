"""Samplers for Aer devices: one on the compiled simulator, and one on Aer itself."""

import abc
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from pennylane_qiskit.converter import QISKIT_OPERATION_MAP
from qiskit.circuit import Gate
from qiskit.circuit.library import StatePreparation, UnitaryGate
from qiskit.primitives import BitArray
from qiskit.quantum_info import Operator
from qiskit_aer import AerSimulator
from qiskit_aer.library import SaveProbabilities

from pennylane_qntk.circuits.errors import Refused, Unsupported
from pennylane_qntk.circuits.parameters import trains
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.engines.qiskit import noisy_gates
from pennylane_qntk.engines.qiskit.conversion import Transpiled, Transpiler, counts_of, measured_qubits
from pennylane_qntk.engines.qiskit.noise import Noise, Step, active_qubits, steps_of
from pennylane_qntk.engines.shifts.rules import runs_as_written
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, LocalSampler, Prepared, draw
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array

# The methods that approximate nothing, so that any exact simulator may stand in for them.
_EXACT_METHODS = ("automatic", "density_matrix", "statevector")
_MAX_EXACT_BITS = 28
_MAX_DRAWN_BITS = 24
_MAX_DRAWN_WIRES = 12
# Rough, and used only to size the batches.
_SECONDS_PER_GATE = 3e-6
_SECONDS_PER_AMPLITUDE = 2e-9


def _shifts_whole(op: Any) -> bool:
    """Whether to shift `op` itself. Noise between the parts of a gate adds frequencies that its rule lacks.

    The device decomposes the other gates into the same parts. PennyLane cannot do that for a general
    controlled gate without the value of its angle.
    """
    is_controlled = type(op) in (qp.ops.Controlled, qp.ops.ControlledOp)
    is_split = op.has_decomposition and op.name not in QISKIT_OPERATION_MAP and not is_controlled
    return runs_as_written(op) and not (is_split and trains(op) and len(op.wires) > 1)


NOISY_TARGET = Target(_shifts_whole, defers=False)


class AerSetup(NamedTuple):
    """What simulating an Aer device takes. `options` are Aer's, and `random` a seeded device's stream."""

    transpiler: Transpiler
    noise: Noise
    options: Mapping[str, Any]
    random: np.random.Generator | None

    @property
    def method(self) -> str:
        return self.options.get("method") or "automatic"


def plugin_setup(device: Any, folds: bool, same_qubits: bool) -> AerSetup | None:
    """Read a ``qiskit.aer`` device. Return None if its backend is not a simulator of shots or states."""
    if not isinstance(device.backend, AerSimulator):
        return None
    defaults = compat.aer_default_options()
    options = {key: value for key, value in device.backend.options.items() if value != defaults.get(key)}
    options |= {key: value for key, value in device.run_args.items() if key in defaults}
    if options.get("method") in ("unitary", "superop"):
        return None
    noise, seed = Noise(options.pop("noise_model", None)), options.pop("seed_simulator", None)
    transpiler = Transpiler(
        device.compile_backend or device.backend,
        device.wires,
        {**device.transpile_args, "routing_method": "none"},  # as the plugin does
        folds,
        same_qubits=same_qubits,
    )
    options = {key: value for key, value in options.items() if key not in ("shots", "memory")}
    return AerSetup(transpiler, noise, options, None if seed is None else np.random.default_rng(seed))


class _TranspilingSampler(LocalSampler):
    """Transpiles as an Aer device does, and leaves the simulation to a subclass."""

    def __init__(self, setup: AerSetup) -> None:
        self._setup, self.device_stream = setup, setup.random

    def prepare(self, experiment: Experiment) -> Prepared:
        return self._prepare(self._setup.transpiler.experiment(experiment), experiment.shots)

    def prepare_calibration(
        self, qubits: Sequence[Hashable], ones: Sequence[int], shots: int | None
    ) -> Prepared:
        return self._prepare(self._setup.transpiler.calibration(qubits, ones), shots)

    def _prepare(self, transpiled: Transpiled, shots: int | None) -> Prepared:
        steps = steps_of(transpiled.circuit)
        prepared = self._simulation(transpiled, steps, shots)
        self._setup.noise.warn_of_gaps(steps)
        return prepared._replace(size=prepared.size + 8 * len(transpiled.columns))

    @abc.abstractmethod
    def _simulation(self, transpiled: Transpiled, steps: Sequence[Step], shots: int | None) -> Prepared:
        """Prepare a transpiled circuit. The size leaves out its parameters."""


class CompiledAerSampler(_TranspilingSampler):
    """Draws shots from the probabilities that Aer's density matrix would give."""

    def _simulation(self, transpiled: Transpiled, steps: Sequence[Step], shots: int | None) -> Prepared:
        noise = self._setup.noise
        if self._setup.method not in _EXACT_METHODS:
            raise Unsupported(f"the device uses Aer's method {self._setup.method!r}")
        simulator = noisy_gates.simulator(transpiled, steps, noise)

        def run(points: Array, random: np.random.Generator, memory: int) -> Counts:
            probabilities = simulator(points[:, transpiled.columns], memory)
            return draw(noise.read_out(probabilities, transpiled.qubits), shots, random)

        return Prepared(run, transpiled.qubits, shots, simulator.cost.seconds, 64 << len(transpiled.qubits))


class AerSampler(_TranspilingSampler):
    """Runs on Aer: for exact probabilities where they are asked for or cheaper, and otherwise for shots."""

    def _simulation(self, transpiled: Transpiled, steps: Sequence[Step], shots: int | None) -> Prepared:
        noise, qubits = self._setup.noise, transpiled.qubits
        active, mixes = len(active_qubits(steps)), noise.mixes(steps)
        bits = active * (1 + mixes)
        seconds = len(steps) * (_SECONDS_PER_GATE + _SECONDS_PER_AMPLITUDE * 2 ** min(bits, _MAX_EXACT_BITS))
        if shots is not None and not (
            self._setup.method in _EXACT_METHODS
            and bits <= _MAX_DRAWN_BITS
            and len(qubits) <= _MAX_DRAWN_WIRES
            and (not mixes or 2**active <= shots)
        ):
            run_shots = functools.partial(self._shots, transpiled, shots)
            return Prepared(run_shots, qubits, shots, seconds, 16 * shots * len(qubits))
        if bits > _MAX_EXACT_BITS:
            raise Refused(
                f"shots=None asks for exact probabilities, but the circuit has {active} active qubits "
                f"(at most {_MAX_EXACT_BITS // (1 + mixes)}). Give it shots."
            )

        def run(points: Array, random: np.random.Generator, memory: int) -> Counts:
            parts = []
            for circuit, values in transpiled.batches(points):
                read = measured_qubits(circuit)
                parts.append(noise.read_out(self._probabilities(circuit, values, read), read))
            return draw(np.concatenate(parts), shots, random)

        return Prepared(run, qubits, shots, seconds, (64 << len(qubits)) + 500 * len(steps))

    def _shots(
        self, transpiled: Transpiled, shots: int, points: Array, random: np.random.Generator, memory: int
    ) -> Counts:
        """Run Aer once for each point, since within a run the seeds of its circuits' shots overlap."""
        results = []
        for circuit, values in transpiled.batches(points):
            simulator = self._simulator(steps_of(circuit))
            for row in values:
                seed = int(random.integers(1 << 62))
                job = simulator.run(circuit.assign_parameters(row), shots=shots, seed_simulator=seed)
                results.append(BitArray.from_counts(_result(job).get_counts(), circuit.num_clbits))
        return counts_of(results)

    def _probabilities(self, circuit: Any, values: Array, qubits: Sequence[int]) -> Array:
        steps, noise = steps_of(circuit), self._setup.noise
        simulator = self._simulator(steps, method="density_matrix" if noise.mixes(steps) else "statevector")
        known = set(AerSimulator(method=simulator.options.method).configuration().basis_gates)
        # Aer's parameter arrays silently skip every gate that denies having parameters, such as CRX.
        if any(
            step.has_symbols and not (step.operation.is_parameterized() and step.operation.name in known)
            for step in steps
        ):
            bound = [circuit.assign_parameters(row) for row in values]
            return np.concatenate([self._probabilities(each, values[:1, :0], qubits) for each in bound])
        active, unmeasured = active_qubits(steps), circuit.copy_empty_like()
        unmeasured.global_phase = 0
        for step in steps:
            if step.operation.name == "measure":
                if (error := noise.error("measure", step.qubits)) is not None:
                    unmeasured.append(error.to_quantumchannel().to_instruction(), step.qubits)
            elif active.issuperset(step.qubits):
                operation = step.operation if step.operation.name in known else _unitary(step)
                unmeasured.append(operation, step.qubits)
        unmeasured.append(SaveProbabilities(len(qubits)), qubits[::-1])
        used = set(unmeasured.parameters)
        binds = {p: values[:, k].tolist() for k, p in enumerate(circuit.parameters) if p in used}
        result = _result(simulator.run(unmeasured, parameter_binds=[binds] if binds else None, shots=1))
        rows = np.array([experiment.data.probabilities for experiment in result.results])
        return np.broadcast_to(rows, (len(values), rows.shape[1]))

    def _simulator(self, steps: Sequence[Step], **overrides: Any) -> Any:
        model = self._setup.noise.on(active_qubits(steps))
        return AerSimulator(**{**self._setup.options, "noise_model": model, **overrides})


def _unitary(step: Step) -> Any:
    """Return a gate that Aer's method lacks as a matrix. The label keeps its noise."""
    operation = step.operation
    if operation.name == "initialize":  # always first, so there is nothing to reset
        operation = StatePreparation(operation.params)
    return UnitaryGate(Operator(operation), step.label) if isinstance(operation, Gate) else operation


def _result(job: Any) -> Any:
    result = job.result()
    if not result.success:
        raise RuntimeError(f"Aer could not run the circuit: {result.status}")
    return result
