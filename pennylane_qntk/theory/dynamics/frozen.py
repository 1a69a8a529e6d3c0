"""Training with the kernel held at its starting value, in closed form."""

from typing import Any, Self

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.theory.dynamics.descent import Descent, Loss
from pennylane_qntk.theory.dynamics.forecasts import Curve, LinearDynamics, default_noise_floor
from pennylane_qntk.theory.dynamics.reliability import Reliability
from pennylane_qntk.theory.spectrum import Spectrum


class FrozenDynamics(LinearDynamics):
    """Gradient descent on the linearised model: ``eps(t) = (I - eta K)^t eps(0)``.

    Build one with `from_jacobian` or `from_kernel`. The matrix is factored once; after that the loss costs
    ``O(r)`` for each time, outputs ``O(M r)`` and weights ``O(P r)``, however late the time is. Against
    real training the error is of second order in the starting residual.

    Attributes:
        mode_residuals: The starting residual along each of the spectrum's output vectors, shape ``(r,)``.
        unreachable_residuals: The rest of it, shape ``(M,)``, which stays and sets `loss_floor`.
        final_coordinates: The limit of `coordinates`.
        test_jacobian: The test Jacobian if one was given, not copied. Only corrections read it.

    >>> future = FrozenDynamics.from_jacobian([[1.0], [1.0]], [0, 0], [1, 3], learning_rate=0.25)
    >>> future.loss([0, 1, math.inf])
    array([5., 2., 1.])
    >>> future.train(math.inf)
    array([2., 2.])
    """

    def __init__(
        self,
        spectrum: Spectrum,
        descent: Descent,
        outputs: Any,
        targets: Any,
        *,
        test_slopes: Array | None = None,
        test_outputs: Any = None,
        test_jacobian: Array | None = None,
    ) -> None:
        """Start from a factored kernel. `test_slopes` is ``J* V``, shape ``(M*, r)``."""
        super().__init__(descent, outputs, targets)
        self.spectrum, self.test_jacobian = spectrum, test_jacobian
        self._eigenvalues = spectrum.eigenvalues
        self._set_rates(self._eigenvalues)

        modes = spectrum.output_vectors
        self.mode_residuals = inner_products(self._initial_residuals[None], modes.T)[0]
        self.unreachable_residuals = np.zeros(len(modes))
        if spectrum.rank < len(modes):
            reachable = inner_products(self.mode_residuals[None], modes)[0]
            self.unreachable_residuals = self._initial_residuals - reachable

        if test_slopes is not None:
            self._set_test_rows(test_outputs, test_slopes)

        self.final_coordinates = -self.mode_residuals / spectrum.singular_values
        self._floor = float(descent.loss_of(self.unreachable_residuals))

    @classmethod
    def from_jacobian(
        cls,
        jacobian: Any,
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
    ) -> Self:
        """Forecast from derivatives at the starting weights. No ``M x M`` matrix is formed if ``P < M``.

        Args:
            jacobian: Derivatives of the training outputs, shape ``(M, P)``.
            outputs: The training outputs at the start, shape ``(M,)``.
            targets: What they should become, shape ``(M,)``.
            learning_rate: The rate on the chosen loss. Whole steps need it below `max_learning_rate`.
            test_jacobian: Derivatives of the test outputs, shape ``(M*, P)``.
            test_outputs: The test outputs at the start, shape ``(M*,)``.
            loss: ``"sum"`` for ``1/2 sum eps^2``, or ``"mean"`` for ``torch.nn.MSELoss``.
            flow: Use gradient flow, with real times, in place of whole steps.
            rank_tolerance: The relative rank cut of `Spectrum.of_jacobian`.
            noise_floor: Its absolute cut. The default follows the size of `outputs`.
        """
        shape = checks.matrix(jacobian, "jacobian").shape
        descent = Descent(learning_rate=learning_rate, n_outputs=shape[0], loss=loss, flow=flow)
        test_matrix = checks.paired_matrix(test_jacobian, "test_jacobian", test_outputs, columns=shape[1])
        floor = default_noise_floor(shape, outputs, descent) if noise_floor is None else noise_floor
        spectrum = Spectrum.of_jacobian(jacobian, rank_tolerance=rank_tolerance, noise_floor=floor)
        slopes = slopes_along_modes(spectrum, test_matrix)
        return cls(
            spectrum,
            descent,
            outputs,
            targets,
            test_slopes=slopes,
            test_outputs=test_outputs,
            test_jacobian=test_matrix,
        )

    @classmethod
    def from_kernel(
        cls,
        kernel: Any,
        outputs: Any,
        targets: Any,
        *,
        learning_rate: float,
        test_kernel: Any = None,
        test_outputs: Any = None,
        loss: Loss = "sum",
        flow: bool = False,
        rank_tolerance: float | None = None,
        noise_floor: float | None = None,
    ) -> Self:
        """Forecast from ``kernel = J J^T``, shape ``(M, M)``, and ``test_kernel = J* J^T``, ``(M*, M)``.

        The other arguments are those of `from_jacobian`. Kernels do not determine `displacement`.
        """
        shape = checks.matrix(kernel, "kernel").shape
        descent = Descent(learning_rate=learning_rate, n_outputs=shape[0], loss=loss, flow=flow)
        test_matrix = checks.paired_matrix(test_kernel, "test_kernel", test_outputs, columns=shape[0])
        floor = default_noise_floor(shape, outputs, descent) if noise_floor is None else noise_floor
        spectrum = Spectrum.of_kernel(kernel, rank_tolerance=rank_tolerance, noise_floor=floor)
        slopes = slopes_along_modes(spectrum, test_matrix)
        return cls(spectrum, descent, outputs, targets, test_slopes=slopes, test_outputs=test_outputs)

    def coordinates(self, t: Any) -> Array:
        """Return the displacement along each of the spectrum's weight vectors, shape ``(r,)``."""
        return self._at(t, self._coordinates)

    def _coordinates(self, times: Array, odd: Array | None = None) -> Array:
        return self.descent.progress(self._eigenvalues, times, odd) * self.final_coordinates

    def _remaining_residuals(self, times: Array, odd: Array | None = None) -> Array:
        return self.descent.remaining(self._eigenvalues, times, odd) * self.mode_residuals

    def _residuals(self, times: Array) -> Array:
        residuals = inner_products(self._remaining_residuals(times), self.spectrum.output_vectors)
        residuals += self.unreachable_residuals
        return residuals

    def _loss(self, times: Array) -> Array:
        return self._floor + self.descent.loss_of(self._remaining_residuals(times))

    def _bias_curve(self, errors: Array, shares: Array) -> Curve:
        # Descent shrinks the noise along each mode as it does the residual, and leaves the rest.
        descent = self.descent
        along = descent.loss_scale / 2 * shares @ inner_products(errors, self.spectrum.output_vectors.T) ** 2
        across = shares @ descent.loss_of(errors) - along.sum() if self.spectrum.rank < errors.shape[1] else 0
        return lambda times: across + descent.remaining(self._eigenvalues, times) ** 2 @ along

    def _displacement(self, times: Array) -> Array:
        return inner_products(self._coordinates(times), self.spectrum.require_weight_vectors())

    def _reliability(self, times: Array) -> Reliability:
        return Reliability(float(np.linalg.norm(self._coordinates(times))))


def slopes_along_modes(spectrum: Spectrum, test_matrix: Array | None) -> Array | None:
    """Return ``J* V``, from the test Jacobian or, if `spectrum` came from a kernel, from the test kernel."""
    if test_matrix is None or not len(test_matrix):
        return None
    if spectrum.weight_vectors is None:  # K* U = J* V diag(s)
        return inner_products(test_matrix, spectrum.output_vectors.T) / spectrum.singular_values
    return inner_products(test_matrix, spectrum.weight_vectors.T)


def require_frozen(frozen: Any) -> None:
    checks.instance_of(frozen, "frozen", FrozenDynamics, "Build one with FrozenDynamics.from_jacobian")
