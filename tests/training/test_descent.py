"""The descent loop, on minibatches, against loops written with torch's own optimisers and losses."""

import dataclasses
import itertools

import numpy as np
import pennylane as qp
import pytest
import torch
from torch.nn import functional

import pennylane_qntk as pq
from pennylane_qntk.models.building import builder_for
from pennylane_qntk.training.descent import descend, measure_gradient
from pennylane_qntk.training.losses import NAMES, checked_loss, objective_of, read_targets
from pennylane_qntk.training.optimizers import SGD, Optimizer
from tests.support.models import W, X, qnode, two_outputs
from tests.support.oracle import assert_close

# Out of order, of several sizes, with a sample twice, and as slices.
BATCHES = [np.array([2, 0]), np.array([3]), np.array([1, 3, 1]), slice(1, 4), slice(None)]
TARGETS, LABELS = np.array([[0.9, 0.2], [0.1, 0.6], [0.4, 0.0], [1.0, 0.7]]), np.array([1, 0, 0, 1])


def in_torch(outputs, y):
    return torch.cosh(outputs - y).log().mean()


def in_autograd(outputs, y):
    return qp.numpy.mean(qp.numpy.log(qp.numpy.cosh(outputs - y)))


# The loss as a user gives it, the same in torch, and the targets.
LOSSES = {
    "sum": ("sum", lambda outputs, y: functional.mse_loss(outputs, y, reduction="sum") / 2, TARGETS),
    "mean": ("mean", functional.mse_loss, TARGETS),
    "cross_entropy": ("cross_entropy", functional.cross_entropy, LABELS),
    "binary_cross_entropy": ("binary_cross_entropy", functional.binary_cross_entropy_with_logits, TARGETS),
    "torch": (in_torch, in_torch, TARGETS),
    "torch module": (*[torch.nn.CrossEntropyLoss(torch.tensor([0.3, 2.0]).double())] * 2, LABELS),
    "autograd": (in_autograd, in_torch, TARGETS),
}
# One group of torch for each weight.
GROUPS = [
    {"lr": 0.3, "momentum": 0.9, "nesterov": True, "weight_decay": 0.05},
    {"lr": 0.1, "momentum": 0.5, "nesterov": False, "weight_decay": 0.0},
    {"lr": 0.2, "momentum": 0.0, "nesterov": False, "weight_decay": 0.2},
]


def sgd(groups):
    settings = (np.array([group[name] for group in groups]) for name in GROUPS[0])
    return SGD(*settings, pull=np.zeros(len(W)), velocity=np.zeros(len(W)))


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    rates: np.ndarray

    def init(self, weights):
        return 0, np.zeros(weights.shape), np.zeros(weights.shape)

    def step(self, weights, gradient, state):
        steps, mean, square = (
            state[0] + 1,
            0.9 * state[1] + 0.1 * gradient,
            0.999 * state[2] + gradient**2 / 1000,
        )
        direction = mean / (1 - 0.9**steps) / (np.sqrt(square / (1 - 0.999**steps)) + 1e-8)
        return weights - self.rates * direction, (steps, mean, square)


def torch_path(kind, groups, name, batches=BATCHES):
    """Return the weights after each step of a torch optimiser, on the plain QNode."""
    _, loss, y = LOSSES[name]
    weights, circuit, path = [torch.tensor(w, requires_grad=True) for w in W], qnode(two_outputs), []
    optimizer = kind([{"params": [w], **group} for w, group in zip(weights, groups, strict=True)])
    for batch in batches:
        optimizer.zero_grad()
        outputs = torch.stack([torch.stack(circuit(x, weights)) for x in torch.tensor(X[batch])])
        loss(outputs, torch.tensor(y[batch])).backward()
        optimizer.step()
        path.append([w.item() for w in weights])
    return np.array(path)


def gradient_of(name, with_jacobian=False):
    """Return the function of weights and a batch that `descend` follows."""
    loss, y = checked_loss(LOSSES[name][0]), LOSSES[name][2]
    model = builder_for(qnode(two_outputs), pq.Options())((X, W), {})
    targets, library = read_targets(model, loss, y, 1)
    objective = objective_of(
        loss, library, targets, model.layout(model.data), lambda: model.outputs(model.data, model.weights)
    )
    return lambda weights, batch: measure_gradient(model, objective, weights, batch, with_jacobian)[1]


def path_of(steps):
    return np.array([weights for weights, _ in steps])


def test_every_named_loss_is_tried():
    assert set(NAMES) <= set(LOSSES)


@pytest.mark.parametrize("name", LOSSES)
def test_minibatches_follow_torch(name):
    expected = torch_path(torch.optim.SGD, GROUPS, name)
    for with_jacobian in False, True:
        assert_close(path_of(descend(sgd(GROUPS), W, gradient_of(name, with_jacobian), BATCHES)), expected)


@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.8}, {"momentum": 0.8, "nesterov": True}, {"weight_decay": 0.3}],
    ids=["rates", "momentum", "nesterov", "decay"],
)
def test_each_setting_alone_follows_torch(settings):
    plain = {"momentum": 0.0, "nesterov": False, "weight_decay": 0.0}
    groups = [{"lr": rate} | plain | settings for rate in (0.3, 0.0, 0.1)]
    steps = descend(sgd(groups), W, gradient_of("mean"), BATCHES)
    assert_close(path_of(steps), torch_path(torch.optim.SGD, groups, "mean"))


def test_by_default_every_step_is_on_all_the_samples():
    steps = itertools.islice(descend(SGD.plain(0.2, len(W)), W, gradient_of("sum")), 3)
    assert_close(path_of(steps), torch_path(torch.optim.SGD, [{"lr": 0.2}] * 3, "sum", [slice(None)] * 3))


@pytest.mark.parametrize("name", ["mean", "cross_entropy", "autograd"])
def test_a_new_optimiser_with_rates_by_group_follows_torch(name):
    rates = [0.1, 0.1, 0.003]
    steps = descend(Adam(np.array(rates)), W, gradient_of(name), BATCHES)
    assert_close(path_of(steps), torch_path(torch.optim.Adam, [{"lr": rate} for rate in rates], name))


@pytest.mark.parametrize("optimizer", [sgd(GROUPS), Adam(np.full(3, 0.1))], ids=["SGD", "Adam"])
def test_a_run_goes_on_from_any_state_that_it_yielded(optimizer):
    gradient = gradient_of("mean")
    whole = list(descend(optimizer, W, gradient, BATCHES))
    weights, state = whole[1]
    assert_close(path_of(descend(optimizer, weights, gradient, BATCHES[2:], state)), path_of(whole[2:]), 0)
    assert_close(path_of(descend(optimizer, W, gradient, BATCHES)), path_of(whole), 0)


def test_leading_axes_are_separate_runs():
    optimizer, starts = sgd(GROUPS), np.array([W, -2 * W])

    def gradient(weights, batch):
        return np.sin(weights)

    apart = [path_of(descend(optimizer, start, gradient, BATCHES)) for start in starts]
    assert_close(path_of(descend(optimizer, starts, gradient, BATCHES)), np.stack(apart, axis=1), 0)
