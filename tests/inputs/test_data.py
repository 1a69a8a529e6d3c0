"""Data and weights as people hold them, and bad values."""

import copy
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.models import (
    ONE_OUTPUT,
    X_TEST,
    W,
    X,
    Y,
    engines,
    jit_or_not,
    one_output,
    qnode,
    refused,
)
from tests.support.oracle import assert_close, oracle_of, plain

DATA_NAME, WEIGHTS_NAME = r"\bx\b", r"\bw\b"

ARRAY_FORMS = {
    "numpy": np.array,
    "list": lambda array: array.tolist(),
    "float32": lambda array: array.astype(np.float32),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed_view": lambda array: array[::-1].copy()[::-1],
    "big_endian": lambda array: array.astype(">f8"),
    "torch": torch.tensor,
    "torch_float32": lambda array: torch.tensor(array, dtype=torch.float32),
    "torch_strided": lambda array: torch.tensor(np.repeat(array, 2, axis=-1))[..., ::2],
    "jax": jnp.asarray,
    "jax_float32": lambda array: jnp.asarray(array, dtype=jnp.float32),
    "qp_numpy": qp.numpy.array,  # marked requires_grad, as data often is by accident
}
DATA_FORMS = ARRAY_FORMS | {
    "fortran": np.asfortranarray,
    "tuples": lambda array: tuple(map(tuple, array.tolist())),
    "list_of_arrays": list,
    "list_of_tensors": lambda array: list(torch.tensor(array)),
    "qp_numpy_constant": lambda array: qp.numpy.array(array, requires_grad=False),
    "torch_marked": lambda array: torch.tensor(array, requires_grad=True),
    "frame": lambda array: pd.DataFrame(array, columns=["b", "a"], index=range(len(array), 0, -1)),
    "nullable_frame": lambda array: pd.DataFrame(array, dtype="Float64"),
}
WEIGHT_FORMS = ARRAY_FORMS | {
    "torch_marked": lambda array: torch.tensor(array, requires_grad=True),
    "torch_parameter": lambda array: torch.nn.Parameter(torch.tensor(array, dtype=torch.float32)),
    "torch_computed": lambda array: torch.tensor(array / 2, requires_grad=True) * 2,
}


def array_type(form):
    return {"torch": torch.Tensor, "jax": jax.Array}.get(form.split("_")[0], np.ndarray)


@engines
@pytest.mark.parametrize("form", DATA_FORMS)
def test_every_form_of_data_gives_the_same_jacobian(form, engine):
    jacobian = pq.jacobian(qnode(), engine=engine)(DATA_FORMS[form](X), W)
    assert isinstance(jacobian, np.ndarray)
    assert_close(jacobian, ONE_OUTPUT.jacobian)


@pytest.mark.parametrize("form", DATA_FORMS)
def test_every_form_of_data_serves_as_test_points(form):
    points = DATA_FORMS[form](X_TEST)
    oracle = oracle_of(qnode(), X_TEST, W)
    assert_close(pq.qntk(qnode())(X, W, x2=points), ONE_OUTPUT.jacobian @ oracle.jacobian.T)
    assert_close(pq.forecast(qnode(), learning_rate=0.1)(X, W, y=Y, x_test=points).test(0), oracle.outputs)


@engines
@pytest.mark.parametrize("form", WEIGHT_FORMS)
def test_results_are_double_precision_in_the_library_of_the_weights(form, engine):
    for transform, expected in [(pq.jacobian, ONE_OUTPUT.jacobian), (pq.qntk, ONE_OUTPUT.kernel)]:
        result = transform(qnode(), engine=engine)(X, WEIGHT_FORMS[form](W))
        assert isinstance(result, array_type(form))
        assert str(result.dtype).endswith("float64")
        assert_close(result, expected)


@pytest.mark.parametrize("form", ["numpy", "torch_parameter", "jax"])
def test_forecasts_are_double_precision_in_the_library_of_the_weights(form):
    forecast = pq.forecast(qnode(), learning_rate=0.1)(X, WEIGHT_FORMS[form](W), y=Y, x_test=X_TEST)
    for method in (forecast.train, forecast.test, forecast.loss, forecast.weights):
        assert isinstance(method([0, 3]), array_type(form))
        assert str(method([0, 3]).dtype).endswith("float64")


def test_torch_weights_work_with_gradients_switched_off():
    weights = torch.tensor(W, requires_grad=True)
    with torch.no_grad():
        assert_close(pq.jacobian(qnode())(torch.tensor(X), weights), ONE_OUTPUT.jacobian)


@engines
@pytest.mark.parametrize(
    "features",
    [
        np.array([[1, 0], [2, -3]]),
        np.array([[1, 0], [200, 3]], dtype=np.uint8),
        torch.tensor([[1, 0], [2, -3]]),
        [[1, 0], [2, -3]],
        pd.DataFrame({"count": [1, 2], "size": [0.5, -3.0]}),
    ],
    ids=["int64", "uint8", "torch", "list", "mixed_frame"],
)
def test_integer_features_do_not_truncate_anything(features, engine):
    expected = oracle_of(qnode(), plain(features).astype(float), W).jacobian
    assert_close(pq.jacobian(qnode(), engine=engine)(features, W), expected)


@engines
@pytest.mark.parametrize("hold", [list, lambda array: pd.Series(array, index=[3, 0, 1, 2])])
def test_a_series_is_a_batch_of_scalars(hold, engine):
    circuit = qnode(lambda x, w: one_output([x, 0.5], w))
    assert_close(
        pq.jacobian(circuit, engine=engine)(hold(X[:, 0]), W), oracle_of(circuit, X[:, 0], W).jacobian
    )


@jit_or_not
@engines
@pytest.mark.parametrize("hold", [np.array, torch.tensor], ids=["numpy", "torch"])
def test_the_caller_s_arrays_are_left_alone(hold, engine, jit):
    arguments = [hold(array) for array in (X, W, Y, X_TEST)]
    x, w, y, x_test = arguments
    before = copy.deepcopy(arguments)
    pq.qntk(qnode(), engine=engine, jit=jit)(x, w, x2=x_test)
    forecast = pq.forecast(qnode(), learning_rate=0.1, engine=engine, jit=jit)(x, w, y=y, x_test=x_test)
    forecast.weights(0)[:] = 7
    forecast.train(math.inf)[:] = 7
    for now, then in zip(arguments, before, strict=True):
        assert_close(now, then, 0)
        assert not getattr(now, "requires_grad", False)


@jit_or_not
def test_a_circuit_that_writes_to_its_sample_does_not_reach_the_caller_s_batch(jit):
    def circuit(x, w):
        x *= 2
        return one_output(x, w)

    batch = X / 2
    assert_close(pq.jacobian(qnode(circuit), jit=jit)(batch, W), ONE_OUTPUT.jacobian)
    assert_close(batch, X / 2, 0)


def test_torch_gradients_are_left_alone():
    weights = torch.tensor(W, requires_grad=True)
    pq.qntk(qnode())(X, weights)
    assert weights.grad is None
    assert weights.requires_grad


def spoiled(array, value):
    array = array.copy()
    array.flat[1] = value
    return array


@engines
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_named(value, engine):
    kernel = pq.qntk(qnode(), engine=engine)
    forecast = pq.forecast(qnode(), learning_rate=0.1, engine=engine)
    shown = f"(?i){value}"
    with refused(DATA_NAME, shown):
        kernel(spoiled(X, value), W)
    with refused(WEIGHTS_NAME, shown):
        kernel(X, spoiled(W, value))
    with refused("x2", shown):
        kernel(X, W, x2=spoiled(X, value))
    with refused(r"\by\b", shown):
        forecast(X, W, y=spoiled(Y, value))
    with refused("x_test", shown):
        forecast(X, W, y=Y, x_test=spoiled(X, value))


def test_a_stored_trace_still_checks_its_arguments():
    kernel = pq.qntk(qnode(), jit=True)
    kernel(X, W)
    with refused(DATA_NAME, "(?i)nan"):
        kernel(spoiled(X, np.nan), W)
    with refused(WEIGHTS_NAME, "(?i)inf"):
        kernel(X, spoiled(W, np.inf))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@engines
def test_an_angle_that_is_not_finite_is_an_error(engine):
    circuit = qnode(lambda x, w: one_output(qp.math.arccos(x), w))
    with refused("(?i)nan|finite"):
        pq.qntk(circuit, engine=engine)(X, W)


BAD_BATCHES = {
    "empty_array": (np.zeros((0, 2)), r"\(0, 2\)|empty"),
    "empty_list": ([], r"\(0,\)|\[\]|empty"),
    "too_many_features": (np.ones((4, 3)), "3"),
    "one_sample_for_a_batch": (np.ones(2), r"\(2,\)|\(\)"),
    "number_for_a_batch": (0.5, r"0\.5|\(\)"),
    "ragged": ([[0.1, 0.2], [0.3]], "ragged|length"),
    "text": (pd.DataFrame({"size": [0.1, 0.2], "colour": ["red", "blue"]}), "red"),
    "none": (None, "None"),
}


@engines
@pytest.mark.parametrize("name", BAD_BATCHES)
def test_bad_batches_are_named(name, engine):
    batch, value = BAD_BATCHES[name]
    with refused(DATA_NAME, value):
        pq.qntk(qnode(), engine=engine)(batch, W)


def test_too_few_features_for_the_circuit_s_indexing_are_named():
    circuit = qnode(lambda x, w: one_output([x[0], x[2]], w))
    with refused(DATA_NAME, "2"):
        pq.qntk(circuit)(X, W)


def test_test_points_with_another_feature_count_are_named():
    # AngleEmbedding accepts fewer features than wires, so only a comparison with the batch catches this.
    with refused("x2", "1"):
        pq.qntk(qnode())(X, W, x2=np.ones((3, 1)))
    with refused("x_test", "1"):
        pq.forecast(qnode(), learning_rate=0.1)(X, W, y=Y, x_test=np.ones((3, 1)))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("engine", "fast"),
        ("max_memory", -5),
        ("max_memory", "1GB"),
        ("inputs", "z"),
        ("inputs", 7),
        ("argnums", 7),
    ],
)
@pytest.mark.parametrize("transform", [pq.jacobian, pq.qntk, pq.plan], ids=["jacobian", "qntk", "plan"])
def test_bad_options_are_named(transform, option, value):
    with refused(option, str(value)):
        transform(qnode(), **{option: value})(X, W)


def test_a_misspelt_option_is_not_ignored():
    with refused("engin"):
        pq.qntk(qnode(), engin="device")(X, W)
