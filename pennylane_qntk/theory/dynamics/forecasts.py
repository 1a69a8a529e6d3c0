"""The interface that every forecast shares."""

import abc
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.theory.dynamics.descent import Descent
from pennylane_qntk.theory.dynamics.reliability import Reliability
from pennylane_qntk.theory.spectrum import Spectrum, rounding_floor

# A function of checked times, with one row for each.
Curve = Callable[[Array], Array]


class Dynamics(abc.ABC):
    """A forecast of training, on flat arrays.

    Every method takes a time ``t``: a number, ``math.inf`` for the limit, or a sequence of those, which
    adds a leading axis to the result. Subclasses implement the underscored methods, which take checked
    times of shape ``(T,)`` and return one row for each.

    Attributes:
        descent: The learning rate, loss convention and kind of time.
        targets: What the training outputs should become, shape ``(M,)``.
        spectrum: The non-zero modes of ``K = J J^T``, whatever the loss convention.
        max_learning_rate: The stability limit of whole steps, in the chosen loss convention.
        fastest_rate: The largest ``-log |rho|``: how fast the best mode converges.
        slowest_rate: The smallest, which sets the speed of convergence. Both are zero if there is no mode.
    """

    spectrum: Spectrum
    _floor: float
    _loss_bias: Curve | None = None

    def __init__(self, descent: Descent, outputs: Any, targets: Any) -> None:
        self.descent = descent
        self.targets = checks.one_per_row(targets, "targets", descent.n_outputs)
        self._initial_residuals = checks.one_per_row(outputs, "outputs", descent.n_outputs) - self.targets

    @property
    def loss_floor(self) -> float:
        """The limit of the loss."""
        if self._loss_bias is None or not math.isfinite(self._floor):
            return self._floor
        return self._floor - float(self._loss_bias(np.array([math.inf]))[0])

    def remove_loss_bias(self, errors: Array, shares: Array) -> None:
        """Take out of `loss` and `loss_floor` what noise in the starting outputs adds to them.

        The covariance of the noise is ``sum_r shares[r] e_r e_r^T``, for the rows of `errors`, ``(R, M)``.
        """
        errors = checks.shaped(
            errors, "errors", (len(shares), self.descent.n_outputs), "a row for each share"
        )
        self._loss_bias = self._bias_curve(errors, shares)

    def working_entries(self, times: Array) -> int:
        """Count the numbers that it takes to reach these checked times, however few there are."""
        return 0

    def residuals(self, t: Any) -> Array:
        """Return the training outputs minus the targets, shape ``(M,)``."""
        return self._at(t, self._residuals)

    def loss(self, t: Any) -> Array:
        """Return the training loss, in the chosen convention."""
        if (bias := self._loss_bias) is None:
            return self._at(t, self._loss)
        return self._at(t, lambda times: self._loss(times) - bias(times))

    def train(self, t: Any) -> Array:
        """Return the training outputs, shape ``(M,)``."""
        outputs = self.residuals(t)
        outputs += self.targets
        return outputs

    def test(self, t: Any) -> Array:
        """Return the test outputs, shape ``(M*,)``."""
        return self._at(t, self._test)

    def displacement(self, t: Any) -> Array:
        """Return the change of the flat weights since the start, shape ``(P,)``."""
        return self._at(t, self._displacement)

    def reliability(self, t: Any = math.inf) -> Reliability:
        """Return the signs of how far the forecast can be trusted at one time."""
        time = self.descent.times(t)
        if time.ndim:
            raise ValueError(f"t must be one time here, got {len(time)}. Ask for each in turn.")
        return self._reliability(time[None])

    @abc.abstractmethod
    def _bias_curve(self, errors: Array, shares: Array) -> Curve | None:
        """Return what the noise of `remove_loss_bias` adds to the loss, or None if that is not known."""

    @abc.abstractmethod
    def _reliability(self, times: Array) -> Reliability: ...

    @abc.abstractmethod
    def _residuals(self, times: Array) -> Array: ...

    @abc.abstractmethod
    def _test(self, times: Array) -> Array: ...

    @abc.abstractmethod
    def _displacement(self, times: Array) -> Array: ...

    def _loss(self, times: Array) -> Array:
        return self.descent.loss_of(self._residuals(times))

    def _at(self, t: Any, evaluate: Callable[[Array], Array]) -> Array:
        return self.descent.at(t, evaluate)

    def _set_rates(self, curvatures: Array) -> None:
        """Record how modes of these curvatures converge, refusing a learning rate at which one diverges."""
        self.descent.require_stable(curvatures)
        rates = self.descent.decay_rates(curvatures)
        self.max_learning_rate = self.descent.stability_limit(curvatures)
        self.fastest_rate = float(rates.max()) if len(rates) else 0.0
        self.slowest_rate = float(rates.min()) if len(rates) else 0.0

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: rank {self.spectrum.rank} of {self.descent.n_outputs}, "
            f"loss {self.loss(0):.4g} to {self.loss_floor:.4g}>"
        )


class LinearDynamics(Dynamics):
    """A forecast whose outputs are linear in some coordinates of the weights' displacement."""

    _test_rows: tuple[Array, Array] | None = None

    @abc.abstractmethod
    def _coordinates(self, times: Array) -> Array: ...

    def _set_test_rows(self, outputs: Any, slopes: Array) -> None:
        """Record the test outputs at the start, and their derivatives by the coordinates."""
        self._test_rows = checks.one_per_row(outputs, "test_outputs", len(slopes)), slopes

    def _test(self, times: Array) -> Array:
        if self._test_rows is None:
            raise ValueError(
                "This forecast has no test points. Build it with test_outputs and test_jacobian or "
                "test_kernel."
            )
        start, slopes = self._test_rows
        return start + inner_products(self._coordinates(times), slopes)


def default_noise_floor(shape: tuple[int, ...], outputs: Any, descent: Descent) -> float:
    """Return the singular value below which a mode is rounding error, as at a stationary point.

    Kept, such a mode would fit the targets at ``t = inf`` by moving the weights some 1e16 radians.
    """
    output_size = max(1.0, np.abs(checks.one_per_row(outputs, "outputs", shape[0])).max())
    # A model in tiny units has a huge learning rate. A mode that one step visibly moves is not noise.
    visible = math.sqrt(sys.float_info.epsilon / descent.step_size)
    return min(output_size * rounding_floor(shape), visible)
