"""The record on disk of a remote run, from which the same call resumes."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from pennylane_qntk.support.files import replacing

FORMAT, VERSION = "pennylane-qntk record", 1


def default_folder() -> Path:
    return Path(platformdirs.user_data_dir("pennylane-qntk")) / "jobs"


def digest(content: Any) -> str:
    """Return a name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class JobRecord:
    """One run's JSON entries in a folder, each named by the digest of what it answers and by its owner.

    A file for each entry lets a write be atomic and small, and lets runs share the folder. Until `claim`
    gives it an owner, a record stands for the entries that name none, which the format also allows.
    """

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder = (default_folder() if folder is None else Path(folder).expanduser()).absolute()
        self._used: dict[str, None] = {}
        self._owner = ""  # the part of a file's name between its key and ".json"
        self._lock: filelock.BaseFileLock | None = None

    def claim(self, first_key: str, call: str) -> None:
        """Take over an abandoned run of `call` that began with the entry `first_key`, or begin a new run.

        A run holds a lock until `release` or the end of its process, so a live one is never taken over.
        """
        prefix = f".{call[:16]}-"
        with self._writing():
            for owner in self._owners(first_key):
                if (not owner or owner.startswith(prefix)) and self._acquire(first_key, owner):
                    if self._path(first_key).exists():  # it may have finished since it was listed
                        return
                    self.release()
            self._acquire(first_key, prefix + uuid.uuid4().hex[:16])

    def release(self) -> None:
        """Let another run take over whatever entries are left."""
        lock, self._lock = self._lock, None
        if lock is not None:
            try:
                if os.name != "nt":  # there an open file cannot be deleted, and filelock does it afterwards
                    Path(lock.lock_file).unlink(missing_ok=True)
            finally:
                lock.release()

    def read(self, key: str) -> Any:
        """Return an entry's content, or None if there is no such entry."""
        content = self._read(key, self._path(key))
        if content is not None:
            self._used[key] = None
        return content

    def read_from_all_runs(self, key: str) -> Iterator[Any]:
        """Yield the content of this entry in each run that has it, without taking it over."""
        contents = (self._read(key, self.folder / f"{key}{owner}.json") for owner in self._owners(key))
        return (content for content in contents if content is not None)

    def _owners(self, key: str) -> list[str]:
        return sorted(path.stem.removeprefix(key) for path in self.folder.glob(f"{key}*.json"))

    def _acquire(self, first_key: str, owner: str) -> bool:
        lock = filelock.FileLock(self.folder / f".{first_key}{owner}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        self._lock, self._owner = lock, owner
        return True

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise OSError(
                f"Cannot record jobs in {self.folder} ({error}). Set checkpoint= to a folder that you can "
                "write to."
            ) from error

    @staticmethod
    def _read(key: str, path: Path) -> Any:
        try:
            entry = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise _damaged(path, "it is not JSON") from error
        if not isinstance(entry, dict) or entry.get("format") != FORMAT:
            raise _damaged(path, "it is not a record of jobs")
        if entry.get("version") != VERSION:
            raise ValueError(
                f"The record {path} has version {entry.get('version')!r}, but this pennylane-qntk reads "
                f"version {VERSION}. Upgrade pennylane-qntk to resume it, or set checkpoint= to another "
                "folder to start afresh."
            )
        if entry.get("checksum") != digest([key, entry.get("content")]):
            raise _damaged(path, "its checksum does not match")
        return entry["content"]

    def write(self, key: str, content: Any) -> None:
        entry = {"format": FORMAT, "version": VERSION, "checksum": digest([key, content]), "content": content}
        with self._writing(), replacing(self._path(key), 0o600) as file:
            file.write(json.dumps(entry).encode())
        self._used[key] = None

    def retire(self) -> None:
        """Delete the entries that this run read or wrote."""
        while self._used:
            # Last first: if this is cut short, what remains is still the start of the run.
            self._path(self._used.popitem()[0]).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{self._owner}.json"


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"The record {path} is damaged: {reason}. It was left as it is, and no job was submitted in its "
        "place. Restore the file, or delete it to run that part again."
    )
