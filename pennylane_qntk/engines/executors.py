"""Sends chunks of samples to a ``concurrent.futures`` executor or a Dask client.

Workers get the program that was read here, never the user's Python code, whose globals they could not see.
Chunks and their random streams do not depend on the number of workers.
"""

import copy
import dataclasses
import functools
import pickle
from concurrent.futures import as_completed
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.engine import Engine, EngineCandidate, counting_from
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.run import Run, RunContext, next_job_stream
from pennylane_qntk.engines.selection import Selection
from pennylane_qntk.engines.task import Task
from pennylane_qntk.engines.traits import without_facade
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.fallbacks import fall_back, user_line
from pennylane_qntk.support.memory import slices
from pennylane_qntk.support.pickling import dumps
from pennylane_qntk.support.progress import Progress

_QISKIT_DEVICE_MODULES = ("pennylane_qiskit.", "pennylane_qntk.engines.qiskit.")


def run_on_executor(
    engine: Engine, task: Task, selection: Selection, max_memory: int, progress: Progress
) -> None:
    """Fill the results of `task` as `Engine.evaluate` does, but on the executor of the options."""
    candidate, source, context = selection.candidate, selection.source, selection.context
    if engine.is_remote:
        raise ValueError(
            "executor= spreads local simulations. A remote backend batches its own jobs: leave it out."
        )
    executor: Any = context.options.executor
    if compat.forks_its_workers(executor) and _uses_qiskit(source.device):
        reason = "the executor forks its workers, and Qiskit and Aer hang after a fork"
        fall_back("The samples run in this process", reason, user_line()).warn(
            'Use ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")).'
        )
        return engine.evaluate(task, max_memory, progress)
    executor = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    # An engine that runs the device is chosen again in the worker, for that one's copy of the device.
    unbuilt: Any = None
    bare = source._replace(build=unbuilt, transforms=qp.CompilePipeline())
    recipe = bare if candidate.uses_shifts else candidate
    parcel = dumps((dataclasses.replace(engine.program, engines={}), recipe))
    futures = {}
    try:
        for samples in slices(len(task.data), engine.batch_size(task, max_memory)):
            part, seed = task.part(slice(None), samples), None
            # Copies of a device would all repeat its stream, so each chunk gets one of its own.
            if not engine.is_exact:
                root = context.root_stream(compat.device_stream(source.device))
                seed = copy.deepcopy(root)
                next_job_stream(root)
            shapes = [None if result is None else result.shape for result in part.results]
            options = dataclasses.replace(context.options, executor=None, seed=seed, max_memory=max_memory)
            unfilled = part._replace(outputs=None, gradients=None)
            futures[executor.submit(_work, parcel, unfilled, shapes, options)] = samples.start, part
        for future in as_completed(list(futures)):
            start, part = futures.pop(future)
            with counting_from(start):
                for result, values in zip(part.results, future.result(), strict=True):
                    if result is not None:
                        result[...] = values
            progress.advance(part.direction_count * len(part.data))
    finally:
        for future in futures:
            future.cancel()


def _uses_qiskit(device: Any) -> bool:
    classes = type(without_facade(device)).__mro__
    return any(kind.__module__.startswith(_QISKIT_DEVICE_MODULES) for kind in classes)


@functools.lru_cache(4)
def _unpack(parcel: bytes) -> Any:
    return pickle.loads(parcel)


def _work(parcel: bytes, task: Task, shapes: list[Any], options: Options) -> list[Array | None]:
    """In a worker, build the engine and return the results of `task`, which have these `shapes`."""
    with alone_in_pennylane():
        program, recipe = _unpack(parcel)
        if isinstance(recipe, EngineCandidate):
            engine = recipe.build(program)
        else:
            selection = Selection(recipe, RunContext(options, recipe.device))
            engine = selection.attempt(lambda candidate: candidate.build(program))
    outputs, gradients = (None if shape is None else np.empty(shape) for shape in shapes)
    with Run():
        task = task._replace(outputs=outputs, gradients=gradients)
        engine.evaluate(task, options.memory_limit(), Progress(0, False), shares_machine=True)
    return [outputs, gradients]
