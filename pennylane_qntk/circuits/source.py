"""Where tapes come from: a QNode or a tape, with the transforms that are attached to it or its device."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pennylane as qp
from pennylane.measurements import ProbabilityMP, StateMP

from pennylane_qntk.circuits.amplitudes import read_amplitudes
from pennylane_qntk.circuits.broadcasting import split_broadcast
from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.parameters import undisguised_tape, varies

_SORTING_DEVICES = (qp.devices.DefaultQubit, qp.devices.DefaultMixed)


class Source(NamedTuple):
    """A circuit to read: `build` makes its tape, `transforms` rewrite that, and `device` runs the result.

    With `folds`, a transform repeats gates to scale their noise, so no compiler may cancel them.
    `place` is the file and line of the user's function.
    """

    build: Callable[..., Any]
    transforms: Any
    device: Any
    shots: Any
    execute_options: dict[str, Any]
    amplitudes: Sequence[int] | None = None
    folds: bool = False
    place: tuple[str, int] = ("", 0)

    def rewritten(self, tape: Any) -> Sequence[Any]:
        """Return the tapes that the user's own transforms make of `tape`."""
        return self.transforms((undisguised_tape(tape),))[0] if self.transforms else (tape,)

    def transform(self, tape: Any, defer: bool) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        """Return unbroadcast tapes, and the function from their results to the circuit's result."""
        if self.transforms or tape.batch_size is not None:
            tape = undisguised_tape(tape)
        pipeline = qp.CompilePipeline() + self.transforms
        pipeline.add_transform(_name_measured_wires, self.device)
        pipeline.add_transform(split_broadcast)
        pipeline.add_transform(read_amplitudes, self.amplitudes, self.device)
        if defer:
            pipeline.add_transform(qp.defer_measurements)
        tapes, combine = pipeline((tape,))
        return tapes, lambda results: combine(results)[0]


@contextlib.contextmanager
def alone_in_pennylane() -> Iterator[None]:
    """Open a block in which to build or decompose operators, with no other thread doing the same.

    PennyLane records operators in one global list, which is locked only while a queue is open.
    """
    with qp.queuing.AnnotatedQueue(), qp.QueuingManager.stop_recording():
        yield


def qnode_source(qnode: Any, amplitudes: Sequence[int] | None = None) -> Source:
    """Return a QNode as a source. `amplitudes` are the entries of ``qp.state()`` to read, by default all."""
    transforms, device = qnode.compile_pipeline, qnode.device
    if transforms.has_final_transform:
        raise ValueError(
            f"The QNode ends in {transforms[-1]}, so it no longer returns its measurements. "
            "Pass the QNode without that transform."
        )
    options = {key: qnode.execute_kwargs.get(key) for key in ("mcm_method", "postselect_mode")}
    if hasattr(device, "original_device"):
        # The added transform may insert noise that depends on the angles, so it is traced too.
        transforms = transforms + device.preprocess_transforms(
            qp.devices.ExecutionConfig(mcm_config=qp.devices.MCMConfig(mcm_method="deferred"))
        )
        while hasattr(device, "original_device"):
            device = device.original_device
    folds = qp.noise.mitigate_with_zne in transforms or qp.noise.fold_global in transforms
    build = functools.partial(_record, qnode)
    code = getattr(inspect.unwrap(qnode.func), "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else ("", 0)
    return Source(build, transforms, device, qnode.shots, options, amplitudes, folds, place)


def bare_source(build: Callable[..., Any], shots: Any = None, device: Any = None) -> Source:
    """Return a source without transforms or options."""
    return Source(build, qp.CompilePipeline(), device, qp.measurements.Shots(shots), {})


def tape_source(tape: Any) -> Source:
    """Return a tape as a function of the list of its trainable parameters."""

    def build(parameters: Sequence[Any]) -> tuple[Any, bool]:
        return tape.bind_new_parameters(parameters, tape.trainable_params), len(tape.measurements) == 1

    return bare_source(build, tape.shots)


def _record(qnode: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """Run a QNode's function. Return its tape, and whether a bare measurement came back."""
    # ``construct`` would leave traced values on the user's QNode.
    with qp.queuing.AnnotatedQueue() as queue:
        returned = qnode.func(*args, **kwargs)
    tape = qp.tape.QuantumScript.from_queue(queue, qnode.shots)
    measurements = _flatten(returned)
    if [*map(id, measurements)] != [*map(id, tape.measurements)] or not tape.measurements:
        raise qp.exceptions.QuantumFunctionError(
            f"The circuit must return all its measurements in the order it makes them, got {returned!r}."
        )
    return tape, isinstance(returned, qp.measurements.MeasurementProcess)


def _flatten(returned: Any) -> Iterator[Any]:
    if isinstance(returned, dict):
        returned = list(returned.values())
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if isinstance(returned, list | tuple):
        for item in returned:
            yield from _flatten(item)
    else:
        yield returned


@qp.transform
def _name_measured_wires(tape: Any, device: Any) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    """Spell out the wires of ``qp.probs()`` and ``qp.state()``, in the order that the device would use."""
    refuse_shot_vector(tape.shots)
    require_device_wires(tape.wires, device)
    if "qutrit" in getattr(device, "name", "") and any(
        m.obs is None or type(m) is ProbabilityMP for m in tape.measurements
    ):
        raise Refused(f"On {device.name}, return qp.expval or qp.var. The other measurements assume qubits.")
    unnamed = [type(m) in (ProbabilityMP, StateMP) and not m.wires for m in tape.measurements]
    if any(unnamed):
        sorts = device is None or isinstance(device, _SORTING_DEVICES) or device.name.startswith("lightning.")
        wires = (device and device.wires) or (_simulator_wires(tape) if sorts else tape.wires)
        named = [
            type(m)(wires=wires) if blank else m for m, blank in zip(tape.measurements, unnamed, strict=True)
        ]
        tape = tape.copy(measurements=named)
    return (tape,), lambda results: results[0]


def refuse_shot_vector(shots: Any) -> None:
    if shots.has_partitioned_shots:
        raise Refused(f"The circuit has the shot vector {shots}. Give it one number of shots.")


def require_device_wires(wires: Iterable[Hashable], device: Any) -> None:
    """Refuse `wires` that a device with a fixed set of them lacks."""
    if device and device.wires and not (known := set(device.wires)).issuperset(wires):
        missing = [wire for wire in wires if wire not in known]
        raise qp.exceptions.WireError(f"The circuit uses wires {missing}, which its device does not have.")


def _simulator_wires(tape: Any) -> Any:
    """Return the wire order of a simulator without wires: 0..n-1 sorted, other labels as they appear."""

    def touched(op: Any) -> Iterator[Any]:
        if op.has_matrix or not op.has_decomposition or isinstance(op, qp.operation.StatePrepBase):
            yield from op.wires
        else:
            for part in op.decomposition():
                yield from touched(part)

    operated = list(dict.fromkeys(wire for op in tape.operations for wire in touched(op)))
    wires = operated + list({wire for m in tape.measurements for wire in m.wires} - set(operated))
    in_order = set(operated) == set(range(len(operated))) and set(wires) == set(range(len(wires)))
    return qp.wires.Wires(sorted(wires) if in_order else wires)


def varying_observables(tapes: Sequence[Any]) -> int:
    """Count the observables' parameters that vary, to notice a transform that moves them out of the tape."""
    return sum(varies(value) for tape in tapes for m in tape.measurements if m.obs for value in m.obs.data)
