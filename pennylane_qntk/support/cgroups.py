"""The memory and cores that a container or a scheduler allows this process, from Linux control groups."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNLIMITED = ("max", "-1")


def allowed_bytes(root: Path = Path("/")) -> float:
    """Return the tightest memory limit, or infinity. `root` holds ``proc`` and ``sys``."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [word for group in _groups(root, "memory") for name in names for word in _words(group / name)]
    return min((int(limit) for limit in limits if limit not in _UNLIMITED), default=math.inf)


def allowed_cores(root: Path = Path("/")) -> float:
    """Return the tightest CPU quota, rounded up to whole cores, or infinity."""
    cores = math.inf
    for group in _groups(root, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota not in _UNLIMITED:
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it, whose limits bind too.

    A container may see its own group at the top, under none of the names that lead to it.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 lists none
            group = PurePosixPath(name.lstrip("/"))
            for mount in {controllers, controller} if controllers else {""}:
                yield from (root / "sys/fs/cgroup" / mount / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:  # another version, another system, or a sandbox: no limit is known
        return ""
