"""An argument means what it would in a plain call, or the error says why it cannot."""

import copy
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qp
import pytest
import torch
from autograd import numpy as anp

import pennylane_qntk as pq
from pennylane_qntk import theory
from tests.support.models import (
    ONE_OUTPUT,
    TWO_OUTPUTS,
    W,
    X,
    Y,
    gates,
    jit_or_not,
    one_output,
    qnode,
    refused,
    two_outputs,
)
from tests.support.oracle import assert_close

SCALED = qnode(lambda x, w, scale: one_output(x, w * scale))


@pytest.mark.parametrize("scale", [np.float64(1), np.float32(1), np.int64(1), np.True_], ids=repr)
def test_a_numpy_scalar_is_a_constant_like_the_python_number(scale):
    assert_close(pq.jacobian(SCALED)(X, W, scale), ONE_OUTPUT.jacobian)


def test_numpy_scalars_train_where_python_floats_would():
    circuit = qnode(lambda x, a, b, c: one_output(x, [a, b, c]))
    assert_close(pq.jacobian(circuit)(X, W[0], float(W[1]), W[2]), ONE_OUTPUT.jacobian)


def test_an_array_without_axes_comes_back_as_a_number_that_still_trains(tmp_path):
    future = pq.forecast(SCALED, learning_rate=0.1)(X, W, np.array(1.0), y=Y)
    pq.save(future, tmp_path / "future")
    expected = np.column_stack([ONE_OUTPUT.jacobian, ONE_OUTPUT.jacobian @ W])
    for result in (future, pq.load(tmp_path / "future")):
        weights = result.weights(0)
        for w, scale in (weights, copy.deepcopy(weights), pickle.loads(pickle.dumps(weights))):
            assert json.dumps(scale) == "1.0"
            assert_close(pq.jacobian(SCALED)(X, w, scale), expected)
            assert_close(qnode(lambda angle: one_output(X[0], [angle] * 3))(scale), qnode()(X[0], np.ones(3)))


def overlap(weights, left, right):
    qp.AngleEmbedding(left, [0, 1])
    qp.RX(weights[0], 0)
    qp.adjoint(qp.AngleEmbedding)(right, [0, 1])
    return qp.expval(qp.Z(0))


@pytest.mark.parametrize("hold", [np.array, torch.tensor, qp.numpy.array], ids=["numpy", "torch", "qp"])
@pytest.mark.parametrize("options", [{}, {"argnums": 0}, {"jit": True}], ids=str)
def test_a_second_data_argument_is_refused(hold, options):
    with refused("right and the data, left", r"np\.stack\(\[left, right\], axis=1\)"):
        pq.jacobian(qnode(overlap), inputs="left", **options)(hold(W[:1]), hold(X), hold(X / 2))


def test_the_fix_for_two_data_arguments_works():
    stacked = qnode(lambda weights, x: overlap(weights, x[0], x[1]))
    jacobian = pq.jacobian(stacked)(W[:1], np.stack([X, X / 2], axis=1))
    assert_close(jacobian, -np.sin(X[:, :1] / 2 + W[0]))


@jit_or_not
def test_weights_may_have_as_many_rows_as_the_data(jit):
    def circuit(x, a, b):
        return two_outputs(x, [a[0], a[1], b[0]])

    jacobian = pq.jacobian(qnode(circuit), jit=jit)
    for _ in range(2):
        assert_close(jacobian(X[:2], W[:2], W[2:]), TWO_OUTPUTS.jacobian[:4])


def test_the_hint_for_inputs_names_the_likely_data():
    with refused("as in inputs='time', or pass"):
        pq.jacobian(qnode(lambda angles, time: one_output(time, angles)))(qp.numpy.array(W), X)
    with refused("as in inputs='time', or pass"):
        pq.jacobian(qnode(lambda weights, depth, time: one_output(time, weights)))(W, 2, X)


def test_a_keyword_of_the_call_is_not_an_option():
    with refused("x2= is not an option"):
        pq.qntk(qnode(), x2=X)


def losses(function, loss, y):
    return pq.train(qnode(function), learning_rate=0.1, steps=2, loss=loss)(X, W, y=y).loss


def column_output(x, w):
    return [one_output(x, w)]


PAIRING_LOSSES = {
    "numpy": lambda z, y: ((z - y) ** 2).sum() / 2,
    "qp_numpy": lambda z, y: qp.numpy.sum(qp.numpy.square(qp.numpy.array(y) - z)) / 2,
    "where": lambda z, y: anp.where(y > 0.5, (z - 1) ** 2, z**2).sum() / 2,
    "torch": lambda z, y: (y - z).square().sum() / 2,
    "huber": torch.nn.HuberLoss("sum", delta=9),
    "flattening": lambda z, y: ((z.reshape(-1) - y) ** 2).sum() / 2,
}


@pytest.mark.parametrize("loss", PAIRING_LOSSES.values(), ids=PAIRING_LOSSES)
@pytest.mark.parametrize(("function", "y"), [(one_output, Y[:, None]), (column_output, Y)], ids=["y", "z"])
def test_an_axis_of_length_one_never_makes_a_loss_broadcast(loss, function, y):
    assert_close(losses(function, loss, y), losses(one_output, "sum", Y))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: ((z.squeeze() - y) ** 2).mean(),
        lambda z, y: ((z[:, 0] - y) ** 2).mean(),
        lambda z, y: torch.nn.functional.mse_loss(z.flatten(), y),
    ],
    ids=["squeeze", "column", "torch"],
)
def test_a_loss_that_drops_an_axis_of_the_outputs_still_pairs_them(loss):
    z = np.array([qnode()(x, W) for x in X])
    assert_close(losses(column_output, loss, Y[:, None])[0], np.mean((z - Y) ** 2))


def test_a_loss_over_all_pairs_keeps_its_meaning():
    z = np.array([qnode()(x, W) for x in X])
    start = losses(column_output, lambda z, y: ((z.T - y) ** 2).mean(), Y[:, None])[0]
    assert_close(start, np.mean(np.subtract.outer(z, Y) ** 2))
    with refused("would broadcast"):
        losses(column_output, lambda z, y: ((z - y) * (z[:, 0] - y)).mean(), Y[:, None])


def test_a_loss_that_takes_care_of_the_shapes_gets_y_as_it_is():
    expected = losses(one_output, "sum", Y)
    assert_close(losses(one_output, lambda z, y: ((z - y[:, 0]) ** 2).sum() / 2, Y[:, None]), expected)
    for y in (Y, Y[:, None]):
        assert_close(losses(two_outputs, lambda z, y: ((z[:, 0] - y) ** 2).sum() / 2, y), expected)


@pytest.mark.parametrize("loss", ["numpy", "torch", "huber"])
@pytest.mark.parametrize("y", [Y[:2], Y[None, :2], Y[:, None], Y[:1]], ids=lambda y: str(y.shape))
def test_targets_that_would_be_repeated_are_refused(loss, y):
    with refused("would broadcast", r"\(4, 2\)"):
        losses(two_outputs, PAIRING_LOSSES[loss], y)


def test_class_indices_are_not_taken_for_broadcasting():
    def probabilities(x, w):
        gates(x, w)
        return qp.probs([0, 1])

    labels = np.array([2, 0, 3, 1])
    expected = losses(probabilities, "cross_entropy", labels)
    for y in (labels, labels[:, None]):
        assert_close(losses(probabilities, torch.nn.CrossEntropyLoss(torch.ones(4)), y), expected)
    picking = losses(probabilities, lambda z, y: -z.log_softmax(1).gather(1, y).mean(), labels[:, None])
    assert_close(picking, expected)


@pytest.mark.parametrize("hold", [np.array, torch.tensor, list])
def test_integers_are_never_rounded(hold):
    circuit = qnode(lambda x, w: one_output([x % 2, 0.5], w))
    with refused(f"x holds the integer {2**53 + 1}", r"astype\(float\)"):
        pq.jacobian(circuit)(hold([0, 2**53 + 1]), W)
    expected = pq.jacobian(qnode())([[1, 0.5], [0, 0.5]], W)
    assert_close(pq.jacobian(circuit)(hold([2**53 - 1, 2**60]), W), expected)


def test_jax_s_bfloat16_is_read_like_any_float():
    data, weights = jnp.array(X, jnp.bfloat16), jnp.array(W, jnp.bfloat16)

    def circuit(x, w):
        qp.RY(x[0], 0)
        qp.RY(w[0], 0)
        return qp.expval(qp.Z(0))

    expected = -np.sin(X[:, :1] + W[0]) * [1, 0, 0]
    assert_close(pq.jacobian(qnode(circuit))(data, W), expected)
    assert_close(pq.jacobian(qnode(circuit))(X, weights), expected)


TRANSFORMS = {
    "qp.grad": lambda function: qp.grad(function)(qp.numpy.array(0.7)),
    "jax.grad": lambda function: jax.grad(function)(0.7),
    "jax.jit": lambda function: jax.jit(function)(0.7),
}


def with_closure(angle):
    def circuit(x, w):
        qp.RX(angle, 0)
        return one_output(x, w)

    return pq.qntk(qnode(circuit))(X, W)[0, 0]


TRACED = {
    "weights": lambda s: pq.qntk(qnode())(X, s * W)[0, 0],
    "listed_weights": lambda s: pq.jacobian(qnode())(X, [s, 0.1, 0.2])[0, 0],
    "data": lambda s: pq.dqntk(qnode())(s * X, W)[0, 0, 0],
    "listed_data": lambda s: pq.qntk(qnode())([[s, 1.0]], W)[0, 0],
    "second_batch": lambda s: pq.qntk(qnode())(X, W, x2=s * X)[0, 0],
    "constant": lambda s: pq.qntk(SCALED, argnums=1)(X, W, s)[0, 0],
    "closure": with_closure,
    "targets": lambda s: pq.diagnose(qnode())(X, W, y=s * Y).initial_loss,
    "rate": lambda s: pq.forecast(qnode(), learning_rate=s)(X, W, y=Y).loss(1),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("function", TRACED.values(), ids=TRACED)
def test_other_libraries_are_told_that_only_torch_differentiates(transform, function):
    with refused("differentiable only with torch", errors=TypeError):
        transform(function)


@pytest.mark.parametrize("transform", ["qp.grad", "jax.grad"])
def test_a_kernel_of_plain_values_is_a_constant_inside_a_gradient(transform):
    slope = TRANSFORMS[transform](lambda s: s * pq.qntk(qnode())(X, W)[0, 0])
    assert_close(slope, ONE_OUTPUT.kernel[0, 0], 1e-6)


def test_the_rows_of_a_forecast_are_those_of_stack():
    def amplitudes(x, w):
        gates(x, w)
        return qp.state()

    circuit = qnode(amplitudes)
    states = np.array([circuit(x, W) for x in X])
    dynamics = pq.forecast(circuit, learning_rate=0.1)(X, W, y=1j * states).dynamics
    assert_close(theory.unstack(dynamics.train(0)), states.ravel())
    assert_close(theory.stack(1j * states.ravel()), dynamics.targets)
