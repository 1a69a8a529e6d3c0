import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pennylane_qntk.theory import LinearModel, QuadraticModel
from tests.theory.curved import assert_order
from tests.theory.models import matrix_with


def problem(rows, columns):
    rng = np.random.default_rng(0)
    features = matrix_with(np.linspace(1, 0.5, min(rows, columns)), rows, columns, rng)
    features = np.concatenate([features, rng.normal(size=(2, columns))])
    return (
        features,
        rng.normal(size=(rows + 2, columns, columns)),
        rng.normal(size=columns),
        rng.normal(size=rows),
    )


def descend(features, meta_features, sigma, weights, targets, steps):
    """Return all outputs after descent at rate 1, with gradients from a complex step."""

    def outputs(w):
        return w @ features.T + sigma / 2 * np.einsum("apq,...p,...q->...a", meta_features, w, w)

    for _ in range(steps):
        residuals = outputs(weights + 1e-30j * np.eye(len(weights)))[:, :-2] - targets
        weights = weights - np.sum(residuals**2 / 2, axis=1).imag / 1e-30
    return outputs(weights)


@pytest.mark.parametrize("shape", [(3, 5), (6, 3)])
def test_the_linear_forecast_is_exact(shape):
    features, meta_features, weights, targets = problem(*shape)
    future = LinearModel(features[:-2]).forecast(
        weights, targets, test=LinearModel(features[-2:]), learning_rate=1
    )
    expected = descend(features, meta_features, 0, weights, targets, 9)
    assert_allclose(np.r_[future.train(9), future.test(9)], expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("shape", [(3, 5), (6, 3)])
@pytest.mark.parametrize(("t", "steps"), [(6, 6), (math.inf, 150)])
def test_the_quadratic_forecast_is_second_order_in_sigma(shape, t, steps):
    features, meta_features, weights, targets = problem(*shape)
    errors = []
    for sigma in (4e-4, 2e-4, 1e-4):
        train, test = (
            QuadraticModel(features[rows], meta_features[rows], sigma=sigma)
            for rows in (slice(-2), slice(-2, None))
        )
        future = train.forecast(weights, targets, test=test, learning_rate=1)
        expected = descend(features, meta_features, sigma, weights, targets, steps)
        errors.append(np.linalg.norm(np.r_[future.train(t), future.test(t)] - expected))
    assert_order(errors, 2)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="weights has shape"):
        LinearModel(np.eye(2)).outputs([1, 2, 3])
    with pytest.raises(ValueError, match="meta_features has shape"):
        QuadraticModel(np.eye(2), np.eye(2))
    with pytest.raises(TypeError, match="test must be a LinearModel"):
        LinearModel(np.eye(2)).forecast([0, 0], [1, 1], test=np.eye(2), learning_rate=1)
