"""The residuals of the paper's Theorems 2 and 4, and the complete correction for a single output."""

import math
from typing import Any

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.theory.dynamics.descent import Descent, Loss
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics, require_frozen
from pennylane_qntk.theory.dynamics.meta_kernel import delta_kernel

_ENTRIES_PER_BLOCK = 2**20


class ResidualSplit:
    """The free and interacting residuals (eq 18-20, 35-38), for a start at an offset ``u`` from a point.

    The interacting part repairs the kernel for that offset only, so it is zero at ``u = 0`` and helps only
    while training moves the weights much less than ``||u||``. `CorrectedDynamics` has the whole correction.

    Args:
        frozen: Built by `FrozenDynamics.from_jacobian` from the Jacobian at the reference point and the true
            outputs at the start.
        derivative: ``H[u] = hessians @ u`` at the reference point, shape ``(M, P)``.

    Attributes:
        delta_kernel: ``K^Delta``, shape ``(M, M)``.

    >>> frozen = FrozenDynamics.from_jacobian([[1.0]], [1], [0], learning_rate=0.5)
    >>> split = ResidualSplit(frozen, [[0.1]])
    >>> split.free(2), split.interacting(2), split.bound([2])
    (array([0.25]), array([-0.1]), array([0.1]))
    """

    def __init__(self, frozen: FrozenDynamics, derivative: Any) -> None:
        require_frozen(frozen)
        self._frozen, self._descent, spectrum = frozen, frozen.descent, frozen.spectrum
        self._modes = modes = spectrum.output_vectors
        jacobian = inner_products(modes * spectrum.singular_values, spectrum.require_weight_vectors())
        self.delta_kernel = delta_kernel(jacobian, derivative)

        # The unreachable residual is one more mode, of eigenvalue zero. K^Delta has no null-null block.
        self._curvatures = np.append(spectrum.eigenvalues, 0)
        with quiet_blas(len(modes) ** 3):
            sources = np.column_stack([modes * frozen.mode_residuals, frozen.unreachable_residuals])
            pushes = -self._descent.step_size * self.delta_kernel @ sources
            self._couplings = modes.T @ pushes
            self._leaks = (pushes - modes @ self._couplings)[:, :-1]
            kernel_norm = np.abs(np.linalg.eigvalsh(self.delta_kernel)).max()
        self._is_singular = spectrum.rank < len(modes)
        self._first_bound = self._descent.step_size * kernel_norm * np.linalg.norm(frozen.residuals(0))

    def free(self, t: Any) -> Array:
        """Return ``(I - eta K)^t eps(0)``, shape ``(M,)``."""
        return self._frozen.residuals(t)

    def interacting(self, t: Any) -> Array:
        """Return ``-eta sum_k (I - eta K)^(t-1-k) K^Delta (I - eta K)^k eps(0)``, in ``O(M r)`` time."""
        block = _ENTRIES_PER_BLOCK // len(self._curvatures) ** 2 + 1
        return self._descent.at(t, self._interacting, block=block)

    def bound(self, t: Any) -> Array:
        """Return ``eta t ||I - eta K||^(t-1) ||K^Delta|| ||eps(0)||``, which bounds the interacting part.

        It does not bound the error of the forecast. For a singular kernel it grows without limit.
        """
        return self._descent.at(t, self._bound)

    def _interacting(self, times: Array) -> Array:
        sums = _convolutions(self._descent, self._curvatures, times)
        residuals = inner_products(np.vecdot(sums[:, :-1], self._couplings), self._modes)
        if self._is_singular:
            residuals += inner_products(sums[:, -1, :-1], self._leaks)
        return residuals

    def _bound(self, times: Array) -> Array:
        if not self._first_bound:
            return np.zeros(len(times))
        rate = 0.0 if self._is_singular else self._frozen.slowest_rate
        stride = rate if self._descent.flow else -math.expm1(-rate)  # of a mode with rho = ||I - eta K||
        curvature = np.array([stride / self._descent.step_size])
        return self._first_bound * _convolutions(self._descent, curvature, times)[:, 0, 0]


def single_output_residual(
    residual: Any,
    kernel: Any,
    mu: Any,
    t: Any,
    *,
    learning_rate: float,
    loss: Loss = "sum",
    flow: bool = False,
) -> Array:
    """Return the residual of one output with its complete first-order correction.

    This is `CorrectedDynamics` for ``M = 1``, from the starting residual, kernel and meta-kernel alone:
    ``rho^t eps + eps^2 (mu/K) rho^(t-1) [2 eta t - (2/K - eta/2) (1 - rho^t)]``.

    >>> single_output_residual(0.1, 1, 2, [0, 1, math.inf], learning_rate=0.5)
    array([0.1   , 0.0525, 0.    ])
    """
    start, meta = checks.number(residual, "residual"), checks.number(mu, "mu")
    value = checks.magnitude(checks.number(kernel, "kernel"), "kernel")
    descent = Descent(learning_rate=learning_rate, n_outputs=1, loss=loss, flow=flow)
    curvature = np.array([value])
    descent.require_stable(curvature)
    eta = descent.step_size

    def evaluate(times: Array) -> Array:
        if not value:
            return np.full(len(times), start)
        earlier = _earlier_powers(descent, curvature, times)[:, 0]
        elapsed = 2 * eta * np.where(earlier == 0, 0, times)
        bracket = elapsed - (2 / value - (0 if flow else eta / 2)) * descent.progress(curvature, times)[:, 0]
        return start * descent.remaining(curvature, times)[:, 0] + start**2 * meta / value * earlier * bracket

    return descent.at(t, evaluate)


def _earlier_powers(descent: Descent, curvatures: Array, times: Array) -> Array:
    """Return ``rho^(t-1)``, or ``rho^t`` for flow. Callers multiply it by zero at ``t = 0``."""
    return descent.remaining(curvatures, times if descent.flow else np.maximum(times - 1, 0))


def _convolutions(descent: Descent, curvatures: Array, times: Array) -> Array:
    """Return ``sum_k rho_i^(t-1-k) rho_j^k``, or its integral for flow, shape ``(T, n, n)``.

    It is the slower mode's ``rho^(t-1)`` times a geometric series in the ratio of the two.
    """
    rates = descent.decay_rates(curvatures)
    modes = np.arange(len(rates))
    slower = np.where(rates[:, None] <= rates, modes[:, None], modes)
    elapsed = times[:, None, None]
    with np.errstate(invalid="ignore"):  # each NaN is in a branch that is not taken
        gaps = np.where(rates[:, None] == rates, 0, np.abs(rates[:, None] - rates))
        decayed, unit = -np.expm1(-gaps * elapsed), gaps if descent.flow else -np.expm1(-gaps)
        series = np.where(gaps == 0, elapsed, decayed / unit)
        if not descent.flow:
            overshoots = descent.step_size * curvatures > 1
            alternating = np.where(elapsed % 2 == 1, 2 - decayed, decayed) / (2 - unit)
            series = np.where(overshoots[:, None] == overshoots, series, alternating)
        powers = np.where(curvatures == 0, 1, _earlier_powers(descent, curvatures, times))[:, slower]
        return np.where((powers == 0) | (elapsed == 0), 0, powers * series)
