"""One model at many weight vectors. A circuit runs them as one batch, in which each row has its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.blas import quiet_blas
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.engines.circuit_model import CircuitModel, NotFiniteError, one_run
from pennylane_qntk.engines.workers import Progress
from pennylane_qntk.results import measurement
from pennylane_qntk.transforms.problem import Problem

# Larger chunks fall out of the cache.
_CHUNK_BYTES = 1 << 24
# A module takes one weight vector at a time, so its chunks only pace the progress bar.
_LOOPED_CHUNK = 16


class WeightBatches:
    """`weights` has shape ``(S, P)`` throughout, and every result starts with that axis."""

    def __init__(self, problem: Problem) -> None:
        self._width = problem.layout(problem.data).rows // len(problem.data.rows)
        self._model: Any = problem.model.without_progress()
        self._show, self._is_circuit = problem.model.progress, isinstance(problem.model, CircuitModel)

    def session(self) -> contextlib.AbstractContextManager[object]:
        """Mark one run, for work that goes on after the transform has returned."""
        return one_run(self._model)

    def chunks(self, weights: Array, data: Data, extra: int = 0) -> Iterator[Array]:
        """Cut `weights` so that Jacobians on `data`, and `extra` numbers for each vector, fit in memory."""
        copies = 1 + measurement.jacobians_held(self._model)
        numbers = extra + data.rows.size + copies * len(data.rows) * self._width * weights.shape[1]
        step = max(1, min(_CHUNK_BYTES, self._model.max_memory // 4) // (8 * numbers))
        step = step if self._is_circuit else min(step, _LOOPED_CHUNK)
        with Progress(len(weights), self._show, "draw") as progress:
            for start in range(0, len(weights), step):
                chunk = weights[start : start + step]
                yield chunk
                progress.advance(len(chunk))

    def outputs(self, data: Data, weights: Array) -> Array:
        """Return ``z``, shape ``(S, M)``."""
        return self._run(lambda *point: (self._model.outputs(*point),), data, weights)[0]

    def jacobians(self, data: Data, weights: Array) -> tuple[Array, Array]:
        """Return ``z`` and ``J``, shapes ``(S, M)`` and ``(S, M, P)``."""
        outputs, jacobians = self._run(self._model.jacobian, data, weights)
        return outputs, jacobians

    def jacobians_and_bias(self, data: Data, weights: Array) -> tuple[Array, Array | None]:
        """Return ``J``, and what shots add to each sample's block of ``J J^T``, shape ``(S, N, d, d)``."""
        if self._model.is_exact:
            return self.jacobians(data, weights)[1], None

        def measure(data: Data, weights: Array) -> tuple[Array, Array | None]:
            measured = measurement.measure(self._model, data, weights)
            return measured.jacobian, measured.kernel_bias()

        jacobians, bias = self._run(measure, data, weights)
        return jacobians, bias

    def kernel_diagonals(self, data: Data, weights: Array) -> Array:
        """Return the unbiased diagonal of ``J J^T``, shape ``(S, M)``."""
        return self._run(
            lambda *point: (measurement.measure(self._model, *point).kernel_diagonal(),), data, weights
        )[0]

    def slopes(self, data: Data, weights: Array, directions: Array) -> Array:
        """Return ``H_a[v]``, shape ``(S, M, D, P)``, for `directions` of shape ``(S, D, P)``."""

        def measure(data: Data, weights: Array, directions: Array) -> tuple[Array]:
            return (self._model.hessian_along(data, weights, directions.swapaxes(0, 1)).swapaxes(0, 1),)

        by_sample = np.broadcast_to(
            directions[:, None], (len(weights), len(data.rows), *directions.shape[1:])
        )
        return self._run(measure, data, weights, by_sample)[0]

    def own_slopes(self, data: Data, weights: Array, jacobians: Array) -> Array:
        """Return ``H_a[J_a]``, shape ``(S, M, P)``."""

        def measure(data: Data, weights: Array, rows: Array) -> tuple[Array]:
            found = [
                self._model.hessian_along(data, weights, rows[None, :, k], np.tile(unit, (len(rows), 1)))[0]
                for k, unit in enumerate(np.eye(self._width))
            ]
            return (np.stack(found, axis=1),)

        by_sample = jacobians.reshape(len(weights), len(data.rows), self._width, -1)
        return self._run(measure, data, weights, by_sample)[0].reshape(jacobians.shape)

    def _run(self, measure: Callable[..., Any], data: Data, weights: Array, *extras: Array) -> list[Array]:
        """`extras` start with axes ``(S, N)``; the results of `measure` go sample by sample."""
        if self._is_circuit:
            tiled = data._replace(rows=np.tile(data.rows, (len(weights), 1)))
            flat = [extra.reshape(-1, *extra.shape[2:]) for extra in extras]
            # The loop below meets the same fault, and names the sample by its row in the user's data.
            with contextlib.suppress(NotFiniteError):
                found = measure(tiled, weights.repeat(len(data.rows), axis=0), *flat)
                return [part.reshape(len(weights), -1, *part.shape[1:]) for part in found]
        each = [measure(data, *own) for own in zip(weights, *extras, strict=True)]
        return [np.stack(parts) for parts in zip(*each, strict=True)]


def stacked_products(left: Array, right: Array) -> Array:
    """Return ``left @ right.T`` for each matrix of two stacks."""
    with quiet_blas(left[0].size * right.shape[-2]):
        return left @ right.swapaxes(-1, -2)
