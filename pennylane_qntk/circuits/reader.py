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

from pennylane_qntk.circuits import taylor
from pennylane_qntk.circuits.agreement import Mismatch
from pennylane_qntk.circuits.checked_trace import Trace
from pennylane_qntk.circuits.errors import Refused, SampleDependent, Unsupported, Untraceable
from pennylane_qntk.circuits.fingerprint import Opaque, fingerprint
from pennylane_qntk.circuits.plain import PlainRuns
from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.randomness import has_random_template
from pennylane_qntk.circuits.sample import CIRCUIT_ERRORS, Sample, Target, explained
from pennylane_qntk.circuits.source import Source, alone_in_pennylane
from pennylane_qntk.circuits.tracer.hooks import hooked_into_libraries
from pennylane_qntk.circuits.tracer.rounding import rounding_of
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.inputs.data import NO_DATA, Data
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.fallbacks import Fallback, fall_back, user_line

METHODS = ("traced", "traced per sample", "autodiff per sample", "differences per sample")
TRACED, PER_SAMPLE, AUTODIFF, DIFFERENCES = range(4)


class Reading(NamedTuple):
    """A circuit as it was read at one sample.

    Attributes:
        method: The index in `METHODS` of the one that worked.
        next_method: The first that is worth trying on the other samples.
        fallback: Why the faster methods did not work, if any were tried.
        is_random: Whether the circuit is random, so that the program is one draw, for one use.
        runs: The way of calling the function that works.
        plain_run: The tape of a plain run on the sample, and whether its result is a bare measurement.
        trace: The trace behind the program, if it serves other samples too.
        outside_tensors: The gate parameters that require a gradient because of a tensor that is no argument.
    """

    program: Program
    method: int
    next_method: int
    fallback: Fallback | None
    is_random: bool
    runs: PlainRuns
    plain_run: tuple[Any, bool]
    trace: Trace | None
    outside_tensors: list[Any]


# The range of the data on which a trace has been checked, by the function and the types of its arguments.
_Checked = dict[Hashable, tuple[float, float]]


class _CheckedProgram(NamedTuple):
    program: Program
    checked: _Checked


class _RecentPrograms(threading.local):
    """Programs by the fingerprint of their tape: building a tape is cheap, and decomposing it is not."""

    def __init__(self) -> None:
        self.programs: LRUCache[Hashable, _CheckedProgram] = LRUCache(32)


_recent = _RecentPrograms()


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
    with alone_in_pennylane(), hooked_into_libraries() as hooks:
        plain = Sample(source, call, target, data, data.rows[sample], weights, data_varies, hooks)
        return _Reader(plain).read(order, first_method)


class _Reader:
    """Tries the methods in turn on one sample."""

    def __init__(self, sample: Sample) -> None:
        self._sample, self._is_random = sample, sample.draws
        self._skipped_method: int | None = None  # whose other tracers would only miss what the first has seen

    def read(self, order: int, first_method: int) -> Reading:
        sample = self._sample
        errors: dict[int, Exception] = {}
        is_random_template = any(map(has_random_template, sample.plain_tape.operations))
        first_method = max(first_method, PER_SAMPLE * is_random_template)
        for method, attempt in self._attempts(max(order, 1), first_method):
            try:
                program, trace = attempt()
                break
            except (Refused, Unsupported):
                raise
            except Exception as error:
                self._is_random = self._is_random or not (errors or sample.repeats())
                errors.setdefault(method, error)
                self._skipped_method = method if isinstance(error, SampleDependent) else None
        else:
            raise _refusal(errors)
        is_random, fallback = self._is_random or is_random_template, None
        cause = next((error for tried, error in errors.items() if tried < method), None)
        if is_random or cause:
            reason, place = _reason_and_place(None if is_random else cause)
            fallback = fall_back(f"read as {METHODS[method]!r}", reason, place or sample.source.place)
        next_method = first_method if isinstance(cause, SampleDependent) else method
        trace = trace if method == TRACED and not is_random else None
        plain_run = sample.plain_tape, sample.bare
        return Reading(
            program,
            method,
            next_method,
            fallback,
            is_random,
            sample.runs,
            plain_run,
            trace,
            sample.outside_tensors,
        )

    def _attempts(self, order: int, first_method: int) -> Iterator[tuple[int, Callable[[], Any]]]:
        """Yield each method and a way to try it. A failure may show that the circuit is random."""
        sample = self._sample
        library, data_type, can_pin_data = sample.library, sample.runs.data_type, sample.can_pin_data
        for method in range(first_method, AUTODIFF):
            if method == PER_SAMPLE and not can_pin_data and first_method != PER_SAMPLE:
                continue
            tracers = list(dict.fromkeys([library, "numpy"]))
            traces_data = method == TRACED or not can_pin_data
            if library == "jax" != data_type.library and traces_data and can_pin_data:
                # JAX's trace treats the data as a JAX array, and would promote narrow integers otherwise.
                is_narrow = data_type.kind != "f" and np.dtype(data_type.numpy_dtype).itemsize < 4
                tracers = ["numpy"] if is_narrow else ["numpy", "jax"]
            for tracer in tracers:
                if not self._is_random and method != self._skipped_method:
                    yield method, functools.partial(self._traced, tracer, traces_data)
        held_types = [data_type] if library == "numpy" else [data_type, data_type._replace(library=library)]
        for held in dict.fromkeys(held_types):
            yield AUTODIFF, lambda held=held: (taylor.by_autodiff(sample, held, order, self._is_random), None)  # type: ignore[misc]
        has_numpy_weights = not {"torch", "jax"} & set(sample.runs.libraries()[:-1])
        if self._is_random:  # a draw cannot be repeated, so only the tracer's own checks apply
            yield AUTODIFF, functools.partial(self._traced, "numpy", not can_pin_data)
        elif has_numpy_weights and not (
            sample.data_varies or sample.detaches or taylor.stops_gradients(sample, data_type)
        ):
            yield DIFFERENCES, lambda: (taylor.by_differences(sample, order), None)

    def _traced(self, tracer: str, traces_data: bool) -> tuple[Program, Trace]:
        """Trace the sample and check the trace. Return its program, from the recent ones if it is there."""
        sample = self._sample
        if sample.uses_type and tracer == "numpy" and traces_data and sample.can_pin_data:
            raise Untraceable("it uses type(), which tells traced data from real data, unlike isinstance()")
        trace = Trace(sample, tracer, traces_data)
        with trace.recording():
            key = self._key(trace)
        known = None if key is None else _recent.programs.get(key)
        if not self._is_random:
            checked = self._check(trace, traces_data, known.checked if known else {})
        if known is not None:
            return known.program, trace
        guards = len(trace.graph.guards)
        with trace.recording():
            program = sample.program(trace.graph, trace.tape, trace.bare)
        if key is not None and len(trace.graph.guards) == guards:
            _recent.programs[key] = _CheckedProgram(program, {} if self._is_random else checked)
        return program, trace

    def _check(self, trace: Trace, traces_data: bool, checked: _Checked) -> _Checked:
        """Check `trace`, and add that to `checked`. Earlier checks of the same trace are not repeated.

        The samples that hold the least and the greatest number meet any clipping that the trace has missed.
        """
        sample = self._sample
        rows = sample.data.rows if traces_data else sample.data.rows[:, :0]
        caller = sample.source.place, *sample.runs.types()
        least, greatest = checked.get(caller, (math.inf, -math.inf))
        extremes = set()
        if rows.size and rows.flat[place := rows.argmin()] < least:
            least, extremes = rows.flat[place], {place // rows.shape[1]}
        if rows.size and rows.flat[place := rows.argmax()] > greatest:
            greatest, extremes = rows.flat[place], extremes | {place // rows.shape[1]}
        others = rows[[index for index in sorted(extremes) if (rows[index] != sample.row).any()]]
        trace.check(others, caller in checked)
        checked[caller] = least, greatest
        return checked

    def _key(self, trace: Trace) -> Hashable | None:
        """Return the key of a trace among the recent programs, or None if its program must not be kept."""
        sample, source, graph, tape = self._sample, self._sample.source, trace.graph, trace.tape
        # A device's program keeps the user's operators, whose settings may later change.
        if source.transforms or not sample.target.defers or any(map(has_random_template, tape.operations)):
            return None
        try:
            content = fingerprint(
                (tape.operations, tape.measurements, source.device and source.device.wires, source.amplitudes)
            )
        except Opaque:
            return None
        arithmetic = (tuple(graph.steps.items()), tuple(graph.constants.items()), tuple(graph.guards.items()))
        leaves = (graph.leaves, graph.first_variable, sample.data.kind, rounding_of(graph).key())
        return (sample.target, leaves, arithmetic, content, tape.shots, trace.bare)


def _reason_and_place(error: Exception | None) -> tuple[str, tuple[str, int] | None]:
    """Return why a method failed, and the line of the user's code where it did, if that is known."""
    if error is None:
        return "it is random, or changes from call to call", None
    place = getattr(error, "place", None) or user_line(error)
    reason = str(error).partition("\n")[0]
    if not isinstance(error, Untraceable):
        reason = f"tracing raised {type(error).__name__}: {reason}"
    return reason, place if place[0] else None


def _refusal(errors: dict[int, Exception]) -> Exception:
    """Return the error for a circuit that no method can read, from the one that says most."""
    error = errors[AUTODIFF]
    if isinstance(errors.get(DIFFERENCES), Untraceable) and not isinstance(error, Untraceable):
        error = errors[DIFFERENCES]
    if isinstance(error, Mismatch):
        refusal: Exception = ValueError(
            "The circuit cannot be differentiated: it has other gates or angles under autodiff than in a "
            "plain call. Remove tests of the weights' type and updates in place that two names share, and "
            "pass float64 if single precision loses many digits in it."
        )
    elif isinstance(error, Untraceable):
        refusal = ValueError(f"The circuit cannot be differentiated: {error}.")
    elif isinstance(error, CIRCUIT_ERRORS):
        refusal = explained(error, NO_DATA)
    else:
        return error
    refusal.__cause__ = error
    return refusal
