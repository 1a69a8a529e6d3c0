"""The classical linear and quadratic models of the paper's supplement I.

Weights have shape ``(F,)``. The paper's several outputs share no weights, so each is a model of its own.
"""

from typing import Any, Self

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.theory.dynamics.corrected import CorrectedDynamics
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics


class LinearModel:
    """``z = features @ weights``, with `features` of shape ``(N, F)``. Its frozen forecast is exact.

    >>> LinearModel([[1, 0], [1, 1]]).forecast([0, 0], [1, 3], learning_rate=0.5).displacement(math.inf)
    array([1., 2.])
    """

    def __init__(self, features: Any) -> None:
        self.features = checks.matrix(features, "features").copy()

    def outputs(self, weights: Any) -> Array:
        """Return the outputs, shape ``(N,)``."""
        return self.features @ _weights_for(self.features, weights)

    def jacobian(self, weights: Any) -> Array:
        """Return the features, which are the Jacobian at any weights."""
        _weights_for(self.features, weights)
        return self.features.copy()

    def forecast(
        self, weights: Any, targets: Any, *, test: Self | None = None, **options: Any
    ) -> FrozenDynamics:
        """Forecast descent from `weights`. `test` is the model on the test inputs.

        The options, among them ``learning_rate``, are those of `FrozenDynamics.from_jacobian`.
        """
        return _frozen(self, test, weights, targets, options)


class QuadraticModel:
    """``z = features @ w + (sigma/2) meta_features[w, w]`` (S13): the simplest model that learns features.

    `features` has shape ``(N, F)`` and `meta_features` ``(N, F, F)``; only their symmetric part counts.

    Attributes:
        hessians: ``sigma`` times that part: the Hessian of each output at any weights.

    >>> model = QuadraticModel([[1]], [[[2]]], sigma=0.5)
    >>> model.outputs([2]), model.jacobian([2])
    (array([4.]), array([[3.]]))
    """

    def __init__(self, features: Any, meta_features: Any, *, sigma: float = 1.0) -> None:
        self.features = checks.matrix(features, "features").copy()
        rows, size = self.features.shape
        bends = checks.shaped(meta_features, "meta_features", (rows, size, size), "one matrix for each input")
        self.hessians = checks.number(sigma, "sigma") / 2 * (bends + bends.swapaxes(1, 2))

    def outputs(self, weights: Any) -> Array:
        """Return the outputs, shape ``(N,)``."""
        vector = _weights_for(self.features, weights)
        return (self.features + self.hessians @ vector / 2) @ vector

    def jacobian(self, weights: Any) -> Array:
        """Return the effective features (S15), shape ``(N, F)``."""
        return self.features + self.hessians @ _weights_for(self.features, weights)

    def forecast(
        self, weights: Any, targets: Any, *, test: Self | None = None, **options: Any
    ) -> CorrectedDynamics:
        """Forecast descent with an error of second order in ``sigma``. Arguments are as for `LinearModel`."""
        frozen = _frozen(self, test, weights, targets, options)
        directions = frozen.spectrum.require_weight_vectors().T
        return CorrectedDynamics(
            frozen, self._along(directions), None if test is None else test._along(directions)
        )

    def _along(self, directions: Array) -> Array:
        flat = inner_products(directions, self.hessians.reshape(self.features.size, -1))
        return np.reshape(flat, (len(directions), *self.features.shape))


def _weights_for(features: Array, weights: Any) -> Array:
    return checks.shaped(weights, "weights", features.shape[1:], "one number for each feature")


def _frozen(
    model: LinearModel | QuadraticModel, test: Any, weights: Any, targets: Any, options: dict[str, Any]
) -> FrozenDynamics:
    if test is not None:
        if not isinstance(test, type(model)):
            raise TypeError(
                f"test must be a {type(model).__name__}, got {type(test).__name__}. "
                "Build one from the features of the test inputs."
            )
        options = options | {"test_jacobian": test.jacobian(weights), "test_outputs": test.outputs(weights)}
    return FrozenDynamics.from_jacobian(model.jacobian(weights), model.outputs(weights), targets, **options)
