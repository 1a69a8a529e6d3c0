"""Frozen-kernel forecasts against real gradient descent."""

import math
from functools import cache, reduce

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pennylane as qp
import pytest
import torch
from scipy.integrate import solve_ivp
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
    gates,
    one_output,
    qnode,
    refused,
    two_outputs,
)
from tests.support.oracle import assert_close, oracle_of

RATE = 0.2


def forecast_of(function=one_output, x=X, w=W, y=Y, x_test=X_TEST, learning_rate=RATE, **options):
    return pq.forecast(qnode(function), learning_rate=learning_rate, **options)(x, w, y=y, x_test=x_test)


def linear_descent(oracle, labels, steps):
    """The displacement of the weights when the model is replaced by its tangent."""
    moved = np.zeros(oracle.theta.size)
    for _ in range(steps):
        moved -= RATE * oracle.jacobian.T @ (oracle.outputs + oracle.jacobian @ moved - np.ravel(labels))
    return moved


class Problem:
    """Three qubits and layers of rotations, with a dense simulation quick enough for long descents."""

    def __init__(self, axes, n_samples, seed):
        rng = np.random.default_rng(seed)
        self.axes = axes
        self.x, self.x_test = rng.uniform(-2, 2, (n_samples, 3)), rng.uniform(-2, 2, (3, 3))
        self.w = rng.uniform(0, 2 * np.pi, (len(axes), 3))
        direction = rng.normal(size=n_samples)
        self.direction = direction / np.linalg.norm(direction)
        self.qnode = qnode(lambda x, w: self.circuit(x, w))
        self.points = np.concatenate([self.x, self.x_test])
        self.states = np.array([qp.matrix(self.encode, range(3))(point)[:, 0] for point in self.points]).T
        self.ring = qp.matrix(self.entangle, range(3))()
        self.generators = [qp.matrix(getattr(qp, axis)(wire), range(3)) for axis in axes for wire in range(3)]
        self.parity = reduce(np.kron, [[1, -1]] * 3)[:, None]
        self.outputs, jacobian = self.evaluate(self.w.ravel())
        self.singular_values = np.linalg.svd(jacobian[:n_samples], compute_uv=False)
        self.rate = 1 / self.singular_values[0] ** 2

    def encode(self, x):
        qp.AngleEmbedding(x, range(3), rotation="Y")
        qp.AngleEmbedding(x[::-1], range(3), rotation="Z")

    def entangle(self):
        for wire in range(3):
            qp.CNOT([wire, (wire + 1) % 3])

    def entangles_before(self, layer):
        # Two neighbouring layers about one axis then merge, which makes three weights redundant.
        return layer == 0 or self.axes[layer] != self.axes[layer - 1]

    def circuit(self, x, w):
        self.encode(x)
        for layer, axis in enumerate(self.axes):
            if self.entangles_before(layer):
                self.entangle()
            qp.AngleEmbedding(w[layer], range(3), rotation=axis)
        return qp.expval(qp.Z(0) @ qp.Z(1) @ qp.Z(2))

    def evaluate(self, theta):
        """Outputs and Jacobian on train and test points. Slice k + 1 holds the derivative in weight k."""
        states = np.zeros((theta.size + 1, *self.states.shape), complex)
        states[0] = self.states
        for index, (angle, generator) in enumerate(zip(theta, self.generators, strict=True)):
            gate = np.cos(angle / 2) * np.eye(8) - 1j * np.sin(angle / 2) * generator
            if index % 3 == 0 and self.entangles_before(index // 3):
                gate = gate @ self.ring
            states = gate @ states
            states[index + 1] = -0.5j * generator @ states[0]
        overlaps = (states * self.parity * states[0].conj()).sum(axis=1).real
        return overlaps[0], 2 * overlaps[1:].T

    def labels(self, size):
        return self.outputs[: len(self.x)] - size * self.direction

    def gradient(self, theta, labels):
        outputs, jacobian = self.evaluate(theta)
        return jacobian[: len(labels)].T @ (outputs[: len(labels)] - labels)

    def descend(self, labels, steps):
        theta = self.w.ravel()
        for _ in range(steps):
            theta = theta - self.rate * self.gradient(theta, labels)
        return theta

    def errors(self, forecast, time, theta):
        train, test = np.split(self.evaluate(theta)[0], [len(self.x)])
        differences = forecast.train(time) - train, forecast.test(time) - test
        return np.array(
            [*map(np.linalg.norm, differences), np.linalg.norm(forecast.weights(time).ravel() - theta)]
        )


# name: (axes of the layers, samples, seed), (M, P, rank). The seeds give well-conditioned kernels,
# on which descent converges in about a thousand steps at most.
PROBLEMS = {
    "over": (("YXYZXYXY", 4, 0), (4, 24, 4)),
    "under": (("YX", 20, 11), (20, 6, 6)),
    "redundant": (("YXYY", 24, 5), (24, 12, 9)),
}
all_problems = pytest.mark.parametrize("name", PROBLEMS)


@cache
def problem_named(name):
    return Problem(*PROBLEMS[name][0])


def orders(errors_at):
    """The powers of two by which each error falls when the starting residual is halved."""
    return np.log2(errors_at(0.005) / errors_at(0.0025))


@all_problems
def test_the_dense_simulation_is_the_circuit(name):
    problem = problem_named(name)
    oracle = oracle_of(problem.qnode, problem.x_test, problem.w)
    outputs, jacobian = problem.evaluate(problem.w.ravel())
    assert_close(outputs[-3:], oracle.outputs)
    assert_close(jacobian[-3:], oracle.jacobian)
    assert (len(problem.x), problem.w.size, np.sum(problem.singular_values > 1e-8)) == PROBLEMS[name][1]


@pytest.mark.parametrize("time", [10, math.inf])
@all_problems
def test_the_error_against_real_descent_is_of_second_order(name, time):
    problem = problem_named(name)
    forecast = pq.forecast(problem.qnode, learning_rate=problem.rate)
    slowest = problem.singular_values[PROBLEMS[name][1][2] - 1]
    steps = min(time, math.ceil(16 / (problem.rate * slowest**2)))

    def errors_at(size):
        labels = problem.labels(size)
        future = forecast(problem.x, problem.w, y=labels, x_test=problem.x_test)
        return problem.errors(future, time, problem.descend(labels, steps))

    if name == "over" and time == math.inf:
        # Both fit the training points exactly, so no error is left there to measure.
        assert errors_at(0.005)[0] < 1e-8
        assert_close(orders(errors_at)[1:], [2, 2], 0.1)
    else:
        assert_close(orders(errors_at), [2, 2, 2], 0.1)


@all_problems
def test_the_error_against_real_gradient_flow_is_of_second_order(name):
    problem = problem_named(name)
    forecast = pq.forecast(problem.qnode, learning_rate=problem.rate, flow=True)

    def errors_at(size):
        labels = problem.labels(size)
        path = solve_ivp(
            lambda _, theta: -problem.rate * problem.gradient(theta, labels),
            (0, 2.5),
            problem.w.ravel(),
            method="DOP853",
            rtol=1e-12,
            atol=1e-13,
        )
        future = forecast(problem.x, problem.w, y=labels, x_test=problem.x_test)
        return problem.errors(future, 2.5, path.y[:, -1])

    assert_close(orders(errors_at), [2, 2, 2], 0.1)


def test_the_mean_loss_follows_torch_step_for_step():
    circuit, rate, steps = qnode(two_outputs), 0.8, 4
    direction = np.random.default_rng(0).normal(size=(len(X), 2))

    def errors_at(size):
        labels = TWO_OUTPUTS.outputs.reshape(-1, 2) - size * direction
        forecast = pq.forecast(circuit, learning_rate=rate, loss="mean")(X, W, y=labels)
        weights = torch.tensor(W, requires_grad=True)
        optimiser, losses = torch.optim.SGD([weights], lr=rate), []
        for _ in range(steps):
            optimiser.zero_grad()
            outputs = torch.stack([torch.stack(circuit(sample, weights)) for sample in torch.tensor(X)])
            loss = torch.nn.MSELoss()(outputs, torch.tensor(labels))
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        np.testing.assert_allclose(forecast.loss(range(steps)), losses, rtol=size)
        return np.linalg.norm(forecast.weights(steps) - weights.detach().numpy())

    assert_close(orders(errors_at), 2, 0.1)


@engines
@pytest.mark.parametrize("steps", [0, 1, 7])
def test_the_forecast_is_descent_on_the_tangent_model(steps, engine):
    labels = np.stack([Y, -Y], axis=1)
    forecast = forecast_of(two_outputs, y=labels, engine=engine, theory="frozen")
    test = oracle_of(qnode(two_outputs), X_TEST, W)
    moved = linear_descent(TWO_OUTPUTS, labels, steps)
    train = (TWO_OUTPUTS.outputs + TWO_OUTPUTS.jacobian @ moved).reshape(-1, 2)
    assert_close(forecast.weights(steps), W + moved)
    assert_close(forecast.train(steps), train)
    assert_close(forecast.test(steps), (test.outputs + test.jacobian @ moved).reshape(-1, 2))
    assert_close(forecast.loss(steps), np.sum((train - labels) ** 2) / 2)


def test_gradient_flow_is_the_matrix_exponential_at_any_rate():
    forecast = forecast_of(learning_rate=50.0, flow=True)
    assert_close(forecast.train(0.03), Y + expm(-1.5 * ONE_OUTPUT.kernel) @ (ONE_OUTPUT.outputs - Y))


@engines
@pytest.mark.parametrize(
    ("x", "w"),
    [(X, W), (X[[0, 0, 1, 1]], W), (X, 0 * W), (0 * X, 0 * W)],
    ids=["tall", "repeats", "zero", "flat"],
)
def test_singular_kernels_stop_at_the_least_squares_fit(x, w, engine):
    oracle = oracle_of(qnode(), x, w)
    moved = np.linalg.pinv(oracle.jacobian.round(14), rcond=1e-8) @ (Y - oracle.outputs)
    train = oracle.outputs + oracle.jacobian @ moved
    forecast = forecast_of(x=x, w=w, engine=engine)
    assert_close(forecast.weights(math.inf), w + moved)
    assert_close(forecast.train(math.inf), train)
    assert_close(forecast.loss(math.inf), np.sum((train - Y) ** 2) / 2)


@pytest.mark.parametrize("times", [[0, 3, math.inf], range(3), np.array([5, 2, 5]), (4,)], ids=str)
@pytest.mark.parametrize(
    ("function", "shape"),
    [(one_output, ()), (two_outputs, (2,)), (lambda x, w: (gates(x, w), qp.probs([0, 1]))[1], (4,))],
    ids=["expval", "list", "probs"],
)
def test_a_sequence_of_times_adds_a_leading_axis(function, shape, times):
    forecast = forecast_of(function, y=np.zeros((len(X), *shape)))
    shapes = {"train": (len(X), *shape), "test": (len(X_TEST), *shape), "loss": (), "weights": W.shape}
    for name, expected in shapes.items():
        method = getattr(forecast, name)
        assert np.shape(method(1)) == expected
        assert_close(method(times), np.array([method(time) for time in times]))


def test_weights_come_back_in_their_own_shapes():
    final = W + linear_descent(ONE_OUTPUT, Y, 5)
    column = forecast_of(lambda x, w: one_output(x, w[:, 0]), w=W[:, None])
    assert_close(column.weights(5), final[:, None])
    assert column.weights([0, 5]).shape == (2, 3, 1)

    circuit = qnode(lambda a, x, n, b: one_output(x, [a[0, 0], a[0, 1], b[0]]))
    several = pq.forecast(circuit, learning_rate=RATE)(W[None, :2], X, 3, W[2:], y=Y).weights(5)
    assert isinstance(several, tuple)
    for actual, expected in zip(several, (final[None, :2], final[2:]), strict=True):
        assert_close(actual, expected)

    named = forecast_of(lambda x, w: one_output(x, [*w["b"], *w["a"]]), w={"b": W[:2], "a": W[2:]}).weights(5)
    assert_close(named["b"], final[:2])
    assert_close(named["a"], final[2:])


def test_a_forecast_is_not_changed_by_later_changes_to_its_arguments():
    arguments = {"x": X.copy(), "w": W.copy(), "y": Y.copy(), "x_test": X_TEST.copy()}
    forecast, reference = forecast_of(**arguments), forecast_of()
    for array in arguments.values():
        array += 1
    for name in ("train", "test", "loss", "weights"):
        assert_close(getattr(forecast, name)(3), getattr(reference, name)(3))


LABEL_FORMS = {
    "list": Y.tolist(),
    "column": Y[:, None],
    "integers": Y.astype(int),
    "unsigned": Y.astype(np.uint8),
    "booleans": Y.astype(bool),
    "float32": Y.astype(np.float32),
    "qp_numpy": qp.numpy.array(Y),
    "torch": torch.tensor(Y).long(),
    "torch_column": torch.tensor(Y)[:, None].bool(),
    "jax": jnp.asarray(Y),
    "series": pd.Series(Y, index=[3, 2, 0, 1]),
    "frame": pd.DataFrame({"label": Y.astype(bool)}),
}


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_every_form_of_labels_gives_the_same_forecast(form):
    expected = ONE_OUTPUT.outputs + ONE_OUTPUT.jacobian @ linear_descent(ONE_OUTPUT, Y, 3)
    assert_close(forecast_of(y=LABEL_FORMS[form]).train(3), expected)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (one_output, (3,)),
        (one_output, (1,)),
        (one_output, (4, 4)),
        (one_output, (2, 2)),
        (two_outputs, (4,)),
        (two_outputs, (4, 1)),
        (two_outputs, (2, 4)),
    ],
)
def test_labels_of_the_wrong_shape_are_never_broadcast(function, shape):
    with refused(r"\by\b", ", ".join(map(str, shape))):
        forecast_of(function, y=np.zeros(shape))


def test_text_labels_are_named():
    with refused(r"\by\b", "cat"):
        forecast_of(y=["cat", "dog", "dog", "cat"])


@pytest.mark.parametrize(
    ("options", "factor"), [({}, 1), ({"loss": "mean"}, len(X) / 2)], ids=["sum", "mean"]
)
def test_a_rate_above_the_stability_limit_is_named(options, factor):
    limit = factor * 2 / np.linalg.eigvalsh(ONE_OUTPUT.kernel)[-1]
    stable = forecast_of(learning_rate=0.99 * limit, **options)
    assert stable.loss(math.inf) < stable.loss(0)
    rate = math.ceil(100 * limit) / 100
    with refused("learning_rate", f"{rate:g}"):
        forecast_of(learning_rate=rate, **options).loss(math.inf)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("learning_rate", value) for value in (0, -0.1, math.nan, math.inf, "fast")),
        ("theory", "magic"),
        ("loss", "hinge"),
    ],
)
def test_bad_options_are_named(option, value):
    with refused(option, str(value)):
        forecast_of(**{option: value})


@pytest.mark.parametrize("time", [-1, 2.5, math.nan])
def test_bad_times_are_named(time):
    with refused(str(time)):
        forecast_of().train(time)


def test_missing_labels_and_test_points_are_named():
    with refused(r"\by\b"):
        pq.forecast(qnode(), learning_rate=RATE)(X, W)
    with refused("x_test"):
        forecast_of(x_test=None).test(1)
