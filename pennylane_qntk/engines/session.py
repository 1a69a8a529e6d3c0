"""What one run of a transform shares between its jobs."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from pennylane_qntk.engines.options import Options

DEFAULT_EXECUTIONS = 100_000_000


class Ledger:
    """What a run has measured and spent so far.

    Attributes:
        calibrations: The counts of each readout calibration.
        priced: The calibrations that a plan has counted.
        history: A digest of all remote work, so that equal jobs of one run have different keys.
        call: The function and arguments that began the run, which tell it from others with equal jobs.
        planned: The most executions that the run has announced.
        records: The run's record of remote jobs in each folder.
        job_is_open: Whether a job has started and given no result.
        on_success: Called when the whole run has finished, to retire its records.
    """

    def __init__(self) -> None:
        self.calibrations: dict[Hashable, Any] = {}
        self.priced: set[Hashable] = set()
        self.executions, self.planned, self.history = 0, 0, ""
        self.call: Any = None
        self.records: dict[Hashable, Any] = {}
        self.job_is_open = False
        self.on_success: list[Callable[[], None]] = []

    def close(self, succeeded: bool) -> None:
        """End the run. Unless it `succeeded`, its records stay for the same call to resume."""
        try:
            while succeeded and self.on_success:
                self.on_success.pop()()
        finally:
            self.executions, self.planned, self.history = 0, 0, ""
            self.on_success.clear()
            while self.records:
                self.records.popitem()[1].release()


_shared: ContextVar[Ledger | None] = ContextVar("shared_ledger", default=None)


@contextlib.contextmanager
def shared_run() -> Iterator[Ledger]:
    """Make one run of all the jobs whose sessions are not open, such as those of a module's layers."""
    outer = _shared.get()
    ledger = outer or Ledger()
    token, succeeded = _shared.set(ledger), False
    try:
        yield ledger
        succeeded = True
    finally:
        _shared.reset(token)
        if outer is None:
            ledger.close(succeeded)


def job_has_failed() -> bool:
    """Whether an error in a `shared_run` came from a job, so that trying another way would pay twice."""
    ledger = _shared.get()
    return ledger is not None and ledger.job_is_open


class _ThreadState(threading.local):
    """A session's present run. Threads that share a session, as under ``jit``, each have their own."""

    def __init__(self, root: np.random.Generator | None) -> None:
        self.ledger, self.depth, self.root = Ledger(), 0, root
        self.random: np.random.Generator | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.root,)


class Session:
    """The random stream and the `Ledger` of one circuit on `device`.

    A ``with`` block marks a run. Outside one, and outside a `shared_run`, each job is a run of its own.
    """

    def __init__(
        self, options: Options, random: np.random.Generator | None = None, device: Any = None
    ) -> None:
        self.options, self.device = options, device
        self._state = _ThreadState(random)

    @property
    def ledger(self) -> Ledger:
        state = self._state
        return state.ledger if state.depth else _shared.get() or state.ledger

    @property
    def root(self) -> np.random.Generator:
        state = self._state
        if state.root is None:
            state.root = np.random.default_rng(self.options.seed)
        return state.root

    @property
    def random(self) -> np.random.Generator:
        """The present job's stream."""
        state = self._state
        if state.random is None:
            state.random = self.job_stream(self.root)
        return state.random

    @contextlib.contextmanager
    def job(self, executions: int, is_remote: bool) -> Iterator[None]:
        """Mark one batch of circuits, if the budget allows it."""
        ledger = self.ledger
        ledger.job_is_open = True
        try:
            self.require_budget(executions, is_remote)
            self._state.random = self.job_stream(self.root)
            yield
            ledger.job_is_open = False
            ledger.executions += executions
        finally:
            if not self._state.depth and _shared.get() is None:
                ledger.close(succeeded=not ledger.job_is_open)

    @staticmethod
    def job_stream(root: np.random.Generator) -> np.random.Generator:
        """Each job takes one number from `root`, so its shots are the same wherever it runs."""
        return np.random.default_rng(root.integers(2**63))

    def __enter__(self) -> Ledger:
        state = self._state
        if not state.depth:
            state.ledger, state.root, state.random = Ledger(), None, None
        state.depth += 1
        return state.ledger

    def __exit__(self, error: type | None, *_: object) -> None:
        state = self._state
        state.depth -= 1
        if not state.depth:
            ledger, state.ledger = state.ledger, Ledger()
            ledger.close(succeeded=error is None)

    def require_budget(self, executions: int, is_remote: bool) -> None:
        """Refuse to spend this many more shots if the run would then exceed its budget."""
        limit = self.options.max_executions or (DEFAULT_EXECUTIONS if is_remote else None)
        ledger = self.ledger
        total = ledger.executions + executions
        if limit and total > limit:
            raise ValueError(
                f"This run needs {total:,} executions (circuits x shots), but "
                f"max_executions is {int(limit):,}. Use fewer samples, steps or shots, or raise it."
            )
        ledger.planned = max(ledger.planned, total)
