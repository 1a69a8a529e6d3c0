"""What a rate for each group must not change."""

import tracemalloc

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq


@qp.qnode(qp.device("default.qubit"))
def circuit(x, a, b):
    qp.RY(x, 0)
    for first, second in zip(a, b, strict=True):
        qp.RX(first, 0)
        qp.RY(second, 0)
    return qp.expval(qp.Z(0))


def test_rates_by_group_take_no_more_memory_than_one_rate():
    x, (a, b) = np.linspace(0, 1, 2000), np.random.default_rng(0).normal(size=(2, 50))

    def peak(rate):
        train = pq.train(circuit, steps=1, learning_rate=rate, jit=True)
        train(x, a, b, y=x)
        tracemalloc.start()
        try:
            train(x, a, b, y=x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak({"a": 1e-6, "b": 1e-7}) < 1.1 * peak(1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rate", [0.5, 1.0, 1.5])
def test_momentum_on_weights_that_stay_put_changes_nothing(rate):
    def run(momentum):
        a, b = (torch.tensor(values, requires_grad=True) for values in ([0.3, -0.8], [0.5, 1.1]))
        groups = [{"params": [a], "lr": rate}, {"params": [b], "lr": 0.0, "momentum": momentum}]
        x = np.linspace(-1, 1, 6)
        return pq.train(circuit, learning_rate=torch.optim.SGD(groups), steps=100)(x, a, b, y=np.cos(3 * x))

    plain, other = run(0.0), run(0.9)
    assert plain.status == other.status and torch.equal(plain.loss, other.loss)
