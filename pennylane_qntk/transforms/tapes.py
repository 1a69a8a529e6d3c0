"""Lets a transform of models take a tape too."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.arguments import Binder
from pennylane_qntk.circuits.source import tape_source
from pennylane_qntk.engines.choice import on_device
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.device.tapes import Execute
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.session import Session
from pennylane_qntk.transforms.dispatch import Computation
from pennylane_qntk.transforms.problem import Problem

# The order of derivative of each run that a computation makes. With shots, no two may share their results.
Runs = Callable[[Problem], Sequence[int]]


class TapeTransform(qp.transforms.core.Transform):
    """A PennyLane transform whose QNode form takes a whole batch of data."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], qp.tape.QuantumScript | Sequence | qp.CompilePipeline):
            return super().__call__(*args, **options)
        return self.on_model(*args, **options)


def tape_transform(compute: Computation, runs: Runs) -> Callable[[Callable[..., Any]], Any]:
    """Let the decorated function of a model take tapes too."""

    def decorate(on_model: Callable[..., Any]) -> Any:
        @functools.wraps(on_model)
        def on_tape(tape: Any) -> tuple[Sequence[Any], Callable[[Any], Any]]:
            return _split_tape(tape, compute, runs)

        transform = TapeTransform(on_tape, final_transform=True)
        transform.on_model = on_model
        transform.__signature__ = inspect.signature(on_model)
        return transform

    return decorate


def _split_tape(tape: Any, compute: Computation, runs: Runs) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    if not tape.trainable_params:
        raise ValueError("The tape has no trainable parameters. Set tape.trainable_params.")
    source = tape_source(tape)
    # A list of plain numbers would count as one array; the tape needs each parameter apart.
    parameters = [np.asarray(value) if np.isscalar(value) else value for value in tape.get_parameters()]
    call = Binder(source.build, inputs=None, argnums=0).bind([parameters], {})

    def problem(execute: Execute, order: int) -> Problem:
        choice = on_device(source, "a tape", Session(Options()), execute, order)
        return Problem(CircuitModel(source, call, choice, Options().memory_limit(), False), call, given=None)

    def tapes_of(order: int) -> Sequence[Any]:
        try:
            compute(problem(_collect, order))
        except _Collected as collected:
            return collected.args[0]
        return []

    orders = runs(problem(_collect, 0))
    batches = [tapes_of(order) for order in orders]
    bounds = [0, *itertools.accumulate(map(len, batches))]

    def combine(results: Sequence[Any]) -> Any:
        if len(results) != bounds[-1]:
            raise ValueError(f"Expected the results of {bounds[-1]} tapes, got {len(results)}.")
        # Exact results serve every run of the computation, in a single batch.
        answers = itertools.cycle(results[start:stop] for start, stop in itertools.pairwise(bounds))
        return compute(problem(lambda _: next(answers), min(orders)))

    return [shifted for batch in batches for shifted in batch], combine


def _collect(tapes: Sequence[Any]) -> Sequence[Any]:
    raise _Collected(tapes)


class _Collected(Exception):
    """Stops a computation at its first job, and holds the tapes of that job."""
