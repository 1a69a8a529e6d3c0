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

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.source import Source, alone_in_pennylane
from pennylane_qntk.engines.base import NotFinite
from pennylane_qntk.engines.choice import Choice, choose, compiled_evaluator
from pennylane_qntk.engines.evaluation import Evaluator, Job
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.pickling import dumps
from pennylane_qntk.engines.session import Session
from pennylane_qntk.engines.workers import Progress
from pennylane_qntk.fallbacks import fall_back, user_line

_QISKIT_DEVICE_MODULES = ("pennylane_qiskit.", "pennylane_qntk.engines.qiskit.")


def run_on_executor(
    evaluator: Evaluator, job: Job, source: Source, choice: Choice, max_memory: int, progress: Progress
) -> None:
    session, options = choice.session, choice.session.options
    if evaluator.engine.is_remote:
        raise ValueError(
            "executor= spreads local simulations. A remote backend batches its own jobs: leave it out."
        )
    executor: Any = options.executor
    if _forks(executor) and _uses_qiskit(source.device):
        reason = "the executor forks its workers, and Qiskit and Aer hang after a fork"
        fall_back("The samples run in this process", reason, user_line()).warn(
            'Use ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")).'
        )
        return evaluator.run(job, max_memory, progress)
    executor = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    program = dataclasses.replace(evaluator.program, engines={})
    device = source._replace(build=None, transforms=qp.CompilePipeline()) if choice.uses_shifts else None  # type: ignore[arg-type]
    parcel = dumps((program, device))
    # Copies of a device would all repeat its random stream, so each chunk gets one of its own.
    root = session.root if options.seed is not None else getattr(source.device, "_rng", session.root)
    step, futures = evaluator.chunk_size(job, max_memory), {}
    try:
        for start in range(0, len(job.data), step):
            part = job.part(slice(None), slice(start, start + step))
            seed = None if evaluator.engine.is_exact else copy.deepcopy(root)
            if seed is not None:
                Session.job_stream(root)
            shapes = [None if result is None else result.shape for result in part.results]
            own = dataclasses.replace(options, executor=None, seed=seed, max_memory=max_memory)
            futures[
                executor.submit(_work, parcel, part._replace(outputs=None, gradients=None), shapes, own)
            ] = start, part
        for future in as_completed(list(futures)):
            start, part = futures.pop(future)
            try:
                found = future.result()
            except NotFinite as error:
                raise NotFinite(start + error.args[0]) from None
            for result, values in zip(part.results, found, strict=True):
                if result is not None:
                    result[...] = values
            progress.advance(part.direction_count * len(part.data))
    finally:
        for future in futures:
            future.cancel()


def _forks(executor: Any) -> bool:
    context = getattr(executor, "_mp_context", None)  # a process pool has no public name for it
    return context is not None and context.get_start_method() == "fork"


def _uses_qiskit(device: Any) -> bool:
    classes = type(getattr(device, "target_device", device)).__mro__
    return any(kind.__module__.startswith(_QISKIT_DEVICE_MODULES) for kind in classes)


@functools.lru_cache(4)
def _unpack(parcel: bytes) -> Any:
    return pickle.loads(parcel)


def _work(parcel: bytes, job: Job, shapes: list[Any], options: Options) -> list[Array | None]:
    with alone_in_pennylane():
        program, source = _unpack(parcel)
        choice = None if source is None else choose(source, Session(options))
        while True:
            try:
                evaluator = compiled_evaluator(program) if choice is None else choice.evaluator(program)
                break
            except Unsupported as error:
                if choice is None or choice.fallback is None:
                    raise
                choice = choice.fallback(str(error))
    outputs, gradients = (None if shape is None else np.empty(shape) for shape in shapes)
    # The executor decides how many run at once.
    evaluator.run(
        job._replace(outputs=outputs, gradients=gradients),
        options.memory_limit(),
        Progress(0, False),
        cores=1,
    )
    return [outputs, gradients]
