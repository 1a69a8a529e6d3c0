"""Light cones for wide circuits, and single samples spread over the lanes."""

import numpy as np
import pennylane as qp
import pytest

import pennylane_qntk as pq
from tests.engines.simulator.test_cpu import wide_circuit
from tests.support.oracle import Oracle, assert_close, oracle_of


def brickwork(qubits, measure, device="default.qubit", noise=0.0):
    def circuit(x, w):
        for wire in range(qubits):
            qp.RY(x[wire % len(x)], wire)
        for layer, angles in enumerate(w):
            for wire in range(qubits):
                qp.RX(angles[wire, 0], wire)
                qp.RZ(angles[wire, 1], wire)
            for wire in range(layer % 2, qubits - 1, 2):
                qp.CNOT([wire, wire + 1]) if layer % 3 else qp.IsingZZ(
                    angles[wire, 0] * x[0], [wire, wire + 1]
                )
                if noise:
                    qp.AmplitudeDamping(noise, wire)
        return measure(qubits)

    return qp.QNode(circuit, qp.device(device))


def chain(qubits):
    terms = [qp.Z(k) @ qp.Z(k + 1) for k in range(qubits - 1)] + [0.3 * qp.Y(k) for k in range(qubits)]
    return qp.expval(qp.sum(*terms, 2.0 * qp.I(0)))


def mixture(qubits):
    hermitian = qp.Hermitian(np.array([[1, 1j], [-1j, 0]]), 6)
    return chain(qubits), qp.probs([3, 2]), qp.var(qp.X(qubits - 1) + qp.Z(0)), qp.expval(hermitian)


def arguments(qubits, layers, samples=2):
    rng = np.random.default_rng(qubits)
    return rng.normal(size=(samples, 3)), rng.normal(size=(layers, qubits, 2))


@pytest.mark.parametrize("measure", [chain, mixture])
def test_light_cones_agree_with_the_full_state_at_14_qubits(measure):
    circuit, (X, w) = brickwork(14, measure), arguments(14, 3, samples=1)
    assert pq.plan(circuit)(X, w).qubits < 12
    oracle = oracle_of(circuit, X, w)
    assert_close(pq.jacobian(circuit)(X, w), oracle.jacobian)
    assert_close(
        pq.train(circuit, learning_rate=1, steps=0)(X, w, y=oracle.outputs).outputs.ravel(), oracle.outputs
    )


def test_light_cones_pass_through_channels():
    circuit, (X, w) = brickwork(7, chain, "default.mixed", noise=0.1), arguments(7, 2, samples=1)
    assert pq.plan(circuit)(X, w).qubits < 7
    assert_close(pq.jacobian(circuit)(X, w), oracle_of(circuit, X, w).jacobian)


def test_a_far_end_does_not_change_a_wide_circuit_s_near_columns():
    X, w = arguments(200, 4)
    wide = pq.jacobian(brickwork(200, chain))(X, w).reshape(2, 4, 200, 2)
    narrow = oracle_of(brickwork(12, chain), X, w[:, :12]).jacobian.reshape(2, 4, 12, 2)
    assert_close(wide[:, :, :4], narrow[:, :, :4])


def pauli_outputs(seed, qubits):
    gates = wide_circuit(seed, qubits).func

    def circuit(x, w):
        for measurement in gates(x, w):
            qp.QueuingManager.remove(measurement)
        rng = np.random.default_rng(seed)
        words = [qp.pauli.string_to_pauli_word("".join(rng.choice(list("IIXYZ"), qubits))) for _ in range(12)]
        return qp.expval(qp.dot(rng.normal(size=11), words[1:])), qp.expval(words[0])

    return qp.QNode(circuit, qp.device("default.qubit"))


@pytest.mark.parametrize("seed", range(6))
def test_a_few_samples_give_what_they_give_in_a_large_batch(seed):
    circuit, rng = pauli_outputs(seed, 8 + seed), np.random.default_rng(seed)
    X, w = rng.normal(size=(8, 3)), rng.normal(size=5)
    few = 1 + seed % 3
    assert_close(pq.jacobian(circuit)(X[:few], w), Oracle(circuit, {"x": X[:few], "w": w}).jacobian)
    rows = 2 * few
    assert_close(pq.dqntk(circuit)(X[:few], w), pq.dqntk(circuit)(X, w)[:rows, :rows, :rows])


@pytest.mark.parametrize(
    ("measure", "engine", "words"),
    [
        (
            lambda n: qp.expval(qp.prod(*map(qp.Z, range(n)))),
            "auto",
            "40 qubits needs 32 TiB.*local observables",
        ),
        (lambda n: qp.expval(qp.Z(0)), "device", "40 qubits needs 32 TiB"),
        (lambda n: qp.probs(), "auto", "at most 20 wires"),
    ],
)
def test_forty_qubits_are_refused_where_no_light_cone_helps(measure, engine, words):
    with pytest.raises(ValueError, match=words):
        pq.qntk(brickwork(40, measure), engine=engine)(*arguments(40, 2, samples=1))
