"""Lets a transform of models take a tape too."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, Self, overload

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.source import tape_source
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.selection import refuse
from pennylane_qntk.engines.shifts.offers import offer_device
from pennylane_qntk.engines.shifts.on_device import Execute
from pennylane_qntk.inputs.binding import Binder
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.models.transforming import Result, Settings, Subject, Verb

Computation = Callable[..., Any]
# The order of derivative of each run that a computation makes. With shots, no two may share their results.
Runs = Callable[[Model], Sequence[int]]


class KernelVerb(Protocol[Settings, Result]):
    """A `Verb` whose result is an array, unless ``errors=`` or ``split=`` makes it an estimate or a dict."""

    @overload
    def __call__(self, model: Any = None, /, *, errors: Literal[True], **options: Any) -> Any: ...
    @overload
    def __call__(self, model: Any = None, /, *, split: Any, **options: Any) -> Any: ...
    @overload
    def __call__(self, model: Subject, /, *args: Settings.args, **kwargs: Settings.kwargs) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, /, *args: Settings.args, **kwargs: Settings.kwargs) -> Callable[[Subject], Result]: ...


class TapeTransform(qp.transforms.core.Transform):
    """A PennyLane transform whose QNode form takes a whole batch of data."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], qp.tape.QuantumScript | Sequence | qp.CompilePipeline):
            return super().__call__(*args, **options)
        return self.on_model(*args, **options)

    def __get__(self, *_: Any) -> Self:
        """Return the transform. Having this method makes ``help`` show it as a function."""
        return self


def tape_transform(
    compute: Computation, runs: Runs
) -> Callable[[Verb[Settings, Result]], KernelVerb[Settings, Result]]:
    """Let the decorated verb take tapes too."""

    def decorate(on_model: Any) -> Any:
        @functools.wraps(on_model, updated=())
        def on_tape(tape: Any) -> tuple[Sequence[Any], Callable[[Any], Any]]:
            return _split_tape(tape, compute, runs)

        transform = TapeTransform(on_tape, final_transform=True)
        transform.on_model, transform.__signature__ = on_model, inspect.signature(on_model)
        return transform

    return decorate


def _split_tape(tape: Any, compute: Computation, runs: Runs) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    """Return the tapes that `compute` would run, and the function that finishes it from their results."""
    if not tape.trainable_params:
        raise ValueError("The tape has no trainable parameters. Set tape.trainable_params.")
    source = tape_source(tape)
    # A list of plain numbers would count as one array; the tape needs each parameter apart.
    parameters = [np.asarray(value) if np.isscalar(value) else value for value in tape.get_parameters()]
    call = Binder(source.build, inputs=None, argnums=0).bind([parameters], {})

    def model(execute: Execute, order: int) -> Model:
        offer = functools.partial(offer_device, execute=execute, order=order)
        return CircuitModel(Readings(source, Options(progress=False), [offer, refuse]), call, arguments=None)

    def tapes_of(order: int) -> Sequence[Any]:
        try:
            compute(model(_collect, order))
        except _Collected as collected:
            return collected.args[0]
        return []

    orders = runs(model(_collect, 0))
    batches = [tapes_of(order) for order in orders]
    bounds = [0, *itertools.accumulate(map(len, batches))]

    def combine(results: Sequence[Any]) -> Any:
        if len(results) != bounds[-1]:
            raise ValueError(f"Expected the results of {bounds[-1]} tapes, got {len(results)}.")
        # Exact results serve every run of the computation, in a single batch.
        answers = itertools.cycle(results[start:stop] for start, stop in itertools.pairwise(bounds))
        return compute(model(lambda _: next(answers), min(orders)))

    return [shifted for batch in batches for shifted in batch], combine


def _collect(tapes: Sequence[Any]) -> Sequence[Any]:
    raise _Collected(tapes)


class _Collected(Exception):
    """Stops a computation at its first job, and holds the tapes of that job."""
