import math
import re
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pennylane_qntk.theory import FrozenDynamics
from tests.theory.models import SIZES, SineModel, matrix_with, quick


def from_jacobian(jacobian, test_jacobian, outputs, targets, **options):
    return FrozenDynamics.from_jacobian(jacobian, outputs, targets, test_jacobian=test_jacobian, **options)


def from_kernel(jacobian, test_jacobian, outputs, targets, **options):
    kernel, test_kernel = jacobian @ jacobian.T, test_jacobian @ jacobian.T
    return FrozenDynamics.from_kernel(kernel, outputs, targets, test_kernel=test_kernel, **options)


both_routes = pytest.mark.parametrize("build", [from_jacobian, from_kernel])
all_sizes = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)


def linear_problem(rows, columns, rank, seed=0):
    """Return a Jacobian of norm 1, a test Jacobian, outputs, targets and test outputs."""
    rng = np.random.default_rng(seed)
    jacobian = matrix_with(np.geomspace(1, 0.1, min(rank, rows, columns)), rows, columns, rng)
    return jacobian, rng.normal(size=(3, columns)), *rng.normal(size=(2, rows)), rng.normal(size=3)


@both_routes
@all_sizes
@pytest.mark.parametrize(("t", "steps"), [(10, 10), (math.inf, 1500)])
def test_error_against_real_descent_falls_fourfold_when_the_residual_halves(build, sizes, t, steps):
    model, rows = SineModel(*sizes), sizes[0]
    jacobian, test_jacobian = np.split(model.jacobian(model.start), [rows])
    outputs, test_outputs = np.split(model.outputs(model.start), [rows])
    rate = 1 / np.linalg.norm(jacobian, 2) ** 2
    direction = np.random.default_rng(1).normal(size=rows)

    errors = []
    for size in (0.01, 0.005, 0.0025):
        targets = outputs - size * direction / np.linalg.norm(direction)
        future = build(
            jacobian, test_jacobian, outputs, targets, learning_rate=rate, test_outputs=test_outputs
        )
        weights = model.descend(targets, rate, steps)
        train, test = np.split(model.outputs(weights), [rows])
        misses = [future.test(t) - test]
        if t == math.inf and sizes[2] == rows:
            assert_allclose(future.train(t), train, atol=1e-13)  # both reach the targets
        else:
            misses.append(future.train(t) - train)
        if build is from_jacobian:
            misses.append(model.start + future.displacement(t) - weights)
        errors.append([np.linalg.norm(miss) for miss in misses])

    assert future.spectrum.rank == sizes[2]
    assert_allclose(np.divide(errors[:-1], errors[1:]), 4, rtol=0.03)


@both_routes
@quick
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(0, 9), st.integers(0, 999)),
    st.floats(1e-3, 1.999) | st.just(1.0),
    st.integers(0, 40),
)
def test_steps_match_matrix_powers(build, problem, rate, t):
    jacobian, test_jacobian, outputs, targets, test_outputs = linear_problem(*problem)
    future = build(jacobian, test_jacobian, outputs, targets, learning_rate=rate, test_outputs=test_outputs)
    step = np.eye(len(outputs)) - rate * jacobian @ jacobian.T
    residuals = np.array([np.linalg.matrix_power(step, k) @ (outputs - targets) for k in range(t + 1)])
    displacement = -rate * jacobian.T @ residuals[:-1].sum(axis=0)

    assert_allclose(future.residuals(range(t + 1)), residuals, rtol=0, atol=1e-11)
    assert_allclose(future.loss(range(t + 1)), (residuals**2).sum(axis=1) / 2, rtol=0, atol=1e-11)
    assert_allclose(future.train(t), targets + residuals[-1], rtol=0, atol=1e-11)
    assert_allclose(future.test(t), test_outputs + test_jacobian @ displacement, rtol=0, atol=1e-11)
    if build is from_jacobian:
        assert_allclose(future.displacement(t), displacement, rtol=0, atol=1e-11)
        assert_allclose(future.spectrum.weight_vectors @ future.coordinates(t), displacement, atol=1e-11)


@both_routes
@all_sizes
@pytest.mark.parametrize("flow", [False, True])
def test_the_limit_is_the_least_squares_fit_of_least_norm(build, sizes, flow):
    jacobian, test_jacobian, outputs, targets, test_outputs = problem = linear_problem(*sizes)
    future = build(*problem[:4], learning_rate=1.7, test_outputs=test_outputs, flow=flow)
    fit = np.linalg.lstsq(jacobian, targets - outputs, rcond=1e-10)[0]
    floor = np.sum((outputs + jacobian @ fit - targets) ** 2) / 2
    for t in (10**6 + 1, 10**30, math.inf):
        assert_allclose(future.train(t), outputs + jacobian @ fit, rtol=0, atol=1e-11)
        assert_allclose(future.test(t), test_outputs + test_jacobian @ fit, rtol=0, atol=1e-11)
        assert future.loss(t) == future.loss_floor == pytest.approx(floor, abs=1e-12)


@both_routes
@all_sizes
@pytest.mark.parametrize("t", [0, 0.37, 12.5])
def test_flow_matches_the_matrix_exponential_at_any_rate(build, sizes, t):
    jacobian, test_jacobian, outputs, targets, test_outputs = problem = linear_problem(*sizes)
    future = build(*problem[:4], learning_rate=5, test_outputs=test_outputs, flow=True)
    # The flow of (displacement, 1) is linear.
    gradient = jacobian.T @ np.column_stack([jacobian, outputs - targets])
    displacement = scipy.linalg.expm(-5 * t * np.vstack([gradient, np.zeros(sizes[1] + 1)]))[:-1, -1]

    assert_allclose(future.train(t), outputs + jacobian @ displacement, rtol=0, atol=1e-11)
    assert_allclose(future.test(t), test_outputs + test_jacobian @ displacement, rtol=0, atol=1e-11)
    assert (future.fastest_rate, future.slowest_rate) == pytest.approx((5, 0.05))


@both_routes
def test_the_mean_convention_follows_a_torch_loop(build):
    torch = pytest.importorskip("torch")
    jacobian, _, outputs, targets, test_outputs = problem = linear_problem(*SIZES["redundant"])
    future = build(*problem[:4], learning_rate=20, test_outputs=test_outputs, loss="mean")
    weights = torch.zeros(12, dtype=torch.float64, requires_grad=True)
    for t in range(8):
        predictions = torch.tensor(outputs) + torch.tensor(jacobian) @ weights
        loss = torch.nn.MSELoss()(predictions, torch.tensor(targets))
        assert future.loss(t) == pytest.approx(loss.item(), rel=1e-12)
        assert_allclose(future.train(t), predictions.detach().numpy(), rtol=0, atol=1e-12)
        weights = weights - 20 * torch.autograd.grad(loss, weights)[0]
    assert future.max_learning_rate == pytest.approx(24)
    assert future.loss_floor == pytest.approx(np.mean(future.residuals(math.inf) ** 2))


@pytest.mark.parametrize(
    ("rate", "fastest", "slowest"), [(0.125, 0.5, 0.875), (0.25, 0, 0.75), (0.475, 0.525, 0.9)]
)
def test_rates_belong_to_the_extreme_factors_even_if_a_mode_overshoots(rate, fastest, slowest):
    future = FrozenDynamics.from_kernel(np.diag([4, 1, 0]), [1, 1, 0], [0, 0, 0], learning_rate=rate)
    assert math.exp(-future.fastest_rate) == pytest.approx(fastest)
    assert math.exp(-future.slowest_rate) == pytest.approx(slowest)
    assert math.log(future.loss(300) / future.loss(301)) / 2 == pytest.approx(future.slowest_rate)


@pytest.mark.parametrize(("loss", "limit"), [("sum", 0.5), ("mean", 0.75)])
def test_a_rate_at_or_above_the_limit_is_refused_in_the_users_convention(loss, limit):
    problem = np.diag([2, 1, 0]), np.ones(3), np.zeros(3)
    stable = FrozenDynamics.from_jacobian(*problem, learning_rate=limit * 0.999, loss=loss)
    assert stable.max_learning_rate == limit
    for rate in (limit, 3.0):
        with pytest.raises(ValueError, match=f"learning_rate={rate} .* limit {limit} "):
            FrozenDynamics.from_jacobian(*problem, learning_rate=rate, loss=loss)


@pytest.mark.parametrize("flow", [False, True])
def test_a_tiny_rate_keeps_its_digits(flow):
    jacobian, _, outputs, targets, _ = linear_problem(*SIZES["under"])
    future = FrozenDynamics.from_jacobian(jacobian, outputs, targets, learning_rate=1e-20, flow=flow)
    assert_allclose(future.displacement(3), -3e-20 * jacobian.T @ (outputs - targets), rtol=1e-12)
    assert future.slowest_rate == pytest.approx(1e-22, rel=1e-12, abs=0)


@pytest.mark.filterwarnings("error")
@both_routes
@pytest.mark.parametrize(("noise", "output_size"), [(0, 1), (1e-16, 1), (1e-16, 0), (1e-12, 1e4)])
def test_nothing_moves_at_a_stationary_point(build, noise, output_size):
    jacobian, test_jacobian, outputs, targets, test_outputs = linear_problem(*SIZES["under"])
    outputs = output_size * outputs
    future = build(
        noise * jacobian, test_jacobian, outputs, targets, learning_rate=1, test_outputs=test_outputs
    )
    assert_allclose(future.train([0, 7, math.inf]), [outputs] * 3, atol=1e-15)
    assert_array_equal(future.test(math.inf), test_outputs)
    assert future.loss(0) == future.loss_floor == pytest.approx(np.sum((outputs - targets) ** 2) / 2)
    assert (future.fastest_rate, future.slowest_rate, future.max_learning_rate) == (0, 0, math.inf)
    if build is from_jacobian:
        assert_array_equal(future.displacement(math.inf), np.zeros(6))


@both_routes
@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_the_forecast_does_not_depend_on_the_outputs_units(build, unit):
    problem = linear_problem(*SIZES["redundant"])
    plain = build(*problem[:4], learning_rate=1, test_outputs=problem[4])
    scaled = build(*(unit * a for a in problem[:4]), learning_rate=unit**-2, test_outputs=unit * problem[4])
    assert_allclose(scaled.test([5, math.inf]) / unit, plain.test([5, math.inf]), rtol=1e-10)


@both_routes
@pytest.mark.parametrize("cut", [{"rank_tolerance": 0.01}, {"noise_floor": 0.01}])
def test_modes_below_the_cut_stay_still(build, cut):
    future = build(np.diag([1, 1e-3]), np.eye(2), [0, 0], [1, 1], learning_rate=1, test_outputs=[0, 0], **cut)
    assert_allclose([future.train(math.inf), future.test(math.inf)], [[1, 0], [1, 0]], atol=1e-15)


@pytest.mark.parametrize(("t", "axes"), [(2, ()), ([2], (1,)), ([], (0,)), (range(5000), (5000,))])
def test_a_sequence_of_times_adds_a_leading_axis(t, axes):
    problem = linear_problem(5, 4, 2)
    future = from_jacobian(*problem[:4], learning_rate=1e-3, test_outputs=problem[4])
    for name, shape in {
        "loss": (),
        "residuals": (5,),
        "train": (5,),
        "test": (3,),
        "displacement": (4,),
    }.items():
        values = getattr(future, name)(t)
        assert values.shape == axes + shape
        if axes and len(t):
            assert_allclose(values[-1], getattr(future, name)(t[-1]), rtol=1e-12)


def test_a_loss_curve_holds_no_outputs_in_memory():
    jacobian = np.random.default_rng(0).normal(size=(3000, 3))
    future = FrozenDynamics.from_jacobian(jacobian, jacobian[:, 0], np.zeros(3000), learning_rate=1e-7)
    tracemalloc.start()
    losses = future.loss(range(3000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (np.diff(losses) < 0).all()
    assert peak < 3000 * 3000 * 8 / 20


def test_the_forecast_shares_no_memory_with_its_caller():
    problem, untouched = linear_problem(5, 4, 2), linear_problem(5, 4, 2)
    future = from_jacobian(*problem[:4], learning_rate=1, test_outputs=problem[4])
    train, test = future.train(3), future.test(3)
    for array, original in zip(problem, untouched, strict=True):
        assert_array_equal(array, original)
        array[...] = 0
    future.residuals(3)[...] = 0
    assert_array_equal(future.train(3), train)
    assert_array_equal(future.test(3), test)


def test_a_column_of_labels_is_not_broadcast():
    future = FrozenDynamics.from_jacobian(np.eye(2), [0, 0], [[True], [False]], learning_rate=1)
    assert_allclose(future.train(1), np.array([1.0, 0.0]), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jacobian": np.ones(3)}, "jacobian has shape (3,)"),
        ({"jacobian": np.ones((0, 2))}, "jacobian has shape (0, 2)"),
        ({"outputs": np.ones(2)}, "outputs has shape (2,), but must have shape (3,)"),
        ({"targets": 1.0}, "targets has shape ()"),
        ({"targets": np.ones((3, 3))}, "targets has shape (3, 3)"),
        ({"targets": [0, math.nan, 0]}, "targets[1] is nan"),
        ({"test_outputs": [0]}, "test_jacobian is None"),
        ({"test_jacobian": np.ones((1, 2))}, "test_outputs is None"),
        ({"test_jacobian": np.ones((1, 3)), "test_outputs": [0]}, "shape (1, 3), but needs 2 columns"),
        ({"test_jacobian": np.ones((1, 2)), "test_outputs": [0, 0]}, "test_outputs has shape (2,)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"jacobian": np.ones((3, 2)), "outputs": np.ones(3), "targets": np.zeros(3)} | change
    with pytest.raises(ValueError, match=re.escape(message)):
        FrozenDynamics.from_jacobian(**arguments, learning_rate=0.1)


def test_what_was_not_given_cannot_be_forecast():
    future = FrozenDynamics.from_kernel([[1]], 1, 0, learning_rate=0.1)
    with pytest.raises(ValueError, match="no test points"):
        future.test(1)
    with pytest.raises(ValueError, match="from_jacobian"):
        future.displacement(1)
