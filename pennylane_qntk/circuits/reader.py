"""Reads a circuit at one sample into a `Program`, by the fastest method that agrees with plain runs of it.

1. Trace data and weights. The program serves the whole batch.
2. Trace the weights only. The program serves the samples equal to this one.
3. Let the arguments' own autodiff expand the gate angles about these weights.
4. For NumPy weights, expand them by finite differences of plain runs.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from pennylane_qntk.arrays import Array, ArrayType, library_of, require_concrete
from pennylane_qntk.circuits import autodiff, taylor
from pennylane_qntk.circuits.agreement import Mismatch, require_same
from pennylane_qntk.circuits.arguments import NO_DATA, Call, Data
from pennylane_qntk.circuits.checked_trace import Trace
from pennylane_qntk.circuits.errors import Refused, SampleDependent, StoppedGradient, Unsupported, Untraceable
from pennylane_qntk.circuits.fingerprint import Opaque, fingerprint
from pennylane_qntk.circuits.gates import expand
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.parameters import undisguised
from pennylane_qntk.circuits.plain import PlainRuns, first_accepted, held_as, shaped_like_a_sample
from pennylane_qntk.circuits.program import Draft, Program, build_program, real_array
from pennylane_qntk.circuits.randomness import Generators, has_random_template
from pennylane_qntk.circuits.readout import split
from pennylane_qntk.circuits.rounding import rounding_of
from pennylane_qntk.circuits.source import Source, alone_in_pennylane, varying_observables
from pennylane_qntk.circuits.tracer.pennylane_hooks import Hooks, hooked_into_pennylane
from pennylane_qntk.fallbacks import Fallback, fall_back, user_line

METHODS = ("traced", "traced per sample", "autodiff per sample", "differences per sample")
TRACED, PER_SAMPLE, AUTODIFF, DIFFERENCES = range(4)

_CIRCUIT_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class Target(NamedTuple):
    """What an engine takes: which operators, and whether mid-circuit measurements must be deferred.

    With `always_samples`, results have shot noise even if the circuit asks for no shots.
    """

    keeps: Callable[[Any], bool]
    defers: bool
    always_samples: bool = False


class Reading(NamedTuple):
    """A circuit as it was read at one sample.

    Attributes:
        method: The index in `METHODS` of the one that worked.
        next_method: The first that is worth trying on the other samples.
        fallback: Why the faster methods did not work, if any were tried.
        redraws: Whether the circuit is random, so that the program is one draw, for one use.
        runs: The way of calling the function that works.
        plain_run: The tape of a plain run on the sample, and whether its result is a bare measurement.
        trace: The trace behind the program, if it serves other samples too.
    """

    program: Program
    method: int
    next_method: int
    fallback: Fallback | None
    redraws: bool
    runs: PlainRuns
    plain_run: tuple[Any, bool]
    trace: Trace | None


# The range of the data on which a trace has been checked, by the function and the types of its arguments.
_Checked = dict[Hashable, tuple[float, float]]


class _Known(NamedTuple):
    program: Program
    checked: _Checked


class _Recent(threading.local):
    """Programs by the fingerprint of their tape: building a tape is cheap, and decomposing it is not."""

    def __init__(self) -> None:
        self.programs: LRUCache[Hashable, _Known] = LRUCache(32)


_recent = _Recent()


def read(
    source: Source,
    call: Call,
    target: Target,
    data: Data,
    sample: int,
    weights: Array,
    *,
    order: int,
    first_method: int = TRACED,
    data_varies: bool = False,
) -> Reading:
    """Return a program that is exact to `order` derivatives at one sample of `data` and flat `weights`.

    `call` gives the constants. With `data_varies`, the data has derivatives too.
    """
    with alone_in_pennylane(), hooked_into_pennylane() as hooks:
        reader = _Reader(source, call, target, data, data.rows[sample], weights, data_varies, hooks)
        return reader.read(order, first_method)


class _Reader:
    def __init__(
        self,
        source: Source,
        call: Call,
        target: Target,
        data: Data,
        row: Array,
        weights: Array,
        data_varies: bool,
        hooks: Hooks,
    ) -> None:
        self._source, self._target, self._data, self._data_varies = source, target, data, data_varies
        self._row, self._weights, self._point = row, weights, np.concatenate([row, weights])
        generators = Generators([source.build, *call.slots.values()])
        before = generators.states()
        try:
            self._runs, (self._plain_tape, self._bare) = first_accepted(source, call, data, row, weights)
        except (Refused, Unsupported):
            raise
        except _CIRCUIT_ERRORS as error:
            raise _explain(error, data) from error
        after, self._detaches = generators.states(), hooks.saw_detach
        # A function that seeds its own generator leaves it in the same state each time.
        self._is_random = after != before and (not self._repeats() or generators.states() != after)
        parameters = self._plain_tape.get_parameters(trainable_only=False)
        parameters = list({type(value): value for value in parameters}.values())
        for value in parameters:  # a closure may hold what an autodiff around this call is following
            require_concrete(value, "A value that the circuit uses")
        constants = [value for value in call.slots.values() if value is not None]
        self._libraries = [*self._runs.libraries(), *dict.fromkeys(map(library_of, parameters + constants))]
        self._skipped_method: int | None = None  # whose other tracers would only miss what the first has seen
        self._library = next((name for name in self._libraries if name in ("torch", "jax")), "numpy")

    def read(self, order: int, first_method: int) -> Reading:
        errors: dict[int, Exception] = {}
        is_random_template = any(map(has_random_template, self._plain_tape.operations))
        first_method = max(first_method, PER_SAMPLE * is_random_template)
        for method, attempt in self._attempts(max(order, 1), first_method):
            try:
                program, trace = attempt()
                break
            except (Refused, Unsupported):
                raise
            except Exception as error:
                self._is_random = self._is_random or not (errors or self._repeats())
                errors.setdefault(method, error)
                self._skipped_method = method if isinstance(error, SampleDependent) else None
        else:
            raise _refusal(errors)
        redraws, fallback = self._is_random or is_random_template, None
        cause = next((error for tried, error in errors.items() if tried < method), None)
        if redraws or cause:
            reason, place = _reason_and_place(None if redraws else cause)
            fallback = fall_back(f"read as {METHODS[method]!r}", reason, place or self._source.place)
        next_method = first_method if isinstance(cause, SampleDependent) else method
        trace = trace if method == TRACED and not redraws else None
        plain_run = self._plain_tape, self._bare
        return Reading(program, method, next_method, fallback, redraws, self._runs, plain_run, trace)

    def _attempts(self, order: int, first_method: int) -> Iterator[tuple[int, Callable[[], Any]]]:
        """Yield each method and a way to try it. A failure may show that the circuit is random."""
        library, data_type = self._library, self._runs.data_type
        can_pin_data = self._data is not NO_DATA and not self._data_varies
        for method in range(first_method, AUTODIFF):
            if method == PER_SAMPLE and not can_pin_data and first_method != PER_SAMPLE:
                continue
            tracers = list(dict.fromkeys([library, "numpy"]))
            traces_data = method == TRACED or not can_pin_data
            if library == "jax" != data_type.library and traces_data and can_pin_data:
                tracers.reverse()  # JAX's trace would treat the data as a JAX array
            for tracer in tracers:
                if not self._is_random and method != self._skipped_method:
                    yield method, functools.partial(self._traced, tracer, traces_data)
        yield AUTODIFF, functools.partial(self._by_autodiff, data_type, order)
        if library not in ("numpy", data_type.library):
            yield AUTODIFF, functools.partial(self._by_autodiff, data_type._replace(library=library), order)
        has_numpy_weights = not {"torch", "jax"} & set(self._runs.libraries()[:-1])
        if self._is_random:  # a draw cannot be repeated, so only the tracer's own checks apply
            yield AUTODIFF, functools.partial(self._traced, "numpy", not can_pin_data)
        elif has_numpy_weights and not self._data_varies and not self._stops_gradients(data_type):
            yield DIFFERENCES, functools.partial(self._by_differences, order)

    def _repeats(self) -> bool:
        """Whether a second plain run gives the same circuit as the first."""
        again = self._runs.tape(self._row, self._weights)[0]
        try:
            require_same(self._source.rewritten(again), self._source.rewritten(self._plain_tape))
        except Mismatch:
            return False
        return True

    def _graph(self) -> Graph:
        return Graph(self._point.tolist(), 0 if self._data_varies else len(self._row))

    def _draft(self, tape: Any) -> tuple[list[Draft], Callable[[Any], Any], Any]:
        tapes, combine = self._source.transform(tape, self._target.defers)
        drafts = [
            Draft(
                expand(t.operations, self._target.keeps, joins_states=self._target.defers),
                [split(undisguised(m), t.shots or self._target.always_samples) for m in t.measurements],
                t.shots,
            )
            for t in tapes
        ]
        return drafts, combine, tapes

    def _traced(self, tracer: str, traces_data: bool) -> tuple[Program, Trace]:
        graph = self._graph()
        trace = Trace(self._runs, self._data, graph, tracer, traces_data, "torch" in self._libraries)
        with trace.recording():
            key = self._key(graph, trace.tape, trace.bare)
        known = None if key is None else _recent.programs.get(key)
        if not self._is_random:
            checked = self._check(trace, traces_data, known.checked if known else {})
        if known is not None:
            return known.program, trace
        guards = len(graph.guards)
        with trace.recording():
            drafts, combine, _ = self._draft(trace.tape)
            program = build_program(graph, drafts, combine, trace.bare, trace.tape.batch_size)
        if key is not None and len(graph.guards) == guards:
            _recent.programs[key] = _Known(program, {} if self._is_random else checked)
        return program, trace

    def _check(self, trace: Trace, traces_data: bool, checked: _Checked) -> _Checked:
        """Check `trace`, and add that to `checked`. Earlier checks of the same trace are not repeated.

        The samples that hold the least and the greatest number meet any clipping that the trace has missed.
        """
        rows = self._data.rows if traces_data else self._data.rows[:, :0]
        caller = self._source.place, self._runs.data_type, *map(self._runs.weight_type, self._runs.leaves)
        least, greatest = checked.get(caller, (math.inf, -math.inf))
        extremes = set()
        if rows.size and rows.flat[place := rows.argmin()] < least:
            least, extremes = rows.flat[place], {place // rows.shape[1]}
        if rows.size and rows.flat[place := rows.argmax()] > greatest:
            greatest, extremes = rows.flat[place], extremes | {place // rows.shape[1]}
        others = rows[[index for index in sorted(extremes) if (rows[index] != self._row).any()]]
        trace.check(self._source, self._plain_tape, others, caller in checked)
        checked[caller] = least, greatest
        return checked

    def _key(self, graph: Graph, tape: Any, bare: bool) -> Hashable | None:
        source = self._source
        # A device's program keeps the user's operators, whose settings may later change.
        if source.transforms or source.device is None or not self._target.defers:
            return None
        if any(map(has_random_template, tape.operations)):
            return None
        try:
            content = fingerprint(
                (tape.operations, tape.measurements, source.device.wires, source.amplitudes)
            )
        except Opaque:
            return None
        arithmetic = (tuple(graph.steps.items()), tuple(graph.constants.items()), tuple(graph.guards.items()))
        leaves = (graph.leaves, graph.first_variable, self._data.kind, rounding_of(graph).key())
        return (self._target, leaves, arithmetic, content, tape.shots, bare)

    def _followed_tape(self, data_type: ArrayType, variables: Any) -> tuple[Any, bool]:
        """Run the function on `variables` that an autodiff follows, and a sample of `data_type`."""
        runs, features = self._runs, len(self._row)

        def constant(value: Any) -> Any:
            value = runs.constant(value)
            if not isinstance(value, np.ndarray):
                return value
            if "numpy" != self._library == data_type.library:
                return held_as(value, ArrayType(self._library, value.dtype.name), runs.device)
            return np.asarray(value)

        if self._data_varies:
            sample, variables = shaped_like_a_sample(self._data, variables[:features]), variables[features:]
        else:
            sample, variables = runs.sample(self._row, data_type), runs.differentiable(variables)
        tape, bare = runs.build(sample, lambda leaf: leaf.cut(variables), constant)
        autodiff.require_followed(tape.get_parameters(trainable_only=False))
        return tape, bare

    def _stops_gradients(self, data_type: ArrayType) -> bool:
        """Whether the user's code stops or replaces a derivative on purpose."""

        def run(variables: Any) -> tuple[list[Any], None]:
            return self._followed_tape(data_type, variables)[0].get_parameters(trainable_only=False), None

        if not (self._detaches or self._runs.has_autodiff()):
            return False
        graph = self._graph()
        variables = real_array(graph, range(graph.first_variable, graph.leaves))
        try:
            taylor.by_autodiff(run, variables, self._library, 1, self._runs.device, lambda: False)
        except Exception as error:  # any other error means that this autodiff cannot run the function
            point = self._point[graph.first_variable :]
            return isinstance(error, StoppedGradient) and not autodiff.lets_numbers_out(
                run, point, self._library, self._runs.device
            )
        return False

    def _by_autodiff(self, data_type: ArrayType, order: int) -> tuple[Program, None]:
        graph, runs = self._graph(), self._runs
        graph.pin_leaves(graph.leaves)
        unchecked = [] if self._is_random else [self._plain_tape]

        def run(variables: Any) -> tuple[list[Any], Any]:
            tape, bare = self._followed_tape(data_type, variables)
            if unchecked:  # the first run is at the weights themselves
                require_same(tape, unchecked.pop(), bits=runs.fewest_bits())
            drafts, combine, tapes = self._draft(tape)
            if varying_observables(tapes) < varying_observables([tape]):
                raise Untraceable("a transform moves trained coefficients out of it; remove that transform")
            items: list[Any] = [item for draft in drafts for item in (*draft.gates, *draft.readouts)]
            values = [value for item in items for value in item.parameters]
            return values, (drafts, combine, bare, tape.batch_size)

        variables = real_array(graph, range(graph.first_variable, graph.leaves))
        is_intended = None if self._is_random else functools.partial(self._stops_gradients, data_type)
        parameters, (drafts, *rest) = taylor.by_autodiff(
            run, variables, self._library, order, runs.device, is_intended
        )
        replacements = iter(parameters)

        def swap(items: list[Any]) -> list[Any]:
            return [
                item._replace(parameters=tuple(next(replacements) for _ in item.parameters)) for item in items
            ]

        drafts = [Draft(swap(draft.gates), swap(draft.readouts), draft.shots) for draft in drafts]
        return build_program(graph, drafts, *rest), None

    def _by_differences(self, order: int) -> tuple[Program, None]:
        graph, runs = self._graph(), self._runs
        graph.pin_leaves(graph.leaves)

        def run(weights: Array) -> tuple[Any, bool]:
            return runs.build(runs.sample(self._row), lambda leaf: leaf.cut(weights.copy()))

        tape, bare = taylor.by_differences(run, real_array(graph, range(len(self._row), graph.leaves)), order)
        require_same(tape, self._plain_tape, runs.fewest_bits())
        drafts, combine, _ = self._draft(tape)
        return build_program(graph, drafts, combine, bare, tape.batch_size), None


def _reason_and_place(error: Exception | None) -> tuple[str, tuple[str, int] | None]:
    """Return why a method failed, and the line of the user's code where it did, if that is known."""
    if error is None:
        return "it is random, or changes from call to call", None
    place = getattr(error, "place", None) or user_line(error)
    first_line = str(error).partition("\n")[0]
    reason = (
        first_line
        if isinstance(error, Untraceable)
        else f"tracing raised {type(error).__name__}: {first_line}"
    )
    return reason, place if place[0] else None


def _refusal(errors: dict[int, Exception]) -> Exception:
    """Return the error for a circuit that no method can read, from the one that says most."""
    error = errors[AUTODIFF]
    if isinstance(errors.get(DIFFERENCES), Untraceable) and not isinstance(error, Untraceable):
        error = errors[DIFFERENCES]
    if isinstance(error, Untraceable):
        refusal: Exception = ValueError(f"The circuit cannot be differentiated: {error}.")
    elif isinstance(error, _CIRCUIT_ERRORS):
        refusal = _explain(error, NO_DATA)
    else:
        return error
    refusal.__cause__ = error
    return refusal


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
