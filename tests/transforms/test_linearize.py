"""The expansions and the kernel operator, against the circuit itself and dense kernels."""

import math
import tracemalloc

import jax
import numpy as np
import pennylane as qp
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch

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
    qnode,
    refused,
    two_outputs,
)

STEP = np.array([0.3, -0.8, 0.5])


def state(x, w):
    gates(x, w)
    return qp.state()


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2)).double()


@pytest.mark.parametrize("function", [two_outputs, state])
@pytest.mark.parametrize("order", [1, 2])
def test_an_expansion_is_right_to_its_order(function, order):
    circuit = qnode(function)
    model = pq.linearize(circuit, order=order)(X, W, x_test=X_TEST)
    for expanded, data in ((model, X), (model.test, X_TEST)):
        errors = [
            np.linalg.norm(expanded(w) - np.array([circuit(x, w) for x in data]))
            for w in (W + 0.01 * STEP, W + 0.005 * STEP)
        ]
        assert math.log2(errors[0] / errors[1]) == pytest.approx(order + 1, abs=0.05)


@pytest.mark.parametrize("order", [1, 2])
def test_every_library_differentiates_it(order):
    model = pq.linearize(qnode(two_outputs), order=order)(X, W)
    at = W + STEP
    expected = np.array([(model(at + unit) - model(at - unit)).ravel() / 2 for unit in np.eye(3)]).T
    found = [
        model.jacobian(at),
        qp.jacobian(model)(qp.numpy.array(at)),
        torch.autograd.functional.jacobian(model, torch.tensor(at)),
    ]
    for jacobian in found:
        np.testing.assert_allclose(np.asarray(jacobian).reshape(8, 3), expected, atol=1e-13)
    np.testing.assert_allclose(jax.jacobian(model)(jax.numpy.array(at)).reshape(8, 3), expected, atol=1e-6)


def test_optimisers_on_the_linearised_model_reproduce_the_forecast():
    model, future = pq.linearize(qnode())(X, W), pq.forecast(qnode(), learning_rate=0.2)(X, W, y=Y)
    weights, optimizer = qp.numpy.array(model.weights), qp.GradientDescentOptimizer(0.2)
    for _ in range(5):
        weights = optimizer.step(lambda w: ((model(w) - Y) ** 2).sum() / 2, weights)
    np.testing.assert_allclose(weights, future.weights(5), atol=1e-13)
    fit = scipy.optimize.least_squares(lambda w: model(w) - Y, W, model.jacobian)
    assert fit.cost == pytest.approx(future.loss_floor)


def test_a_modules_own_optimiser_trains_its_expansion():
    module, y = network(), torch.tensor([0, 1, 1, 0])
    model = pq.linearize(module)(X)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.3, momentum=0.7)
    future = pq.forecast(module, learning_rate=optimizer, loss="cross_entropy")(X, y=y)
    for _ in range(9):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(dict(module.named_parameters())), y).backward()
        optimizer.step()
    torch.testing.assert_close(module[0].weight, future.weights(9)["0.weight"], rtol=0, atol=1e-12)


def test_weights_come_in_their_own_form_or_flat():
    circuit = qnode(lambda x, a, rest: two_outputs(x, [a[0], a[1], rest["last"]]))
    model = pq.linearize(circuit)(X, W[:2], {"last": np.array(W[2]), "note": "fixed"})
    expected = TWO_OUTPUTS.outputs + TWO_OUTPUTS.jacobian @ STEP
    moved = W + STEP
    for found in (model(moved), model(moved[:2], {"last": moved[2]})):
        np.testing.assert_allclose(found.ravel(), expected, atol=1e-9)
    np.testing.assert_allclose(model(model.weights).ravel(), TWO_OUTPUTS.outputs, atol=1e-12)
    for wrong in [(moved[:2],), (moved[:2], {}), (moved[:1], {"last": moved[1:]})]:
        with refused("form of"):
            model(*wrong)
    with refused("x_test"):
        model.test(moved)
    with refused("order=2", "max_memory"):
        pq.linearize(qnode(), order=2, max_memory=300)(X, W)


@engines
@pytest.mark.parametrize("function", [two_outputs, state])
def test_the_operator_is_the_kernel(function, engine):
    circuit, rng = qnode(function), np.random.default_rng(0)
    operator = pq.kernel_operator(circuit, engine=engine)(X[:3], W, x2=X_TEST)
    kernel = pq.qntk(circuit)(X[:3], W, x2=X_TEST)
    left, right = (rng.normal(size=(size, 2)) @ [1, 1j] for size in kernel.shape)
    np.testing.assert_allclose(operator @ right, kernel @ right, atol=1e-9)
    np.testing.assert_allclose(operator.H @ left, kernel.conj().T @ left, atol=1e-9)


def test_the_operator_of_a_module_is_its_kernel_in_any_chunks():
    kernel = pq.qntk(network())(X).detach().numpy()
    for options in ({}, {"max_memory": 1500}):
        np.testing.assert_allclose(
            pq.kernel_operator(network(), **options)(X) @ np.eye(8), kernel, atol=1e-12
        )


def test_scipy_finds_eigenvalues_of_a_kernel_that_would_not_fit():
    data = np.tile(X, (5000, 1))
    operator = pq.kernel_operator(qnode(), max_memory=2**22)(data, W)
    data += 1
    tracemalloc.start()
    found = scipy.sparse.linalg.eigsh(operator, 1, ncv=4, v0=np.ones(len(data)), return_eigenvectors=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[0] == pytest.approx(5000 * np.linalg.eigvalsh(ONE_OUTPUT.kernel)[-1])
    assert peak < 2**27


def test_the_operator_refuses_shots():
    with refused("without shots"):
        pq.kernel_operator(qnode(shots=10))(X, W)
