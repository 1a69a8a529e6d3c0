"""A run: the budget, calibrations, records and random stream that all the jobs of one call share."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.engines.options import Options

DEFAULT_EXECUTIONS = 100_000_000


class Run:
    """What one call has measured and spent so far. A ``with`` block makes it the current run.

    Attributes:
        calibrations: The counts of each readout calibration.
        priced: The calibrations that a plan has counted.
        executions: The circuits times shots that have been spent, and `planned` the most that were announced.
        history: A digest of all remote work, so that equal jobs of one run have different keys.
        call: The function and arguments that began the run, which tell it from others with equal jobs.
        records: The run's record of remote jobs in each folder.
        job_is_open: Whether a job has started and given no result.
        on_success: Called when the whole run has finished, to retire its records.
        roots: For each seed, the stream that seeds each job's. `job_stream` is that of the present job.
        pays_for_layers: Whether a module is being evaluated for it.
    """

    executions, planned, history, job_is_open = 0, 0, "", False
    call: Any = None
    pays_for_layers = False
    job_stream: np.random.Generator | None = None

    def __init__(self, calibrations: dict[Hashable, Any] | None = None) -> None:
        self.calibrations = {} if calibrations is None else calibrations
        self.roots: dict[int | None, np.random.Generator] = {}
        self.priced: set[Hashable] = set()
        self.records: dict[Hashable, Any] = {}
        self.on_success: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        _open.set((*_open.get(), self))

    def __exit__(self, error: type | None, *_: object) -> None:
        """End the run. After an error its records stay, for the same call to resume."""
        _open.set(_open.get()[:-1])
        try:
            while self.on_success and error is None:
                self.on_success.pop()()
        finally:
            self.executions, self.planned, self.history, self.call, self.on_success = 0, 0, "", None, []
            while self.records:
                self.records.popitem()[1].release()

    def unless_one_is_open(self) -> contextlib.AbstractContextManager[None]:
        """Return this run, or nothing to open if there is a current one."""
        return _JOINED if _open.get() else self


class LayerRun(Run):
    """The run of one pass of a layer. It joins its module's, but not that of a verb whose loss calls it."""

    def unless_one_is_open(self) -> contextlib.AbstractContextManager[None]:
        return _JOINED if current_run().pays_for_layers else self


_open: ContextVar[tuple[Run, ...]] = ContextVar("open_runs", default=())
_JOINED = contextlib.nullcontext()


def current_run() -> Run:
    """Return the run that was opened last in this thread, or an empty one."""
    return runs[-1] if (runs := _open.get()) else Run()


@contextlib.contextmanager
def paying_for_layers() -> Iterator[None]:
    """Make the layers that run in this block a part of the current run."""
    run = current_run()
    before, run.pays_for_layers = run.pays_for_layers, True
    try:
        yield
    finally:
        run.pays_for_layers = before


class RunContext(NamedTuple):
    """The `options` and `device` with which one circuit takes part in the current run.

    A layer gives the `root` of its random streams, since its calls must not repeat each other's shots.
    """

    options: Options
    device: Any = None
    root: np.random.Generator | None = None

    def root_stream(self, device_stream: np.random.Generator | None = None) -> np.random.Generator:
        """Return the stream that seeds each job, by the rule of `stream`."""
        if self.options.seed is None and device_stream is not None:
            return device_stream
        if self.root is not None or isinstance(self.options.seed, np.random.Generator):
            return np.random.default_rng(self.root or self.options.seed)
        roots, seed = current_run().roots, self.options.seed
        return roots.get(seed) or roots.setdefault(seed, np.random.default_rng(seed))

    def stream(self, device_stream: np.random.Generator | None = None) -> np.random.Generator:
        """Return the stream for shots: from ``seed=`` if given, else the device's own, else a fresh one."""
        if self.options.seed is None and device_stream is not None:
            return device_stream
        run = current_run()
        run.job_stream = run.job_stream or next_job_stream(self.root_stream())
        return run.job_stream

    @contextlib.contextmanager
    def job(self, executions: int, is_remote: bool) -> Iterator[None]:
        """Mark one batch of circuits, if the budget allows it."""
        run = current_run()
        run.job_is_open = True
        self.require_budget(executions, is_remote)
        run.job_stream = next_job_stream(self.root_stream())
        yield
        run.job_is_open, run.executions = False, run.executions + executions

    def require_budget(self, executions: int, is_remote: bool) -> None:
        """Refuse to spend this many more shots if the run would then exceed its budget."""
        limit, run = self.options.max_executions or (DEFAULT_EXECUTIONS if is_remote else None), current_run()
        total = run.executions + executions
        if limit and total > limit:
            raise ValueError(
                f"This run needs {total:,} executions (circuits x shots), but "
                f"max_executions is {int(limit):,}. Use fewer samples, steps or shots, or raise it."
            )
        run.planned = max(run.planned, total)


def next_job_stream(root: np.random.Generator) -> np.random.Generator:
    """Return a job's stream. It takes one number from `root`, so its shots are the same wherever it runs."""
    return np.random.default_rng(root.integers(2**63))
