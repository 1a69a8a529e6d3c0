"""Complex amplitudes as a measurement: read from the state, or by Hadamard tests where there is none."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pennylane as qp
from pennylane.measurements import StateMP

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.gates import initial_amplitudes
from pennylane_qntk.circuits.parameters import undisguised, varies

MAX_STATE_WIRES = 20


class Amplitudes:
    """The amplitudes of the basis states `indices` of `wires`, which are all the circuit's wires."""

    obs = mv = None

    def __init__(self, wires: Any, indices: Sequence[int]) -> None:
        self.wires, self.indices = wires, np.asarray(indices)


class _AmplitudesMP(StateMP):
    """Carries the chosen indices through a tape."""

    indices: Sequence[int] = ()


def as_amplitudes(measurement: Any) -> Amplitudes | None:
    return Amplitudes(measurement.wires, measurement.indices) if type(measurement) is _AmplitudesMP else None


@qp.transform
def read_amplitudes(
    tape: Any, chosen: Sequence[int] | None, device: Any
) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    """Measure ``qp.state()``, whose wires are already named, on separate tapes: its shift rules differ."""
    is_state = [type(measurement) is StateMP for measurement in tape.measurements]
    if not any(is_state):
        if chosen is not None:
            raise Refused(f"amplitudes={list(chosen)} was given, but the circuit does not return qp.state().")
        return (tape,), lambda results: results[0]
    wires = tape.measurements[is_state.index(True)].wires
    indices = _checked_indices(chosen, len(wires))
    _require_pure(tape, device)
    if _returns_states(tape, device):
        measurement = _AmplitudesMP(wires=wires)
        measurement.indices = indices
        state_tapes, amplitudes_of = [tape.copy(measurements=[measurement])], lambda results: results[0]
    else:
        state_tapes, amplitudes_of = _hadamard_tests(tape, wires, indices, device)
    others = [
        tape.copy(measurements=[m]) for m, state in zip(tape.measurements, is_state, strict=True) if not state
    ]

    def combine(results: Sequence[Any]) -> Any:
        amplitudes, rest = amplitudes_of(results[: len(state_tapes)]), iter(results[len(state_tapes) :])
        ordered = tuple(amplitudes if state else next(rest) for state in is_state)
        return ordered[0] if len(ordered) == 1 else ordered

    return state_tapes + others, combine


def _checked_indices(chosen: Sequence[int] | None, qubits: int) -> Sequence[int]:
    if chosen is None and qubits > MAX_STATE_WIRES:
        raise Refused(
            f"The state of {qubits} wires has too many amplitudes to differentiate (at most "
            f"{MAX_STATE_WIRES} wires). Choose some with amplitudes=."
        )
    if chosen is not None and max(chosen) >= 2**qubits:
        raise Refused(f"amplitudes={list(chosen)}, but the state has only {2**qubits}. Count from 0.")
    return range(2**qubits) if chosen is None else chosen


def _require_pure(tape: Any, device: Any) -> None:
    mixing = next(
        (op for op in tape.operations if isinstance(op, qp.operation.Channel | qp.ops.MidMeasure)), None
    )
    if mixing is not None or (isinstance(device, qp.devices.DefaultMixed) and not tape.shots):
        cause = device.name if mixing is None else mixing.name
        raise Refused(
            f"With {cause}, qp.state() is mixed and has no amplitudes. Return qp.probs or qp.expval."
        )


def _returns_states(tape: Any, device: Any) -> bool:
    if tape.shots or device is None:
        return not tape.shots
    try:
        device.preprocess_transforms()(
            [qp.tape.QuantumScript([qp.X(wire) for wire in tape.wires[:1]], [qp.state()])]
        )
    except qp.exceptions.DeviceError:
        return False
    return True


def _hadamard_tests(tape: Any, wires: Any, indices: Sequence[int], device: Any) -> tuple[list[Any], Any]:
    """Return two tapes for each amplitude, and the function from their results to the amplitudes.

    On ``|0>|i> + |1>U|0>``, the ancilla's X and Y are the real and imaginary parts of ``<i|U|0>``.
    """
    used = qp.wires.Wires.all_wires(op.wires for op in tape.operations)
    idle = [wire for wire in wires if wire not in used]
    if device is not None and device.wires and not idle:
        raise Refused(
            f"Reading amplitudes on {device.name} takes a Hadamard test, which needs one idle wire. Give the "
            f"device {len(wires) + 1} wires, and count the idle one in amplitudes=."
        )
    ancilla = idle[0] if idle else next(wire for wire in range(len(wires) + 1) if wire not in wires)
    operations = [undisguised(op) for op in tape.operations if not isinstance(op, qp.Barrier | qp.Snapshot)]
    start = qp.Hadamard(ancilla)
    if operations and isinstance(operations[0], qp.StatePrep) and varies(operations[0]):
        # Decomposed under a control, the preparation would have no derivative at a zero amplitude.
        state = initial_amplitudes(operations[0])
        zero = qp.math.cast_like(qp.math.convert_like(np.eye(1, len(state))[0], state), state)
        start = qp.StatePrep(qp.math.concatenate([zero, state]) / 2**0.5, [ancilla, *operations.pop(0).wires])
    controlled = [start, *(qp.ctrl(op, ancilla) for op in operations)]
    tapes, reachable = [], []
    for index in indices:
        ones = [wire for k, wire in enumerate(wires[::-1]) if index >> k & 1]
        reachable.append(all(wire in used for wire in ones))
        if reachable[-1]:
            gates = [*controlled, qp.X(ancilla), *(qp.CNOT([ancilla, wire]) for wire in ones), qp.X(ancilla)]
            tapes += [
                tape.copy(operations=gates, measurements=[qp.expval(axis(ancilla))]) for axis in (qp.X, qp.Y)
            ]

    def amplitudes_of(results: Sequence[Any]) -> Any:
        parts = iter(results)
        return np.stack([next(parts) + 1j * next(parts) if is_read else 0j for is_read in reachable])

    return tapes, amplitudes_of
