"""A PennyLane device that simulates a Qiskit backend, routed and with its noise."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pennylane as qp
from pennylane.devices import preprocess
from pennylane.devices.modifiers import simulator_tracking, single_tape_support
from pennylane.measurements import ExpectationMP, ProbabilityMP, SampleMeasurement, VarianceMP
from qiskit.providers import BackendV2
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from qiskit_aer.noise.device import basic_device_readout_errors

from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.readout import assemble, split
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.qiskit.aer import AerSampler, AerSetup, CompiledAerSampler
from pennylane_qntk.engines.qiskit.conversion import QISKIT_OPERATION_MAP, Transpiler, decomposition
from pennylane_qntk.engines.qiskit.noise import Noise
from pennylane_qntk.engines.shifts.bases import measurement_bases
from pennylane_qntk.engines.shifts.from_counts import add_outcomes
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, to_indices
from pennylane_qntk.engines.shifts.shifted import bind
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.checks import one_of, whole_number
from pennylane_qntk.support.fallbacks import fall_back


@simulator_tracking
@single_tape_support
class NoisyDevice(qp.devices.Device):
    """Simulates a Qiskit backend locally. `pennylane_qntk.noisy_device` explains the arguments.

    Attributes:
        target: The backend's gates and coupling map, as they were when the device was made.
        noise_model: The Aer noise model. Later calls see any change to it.
    """

    name = "qntk.noisy"

    def __init__(
        self,
        backend: Any,
        wires: Any,
        shots: int | None,
        initial_layout: Sequence[int] | None,
        optimization_level: int,
        seed: int | np.random.Generator | None,
    ) -> None:
        if not isinstance(backend, BackendV2):
            raise TypeError(f"backend must be a Qiskit backend such as FakeBogotaV2(), got {backend!r}.")
        super().__init__(wires)
        if not self.wires or len(self.wires) > backend.num_qubits:
            raise ValueError(f"wires is {wires!r}, but {backend.name} takes 1 to {backend.num_qubits} wires.")
        # Given to the base class, shots would raise its deprecation warning.
        self._shots = qp.measurements.Shots(None if shots is None else whole_number(shots, "shots"))
        one_of(optimization_level, "optimization_level", (0, 1, 2, 3))
        self._transpile_options = {
            "optimization_level": optimization_level,
            "initial_layout": _checked_layout(initial_layout, len(self.wires), backend.num_qubits),
        }
        self._rng = np.random.default_rng(Options(seed=seed).seed)
        self.target, self.noise_model = copy.deepcopy(backend.target), _noise_model(backend)

    def aer_setup(self, same_qubits: bool = False) -> AerSetup:
        """Return the transpiler and the noise, which plain QNodes and transforms share."""
        transpiler = Transpiler(
            self.target, self.wires, self._transpile_options, blind=True, same_qubits=same_qubits
        )
        return AerSetup(transpiler, Noise(self.noise_model), {}, self._rng)

    def setup_execution_config(self, config: Any = None, circuit: Any = None) -> Any:
        config = config or qp.devices.ExecutionConfig()
        one_of(config.mcm_config.mcm_method, "mcm_method", (None, "deferred"))
        deferred = dataclasses.replace(config.mcm_config, mcm_method="deferred")
        return dataclasses.replace(config, mcm_config=deferred)

    def preprocess_transforms(self, execution_config: Any = None) -> Any:
        pipeline = qp.CompilePipeline()
        pipeline.add_transform(qp.defer_measurements, allow_postselect=False)
        pipeline.add_transform(preprocess.validate_device_wires, self.wires, name=self.name)
        pipeline.add_transform(
            preprocess.validate_measurements,
            analytic_measurements=lambda m: isinstance(m, ExpectationMP | VarianceMP | ProbabilityMP),
            sample_measurements=lambda m: isinstance(m, SampleMeasurement),
            name=self.name,
        )
        pipeline.add_transform(_split_samples)
        pipeline.add_transform(qp.transforms.broadcast_expand)
        pipeline.add_transform(
            preprocess.decompose,
            stopping_condition=lambda op: op.name in QISKIT_OPERATION_MAP or op.name == "GlobalPhase",
            decomposer=decomposition,
            name=self.name,
        )
        return pipeline

    def execute(self, circuits: Sequence[Any], execution_config: Any = None) -> tuple[Any, ...]:
        setup, results = self.aer_setup(), []
        for tape in circuits:
            measure = self._statistics if _asks_for_statistics(tape) else self._samples
            bins = [values[0] if len(values) == 1 else tuple(values) for values in measure(tape, setup)]
            results.append(tuple(bins) if tape.shots.has_partitioned_shots else bins[0])
        return tuple(results)

    def _statistics(self, tape: Any, setup: AerSetup) -> Iterator[list[Any]]:
        """Yield each shot bin's means, variances and probabilities, from the bases that a transform uses."""
        readouts = [split(measurement, tape.shots) for measurement in tape.measurements]
        linear: list[Any] = []
        sizes: list[int] = []

        def note(measurement: Any) -> Any:
            is_mean = isinstance(measurement, ExpectationMP)
            linear.append(measurement)
            sizes.append(1 if is_mean else 2 ** len(measurement.wires))
            return 0.0 if is_mean else np.zeros(sizes[-1])

        for readout in readouts:
            assemble(readout, note)
        bases, constants = measurement_bases(linear, sizes)
        for shots in tape.shots if tape.shots else [None]:
            table = constants[None].copy()
            for basis in bases:
                counts = self._counts(tape.operations + basis.rotations, basis.wires, shots, setup)
                add_outcomes(table, basis, counts.bits, counts.frequencies)
            measure = functools.partial(_next_outcomes, iter(np.split(table[0], np.cumsum(sizes))))
            yield [np.asarray(assemble(readout, measure))[()] for readout in readouts]

    def _samples(self, tape: Any, setup: AerSetup) -> Iterator[list[Any]]:
        """Yield each shot bin's results of any measurements that share a basis, from its bit strings."""
        wires = qp.wires.Wires.all_wires([m.wires for m in tape.measurements]) or self.wires[:1]
        observables = [m.obs for m in tape.measurements if m.obs is not None]
        rotations = [gate for observable in observables for gate in observable.diagonalizing_gates()]
        counts = self._counts(tape.operations + rotations, wires, tape.shots.total_shots, setup)
        frequencies = counts.frequencies.toarray()[0]
        if counts.shots is None:
            amplitudes = np.sqrt(np.bincount(to_indices(counts.bits), frequencies.clip(0), 2 ** len(wires)))
            yield [m.process_state(amplitudes, wires) for m in tape.measurements]
            return
        repeats = np.rint(frequencies * counts.shots).astype(int)
        samples = self._rng.permutation(np.repeat(counts.bits.astype(np.int64), repeats, axis=0))
        for start, stop in tape.shots.bins():
            yield [m.process_samples(samples[start:stop], wires) for m in tape.measurements]

    def _counts(self, gates: list[Any], wires: Any, shots: int | None, setup: AerSetup) -> Counts:
        """Run a circuit with every angle as a parameter, so that one simulator serves all their values."""
        has_angles = [bool(op.data) and not any(map(np.ndim, op.data)) for op in gates]
        angles = [float(angle) for op in itertools.compress(gates, has_angles) for angle in op.data]

        def operations(parameters: Array) -> list[Any]:
            values, pairs = iter(parameters), zip(gates, has_angles, strict=True)
            return [bind(op, [next(values) for _ in op.data]) if varies else op for op, varies in pairs]

        experiment = Experiment(operations, len(angles), list(wires), shots, gates)
        try:
            prepared = CompiledAerSampler(setup).prepare(experiment)
        except Unsupported as error:
            fall_back("Aer", str(error))
            prepared = AerSampler(setup).prepare(experiment)
        return prepared.payload(np.array([angles]), self._rng, Options().memory_limit())


def _next_outcomes(parts: Iterator[Array], measurement: Any) -> Any:
    return next(parts)[0 if isinstance(measurement, ExpectationMP) else slice(None)]


def _asks_for_statistics(tape: Any) -> bool:
    statistics = (ExpectationMP, VarianceMP, ProbabilityMP)
    return all(type(m) in statistics and m.mv is None for m in tape.measurements)


@qp.transform
def _split_samples(tape: Any) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    """Give each basis a tape of its own, unless `NoisyDevice._statistics` picks the bases."""
    if _asks_for_statistics(tape):
        return (tape,), lambda results: results[0]
    return qp.transforms.split_non_commuting(tape, grouping_strategy="wires")


def _checked_layout(layout: Sequence[int] | None, wires: int, qubits: int) -> list[int] | None:
    if layout is None:
        return None
    checked = [whole_number(qubit, "initial_layout", minimum=0) for qubit in np.ravel(layout)]
    if not len(checked) == len(set(checked)) == wires or max(checked) >= qubits:
        raise ValueError(
            f"initial_layout is {layout!r}. Give {wires} different qubits below {qubits}, one for each wire."
        )
    return checked


def _noise_model(backend: Any) -> Any:
    if isinstance(backend, AerSimulator) and backend.options.noise_model is not None:
        return copy.deepcopy(backend.options.noise_model)
    # A target has one readout error for each qubit. Only the properties tell 0 -> 1 from 1 -> 0.
    properties = backend.properties() if hasattr(backend, "properties") else None
    model = NoiseModel.from_backend(backend, readout_error=properties is None)
    if properties is not None:
        for qubits, error in basic_device_readout_errors(properties):
            model.add_readout_error(error, qubits)
    if model.is_ideal() or not model.noise_instructions:
        raise ValueError(f"backend={backend.name!r} reports no errors. Use a calibrated or fake backend.")
    return model
