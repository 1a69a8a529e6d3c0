"""Runs tapes on the compiled engine, those of one structure in one call."""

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

from pennylane_qntk.arrays import NUMPY_DOUBLE, Array
from pennylane_qntk.circuits.arguments import Call, Data, Leaf
from pennylane_qntk.circuits.errors import Refused, Unsupported
from pennylane_qntk.circuits.fingerprint import Opaque
from pennylane_qntk.circuits.randomness import has_random_template
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.choice import choose, give_up
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.memory import default_limit
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.session import Session
from pennylane_qntk.forks import fork_safe_lock
from pennylane_qntk.plugin.bridges import Bridge, Rows, bridge_for
from pennylane_qntk.plugin.outline import FIXED, TRAINED, Outline, rebuild

# Tracing makes a Python object for every number, so beyond this PennyLane's arrays are faster.
_MOST_NUMBERS = 1 << 13


class _Compiled(NamedTuple):
    model: CircuitModel
    shapes: list[tuple[int, ...]]
    is_complex: bool


class Declined(NamedTuple):
    """Why the engine did not run a tape."""

    reason: str


def run_compiled(tapes: Sequence[Any], wires: Any, differentiate: bool) -> list[Any]:
    """Return each tape's result, or `Declined` where the engine does not take it.

    Any error declines the tape: if the tape is at fault, PennyLane's own code then says why.
    """
    groups: dict[Hashable, dict[int, Outline]] = defaultdict(dict)
    results: dict[int, Any] = {}
    for index, tape in enumerate(tapes):
        try:
            outline = _outline(tape, differentiate)
            groups[outline.key, frozenset(outline.libraries)][index] = outline
        except Exception as error:
            results[index] = _declined(error)
    for group in groups.values():
        try:
            results.update(zip(group, _run(list(group.values()), wires), strict=True))
        except Exception as error:
            results.update(dict.fromkeys(group, _declined(error)))
    return [results[index] for index in range(len(tapes))]


def _declined(error: Exception) -> Declined:
    if isinstance(error, Opaque):
        return Declined("it holds an operator or an object of your own")
    return Declined(
        str(error)
        if isinstance(error, Unsupported | Refused)
        else f"{type(error).__name__} was raised: {error}"
    )


def _outline(tape: Any, differentiate: bool) -> Outline:
    if tape.shots:
        raise Unsupported("it has shots")
    if not (tape.measurements and all(map(_is_taken, tape.measurements))):
        raise Unsupported("the simulator does not take its measurements")
    outline = Outline(tape)
    if not differentiate and any(outline.sizes[TRAINED:]):
        raise Unsupported("its diff_method backpropagates through PennyLane's own simulator")
    return outline


def _is_taken(measurement: Any) -> bool:
    if type(measurement) in (ExpectationMP, VarianceMP):
        return measurement.obs is not None
    return type(measurement) in (ProbabilityMP, StateMP) and measurement.mv is None


def _run(outlines: list[Outline], wires: Any) -> list[Any]:
    bridge, plain = bridge_for(outlines[0].libraries), Bridge()
    fixed = plain.join([_rows(outline, FIXED, plain) for outline in outlines], 0)
    data = Data(np.ascontiguousarray(fixed), fixed.shape[1:], NUMPY_DOUBLE, "the batch")
    trains = any(outlines[0].sizes[TRAINED:])
    # A model needs a weight, so a tape without any gets one that it ignores.
    weights = (
        bridge.join([_rows(outline, TRAINED, bridge) for outline in outlines], 0)
        if trains
        else np.zeros((len(fixed), 1))
    )
    compiled = _compile(outlines[0], wires, data, (bridge if trains else plain).peek(weights))
    if isinstance(compiled, Declined):
        raise Unsupported(compiled.reason)
    rows = Rows(compiled.model, data)
    outputs = bridge.outputs(rows, weights) if trains else bridge.native(rows.outputs(weights))
    if compiled.is_complex:
        outputs = outputs[:, ::2] + 1j * outputs[:, 1::2]
    results, start = [], 0
    for outline in outlines:
        batch = outline.tape.batch_size
        own = outputs[start] if batch is None else outputs[start : start + batch]
        results.append(_split(own, outline.tape.measurements, compiled))
        start += batch or 1
    return results


def _rows(outline: Outline, pool: int, bridge: Bridge) -> Any:
    """Return one row for each sample: the shared parameters of `pool`, then the broadcast ones."""
    samples = outline.tape.batch_size or 1
    shared, batched = outline.pools[pool : pool + 2]
    blocks = [bridge.reshape(value, (samples, -1)) for value in batched]
    if shared:
        blocks.insert(0, bridge.repeat(bridge.join([bridge.reshape(v, (-1,)) for v in shared], 0), samples))
    return bridge.join(blocks, 1) if blocks else np.empty((samples, 0))


def _split(outputs: Any, measurements: Sequence[Any], compiled: _Compiled) -> Any:
    results, start = [], 0
    for measurement, shape in zip(measurements, compiled.shapes, strict=True):
        index = slice(start, start + shape[0]) if shape else start
        part = outputs[index] if outputs.ndim == 1 else outputs[:, index]
        is_real = type(measurement) is not StateMP
        results.append(qp.math.real(part) if compiled.is_complex and is_real else part)
        start += math.prod(shape)
    return results[0] if len(results) == 1 else tuple(results)


@cached(LRUCache(64), key=lambda outline, wires, *_: (outline.key, wires), lock=fork_safe_lock())
def _compile(outline: Outline, wires: Any, data: Data, weights: Array) -> _Compiled | Declined:
    """Return the model of a structure, or why it has none. Both are kept, unless the numbers are at fault."""
    if not (np.isfinite(data.rows).all() and np.isfinite(weights).all()):
        raise Unsupported("a parameter is not finite")
    tape, tree, sizes = outline.tape, outline.tree, outline.sizes
    shapes = [m.shape(None, len(wires or tape.wires)) for m in tape.measurements]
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

    source = Source(build, qp.CompilePipeline(), qp.devices.DefaultQubit(wires, seed=0), tape.shots, {})
    call = Call({"fixed": None, "trained": Leaf(0, weights.shape[1:])}, 2, None)
    call.data_name = "fixed"
    choice = choose(source, Session(Options()))._replace(fallback=give_up)
    model = CircuitModel(source, call, choice, default_limit(), False)
    try:
        signature = model.signature(data, weights)
    except Exception as error:
        return _declined(error)
    # The slower ways of reading a circuit go sample by sample, and lose to PennyLane's broadcasting.
    if model.readings.fallbacks:
        return Declined(model.readings.fallbacks[0].reason)
    if signature.shape != (entries,):
        return Declined("the simulator gives its results another shape")
    return _Compiled(model, shapes, signature.is_complex)


def _is_observable(measurement: Any) -> bool:
    observable = measurement.obs
    return accepted_analytic_measurement(measurement) and (
        observable is None or observable.is_verified_hermitian or holds_sparse(observable)
    )


def holds_sparse(observable: Any) -> bool:
    """Whether `observable` is, or is built from, a ``qp.SparseHamiltonian``."""
    return observable is not None and any(map(sparse.issparse, observable.data))
