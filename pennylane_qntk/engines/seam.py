"""All that the transforms need from a model, be it a circuit or a torch module."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.circuits.program import Signature


class ShotNoise(NamedTuple):
    """Random errors of ``z`` and ``J``, shapes ``(R, M)`` and ``(R, M, P)``.

    The products of any two entries, summed with `shares`, are an unbiased estimate of their covariance. Rows
    with a positive share are draws of the noise. The others take out what those hold in excess where an
    output is a product of measured values.
    """

    outputs: Array
    jacobian: Array
    shares: Array

    @property
    def jacobian_draws(self) -> Array:
        return self.jacobian[: np.count_nonzero(self.shares > 0)]


class Model(Protocol):
    """``N`` samples with ``M`` real outputs in all, as a function of ``P`` flat weights."""

    max_memory: int
    progress: bool | None

    @property
    def is_exact(self) -> bool:
        """Whether results are free of shot noise."""

    @property
    def measurement_runs(self) -> int:
        """The number of Jacobians that `noisy_jacobian` costs."""

    def without_progress(self) -> "Model":
        """Return the same model, for a caller that shows its own bar."""

    def signature(self, data: Data, weights: Array) -> Signature:
        """Describe one sample's output."""

    def outputs(self, data: Data, weights: Array) -> Array:
        """Return ``z``, shape ``(M,)``."""

    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        """Return ``z`` and ``J``, shapes ``(M,)`` and ``(M, P)``."""

    def noisy_jacobian(self, data: Data, weights: Array, draws: int) -> tuple[Array, Array, ShotNoise]:
        """Return ``z``, ``J``, and up to `draws` draws of their shot noise."""

    def require_budget(self, needs: Sequence[tuple[Data, int, int]], weights: Array) -> None:
        """Refuse a run that would exceed its budget. A need is (data, order of derivative, times)."""

    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        """Return the gradient of each sample's outputs weighted by `cotangents`, shape ``(N, P)``."""

    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        """Return ``J v`` for each row of `directions`, shape ``(D, M)``."""

    def hessian_along(
        self, data: Data, weights: Array, directions: Array, cotangents: Array | None = None
    ) -> Array:
        """Return ``H[v]``, shape ``(D, M, P)``, or its sum with `cotangents`, ``(D, N, P)``.

        `directions` is ``(D, P)``, or ``(D, N, P)`` for each sample's own.
        """


class Block(NamedTuple):
    """The columns of one array of weights, with every name it has, and the user's own object."""

    names: Sequence[str]
    columns: slice
    original: Any
    is_quantum: bool


class Binding(Protocol):
    """The data and weights of one call. `originals` are the user's arrays, in the order of `weights`."""

    data: Data
    weights: Array
    originals: list[Any]

    def unflatten(self, weights: Any) -> Any:
        """Give flat weights, with any leading axes, the form that the user knows."""


def from_two_runs(model: Model, data: Data, weights: Array) -> tuple[Array, Array, ShotNoise]:
    """A `Model.noisy_jacobian` for when counts show no variance. A second run gives one draw.

    It is not averaged in, so that training has the noise of the shots that were asked for.
    """
    outputs, jacobian = model.jacobian(data, weights)
    errors = model.jacobian(data, weights)
    for error, first in zip(errors, (outputs, jacobian), strict=True):
        error -= first
        error /= 2**0.5
    return outputs, jacobian, ShotNoise(errors[0][None], errors[1][None], np.ones(1))
