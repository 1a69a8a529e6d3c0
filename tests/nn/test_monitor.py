"""KernelMonitor records the right kernel, and leaves training alone."""

import copy
import math

import numpy as np
import pennylane as qp
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import pennylane_qntk as pq
from pennylane_qntk.nn import KernelMonitor, QuantumLayer

RNG = np.random.default_rng(0)
X, Y = (torch.tensor(RNG.normal(size=(4, 2))) for _ in range(2))
LABELS = torch.tensor([0, 1, 1, 0])


def circuit(inputs, weights):
    qp.AngleEmbedding(inputs, range(2))
    qp.BasicEntanglerLayers(weights, range(2), rotation=qp.RY)
    return [qp.expval(qp.Z(0)), qp.expval(qp.X(1))]


def network(kind=qp.qnn.TorchLayer, shots=None, **options):
    torch.manual_seed(0)
    qnode = qp.QNode(circuit, qp.device("default.qubit", seed=0), shots=shots)
    quantum = kind(qnode, {"weights": (2, 2)}, **options)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), quantum, nn.Dropout(), nn.Linear(2, 2)).double()


def update(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(X), Y)
        loss.backward()
        return loss

    optimizer.step(closure)


def oracle(model):
    model = copy.deepcopy(model).eval()
    trained, outputs = [p for p in model.parameters() if p.requires_grad], model(X)
    rows = [torch.autograd.grad(z, trained, retain_graph=True) for z in outputs.ravel()]
    jacobian = torch.stack([torch.cat([part.ravel() for part in row]) for row in rows])
    return jacobian @ jacobian.T, outputs.detach()


def test_records_match_autograd():
    model, logged = network(), {}
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    monitor = KernelMonitor(model, optimizer, X, Y, every=2, log=lambda s, step: logged.update({step: s}))
    start, y = oracle(model)[0], Y.ravel()
    for _ in range(4):
        update(model, optimizer)
    (kernel, outputs), history = oracle(model), monitor.history
    eigenvalues = torch.linalg.eigvalsh(kernel).flip(0)
    expected = {
        "max_eigenvalue": eigenvalues[0],
        "min_eigenvalue": eigenvalues[-1],
        "trace": kernel.trace(),
        "rank": 8,
        "drift": (kernel - start).norm() / start.norm(),
        "alignment": y @ kernel @ y / kernel.norm() / (y @ y),
        "loss": nn.functional.mse_loss(outputs, Y),
    }
    assert monitor.latest == pytest.approx({name: float(v) for name, v in expected.items()}, abs=1e-10)
    assert {type(value) for value in monitor.latest.values()} == {float}
    assert logged == monitor.scalars and history.steps.tolist() == list(logged) == [0, 2, 4]
    assert isinstance(history, pq.History)
    assert history.loss.isnan().tolist() == [False, True, False, True, False]
    torch.testing.assert_close(
        [history.kernel(0), history.kernel(4), history.eigenvalues[-1], history.outputs[-1]],
        [start, kernel, eigenvalues, outputs],
        atol=1e-10,
        rtol=0,
    )
    assert torch.equal(history.weights["2.weights"][-1], model[2].weights)
    for draw in (pq.plot.loss, pq.plot.eigenvalues, pq.plot.kernel_entries):
        assert draw(history, ax=Figure().subplots()).lines


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.Adam, {}),
        (lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=2), {}),
        (torch.optim.SGD, {"kind": QuantumLayer, "shots": 20}),
        (torch.optim.SGD, {"kind": QuantumLayer, "shots": 20, "seed": 3}),
    ],
    ids=["adam", "lbfgs", "seeded device", "seeded layer"],
)
def test_training_is_identical_with_the_monitor(kind, settings):
    states = []
    for watched in (False, True):
        model = network(**settings)
        optimizer = kind(model.parameters())
        if watched:
            monitor = KernelMonitor(model, optimizer, X, Y)
        for _ in range(3):
            update(model, optimizer)
        states.append([model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()])
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert len(monitor.scalars) == 4


def test_class_labels_and_a_loss_of_ones_own():
    model = network()
    scalars = KernelMonitor(model, None, X, LABELS, loss=nn.CrossEntropyLoss()).latest
    (kernel, outputs), y = oracle(model), torch.eye(2).double()[LABELS].ravel()
    assert scalars["loss"] == pytest.approx(float(nn.functional.cross_entropy(outputs, LABELS)))
    assert scalars["alignment"] == pytest.approx(float(y @ kernel @ y / kernel.norm() / 4))


def test_freezing_midway_narrows_the_kernel():
    model = network()
    monitor = KernelMonitor(model, None, X)
    model[:4].requires_grad_(False)
    monitor.step()
    torch.testing.assert_close(monitor.history.kernel(1), oracle(model)[0])
    assert monitor.history.eigenvalues.shape == (2, 8)


def test_closing_ends_the_recording():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    with KernelMonitor(model, optimizer, X, every=2) as monitor:
        update(model, optimizer)
    update(model, optimizer)
    monitor.record()
    monitor.record()
    assert monitor.history.steps.tolist() == [0, 1]


def test_divergence_warns_and_does_not_stop_the_loop():
    model = nn.Linear(2, 2)
    monitor = KernelMonitor(model, None, X)
    nn.init.constant_(model.bias, math.nan)
    with pytest.warns(RuntimeWarning, match="step 1"):
        monitor.step()
    monitor.step()
    assert (monitor.history.status, list(monitor.scalars)) == ("diverged", [0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"every": 0}, "every"),
        ({"y": Y[:3]}, "shape"),
        ({"y": LABELS + 1}, "labels"),
        ({"loss": "l1"}, "loss"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        KernelMonitor(nn.Linear(2, 2), None, X, **settings)


@pytest.mark.parametrize("shape", [(4,), (4, 1)], ids=str)
def test_a_loss_of_ones_own_gets_the_targets_that_it_pairs(shape):
    model, functional = nn.Linear(2, 1).double(), nn.functional
    z = model(X).detach().numpy()[:, 0]
    squared = np.mean((z - LABELS.numpy()) ** 2)
    logistic = np.mean(np.log1p(np.exp(z)) - z * LABELS.numpy())
    for loss, expected in (
        (lambda z, y: ((z[:, 0] - y) ** 2).mean(), squared),
        (lambda z, y: ((z - y) ** 2).mean(), squared),
        (lambda z, y: functional.binary_cross_entropy_with_logits(z.squeeze(1), y), logistic),
        (nn.BCEWithLogitsLoss(), logistic),
        (lambda z, y: functional.cross_entropy(torch.cat([0 * z, z], 1), y), logistic),
    ):
        monitor = KernelMonitor(model, None, X, LABELS.reshape(shape), loss=loss)
        assert monitor.latest["loss"] == pytest.approx(expected)
