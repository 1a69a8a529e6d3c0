"""From an `Experiment` to a transpiled Qiskit circuit, and from Qiskit's bit order to PennyLane's."""

import itertools
import operator
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from cachetools import LRUCache
from pennylane_qiskit.converter import QISKIT_OPERATION_MAP
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister, transpile
from qiskit.circuit import Parameter, ParameterExpression
from qiskit.transpiler import Layout, Target, TranspilerError
from qiskit.transpiler.passes import LayoutTransformation

from pennylane_qntk.circuits.errors import Refused, Unsupported
from pennylane_qntk.circuits.fingerprint import Opaque, fingerprint
from pennylane_qntk.circuits.gates import pauli_rotation
from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.fallbacks import fall_back
from pennylane_qntk.support.forks import fork_safe_lock

REGISTER = "c"
_ARRAY_GATES = ("StatePrep", "QubitUnitary")

_recent: LRUCache[Hashable, "Transpiled"] = LRUCache(64)
_lock = fork_safe_lock()


class _Gate(NamedTuple):
    name: str
    qubits: tuple[int, ...]
    parameters: tuple[Any, ...]


class Transpiled:
    """A circuit for the backend, whose bit ``k`` of `REGISTER` reads the experiment's wire ``k``.

    Attributes:
        circuit: Shared between calls, so copy it before changing it.
        qubits: The physical qubit behind each measured bit.
        columns: The entry of a parameter vector that each of ``circuit.parameters`` takes.
        at_point: If a gate cannot hold symbols, this makes each point's circuit. `circuit` and `qubits` are
            then only an example, unless the `Transpiler` keeps to the `same_qubits`.
    """

    def __init__(self, circuit: Any, at_point: Callable[[Array], Any] | None = None) -> None:
        self.circuit, self.at_point, self.qubits = circuit, at_point, measured_qubits(circuit)
        self.columns = np.array([int(symbol.name[1:]) for symbol in circuit.parameters], np.int64)

    def batches(self, points: Array) -> Iterator[tuple[Any, Array]]:
        """Yield circuits, each with a row of values for its ``parameters`` for each of the next points."""
        if self.at_point is None:
            yield self.circuit, points[:, self.columns]
        else:
            for point in points:
                yield self.at_point(point), np.empty((1, 0))


class Transpiler:
    """Transpiles for a backend or a `Target`, with `options` for ``qiskit.transpile``.

    Virtual qubit ``k`` is ``wires[k]``. Equal circuits give equal results, in every process.

    Args:
        folds: Optimise no gate away, and start all circuits on the qubits picked for the first.
        blind: Hide every angle from the transpiler, and let no gate cancel its like. The result then depends
            on the gates alone, and not on which angles are constant, equal or trained.
        same_qubits: Read all points of a circuit on the same qubits, as a calibration needs, even if each
            is transpiled on its own.
    """

    def __init__(
        self,
        backend: Any,
        wires: Sequence[Hashable],
        options: Mapping[str, Any],
        folds: bool = False,
        *,
        blind: bool = False,
        same_qubits: bool = True,
    ) -> None:
        self._folds, self._blind, self._same_qubits = folds, blind, same_qubits
        self._overrides: dict[str, Any] = {}
        self._wires = {wire: position for position, wire in enumerate(wires)}
        self._options = {"target" if isinstance(backend, Target) else "backend": backend, **options}
        if self._options.get("seed_transpiler") is None:
            self._options["seed_transpiler"] = 0
        try:
            self._key: Hashable = (_backend_key(backend), fingerprint(dict(options)), blind)
        except Opaque:
            fall_back("transpiled at every call", "a transpiler option could change unnoticed")
            self._key = None

    def experiment(self, experiment: Experiment) -> Transpiled:
        if self._folds and not self._overrides:
            self._overrides = {**_pinned(self._experiment(experiment, {}).circuit), "optimization_level": 0}
        return self._experiment(experiment, self._overrides)

    def as_written(self, experiment: Experiment) -> Any:
        """Describe a circuit that holds symbols by its gates and wires, whatever the backend makes of it."""
        return self._gates(experiment, _generic_point(experiment)), len(self._wires), self._folds

    def _experiment(self, experiment: Experiment, overrides: Mapping[str, Any]) -> Transpiled:
        symbols = np.empty(experiment.parameters, object)
        symbols[:] = [_symbol("p", k) for k in range(len(symbols))]
        try:
            gates, measured = self._gates(experiment, symbols)
        except Unsupported:
            raise
        except Exception as error:  # a fault in the circuit comes up again, on numbers
            fall_back("transpiled for each set of angles", f"symbolic angles raised {type(error).__name__}")
            return self._point_by_point(experiment, overrides)
        key = self._circuit_key(gates, measured, overrides)
        return self._cached(key, lambda: self._compile(gates, measured, overrides))

    def _circuit_key(
        self, gates: Sequence[_Gate], measured: Sequence[int], overrides: Mapping[str, Any]
    ) -> Hashable:
        content = tuple((name, qubits, *map(_content, parameters)) for name, qubits, parameters in gates)
        return content, measured, len(self._wires), repr(overrides)

    def _compile(self, gates: Sequence[_Gate], measured: Sequence[int], overrides: Mapping[str, Any]) -> Any:
        """Return the transpiled circuit of these gates."""
        if not self._blind:
            return self._transpile(self._circuit(gates, measured), **overrides)
        hidden, angles = _with_hidden_angles(list(_kept_apart(gates)))
        outline = self._cached(
            ("outline", self._circuit_key(hidden, measured, overrides)),
            lambda: self._transpile(self._circuit(hidden, measured), **overrides),
        )
        return outline.circuit.assign_parameters(angles, strict=False)

    def calibration(self, qubits: Sequence[Any], ones: Sequence[int]) -> Transpiled:
        """Return the circuit that sets these physical qubits to `ones` and reads them."""

        def build() -> Any:
            gates = [_Gate("PauliX", (qubit,), ()) for qubit, one in zip(qubits, ones, strict=True) if one]
            return self._translate(_circuit(gates, qubits, max(qubits) + 1))

        return self._cached(("calibration", tuple(qubits), tuple(ones)), build)

    def _cached(self, key: Hashable, build: Callable[[], Any]) -> Transpiled:
        if self._key is None:
            return Transpiled(build())
        key = (self._key, key)
        with _lock:
            transpiled = _recent.get(key)
        if transpiled is None:
            transpiled = Transpiled(build())
            with _lock:
                _recent[key] = transpiled
        return transpiled

    def _gates(self, experiment: Experiment, parameters: Array) -> tuple[list[_Gate], tuple[int, ...]]:
        """Return the gates, and the virtual qubits to measure."""
        decompose = decomposition if self._blind else operator.methodcaller("decomposition")
        with alone_in_pennylane():
            operations, wires, places = experiment.operations(parameters), experiment.wires, self._wires
            if any(isinstance(op, qp.ops.MidMeasure) for op in operations):
                values = experiment.mid_circuit
                measurement = qp.probs(wires) if values is None else qp.probs(op=values)
                (tape,), _ = qp.map_wires(qp.tape.QuantumScript(operations, [measurement]), places)
                (tape,), _ = qp.defer_measurements(tape)
                operations, wires = tape.operations, tape.measurements[0].wires
                places = {wire: wire for wire in tape.wires}
            gates = [gate for op in operations for gate in _plugin_gates(op, places, decompose)]
        return gates, tuple(places[wire] for wire in wires)

    def _circuit(self, gates: Sequence[_Gate], measured: Sequence[int]) -> Any:
        return _circuit(gates, measured, max([len(self._wires), *(q + 1 for g in gates for q in g.qubits)]))

    def _transpile(self, circuit: Any, **overrides: Any) -> Any:
        options = self._options | overrides
        try:
            return transpile(circuit, **options)
        except TranspilerError as error:
            hint = " qiskit.aer never routes; pq.noisy_device(backend, wires) does."
            raise Refused(
                f"Qiskit cannot transpile the circuit: {error.message}"
                + hint * (options.get("routing_method") == "none")
            ) from error

    def _translate(self, circuit: Any) -> Any:
        """Rewrite a circuit on physical qubits in the backend's gates, moving nothing."""
        layout = list(range(circuit.num_qubits))
        return self._transpile(circuit, initial_layout=layout, layout_method=None, optimization_level=0)

    def _point_by_point(self, experiment: Experiment, overrides: Mapping[str, Any]) -> Transpiled:
        """Transpile anew for each parameter vector, for a circuit that cannot hold symbols."""

        def at(point: Array, options: Mapping[str, Any]) -> Any:
            return self._compile(*self._gates(experiment, point), options)

        def valid(parameters: Array) -> list[Any]:
            return list(map(_made_valid, experiment.operations(parameters)))

        gates = self._gates(experiment._replace(operations=valid), _generic_point(experiment))
        example = self._compile(*gates, overrides)
        if not self._same_qubits:
            return Transpiled(example, lambda point: at(point, overrides))
        qubits, pinned = measured_qubits(example), {**overrides, **_pinned(example)}
        return Transpiled(example, lambda point: self._read_on(at(point, pinned), qubits))

    def _read_on(self, circuit: Any, qubits: Sequence[int]) -> Any:
        """Swap the results onto `qubits`, since routing depends on the numbers but calibration does not."""
        routed = measured_qubits(circuit)
        if routed == tuple(qubits):
            return circuit
        moved = _circuit([], [], circuit.num_qubits, len(qubits))
        for item in circuit.data:
            if item.name != "measure":
                moved.append(item.operation, [circuit.find_bit(qubit).index for qubit in item.qubits])
        target = self._options.get("target") or self._options["backend"].target
        before, after = (Layout(dict(zip(moved.qubits, at, strict=False))) for at in (routed, qubits))
        coupling = self._options.get("coupling_map") or target.build_coupling_map()
        moved = LayoutTransformation(coupling, before, after, seed=0)(moved)
        moved.measure(list(qubits), range(len(qubits)))
        return self._translate(moved)


def counts_of(bit_arrays: Sequence[Any]) -> Counts:
    """Join the Sampler's ``BitArray`` results for consecutive points."""
    samples = []
    for bits in bit_arrays:
        unpacked = np.unpackbits(bits.array[..., ::-1], axis=-1, count=bits.num_bits, bitorder="little")
        samples.append(unpacked.reshape(-1, bits.num_shots, bits.num_bits))
    return Counts.from_samples(np.concatenate(samples))


def decomposition(op: Any) -> Sequence[Any]:
    """Decompose `op`. The evolution of a Pauli word becomes the gate that it is when its time is trained."""
    if isinstance(op, qp.ops.Exp) and len(op.base.pauli_rep or ()) == 1:
        ((word, weight),) = op.base.pauli_rep.items()
        if not (exponent := complex(op.coeff * weight)).real:
            return [pauli_rotation(-2 * exponent.imag, word)]
    return op.decomposition()


def _plugin_gates(op: Any, places: Mapping[Any, int], decompose: Callable[[Any], Any]) -> Iterator[_Gate]:
    """Decompose as the plugin's devices do, since the gates decide the noise."""
    qubits = tuple(places[wire] for wire in op.wires)
    if isinstance(op, qp.GlobalPhase | qp.Snapshot) or op.name == "Adjoint(GlobalPhase)":
        return
    if op.name == "Identity":
        yield from (_Gate(op.name, (qubit,), ()) for qubit in qubits)
    elif op.name in _ARRAY_GATES:
        entries = _unit(op.data[0]) if op.name == "StatePrep" else np.array(op.data[0], complex)
        yield _Gate(op.name, qubits[::-1], (entries,))  # Qiskit's first qubit is the least significant
    elif op.name in QISKIT_OPERATION_MAP:
        angles = (value if isinstance(value, ParameterExpression) else float(value) for value in op.data)
        yield _Gate(op.name, qubits, tuple(angles))
    elif op.has_decomposition:
        for part in decompose(op):
            yield from _plugin_gates(part, places, decompose)
    else:
        raise Unsupported(f"pennylane-qiskit has no gate for {op.name}")


def _symbol(letter: str, number: int) -> Any:
    """Return a symbol that sorts by `number` and is equal in every process. The circuit's begin with "p"."""
    return Parameter(f"{letter}{number:07}", uuid=uuid.UUID(int=number + (0 if letter == "p" else 2**64)))


def _with_hidden_angles(gates: Sequence[_Gate]) -> tuple[list[_Gate], dict[Any, Any]]:
    """Return the gates with a new symbol for every angle, and the angle behind each symbol."""
    numbers, hidden = itertools.count(), []
    angles: dict[Any, Any] = {}
    for gate in gates:
        if gate.name not in _ARRAY_GATES:
            symbols = tuple(_symbol("a", next(numbers)) for _ in gate.parameters)
            angles |= dict(zip(symbols, gate.parameters, strict=True))
            gate = gate._replace(parameters=symbols)
        hidden.append(gate)
    return hidden, angles


def _kept_apart(gates: Sequence[_Gate]) -> Iterator[_Gate]:
    """Put a barrier wherever a gate meets its like: a device cannot tell whether that is a fold for ZNE."""
    last: dict[int, Any] = {}
    for gate in gates:
        kind = gate.name.removeprefix("Adjoint(").removesuffix(")"), set(gate.qubits)
        if gate.qubits and all(last.get(qubit) == kind for qubit in gate.qubits):
            yield _Gate("Barrier", gate.qubits, ())
        last |= dict.fromkeys(gate.qubits, kind)
        yield gate


def _generic_point(experiment: Experiment) -> Array:
    return np.random.default_rng(0).uniform(0.5, 1, experiment.parameters)


def _made_valid(op: Any) -> Any:
    """Normalise a gate's array, which at an arbitrary point is neither a unit vector nor a unitary."""
    if isinstance(op, qp.StatePrep):
        return qp.ops.functions.bind_new_parameters(op, [_unit(op.data[0])])
    return qp.QubitUnitary(np.linalg.qr(op.data[0]).Q, op.wires) if isinstance(op, qp.QubitUnitary) else op


def _pinned(circuit: Any) -> dict[str, Any]:
    """Return the transpiler options that start another circuit on the same qubits."""
    layout = circuit.layout
    return {} if layout is None else {"initial_layout": layout.initial_index_layout(filter_ancillas=True)}


def _unit(amplitudes: Any) -> Array:
    state = np.array(amplitudes, complex)
    return state / np.linalg.norm(state)


def _circuit(gates: Sequence[_Gate], measured: Sequence[int], width: int, bits: int = 0) -> Any:
    registers = QuantumRegister(width, "q"), ClassicalRegister(bits or len(measured), REGISTER)
    circuit = QuantumCircuit(*registers, name="circuit")
    for name, qubits, parameters in gates:
        if name == "Barrier":
            circuit.barrier(*qubits)
        else:
            circuit.append(QISKIT_OPERATION_MAP[name](*parameters), qubits)
    for bit, qubit in enumerate(measured):
        circuit.measure(qubit, bit)
    return circuit


def measured_qubits(circuit: Any) -> tuple[int, ...]:
    places = {item.clbits[0]: item.qubits[0] for item in circuit.data if item.name == "measure"}
    return tuple(circuit.find_bit(places[bit]).index for bit in circuit.clbits)


def _content(parameter: Any) -> Hashable:
    return parameter.tobytes() if isinstance(parameter, np.ndarray) else str(parameter)


def _backend_key(backend: Any) -> tuple[Any, ...]:
    """Return all that the transpiler reads from a backend. The error rates steer its layout."""
    target = backend if isinstance(backend, Target) else backend.target
    instructions = tuple(
        (
            name,
            _operation_key(target.operation_from_name(name)),
            *((qubits, p and (p.error, p.duration)) for qubits, p in target[name].items()),
        )
        for name in sorted(target.operation_names)
    )
    coupling = target.build_coupling_map()
    alignments = target.pulse_alignment, target.acquire_alignment
    timing = target.dt, target.granularity, target.min_length, alignments
    return type(backend), target.num_qubits, timing, instructions, coupling and tuple(coupling.get_edges())


def _operation_key(operation: Any) -> Hashable:
    """Identify a target's gate, which may have any name and fixed angles, or its control-flow class."""
    return operation if isinstance(operation, type) else (operation.name, *map(_content, operation.params))
