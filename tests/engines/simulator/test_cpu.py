"""Sizes at which the simulator blocks for the cache, scatters addresses and splits work between threads."""

import os
import subprocess
import sys

import numpy as np
import pennylane as qp
import pytest

import pennylane_qntk as pq
from tests.support.oracle import assert_close

GATES = [qp.RX, qp.RY, qp.RZ, qp.Rot, qp.CNOT, qp.CNOT, qp.CZ, qp.SWAP, qp.PauliX, qp.Hadamard, qp.Toffoli]
GATES += [qp.CRY, qp.IsingZZ, qp.IsingYY, qp.IsingXY, qp.DoubleExcitation, qp.ISWAP, qp.CSWAP]


def wide_circuit(seed, qubits):
    def circuit(x, w):
        rng = np.random.default_rng(seed)
        for _ in range(8 * qubits):
            gate = GATES[rng.integers(len(GATES))]
            angles = [w[rng.integers(len(w))] + x[rng.integers(len(x))] for _ in range(gate.num_params)]
            gate(*angles, wires=rng.permutation(qubits)[: gate.num_wires].tolist())
        a, b, c = rng.permutation(qubits)[:3].tolist()
        return qp.expval(qp.X(a) @ qp.Y(b) + 0.5 * qp.Z(c)), qp.probs([c, a])

    return qp.QNode(circuit, qp.device("default.qubit"))


@pytest.mark.parametrize("seed", range(8))
def test_wide_circuits_match_default_qubit(seed):
    circuit = wide_circuit(seed, qubits=9 + seed % 4)
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(19, 3)), rng.normal(size=4 if seed % 2 else 9)  # forward and reverse mode
    found = pq.jacobian(circuit)(X, w).reshape(19, 5, -1)
    for sample in (0, 18):
        flat = qp.jacobian(lambda w, x=X[sample]: qp.numpy.hstack(circuit(x, w)))
        assert_close(found[sample], flat(qp.numpy.array(w)))


def test_sine_and_cosine_hold_for_any_angle():
    @qp.qnode(qp.device("default.qubit"))
    def circuit(x, w):
        qp.RY(x, 0)
        qp.RY(w[0], 0)
        return qp.expval(qp.Z(0))

    rng = np.random.default_rng(0)
    angles = np.concatenate(
        [
            rng.normal(size=3000) * 10 ** rng.uniform(-8, 20, 3000),
            rng.normal(size=1000) * 10 ** rng.uniform(-300, 300, 1000),
            np.arange(-40, 40) * np.pi / 4,
            np.finfo(float).max * np.array([1, -1]),
        ]
    )
    assert_close(pq.jacobian(circuit)(angles, np.zeros(1))[:, 0], -np.sin(angles), 2e-15)


@pytest.mark.parametrize("device", ["default.qubit", "default.mixed"])
@pytest.mark.parametrize("angle", [3e14, 1.7e18, -1e100, 1.7e308])
@pytest.mark.parametrize("gate", [qp.RZ, qp.CRX, qp.IsingZZ, qp.IsingXY, qp.ControlledPhaseShift])
def test_huge_fixed_and_trained_angles_match_the_device(gate, angle, device):
    @qp.qnode(qp.device(device), diff_method="backprop")
    def circuit(w):
        for varied in (angle, w[0]):
            qp.Rot(0.3, 0.7, 1.1, 0)
            qp.RY(0.9, 1)
            gate(varied, range(gate.num_wires))
        return qp.expval(qp.X(0) @ qp.Z(1) + qp.Y(1))

    w = qp.numpy.array([angle])
    assert_close(pq.jacobian(circuit)(w)[0], qp.grad(circuit)(w))


def test_second_derivatives_hold_for_huge_angles():
    circuit = qp.QNode(lambda w: (qp.RY(w[0], 0), qp.expval(qp.Z(0)))[1], qp.device("qntk.qubit"))
    assert_close(qp.jacobian(qp.grad(circuit))(qp.numpy.array([1.7e18])), [[-np.cos(1.7e18)]])


@pytest.mark.parametrize("scale", [1e-100, 1e-17, 1e-9, 1e100])
@pytest.mark.parametrize("device", ["default.qubit", "default.mixed"])
@pytest.mark.parametrize(
    "observable",
    [
        lambda scale: scale * qp.Z(0) + scale * (qp.X(0) @ qp.Z(1)),
        lambda scale: qp.Hamiltonian([scale, scale], [qp.Z(0), qp.X(0) @ qp.Z(1)]),
        lambda scale: qp.Hermitian(scale * qp.matrix(qp.Z(0) + qp.X(0) @ qp.Z(1)), [0, 1]),
        lambda scale: qp.Hermitian(scale * qp.matrix(qp.Z(0) + qp.X(0)), 0),
    ],
)
def test_no_observable_is_too_small_or_too_large(observable, device, scale):
    circuit = qp.QNode(lambda w: (qp.RY(w[0], 0), qp.expval(observable(scale)))[1], qp.device(device))
    assert_close(pq.jacobian(circuit)(np.array([0.4])) / scale, [[np.cos(0.4) - np.sin(0.4)]])


def test_kernels_run_when_no_folder_is_writable(tmp_path):
    # Root ignores permissions, so the caches are pointed below a plain file.
    (tmp_path / "file").touch()
    blocked = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "x"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    script = (
        "import pennylane as qp, pennylane_qntk as pq\n"
        "circuit = qp.QNode(lambda w: (qp.RY(w[0], 0), qp.expval(qp.X(0)))[1], qp.device('default.qubit'))\n"
        "print(pq.qntk(circuit)([0.0]).item())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | blocked, capture_output=True, check=True
    )
    assert float(printed.stdout) == pytest.approx(1)
