"""Keeps compiled kernels on disk, and never loads one that is stale or damaged.

Numba's own cache checks only the file that defines a kernel, and runs whatever bytes it finds.
"""

import ast
import functools
import hashlib
import importlib.util
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba

from pennylane_qntk.support import compat
from pennylane_qntk.support.fallbacks import fall_back
from pennylane_qntk.support.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size
_COMPILER = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)


def source_digest(module: str) -> bytes:
    """Hash all the source from which a module's kernels can take a routine, a constant or a layout."""
    return hashlib.sha256(b"".join(_read(name)[0] for name in sorted(dependencies(module)))).digest()


def dependencies(module: str) -> set[str]:
    """Return a module's name, and those of its package that it imports, directly or through others."""
    reached, waiting = set(), {module}
    while waiting:
        reached.add(name := waiting.pop())
        waiting |= _read(name)[1] - reached
    return reached


@functools.cache
def _read(module: str) -> tuple[bytes, set[str]]:
    """Return the hash of a module's source, and the modules of its package that it imports."""
    path = _source_file(module)
    if path is None:
        raise ImportError(f"{module} has no source file, so its kernels cannot be cached. Reinstall it.")
    source, package = path.read_bytes(), module if path.stem == "__init__" else module.rpartition(".")[0]
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {origin, *(f"{origin}.{alias.name}" for alias in node.names)}
    root = module.partition(".")[0]
    imported = {name for name in names if name.partition(".")[0] == root and _source_file(name)}
    return hashlib.sha256(source).digest(), imported


def _source_file(module: str) -> Path | None:
    """Find a module without importing it. A name that is not a module has no file."""
    root, *parts = module.split(".")
    stem = Path(sys.modules[root].__path__[0], *parts)
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)


class KernelCache(compat.NumbaNullCache):
    """One file for each signature and CPU: a checksum, the digest of the sources, and the compiled code.

    There is no index, so processes that compile at the same time cannot mix up their entries.
    """

    def __init__(self, function: Callable[..., Any], sources: bytes) -> None:
        self._function, self._sources = function, sources

    @functools.cached_property
    def _storage(self) -> Any:
        """Numba's choice of a folder and its format for compiled code, or None without a writable folder."""
        try:
            return compat.NumbaCacheStorage(self._function)
        except RuntimeError as error:
            self._compiles_again(str(error))
            return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if self._storage is None:
            return None
        path = self._path(signature, context.codegen())
        try:
            stored = path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            return self._compiles_again(f"its cache cannot be read: {error}")
        checksum, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if checksum != _checksum(path, content):
            return self._compiles_again(f"{path} is damaged")
        if not content.startswith(self._sources):
            return None
        return self._storage.rebuild(context, pickle.loads(content.removeprefix(self._sources)))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._storage is None or not self._storage.check_cachable(compiled):
            return
        path = self._path(signature, compiled.codegen)
        content = self._sources + compat.numba_dumps(self._storage.reduce(compiled))
        try:
            self._storage.locator.ensure_cache_path()
            with replacing(path) as file:
                file.write(_checksum(path, content) + content)
        except OSError as error:
            self._compiles_again(f"{path} cannot be written: {error}")

    def _path(self, signature: Any, codegen: Any) -> Path:
        variant = hashlib.sha256(repr(([*map(str, signature)], codegen.magic_tuple(), _COMPILER)).encode())
        name = f"{self._function.__module__}.{self._function.__name__}-{variant.hexdigest()[:24]}.nbc"
        return Path(self._storage.locator.get_cache_path(), name)

    def _compiles_again(self, reason: str) -> None:
        fall_back(f"{self._function.__name__} is compiled again", reason)


def _checksum(path: Path, content: bytes) -> bytes:
    # The name counts too, so that one kernel's file cannot pass for another's.
    return hashlib.sha256(path.name.encode() + content).digest()
