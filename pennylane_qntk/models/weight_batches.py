"""One model at many weight vectors, run as one batch in which every sample has its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pennylane_qntk.inputs.data import Data
from pennylane_qntk.models.model import Model, NotFiniteError
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.memory import chunks
from pennylane_qntk.support.progress import Progress

# Larger chunks fall out of the cache.
_CHUNK_BYTES = 1 << 24
_MANY_SAMPLES, _MANY_NUMBERS = 16, 1 << 15


class WeightBatches:
    """A `model` on one batch of `data`. `weights` is ``(S, P)``, and every result starts with ``S``."""

    def __init__(self, model: Model, data: Data) -> None:
        self._model, self._data, self._width = model, data, model.signature.width

    def chunks(
        self, weights: Array, progress: Progress, extra: int = 0, with_jacobians: bool = True
    ) -> Iterator[Array]:
        """Cut `weights` into parts that fit in memory, with their Jacobians and `extra` numbers for each."""
        copies = (1 + self._model.jacobians_held()) * self._width if with_jacobians else 1
        numbers = extra + self._data.rows.size + copies * self._data.samples * weights.shape[1]
        for part in chunks(len(weights), 8 * numbers, self._model.max_memory, _CHUNK_BYTES):
            yield weights[part]
            progress.advance(part.stop - part.start)

    def outputs(self, weights: Array) -> Array:
        """Return ``z``, shape ``(S, M)``."""
        return self._run(lambda *point: (self._model.outputs(*point),), weights)[0]

    def jacobians(self, weights: Array) -> list[Array]:
        """Return ``z`` and ``J``, shapes ``(S, M)`` and ``(S, M, P)``."""
        return self._run(self._model.jacobian, weights)

    def jacobians_and_bias(self, weights: Array) -> tuple[Array, Array | None]:
        """Return ``J``, and what shots add to each sample's block of ``J J^T``, shape ``(S, N, d, d)``."""
        if self._model.is_exact:
            return self.jacobians(weights)[1], None

        def measure(data: Data, weights: Array) -> tuple[Array, Array | None]:
            measured = self._model.measure(data, weights)
            return measured.jacobian, measured.kernel_bias()

        jacobians, bias = self._run(measure, weights)
        return jacobians, bias

    def kernel_diagonals(self, weights: Array) -> Array:
        """Return the unbiased diagonal of ``J J^T``, shape ``(S, M)``."""
        return self._run(lambda *point: (self._model.measure(*point).kernel_diagonal(),), weights)[0]

    def hessians_along(self, weights: Array, directions: Array) -> Array:
        """Return ``H_a[v]``, shape ``(S, M, D, P)``, for `directions` of shape ``(S, D, P)``."""

        def measure(data: Data, weights: Array, directions: Array) -> tuple[Array]:
            return (self._model.hessian_along(data, weights, directions.swapaxes(0, 1)).swapaxes(0, 1),)

        shape = (len(weights), self._data.samples, *directions.shape[1:])
        return self._run(measure, weights, np.broadcast_to(directions[:, None], shape))[0]

    def meta_kernel_diagonals(self, weights: Array, left: Array, right: Array) -> Array:
        """Return ``H_a[left_a, right_a]``, shape ``(S, M)``, for two stacks in the shape of ``J``."""

        def measure(data: Data, weights: Array, rows: Array) -> tuple[Array]:
            along = [
                self._model.hessian_along(data, weights, rows[None, :, k], np.tile(unit, (len(rows), 1)))[0]
                for k, unit in enumerate(np.eye(self._width))
            ]
            return (np.stack(along, axis=1),)

        by_sample = left.reshape(len(weights), self._data.samples, self._width, -1)
        return np.vecdot(self._run(measure, weights, by_sample)[0].reshape(left.shape), right)

    def _run(self, measure: Callable[..., Any], weights: Array, *extras: Array) -> list[Array]:
        """Return the results of `measure`, which go by sample. `extras` start with the axes ``(S, N)``."""
        data = self._data
        # Where one vector makes a large batch by itself, copying it for each sample would only cost time.
        is_large = data.samples >= _MANY_SAMPLES and data.samples * weights.shape[1] >= _MANY_NUMBERS
        if not (is_large and self._model.is_exact):
            # The loop below meets the same fault, and names the sample by its row in the user's data.
            with contextlib.suppress(NotFiniteError):
                tiled = data._replace(rows=np.tile(data.rows, (len(weights), 1)))
                flat = [extra.reshape(-1, *extra.shape[2:]) for extra in extras]
                parts = measure(tiled, weights.repeat(data.samples, axis=0), *flat)
                return [part.reshape(len(weights), -1, *part.shape[1:]) for part in parts]
        each = [measure(data, *point) for point in zip(weights, *extras, strict=True)]
        return [np.stack(parts) for parts in zip(*each, strict=True)]
