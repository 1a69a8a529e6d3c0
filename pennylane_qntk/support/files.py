"""Writing a file so that a crash leaves either the old one or all of the new one."""

import contextlib
import hashlib
import os
import platform
import re
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

_DRAFT = re.compile(r"\.(?:(?P<machine>[0-9a-f]{16})-(?P<process>\d{1,9})-)?[0-9a-f]{32}\.draft")
# Whether a writer on another machine lives cannot be asked, but none pauses for this long.
_ABANDONED_SECONDS = 7 * 24 * 3600


@contextlib.contextmanager
def replacing(path: Path, permissions: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a draft that takes the place of `path` if the block succeeds.

    A new file gets `permissions` less the umask. A file that is replaced keeps its permissions and group.
    Drafts that killed writers left in the folder are removed.
    """
    old = path.stat() if path.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):
        error = IsADirectoryError if stat.S_ISDIR(old.st_mode) else OSError
        raise error(f"{path} is not a regular file, so it cannot be replaced. Choose another path.")
    machine = _machine()
    _remove_abandoned_drafts(path.parent, machine)
    draft = path.with_name(f".{machine}-{os.getpid()}-{uuid.uuid4().hex}.draft")
    mode = permissions if old is None else 0o600
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old is not None:
                _copy_access(old, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, draft: Path) -> None:
    new, mode = draft.stat(), stat.S_IMODE(old.st_mode)
    if new.st_gid != old.st_gid:
        try:
            os.chown(draft, -1, old.st_gid)
        except PermissionError:  # the writer's own group must not gain the old group's rights
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(new.st_mode) != mode:  # file systems without permissions refuse any change
        draft.chmod(mode)


def _machine() -> str:
    """Name the place in which process ids mean what they mean here: this boot of this host or container."""
    namespace = Path(os.path.realpath("/proc/self/ns/pid")).name
    return hashlib.sha256(repr((platform.node(), psutil.boot_time(), namespace)).encode()).hexdigest()[:16]


def _remove_abandoned_drafts(folder: Path, machine: str) -> None:
    for draft in folder.glob(".*.draft"):
        if writer := _DRAFT.fullmatch(draft.name):
            # Another process may remove it first, and another user's may not be ours to remove.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if writer["machine"] == machine:
                    is_abandoned = not psutil.pid_exists(int(writer["process"]))
                else:
                    is_abandoned = time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
                if is_abandoned:
                    draft.unlink()
