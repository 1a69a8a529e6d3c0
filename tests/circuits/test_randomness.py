"""A circuit that draws random numbers is drawn again wherever a plain loop would draw it again."""

import random
from types import SimpleNamespace

import numpy as np
import pennylane as qp
import pytest
import torch
from scipy import stats

import pennylane_qntk as pq
from tests.circuits.probes import plain_jacobian, turning_by
from tests.support.oracle import assert_close

pytestmark = [
    pytest.mark.falls_back("is random", "drawn at random"),
    pytest.mark.filterwarnings("ignore::pennylane_qntk.FallbackWarning"),
]
W = np.array([0.7])
GENERATOR = np.random.default_rng(0)


class Holder:
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def flip(self):
        return self.generator.random() < 0.1


HOLDER, SETTINGS, COIN = Holder(), SimpleNamespace(generator=np.random.default_rng(2)), stats.bernoulli(0.1)
COIN.random_state = np.random.default_rng(3)
RARE_FLIPS = {
    "legacy NumPy": lambda: np.random.random() < 0.1,  # noqa: NPY002
    "standard library": lambda: random.random() < 0.1,
    "a global generator": lambda: GENERATOR.random() < 0.1,
    "an attribute": lambda: HOLDER.flip(),
    "a namespace": lambda: SETTINGS.generator.random() < 0.1,
    "a distribution": lambda: COIN.rvs(),
}


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("source", RARE_FLIPS)
def test_rare_events_happen_at_their_rate(source, jit):
    np.random.seed(0), random.seed(0)  # noqa: NPY002
    flip = RARE_FLIPS[source]
    jacobian = pq.jacobian(turning_by(lambda x, w: [w[0] + x + np.pi * flip()]), jit=jit)
    first, second = (jacobian(np.zeros(150), W)[:, 0] for _ in range(2))
    assert_close(abs(first), np.full(150, np.cos(0.3) * np.sin(0.7)))
    assert 0.02 < np.mean(first > 0) < 0.22 and not np.array_equal(first, second)


def test_a_generator_made_inside_is_redrawn_unless_it_is_seeded():
    fresh = turning_by(lambda x, w: [np.sin(w[0]) + x + np.random.default_rng().normal()])
    assert len(set(pq.jacobian(fresh)(np.zeros(5), W)[:, 0])) == 5

    def seeded(x, w):
        random.seed(3)
        shift = random.random() + np.random.default_rng(5).normal() + np.random.RandomState(6).normal()
        return [w[0] + x + shift]

    circuit, data = turning_by(seeded), np.arange(3.0)
    assert pq.plan(circuit)(data, W).tracing == "traced"
    assert_close(pq.jacobian(circuit)(data, W), plain_jacobian(circuit, data, W), 1e-8)


def test_a_step_of_training_takes_outputs_and_gradient_from_one_draw():
    @qp.qnode(qp.device("default.qubit"))
    def circuit(w):
        qp.RY(w[0] + GENERATOR.normal(), 0)
        return qp.expval(qp.Z(0)), qp.expval(qp.X(0))

    # Any one draw has length 1, so with targets of zero its gradient vanishes.
    history = pq.train(circuit, learning_rate=0.5, steps=6, stride=3)(W, y=np.zeros(2))
    assert_close(history.weights[-1], W)
    assert len(set(history.outputs[:, 0, 0])) == 3


@pytest.mark.parametrize(
    "template",
    [
        lambda: qp.QDrift(qp.X(0) @ qp.X(1) + 0.7 * qp.Z(0) + 0.4 * qp.Y(1), 1.0, n=3),
        lambda: qp.adjoint(qp.RandomLayers(np.ones((2, 3)), range(2), seed=None)),
    ],
)
def test_unseeded_templates_are_drawn_at_each_call(template):
    def function(w):
        qp.RY(w[0], 0)
        template()
        return qp.expval(qp.Z(0))

    on_the_plugin = qp.QNode(function, qp.device("qntk.qubit"))
    jacobian = pq.jacobian(qp.QNode(function, qp.device("default.qubit")), jit=True)
    for call in (on_the_plugin, jacobian):
        assert len({round(float(np.ravel(call(W))[0]), 9) for _ in range(40)}) > 2


def test_a_generator_without_a_seed_is_noticed_even_if_its_draws_agree():
    circuit = turning_by(lambda x, w: [w[0] + x + (np.random.default_rng().random() < 1e-12)])
    assert "random" in pq.plan(circuit)(np.zeros(2), W).fallbacks[0]


@pytest.mark.parametrize(
    ("shots", "call"),
    [
        (None, lambda circuit, data: pq.kernel_operator(circuit)(data, W) @ np.ones(2)),
        (None, lambda circuit, data: pq.dqntk(circuit)(data, W)),
        (
            None,
            lambda circuit, data: (
                pq.qntk(circuit)(data, torch.tensor(W, requires_grad=True)).sum().backward()
            ),
        ),
        (1, lambda circuit, data: pq.qntk(circuit)(data, W)),
        (100, lambda circuit, data: pq.qntk(circuit)(data, torch.tensor(W, requires_grad=True))),
    ],
)
@pytest.mark.parametrize("data", [np.array([1.0, -1.0]), np.array([-1.0, 1.0])])
def test_two_draws_are_never_combined(shots, call, data):
    circuit = turning_by(lambda x, w: [w[0] + (GENERATOR.normal() if x > 0 else 0.0)])
    with pytest.raises(ValueError, match="would mix different draws"):
        call(qp.set_shots(circuit, shots), data)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_layer_differentiates_its_draw_when_only_some_samples_are_random(sign):
    @qp.qnode(qp.device("default.qubit"))
    def circuit(inputs, w):
        qp.RY(w + torch.randn(()) if inputs[0] > 0 else w, 0)
        return qp.expval(qp.Z(0)), qp.expval(qp.X(0))

    layer = pq.nn.QuantumLayer(circuit, {"w": ()}).double()
    cosines, sines = layer(sign * torch.linspace(-1, 1, 6).double()[:, None]).T
    cosines.sum().backward()
    assert_close(layer.w.grad, -sines.sum().detach())
