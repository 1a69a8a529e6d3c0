"""Keeps BLAS threads from spinning on the cores that the simulator needs next."""

import contextlib
import functools
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.forks import fork_safe_lock

# BLAS leaves smaller products on one thread anyway; larger ones repay the spinning that follows.
_LIMITED_MULTIPLICATIONS = range(50_000, 2_000_000_000)

_lock = fork_safe_lock()


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def quiet_blas(multiplications: int) -> Iterator[None]:
    """Run linear algebra of about this size on one thread, then restore the user's setting."""
    if multiplications not in _LIMITED_MULTIPLICATIONS:
        yield
        return
    # The limit is process-wide, so overlapping callers would restore each other's value.
    with _lock, _controller().limit(limits=1):
        yield


def inner_products(left: Array, right: Array) -> Array:
    """Return ``left @ right.T``."""
    multiplications = left.size * len(right)
    if multiplications not in _LIMITED_MULTIPLICATIONS:  # an idle context costs more than a small product
        return left @ right.T
    with quiet_blas(multiplications):
        return left @ right.T


def stacked_products(left: Array, right: Array) -> Array:
    """Return ``left @ right.T`` for each matrix of two stacks."""
    with quiet_blas(left[0].size * right.shape[-2]):
        return left @ right.swapaxes(-1, -2)
