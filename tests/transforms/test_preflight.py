"""A faulty option or argument is refused before the device has run any circuit."""

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq

X, W, Y = np.array([[0.3], [1.1]]), np.array([0.4, 0.5]), np.array([0.1, 0.2])


def circuit(shots=20):
    def function(inputs, w):
        qp.RY(inputs[..., 0] + w[0], 0)
        qp.RX(w[1], 0)
        return qp.expval(qp.Z(0))

    return qp.QNode(function, qp.device("default.qubit"), shots=shots)


def broken(outputs, y):
    return outputs @ np.ones(7)


def forecast(model, **options):
    return pq.forecast(model, **{"learning_rate": 0.1} | options)


def train(model, **options):
    return pq.train(model, **{"learning_rate": 0.1, "steps": 2} | options)


def monitor(model, **options):
    return pq.nn.KernelMonitor(pq.nn.QuantumLayer(model, {"w": 2}), None, torch.tensor(X), Y, **options)


def scan(model, second, **options):
    return pq.concentration_scan(
        lambda size: (model, X, W) if size == 1 else second, [1, 2], draws=20, **options
    )


FAULTS = {
    "jacobian errors": ("errors", lambda c: pq.jacobian(c, errors="no")(X, W)),
    "qntk errors": ("errors", lambda c: pq.qntk(c, errors="no")(X, W)),
    "qntk jit": ("jit", lambda c: pq.qntk(c, jit="no")(X, W)),
    "qntk split": ("split", lambda c: pq.qntk(c, split=["v"])(X, W)),
    "qntk rates": ("learning_rate", lambda c: pq.qntk(c, learning_rate={"v": 1.0})(X, W)),
    "qntk x2": ("x2", lambda c: pq.qntk(c)(X, W, x2=[[np.nan]])),
    "dqntk contract": ("contract", lambda c: pq.dqntk(c)(X, W, contract=(None, None, [1.0]))),
    "forecast rank_tolerance": ("rank_tolerance", lambda c: forecast(c, rank_tolerance=-1)(X, W, y=Y)),
    "forecast flow": ("flow", lambda c: forecast(c, flow="no")(X, W, y=Y)),
    "forecast nesterov": ("nesterov", lambda c: forecast(c, momentum=0.5, nesterov="no")(X, W, y=Y)),
    "forecast loss": ("loss", lambda c: forecast(c, loss=broken)(X, W, y=Y)),
    "forecast rates": ("learning_rate", lambda c: forecast(c, learning_rate={"v": 1.0})(X, W, y=Y)),
    "forecast x_test": ("x_test", lambda c: forecast(c)(X, W, y=Y, x_test=np.ones((2, 3)))),
    "train loss": ("loss", lambda c: train(c, loss=broken)(X, W, y=Y)),
    "train loss without y": ("y=", lambda c: train(c, loss=lambda z, y: (z - y).sum())(X, W)),
    "train y": ("y has shape", lambda c: train(c)(X, W, y=np.ones(3))),
    "ensemble init": ("init", lambda c: pq.ensemble(c, init={"v": lambda rng, shape: 0})(X, W).kernel()),
    "ensemble entries": ("entries", lambda c: pq.ensemble(c)(X, W).kernel("some")),
    "scan build": ("build", lambda c: scan(c, None)),
    "scan init": ("init", lambda c: scan(c, (c, X, np.ones(3)), init=lambda rng, shape: np.ones((20, 2)))),
    "monitor log": ("log", lambda c: monitor(c, log="yes")),
    "monitor loss": ("size", lambda c: monitor(c, loss=lambda z, y: z + torch.ones(7))),
}


@pytest.mark.parametrize("name", FAULTS)
def test_nothing_runs_before_a_refusal(name):
    (message, action), model = FAULTS[name], circuit()
    with (
        qp.Tracker(model.device) as tracker,
        pytest.raises((TypeError, ValueError, RuntimeError), match=message),
    ):
        action(model)
    assert not tracker.totals


@pytest.mark.parametrize(
    "action",
    [
        lambda c, **options: pq.qntk(c, **options)(X, W),
        lambda c, **options: forecast(c, **options)(X, W, y=Y),
        lambda c, **options: train(c, **options)(X, W, y=Y),
        lambda c, **options: pq.ensemble(c, draws=20, **options)(X, W).kernel(),
        lambda c, **options: pq.ensemble(c, draws=20, **options)(X, W).meta_kernel(),
    ],
)
@pytest.mark.parametrize("shots", [1, 3])
def test_a_budget_counts_every_run_in_advance(action, shots):
    model = circuit(shots)
    with qp.Tracker(model.device) as tracker:
        action(model)
    spent = tracker.totals["shots"]
    action(model, max_executions=spent)
    with qp.Tracker(model.device) as tracker, pytest.raises(ValueError, match="max_executions"):
        action(model, max_executions=spent - 1)
    assert not tracker.totals


def test_a_loss_need_not_be_finite_away_from_the_outputs():
    history = train(circuit(), steps=0, loss=lambda z, y: qp.numpy.log(-z).sum())(X + 2, W)
    assert np.isfinite(history.loss).all()
