"""Spreads tasks over the cores, and shows the progress of long work.

Plain threads run kernels that release the GIL. Numba's own parallel layers can abort under ``fork`` or
concurrent callers.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np
import pennylane as qp

from pennylane_qntk.arrays import Array
from pennylane_qntk.engines.cgroups import allowed_cores
from pennylane_qntk.forks import free_if_orphaned, in_forked_child

Task = TypeVar("Task")


def usable_cores() -> int:
    """Return ``NUMBA_NUM_THREADS`` if it is set, or else the cores that this process may keep busy."""
    cores = numba.config.NUMBA_NUM_THREADS  # follows the CPU affinity, but not a quota
    return int(cores if "NUMBA_NUM_THREADS" in os.environ else min(cores, allowed_cores()))


CORES = usable_cores()
_QUIET_SECONDS = 2.0
# A wait without a timeout misses an interrupt on Windows, or one that the system hands to another thread.
_WAKE_SECONDS = 0.1


class _ThisThread(threading.local):
    halt: Array = np.zeros(1, np.uint8)


# Long kernels return early once ``this_thread.halt[0]`` is set: nobody waits for their results any more.
this_thread = _ThisThread()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(CORES - 1, 1), "pennylane-qntk")


@functools.cache
def _main_thread_stand_in() -> ThreadPoolExecutor:
    """Apart from the pool, which other callers may keep busy."""
    return ThreadPoolExecutor(1, "pennylane-qntk-main")


def _forget_other_threads() -> None:
    """Drop the pools, and the queues in which vanished threads were recording PennyLane operators."""
    _pool.cache_clear()
    _main_thread_stand_in.cache_clear()
    locks = (qp.queuing.AnnotatedQueue._lock, qp.tape.QuantumTape._lock)
    orphaned = [lock for lock in locks if free_if_orphaned(lock)]
    queues = qp.QueuingManager._active_contexts
    queues[:] = [queue for queue in queues if queue._lock not in orphaned]


in_forked_child(_forget_other_threads)


class Progress:
    """A bar that appears at once (``show=True``), never (False), or when the work proves long (None)."""

    def __init__(self, total: int, show: bool | None, unit: str = "sample") -> None:
        self._total, self._unit = total, unit
        self._due = {True: 0.0, False: float("inf"), None: time.monotonic() + _QUIET_SECONDS}[show]
        self._bar: Any = None
        self.done = 0

    def __enter__(self) -> "Progress":
        self.advance(0)
        return self

    def advance(self, count: int) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self.done < self._total and time.monotonic() >= self._due:
            from tqdm.auto import tqdm  # slow to import, and most calls are short

            self._bar = tqdm(total=self._total, initial=self.done, unit=self._unit, desc="pennylane-qntk")

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def run_all(
    work: Callable[[Task], int],
    tasks: Sequence[Task],
    threads: int,
    progress: Progress,
    are_long: bool = False,
) -> None:
    """Do every task, on up to `threads` threads. `work` returns how much it did.

    This thread is one of them, unless it is the main one and the tasks `are_long`: Python answers Ctrl-C
    only there, and only between kernels.
    """
    works, waiting = [work], list(reversed(tasks))
    finished: list[int] = []
    halt = np.zeros(1, np.uint8)

    def report() -> None:
        while finished:
            progress.advance(finished.pop())

    def drain(after_each: Callable[[], None]) -> None:
        try:
            while True:
                try:
                    task = waiting.pop()
                except IndexError:
                    return
                finished.append(works[0](task))
                after_each()
        finally:
            waiting.clear()  # an error stops the other threads too

    def assist() -> None:
        this_thread.halt = halt
        drain(lambda: None)

    def wait_for(helper: Future[None]) -> None:
        while not helper.done():
            with contextlib.suppress(TimeoutError):
                helper.exception(_WAKE_SECONDS)
            report()
        helper.result()

    try:
        helpers = [_pool().submit(assist) for _ in range(min(threads, len(tasks)) - 1)]
        if are_long and threading.current_thread() is threading.main_thread():
            wait_for(_main_thread_stand_in().submit(assist))
        else:
            drain(report)
        for helper in helpers:
            if not helper.cancel():
                wait_for(helper)
    except BaseException:
        waiting.clear()
        halt[0] = 1
        raise
    report()
    works.clear()  # a cancelled helper stays in the pool's queue, and would keep the tasks' arrays alive
