"""What every engine is: gate angles for a batch go in, and outcomes and their derivatives come out."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.chain_rule import ChainRule
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.simd.tiles import add_to_nodes, read_nodes
from pennylane_qntk.engines.task import Cost, NotFinite, Request, Task
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.memory import require, slices
from pennylane_qntk.support.progress import Progress

_BATCH_SECONDS = 2.0


class Evaluation(Protocol):
    """A program's circuits at the angles of one batch.

    Every array begins with the axes ``[part, copy, sample]``. Part 0 holds values. For a dual `Request`,
    part 1 holds their derivatives along a direction, and there is one copy for each direction.
    """

    def outcomes(self) -> Array:
        """Return ``[part, copy, sample, outcome]``, in the order of `Program.outcome_nodes`."""

    def pull_back(self, cotangents: Array) -> Array:
        """Turn cotangents ``[part, copy, sample, pass, outcome]`` into gradients ``[..., pass, angle]``."""


class Engine(abc.ABC):
    """Runs the circuits of one program. A subclass implements `run` and `circuit_cost`.

    Its constructor raises `Unsupported` to pass a program on to the next `EngineCandidate`. So may `run` for
    angles that it cannot take, unless the engine is remote.

    Attributes:
        is_exact: Whether the outcomes are free of shot noise.
        is_remote: Whether shots may cost money, so that the default budget applies.
    """

    is_exact, is_remote = True, False

    def __init__(self, program: Program) -> None:
        self.program, self.chain_rule = program, ChainRule(program)

    @abc.abstractmethod
    def run(self, angles: Array, request: Request) -> Evaluation:
        """Run the circuits at ``angles[part, copy, sample, angle]``, ordered as `Program.angle_nodes`."""

    @abc.abstractmethod
    def circuit_cost(self, request: Request) -> Cost:
        """Return the price of `run` for one sample."""

    def batch_jobs(self, request: Request, samples: int) -> int:
        """Count the jobs that one `run` submits."""
        return 0

    def sample_cost(self, request: Request, samples: int) -> Cost:
        """Return the price of one sample in a batch of `samples`, with its chain rule."""
        cost, rule = self.circuit_cost(request), self.chain_rule
        seconds, memory = cost.seconds + rule.seconds(request), cost.memory + rule.sample_bytes(request)
        return cost._replace(seconds=seconds, memory=memory)

    def cost(self, request: Request, samples: int, max_memory: int) -> Cost:
        """Return the price of `evaluate` for a batch of `samples`, even if that would not fit."""
        each = self.sample_cost(request, samples)
        step = _fitting_samples(each, max_memory)
        whole, rest = divmod(samples, step)
        # The first batch may carry a calibration, which the others do not repeat.
        batches = [(min(whole, 1), step), (whole - 1, step), (min(rest, 1), rest)]
        jobs = sum(times * self.batch_jobs(request, size) for times, size in batches if times > 0)
        return each.times(samples)._replace(jobs=jobs)

    def batch_size(self, task: Task, max_memory: int) -> int:
        """Return how many samples of `task` to run at a time, here or in another process."""
        return _fitting_samples(self._cost_if_it_fits(task.request, len(task.data), max_memory), max_memory)

    def evaluate(self, task: Task, max_memory: int, progress: Progress, shares_machine: bool = False) -> None:
        """Fill the results of `task`. With `shares_machine`, other workers are using the other cores."""
        for samples in slices(len(task.data), self.batch_size(task, max_memory)):
            part = task.part(slice(None), samples)
            with counting_from(samples.start):
                self.chain_rule.apply(part, task.request, functools.partial(_AngleSweep, self, part))
            progress.advance(part.direction_count * len(part.data))

    def _cost_if_it_fits(self, request: Request, samples: int, max_memory: int) -> Cost:
        cost = self.sample_cost(request, samples)
        fix = "Use fewer qubits, or local observables and less depth so that each one's light cone is narrow"
        require(cost.memory, max_memory, f"Running this circuit on {cost.qubits} qubits", fix)
        return cost


class EngineCandidate(NamedTuple):
    """An engine that suits a device, with what it can do. It may still turn down the circuit.

    Attributes:
        name: What a `Plan` calls it, and `reason` why it is used.
        build: Makes the `Engine` for a program.
        target: The operators that it takes. All others are decomposed.
        uses_shifts: Whether it runs the device's circuits again for each angle, and so finds a whole Jacobian
            or Hessian for the price of one product with it. Otherwise each product costs one pass.
        gives_states: Whether it can return a whole state.
    """

    name: str
    reason: str
    build: Callable[[Program], Engine]
    target: Target
    uses_shifts: bool = False
    gives_states: bool = False


# Returns a candidate for a source, or why there is none. It gets the reason that the offers before it gave.
Offer = Callable[[Source, RunContext, str], EngineCandidate | str]


@contextlib.contextmanager
def counting_from(first_sample: int) -> Iterator[None]:
    """Make a `NotFinite` from a part of a batch name its sample in the whole."""
    try:
        yield
    except NotFinite as error:
        raise NotFinite(first_sample + error.args[0]) from None


def _fitting_samples(cost: Cost, max_memory: int) -> int:
    return max(1, int(min(max_memory // cost.memory, _BATCH_SECONDS / cost.seconds)))


class _AngleSweep:
    """Joins the chain rule's nodes to `Engine.run`, which sees plain arrays of angles."""

    def __init__(self, engine: Engine, task: Task, values: Array) -> None:
        self._program, self._samples = engine.program, len(task.data)
        angles = read_nodes(values, self._program.angle_nodes, self._samples)
        if not (is_finite := np.isfinite(angles[0, 0]).all(axis=1)).all():
            raise NotFinite(int(is_finite.argmin()))
        self._evaluation = engine.run(angles, task.request)

    def measure(self, values: Array) -> None:
        add_to_nodes(values, self._program.outcome_nodes, self._evaluation.outcomes())

    def pull_back(self, values: Array, adjoints: Array, measure: bool) -> None:
        if measure:
            self.measure(values)
        cotangents = read_nodes(adjoints, self._program.outcome_nodes, self._samples)
        add_to_nodes(adjoints, self._program.angle_nodes, self._evaluation.pull_back(cotangents))
