"""Bias, error bars, noise floors, budgets and readout mitigation, against exact results."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.oracle import assert_close, oracle_of

X, W = np.array([[0.3, -0.8], [0.5, 0.4], [1.1, 0.2]]), np.array([0.4, -0.7, 0.2, 1.3])


def function(x, w):
    qp.RY(x[0] + w[0], 0)
    qp.RX(x[1] * w[1], 1)
    qp.CRY(w[2], [0, 1])
    qp.RY(w[0] - w[3], 1)
    return qp.expval(qp.Z(0) @ qp.Z(1) + 0.5 * qp.X(1)), qp.probs([1])


def amplitude(x, w):
    qp.RX(x[0] + w[0], 0)
    qp.RZ(w[1], 0)
    return qp.state()


def sampled(shots, circuit=function, device="default.mixed"):
    return qp.QNode(circuit, qp.device(device), shots=shots)


EXACT = oracle_of(sampled(None, device="default.qubit"), X, W)


def standard_scores(estimates, exact):
    estimates = np.array(estimates)
    return np.abs(estimates.mean(0) - exact) / (estimates.std(0) / len(estimates) ** 0.5 + 1e-12)


def test_the_kernel_is_unbiased_where_the_plain_product_is_not():
    random = np.random.default_rng(0)
    qntk, jacobian = (f(sampled(10), seed=random, jit=True) for f in (pq.qntk, pq.jacobian))
    assert standard_scores([qntk(X, W) for _ in range(1000)], EXACT.kernel).max() < 4
    products = [(J := jacobian(X, W)) @ J.T for _ in range(1000)]
    assert standard_scores(products, EXACT.kernel).diagonal().min() > 4


def test_the_meta_kernel_is_unbiased():
    dqntk = pq.dqntk(sampled(4), seed=np.random.default_rng(5), jit=True)
    exact = np.einsum("apq,bp,cq->abc", EXACT.hessian[:3], EXACT.jacobian[:3], EXACT.jacobian[:3])
    assert standard_scores([dqntk(X[:1], W) for _ in range(600)], exact).max() < 4


def test_the_doubled_kernel_is_unbiased():
    qntk = pq.qntk(sampled(10, amplitude), seed=np.random.default_rng(1), jit=True)
    exact = oracle_of(sampled(None, amplitude, "default.qubit"), X[:1], W[:2]).kernel
    assert standard_scores([qntk(X[:1], W[:2]) for _ in range(400)], exact).max() < 4


def test_kernels_in_a_history_and_in_torch_s_graph_are_unbiased():
    random = np.random.default_rng(2)
    history = pq.train(sampled(10), learning_rate=1e-12, steps=400, seed=random)(X, W, y=np.zeros((3, 3)))
    assert standard_scores([history.kernel(step) for step in history.steps], EXACT.kernel).max() < 4
    assert_close(history.eigenvalues[7], np.linalg.eigvalsh(history.kernel(7))[::-1][:4])
    qntk, weights = pq.qntk(sampled(10), seed=random, jit=True), torch.tensor(W, requires_grad=True)
    assert standard_scores([qntk(X, weights).detach() for _ in range(400)], EXACT.kernel).max() < 4


@pytest.mark.parametrize("transform", ["jacobian", "qntk"])
def test_error_bars_cover_at_their_stated_rate(transform):
    estimate = getattr(pq, transform)(sampled(2000), errors=True, seed=np.random.default_rng(3), jit=True)
    exact = EXACT.jacobian if transform == "jacobian" else EXACT.kernel
    scores = np.array(
        [np.abs(value - exact) / error for value, error in (estimate(X, W) for _ in range(150))]
    )
    assert np.mean(scores < 1) == pytest.approx(0.683, abs=0.04)
    assert np.mean(scores < 1.96) == pytest.approx(0.95, abs=0.02)


def test_exact_results_have_no_error():
    value, error = pq.qntk(sampled(None), errors=True)(X, W)
    assert_close(value, EXACT.kernel)
    assert not error.any()


@pytest.mark.parametrize("theory", ["frozen", "dqntk"])
@pytest.mark.filterwarnings("ignore:The limit")
def test_forecasts_do_not_amplify_noise(theory):
    def redundant(x, w):
        for k in range(4):
            qp.RY(w[k] + x[0], 0)
        return qp.expval(qp.Z(0))

    settings = {"learning_rate": 0.05, "theory": theory}
    targets = np.array([sampled(None, redundant)(x, W) for x in X]) + np.array([0.05, -0.02, 0.04])
    exact = pq.forecast(sampled(None, redundant), **settings)(X, W, y=targets)
    for seed in range(20):
        noisy = pq.forecast(sampled(10_000, redundant), seed=seed, **settings)(X, W, y=targets)
        assert noisy.rank == exact.rank == 1
        assert_close(noisy.weights(math.inf), exact.weights(math.inf), 0.02)


@pytest.mark.parametrize("device", ["default.qubit", "default.mixed", "lightning.qubit"])
def test_a_seed_reproduces_a_run(device):
    qntk = pq.qntk(sampled(50, device=device), seed=4)
    assert_close(qntk(X, W), qntk(X, W), 0)
    assert np.abs(qntk(X, W) - pq.qntk(sampled(50, device=device), seed=5)(X, W)).max() > 0


def test_planned_shots_reach_the_precision():
    shots = pq.plan(sampled(10))(X, W).shots_for(0.01)
    worst = np.std([pq.jacobian(sampled(shots), seed=seed)(X, W) for seed in range(100)], axis=0).max()
    assert 0.005 < worst < 0.011


def test_a_run_over_budget_is_refused_before_its_first_circuit():
    circuit = sampled(100, device="default.qubit")
    cost = pq.plan(circuit)(X, W).shots
    with qp.Tracker(circuit.device) as tracker, pytest.raises(ValueError, match="max_executions"):
        pq.train(circuit, learning_rate=0.1, steps=3, max_executions=3 * cost)(X, W, y=np.zeros((3, 3)))
    assert not tracker.totals
    with qp.Tracker(circuit.device) as tracker:
        pq.qntk(circuit, max_executions=cost)(X, W)
    assert sum(tracker.history["shots"]) == cost


class Misreads(qp.devices.DefaultMixed):
    """Reads 1 as 0 more often than the reverse, and each wire differently."""

    def execute(self, circuits, execution_config=None):
        def misread(tape):
            errors = [
                qp.GeneralizedAmplitudeDamping(0.1 + 0.03 * wire, 0.2, wire)
                for wire in tape.measurements[0].wires
            ]
            return tape.copy(operations=[*tape.operations, *errors])

        return super().execute([misread(tape) for tape in circuits], execution_config)


@pytest.mark.parametrize("qubits", [3, 5])  # complete calibration, and one for each qubit
def test_readout_mitigation_undoes_the_errors_exactly(qubits):
    def circuit(x, w):
        for wire in range(qubits):
            qp.RY(w[0] * x[wire % 2] + wire, wire)
        qp.CRX(w[1], [2, 0])
        word = qp.prod(qp.X(2), *(qp.Z(wire) for wire in range(qubits) if wire != 2))
        return qp.expval(word), qp.probs([1, 0])

    noisy = qp.QNode(circuit, Misreads(wires=qubits))
    expected = oracle_of(qp.QNode(circuit, qp.device("default.qubit")), X[:1], W[:2]).jacobian
    assert_close(pq.jacobian(noisy, mitigation="readout")(X[:1], W[:2]), expected)
    assert np.abs(pq.jacobian(noisy)(X[:1], W[:2]) - expected).max() > 0.01


@pytest.mark.parametrize("wires", [2, 13])
@pytest.mark.parametrize("on_executor", [False, True])
def test_a_tape_gets_no_more_shots_than_fit_in_memory(wires, on_executor, mocker):
    def parity(x, w):
        qp.RY(x + w[0], 0)
        return qp.expval(qp.prod(*map(qp.Z, range(wires))))

    shots, limit, execute = 20_001, 1_020_000 * wires, mocker.spy(qp, "execute")
    with ThreadPoolExecutor(1) as pool:
        options = {"max_memory": limit, "executor": pool if on_executor else None, "seed": 0}
        jacobian = pq.jacobian(sampled(shots, parity, "default.qubit"), **options)(X[:, 0], W[:1])
    asked = [tape.shots.total_shots for call in execute.call_args_list for tape in call.args[0]]
    assert max(asked) < shots and sum(asked) == 3 * len(X) * shots
    assert np.abs(jacobian[:, 0] + np.sin(X[:, 0] + W[0])).max() < 4 / (2 * shots) ** 0.5
