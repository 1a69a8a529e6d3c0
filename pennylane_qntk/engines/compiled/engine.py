"""The batched simulator of state vectors and density matrices."""

import copy
from concurrent.futures import CancelledError

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.base import Cost, Request
from pennylane_qntk.engines.compiled.lowering import is_native, is_native_or_channel
from pennylane_qntk.engines.compiled.schedule import simulations
from pennylane_qntk.engines.compiled.sweep_kernels import scratch_rows, sweep
from pennylane_qntk.engines.compiled.tables import MATRIX, Tables
from pennylane_qntk.engines.tiles import DUAL, LANES, PLAIN, reuse
from pennylane_qntk.engines.workers import this_thread

TARGET = Target(is_native, defers=True)
NOISY_TARGET = Target(is_native_or_channel, defers=True)

# Rough, and used only to split work between threads.
_SECONDS_PER_AMPLITUDE = 2e-9
# Above this the tables themselves may be large, so the size is judged without them.
_LARGEST_LAID_OUT = 2**31
# One sample spread over a tile costs this share of a tile of eight, and less from this size on.
_SPREAD_SHARE = 0.2
_ALWAYS_SPREAD = 2**18


class CompiledEngine:
    is_simulator, is_exact, is_remote = True, True, False

    def __init__(self, program: Program) -> None:
        self._simulations = [own for circuit in program.circuits for own in simulations(circuit, program.one)]
        self._largest = max(
            self._simulations, key=lambda simulation: simulation.cone.amplitudes, default=None
        )
        self._is_spread = False
        self._laid_out: list[Tables] | None = None
        self._costs: dict[Request, Cost] = {}

    def prefers_spread(self, samples: int) -> bool:
        if self._is_spread or self._largest is None or not self._largest.can_spread:
            return False
        return samples * _SPREAD_SHARE < 1 or self._largest.cone.amplitudes >= _ALWAYS_SPREAD

    def spread(self) -> "CompiledEngine":
        twin = copy.copy(self)
        twin._is_spread, twin._laid_out, twin._costs = True, None, {}
        return twin

    @property
    def _tables(self) -> list[Tables]:
        if self._laid_out is None:
            with alone_in_pennylane():
                self._laid_out = [simulation.tables(self._is_spread) for simulation in self._simulations]
        return self._laid_out

    def cost(self, request: Request) -> Cost:
        if request not in self._costs:
            qubits, amplitudes = (
                (len(self._largest.cone.wires), self._largest.cone.amplitudes) if self._largest else (0, 0)
            )
            if amplitudes > _LARGEST_LAID_OUT:
                rows = (2 + 2 * min(request.passes, 2)) * amplitudes // (LANES if self._is_spread else 1)
                work = float(min(amplitudes, 2**64))
            else:
                rows = max((scratch_rows(tables, request.passes) for tables in self._tables), default=0)
                work = sum(_work(tables, request.passes) for tables in self._tables)
            seconds = _SECONDS_PER_AMPLITUDE * work * (1 + 2 * request.dual) / LANES
            memory = rows * (DUAL if request.dual else PLAIN).itemsize
            self._costs[request] = Cost(seconds, memory, qubits, len(self._simulations))
        return self._costs[request]

    def jobs(self, request: Request, samples: int) -> int:
        return 0

    def start(self, values: Array, samples: int, request: Request) -> "CompiledEngine":
        return self

    def measure(self, values: Array) -> None:
        self.pull_back(values, np.empty((0, 0, 0, 0), values.dtype), True)

    def pull_back(self, values: Array, adjoints: Array, measure: bool) -> None:
        for tables in self._tables:
            scratch = reuse("states", (scratch_rows(tables, adjoints.shape[2]),), values.dtype)
            if not sweep(tables, values, adjoints, scratch, measure, this_thread.halt):
                raise CancelledError


def _work(tables: Tables, backward_passes: int) -> float:
    """Estimate the updates of amplitudes in one sweep."""
    passes, operations, terms = tables.passes, tables.operations, tables.terms
    blocks = np.repeat(passes["rank"], passes["stop"] - passes["first"])
    entries = (operations["stop"] - operations["first"]) * (operations["kind"] == MATRIX)
    gates = (np.exp2(blocks + operations["rank"]) * np.maximum(entries / 8, 1)).sum()
    observables = (np.exp2(terms["rank"]) * (1 + (terms["stop"] - terms["first"]) / 4)).sum()
    forward = gates + tables.size / 2 + 4 * len(tables.factors)
    return float(forward * (1 + 3 * min(backward_passes, len(tables.outcomes))) + observables)
