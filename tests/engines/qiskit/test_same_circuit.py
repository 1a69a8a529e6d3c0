"""On a noisy device, a transform differentiates the circuit that the plain QNode runs."""

import functools

import numpy as np
import pennylane as qp
import pytest
from qiskit_aer import AerSimulator, noise
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2

import pennylane_qntk as pq

X, W = np.array([0.4, 1.1]), np.array([0.7, 1.9])
MATRIX = np.array([[1, 0.3j], [-0.3j, 2]])
LEVELS = pytest.mark.parametrize("level", range(4))

GATES = [
    lambda x, w, a, b: [qp.CNOT([a, b]) for _ in range(4)],
    lambda x, w, a, b: (qp.RX(0.0, a), qp.RY(np.pi / 2, b), qp.H(a), qp.H(a)),
    lambda x, w, a, b: (qp.IsingZZ(w[0], [a, b]), qp.adjoint(qp.IsingZZ(w[0], [a, b]))),
    lambda x, w, a, b: (qp.IsingXX(0.3, [a, b]), qp.CZ([a, b]), qp.SWAP([a, b])),
    lambda x, w, a, b: qp.CRot(w[1], 0.0, x[0], [a, b]),
    lambda x, w, a, b: qp.ctrl(qp.RY(w[1], b), a, control_values=0),
    lambda x, w, a, b: (qp.evolve(qp.X(a) @ qp.X(b), w[1]), qp.evolve(2 * qp.Y(a), 0.3)),
    lambda x, w, a, b: qp.TrotterProduct(qp.Y(a) @ qp.Y(b) + 0.5 * qp.X(a), w[0]),
    lambda x, w, a, b: qp.IQPEmbedding(x, [a, b]),
    lambda x, w, a, b: qp.SingleExcitation(w[0] * x[1], [a, b]),
    lambda x, w, a, b: (qp.ControlledPhaseShift(w[0], [a, b]), qp.IsingXY(w[1], [a, b])),
    lambda x, w, a, b: (qp.CRX(w[0], [a, b]), qp.adjoint(qp.CRZ(w[1], [a, b])), qp.H(b)),
    lambda x, w, a, b: (qp.PSWAP(w[0], [a, b]), qp.PauliRot(w[1], "XYZ", range(3))),
    lambda x, w, a, b: (qp.adjoint(qp.IsingXY(w[0], [a, b])), qp.FermionicSWAP(w[1], [a, b])),
]
MEASUREMENTS = [
    lambda: qp.expval(qp.X(0) @ qp.Z(1) + qp.Y(2) + 0.5 * qp.Z(1)),
    lambda: qp.probs([2, 0]),
    lambda: qp.var(qp.Hermitian(MATRIX, 1)),
    lambda: qp.expval(qp.Hadamard(0)),
    lambda: qp.expval(qp.Projector([0, 1], [0, 1])),
]


@functools.cache
def bogota(level, wires=3):
    return pq.noisy_device(FakeBogotaV2(), wires, optimization_level=level)


def assert_same_circuit(qnode, data=X[None], **options):
    def plain(weights):
        return np.ravel([qnode(x, weights) for x in data])

    outputs = pq.linearize(qnode, **options)(data, W)(W)
    np.testing.assert_allclose(np.ravel(outputs), plain(W), rtol=0, atol=1e-11)
    slopes = np.transpose([(plain(W + step) - plain(W - step)) / 2e-5 for step in 1e-5 * np.eye(2)])
    jacobian = pq.jacobian(qnode, **options)(data, W)
    np.testing.assert_allclose(jacobian.reshape(slopes.shape), slopes, rtol=0, atol=1e-8)


@pytest.mark.parametrize("seed", range(len(GATES)))
def test_random_circuits(seed):
    random = np.random.default_rng(seed)
    steps = [(GATES[k], random.permutation(3)[:2].tolist()) for k in (seed, random.integers(len(GATES)))]

    @qp.qnode(bogota(seed % 4))
    def circuit(x, w):
        for wire in range(3):
            qp.RY(w[wire % 2] + x[0], wire)
        for gates, wires in steps:
            gates(x, w, *wires)
        return MEASUREMENTS[seed % 5]()

    assert_same_circuit(circuit)


def folded_by_hand(x, w):
    qp.RY(w[0] + x[0], 0)
    qp.RX(w[1], 1)
    for _ in range(7):
        qp.CNOT([0, 1])
    return qp.expval(qp.Z(1))


@LEVELS
def test_each_repeated_gate_adds_its_noise(level):
    device = pq.noisy_device(FakeBogotaV2(), 2, optimization_level=level)
    device.noise_model = noise.NoiseModel()
    device.noise_model.add_all_qubit_quantum_error(noise.depolarizing_error(0.05, 2), "cx")
    found = pq.jacobian(qp.QNode(folded_by_hand, device))(X[None], W)[0, 0]
    assert found == pytest.approx(-(0.95**7) * np.sin(W[0] + X[0]) * np.cos(W[1]), abs=1e-11)


def test_on_aer_s_own_engine():
    assert_same_circuit(qp.QNode(folded_by_hand, bogota(2)), engine="device")


def test_zero_noise_extrapolation():
    qnode = qp.QNode(folded_by_hand, bogota(3))
    assert_same_circuit(
        qp.noise.mitigate_with_zne(qnode, [1, 3], qp.noise.fold_global, qp.noise.richardson_extrapolate)
    )


def test_a_mid_circuit_measurement():
    @qp.qnode(bogota(2))
    def circuit(x, w):
        qp.RY(w[0] + x[0], 0)
        qp.cond(qp.measure(0), qp.RY)(w[1], 1)
        return qp.expval(qp.Z(1))

    assert_same_circuit(circuit)


@pytest.mark.falls_back("transpiled anew")
@pytest.mark.falls_back("transpiled for each set of angles")
def test_states_that_are_transpiled_for_each_sample():
    @qp.qnode(bogota(1))
    def circuit(x, w):
        qp.AmplitudeEmbedding(x, range(3), normalize=True)
        qp.RY(w[0], 0)
        return qp.expval(qp.Z(0) @ qp.Z(2))

    assert_same_circuit(circuit, np.array([np.arange(1.0, 9), np.eye(8)[0]]))


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("name", ["qiskit.aer", "qiskit.remote"])
def test_the_plugin_s_devices_cancel_the_same_gates(name, level):
    def only_probabilities(x, w):
        for op in qp.tape.make_qscript(folded_by_hand)(x, w).operations:
            qp.apply(op)
        return qp.probs(1)

    model = noise.NoiseModel(["cx", "rz", "sx", "x"])
    model.add_all_qubit_quantum_error(noise.depolarizing_error(0.2, 2), "cx")
    backend = AerSimulator.from_backend(FakeBogotaV2(), noise_model=model, seed_simulator=1)
    device = qp.device(name, 2, backend=backend, optimization_level=level, initial_layout=[0, 1])
    qnode, weights = qp.QNode(only_probabilities, device, shots=4000), W / 10
    mean = 0.8 ** (1 if level else 7) * np.cos(weights[0] + X[0]) * np.cos(weights[1])
    for found in qnode(X, weights), pq.linearize(qnode, seed=0)(X[None], weights)(weights)[0]:
        assert found[0] == pytest.approx((1 + mean) / 2, abs=0.035)  # the deviation is below 0.008


def test_shot_vectors_of_statistics_on_a_plain_qnode():
    qnode = qp.QNode(folded_by_hand, pq.noisy_device(FakeBogotaV2(), 2, seed=0))
    few, many = qp.set_shots(qnode, [1, 40_000])(X, W)
    assert abs(few) == 1 and many == pytest.approx(qnode(X, W), abs=0.025)
