"""Forecasts beyond the frozen limit, against real gradient descent."""

import math
from functools import cache

import numpy as np
import pennylane as qp
import pytest
from scipy.linalg import expm

import pennylane_qntk as pq
from tests.support.models import (
    ONE_OUTPUT,
    TWO_OUTPUTS,
    X_TEST,
    W,
    X,
    Y,
    engines,
    qnode,
    refused,
    two_outputs,
)
from tests.support.oracle import assert_close, central_difference, oracle_of
from tests.transforms.test_forecast import PROBLEMS, RATE, Problem, forecast_of, orders, problem_named

LABELS = np.stack([Y, -Y], axis=1)
theories = pytest.mark.parametrize("theory", ["dqntk", "hessian"])


class AmplitudeProblem(Problem):
    """The same circuits, with one amplitude as the output."""

    INDEX = 5

    def __init__(self, axes, n_samples, seed):
        super().__init__(axes, n_samples, seed)
        rows = self.evaluate(self.w.ravel())[1][:n_samples]
        self.singular_values = np.linalg.svd(np.concatenate([rows.real, rows.imag]), compute_uv=False)
        self.rate = 1 / self.singular_values[0] ** 2
        self.direction = self.direction * np.exp(1j * np.arange(1, n_samples + 1))

    def circuit(self, x, w):
        qp.QueuingManager.remove(super().circuit(x, w))
        return qp.state()

    def evaluate(self, theta):
        states = np.zeros((theta.size + 1, *self.states.shape), complex)
        states[0] = self.states
        for index, (angle, generator) in enumerate(zip(theta, self.generators, strict=True)):
            if index % 3 == 0 and self.entangles_before(index // 3):
                states = self.ring @ states
            states = np.cos(angle / 2) * states - 1j * np.sin(angle / 2) * generator @ states
            states[index + 1] = -0.5j * generator @ states[0]
        return states[0, self.INDEX], states[1:, self.INDEX].T

    def gradient(self, theta, labels):
        outputs, jacobian = self.evaluate(theta)
        return np.real(jacobian[: len(labels)].conj().T @ (outputs[: len(labels)] - labels))


COMPLEX = {"complex_over": ("YXZY", 2, 0), "complex_under": ("YX", 10, 0)}


@cache
def problem_and_options(name):
    if name in PROBLEMS:
        return problem_named(name), {}
    return AmplitudeProblem(*COMPLEX[name]), {"amplitudes": [AmplitudeProblem.INDEX]}


def future_of(name, size, theory="dqntk"):
    problem, options = problem_and_options(name)
    forecast = pq.forecast(problem.qnode, learning_rate=problem.rate, theory=theory, **options)
    return forecast(problem.x, problem.w, y=problem.labels(size), x_test=problem.x_test)


@cache
def descended(name, size, time):
    problem = problem_and_options(name)[0]
    slowest = problem.singular_values[problem.singular_values > 1e-8][-1]
    return problem.descend(problem.labels(size), min(time, math.ceil(22 / (problem.rate * slowest**2))))


def errors_of(problem, future, time, theta):
    """The errors in the training outputs, the test outputs and the weights."""
    predicted = future.train(time), future.test(time), future.weights(time)
    real = *np.split(problem.evaluate(theta)[0], [len(problem.x)]), theta
    return np.array([np.linalg.norm(ours.ravel() - true) for ours, true in zip(predicted, real, strict=True)])


def assert_order(name, time, theory, order):
    def errors_at(size):
        problem = problem_and_options(name)[0]
        return errors_of(problem, future_of(name, size, theory), time, descended(name, size, time))

    if name.endswith("over") and time == math.inf:
        # Both fit the training points exactly, so no error is left there to measure.
        assert errors_at(0.005)[0] < 1e-10
        assert_close(orders(lambda size: errors_at(size)[1:]), [order] * 2, 0.1)
    else:
        assert_close(orders(errors_at), [order] * 3, 0.1)


@pytest.mark.parametrize("name", COMPLEX)
def test_the_dense_amplitude_is_the_circuit_s(name):
    problem = problem_and_options(name)[0]
    oracle = oracle_of(problem.qnode, problem.x_test[-1:], problem.w)
    outputs, jacobian = problem.evaluate(problem.w.ravel())
    assert_close(outputs[-1], oracle.outputs[problem.INDEX])
    assert_close(jacobian[-1], oracle.jacobian[problem.INDEX])


@pytest.mark.parametrize("time", [10, math.inf])
@pytest.mark.parametrize("name", [*PROBLEMS, *COMPLEX])
def test_halving_the_residual_cuts_the_corrected_error_eightfold(name, time):
    assert_order(name, time, "dqntk", 3)


@pytest.mark.parametrize("time", [10, math.inf])
@pytest.mark.parametrize("name", COMPLEX)
def test_the_frozen_error_of_amplitudes_is_of_second_order(name, time):
    assert_order(name, time, "frozen", 2)


@pytest.mark.parametrize("name", [*PROBLEMS, *COMPLEX])
def test_late_steps_reach_the_limit(name):
    future = future_of(name, 0.02)
    for method in (future.train, future.test, future.weights, future.loss):
        assert_close(method(5000), method(math.inf))


@engines
@pytest.mark.parametrize(("loss", "rate"), [("sum", RATE), ("mean", RATE * LABELS.size / 2)])
def test_the_correction_is_descent_to_first_order_in_the_hessian(loss, rate, engine):
    test = oracle_of(qnode(two_outputs), X_TEST, W)
    jacobian, residuals = TWO_OUTPUTS.jacobian, TWO_OUTPUTS.outputs - LABELS.ravel()
    frozen, correction = np.zeros(3), np.zeros(3)
    for _ in range(7):
        drift, linear = TWO_OUTPUTS.hessian @ frozen, residuals + jacobian @ frozen
        correction = correction - RATE * (
            jacobian.T @ (jacobian @ correction + drift @ frozen / 2) + drift.T @ linear
        )
        frozen = frozen - RATE * jacobian.T @ linear

    def outputs(oracle):
        flat = oracle.outputs + oracle.jacobian @ (frozen + correction) + oracle.hessian @ frozen @ frozen / 2
        return flat.reshape(-1, 2)

    future = forecast_of(two_outputs, y=LABELS, learning_rate=rate, loss=loss, theory="dqntk", engine=engine)
    assert_close(future.weights(7), W + frozen + correction)
    assert_close(future.train(7), outputs(TWO_OUTPUTS))
    assert_close(future.test(7), outputs(test))
    assert_close(future.loss(7), np.sum((outputs(TWO_OUTPUTS) - LABELS) ** 2) / 2 * RATE / rate)


@theories
def test_a_sequence_of_times_adds_a_leading_axis(theory):
    labels = TWO_OUTPUTS.outputs.reshape(-1, 2) + 0.01 * LABELS
    future, times = forecast_of(two_outputs, y=labels, theory=theory), [9, 0, math.inf, 2, 9]
    for method in (future.train, future.test, future.weights, future.loss):
        assert_close(method(times), np.array([method(time) for time in times]))
    assert_close(future.train(0), TWO_OUTPUTS.outputs.reshape(-1, 2))


@theories
@engines
def test_a_model_with_no_gradient_stays_where_it_is(theory, engine):
    future = forecast_of(x=0 * X, w=0 * W, y=np.ones(4), theory=theory, engine=engine)
    assert_close(future.weights([3, math.inf]), np.zeros((2, 3)))
    assert_close(future.train(math.inf), np.ones(4))


@theories
def test_a_forecast_that_does_not_fit_is_refused(theory):
    circuit = qnode(lambda x, w: two_outputs(x, w[:3]))
    with refused("max_memory", theory):
        forecast = pq.forecast(circuit, learning_rate=RATE, theory=theory, max_memory=2**22)
        forecast(np.tile(X, (4, 1)), np.ones(1000), y=np.zeros((16, 2)))


def test_beside_a_minimum_with_a_large_residual_only_the_hessian_is_right():
    problem = problem_named("under")
    minimum, rng = problem.w.ravel(), np.random.default_rng(0)
    jacobian = problem.evaluate(minimum)[1][: len(problem.x)]
    out_of_reach = problem.direction - jacobian @ np.linalg.pinv(jacobian) @ problem.direction
    labels = problem.labels(0) - 0.5 * out_of_reach
    hessian = [
        central_difference(lambda at: problem.gradient(at, labels), minimum, axis) for axis in np.eye(6)
    ]
    assert np.linalg.eigvalsh(hessian)[0] > 0
    direction = rng.normal(size=6) / np.sqrt(6)

    def errors_at(distance, theory):
        start = theta = minimum + distance * direction
        for _ in range(30):
            theta = theta - problem.rate * problem.gradient(theta, labels)
        forecast = pq.forecast(problem.qnode, learning_rate=problem.rate, theory=theory)
        future = forecast(problem.x, start.reshape(2, 3), y=labels, x_test=problem.x_test)
        return np.concatenate(
            [errors_of(problem, future, 30, theta), errors_of(problem, future, math.inf, minimum)]
        )

    assert_close(orders(lambda distance: errors_at(distance, "hessian")), [2] * 6, 0.1)
    assert_close(orders(lambda distance: errors_at(distance, "frozen")), [1] * 6, 0.1)


@engines
@pytest.mark.parametrize(("loss", "rate"), [("sum", RATE), ("mean", RATE * LABELS.size / 2)])
def test_the_hessian_forecast_is_descent_on_the_quadratic_loss(loss, rate, engine):
    jacobian, residuals = TWO_OUTPUTS.jacobian, TWO_OUTPUTS.outputs - LABELS.ravel()
    hessian = jacobian.T @ jacobian + np.tensordot(residuals, TWO_OUTPUTS.hessian, 1)
    moved = np.zeros(3)
    for _ in range(7):
        moved = moved - RATE * (jacobian.T @ residuals + hessian @ moved)
    future = forecast_of(
        two_outputs, y=LABELS, learning_rate=rate, loss=loss, theory="hessian", engine=engine
    )
    assert_close(future.weights(7), W + moved)


def test_the_hessian_forecast_of_gradient_flow_is_the_matrix_exponential():
    jacobian, residuals = ONE_OUTPUT.jacobian, ONE_OUTPUT.outputs - Y
    hessian = jacobian.T @ jacobian + np.tensordot(residuals, ONE_OUTPUT.hessian, 1)
    moved = (expm(-RATE * 2.5 * hessian) - np.eye(3)) @ np.linalg.solve(hessian, jacobian.T @ residuals)
    assert_close(forecast_of(theory="hessian", flow=True).weights(2.5), W + moved)


@pytest.mark.parametrize("time", [10, math.inf])
@pytest.mark.parametrize("name", ["over", "redundant", "complex_over"])
def test_reliability_measures_the_step_and_the_error_of_the_frozen_one(name, time):
    start, frozen = problem_and_options(name)[0].w, future_of(name, 0.0025, "frozen")
    step = np.linalg.norm(frozen.weights(time) - start)
    error = np.linalg.norm(frozen.weights(time).ravel() - descended(name, 0.0025, time))
    reliability = future_of(name, 0.0025).reliability(time)
    assert_close([reliability.step, frozen.reliability(time).step], [step, step])
    assert_close(reliability.correction, error / step, 0.02 * error / step)
    assert reliability.limit_exists
    assert frozen.reliability(time).correction is None


@engines
def test_a_limit_that_does_not_exist_is_flagged(engine):
    def circuit(x, w):
        # The second weight has no effect until the first has moved.
        qp.RY(w[0] * (x[0] + w[1] * x[1]), 0)
        return qp.expval(qp.X(0))

    forecast = pq.forecast(qnode(circuit), learning_rate=RATE, theory="dqntk", engine=engine)
    future = forecast(X, np.zeros(2), y=0.01 * Y)
    assert not future.reliability().limit_exists
    assert "does not exist" in repr(future)
    with pytest.warns(RuntimeWarning, match="does not exist"):
        future.train(math.inf)
    real = pq.train(qnode(circuit), learning_rate=RATE, steps=200, stride=100)(X, np.zeros(2), y=0.01 * Y)
    assert_close(future.weights([100, 200]) / real.weights[1:], np.ones((2, 2)), 0.01)


def test_beside_a_maximum_the_hessian_forecast_has_no_limit():
    def circuit(w):
        qp.RY(w[0], 0)
        return qp.expval(qp.Z(0))

    future = pq.forecast(qnode(circuit), learning_rate=RATE, theory="hessian")(np.array([1e-4]), y=-1)
    assert_close(future.weights(5), [1e-4 * (1 + 2 * RATE) ** 5])
    assert_close(future.reliability(5).step, 1e-4 * ((1 + 2 * RATE) ** 5 - 1))
    assert not future.reliability(5).limit_exists
    assert "does not exist" in repr(future)
