"""Things that have names are matched by them, or a mismatch is refused."""

import pickle

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.models import X_TEST, W, X, Y, one_output, qnode, refused
from tests.support.oracle import assert_close
from tests.support.second_batches import WITH_A_SECOND_BATCH

FRAME = pd.DataFrame(X, columns=["a", "b"], index=[7, 3, 5, 1])
TEST_FRAME = pd.DataFrame(X_TEST, columns=["a", "b"])

WITH_TARGETS = {
    "forecast": lambda data, y: pq.forecast(qnode(), learning_rate=0.1)(data, W, y=y).loss(3),
    "train": lambda data, y: pq.train(qnode(), learning_rate=0.1, steps=2)(data, W, y=y).loss,
    "diagnose": lambda data, y: pq.diagnose(qnode())(data, W, y=y).initial_loss,
    "compare": lambda data, y: (
        pq.compare({"a": (qnode(), 3)}, draws=2, steps=5, seed=0)(data, y)["a"].loss.value
    ),
}


@pytest.mark.parametrize("verb", WITH_A_SECOND_BATCH.values(), ids=WITH_A_SECOND_BATCH)
def test_columns_of_a_second_batch_are_matched_by_name(verb):
    expected, swapped = verb(qnode(), X, X_TEST, W), TEST_FRAME[["b", "a"]]
    assert_close(verb(qnode(), FRAME, swapped, W), expected)
    assert_close(verb(qnode(), FRAME, [row for _, row in swapped.iterrows()], W), expected)
    assert_close(verb(qnode(), FRAME, X_TEST, W), expected)
    for columns in (["a", "c"], ["a", "a"], [0, 1]):
        with refused("has the columns", "to_numpy"):
            verb(qnode(), FRAME, TEST_FRAME.set_axis(columns, axis=1), W)


def test_a_module_s_columns_are_matched_by_name():
    kernel = pq.qntk(torch.nn.Linear(2, 1))(FRAME, x2=TEST_FRAME[["b", "a"]])
    assert_close(kernel.detach(), X @ X_TEST.T + 1)


@pytest.mark.parametrize("verb", WITH_TARGETS.values(), ids=WITH_TARGETS)
def test_targets_need_the_index_of_the_data(verb):
    expected, y = verb(X, Y), pd.Series(Y, FRAME.index)
    for data, targets in ((FRAME, y), (FRAME, y.to_frame()), (FRAME, Y), (X, y)):
        assert_close(verb(data, targets), expected)
    for other in (y.sort_index(), y.reset_index(drop=True)):
        with refused("different indices", r"y\.loc\[x\.index\]"):
            verb(FRAME, other)
    assert_close(verb(FRAME, y.sort_index().loc[FRAME.index]), expected)


def test_masks_inside_lists_are_seen():
    masked = np.ma.masked_greater(X, 1)
    for data in (list(masked), [list(row) for row in masked]):
        with refused("masked"):
            pq.qntk(qnode())(data, W)
    with refused("masked"):
        pq.train(qnode(), learning_rate=0.1, steps=1)(X, W, y=list(np.ma.masked_equal(Y, 1)))
    assert_close(pq.qntk(qnode())(list(np.ma.masked_greater(X, 9)), W), pq.qntk(qnode())(X, W))


@qp.qnode(qp.device("default.qubit"))
def line(x, p):
    qp.RY(x * p["scale"] + p["offset"], 0)
    return qp.expval(qp.Z(0))


def test_a_flat_vector_is_refused_where_jax_would_order_it_otherwise():
    plain = {"scale": np.array(2.0), "offset": np.array(0.125)}
    held = {key: jnp.array(value) for key, value in plain.items()}
    flat, expected = jax.flatten_util.ravel_pytree(held)[0], [np.cos(1.125)]
    for start, vector in ((held, flat), (held, np.array(flat)), (plain, flat)):
        model = pq.linearize(line)([0.5], start)
        with refused("ambiguous", "sorted keys"):
            model(vector)
        assert_close(model(dict(reversed(plain.items()))), expected, 1e-6)
    assert_close(pq.linearize(line)([0.5], plain)(np.array([2.0, 0.125])), expected)
    assert_close(pq.linearize(line)([0.5], dict(sorted(held.items())))(flat), expected, 1e-6)


def test_a_path_kernel_matches_a_dict_s_history_by_key():
    start, x = {"scale": np.array(2.0), "offset": np.array(0.1)}, X[:, 0]
    history = pq.train(line, learning_rate=0.1, steps=3)(x, start, y=Y)
    slopes = np.sin(np.outer(history.weights["scale"], x) + history.weights["offset"][:, None])
    expected = slopes.T @ slopes / len(slopes) * (np.outer(x, x) + 1)
    for args in ((), (start,), (dict(reversed(start.items())),)):
        assert_close(pickle.loads(pickle.dumps(pq.PathKernel(line, history, *args)))(x), expected)
    other = qnode(lambda x, p: line.func(x, {"scale": p["a"], "offset": p["b"]}))
    with refused("history holds weights at"):
        pq.PathKernel(other, history, {"a": np.array(2.0), "b": np.array(0.1)})(x)


def test_rates_and_rules_by_name_do_not_depend_on_their_order():
    circuit = qnode(lambda x, a, b: one_output(x, [a[0], a[1], b[0]]))
    jacobian = pq.jacobian(qnode())(X, W)
    kernel = pq.qntk(circuit, learning_rate={"b": 3.0, "a": 1.0})(X, b=W[2:], a=W[:2])
    assert_close(kernel, jacobian * [1, 1, 3] @ jacobian.T)
    init = {"b": lambda _, shape: np.full(shape, W[2]), "a": lambda _, shape: np.broadcast_to(W[:2], shape)}
    drawn = pq.ensemble(circuit, draws=3, init=init)(X, np.zeros(2), np.zeros(1))
    assert_close(drawn.kernel().mean.value, jacobian @ jacobian.T)
