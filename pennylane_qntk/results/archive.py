"""The file format: a zip of ``header.json`` and ``.npy`` arrays, without pickles."""

import collections
import json
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.support.arrays import Array, to_numpy
from pennylane_qntk.support.files import replacing

FORMAT, VERSION = "pennylane-qntk", 2
_HEADER = "header.json"
_CHUNK_BYTES = 1 << 20


def write(path: Path, kind: str, content: Any) -> None:
    """Replace `path` in one move, so that it holds either the old file or all of the new one."""
    arrays: list[Array] = []
    header = {"format": FORMAT, "version": VERSION, "kind": kind, "content": _encoded(content, arrays)}
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"The folder {path.parent} does not exist. Create it, or choose another path."
        )
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, allow_nan=False))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: Path) -> tuple[str, Any]:
    """Return the kind of result in a file, and its content."""
    with path.open("rb") as file:
        # The header's name follows the 30 bytes that open a zip, so even a truncated file is recognised.
        if file.read(30 + len(_HEADER))[30:] != _HEADER.encode():
            raise _foreign(path)
        archive = _checked(path, lambda: zipfile.ZipFile(file))
        if member := _checked(path, archive.testzip):
            raise damaged(path, f"{member} fails its checksum")
        header = _checked(path, lambda: json.loads(archive.read(_HEADER)))
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise _foreign(path)
        if type(version := header.get("version")) is not int or version < 1:
            raise damaged(path, f"its version is {version!r}")
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this release reads up to {VERSION}. "
                "Upgrade pennylane-qntk."
            )
        return _checked(path, lambda: (str(header["kind"]), _decoded(header["content"], archive)))


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged: {reason}. Restore it, or save the result again.")


def _foreign(path: Path) -> ValueError:
    return ValueError(f"{path} was not written by pq.save, or its start is damaged. Check the path.")


def _checked(path: Path, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except MemoryError:
        raise
    except Exception as error:  # zipfile has no one error for bad bytes
        raise damaged(path, f"{type(error).__name__}: {error}") from error


def _encoded(value: Any, arrays: list[Array]) -> Any:
    """Return JSON in which each object has one key, its type."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Block):
        return {"place": [value.start, list(value.shape)]}
    if isinstance(value, dict):
        return {"dict": [[_encoded(part, arrays) for part in pair] for pair in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encoded(item, arrays) for item in value]
        if fields := getattr(value, "_fields", None):
            return {"namedtuple": [type(value).__name__, fields, items]}
        return items if isinstance(value, list) else {"tuple": items}
    if not hasattr(value, "__array__"):
        raise TypeError(
            f"A {type(value).__name__} cannot be saved: {value!r}. If it lies beside the weights in one "
            "argument, pass it to the circuit as an argument of its own."
        )
    arrays.append(to_numpy(value, "An array to save"))
    return {"array": len(arrays) - 1}


def _decoded(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decoded(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    match kind, _decoded(body, archive):
        case "float", text:
            return float(text)
        case "place", [start, shape]:
            return Block(start, tuple(shape))
        case "dict", pairs:
            return dict(pairs)
        case "tuple", items:
            return tuple(items)
        case "namedtuple", [name, fields, items]:
            return collections.namedtuple(name, fields, rename=True)(*items)
        case "array", number:
            return _read_array(archive, f"{number}.npy")
    raise ValueError(f"unknown entry {kind!r}")


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    """Read an array after counting its bytes, since NumPy allocates whatever shape a header claims."""
    npy = np.lib.format
    with archive.open(name) as member:
        is_short = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
        size = sum(map(len, iter(lambda: member.read(_CHUNK_BYTES), b"")))
    if not dtype.hasobject and size != math.prod(shape) * max(dtype.itemsize, 1):
        raise ValueError(f"{name} claims the shape {shape} of {dtype}, but holds {size} bytes")
    with archive.open(name) as member:
        return npy.read_array(member, allow_pickle=False)
