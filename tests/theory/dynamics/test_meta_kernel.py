import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pennylane_qntk.theory import (
    DeltaScale,
    FrozenDynamics,
    delta_kernel,
    effective_kernel,
    kernel_drift,
    meta_kernel,
)
from tests.theory.curved import MODELS, assert_order, corrected, expansion, safe_rate, unit_vector


def kernel_at(model, weights):
    jacobian = model.jacobians(weights)[0]
    return jacobian @ jacobian.T


def test_the_meta_kernel_is_the_second_derivative_along_gradients():
    model, h = MODELS["over"], 1e-5
    (jacobian, _), (_, test_hessians), _ = expansion(model)
    changes = [
        model.jacobians(model.start + h * row)[1] - model.jacobians(model.start - h * row)[1]
        for row in jacobian
    ]
    expected = np.einsum("bap,cp->abc", changes, jacobian) / (2 * h)
    assert_allclose(meta_kernel(jacobian, test_hessians), expected, rtol=0, atol=1e-8)


def test_the_effective_and_delta_kernels_follow_an_offset():
    model, errors = MODELS["redundant"], []
    (jacobian, _), (hessians, _), _ = expansion(model)
    for size in (0.01, 0.005, 0.0025):
        offset = size * unit_vector(len(model.start))
        change, true = hessians @ offset, kernel_at(model, model.start + offset)
        effective, linear = (
            effective_kernel(jacobian, change),
            jacobian @ jacobian.T + delta_kernel(jacobian, change),
        )
        assert_allclose(effective - linear, change @ change.T, atol=1e-14)
        errors.append([np.linalg.norm(effective - true), np.linalg.norm(linear - true)])
    assert_order(errors, 2)


@pytest.mark.parametrize("name", ["over", "redundant"])
def test_the_drift_follows_real_training(name):
    model, errors = MODELS[name], []
    (jacobian, _), (hessians, _), (outputs, _) = expansion(model)
    rate, mu = safe_rate(model), meta_kernel(jacobian, hessians)
    for size in (0.004, 0.002, 0.001):
        targets = outputs - size * unit_vector(model.rows)
        frozen = FrozenDynamics.from_jacobian(jacobian, outputs, targets, learning_rate=rate)
        true = [kernel_at(model, model.descend(targets, rate, t)) for t in (3, 40)]
        errors.append(
            np.linalg.norm(jacobian @ jacobian.T + kernel_drift(frozen, mu, [3, 40]) - true, axis=(1, 2))
        )
    assert_order(errors, 2)
    assert_allclose(
        kernel_drift(frozen, mu, math.inf),
        delta_kernel(jacobian, hessians @ frozen.displacement(math.inf)),
        atol=1e-13,
    )


def test_delta_only_rescales_the_rate():
    model, scale = MODELS["over"], DeltaScale(0.1)
    jacobians, hessians, outputs = expansion(model)
    scaled = list(map(scale.jacobian, jacobians)), list(map(scale.hessians, hessians))
    in_phi = corrected(*scaled, outputs, outputs[0] + 0.1, learning_rate=5)
    in_theta = corrected(
        jacobians, hessians, outputs, outputs[0] + 0.1, learning_rate=scale.angle_learning_rate(5)
    )
    assert_allclose(in_phi.test(7), in_theta.test(7))
    assert_allclose(0.1 * in_phi.displacement(7), in_theta.displacement(7))
    assert_allclose(scale.kernel(kernel_at(model, model.start)), scaled[0][0] @ scaled[0][0].T)
    assert_allclose(
        scale.meta_kernel(meta_kernel(jacobians[0], hessians[0])), meta_kernel(scaled[0][0], scaled[1][0])
    )


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="hessians has shape"):
        meta_kernel(np.ones((2, 3)), np.ones((3, 3)))
    with pytest.raises(ValueError, match="derivative has shape"):
        delta_kernel(np.ones((2, 3)), np.ones(3))
    with pytest.raises(ValueError, match="mu has shape"):
        kernel_drift(FrozenDynamics.from_kernel([[1]], [0], [1], learning_rate=1), [[1]], 1)
    with pytest.raises(ValueError, match="delta must be"):
        DeltaScale(0)
