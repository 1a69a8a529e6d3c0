"""Everything that determines a forecast, and the choice of the dynamics that fits it."""

import dataclasses
import functools
from typing import Any

import numpy as np

from pennylane_qntk.models.layout import Layout
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.theory import CorrectedDynamics, Dynamics, FrozenDynamics, HessianDynamics
from pennylane_qntk.training.linearised import SteppedDynamics
from pennylane_qntk.training.losses import SQUARED, objective_of
from pennylane_qntk.training.optimizers import SGD


def has_closed_form(loss: Any, rule: SGD) -> bool:
    return loss in SQUARED and rule.is_plain


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class ForecastInputs:
    """The settings, and the flat outputs and derivatives at the starting weights.

    With several rates, `rule` and every derivative refer to the ``u`` of `SGD.about`, which has `scales`.
    ``theory="hessian"`` needs `curvature`. ``theory="dqntk"`` needs `derivatives`: those of the Jacobian
    along each row of `directions`, which are orthonormal and span the Jacobian's rows. With shots,
    `output_errors` and `error_shares` are the noise of `outputs`, as `Dynamics.remove_loss_bias` takes it.
    """

    theory: str
    loss: Any
    loss_library: str
    rule: SGD
    flow: bool
    rank_tolerance: float | None
    noise_floor: float | None
    targets: Array | None
    weights: Array
    outputs: Array
    jacobian: Array
    scales: Array | None = None
    test_outputs: Array | None = None
    test_jacobian: Array | None = None
    curvature: Array | None = None
    directions: Array | None = None
    derivatives: Array | None = None
    test_derivatives: Array | None = None
    output_errors: Array | None = None
    error_shares: Array | None = None

    @functools.cached_property
    def frozen(self) -> FrozenDynamics:
        return FrozenDynamics.from_jacobian(self.jacobian, self.outputs, self.targets, **self._settings)

    def dynamics(self, layout: Layout) -> Dynamics:
        dynamics = self._of_theory(layout)
        if self.output_errors is not None and self.error_shares is not None:
            dynamics.remove_loss_bias(self.output_errors, self.error_shares)
        return dynamics

    def _of_theory(self, layout: Layout) -> Dynamics:
        if not has_closed_form(self.loss, self.rule):
            objective = objective_of(self.loss, self.loss_library, self.targets, layout, lambda: self.outputs)
            return SteppedDynamics(self.jacobian, self.outputs, objective, self.rule, **self._shared)
        if self.theory == "frozen":
            return self.frozen
        if self.theory == "dqntk":
            derivatives = map(self._along_modes, (self.derivatives, self.test_derivatives))
            return CorrectedDynamics(self.frozen, *derivatives)
        return HessianDynamics(self.jacobian, self.curvature, self.outputs, self.targets, **self._settings)

    def _along_modes(self, derivatives: Array | None) -> Array | None:
        """Turn derivatives along `directions` into those along the modes of the frozen kernel.

        Another machine's SVD can give the modes other signs, or mix those of equal eigenvalue.
        """
        modes = self.frozen.spectrum.require_weight_vectors().T
        if derivatives is None or self.directions is None or np.array_equal(modes, self.directions):
            return derivatives
        rotation = modes @ self.directions.T
        if not np.allclose(np.vecdot(rotation, rotation), 1, rtol=0, atol=1e-6):
            raise ValueError("The directions of the second derivatives do not span the Jacobian's rows.")
        return np.tensordot(rotation, derivatives, 1)

    @property
    def _shared(self) -> dict[str, Any]:
        names = "test_outputs", "test_jacobian", "rank_tolerance", "noise_floor"
        return {name: getattr(self, name) for name in names}

    @property
    def _settings(self) -> dict[str, Any]:
        return self._shared | {"learning_rate": self.rule.learning_rate, "loss": self.loss, "flow": self.flow}
