"""Which evaluations share a run, and so a budget and a random stream."""

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq


def sampled():
    def circuit(inputs, w):
        qp.RY(inputs[0] + w[0], 0)
        return qp.expval(qp.Z(0))

    return qp.QNode(circuit, qp.device("default.qubit", seed=1), shots=100)


@pytest.mark.parametrize("options", [{}, {"seed": 2, "max_executions": 150}])
def test_a_layer_inside_a_loss_stays_out_of_the_verbs_run(options):
    layer = pq.nn.QuantumLayer(sampled(), {"w": 2}, **options)

    def losses(extra):
        train = pq.train(
            sampled(), steps=2, learning_rate=0.1, seed=0, loss=lambda z, y: (z - y).square().sum() + extra()
        )
        return train(np.ones((3, 1)), torch.ones(1), y=torch.zeros(3)).loss

    assert torch.equal(losses(lambda: 0 * layer(torch.zeros(1, 1)).detach().sum()), losses(lambda: 0))


def test_a_torch_generator_seeds_the_shots():
    first, again, other = (
        pq.qntk(sampled(), seed=torch.Generator().manual_seed(seed))(np.ones((3, 1)), np.ones(1))
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
