"""Refuses work that cannot fit, before anything is allocated."""

import functools

import psutil

from pennylane_qntk.engines.cgroups import allowed_bytes


class TooLarge(MemoryError, ValueError):
    """The job needs more memory than `max_memory` allows."""


@functools.cache
def default_limit() -> int:
    """Half of the machine's memory, or of what its container or scheduler allows if that is less."""
    return int(min(psutil.virtual_memory().total, allowed_bytes()) // 2)


def require(needed: int, limit: int, what: str, fix: str) -> None:
    if needed > limit:
        raise TooLarge(
            f"{what} needs {readable(needed)}, but max_memory is {readable(limit)}. "
            f"{fix}, or raise max_memory."
        )


def readable(size: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = max(int(size).bit_length() - 1, 0) // 10
    return (
        f"{size / 1024**power:.4g} {units[power]}" if power < len(units) else f"2^{size.bit_length() - 1} B"
    )
