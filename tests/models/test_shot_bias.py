"""Figures from shots, averaged over many runs, against the same figures without shots."""

import math

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from pennylane_qntk.results import archive
from tests.support.oracle import assert_close, oracle_of

X, W = np.array([0.3, 1.1, -0.6]), np.array([0.4, 0.5])


def circuit(shots, measure=lambda: qp.expval(qp.Z(0)), device="default.mixed"):
    def function(x, w):
        qp.RY(x + w[0], 0)
        qp.RX(w[1], 0)
        return measure()

    return qp.QNode(function, qp.device(device), shots=shots)


Y = np.cos(X + W[0]) * np.cos(W[1]) + 0.1


def score(estimates, exact):
    """The largest distance of a mean from its exact value, in standard errors."""
    estimates = np.array(estimates)
    return np.max(np.abs(estimates.mean(0) - exact) / (estimates.std(0) / len(estimates) ** 0.5 + 1e-12))


def own_square(outputs, y):
    return ((outputs - y) ** 2 * np.array([1.0, 2.0, 3.0])).sum()


@pytest.mark.parametrize("shots", [1, 5])
@pytest.mark.parametrize("loss", ["sum", "mean", own_square])
def test_the_loss_of_training_is_unbiased(loss, shots):
    settings = {"learning_rate": 1e-12, "loss": loss, "stride": 50}
    exact = pq.train(circuit(None), steps=0, **settings)(X, W, y=Y).loss[0]
    history = pq.train(circuit(shots), steps=300, seed=0, **settings)(X, W, y=Y)
    assert score(history.loss, exact) < 4
    assert score(history.loss, exact + 0.5 * 3 / shots) > 4  # a bias of the usual size would show


def test_a_loss_that_is_not_quadratic_is_that_of_the_measured_outputs():
    history = pq.train(circuit(5), learning_rate=0.1, steps=3, loss=torch.nn.L1Loss(), seed=0)(X, W, y=Y)
    assert_close(history.loss, np.abs(history.outputs - Y).mean(axis=1))


RECIPES = {
    "frozen": {},
    "mean flow": {"loss": "mean", "flow": True},
    "hessian": {"theory": "hessian"},
    "momentum": {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1},
    "own": {"loss": own_square},
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_forecast_removes_exactly_what_noise_in_the_outputs_adds_to_its_loss(name):
    """Over the starts ``z + e`` and ``z - e`` for each error, the noise has the stated covariance."""
    exact = pq.forecast(circuit(None), learning_rate=0.1, **RECIPES[name])(X, W, y=Y)
    errors, times = (
        np.random.default_rng(0).normal(0, 0.3, (4, 3)),
        [0, 1, 7, 300, math.inf][: 5 - (name == "own")],
    )
    settings = {key: value for key, value in vars(exact.inputs).items() if key != "frozen"}
    settings |= {"output_errors": errors, "error_shares": np.full(4, 0.25)}
    noisy = [
        pq.Forecast(type(exact.inputs)(**settings | {"outputs": exact.inputs.outputs + error}), exact.view)
        for error in (*errors, *-errors)
    ]
    assert_close(np.mean([each.loss(times) for each in noisy], axis=0), exact.loss(times))
    if name != "own":
        assert_close(np.mean([each.loss_floor for each in noisy]), exact.loss_floor)


@pytest.mark.parametrize("theory", ["frozen", "dqntk", "hessian"])
def test_the_starting_loss_of_a_forecast_is_unbiased(theory):
    forecast = pq.forecast(
        circuit(20), learning_rate=0.01, theory=theory, seed=np.random.default_rng(0), jit=True
    )
    assert score([forecast(X, W, y=Y).loss(0) for _ in range(150)], 0.015) < 4


def test_a_saved_forecast_keeps_its_correction_and_one_of_version_1_its_loss(tmp_path, monkeypatch):
    future, path = pq.forecast(circuit(20), learning_rate=0.1, seed=0)(X, W, y=Y), tmp_path / "forecast"
    pq.save(future, path)
    assert_close(pq.load(path).loss([0, 5, math.inf]), future.loss([0, 5, math.inf]))
    kind, content = archive.read(path)
    del content["output_errors"], content["error_shares"]
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 1)
        archive.write(path, kind, content)
    plain = np.sum((future.train(0) - Y) ** 2) / 2
    assert_close(pq.load(path).loss(0), plain)
    assert future.loss(0) < plain - 0.01


VARIANCES = {
    "word": lambda: qp.var(qp.Z(0)),
    "sum": lambda: qp.var(qp.Z(0) + 0.5 * qp.X(0) + 0.3 * qp.I(0)),
    "matrix": lambda: qp.var(qp.Hermitian(np.array([[1.0, 0.5], [0.5, 0.2]]), 0)),
    "bits": lambda: qp.measurements.VarianceMP(eigvals=[1.0, -2.0], wires=qp.wires.Wires(0)),
}


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.parametrize("name", VARIANCES)
def test_a_variance_has_an_unbiased_value_kernel_and_loss(name, shots):
    exact = oracle_of(circuit(None, VARIANCES[name], "default.qubit"), X[:1], W)
    samples, diagonal = np.full(3000, X[0]), [(k, k) for k in range(3000)]
    train = pq.train(circuit(shots, VARIANCES[name]), learning_rate=1e-12, loss="mean", steps=9, seed=0)
    history = train(samples, W, y=np.zeros(len(samples)))
    assert score(history.outputs.ravel(), exact.outputs.item()) < 4
    assert score(history.kernel_entries(diagonal).ravel(), exact.kernel.item()) < 4
    assert score(history.loss, exact.outputs.item() ** 2) < 5


def test_a_variance_has_an_unbiased_meta_kernel():
    exact = pq.dqntk(circuit(None, VARIANCES["word"]))(X[:1], W).item()
    fixed = lambda rng, shape: np.broadcast_to(W, shape)  # noqa: E731
    drawn = pq.ensemble(circuit(2, VARIANCES["word"]), draws=20_000, init=fixed, seed=0)(X[:1], W)
    value, error = drawn.meta_kernel("trace").mean
    assert abs(value - exact) < 4 * error < 0.2


@pytest.mark.parametrize(("transform", "shots"), [(pq.dqntk, 2), (pq.qntk, 1), (pq.qntk, 2)])
def test_the_transforms_of_a_tape_are_unbiased(transform, shots):
    def tape(shots):
        return qp.tape.QuantumScript([qp.RY(0.7, 0)], [qp.expval(qp.Z(0))], shots)

    def chances(shifted):
        return (
            np.cos(
                np.ravel(shifted.get_parameters(trainable_only=False)[0])[0] / 2 - np.array([0, np.pi / 2])
            )
            ** 2
        )

    (tapes, combine), random = transform(tape(shots)), np.random.default_rng(0)
    values = [
        combine([random.multinomial(shots, chances(each)) / shots for each in tapes]) for _ in range(400)
    ]
    exact = np.sin(0.7) ** 2 * (-np.cos(0.7) if transform is pq.dqntk else 1)
    assert score(values, exact) < 4


def layer(shots):
    def function(inputs, w):
        qp.RY(inputs[..., 0] + w[0], 0)
        qp.RX(w[1], 0)
        return qp.expval(qp.Z(0)), qp.expval(qp.Y(0))

    qnode = qp.QNode(function, qp.device("default.mixed", seed=0), shots=shots)
    return pq.nn.QuantumLayer(qnode, {"w": 2}, init_method={"w": torch.tensor(W)}).double()


@pytest.mark.parametrize("loss", ["mean", torch.nn.MSELoss(reduction="sum")])
def test_the_trace_and_the_loss_of_a_monitor_are_unbiased(loss):
    inputs, y, model = torch.tensor(X[:, None]), np.c_[Y, Y * 0], layer(2)
    exact = pq.nn.KernelMonitor(layer(None), None, inputs, y, loss=loss).latest
    monitor = pq.nn.KernelMonitor(model, None, inputs, y, loss=loss)
    for _ in range(80):
        model(inputs)  # moves the device's stream on, as training would
        monitor.step()
    for name in ("trace", "loss"):
        assert score([scalars[name] for scalars in monitor.scalars.values()], exact[name]) < 4
    kernel, start = (monitor.history.kernel(step).numpy() for step in (80, 0))
    assert_close(monitor.latest["max_eigenvalue"], np.linalg.eigvalsh(kernel)[-1])
    assert_close(monitor.latest["drift"], np.linalg.norm(kernel - start) / np.linalg.norm(start))


def test_the_loss_of_a_module_is_unbiased_between_records():
    inputs, y = torch.tensor(X[:, None]), np.c_[Y, Y * 0]
    exact = pq.train(layer(None), learning_rate=1e-12, steps=0)(inputs, y=y).loss[0].item()
    assert (
        score(pq.train(layer(2), learning_rate=1e-12, steps=150, stride=150)(inputs, y=y).loss.numpy(), exact)
        < 4
    )


@pytest.mark.parametrize("measure", [qp.state, lambda: qp.probs(0)])
def test_entries_of_a_sampled_kernel_are_those_of_the_whole(measure):
    y = np.zeros((3, 2))
    history = pq.train(circuit(5, measure), learning_rate=0.1, steps=0, seed=0)(X, W, y=y)
    kernel = history.kernel()
    assert_close(history.kernel_entries(list(np.ndindex(kernel.shape)))[0], kernel.ravel())
    assert_close(history.kernel_entries([(-1, -1), (-2, -1)])[0], kernel[[-1, -2], -1])
