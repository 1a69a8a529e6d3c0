"""Other losses, momentum and weight decay, against ``torch.optim.SGD``."""

import copy
import math
import warnings

import numpy as np
import pennylane as qp
import pytest
import torch
from torch import nn
from torch.nn import functional

import pennylane_qntk as pq
from tests.support.models import TWO_OUTPUTS, X_TEST, W, X, Y, qnode, refused, two_outputs

RNG = np.random.default_rng(3)
INPUTS, TEST, VALUES = (torch.tensor(RNG.normal(size=shape)) for shape in [(30, 2), (4, 2), (30, 3)])
CLASSES, BITS = torch.tensor(RNG.integers(3, size=30)), torch.tensor(RNG.integers(2, size=(30, 3))).double()
WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1)

# What the package is given, what torch computes, and the targets.
LOSSES = {
    "sum": ("sum", lambda z, y: (z - y).square().sum() / 2, VALUES),
    "mean": (nn.MSELoss(), functional.mse_loss, VALUES),
    "classes": ("cross_entropy", functional.cross_entropy, CLASSES),
    "probabilities": ("cross_entropy", functional.cross_entropy, VALUES.softmax(1)),
    "binary": ("binary_cross_entropy", functional.binary_cross_entropy_with_logits, BITS),
    "module": (WEIGHTED, copy.deepcopy(WEIGHTED).double(), CLASSES),
    "torch": (functional.huber_loss, functional.huber_loss, VALUES),
    "both": (lambda z, y: (z - y).std(), lambda z, y: (z - y).std(), VALUES),
    "numpy": (lambda z, y: qp.numpy.mean(qp.numpy.cosh(z - y)), lambda z, y: (z - y).cosh().mean(), VALUES),
}
SETTINGS = {
    "plain": {},
    "momentum": {"momentum": 0.8},
    "nesterov": {"momentum": 0.6, "nesterov": True, "weight_decay": 0.05},
    "decay": {"weight_decay": 0.1},
}


def linear(features=2):
    torch.manual_seed(0)
    return nn.Linear(features, 3).double()


def grouped(model, rate, first, second):
    groups = [{"params": [model.weight], **first}, {"params": [model.bias], "lr": rate / 3, **second}]
    return torch.optim.SGD(groups, lr=rate)


def descend(outputs, optimizer, loss, y, steps):
    """Return the loss before each step."""
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(outputs(), y)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def assert_close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, torch.as_tensor(np.array(expected.tolist())), rtol=0, atol=tolerance)


def batched(x, w):
    qp.AngleEmbedding(x, [0, 1], rotation="Y")
    qp.RX(w[0], 0)
    qp.CNOT([0, 1])
    qp.RY(w[1] * x[:, 0], 1)
    qp.CNOT([1, 0])
    qp.RY(w[2], 0)
    return [qp.expval(qp.Z(0)), qp.expval(qp.X(1))]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_linear_model_follows_torch_exactly(name, settings):
    (loss, reference, y), model = LOSSES[name], linear()
    options = {"learning_rate": 0.02, "loss": loss, **SETTINGS[settings]}
    future = pq.forecast(model, **options)(INPUTS, y=y, x_test=TEST)
    history = pq.train(model, steps=12, stride=5, **options)(INPUTS, y=y)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, **SETTINGS[settings])
    losses = np.array(descend(lambda: model(INPUTS), optimizer, reference, y, 12))
    assert_close(future.loss(range(12)), losses)
    assert_close(history.loss[:12], losses)
    assert_close(future.train(12), model(INPUTS))
    assert_close(future.test(12), model(TEST))
    assert_close(future.weights(12)["weight"], model.weight)
    assert_close(history.weights["bias"][-1], model.bias)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("mean", "momentum", "plain"),
        ("classes", "momentum", "plain"),
        ("classes", "nesterov", "momentum"),
        ("binary", "momentum", "decay"),
        ("probabilities", "decay", "nesterov"),
    ],
)
@pytest.mark.parametrize("wide", [False, True], ids=["few weights", "many weights"])
def test_groups_resume_from_their_buffers_and_end_where_torch_does(name, first, second, wide):
    loss, reference, y = LOSSES[name]
    inputs = INPUTS
    if wide:  # a rank of 2, so that most weights are left to their velocity and their decay
        inputs = INPUTS @ torch.tensor(np.random.default_rng(1).normal(size=(2, 7))) / 3
    model = linear(inputs.shape[1])
    optimizer = grouped(model, 0.9, SETTINGS[first], SETTINGS[second])
    descend(lambda: model(inputs + inputs.square() / 9), optimizer, reference, y, 2)
    future = pq.forecast(model, learning_rate=optimizer, loss=loss)(inputs, y=y)
    history = pq.train(model, learning_rate=optimizer, loss=loss, steps=7)(inputs, y=y)
    descend(lambda: model(inputs), optimizer, reference, y, 7)
    assert_close(future.weights(7)["weight"], model.weight)
    assert_close(history.weights["weight"][-1], model.weight)
    losses = descend(lambda: model(inputs), optimizer, reference, y, 450)
    assert future.reliability().limit_exists
    assert future.loss_floor == pytest.approx(losses[-1], abs=1e-8)
    for key, value in model.named_parameters():
        assert_close(future.weights([math.inf, 457])[key], value.expand(2, *value.shape), 1e-7)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("small", ["residual", "rate"])
def test_a_circuit_follows_torch_to_second_order(settings, small):
    logits, errors = torch.tensor(TWO_OUTPUTS.outputs.reshape(-1, 2)), []
    for size in (0.004, 0.002):
        options, rate, y = dict(SETTINGS[settings]), size, torch.tensor([0, 1, 1, 0])
        if small == "residual":
            rate, y = 1.0, (logits + size * VALUES[:4, :2]).softmax(1)
            options["weight_decay"] = size * options.get("weight_decay", 0)
        shared = {"learning_rate": rate, "loss": "cross_entropy", **options}
        future = pq.forecast(qnode(two_outputs), **shared)(X, W, y=y)
        history = pq.train(qnode(two_outputs), steps=8, **shared)(X, W, y=y)
        weights = torch.tensor(W, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=rate, **options)

        def outputs(weights=weights):
            return torch.stack(qnode(batched)(torch.tensor(X), weights), dim=1)

        descend(outputs, optimizer, functional.cross_entropy, y, 8)
        assert_close(history.weights[-1], weights)
        errors.append(np.linalg.norm(future.weights(8) - weights.detach().numpy()))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("settings", ["momentum", "nesterov", "decay"])
def test_the_stability_limit_is_where_torch_diverges(settings):
    options = {"loss": "mean", **SETTINGS[settings]}
    limit = pq.forecast(linear(), learning_rate=0.01, **options)(INPUTS, y=VALUES).max_learning_rate
    last = []
    for factor in (0.99, 1.01):
        model = linear()
        optimizer = torch.optim.SGD(model.parameters(), lr=factor * limit, **SETTINGS[settings])
        last.append(
            descend(lambda model=model: model(INPUTS), optimizer, functional.mse_loss, VALUES, 400)[-1]
        )
    assert last[0] < 2 < 100 < last[1]
    with refused("stability limit", f"{limit:.6g}"):
        pq.forecast(linear(), learning_rate=1.01 * limit, **options)(INPUTS, y=VALUES)


def test_the_slowest_rate_is_the_late_rate_of_convergence():
    future = pq.forecast(qnode(), learning_rate=0.05, momentum=0.5, weight_decay=0.01)(X, W, y=Y)
    late = round(12 / future.slowest_rate)
    distances = np.linalg.norm(future.weights([late, late + 1]) - future.weights(math.inf), axis=1)
    assert math.log(distances[0] / distances[1]) == pytest.approx(future.slowest_rate, rel=1e-3)


def test_times_may_come_in_any_order():
    def future():
        return pq.forecast(qnode(), learning_rate=0.001, momentum=0.9)(X, W, y=Y)

    times, shared = [700, 3, 256, 257, 0, 512, 300, 3], future()
    expected = future().weights(range(701))[times]
    np.testing.assert_allclose([shared.weights(t) for t in times], expected, rtol=1e-13)
    np.testing.assert_allclose(shared.weights(times), expected, rtol=1e-13)
    with refused("smaller t"):
        shared.loss(10**9)


@pytest.mark.parametrize("overlap", [False, True], ids=["separable", "one class separable"])
def test_separable_classes_have_no_limit_without_decay(overlap):
    y = torch.where(INPUTS[:, 0] > 0, 0, 1 + overlap * (CLASSES % 2))
    future = pq.forecast(linear(), learning_rate=0.5, loss="cross_entropy")(INPUTS, y=y)
    assert future.reliability().limit_exists is False
    assert math.isnan(future.loss_floor)
    assert "no known limit" in repr(future)
    with refused("separated", "weight_decay"):
        future.train(math.inf)
    future = pq.forecast(linear(), learning_rate=0.5, loss="cross_entropy", weight_decay=0.05)(INPUTS, y=y)
    assert_close(future.train(math.inf), future.train(1200))


def test_a_minimum_that_is_steeper_than_the_start_is_not_claimed():
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(model.weight, 6.0)
    future = pq.forecast(model, learning_rate=10, loss="binary_cross_entropy")(np.ones((1, 1)), y=[0.5])
    assert future.reliability().limit_exists is False
    assert abs(future.train(500) - future.train(501)) > 1
    with refused("unstable at the minimum"):
        future.loss(math.inf)


def test_a_loss_of_the_users_has_a_stability_limit_but_no_known_end():
    for loss in (lambda z, y: ((z - y) ** 2).mean(), functional.mse_loss):
        own, named = (pq.forecast(qnode(), learning_rate=0.1, loss=one)(X, W, y=Y) for one in (loss, "mean"))
        assert own.max_learning_rate == pytest.approx(named.max_learning_rate)
        assert (own.fastest_rate, own.slowest_rate) == pytest.approx((named.fastest_rate, named.slowest_rate))
        assert own.reliability().limit_exists is None
        with refused("finite t"):
            own.loss(math.inf)
        with refused("residuals"):
            own.residuals(1)


def test_training_tells_the_swings_of_momentum_from_instability():
    with warnings.catch_warnings(action="error"):
        for options in ({"momentum": 0.98}, {"weight_decay": 5.0}):
            assert pq.train(qnode(), learning_rate=0.2, steps=200, **options)(X, W, y=Y).status == "finished"
    with pytest.warns(RuntimeWarning, match="Lower learning_rate"):
        pq.train(qnode(), learning_rate=4, steps=300, momentum=0.5)(X, W, y=Y)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"momentum": 0.5, "theory": "dqntk"}, np.zeros((4, 2)), "theory='dqntk'"),
        ({"weight_decay": 0.1, "theory": "hessian"}, np.zeros((4, 2)), "theory='hessian'"),
        ({"loss": "cross_entropy", "flow": True}, Y, "flow=True"),
        ({"momentum": 1.0}, Y, "momentum=1.0"),
        ({"weight_decay": -1}, Y, "weight_decay"),
        ({"nesterov": True}, Y, "needs a momentum"),
        ({"loss": nn.MSELoss}, Y, "instance"),
        ({"loss": "cross_entropy"}, [0, 1, 2, 0], "holds 2"),
        ({"loss": "cross_entropy"}, [0, 1, 0.5, 0], "holds 0.5"),
        ({"loss": "cross_entropy"}, np.ones((4, 2)), "sums to 2"),
        ({"loss": "binary_cross_entropy"}, -np.ones((4, 2)), "holds -1"),
        ({"loss": lambda z, y: z * z}, Y, "one number"),
        ({"loss": lambda z, y: z.detach().sum()}, Y, "could not be differentiated"),
        ({"loss": lambda z, y: 1.0}, Y, "could not be differentiated"),
        ({"loss": lambda z, y: (z - 5).log().sum()}, Y, "not finite"),
    ],
)
def test_what_cannot_be_forecast_is_refused(options, y, message):
    with refused(message):
        pq.forecast(qnode(two_outputs), learning_rate=0.1, **options)(X, W, y=y, x_test=X_TEST)


def test_settings_are_never_ignored():
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    with refused("momentum=0.9 would be ignored"):
        pq.forecast(model, learning_rate=optimizer, momentum=0.9)
    with refused("momentum=0.5"):
        pq.qntk(model, learning_rate=optimizer)
    with refused("one output for each class"):
        pq.train(qnode(), learning_rate=0.1, steps=1, loss="cross_entropy")(X, W, y=Y)


def test_a_weight_without_a_rate_does_not_decay():
    model = linear()
    options = {"momentum": 0.5, "weight_decay": 0.3}
    future = pq.forecast(model, learning_rate={"weight": 0.01, "bias": 0}, **options)(INPUTS, y=VALUES)
    optimizer = torch.optim.SGD([model.weight], lr=0.01, **options)
    descend(lambda: model(INPUTS), optimizer, LOSSES["sum"][1], VALUES, 200)
    assert_close(future.weights(math.inf)["bias"], model.bias)
    assert_close(future.weights(math.inf)["weight"], model.weight)
