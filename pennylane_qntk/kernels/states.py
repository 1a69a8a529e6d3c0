"""Every sample's state, from one simulation each."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.source import alone_in_pennylane, bare_source
from pennylane_qntk.circuits.whole_state import DensityMP, VectorMP
from pennylane_qntk.engines.engine import EngineCandidate
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.simulator.offers import PURE_TARGET
from pennylane_qntk.engines.traits import traits_of
from pennylane_qntk.inputs.data import Data
from pennylane_qntk.kernels.feature_map import FeatureMap, Register, relabelled
from pennylane_qntk.kernels.overlaps import working_bytes
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.model import Workload
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.fallbacks import fall_back
from pennylane_qntk.support.memory import require

# For each real number of a state: its node while the circuit is read, and its rows in the simulator.
_BYTES_PER_NUMBER = 1024


class States:
    """Prepares each sample's state: on the compiled simulator, or on the device if that turns it down.

    A pure state is a row of complex amplitudes, and a mixed one a real row: see `Density`.
    """

    def __init__(self, feature_map: FeatureMap, candidate: EngineCandidate, options: Options) -> None:
        self._map, self._candidate, self._options = feature_map, candidate, options
        self._limit = options.memory_limit()
        self.engine, self.reason = candidate.name, candidate.reason
        self.register = feature_map.first_register()
        self._is_surveyed = False

    @property
    def memory(self) -> int:
        """The bytes for the states, the kernel and working space."""
        counts = [data.samples for data in self._map.batches]
        numbers = self.register.dimension * (self.register.dimension if self.register.is_mixed else 2)
        arrays = 8 * (sum(counts) * numbers + counts[0] * counts[-1])
        return arrays + _BYTES_PER_NUMBER * numbers + working_bytes(max(counts), numbers)

    def read(self) -> list[Workload]:
        """Settle `register` and `engine` without running a circuit, and return the simulator's work."""

        def checked_workload(model: CircuitModel) -> Workload:
            (workload,) = model.workloads(model.data, "outputs")
            workload.cost()  # reads every branch
            return workload

        return self._on_simulator(checked_workload)

    def prepare(self) -> list[Array]:
        """Return the states of each batch."""

        def simulated(model: CircuitModel) -> Array:
            rows = model.outputs(model.data, model.weights).reshape(model.data.samples, -1)
            return rows if self.register.is_mixed else rows.view(complex)

        if states := self._on_simulator(simulated):
            return states
        kind = "mixed" if self.register.is_mixed else "pure"
        samples = sum(data.samples for data in self._map.batches)
        what = f"The kernel of {samples} {kind} states on {len(self.register.wires)} qubits"
        require(self.memory, self._limit, what, "Use fewer samples or qubits")
        return [self._on_device(data) for data in self._map.batches]

    def wires(self, batch: int) -> list[tuple[Hashable, ...]]:
        """Return the wires on which each sample of a batch acts, once the states are prepared."""
        if self.engine == "device":
            return [register.wires for register in self._map.sample_registers[batch]]
        data = self._map.batches[batch]
        wires: list[tuple[Hashable, ...]] = [()] * data.samples
        for _, chosen in self._model(data).readings.groups(self._map.call, data, self._map.call.weights, 0):
            members = np.arange(len(wires))[chosen].tolist()
            is_known = isinstance(chosen, slice) and all(data.type == d.type for d in self._map.batches)
            register = self.register if is_known else Register.of(self._map.concrete_tape(data, members[0]))
            for sample in members:
                wires[sample] = register.wires
        return wires

    def _on_simulator(self, action: Callable[[CircuitModel], Any]) -> list[Any]:
        """Return `action` of each batch's model, or nothing if the states need the device or do not fit."""
        while self.engine != "device" and self.memory <= self._limit:
            try:
                return [action(self._model(data)) for data in self._map.batches]
            except Unsupported as error:
                self._widen(error)
        return []

    def _widen(self, error: Unsupported) -> None:
        """Try again with every sample's wires, and after that on the device."""
        known = self.register
        if not self._is_surveyed:
            self.register, self._is_surveyed = self._map.register(), True
        if self.register != known:
            self._map.cache.register = self.register
            return
        self.engine, self.reason = "device", str(error)
        fall_back("each state is prepared on the device", self.reason)
        if traits_of(self._map.source.device).family == "mixed":
            self.register = self.register._replace(is_mixed=True)

    def _model(self, data: Data) -> CircuitModel:
        def unread() -> Readings:
            source = bare_source(functools.partial(self._build, self.register))
            target = self._candidate.target if self.register.is_mixed else PURE_TARGET
            candidate = self._candidate._replace(target=target)
            return Readings(source, self._options, [lambda *_: candidate])

        return self._map.model(data, (self.register, data.type), unread)

    def _build(self, register: Register, /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        tape = self._map.tape(args, kwargs)
        if register.joined(Register.of(tape)) != register:
            raise Unsupported("the samples' circuits act on different wires")
        operations, wires = self._deferred(tape, register)
        measurement = (DensityMP if register.is_mixed else VectorMP)(wires=qp.wires.Wires(wires))
        return qp.tape.QuantumScript(operations, [measurement]), True

    @staticmethod
    def _deferred(tape: Any, register: Register) -> tuple[list[Any], list[Any]]:
        """Return operators and state wires, with each mid-circuit result on a further wire to trace out."""
        if not any(isinstance(op, qp.ops.MidMeasure) for op in tape.operations):
            return tape.operations, list(register.wires)
        numbers = {wire: number for number, wire in enumerate(register.wires)}
        # A wire that is never used again would keep its result itself, and so stay coherent.
        reused = [qp.Identity(number) for number in numbers.values()]
        tape = qp.tape.QuantumScript([*relabelled(tape, dict(numbers)).operations, *reused])
        return qp.defer_measurements(tape)[0][0].operations, list(numbers.values())

    def _on_device(self, data: Data) -> Array:
        dimension, is_mixed = self.register.dimension, self.register.is_mixed
        rows = np.empty((data.samples, dimension ** (1 + is_mixed)), float if is_mixed else complex)
        device = type(self._map.source.device)
        for index, row in enumerate(rows):
            tape = self._map.concrete_tape(data, index)
            with alone_in_pennylane():
                operations, wires = self._deferred(tape, self.register)
                measurement = qp.density_matrix(wires) if is_mixed else qp.state()
                tape = qp.tape.QuantumScript(operations, [measurement])
                used = [*wires, *(wire for wire in tape.wires if wire not in wires)]
                (state,) = qp.execute([tape], device(wires=used), diff_method=None)
            state = finite_array(state, f"the state of {data.name}[{index}]", allow_complex=True).ravel()
            row[:] = state.real + state.imag if is_mixed else state
        return rows
