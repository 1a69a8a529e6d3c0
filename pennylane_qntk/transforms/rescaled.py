"""Turns descent at a rate for each weight into descent at one rate."""

from collections.abc import Sequence

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.seam import Model, ShotNoise


class RescaledModel:
    """A `Model` of ``u``, where the weights are ``start + scales * u``.

    Descent on ``u`` at rate ``eta`` is descent on the weights at rates ``eta * scales**2``, to every order.
    """

    def __init__(self, model: Model, start: Array, scales: Array) -> None:
        self._model, self._start, self._scales = model, start, scales
        self.max_memory, self.progress = model.max_memory, model.progress

    @property
    def is_exact(self) -> bool:
        return self._model.is_exact

    @property
    def measurement_runs(self) -> int:
        return self._model.measurement_runs

    def without_progress(self) -> "RescaledModel":
        return RescaledModel(self._model.without_progress(), self._start, self._scales)

    def original(self, weights: Array) -> Array:
        """Return the model's own weights."""
        return self._start + self._scales * weights

    def signature(self, data: Data, weights: Array) -> Signature:
        return self._model.signature(data, self.original(weights))

    def outputs(self, data: Data, weights: Array) -> Array:
        return self._model.outputs(data, self.original(weights))

    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        outputs, jacobian = self._model.jacobian(data, self.original(weights))
        return outputs, self._scaled(jacobian)

    def noisy_jacobian(self, data: Data, weights: Array, draws: int) -> tuple[Array, Array, ShotNoise]:
        outputs, jacobian, noise = self._model.noisy_jacobian(data, self.original(weights), draws)
        return outputs, self._scaled(jacobian), noise._replace(jacobian=self._scaled(noise.jacobian))

    def require_budget(self, needs: Sequence[tuple[Data, int, int]], weights: Array) -> None:
        self._model.require_budget(needs, self.original(weights))

    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        return self._scaled(self._model.gradients(data, self.original(weights), cotangents))

    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        return self._model.tangents(data, self.original(weights), directions * self._scales)

    def hessian_along(
        self, data: Data, weights: Array, directions: Array, cotangents: Array | None = None
    ) -> Array:
        directions = directions * self._scales
        return self._scaled(self._model.hessian_along(data, self.original(weights), directions, cotangents))

    def _scaled(self, derivatives: Array) -> Array:
        derivatives *= self._scales
        return derivatives
