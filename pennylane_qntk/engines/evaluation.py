"""Evaluates one program for many samples: splits the work, and joins the chain rule to an engine."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.program import Program
from pennylane_qntk.engines import chain_kernels as chain
from pennylane_qntk.engines.base import Cost, Engine, NotFinite, Request
from pennylane_qntk.engines.memory import require
from pennylane_qntk.engines.tiles import DUAL, LANES, PLAIN, allocate, by_sample, reuse
from pennylane_qntk.engines.workers import CORES, Progress, run_all

_NONE = np.empty((1, 1, 0))
# A task's nodes stay in cache, and it is short enough for the progress bar.
_TASK_BYTES = 1 << 19
_TASK_SECONDS = 0.1
# From here on a task could delay Ctrl-C, since its estimate may be several times too low.
_LONG_TASK_SECONDS = 0.05
_DEVICE_TASK_SECONDS = 2.0
_CHUNK_SECONDS, _FEWEST_CHUNKS = 0.5, 16
_PASS_BYTES = 1 << 24
_SPREAD_SAMPLES = 2 * CORES
# Waking a thread costs about this much.
_THREAD_SECONDS = 2e-4
_SECONDS_PER_NODE = 3e-10


class Job(NamedTuple):
    """`weights` and each of `directions` have one row, or one for each sample.

    The results go into ``outputs[direction, sample, 0, output]`` and
    ``gradients[direction, sample, output, variable]``, where those are not None. With `directions` both
    receive their derivatives. With ``cotangents[sample, output]`` the one gradient is that weighted sum's.
    With `copies` the first axis holds the result and then draws of its shot noise.
    """

    data: Array
    weights: Array
    directions: Array | None
    cotangents: Array | None
    outputs: Array | None
    gradients: Array | None
    copies: int = 1

    def part(self, directions: slice, samples: slice | Array) -> "Job":
        along = self.directions
        if along is not None:
            along = np.ascontiguousarray(along[directions, samples if along.shape[1] > 1 else slice(None)])
        return Job(
            self.data[samples],
            self.weights[samples] if len(self.weights) > 1 else self.weights,
            along,
            None if self.cotangents is None else self.cotangents[samples],
            None if self.outputs is None else self.outputs[directions, samples],
            None if self.gradients is None else self.gradients[directions, samples],
            self.copies,
        )

    @property
    def results(self) -> tuple[Array | None, Array | None]:
        return self.outputs, self.gradients

    @property
    def request(self) -> Request:
        return Request(
            0 if self.gradients is None else self.gradients.shape[2], self.directions is not None, self.copies
        )

    @property
    def direction_count(self) -> int:
        return self.copies if self.directions is None else len(self.directions)


class _Split(NamedTuple):
    threads: int
    directions: int
    samples: int
    is_long: bool = False


class Evaluator:
    def __init__(self, program: Program, engine: Engine) -> None:
        self.program, self.engine = program, engine
        self._variables = np.array(program.variables)
        self._passes = max(1, _PASS_BYTES // (program.arithmetic.nodes * DUAL.itemsize))
        # A device may itself call the simulator, and so cannot share this thread's buffers with it.
        self._rows = reuse if engine.is_simulator else lambda _, shape, dtype: allocate(shape, dtype)
        self._last_split: tuple[Any, _Split] = (None, _Split(1, 1, 1))

    @functools.cached_property
    def _spread(self) -> "Evaluator":
        return Evaluator(self.program, self.engine.spread())  # type: ignore[attr-defined]

    def holds_for(self, data: Array, weights: Array) -> Array:
        """Return which samples satisfy the program's guards."""
        values = self._load(data, weights, None)
        found = by_sample(values["value"][0][:, self.program.guard_nodes])[: len(data)]
        return (found == self.program.guard_values).all(axis=1)

    def cost(self, request: Request, samples: int = LANES) -> Cost:
        """Return the price of one sample in a batch of `samples`."""
        if self.engine.prefers_spread(samples):
            return self._spread.cost(request)
        cost = self.engine.cost(request)
        nodes = self.program.arithmetic.nodes * (1 + request.passes) * (1 + request.dual)
        tiles = self._bytes(request) * request.copies // (1 if self.engine.is_simulator else LANES)
        return cost._replace(seconds=cost.seconds + _SECONDS_PER_NODE * nodes, memory=cost.memory + tiles)

    def jobs(self, request: Request, samples: int, max_memory: int) -> int:
        """Count the jobs that `run` submits."""
        step = self._samples_per_job(self.cost(request), max_memory)
        whole, rest = divmod(samples, step)
        # The first batch may carry a calibration, which the others do not repeat.
        batches = [(min(whole, 1), step), (whole - 1, step), (min(rest, 1), rest)]
        return sum(times * self.engine.jobs(request, size) for times, size in batches if times > 0)

    def chunk_size(self, job: Job, max_memory: int) -> int:
        """Return the samples to send to another process at a time."""
        cost = self.cost(job.request, len(job.data))
        self._require_room(cost, max_memory)
        if not self.engine.is_simulator:
            return self._samples_per_job(cost, max_memory)
        tiles = min(
            _CHUNK_SECONDS / (cost.seconds * LANES * job.direction_count),
            len(job.data) / LANES / _FEWEST_CHUNKS,
        )
        return LANES * max(1, int(tiles))

    def run(self, job: Job, max_memory: int, progress: Progress, cores: int = CORES) -> None:
        if self.engine.prefers_spread(len(job.data)):
            return self._run_spread(job, max_memory, progress, cores)
        request, directions, samples = job.request, job.direction_count, len(job.data)
        key, (last_key, split) = (request, directions, samples, max_memory, cores), self._last_split
        if key != last_key:
            split = self._split(*key)
            self._last_split = key, split
        if split.directions >= directions and split.samples >= samples and not split.is_long:
            self._run(job, request)
            return progress.advance(directions * samples)

        def work(task: tuple[int, int]) -> int:
            part = job.part(
                slice(task[0], task[0] + split.directions), slice(task[1], task[1] + split.samples)
            )
            try:
                self._run(part, request)
            except NotFinite as error:
                raise NotFinite(task[1] + error.args[0]) from None
            return part.direction_count * len(part.data)

        tasks = [
            (d, s) for s in range(0, samples, split.samples) for d in range(0, directions, split.directions)
        ]
        run_all(work, tasks, split.threads, progress, split.is_long)

    def _run_spread(self, job: Job, max_memory: int, progress: Progress, cores: int) -> None:
        for start in range(0, len(job.data), _SPREAD_SAMPLES):
            chosen = np.arange(start, min(start + _SPREAD_SAMPLES, len(job.data)))
            repeated = job.part(slice(None), chosen.repeat(LANES))
            try:
                self._spread.run(repeated, max_memory, Progress(0, False), cores)
            except NotFinite as error:
                raise NotFinite(start + error.args[0] // LANES) from None
            for result, own in zip(job.results, repeated.results, strict=True):
                if result is not None and own is not None:
                    result[:, chosen] = own[:, ::LANES]
            progress.advance(job.direction_count * len(chosen))

    def _split(self, request: Request, directions: int, samples: int, max_memory: int, cores: int) -> _Split:
        cost = self.cost(request)
        self._require_room(cost, max_memory)
        if not self.engine.is_simulator:
            return _Split(1, directions, self._samples_per_job(cost, max_memory))
        tiles = -(-samples // LANES)
        worthwhile = int(cost.seconds * directions * tiles * LANES / _THREAD_SECONDS)
        threads = max(1, min(cores, max_memory // cost.memory, worthwhile))
        size = min(_TASK_BYTES / self._bytes(request), _TASK_SECONDS / (cost.seconds * LANES))
        tasks = threads * math.ceil(directions * tiles / max(1, int(size)) / threads)
        size = math.ceil(directions * tiles / tasks)
        is_long = size * LANES * cost.seconds > _LONG_TASK_SECONDS
        return _Split(threads, max(1, size // tiles), min(size, tiles) * LANES, is_long)

    def _require_room(self, cost: Cost, max_memory: int) -> None:
        fix = "Use fewer qubits, or local observables and less depth so that each one's light cone is narrow"
        require(cost.memory, max_memory, f"Running this circuit on {cost.qubits} qubits", fix)

    def _samples_per_job(self, cost: Cost, max_memory: int) -> int:
        return max(1, int(min(max_memory // cost.memory, _DEVICE_TASK_SECONDS / cost.seconds)))

    def _bytes(self, request: Request) -> int:
        """The size of the nodes and adjoints of one tile."""
        rows = self.program.arithmetic.nodes * (1 + min(request.passes, self._passes))
        return rows * (DUAL if request.dual else PLAIN).itemsize

    def _load(self, data: Array, weights: Array, directions: Array | None, copies: int = 1) -> Array:
        arithmetic = self.program.arithmetic
        dtype, directions = (PLAIN, _NONE) if directions is None else (DUAL, directions)
        values = self._rows(
            "values", (max(len(directions), copies), -(-len(data) // LANES), arithmetic.nodes), dtype
        )
        chain.load(values, data, weights, directions, arithmetic.constant_nodes, arithmetic.constant_values)
        if len(arithmetic.early):
            chain.evaluate(values, arithmetic.early)
        return values

    def _run(self, job: Job, request: Request) -> None:
        program = self.program
        early, late = program.arithmetic.early, program.arithmetic.late
        values = self._load(job.data, job.weights, job.directions, job.copies)
        run = self.engine.start(values, len(job.data), request)
        # A backward pass from every output finds all the outcomes on its way.
        measured = not (0 < request.passes <= self._passes and program.linear_readout)
        if measured:
            run.measure(values)
        if len(late):
            chain.evaluate(values, late)
        for first in range(0, request.passes, self._passes):
            gradients = job.gradients[:, :, first : first + self._passes]  # type: ignore[index]
            adjoints = self._rows(
                "adjoints", (*values.shape[:2], gradients.shape[2], values.shape[2]), values.dtype
            )
            if job.cotangents is None:
                chain.seed(adjoints, program.outputs[first:], _NONE[0])
            else:
                chain.seed(adjoints, program.outputs, job.cotangents)
            if len(late):
                chain.pull_back(values, adjoints, late)
            run.pull_back(values, adjoints, not measured)
            if len(early):
                chain.pull_back(values, adjoints, early)
            _unload(adjoints, self._variables, gradients)
        if job.outputs is not None:
            if len(late) and not measured:
                chain.evaluate(values, late)
            _unload(values[:, :, None], program.outputs, job.outputs)


def _unload(source: Array, nodes: Array, target: Array) -> None:
    # One layout means one compiled kernel.
    contiguous = target if target.flags.c_contiguous else np.empty(target.shape)
    if not chain.unload(source, nodes, contiguous):
        raise NotFinite(int(np.argmin(np.isfinite(contiguous).all(axis=(0, 2, 3)))))
    if contiguous is not target:
        target[...] = contiguous
