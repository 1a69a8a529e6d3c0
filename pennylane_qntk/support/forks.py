"""Locks that a forked child can take, although the threads that held them have vanished there."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pennylane_qntk.support import compat

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> Any:
    """Return a reentrant lock that is free in a forked child, unless the forking thread holds it."""
    _locks.add(lock := threading.RLock())
    return lock


def free_if_orphaned(lock: Any) -> bool:
    """In a new child, free a reentrant lock that a vanished thread holds. Return whether one did."""
    if lock.acquire(blocking=False):
        lock.release()
        return False
    compat.reinitialise_lock(lock)
    return True


def in_forked_child(action: Callable[[], object]) -> None:
    """Run `action` in the child after every fork."""
    _register(after_in_child=action)


def delay_forks_while_held(lock: Any) -> None:
    """Make forks wait for a reentrant lock that guards work which a child could not use half done."""
    _register(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _register(**actions: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(**actions)


def _cached_property_locks() -> Iterator[Any]:
    """Yield the lock that each cached property of this package has, up to Python 3.11."""
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "pennylane_qntk"]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for member in (member for owner in classes for member in vars(owner).values()):
        if isinstance(member, functools.cached_property) and hasattr(member, "lock"):
            yield member.lock


def _free_orphaned_locks() -> None:
    for lock in (*_locks, *_cached_property_locks()):
        free_if_orphaned(lock)


in_forked_child(_free_orphaned_locks)
