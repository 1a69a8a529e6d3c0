import math
import re

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pennylane_qntk.theory import FrozenDynamics, HessianDynamics, Reliability
from tests.theory.curved import MODELS, assert_order, expansion, safe_rate, unit_vector
from tests.theory.models import SIZES, matrix_with, quick


@pytest.mark.parametrize(("t", "steps"), [(5, 5), (math.inf, 800)])
def test_near_a_minimum_with_a_large_residual_only_the_hessian_is_second_order(t, steps):
    model = MODELS["under"]
    rate = safe_rate(model)
    leftover = scipy.linalg.null_space(model.jacobians(model.start)[0].T)[:, 0]
    targets = model.outputs(model.start)[0] - leftover  # makes the model's start a stationary point

    errors, frozen_errors, loss_errors = [], [], []
    for distance in (0.002, 0.001, 0.0005):
        start = model.start + distance * unit_vector(len(model.start))
        jacobians, hessians, outputs = expansion(model, start)
        options = {"learning_rate": rate, "test_jacobian": jacobians[1], "test_outputs": outputs[1]}
        curvature = np.tensordot(outputs[0] - targets, hessians[0], 1)
        future = HessianDynamics(jacobians[0], curvature, outputs[0], targets, **options)
        frozen = FrozenDynamics.from_jacobian(jacobians[0], outputs[0], targets, **options)
        weights = model.descend(targets, rate, steps, start)
        train, test = model.outputs(weights)
        misses = future.train(t) - train, future.test(t) - test, start + future.displacement(t) - weights
        errors.append([np.linalg.norm(miss) for miss in misses])
        frozen_errors.append(np.linalg.norm(frozen.test(t) - test))
        loss_errors.append(future.loss(t) - np.sum((train - targets) ** 2) / 2)
    assert_order(errors, 2)
    assert_order(loss_errors, 3)
    assert_order(frozen_errors, 1)


@quick
@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 999), st.floats(0.01, 1.99), st.booleans())
def test_steps_match_descent_on_the_quadratic_loss(rows, columns, seed, stride, is_mean):
    rng = np.random.default_rng(seed)
    jacobian, curvature = rng.normal(size=(rows, columns)), rng.normal(size=(columns, columns))
    residuals, scale = rng.normal(size=rows), 2 / rows if is_mean else 1
    hessian = scale * (jacobian.T @ jacobian + (curvature + curvature.T) / 2)
    gradient, rate = scale * jacobian.T @ residuals, stride / np.linalg.norm(hessian, 2)
    future = HessianDynamics(
        jacobian, curvature, residuals, np.zeros(rows), learning_rate=rate, loss="mean" if is_mean else "sum"
    )
    a = np.zeros(columns)
    for t in range(9):
        loss = scale * residuals @ residuals / 2 + gradient @ a + a @ hessian @ a / 2
        assert_allclose(future.displacement(t), a, rtol=1e-9, atol=1e-11)
        assert_allclose(future.train(t), residuals + jacobian @ a, rtol=1e-9, atol=1e-11)
        assert future.loss(t) == pytest.approx(loss, rel=1e-9, abs=1e-11)
        assert future.reliability(t).step == pytest.approx(np.linalg.norm(a))
        a = a - rate * (gradient + hessian @ a)
    assert future.limit_exists == (np.linalg.eigvalsh(hessian)[0] > 0)


def test_flow_matches_the_matrix_exponential():
    rng = np.random.default_rng(0)
    jacobian, residuals, curvature = rng.normal(size=(2, 4)), rng.normal(size=2), np.diag([1, -1, 0, 0])
    future = HessianDynamics(jacobian, curvature, residuals, [0, 0], learning_rate=5, flow=True)
    system = np.zeros((5, 5))
    system[:4] = np.column_stack([jacobian.T @ jacobian + curvature, jacobian.T @ residuals])
    assert_allclose(future.displacement(0.3), scipy.linalg.expm(-1.5 * system)[:4, 4], rtol=1e-11)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_without_curvature_it_is_the_frozen_forecast(sizes):
    rows, columns, rank = sizes
    rng = np.random.default_rng(0)
    jacobian = matrix_with(np.geomspace(1, 0.05, rank), rows, columns, rng)
    arrays, times = rng.normal(size=(2, rows)), [0, 7, 10**30, math.inf]
    frozen = FrozenDynamics.from_jacobian(jacobian, *arrays, learning_rate=1.5)
    future = HessianDynamics(jacobian, np.zeros((columns, columns)), *arrays, learning_rate=1.5)
    assert_allclose(future.displacement(times), frozen.displacement(times), rtol=0, atol=1e-10)
    assert_allclose(future.loss(times), frozen.loss(times), rtol=0, atol=1e-11)
    for name in ("loss_floor", "max_learning_rate", "fastest_rate", "slowest_rate"):
        assert getattr(future, name) == pytest.approx(getattr(frozen, name), abs=1e-11)
    assert np.count_nonzero(future.hessian_eigenvalues) == future.spectrum.rank == rank


@pytest.mark.filterwarnings("error")
def test_negative_curvature_grows_until_it_is_refused():
    future = HessianDynamics(np.eye(2), np.diag([0, -2]), [1, 1], [0, 0], learning_rate=1)
    assert_allclose(future.displacement(10), [-1, -1023])
    assert (future.loss_floor, future.slowest_rate) == (-math.inf, pytest.approx(-math.log(2)))
    assert future.reliability() == future.reliability(5000) == Reliability(math.inf, None, False)
    for method in (future.loss, future.train, future.displacement):
        with pytest.raises(ValueError, match=r"does not exist.*negative eigenvalue -1"):
            method([1, math.inf])
        with pytest.raises(OverflowError, match="t=2000"):
            method([1, 3000, 2000])


def test_a_slope_along_a_flat_direction_drifts():
    future = HessianDynamics(np.eye(2), np.diag([0, -1]), [1, 2], [0, 0], learning_rate=0.5)
    assert_allclose(future.displacement(10**9), [-1, -(10**9)])
    assert future.loss(10**9) == pytest.approx(2 - 2e9, rel=1e-12)
    assert (future.slowest_rate, future.reliability()) == (0, Reliability(math.inf, None, False))
    with pytest.raises(ValueError, match="does not curve"):
        future.loss(math.inf)


@pytest.mark.parametrize(("bend", "exists"), [(1, True), (0, True), (-1, False)])
def test_nothing_moves_at_a_stationary_point(bend, exists):
    future = HessianDynamics([[1e-17, 0]], np.diag([bend, -1e-17]), [1], [0], learning_rate=1)
    assert_array_equal(future.displacement(10**9), [0, 0])
    assert future.reliability() == Reliability(0, None, exists)


def test_the_hessian_sets_the_stability_limit():
    with pytest.raises(ValueError, match=r"stability limit 0\.5 "):
        HessianDynamics([[1]], [[3]], [1], [0], learning_rate=0.5)
    beyond_the_kernel = HessianDynamics([[1]], [[-0.75]], [1], [0], learning_rate=4)
    assert_allclose(beyond_the_kernel.displacement(1), [-4])


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=re.escape("curvature has shape (1, 1), but must have shape (2, 2)")):
        HessianDynamics([[1, 1]], [[0]], [1], [0], learning_rate=0.1)
    with pytest.raises(ValueError, match="no test points"):
        HessianDynamics([[1]], [[0]], [1], [0], learning_rate=0.1).test(1)
