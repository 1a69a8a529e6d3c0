"""Which argument is data, which train, and how rows and columns are laid out."""

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.models import (
    ONE_OUTPUT,
    TWO_OUTPUTS,
    X_TEST,
    W,
    X,
    engines,
    jit_or_not,
    one_output,
    qnode,
    refused,
    two_outputs,
)
from tests.support.oracle import Oracle, assert_close, oracle_of

JACOBIAN = ONE_OUTPUT.jacobian


def split(x, a, b):
    return one_output(x, [a[0], a[1], b[0]])


def scaled(x, w, scale=1.0):
    return one_output(x, w * scale)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, inputs: one_output(inputs, w),
        lambda w, x: one_output(x, w),
        lambda w, X: one_output(X, w),
        lambda w, features: one_output(features, w),
        lambda w, data: one_output(data, w),
    ],
    ids=["inputs", "x", "X", "features", "data"],
)
def test_data_is_found_by_its_usual_names(function):
    assert_close(pq.jacobian(qnode(function))(W, X), JACOBIAN)


@pytest.mark.parametrize("inputs", ["point", 1])
def test_inputs_names_the_data(inputs):
    circuit = qnode(lambda theta, point: one_output(point, theta))
    assert_close(pq.jacobian(circuit, inputs=inputs)(W, X), JACOBIAN)


def test_inputs_overrides_the_usual_names():
    assert_close(pq.jacobian(qnode(lambda x, point: one_output(point, x)), inputs="point")(W, X), JACOBIAN)


@pytest.mark.parametrize(
    "function", [lambda a, b: one_output(a, b), lambda x, data: one_output(x, data)], ids=["neither", "both"]
)
def test_ambiguous_data_is_an_error_that_names_inputs(function):
    with refused("inputs="):
        pq.jacobian(qnode(function))(X, W)


@pytest.mark.parametrize("function", [lambda w: one_output(X[0], w), lambda x: one_output(X[0], x)])
def test_a_single_argument_is_never_data(function):
    assert_close(pq.jacobian(qnode(function))(W), JACOBIAN[:1])


def test_inputs_none_trains_every_array():
    oracle = Oracle(qnode(), {"x": X[0], "w": W}, data=None, trains=("x", "w"))
    assert_close(pq.jacobian(qnode(), inputs=None)(X[0], W), oracle.jacobian)


def test_columns_follow_the_signature_whatever_the_order_of_keywords():
    assert_close(pq.jacobian(qnode(split))(b=W[2:], a=W[:2], x=X), JACOBIAN)


def test_variadic_weights_train():
    assert_close(pq.jacobian(qnode(lambda x, *parts: split(x, *parts)))(X, W[:2], W[2:]), JACOBIAN)


@engines
@pytest.mark.parametrize(
    ("argnums", "columns"), [(1, [0, 1]), (2, [2]), ([2], [2]), ((1, 2), [0, 1, 2]), ([2, 1], [0, 1, 2])]
)
def test_argnums_picks_the_columns(argnums, columns, engine):
    jacobian = pq.jacobian(qnode(split), argnums=argnums, engine=engine)(X, W[:2], W[2:])
    assert_close(jacobian, JACOBIAN[:, columns])


@pytest.mark.parametrize("hold", [qp.numpy.array, torch.tensor], ids=["qp_numpy", "torch"])
def test_requires_grad_picks_the_columns_unless_argnums_does(hold):
    a, b = hold(W[:2], requires_grad=False), hold(W[2:], requires_grad=True)
    assert_close(pq.jacobian(qnode(split))(X, a, b), JACOBIAN[:, 2:])
    assert_close(pq.jacobian(qnode(split), argnums=1)(X, a, b), JACOBIAN[:, :2])


def test_a_marked_array_leaves_plain_arrays_constant():
    assert_close(pq.jacobian(qnode(split))(X, qp.numpy.array(W[:2]), W[2:]), JACOBIAN[:, :2])


def test_a_stored_trace_follows_changed_marks():
    jacobian = pq.jacobian(qnode(split), jit=True)
    assert_close(jacobian(X, qp.numpy.array(W[:2]), W[2:]), JACOBIAN[:, :2])
    assert_close(jacobian(X, W[:2], qp.numpy.array(W[2:])), JACOBIAN[:, 2:])


def test_python_floats_integers_and_strings_beside_arrays_are_constants():
    def circuit(x, w, scale, repeats, label, flag, nothing):
        assert (label, flag, nothing) == ("z", True, None)
        return one_output(x, w * scale * len(range(repeats)))

    assert_close(pq.jacobian(qnode(circuit))(X, W, 0.5, 2, "z", True, None), JACOBIAN)


def test_an_operator_argument_is_a_constant():
    def circuit(x, w, observable):
        qp.RY(x[0] + w[0], 0)
        return qp.expval(observable)

    jacobian = pq.jacobian(qnode(circuit), jit=True)
    assert_close(jacobian(X, W[:1], 2 * qp.Z(0)), -2 * np.sin(X[:, :1] + W[0]))
    assert_close(jacobian(X, W[:1], 3 * qp.X(0)), 3 * np.cos(X[:, :1] + W[0]))


def test_argnums_makes_a_python_float_train():
    oracle = Oracle(qnode(scaled), {"x": X, "w": W, "scale": 0.7}, trains=("w", "scale"))
    assert_close(pq.jacobian(qnode(scaled), argnums=[1, 2])(X, W, 0.7), oracle.jacobian)


@pytest.mark.parametrize("options", [{}, {"argnums": 1}], ids=["default", "argnums"])
@pytest.mark.parametrize(
    "weights", [np.array([1, -2, 3]), torch.tensor([1, -2, 3]), [1, -2, 3], [1, -2.0, 3]], ids=str
)
def test_integer_weights_are_trained_or_refused(weights, options):
    try:
        jacobian = pq.jacobian(qnode(), **options)(X, weights)
    except (ValueError, TypeError) as error:
        assert "float" in str(error) or "argnums" in str(error)
    else:
        assert_close(jacobian, oracle_of(qnode(), X, np.array([1.0, -2, 3])).jacobian)


def test_integer_weights_beside_floating_ones_are_not_silently_dropped(recwarn):
    try:
        jacobian = pq.jacobian(qnode(split))(X, W[:2], np.array([2]))
    except (ValueError, TypeError) as error:
        assert "float" in str(error) or "argnums" in str(error)
    else:
        expected = oracle_of(qnode(), X, np.array([*W[:2], 2.0])).jacobian
        warned = any("argnums" in str(warning.message) for warning in recwarn)
        assert_close(jacobian, expected[:, :2] if warned else expected)


def test_nothing_to_train_is_an_error():
    with refused("argnums|weights"):
        pq.qntk(qnode(lambda x, label: one_output(x, W)))(X, "z")


@engines
def test_rows_are_sample_major(engine):
    jacobian = pq.jacobian(qnode(two_outputs), engine=engine)(X, W)
    assert_close(jacobian[::2], JACOBIAN)
    assert_close(pq.qntk(qnode(two_outputs), engine=engine)(X, W), TWO_OUTPUTS.kernel)


@jit_or_not
@engines
def test_x2_gives_the_kernel_between_two_batches(engine, jit):
    kernel = pq.qntk(qnode(two_outputs), engine=engine, jit=jit)
    other = oracle_of(qnode(two_outputs), X_TEST, W).jacobian
    assert_close(kernel(X, W, x2=X_TEST), TWO_OUTPUTS.jacobian @ other.T)
    assert_close(kernel(X, W, x2=X), TWO_OUTPUTS.kernel)
    assert_close(kernel(X, W, x2=None), TWO_OUTPUTS.kernel)


def test_x2_without_data_is_an_error():
    with refused("x2"):
        pq.qntk(qnode(lambda w: one_output(X[0], w)))(W, x2=X)


def test_the_kernel_is_exactly_symmetric():
    kernel = pq.qntk(qnode(two_outputs))(np.random.default_rng(0).normal(size=(37, 2)), W)
    assert_close(kernel, kernel.T, 0)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 9, 16, 17, 33, 130, 1031])
def test_rows_do_not_depend_on_the_size_of_the_batch(size):
    picks = np.random.default_rng(size).integers(len(X), size=size)
    assert_close(pq.jacobian(qnode())(X[picks], W), JACOBIAN[picks])


@engines
def test_one_unusual_sample_in_a_batch_keeps_its_own_circuit(engine):
    def circuit(x, w):
        if x[0] > 1:
            qp.H(0)
        return one_output(x, w)

    picks = [0, 1, 3] * 6 + [2] + [3, 1, 0] * 2
    expected = oracle_of(qnode(circuit), X, W).jacobian[picks]
    assert_close(pq.jacobian(qnode(circuit), engine=engine)(X[picks], W), expected)


def test_samples_with_different_numbers_of_outputs_are_an_error():
    circuit = qnode(lambda x, w: one_output(x, w) if x[0] > 0 else two_outputs(x, w))
    with refused("(?i)output|measure"):
        pq.jacobian(circuit)(X, W)


@engines
def test_a_memory_budget_does_not_change_the_result(engine):
    picks = np.arange(100) % len(X)
    jacobian = pq.jacobian(qnode(two_outputs), engine=engine, max_memory=100_000)(X[picks], W)
    assert_close(jacobian, TWO_OUTPUTS.jacobian.reshape(len(X), 2, -1)[picks].reshape(200, -1))
