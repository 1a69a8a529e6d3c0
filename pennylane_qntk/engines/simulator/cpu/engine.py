"""The batched simulator of state vectors and density matrices, and how it spreads a batch over the cores."""

import copy
import functools
import math
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.chain_rule import ChainRule
from pennylane_qntk.engines.engine import Engine, Evaluation, counting_from
from pennylane_qntk.engines.simd.tiles import DUAL, LANES, PLAIN, add_to_nodes, allocate, read_nodes, reuse
from pennylane_qntk.engines.simulator.cpu.schedule import simulations
from pennylane_qntk.engines.simulator.cpu.sweep_loops import scratch_rows, sweep
from pennylane_qntk.engines.simulator.cpu.tables import MATRIX, Tables
from pennylane_qntk.engines.task import Cost, NotFinite, Request, Task
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.memory import slices
from pennylane_qntk.support.progress import Progress
from pennylane_qntk.support.threads import CORES, run_all, this_thread

# Rough, and used only to split work between threads.
_SECONDS_PER_AMPLITUDE = 2e-9
# Above this the tables themselves may be large, so the size is judged without them.
_LARGEST_LAID_OUT = 2**31
# One sample spread over a tile costs this share of a tile of eight, and less from this size on.
_SPREAD_SHARE = 0.2
_ALWAYS_SPREAD = 2**18
_SPREAD_SAMPLES = 2 * CORES
# The nodes of a thread's piece of work stay in cache, and it is short enough for the progress bar.
_PIECE_BYTES = 1 << 19
_PIECE_SECONDS = 0.1
# From here on a piece could delay Ctrl-C, since its estimate may be several times too low.
_LONG_PIECE_SECONDS = 0.05
_CHUNK_SECONDS, _FEWEST_CHUNKS = 0.5, 16
# Waking a thread costs about this much.
_THREAD_SECONDS = 2e-4


class _Split(NamedTuple):
    """How many threads share a task, and how many directions and samples each piece of it has."""

    threads: int
    directions: int
    samples: int
    is_long: bool = False


class SimulatorEngine(Engine):
    """Simulates a tile of samples at a time, with adjoint derivatives. The memory of a cost is one thread's.

    `evaluate` skips the plain arrays of `run`: each thread takes its tiles through the chain rule and the
    circuits together, while they are in cache.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.chain_rule = program, ChainRule(program, reuses_memory=True)
        self._simulations = [each for c in program.circuits for each in simulations(c, program.one)]
        self._largest = max(self._simulations, key=lambda each: each.cone.amplitudes, default=None)
        self._begin(is_spread=False)

    def _begin(self, is_spread: bool) -> None:
        self._is_spread = is_spread
        self._laid_out: list[Tables] | None = None
        self._costs: dict[Request, Cost] = {}
        self._last_split: tuple[Any, _Split] = (None, _Split(1, 1, 1))

    def run(self, angles: Array, request: Request) -> Evaluation:
        return _Evaluation(self, angles)

    def circuit_cost(self, request: Request) -> Cost:
        if request not in self._costs:
            cone = self._largest and self._largest.cone
            qubits, amplitudes = (len(cone.wires), cone.amplitudes) if cone else (0, 0)
            if amplitudes > _LARGEST_LAID_OUT:
                rows = (2 + 2 * min(request.passes, 2)) * amplitudes // (LANES if self._is_spread else 1)
                work = float(min(amplitudes, 2**64))
            else:
                rows = max((scratch_rows(tables, request.passes) for tables in self._tables), default=0)
                work = sum(_work(tables, request.passes) for tables in self._tables)
            seconds = _SECONDS_PER_AMPLITUDE * work * (1 + 2 * request.dual) / LANES
            # The chain rule counts one sample, but a thread holds a whole tile.
            memory = rows * (DUAL if request.dual else PLAIN).itemsize
            memory += (LANES - 1) * self.chain_rule.sample_bytes(request)
            self._costs[request] = Cost(seconds, memory, qubits, len(self._simulations))
        return self._costs[request]

    def sample_cost(self, request: Request, samples: int) -> Cost:
        return Engine.sample_cost(self._spread if self._prefers_spread(samples) else self, request, samples)

    def cost(self, request: Request, samples: int, max_memory: int) -> Cost:
        cost = self.sample_cost(request, samples).times(samples)
        return cost._replace(memory=cost.memory * max(1, min(CORES, max_memory // cost.memory)))

    def batch_size(self, task: Task, max_memory: int) -> int:
        cost = self._cost_if_it_fits(task.request, len(task.data), max_memory)
        seconds = cost.seconds * task.direction_count
        return LANES * max(1, int(min(_CHUNK_SECONDS / seconds, len(task.data) / _FEWEST_CHUNKS) / LANES))

    def evaluate(self, task: Task, max_memory: int, progress: Progress, shares_machine: bool = False) -> None:
        request, directions, samples = task.request, task.direction_count, len(task.data)
        if self._prefers_spread(samples):
            return self._evaluate_spread(task, max_memory, progress, shares_machine)
        key = (request, directions, samples, max_memory, 1 if shares_machine else CORES)
        last_key, split = self._last_split
        if key != last_key:
            split = self._split(*key)
            self._last_split = key, split
        if split.directions >= directions and split.samples >= samples and not split.is_long:
            self.chain_rule.apply(task, request, lambda _: self)
            return progress.advance(directions * samples)

        def work(piece: tuple[slice, slice]) -> int:
            part = task.part(*piece)
            with counting_from(piece[1].start):
                self.chain_rule.apply(part, request, lambda _: self)
            return part.direction_count * len(part.data)

        along = slices(directions, split.directions)
        pieces = [(d, s) for s in slices(samples, split.samples) for d in along]
        run_all(work, pieces, split.threads, progress, split.is_long)

    def measure(self, values: Array) -> None:
        """Fill the nodes of the outcomes, as a `Sweep` does."""
        self.pull_back(values, np.empty((0, 0, 0, 0), values.dtype), True)

    def pull_back(self, values: Array, adjoints: Array, measure: bool) -> None:
        """Carry `adjoints` from outcomes to angles, as a `Sweep` does."""
        for tables in self._tables:
            scratch = reuse("states", (scratch_rows(tables, adjoints.shape[2]),), values.dtype)
            if not sweep(tables, values, adjoints, scratch, measure, this_thread.halt):
                raise CancelledError

    @property
    def _tables(self) -> list[Tables]:
        if self._laid_out is None:
            with alone_in_pennylane():
                self._laid_out = [simulation.tables(self._is_spread) for simulation in self._simulations]
        return self._laid_out

    def _prefers_spread(self, samples: int) -> bool:
        if self._is_spread or self._largest is None or not self._largest.can_spread:
            return False
        return samples * _SPREAD_SHARE < 1 or self._largest.cone.amplitudes >= _ALWAYS_SPREAD

    @functools.cached_property
    def _spread(self) -> "SimulatorEngine":
        """The same engine with one sample to a tile, which it takes repeated in all lanes."""
        twin = copy.copy(self)
        twin._begin(is_spread=True)
        return twin

    def _evaluate_spread(self, task: Task, max_memory: int, progress: Progress, shares_machine: bool) -> None:
        for samples in slices(len(task.data), _SPREAD_SAMPLES):
            chosen = np.arange(samples.start, samples.stop)
            repeated = task.part(slice(None), chosen.repeat(LANES))
            try:
                self._spread.evaluate(repeated, max_memory, Progress(0, False), shares_machine)
            except NotFinite as error:
                raise NotFinite(samples.start + error.args[0] // LANES) from None
            for result, in_all_lanes in zip(task.results, repeated.results, strict=True):
                if result is not None and in_all_lanes is not None:
                    result[:, chosen] = in_all_lanes[:, ::LANES]
            progress.advance(task.direction_count * len(chosen))

    def _split(self, request: Request, directions: int, samples: int, max_memory: int, cores: int) -> _Split:
        cost, tiles = self._cost_if_it_fits(request, samples, max_memory), -(-samples // LANES)
        worthwhile = int(cost.seconds * directions * tiles * LANES / _THREAD_SECONDS)
        threads = max(1, min(cores, max_memory // cost.memory, worthwhile))
        fitting = min(_PIECE_BYTES / self.chain_rule.sample_bytes(request), _PIECE_SECONDS / cost.seconds)
        pieces = threads * math.ceil(directions * tiles / max(1, int(fitting / LANES)) / threads)
        size = math.ceil(directions * tiles / pieces)
        is_long = size * LANES * cost.seconds > _LONG_PIECE_SECONDS
        return _Split(threads, max(1, size // tiles), min(size, tiles) * LANES, is_long)


class _Evaluation:
    """The simulator's sweeps, between plain arrays."""

    def __init__(self, engine: SimulatorEngine, angles: Array) -> None:
        self._engine, self._program = engine, engine.program
        self._angles, self._samples = angles, angles.shape[2]

    def outcomes(self) -> Array:
        self._engine.measure(values := self._as_nodes(self._angles, self._program.angle_nodes))
        return read_nodes(values, self._program.outcome_nodes, self._samples)

    def pull_back(self, cotangents: Array) -> Array:
        adjoints = self._as_nodes(cotangents, self._program.outcome_nodes)
        self._engine.pull_back(self._as_nodes(self._angles, self._program.angle_nodes), adjoints, False)
        return read_nodes(adjoints, self._program.angle_nodes, self._samples)

    def _as_nodes(self, plain: Array, nodes: Array) -> Array:
        tiles = -(-self._samples // LANES)
        shape = (plain.shape[1], tiles, *plain.shape[3:-1], self._program.arithmetic.nodes)
        rows = allocate(shape, DUAL if len(plain) > 1 else PLAIN)
        rows[...] = 0
        add_to_nodes(rows, nodes, plain)
        return rows


def _work(tables: Tables, backward_passes: int) -> float:
    """Estimate the updates of amplitudes in one sweep."""
    passes, operations, terms = tables.passes, tables.operations, tables.terms
    blocks = np.repeat(passes["rank"], passes["stop"] - passes["first"])
    entries = (operations["stop"] - operations["first"]) * (operations["kind"] == MATRIX)
    gates = (np.exp2(blocks + operations["rank"]) * np.maximum(entries / 8, 1)).sum()
    observables = (np.exp2(terms["rank"]) * (1 + (terms["stop"] - terms["first"]) / 4)).sum()
    forward = gates + tables.size / 2 + 4 * len(tables.factors)
    return float(forward * (1 + 3 * min(backward_passes, len(tables.outcomes))) + observables)
