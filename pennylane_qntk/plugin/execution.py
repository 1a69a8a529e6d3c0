"""Runs tapes on the compiled engine, those of one structure in one call."""

import importlib
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from cachetools import LRUCache, cached
from pennylane.devices.default_qubit import accepted_analytic_measurement
from pennylane.measurements import ExpectationMP, ProbabilityMP, StateMP, VarianceMP
from scipy import sparse

from pennylane_qntk.circuits.errors import Refused, Unsupported
from pennylane_qntk.circuits.fingerprint import Opaque
from pennylane_qntk.circuits.parameters import peek
from pennylane_qntk.circuits.randomness import has_random_template
from pennylane_qntk.circuits.source import bare_source
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.simulator.offers import simulator
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.inputs.data import Data
from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.models.autodiff.rules import Rows
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.plugin.tape_structure import FIXED, TRAINED, TapeStructure, rebuild
from pennylane_qntk.support.arrays import NUMPY_DOUBLE, Array
from pennylane_qntk.support.compat import torch_is_transforming
from pennylane_qntk.support.forks import fork_safe_lock

# Tracing makes a Python object for every number, so beyond this PennyLane's arrays are faster.
_MOST_NUMBERS = 1 << 13
_ARRAY_MODULES = {"numpy": "numpy", "autograd": "autograd.numpy", "torch": "torch", "jax": "jax.numpy"}
_THIRD_ORDER = 'qntk.qubit has derivatives up to the second. For this one, use diff_method="backprop".'


class _Compiled(NamedTuple):
    """A structure that has been read, and the shape of each of its measurements."""

    readings: Readings
    call: Call
    shapes: list[tuple[int, ...]]


class Declined(NamedTuple):
    """Why the engine did not run a tape."""

    reason: str


def run_compiled(tapes: Sequence[Any], device: Any, differentiate: bool) -> list[Any]:
    """Return each tape's result, or `Declined` where the engine does not take it.

    Any error declines the tape: if the tape is at fault, PennyLane's own code then says why.
    """
    groups: dict[Hashable, dict[int, TapeStructure]] = defaultdict(dict)
    results: dict[int, Any] = {}
    for index, tape in enumerate(tapes):
        try:
            structure = _structure(tape, differentiate)
            groups[structure.key, frozenset(structure.libraries)][index] = structure
        except Exception as error:
            results[index] = _declined(error)
    for group in groups.values():
        try:
            results.update(zip(group, _run(list(group.values()), device), strict=True))
        except Exception as error:
            results.update(dict.fromkeys(group, _declined(error)))
    return [results[index] for index in range(len(tapes))]


def _declined(error: Exception) -> Declined:
    if isinstance(error, Opaque):
        return Declined("it holds an operator or an object of your own")
    is_reason = isinstance(error, Unsupported | Refused)
    return Declined(str(error) if is_reason else f"{type(error).__name__} was raised: {error}")


def _structure(tape: Any, differentiate: bool) -> TapeStructure:
    if tape.shots:
        raise Unsupported("it has shots")
    if not (tape.measurements and all(map(_is_taken, tape.measurements))):
        raise Unsupported("the simulator does not take its measurements")
    structure = TapeStructure(tape)
    if not differentiate and any(structure.sizes[TRAINED:]):
        raise Unsupported("its diff_method backpropagates through PennyLane's own simulator")
    return structure


def _is_taken(measurement: Any) -> bool:
    if type(measurement) in (ExpectationMP, VarianceMP):
        return measurement.obs is not None
    return type(measurement) in (ProbabilityMP, StateMP) and measurement.mv is None


def _run(structures: list[TapeStructure], device: Any) -> list[Any]:
    """Run tapes of one structure as one batch, whose trained parameters are each sample's weights."""
    library, trains = _library_of(structures[0]), any(structures[0].sizes[TRAINED:])
    arrays = importlib.import_module(_ARRAY_MODULES[library])
    fixed = np.ascontiguousarray(_rows(structures, FIXED, np))
    data = Data(fixed, fixed.shape[1:], NUMPY_DOUBLE, "the batch")
    weights = _rows(structures, TRAINED, arrays if trains else np)
    # Under JAX's jit there are no numbers yet. A branch that these miss is read when it is first taken.
    count = weights.shape[1]
    point = np.random.default_rng(0).uniform(0.1, 1.0, count) if library == "jax" else peek(weights)[0]
    compiled = _compile(structures[0], device, data, point)
    if isinstance(compiled, Declined):
        raise Unsupported(compiled.reason)
    model = CircuitModel(compiled.readings, compiled.call._replace(data=data))
    if trains:
        adapter = importlib.import_module(f"pennylane_qntk.models.autodiff.for_{library}")
        outputs = adapter.outputs(Rows(model, data, _THIRD_ORDER), weights)
    else:
        outputs = model.outputs(data, weights[0]).reshape(data.samples, -1)
        outputs = outputs if library == "autograd" else arrays.asarray(outputs)
    if model.signature.is_complex:
        outputs = outputs[:, ::2] + 1j * outputs[:, 1::2]
    results, start = [], 0
    for structure in structures:
        batch = structure.tape.batch_size
        part = outputs[start] if batch is None else outputs[start : start + batch]
        results.append(_split(part, structure.tape.measurements, compiled.shapes, model.signature.is_complex))
        start += batch or 1
    return results


def _library_of(structure: TapeStructure) -> str:
    libraries = structure.libraries - {"numpy"}
    if len(libraries) > 1:
        raise Unsupported(f"the parameters mix {sorted(libraries)}")
    if "torch" in libraries and torch_is_transforming():  # these may ask for any order of derivative
        raise Unsupported("a torch.func transform or forward mode is active")
    return next(iter(libraries), "numpy")


def _rows(structures: list[TapeStructure], pool: int, arrays: Any) -> Any:
    """Return one row for each sample: the shared parameters of `pool`, then the broadcast ones."""

    def joined(parts: list[Any], axis: int) -> Any:
        return parts[0] if len(parts) == 1 else arrays.concatenate(parts, axis)

    def rows(structure: TapeStructure) -> Any:
        samples, (shared, batched) = structure.tape.batch_size or 1, structure.pools[pool : pool + 2]
        parts = [arrays.reshape(value, (samples, -1)) for value in batched]
        if shared:
            parts.insert(0, arrays.tile(joined([arrays.reshape(v, (-1,)) for v in shared], 0), (samples, 1)))
        return joined(parts, 1) if parts else np.empty((samples, 0))

    return joined([*map(rows, structures)], 0)


def _split(outputs: Any, measurements: Sequence[Any], shapes: list[tuple[int, ...]], is_complex: bool) -> Any:
    """Cut the flat `outputs` of one tape into the results of its measurements."""
    results, start = [], 0
    for measurement, shape in zip(measurements, shapes, strict=True):
        index = slice(start, start + shape[0]) if shape else start
        part = outputs[index] if outputs.ndim == 1 else outputs[:, index]
        is_real = type(measurement) is not StateMP
        results.append(qp.math.real(part) if is_complex and is_real else part)
        start += math.prod(shape)
    return results[0] if len(results) == 1 else tuple(results)


@cached(LRUCache(64), key=lambda structure, device, *_: (structure.key, device.wires), lock=fork_safe_lock())
def _compile(structure: TapeStructure, device: Any, data: Data, weights: Array) -> _Compiled | Declined:
    """Return the model of a structure, or why it has none. Both are kept, unless the numbers are at fault."""
    if not (np.isfinite(data.rows).all() and np.isfinite(weights).all()):
        raise Unsupported("a parameter is not finite")
    tape, tree, sizes = structure.tape, structure.tree, structure.sizes
    shapes = [m.shape(None, len(device.wires or tape.wires)) for m in tape.measurements]
    entries = sum(map(math.prod, shapes))
    if max(entries, sum(sizes)) > _MOST_NUMBERS:
        return Declined(f"it has more than {_MOST_NUMBERS} parameters or outputs")
    if not all(map(_is_observable, tape.measurements)):
        return Declined("an observable may not be Hermitian")
    if any(map(has_random_template, tape.operations)):
        return Declined("a template is drawn at random")

    def build(fixed: Any, trained: Any) -> tuple[Any, bool]:
        pools = (fixed, fixed[sizes[FIXED] :], trained, trained[sizes[TRAINED] :])
        sample = qp.tape.QuantumScript(*rebuild(tree, pools))
        if sample.batch_size is not None:
            raise Unsupported("a broadcast parameter was not recognised")
        return sample, False

    source = bare_source(build, tape.shots, device)
    block = Block(0, weights.shape, names=("trained",))
    call = Call({"fixed": None, "trained": block}, 2, "fixed", data.take(slice(1)).copy(), weights, [block])
    readings = Readings(source, Options(progress=False), [lambda *_: simulator("qntk.qubit runs on it")])
    try:
        signature = readings.read_first(call._replace(data=data))
    except Exception as error:
        return _declined(error)
    # The slower ways of reading a circuit go sample by sample, and lose to PennyLane's broadcasting.
    if readings.fallbacks:
        return Declined(readings.fallbacks[0].reason)
    if signature.shape != (entries,):
        return Declined("the simulator gives its results another shape")
    return _Compiled(readings, call, shapes)


def _is_observable(measurement: Any) -> bool:
    observable = measurement.obs
    return accepted_analytic_measurement(measurement) and (
        observable is None or observable.is_verified_hermitian or holds_sparse(observable)
    )


def holds_sparse(observable: Any) -> bool:
    """Whether `observable` is, or is built from, a ``qp.SparseHamiltonian``."""
    return observable is not None and any(map(sparse.issparse, observable.data))
