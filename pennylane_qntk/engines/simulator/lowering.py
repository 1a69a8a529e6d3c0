"""PennyLane gates as the simulator's primitives: controlled rotations and phases, CNOTs, fixed matrices."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Unsupported, Untraceable
from pennylane_qntk.circuits.gates import Gate
from pennylane_qntk.circuits.parameters import in_numpy, trains, varies
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.unitaries import is_unitary
from pennylane_qntk.engines.simulator.cpu.tables import X, Y, Z

_MAX_CHANNEL_WIRES = 4

Wire = Hashable
Controls = tuple[tuple[Wire, bool], ...]


class Factor(NamedTuple):
    """A rotation about `axis` by `scale` times `angle`, a `Real` or a float."""

    axis: int
    angle: Any
    scale: float = 1.0


class Rotation(NamedTuple):
    target: Wire
    controls: Controls
    factors: Sequence[Factor]


class Phase(NamedTuple):
    """Multiplies the amplitudes that match `controls` by the upper-left entry of Z rotations."""

    controls: Controls
    factors: Sequence[Factor]


class Flip(NamedTuple):
    """X, with at most one control. It changes addresses, not memory."""

    target: Wire
    controls: Controls


class Matrix(NamedTuple):
    targets: Sequence[Wire]
    controls: Controls
    entries: Any


class Channel(NamedTuple):
    targets: Sequence[Wire]
    operators: Sequence[Any]


class Primitive(NamedTuple):
    """Steps that run together. They commute with Z on the wires that they only `read`."""

    changes: Sequence[Wire]
    reads: Sequence[Wire]
    steps: Sequence[Rotation | Phase | Flip | Matrix | Channel]

    @property
    def wires(self) -> tuple[Wire, ...]:
        return (*self.changes, *self.reads)

    @property
    def only_flips(self) -> bool:
        return all(type(step) is Flip for step in self.steps)


def is_native(op: Any) -> bool:
    """Whether `Lowering` takes `op` without a decomposition."""
    return type(op) in _RULES or (_is_controlled(op) and is_native(op.base))


def is_native_or_channel(op: Any) -> bool:
    if not isinstance(op, qp.operation.Channel):
        return is_native(op)
    if trains(op):
        raise Unsupported(f"the strength of {op.name} is trained")
    if varies(op):
        raise Untraceable("a channel depends on the data")
    return True


def _is_controlled(op: Any) -> bool:
    return isinstance(op, qp.ops.Controlled) and type(op).__module__.startswith("pennylane.")


def trained(factors: Sequence[Factor]) -> bool:
    return any(type(factor.angle) is Real and factor.angle.live for factor in factors)


class Lowering:
    """Collects primitives, fusing each run of one-qubit gates into one rotation."""

    def __init__(self) -> None:
        self.primitives: list[Primitive] = []
        self._runs: dict[Wire, list[Factor]] = {}
        self._global_phase: list[Factor] = []

    def add(self, gate: Gate, controls: Controls = ()) -> None:
        op, wires = gate.op, gate.op.wires.labels
        if rule := _RULES.get(type(op)):
            rule(self, op, wires, controls, *gate.parameters)
        elif isinstance(op, qp.operation.Channel):
            self.channel([np.asarray(kraus, complex) for kraus in in_numpy(op).kraus_matrices()], wires)
        elif isinstance(op, qp.QubitUnitary):
            self.matrix(np.asarray(gate.parameters[0], complex), wires, controls)
        else:
            inner = tuple(zip(op.control_wires.labels, map(bool, op.control_values), strict=True))
            self.add(Gate(op.base, gate.parameters), controls + inner)

    def finish(self) -> list[Primitive]:
        self._flush(list(self._runs))
        return self.primitives

    def global_phase(self) -> Primitive:
        """Return the phase that the primitives leave out. Only amplitudes show it."""
        return Primitive([], [], [Phase((), self._global_phase)])

    def rotate(self, wire: Wire, controls: Controls, *factors: Factor) -> None:
        if controls:
            self._emit([wire], [], controls, Rotation(wire, controls, factors))
        else:
            self._runs.setdefault(wire, []).extend(factors)

    def phase(self, controls: Controls, angle: Any, scale: float = 1.0) -> None:
        """Multiply by ``exp(i scale angle)``."""
        if controls:
            self._emit([], [], controls, Phase(controls, [Factor(Z, angle, -2 * scale)]))
        else:
            self._global_phase.append(Factor(Z, angle, -2 * scale))

    def phase_shift(self, wire: Wire, controls: Controls, angle: Any) -> None:
        if controls:
            self.phase((*controls, (wire, True)), angle)
        else:
            self.rotate(wire, (), Factor(Z, angle))
            self.phase((), angle, 0.5)

    def half_turn(self, wire: Wire, controls: Controls, *factors: Factor) -> None:
        """Apply a gate that squares to the identity, given as a rotation by pi."""
        self.rotate(wire, controls, *factors)
        self.phase(controls, math.pi / 2)

    def flip(self, wire: Wire, controls: Controls) -> None:
        if len(controls) > 1:
            self.half_turn(wire, controls, Factor(X, math.pi))
        else:
            self._emit([wire], [], controls, Flip(wire, controls))

    def swap(self, wires: Sequence[Wire], controls: Controls) -> None:
        a, b = wires
        self.flip(a, ((b, True),))
        self.flip(b, (*controls, (a, True)))
        self.flip(a, ((b, True),))

    def pauli_rotation(self, word: str, wires: Sequence[Wire], controls: Controls, angle: Any) -> None:
        """Rotate about a Pauli word. Free CNOTs gather its X part on one wire and its Z part on another."""
        letters = {wire: letter for wire, letter in zip(wires, word, strict=True) if letter != "I"}
        if not letters:
            return self.phase(controls, angle, -0.5)
        if len(letters) == 1:
            ((wire, letter),) = letters.items()
            return self.rotate(wire, controls, Factor("XYZ".index(letter), angle))
        flipped = [wire for wire, letter in letters.items() if letter != "Z"]
        signed = [wire for wire, letter in letters.items() if letter != "X" and wire not in flipped[:1]]
        gather = [_cnot(flipped[0], wire) for wire in flipped[1:]]
        gather += [_cnot(wire, signed[0]) for wire in signed[1:]]
        core: list[Any]
        if flipped:
            ys = word.count("Y")
            axis, scale = Y if ys % 2 else X, (-1) ** (ys // 2)
            branches = [(((signed[0], odd),), 1 - 2 * odd) for odd in (False, True)] if signed else [((), 1)]
            core = [
                Rotation(flipped[0], controls + parity, [Factor(axis, angle, sign * scale)])
                for parity, sign in branches
            ]
        else:
            core = [self._diagonal(signed[0], controls, [Factor(Z, angle)])]
        reads = [wire for wire in letters if wire not in flipped]
        self._emit(flipped, reads, controls, *gather, *core, *gather[::-1])

    def exchange(self, wires: Sequence[Wire], controls: Controls, factor: Factor) -> None:
        """Rotate between ``|0..01..1>`` and its complement."""
        gather = [_cnot(wires[0], wire) for wire in wires[1:]]
        pattern = tuple((wire, 2 * k >= len(wires)) for k, wire in enumerate(wires) if k)
        self._emit(wires, [], controls, *gather, Rotation(wires[0], controls + pattern, [factor]), *gather)

    def matrix(self, entries: Any, wires: Sequence[Wire], controls: Controls) -> None:
        if not is_unitary(entries, 1e-12):
            raise Unsupported(f"the matrix on wires {list(wires)} is not unitary to double precision")
        self._emit(wires, [], controls, Matrix(wires, controls, entries))

    def channel(self, operators: Sequence[Any], wires: Sequence[Wire]) -> None:
        if len(wires) > _MAX_CHANNEL_WIRES or not is_unitary(np.vstack(operators), 1e-12):
            raise Unsupported(f"the channel on wires {list(wires)} is too wide, or loses trace")
        self._emit(wires, [], (), Channel(wires, operators))

    def _diagonal(self, wire: Wire, controls: Controls, factors: Sequence[Factor]) -> Rotation | Phase:
        if controls:
            return Rotation(wire, controls, factors)
        # Up to a global phase, a Z rotation touches half of the state.
        self._global_phase += factors
        return Phase(((wire, True),), [Factor(Z, factor.angle, -2 * factor.scale) for factor in factors])

    def _emit(self, changes: Sequence[Wire], reads: Sequence[Wire], controls: Controls, *steps: Any) -> None:
        primitive = Primitive(changes, [*reads, *(wire for wire, _ in controls)], steps)
        self._flush(primitive.wires)
        self.primitives.append(primitive)

    def _flush(self, wires: Sequence[Wire]) -> None:
        for wire in wires:
            if factors := self._runs.pop(wire, None):
                if all(factor.axis == Z for factor in factors):
                    self.primitives.append(Primitive([], [wire], [self._diagonal(wire, (), factors)]))
                else:
                    self.primitives.append(Primitive([wire], [], [Rotation(wire, (), factors)]))


def _cnot(control: Wire, target: Wire) -> Flip:
    return Flip(target, ((control, True),))


def _u3(out: Lowering, op: Any, wires: Sequence[Wire], controls: Controls, *angles: Any) -> None:
    theta, phi, delta = angles if len(angles) == 3 else (math.pi / 2, *angles)
    out.phase_shift(wires[0], controls, delta)
    out.rotate(wires[0], controls, Factor(Y, theta))
    out.phase_shift(wires[0], controls, phi)


def _square_root_of_x(out: Lowering, op: Any, wires: Sequence[Wire], controls: Controls) -> None:
    out.rotate(wires[0], controls, Factor(X, math.pi / 2))
    out.phase(controls, math.pi / 4)


# Each rule takes the lowering, the operator, its wires, its controls and its parameters.
_RULES: dict[type, Callable[..., None]] = {
    qp.Identity: lambda out, op, w, c: None,
    qp.GlobalPhase: lambda out, op, w, c, angle: out.phase(c, angle, -1.0),
    qp.PauliX: lambda out, op, w, c: out.flip(w[0], c),
    qp.PauliY: lambda out, op, w, c: out.half_turn(w[0], c, Factor(Y, math.pi)),
    qp.PauliZ: lambda out, op, w, c: out.phase_shift(w[0], c, math.pi),
    qp.Hadamard: lambda out, op, w, c: out.half_turn(w[0], c, Factor(Z, math.pi), Factor(Y, math.pi / 2)),
    qp.S: lambda out, op, w, c: out.phase_shift(w[0], c, math.pi / 2),
    qp.T: lambda out, op, w, c: out.phase_shift(w[0], c, math.pi / 4),
    qp.SX: _square_root_of_x,
    qp.SWAP: lambda out, op, w, c: out.swap(w, c),
    qp.RX: lambda out, op, w, c, angle: out.rotate(w[0], c, Factor(X, angle)),
    qp.RY: lambda out, op, w, c, angle: out.rotate(w[0], c, Factor(Y, angle)),
    qp.RZ: lambda out, op, w, c, angle: out.rotate(w[0], c, Factor(Z, angle)),
    qp.Rot: lambda out, op, w, c, *angles: out.rotate(w[0], c, *map(Factor, (Z, Y, Z), angles)),
    qp.PhaseShift: lambda out, op, w, c, angle: out.phase_shift(w[0], c, angle),
    qp.U1: lambda out, op, w, c, angle: out.phase_shift(w[0], c, angle),
    qp.U2: _u3,
    qp.U3: _u3,
    qp.MultiRZ: lambda out, op, w, c, angle: out.pauli_rotation("Z" * len(w), w, c, angle),
    qp.PauliRot: lambda out, op, w, c, angle: out.pauli_rotation(
        op.hyperparameters["pauli_word"], w, c, angle
    ),
    qp.IsingXX: lambda out, op, w, c, angle: out.pauli_rotation("XX", w, c, angle),
    qp.IsingYY: lambda out, op, w, c, angle: out.pauli_rotation("YY", w, c, angle),
    qp.IsingZZ: lambda out, op, w, c, angle: out.pauli_rotation("ZZ", w, c, angle),
    qp.IsingXY: lambda out, op, w, c, angle: out.exchange(w, c, Factor(X, angle, -1.0)),
    qp.SingleExcitation: lambda out, op, w, c, angle: out.exchange(w, c, Factor(Y, angle)),
    qp.DoubleExcitation: lambda out, op, w, c, angle: out.exchange(w, c, Factor(Y, angle)),
}
