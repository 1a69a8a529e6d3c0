"""Runs tapes on the compiled engine, those of one structure in one call."""

import contextlib
import math
import threading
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
from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.choice import choose
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.memory import default_limit
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.session import Session
from pennylane_qntk.plugin.bridges import Bridge, Rows, bridge_for
from pennylane_qntk.plugin.outline import FIXED, TRAINED, Outline, rebuild

# Tracing makes a Python object for every number, so beyond this PennyLane's arrays are faster.
_MOST_NUMBERS = 1 << 13


class _Compiled(NamedTuple):
    model: CircuitModel
    shapes: list[tuple[int, ...]]
    is_complex: bool


def run_compiled(tapes: Sequence[Any], wires: Any, differentiate: bool) -> list[Any]:
    """Return each tape's result, or None where the engine does not take it.

    Any failure counts as a refusal: if the tape is at fault, PennyLane's own code then says why.
    """
    groups: dict[Hashable, dict[int, Outline]] = defaultdict(dict)
    for index, tape in enumerate(tapes):
        if not tape.shots and tape.measurements and all(map(_is_taken, tape.measurements)):
            with contextlib.suppress(Exception):
                outline = Outline(tape)
                if differentiate or not any(outline.sizes[TRAINED:]):
                    groups[outline.key, frozenset(outline.libraries)][index] = outline
    results: dict[int, Any] = {}
    for group in groups.values():
        with contextlib.suppress(Exception):
            results.update(zip(group, _run(list(group.values()), wires), strict=True))
    return [results.get(index) for index in range(len(tapes))]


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
    if compiled is None:
        raise Unsupported("the engine refused this structure")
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


@cached(LRUCache(64), key=lambda outline, wires, *_: (outline.key, wires), lock=threading.Lock())
def _compile(outline: Outline, wires: Any, data: Data, weights: Array) -> _Compiled | None:
    """Return the model of a structure, or None. Either is remembered, unless the numbers are at fault."""
    if not (np.isfinite(data.rows).all() and np.isfinite(weights).all()):
        raise Unsupported("a parameter is not finite")
    tape, tree, sizes = outline.tape, outline.tree, outline.sizes
    shapes = [m.shape(None, len(wires or tape.wires)) for m in tape.measurements]
    entries = sum(map(math.prod, shapes))
    if max(entries, sum(sizes)) > _MOST_NUMBERS or not all(map(_is_observable, tape.measurements)):
        return None

    def build(fixed: Any, trained: Any) -> tuple[Any, bool]:
        pools = (fixed, fixed[sizes[FIXED] :], trained, trained[sizes[TRAINED] :])
        sample = qp.tape.QuantumScript(*rebuild(tree, pools))
        if sample.batch_size is not None:
            raise Unsupported("a broadcast parameter was not recognised")
        return sample, False

    source = Source(build, qp.CompilePipeline(), qp.devices.DefaultQubit(wires, seed=0), tape.shots, {})
    call = Call({"fixed": None, "trained": Leaf(0, weights.shape[1:])}, 2, None)
    call.data_name = "fixed"
    model = CircuitModel(source, call, choose(source, Session(Options())), default_limit(), False)
    try:
        signature = model.signature(data, weights)
    except Exception:
        return None
    # The slower ways of reading a circuit go sample by sample, and lose to PennyLane's broadcasting.
    is_fast = model.choice.name == "compiled" and model.method == 0
    return (
        _Compiled(model, shapes, signature.is_complex) if is_fast and signature.shape == (entries,) else None
    )


def _is_observable(measurement: Any) -> bool:
    observable = measurement.obs
    return accepted_analytic_measurement(measurement) and (
        observable is None or observable.is_verified_hermitian or holds_sparse(observable)
    )


def holds_sparse(observable: Any) -> bool:
    """Whether `observable` is, or is built from, a ``qp.SparseHamiltonian``."""
    return observable is not None and any(map(sparse.issparse, observable.data))
