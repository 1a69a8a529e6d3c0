"""Spreads work over the cores.

Plain threads run kernels that release the GIL. Numba's own parallel layers can abort under ``fork`` or
concurrent callers.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numba
import numpy as np

from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.cgroups import allowed_cores
from pennylane_qntk.support.forks import free_if_orphaned, in_forked_child
from pennylane_qntk.support.progress import Progress

Piece = TypeVar("Piece")


def usable_cores() -> int:
    """Return ``NUMBA_NUM_THREADS`` if it is set, or else the cores that this process may keep busy."""
    cores = numba.config.NUMBA_NUM_THREADS  # follows the CPU affinity, but not a quota
    return int(cores if "NUMBA_NUM_THREADS" in os.environ else min(cores, allowed_cores()))


CORES = usable_cores()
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
    """Return the thread that works in place of the main one. Other callers may keep the pool busy."""
    return ThreadPoolExecutor(1, "pennylane-qntk-main")


def _forget_other_threads() -> None:
    """Drop the pools, and the queues in which vanished threads were recording PennyLane operators."""
    _pool.cache_clear()
    _main_thread_stand_in.cache_clear()
    compat.drop_orphaned_queues(free_if_orphaned)


in_forked_child(_forget_other_threads)


def run_all(
    work: Callable[[Piece], int],
    tasks: Sequence[Piece],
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
