"""Training on the second-order expansion of the loss, for residuals that stay large."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.theory.dynamics.descent import Descent, Loss
from pennylane_qntk.theory.dynamics.forecasts import Curve, LinearDynamics, default_noise_floor
from pennylane_qntk.theory.dynamics.reliability import Reliability
from pennylane_qntk.theory.spectrum import Spectrum

_ADVICE = "or start nearer a minimum."


class HessianDynamics(LinearDynamics):
    """Gradient descent on the quadratic loss with Hessian ``A = J^T J + sum_a eps_a H_a``.

    Near a minimum the error is of second order in the distance to it, however large the residual is. The
    outputs are linear in the displacement. The loss is the quadratic one: it is not the loss of those
    outputs, and far from a minimum it can fall below zero.

    If ``A`` has a negative eigenvalue, or the loss slopes along a flat direction, there is no minimum. Finite
    times still work, until they overflow and raise `OverflowError`; ``t=math.inf`` raises `ValueError`.

    Args:
        jacobian: Derivatives of the training outputs, shape ``(M, P)``.
        curvature: ``sum_a (outputs - targets)_a H_a``, shape ``(P, P)``, in either loss convention. Only its
            symmetric part counts.

    The other arguments are those of `FrozenDynamics.from_jacobian`.

    Attributes:
        hessian_eigenvalues: All ``P`` eigenvalues of ``A``, descending, with flat ones set to zero. They set
            the stability limit and the rates; a mode that grows has a negative rate.
        limit_exists: Whether the quadratic loss has a minimum. If not, `loss_floor` is ``-inf``.

    >>> future = HessianDynamics([[1.0]], [[3.0]], [2], [0], learning_rate=0.125)
    >>> future.displacement([1, math.inf]), future.loss_floor, future.max_learning_rate
    (array([[-0.25],
           [-0.5 ]]), 1.5, 0.5)
    """

    def __init__(
        self,
        jacobian: Any,
        curvature: Any,
        outputs: Any,
        targets: Any,
        *,
        learning_rate: float,
        test_jacobian: Any = None,
        test_outputs: Any = None,
        loss: Loss = "sum",
        flow: bool = False,
        rank_tolerance: float | None = None,
        noise_floor: float | None = None,
    ) -> None:
        n_outputs, n_weights = shape = checks.matrix(jacobian, "jacobian").shape
        descent = Descent(learning_rate=learning_rate, n_outputs=n_outputs, loss=loss, flow=flow)
        super().__init__(descent, outputs, targets)
        bending = checks.shaped(
            curvature, "curvature", (n_weights,) * 2, "one row and column for each weight"
        )
        test_matrix = checks.paired_matrix(test_jacobian, "test_jacobian", test_outputs, columns=n_weights)
        floor = default_noise_floor(shape, outputs, descent) if noise_floor is None else noise_floor
        self.spectrum = Spectrum.of_jacobian(jacobian, rank_tolerance=rank_tolerance, noise_floor=floor)

        with quiet_blas(n_weights**2 * (n_outputs + n_weights)):
            root = self.spectrum.require_weight_vectors() * self.spectrum.singular_values
            eigenvalues, vectors = np.linalg.eigh(root @ root.T + (bending + bending.T) / 2)
            eigenvalues, vectors = eigenvalues[::-1].copy(), vectors[:, ::-1].copy()
            slopes = self.spectrum.output_vectors @ (root.T @ vectors)
            gradient = self._initial_residuals @ slopes

        residual_size = np.linalg.norm(self._initial_residuals)
        resolution = max(float(rank_tolerance or 0) ** 2, 4 * n_weights * sys.float_info.epsilon)
        steepest = self.spectrum.eigenvalues.max(initial=0)
        flatness = max(resolution * max(steepest, np.abs(eigenvalues).max()), floor * residual_size)
        is_flat = np.abs(eigenvalues) <= flatness
        eigenvalues[is_flat] = 0
        # The bound is the most that modes of J too weak to tell from flat ones add to the gradient.
        slides = np.linalg.norm(gradient[is_flat]) > math.sqrt(resolution * steepest) * residual_size
        counts = ~is_flat | slides

        self.hessian_eigenvalues = eigenvalues
        self.limit_exists = bool(eigenvalues[-1] >= 0 and not slides)
        self._set_rates(eigenvalues[counts])

        moves = counts & (gradient != 0)
        self._curvatures, self._gradient = eigenvalues[moves], gradient[moves]
        self._directions, self._slopes = vectors[:, moves], slopes[:, moves]
        if test_matrix is not None:
            self._set_test_rows(test_outputs, inner_products(test_matrix, self._directions.T))
        self._floor = float(self.loss(math.inf)) if self.limit_exists else -math.inf

    def _at(self, t: Any, evaluate: Callable[[Array], Array]) -> Array:
        times = self.descent.times(t)
        if not self.limit_exists and np.isinf(times).any():
            raise ValueError(f"The limit t=inf does not exist: {self._obstacle}. Use a finite t, {_ADVICE}")
        with np.errstate(over="ignore", invalid="ignore"):
            values = super()._at(times, evaluate)
        if not (finite := np.isfinite(values)).all():
            first = times.ravel()[~finite.reshape(times.size, -1).all(axis=1)].min()
            raise OverflowError(
                f"The forecast overflows at t={first:g}: {self._obstacle}. Use a smaller t, {_ADVICE}"
            )
        return values

    @property
    def _obstacle(self) -> str:
        """Why the loss has no minimum."""
        if (lowest := self.hessian_eigenvalues[-1]) < 0:
            return f"the loss Hessian has the negative eigenvalue {lowest:.3g}"
        return "the loss slopes along a direction in which it does not curve"

    def _gains(self, times: Array) -> Array:
        """Return ``(1 - rho^t) / curvature``, which is ``eta t`` along a flat direction."""
        gains = np.outer(self.descent.step_size * times, np.ones(len(self._curvatures)))
        curved = self._curvatures != 0
        gains[:, curved] = self.descent.progress(self._curvatures[curved], times) / self._curvatures[curved]
        return gains

    def _coordinates(self, times: Array) -> Array:
        return -self._gains(times) * self._gradient

    def _residuals(self, times: Array) -> Array:
        return self._initial_residuals + inner_products(self._coordinates(times), self._slopes)

    def _loss(self, times: Array) -> Array:
        coordinates = self._coordinates(times)
        change = np.vecdot(coordinates, self._gradient + self._curvatures / 2 * coordinates)
        return self.descent.loss_of(self._initial_residuals) + self.descent.loss_scale * change

    def _bias_curve(self, errors: Array, shares: Array) -> Curve:
        start = shares @ self.descent.loss_of(errors)
        variances = self.descent.loss_scale * shares @ inner_products(errors, self._slopes.T) ** 2

        def bias(times: Array) -> Array:
            gains = self._gains(times)
            return start - gains * (1 - self._curvatures / 2 * gains) @ variances

        return bias

    def _displacement(self, times: Array) -> Array:
        return inner_products(self._coordinates(times), self._directions)

    def _reliability(self, times: Array) -> Reliability:
        with np.errstate(over="ignore"):
            return Reliability(float(np.linalg.norm(self._coordinates(times))), None, self.limit_exists)
