"""Noisy circuits on the compiled engine, against backpropagation through default.mixed."""

import numpy as np
import pennylane as qp
import pytest
from scipy.stats import unitary_group

import pennylane_qntk as pq
from tests.support.oracle import Oracle, assert_close, oracle_of
from tests.support.random_circuits import random_case

X, W = np.array([[0.3, -0.8], [0.5, 0.4], [1.1, 0.2]]), np.array([0.4, -0.7, 0.2, 1.3])


def random_channel(rng, wires):
    a, b = rng.permutation(wires)[:2].tolist()
    strength = rng.choice([0.01, 0.2, 0.75, 1.0])  # the last two erase information
    kraus = np.split(unitary_group.rvs(12, random_state=rng)[:, :4], 3)
    channels = [
        lambda: qp.DepolarizingChannel(strength, a),
        lambda: qp.AmplitudeDamping(strength, a),
        lambda: qp.PhaseDamping(strength, a),
        lambda: qp.ResetError(strength / 2, strength / 4, a),
        lambda: qp.PauliError("XY", strength, [a, b]),
        lambda: qp.QubitChannel(kraus, [a, b]),
    ]
    channels[rng.integers(len(channels))]()


def noisy_circuit(seed, wires):
    def circuit(x, w):
        rng = np.random.default_rng(seed)
        if seed % 3 == 0:
            qp.AmplitudeEmbedding(qp.math.stack([x[0], w[0], 1j * x[1], w[1]]), wires[:2], normalize=True)
        for k in range(3 * len(wires)):
            a, b = rng.permutation(wires)[:2].tolist()
            qp.Rot(w[k % 4], x[k % 2], w[(k + 1) % 4] * x[0], a)
            [qp.CNOT, qp.ISWAP, qp.CY][k % 3]([a, b]) if k % 2 else qp.CRX(w[k % 3], [a, b])
            random_channel(rng, wires)
        hermitian = qp.Hermitian(np.array([[1, 2 - 1j], [2 + 1j, 0]]), wires[1])
        return (
            qp.expval(qp.Y(wires[0]) @ qp.X(wires[1]) + qp.Z(wires[-1])),
            qp.var(hermitian),
            qp.probs(wires[:2][::-1]),
        )

    return qp.QNode(circuit, qp.device("default.mixed"))


@pytest.mark.parametrize("seed", range(8))
def test_channels_of_any_strength(seed):
    circuit = noisy_circuit(seed, list(range(2 + seed % 4)))
    weights = np.resize(W, 4 if seed % 2 else 7)  # forward and reverse mode
    assert pq.plan(circuit)(X, weights).engine == "compiled"
    assert_close(pq.jacobian(circuit)(X[:2], weights), oracle_of(circuit, X[:2], weights).jacobian)


@pytest.mark.parametrize("seed", [0, 1])
def test_second_derivatives_pass_through_channels(seed):
    circuit = noisy_circuit(seed, [0, 1])
    oracle = oracle_of(circuit, X[:1], W)
    expected = np.einsum("apq,bp,cq->abc", oracle.hessian, oracle.jacobian, oracle.jacobian)
    assert_close(pq.dqntk(circuit)(X[:1], W), expected, 1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_every_gate_acts_on_a_density_matrix_as_on_a_state(seed):
    case = random_case(seed)
    mixed = qp.QNode(case.qnode.func, qp.device("default.mixed", wires=case.qnode.device.wires))
    with_silent_noise = qp.noise.insert(mixed, qp.BitFlip, 0.0, position="end")
    found = pq.jacobian(with_silent_noise)(*case.arguments.values())
    assert_close(found, Oracle(case.qnode, case.arguments).jacobian)


@pytest.mark.falls_back("channel depends on the data", "is trained")
def test_a_strength_from_the_data_is_compiled_and_a_trained_one_runs_on_the_device():
    for strength, engine in ((lambda x, w: x[0] / 2, "compiled"), (lambda x, w: w[2], "device")):

        def function(x, w, strength=strength):
            qp.RY(w[0] + x[1], 0)
            qp.DepolarizingChannel(strength(x, w), 0)
            qp.RX(w[1], 0)
            return qp.expval(qp.Z(0))

        circuit = qp.QNode(function, qp.device("default.mixed"))
        assert pq.plan(circuit)(X, W).engine == engine
        assert_close(pq.jacobian(circuit)(X, W), oracle_of(circuit, X, W).jacobian)


def test_shots_are_drawn_from_the_noisy_probabilities():
    circuit = noisy_circuit(1, [0, 1, 2])
    sampled = qp.set_shots(circuit, 10**8)
    assert pq.plan(sampled)(X, W).engine == "compiled"
    error = np.abs(pq.jacobian(sampled, seed=0)(X, W) - oracle_of(circuit, X, W).jacobian).max()
    assert 1e-5 < error < 5e-3
