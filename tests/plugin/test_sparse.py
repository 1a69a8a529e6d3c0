"""Sparse observables on ``qntk.qubit``, which backpropagation alone would give a zero gradient."""

import numpy as np
import pennylane as qp
import pytest


def gradient(observable, device="qntk.qubit"):
    @qp.qnode(qp.device(device))
    def circuit(weights):
        qp.RX(weights[0], 0)
        qp.RY(weights[1], 1)
        return qp.expval(observable)

    return qp.grad(circuit)(qp.numpy.array([0.3, 0.4]))


def in_both_forms(strength):
    words = qp.Z(0) + strength * qp.X(1) @ qp.Y(0)
    return words, qp.SparseHamiltonian(words.sparse_matrix([1, 0]), [1, 0])


@pytest.mark.parametrize("build", [lambda h: h, lambda h: qp.s_prod(2, h), lambda h: h + qp.Z(1)])
def test_sparse_hamiltonians_have_the_gradient_of_their_pauli_words(build):
    for strength in (0.5, -1.2):  # one structure, so a stale matrix would show
        words, matrix = in_both_forms(strength)
        expected = gradient(build(words), "default.qubit")
        np.testing.assert_allclose(gradient(build(matrix)), expected, atol=1e-12)


@pytest.mark.falls_back("does not take its measurements")
def test_a_sparse_hamiltonian_outside_the_simulator_is_refused():
    matrix = in_both_forms(0.5)[1]

    @qp.qnode(qp.device("qntk.qubit"))
    def circuit(angle):
        qp.RX(angle, 0)
        return qp.expval(matrix), qp.purity(0)

    assert circuit(0.3)[0] == pytest.approx(np.cos(0.3))
    with pytest.raises(ValueError, match="SparseHamiltonian"):
        qp.grad(lambda angle: circuit(angle)[0])(qp.numpy.array(0.3))
