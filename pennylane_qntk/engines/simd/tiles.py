"""Arrays of tiles: eight samples side by side, as the compiled loops read them."""

import math
import threading
from typing import Any

import numpy as np

from pennylane_qntk.support.arrays import Array

LANES = 8
PLAIN = np.dtype([("value", np.float64, (LANES,))])
DUAL = np.dtype([("value", np.float64, (LANES,)), ("tangent", np.float64, (LANES,))])

_CACHE_LINE = 64
# Fresh pages cost more than a shallow circuit does, so a thread keeps buffers up to this size.
_KEPT_BYTES = 64 << 20


def allocate(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return uninitialised rows that start on a cache line."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _CACHE_LINE)


class _Kept(threading.local):
    def __init__(self) -> None:
        self.memory: dict[str, Array] = {}
        self.views: dict[str, Array] = {}


_kept = _Kept()


def reuse(purpose: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """Like `allocate`, but the rows are this thread's until it next asks for the same `purpose`."""
    view = _kept.views.get(purpose)
    if view is not None and view.shape == shape and view.dtype is dtype:
        return view
    size = math.prod(shape) * dtype.itemsize
    if size > _KEPT_BYTES:
        return allocate(shape, dtype)
    if view is None or _kept.memory[purpose].nbytes < size:
        _kept.memory[purpose] = allocate(shape, dtype)
    view = _kept.views[purpose] = np.ndarray(shape, dtype, _kept.memory[purpose])
    return view


def by_sample(tiles: Array) -> Array:
    """Turn ``[tile, ..., lane]`` into ``[sample, ...]``."""
    return np.moveaxis(tiles, -1, 1).reshape(len(tiles) * LANES, *tiles.shape[1:-1])


def by_tile(samples: Array) -> Array:
    """Turn ``[sample, ...]`` into ``[tile, ..., lane]``, repeating the last sample."""
    tiles = -(-len(samples) // LANES)
    padded = samples[np.minimum(np.arange(tiles * LANES), len(samples) - 1)]
    return np.moveaxis(padded.reshape(tiles, LANES, *samples.shape[1:]), 1, -1)


def read_nodes(rows: Array, nodes: Array, samples: int) -> Array:
    """Turn the `nodes` of ``rows[copy, tile, ..., node]`` into plain ``[part, copy, sample, ..., node]``."""
    parts = [rows[part][..., nodes, :].swapaxes(0, 1) for part in rows.dtype.names or ()]
    return np.stack([by_sample(part)[:samples].swapaxes(0, 1) for part in parts])


def add_to_nodes(rows: Array, nodes: Array, plain: Array) -> None:
    """Add an array in the layout of `read_nodes` to the `nodes` of `rows`."""
    for part, numbers in zip(rows.dtype.names or (), plain, strict=True):
        rows[part][..., nodes, :] += by_tile(numbers.swapaxes(0, 1)).swapaxes(0, 1)
