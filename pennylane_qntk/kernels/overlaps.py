"""Overlaps of states by blocks, so that the result is the only large array made."""

from collections.abc import Callable

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.support.memory import slices
from pennylane_qntk.support.progress import Progress
from pennylane_qntk.support.threads import CORES, run_all

_BLOCK = 512
_BLOCK_COPIES = 6
# Below this many multiplications, waking a thread costs more than it saves.
_THREAD_MULTIPLICATIONS = 10_000_000


def working_bytes(samples: int, numbers: int) -> int:
    """Return the temporary memory that `overlaps` needs for `samples` states of `numbers` real numbers."""
    rows = min(samples, _BLOCK)
    return 8 * rows * (_BLOCK_COPIES * rows + numbers)


def overlaps(
    left: Array, right: Array | None, measure: Callable[[Array, Array, Array], Array] | None
) -> Array:
    """Return ``tr(rho_i rho_j)`` for rows of `States`, each entry passed through `measure` once.

    `measure` also gets the entries' rows and columns. Without `right`, the upper triangle of `left`
    against itself is mirrored.
    """
    others = left if right is None else right
    kernel = np.empty((len(left), len(others)))
    for index, rows in enumerate(slices(len(left), _BLOCK)):
        states = left[rows]
        for columns in slices(len(others), _BLOCK)[index if right is None else 0 :]:
            on_diagonal = right is None and columns == rows
            block = _block(states, states if on_diagonal else others[columns])
            if measure is not None and on_diagonal:
                upper = np.triu_indices(len(block))
                block[upper] = block.T[upper] = measure(block[upper], *np.add(upper, rows.start))
            elif measure is not None:
                block = measure(block, *np.ogrid[rows, columns])
            kernel[rows, columns] = block
            if right is None and not on_diagonal:
                kernel[columns, rows] = block.T
    return kernel


def _block(left: Array, right: Array) -> Array:
    """Return the overlaps of two blocks of states. For amplitudes, each of the two parts takes a thread."""
    if left.dtype.kind != "c":
        return inner_products(left, right)
    squares: list[Array] = []

    def square(part: Callable[[Array, Array], Array]) -> int:
        values = part(left, right)
        squares.append(np.square(values, out=values))
        return 0

    multiplications = 2 * left.size * len(right)
    threads = CORES if multiplications > _THREAD_MULTIPLICATIONS else 1
    with quiet_blas(multiplications):
        run_all(square, [_imaginary_part, _real_part], threads, Progress(0, False))
    return np.add(squares[0], squares[1], out=squares[0])


def _real_part(left: Array, right: Array) -> Array:
    return left.view(float) @ right.view(float).T  # NumPy computes half of a symmetric product


def _imaginary_part(left: Array, right: Array) -> Array:
    if left is not right:
        return _real_part(1j * left, right)
    half = np.ascontiguousarray(left.real) @ np.ascontiguousarray(left.imag).T
    return half - half.T
