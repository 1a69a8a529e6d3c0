"""Refuses work that cannot fit before anything is allocated, and cuts other work into parts that do."""

import functools

import psutil

from pennylane_qntk.support.cgroups import allowed_bytes


class TooLarge(MemoryError, ValueError):
    """The job needs more memory than `max_memory` allows."""


@functools.cache
def default_limit() -> int:
    """Half of the machine's memory, or of what its container or scheduler allows if that is less."""
    return int(min(psutil.virtual_memory().total, allowed_bytes()) // 2)


def require(needed: int, limit: int, what: str, fix: str = "Pass fewer samples") -> None:
    """Raise `TooLarge` if the bytes `needed` for `what` exceed `limit`."""
    if needed > limit:
        raise TooLarge(
            f"{what} needs {readable(needed)}, but max_memory is {readable(limit)}. "
            f"{fix}, or raise max_memory."
        )


def slices(count: int, step: float) -> list[slice]:
    """Cut `count` items into consecutive parts of at most `step`, and at least one."""
    step = max(1, int(step))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def chunks(count: int, bytes_each: int, limit: int, most_bytes: int = 1 << 26) -> list[slice]:
    """Cut `count` items into parts that take a quarter of `limit`, or `most_bytes` if that is less."""
    return slices(count, min(most_bytes, limit // 4) // max(bytes_each, 1))


def readable(size: int) -> str:
    """Return a number of bytes as text, such as ``1.5 GiB``."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = max(int(size).bit_length() - 1, 0) // 10
    if power >= len(units):
        return f"2^{size.bit_length() - 1} B"
    return f"{size / 1024**power:.4g} {units[power]}"
