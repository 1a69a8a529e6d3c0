"""``train`` with ``optimizer=`` against loops that torch and PennyLane run themselves."""

import copy

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq

pytestmark = pytest.mark.filterwarnings("ignore:The loss still bounces")
RANDOM = np.random.default_rng(0)
X, Y, A, B, STEPS = RANDOM.normal(size=5), RANDOM.uniform(-1, 1, 5), *RANDOM.normal(size=(2, 2)), 12
TORCH = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}


@qp.qnode(qp.device("default.qubit"))
def circuit(x, a, b):
    qp.RY(x * a[0] + b[0], 0)
    qp.RX(x * a[1] + b[1], 1)
    qp.CNOT([1, 0])
    return qp.expval(qp.Z(0))


def tensors():
    return [torch.tensor(values, requires_grad=True) for values in (A, B)]


def torch_path(optimizer, a, b, steps=STEPS):
    path = []
    for _ in range(steps):
        a.grad = b.grad = None
        ((circuit(torch.tensor(X), a, b) - torch.tensor(Y)).square().sum() / 2).backward()
        optimizer.step()
        path.append(torch.cat([a, b]).detach().numpy())
    return path


def our_path(a, b, **recipe):
    return np.hstack(pq.train(circuit, steps=STEPS, **recipe)(X, a, b, y=Y).weights)[1:]


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["adam", "adamw", "rmsprop", "adagrad"])
def test_a_name_has_torchs_defaults(name):
    a, b = tensors()
    assert_same(our_path(A, B, optimizer=name), torch_path(TORCH[name]([a, b]), a, b))


@pytest.mark.parametrize("name", TORCH)
def test_a_name_takes_rates_by_group_and_weight_decay(name):
    a, b = tensors()
    theirs = TORCH[name]([{"params": [a], "lr": 0.05}, {"params": [b], "lr": 0.002}], weight_decay=0.3)
    ours = our_path(A, B, optimizer=name, learning_rate={"a": 0.05, "b": 0.002}, weight_decay=0.3)
    assert_same(ours, torch_path(theirs, a, b))


@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sgd", {"momentum": 0.8, "nesterov": True}),
        ("adam", {"betas": (0.5, 0.6), "eps": 1e-2, "amsgrad": True, "weight_decay": 0.1}),
        ("adamw", {"betas": (0.7, 0.8), "weight_decay": 0.5}),
        ("rmsprop", {"alpha": 0.7, "momentum": 0.5, "centered": True, "eps": 1e-2}),
        ("adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ],
)
def test_a_torch_optimiser_goes_on_from_its_state_and_is_left_alone(name, settings, earlier_steps):
    a, b = tensors()
    optimizer = TORCH[name]([{"params": [a]}, {"params": [b], "lr": 0.01}], lr=0.05, **settings)
    torch_path(optimizer, a, b, earlier_steps)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    ours = our_path(a, b, optimizer=optimizer)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    assert_same(ours, torch_path(optimizer, a, b))


def test_weights_that_the_optimiser_lacks_stay_put():
    a, b = tensors()
    optimizer = torch.optim.AdamW([a], lr=0.05)
    assert_same(our_path(a, b, optimizer=optimizer), torch_path(optimizer, a, b))


@pytest.mark.parametrize(
    "make",
    [
        qp.AdamOptimizer,
        lambda: qp.AdamOptimizer(0.05, beta1=0.6, beta2=0.7, eps=0.1),
        lambda: qp.RMSPropOptimizer(0.05, decay=0.6, eps=0.1),
        lambda: qp.AdagradOptimizer(0.05, eps=0.1),
        lambda: qp.MomentumOptimizer(0.05, 0.5),
        qp.GradientDescentOptimizer,
    ],
)
def test_a_pennylane_optimiser_keeps_its_own_formula(make):
    optimizer, weights, path = make(), [qp.numpy.array(A), qp.numpy.array(B)], []
    for _ in range(STEPS):
        weights = optimizer.step(lambda a, b: ((circuit(X, a, b) - Y) ** 2).sum() / 2, *weights)
        path.append(np.concatenate(weights))
    assert_same(our_path(A, B, optimizer=make()), path)


def test_a_module_trains_as_in_its_own_loop():
    module = pq.nn.HybridLayer(1, 1, 3, seed=0, dtype=torch.float64)
    optimizer, x, y = (
        torch.optim.Adam(module.parameters(), 0.05),
        torch.tensor(X)[:, None],
        torch.tensor(Y)[:, None],
    )
    ours = pq.train(module, optimizer=optimizer, steps=5, loss="mean")(x, y=y).loss
    for expected in ours:
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(module(x), y)).backward()
        optimizer.step()
        assert_same(expected.item(), loss.item())


def scheduled(kind, a, b):
    torch.optim.lr_scheduler.StepLR(optimizer := kind([a, b], lr=0.1), 2)
    return {"optimizer": optimizer}


def used():
    (optimizer := qp.AdamOptimizer()).step(lambda w: w**2, qp.numpy.array(1.0))
    return optimizer


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda a, b: {}, "needs a learning_rate"),
        (lambda a, b: {"optimizer": "lion"}, "must be one of"),
        (lambda a, b: {"optimizer": torch.optim.NAdam([a, b])}, "NAdam"),
        (lambda a, b: {"optimizer": torch.optim.Adam}, "is a type"),
        (lambda a, b: {"optimizer": "adam", "momentum": 0.9}, "would be ignored"),
        (lambda a, b: {"optimizer": "adam", "learning_rate": torch.optim.SGD([a, b], 0.1, 0.9)}, "momentum"),
        (lambda a, b: {"optimizer": torch.optim.Adam([a, b]), "learning_rate": 0.1}, "its own rate"),
        (lambda a, b: {"optimizer": torch.optim.Adam([a, b]), "weight_decay": 0.1}, "would be ignored"),
        (lambda a, b: {"optimizer": torch.optim.Adam([a, b], maximize=True)}, "maximize"),
        (lambda a, b: {"optimizer": torch.optim.Adam(tensors())}, "none of the weights"),
        (lambda a, b: {"optimizer": used()}, "has taken steps"),
        (lambda a, b: scheduled(torch.optim.Adam, a, b), "scheduler"),
        (lambda a, b: scheduled(torch.optim.SGD, a, b), "scheduler"),
    ],
)
def test_what_would_not_be_followed_is_refused(recipe, message):
    a, b = tensors()
    with pytest.raises((TypeError, ValueError), match=message):
        our_path(a, b, **recipe(a, b))
