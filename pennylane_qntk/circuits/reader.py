"""Reads a circuit at one sample into a `Program`, by the fastest method that is exact.

1. Trace data and weights. The program serves the whole batch.
2. Trace the weights only. The program serves the samples equal to this one.
3. Let the arguments' own autodiff expand the gate angles about these weights.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from pennylane_qntk.arrays import Array, library_of, to_numpy
from pennylane_qntk.circuits import autodiff
from pennylane_qntk.circuits.arguments import NO_DATA, Call, Data
from pennylane_qntk.circuits.errors import Ambiguous, Refused, Unsupported, Untraceable
from pennylane_qntk.circuits.fingerprint import Opaque, fingerprint
from pennylane_qntk.circuits.gates import expand, peek
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.program import Draft, Program, build_program, real_array
from pennylane_qntk.circuits.readout import split
from pennylane_qntk.circuits.source import Source, alone_in_pennylane, varying_observables
from pennylane_qntk.circuits.taylor import expand_parameters

METHODS = ("traced", "traced per sample", "autodiff per sample")


class Target(NamedTuple):
    """What an engine takes: which operators, and whether mid-circuit measurements must be deferred."""

    keeps: Callable[[Any], bool]
    defers: bool


class _Recent(threading.local):
    """Programs by the fingerprint of their tape: building a tape is cheap, and decomposing it is not."""

    def __init__(self) -> None:
        self.programs: LRUCache[Hashable, Program] = LRUCache(32)


_recent = _Recent()


class Reader:
    """Reads `source` with the constants of `call`. With `data_varies`, the data has derivatives too."""

    def __init__(self, source: Source, call: Call, target: Target, data_varies: bool = False) -> None:
        self.source, self.call, self.target, self.data_varies = source, call, target, data_varies

    def read(
        self, data: Data, row: Array, weights: Array, order: int, method: int = 0
    ) -> tuple[Program, int]:
        """Return a program exact to `order` derivatives, and the first method, from `method`, that worked."""
        leaves = np.concatenate([row, weights])
        with alone_in_pennylane():
            for attempt in range(method, 1 if self.data_varies or data is NO_DATA else 2):
                try:
                    return self._trace(data, leaves, trace_data=attempt == 0), attempt
                except (Ambiguous, Unsupported):
                    raise
                except Exception:  # a fault of the circuit's own comes up again below, on real arrays
                    continue
            try:
                return self._differentiate(data, leaves, order), 2
            except (Refused, Unsupported):
                raise
            except Untraceable as error:
                raise ValueError(f"The circuit cannot be differentiated: {error}.") from error
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
                raise _explain(error, NO_DATA if self._takes(data, row, weights) else data) from error

    def _takes(self, data: Data, row: Array, weights: Array) -> bool:
        """Whether the circuit's own code accepts this sample, which is then not to blame."""
        sample, held = (autodiff.native(array, self.call.library) for array in (data.sample(row), weights))
        try:
            self._build(sample, held, lambda value: value)
        except Exception:
            return False
        return True

    def _graph(self, data: Data, leaves: Array) -> Graph:
        return Graph(leaves.tolist(), 0 if self.data_varies else data.rows.shape[1])

    def _build(self, sample: Any, weights: Any, constant: Callable[[Any], Any]) -> tuple[Any, bool]:
        args, kwargs = self.call.fill(sample, weights, constant)
        return self.source.build(*args, **kwargs)

    def _draft(self, tape: Any) -> tuple[list[Draft], Callable[[Any], Any], Any]:
        tapes, combine = self.source.transform(tape, self.target.defers)
        drafts = [
            Draft(
                expand(t.operations, self.target.keeps, joins_states=self.target.defers),
                [split(m, t.shots) for m in t.measurements],
                t.shots,
            )
            for t in tapes
        ]
        return drafts, combine, tapes

    def _trace(self, data: Data, leaves: Array, trace_data: bool) -> Program:
        graph, features = self._graph(data, leaves), data.rows.shape[1]
        if trace_data:
            sample = _shape_sample(real_array(graph, range(features)), data)
        else:
            graph.pin_leaves(features)
            sample = data.sample(leaves[:features]).copy()
        graph.has_complex = data.kind == "c"
        with _watching_torch(graph):
            tape, bare = self._build(sample, real_array(graph, range(features, len(leaves))), _in_numpy)
        if graph.failure:
            raise graph.failure
        self._check(tape, graph, data, leaves, trace_data)
        key = self._key(graph, tape, bare)
        if key is not None and key in _recent.programs:
            return _recent.programs[key]
        guards = len(graph.guards)
        drafts, combine, _ = self._draft(tape)
        program = build_program(graph, drafts, combine, bare, tape.batch_size)
        if key is not None and len(graph.guards) == guards:
            _recent.programs[key] = program
        return program

    def _check(self, tape: Any, graph: Graph, data: Data, leaves: Array, trace_data: bool) -> None:
        """Check by a plain run what the tracer may miss.

        NumPy takes a bare object array for real, and turns ``plain += traced`` into a new array, which other
        names for the old one do not see. In torch, single numbers are mutable views too.
        """
        in_numpy = graph.has_complex or graph.lost_update
        # Data that is not traced can be updated without the graph seeing it.
        in_torch = (graph.updated_in_place or not trace_data) and self.call.library == "torch"
        if not (in_numpy or in_torch):
            return
        point = leaves if graph.guards else np.array(graph.nudged(1e-3, 0))  # zeros would hide a fault
        features, nodes = data.rows.shape[1], graph.replay(point.tolist())
        sample = _shape_sample(point[:features], data) if trace_data else data.sample(leaves[:features])
        if in_torch:
            plain = self._updated_in_torch(sample, point[features:])
            # torch constants default to float32
            if plain is not None and not _same_parameters(tape, nodes, plain, 1e-6):
                raise Ambiguous(
                    "The circuit changes a number in place that an earlier gate or another name still holds. "
                    "torch changes both, and NumPy does not. Write `a = a + b` for `a += b`, "
                    "or build a new array."
                )
        if in_numpy:
            plain = self._build(sample.copy(), point[features:].copy(), _in_numpy)[0]
            if not _same_parameters(tape, nodes, plain, 1e-12):
                raise Untraceable("the trace differs from a plain run")

    def _updated_in_torch(self, sample: Array, weights: Array) -> Any:
        """Return the circuit's tape on tensors if it changes one in place, and otherwise None."""
        sample, weights = (autodiff.native(array, "torch") for array in (sample, weights))
        with autodiff.double_precision("torch"), autodiff.torch_updates() as updates:
            try:
                tape = self._build(sample, weights, self._native)[0]
            except Exception:  # written for NumPy data, so it has no torch meaning to differ from
                return None
        return tape if updates else None

    def _native(self, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) or library_of(value) != "numpy"
        return autodiff.native(_in_numpy(value), self.call.library) if is_array else value

    def _key(self, graph: Graph, tape: Any, bare: bool) -> Hashable | None:
        # A device's program keeps the user's operators, whose arrays may later change.
        if self.source.transforms or self.source.device is None or not self.target.defers:
            return None
        try:
            content = fingerprint(
                (tape.operations, tape.measurements, self.source.device.wires, self.source.amplitudes)
            )
        except Opaque:
            return None
        arithmetic = (tuple(graph.steps.items()), tuple(graph.constants.items()), tuple(graph.guards.items()))
        return (self.target, graph.leaves, graph.first_variable, arithmetic, content, tape.shots, bare)

    def _differentiate(self, data: Data, leaves: Array, order: int) -> Program:
        graph, features, library = self._graph(data, leaves), data.rows.shape[1], self.call.library
        graph.pin_leaves(graph.leaves)

        def run(variables: Any) -> tuple[list[Any], Any]:
            if self.data_varies:
                sample, weights = _shape_sample(variables[:features], data), variables[features:]
            else:
                sample, weights = autodiff.native(data.sample(leaves[:features]), library), variables
            tape, bare = self._build(sample, weights, self._native)
            drafts, combine, tapes = self._draft(tape)
            if varying_observables(tapes) < varying_observables([tape]):
                raise Untraceable("a transform moves trained coefficients out of it; remove that transform")
            items: list[Any] = [item for draft in drafts for item in (*draft.gates, *draft.readouts)]
            return [value for item in items for value in item.parameters], (
                drafts,
                combine,
                bare,
                tape.batch_size,
            )

        variables = real_array(graph, range(graph.first_variable, graph.leaves))
        parameters, (drafts, *rest) = expand_parameters(run, variables, library, max(order, 1))
        replacements = iter(parameters)

        def swap(items: list[Any]) -> list[Any]:
            return [
                item._replace(parameters=tuple(next(replacements) for _ in item.parameters)) for item in items
            ]

        drafts = [Draft(swap(draft.gates), swap(draft.readouts), draft.shots) for draft in drafts]
        return build_program(graph, drafts, *rest)


@contextlib.contextmanager
def _watching_torch(graph: Graph) -> Iterator[None]:
    """Let the graph see a ``torch.no_grad`` block that the circuit itself opens."""
    torch, before = sys.modules.get("torch"), graph.follows_gradients
    with contextlib.nullcontext() if torch is None else torch.enable_grad():
        graph.follows_gradients = before if torch is None else torch.is_grad_enabled
        yield
    graph.follows_gradients = before


def _shape_sample(flat: Any, data: Data) -> Any:
    flat = flat[::2] + 1j * flat[1::2] if data.kind == "c" else flat
    return flat.reshape(data.shape) if data.shape else flat[0]


def _in_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array(value)
    return to_numpy(value, "a constant").copy() if library_of(value) != "numpy" else value


def _same_parameters(traced: Any, nodes: list[float], concrete: Any, tolerance: float) -> bool:
    pairs = zip(*(tape.get_parameters(trainable_only=False) for tape in (traced, concrete)), strict=True)
    return all(np.allclose(peek(a, nodes), peek(b), rtol=tolerance, atol=tolerance) for a, b in pairs)


def _explain(error: Exception, data: Data) -> Exception:
    if "ArrayBox" in str(error) or "requires grad" in str(error) or "Concretization" in type(error).__name__:
        return TypeError(
            f"The circuit takes a weight out of its array library, which drops its derivative ({error}). "
            "Replace math.*, np.*, float() and item() on weights by qp.math functions."
        )
    if not isinstance(error, IndexError | ValueError):
        return TypeError(f"The circuit failed: {error}")
    if data is NO_DATA:
        return ValueError(f"The circuit failed: {error}")
    return ValueError(
        f"{error} (This arose on one sample of {data.name}. {data.name} has shape "
        f"{(len(data.rows), *data.shape)} and is read as a batch along its first axis; check the number of "
        "features.)"
    )
