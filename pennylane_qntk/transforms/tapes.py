"""Lets a transform of models take a tape too."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.arguments import Binder
from pennylane_qntk.circuits.source import tape_source
from pennylane_qntk.engines.choice import on_device
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.session import Session
from pennylane_qntk.transforms.dispatch import Computation
from pennylane_qntk.transforms.problem import Problem


class TapeTransform(qp.transforms.core.Transform):
    """A PennyLane transform whose QNode form takes a whole batch of data."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], qp.tape.QuantumScript | Sequence | qp.CompilePipeline):
            return super().__call__(*args, **options)
        return self.on_model(*args, **options)


def tape_transform(compute: Computation, order: int = 1) -> Callable[[Callable[..., Any]], Any]:
    """Let the decorated function of a model take tapes too. `compute` needs `order` derivatives."""

    def decorate(on_model: Callable[..., Any]) -> Any:
        @functools.wraps(on_model)
        def on_tape(tape: Any) -> tuple[Sequence[Any], Callable[[Any], Any]]:
            return _split_tape(tape, compute, order)

        transform = TapeTransform(on_tape, final_transform=True)
        transform.on_model = on_model
        transform.__signature__ = inspect.signature(on_model)
        return transform

    return decorate


def _split_tape(tape: Any, compute: Computation, order: int) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    if not tape.trainable_params:
        raise ValueError("The tape has no trainable parameters. Set tape.trainable_params.")
    source = tape_source(tape)
    # A list of plain numbers would count as one array; the tape needs each parameter apart.
    parameters = [np.asarray(value) if np.isscalar(value) else value for value in tape.get_parameters()]
    call = Binder(source.build, inputs=None, argnums=0).bind([parameters], {})

    def run(execute: Callable[[Sequence[Any]], Sequence[Any]]) -> Any:
        choice = on_device(source, "a tape", Session(Options()), execute, order)
        return compute(
            Problem(CircuitModel(source, call, choice, Options().memory_limit(), False), call, given=None)
        )

    def collect(tapes: Sequence[Any]) -> Sequence[Any]:
        raise _Collected(tapes)

    try:
        run(collect)
    except _Collected as collected:
        (tapes,) = collected.args

    def combine(results: Sequence[Any]) -> Any:
        if len(results) != len(tapes):
            raise ValueError(f"Expected the results of {len(tapes)} tapes, got {len(results)}.")
        return run(lambda _: results)

    return tapes, combine


class _Collected(Exception):
    """Stops a computation at its first job, which for a tape is the only one."""
