"""A QNode as a feature map: the operators that prepare a sample's state, and the wires that hold it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import pennylane as qp

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.gates import postselects
from pennylane_qntk.circuits.plain import first_accepted
from pennylane_qntk.circuits.source import (
    alone_in_pennylane,
    qnode_source,
    refuse_shot_vector,
    require_device_wires,
)
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.inputs.data import Data, read_data
from pennylane_qntk.kernels.gradients import tracked_tensors
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.readings import Readings

_MIXING = (qp.operation.Channel, qp.ops.MidMeasure, qp.QubitDensityMatrix)


class Register(NamedTuple):
    """The wires that hold some samples' states, whether those are mixed, and the circuit's own shots."""

    wires: tuple[Hashable, ...]
    is_mixed: bool
    shots: int | None

    @classmethod
    def of(cls, tape: Any) -> "Register":
        spare = [wire for op in tape.operations for wire in getattr(op, "work_wires", None) or ()]
        is_mixed = any(isinstance(op, _MIXING) for op in tape.operations)
        return cls(tuple(dict.fromkeys([*tape.wires, *spare])), is_mixed, tape.shots.total_shots)

    @property
    def dimension(self) -> int:
        return 1 << len(self.wires)

    def joined(self, other: "Register") -> "Register":
        if other.shots != self.shots:
            raise Refused(f"The circuit has {self.shots} shots for one sample and {other.shots} for another.")
        wires = tuple(dict.fromkeys(self.wires + other.wires))
        return Register(wires, self.is_mixed or other.is_mixed, self.shots)


@dataclasses.dataclass
class FeatureMapCache:
    """What has been read from a feature map. Under ``jit``, calls of the same form share it.

    Attributes:
        register: The register to try first.
        readings: The circuits that have been read, by what they compute.
        tensors: The gate parameters that require a torch gradient, by their place in the circuit.
    """

    register: Register | None = None
    readings: dict[Hashable, Readings] = dataclasses.field(default_factory=dict)
    tensors: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class FeatureMap:
    """One call of a feature map. `batches` holds the data, and ``x2`` if there is one."""

    def __init__(self, qnode: Any, call: Call, x2: Any, cache: FeatureMapCache) -> None:
        self._function, self.source, self.call = qnode.func, qnode_source(qnode), call
        self.batches = [call.data] if x2 is None else [call.data, read_data(x2, "x2", call.data)]
        self.cache = cache

    def model(self, data: Data, purpose: Hashable, unread: Callable[[], Readings]) -> CircuitModel:
        """Return the model on `data` for this `purpose`. `unread` makes its circuit if none is kept."""
        if purpose not in self.cache.readings:
            self.cache.readings[purpose] = unread()
        return CircuitModel(self.cache.readings[purpose], self.call._replace(data=data))

    def tape(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the tape of one sample after the QNode's transforms.

        Unlike a `Source`, it ignores what the function measures and returns.
        """
        with qp.queuing.AnnotatedQueue() as queue:
            self._function(*args, **kwargs)
        queued = [op for op in queue.queue if isinstance(op, qp.operation.Operator)]
        operations = [op for op in queued if not isinstance(op, qp.Snapshot)]
        for position, op in enumerate(operations):
            for number, tensor in enumerate(tracked_tensors(op.data)):
                self.cache.tensors[position, op.name, number] = tensor
        wires = qp.wires.Wires.all_wires([op.wires for op in operations])
        tape = qp.tape.QuantumScript(operations, [qp.probs(wires or None)], self.source.shots)
        if self.source.transforms and wires:
            tape = self._transformed(tape)
        _require_one_state(tape)
        return tape

    def concrete_tape(self, data: Data, index: int) -> Any:
        """Return the tape of one real sample."""
        source = self.source._replace(build=lambda *args, **kwargs: (self.tape(args, kwargs), True))
        with alone_in_pennylane():
            try:
                return first_accepted(source, self.call, data, data.rows[index], self.call.weights)[1][0]
            except Exception as error:
                error.add_note(
                    f"This arose on {data.name}[{index}]. {data.name} has shape "
                    f"{(data.samples, *data.shape)} and is read as a batch along its first axis."
                )
                raise

    def first_register(self) -> Register:
        """Return the register of the first sample, which usually serves all."""
        if self.cache.register is None:
            register = Register.of(self.concrete_tape(self.batches[0], 0))
            self.cache.register = self._checked(register) if register.wires else self.register()
        return self.cache.register

    def register(self) -> Register:
        """Return the register that serves every sample."""
        registers = (register for batch in self.sample_registers for register in batch)
        return self._checked(functools.reduce(Register.joined, registers))

    @functools.cached_property
    def sample_registers(self) -> list[list[Register]]:
        """The register of each sample of each batch."""
        return [[Register.of(self.concrete_tape(d, k)) for k in range(d.samples)] for d in self.batches]

    def _checked(self, register: Register) -> Register:
        if not register.wires:
            raise ValueError("The circuit applies no gate to any wire. Pass a QNode that encodes its data.")
        require_device_wires(register.wires, self.source.device)
        return register

    def _transformed(self, tape: Any) -> Any:
        tapes, _ = self.source.transforms((tape,))
        if len(tapes) != 1:
            raise Refused(
                f"A transform turns the circuit into {len(tapes)} circuits, so it prepares no single state. "
                "Pass the QNode without that transform."
            )
        before, after = (list(each.measurements[0].wires) for each in (tape, tapes[0]))
        if before == after or set(before) != set(after):
            return tapes[0]
        return relabelled(tapes[0], dict(zip(after, before, strict=True)))  # routing has permuted the wires


def relabelled(tape: Any, wire_map: dict[Hashable, Hashable]) -> Any:
    return tape.copy(
        operations=[op.map_wires(wire_map) for op in tape.operations],
        measurements=[measurement.map_wires(wire_map) for measurement in tape.measurements],
    )


def _require_one_state(tape: Any) -> None:
    refuse_shot_vector(tape.shots)
    if tape.batch_size is not None:
        raise Refused(
            f"One sample prepares {tape.batch_size} states, by broadcasting. Pass the samples along the "
            "first axis, each with the shape that the circuit takes."
        )
    for op in tape.operations:
        if postselects(op):
            raise Refused(f"The circuit postselects ({op}), which a feature map may not. Remove that.")
