"""Layers that reach outside their arguments, and subclasses with steps of their own."""

import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from pennylane_qntk.nn import QuantumLayer

X = torch.tensor([[0.3], [0.8]], dtype=torch.float64)


def layer_of(angle, kind=QuantumLayer, shots=None):
    @qp.qnode(qp.device("default.qubit"), shots=shots)
    def circuit(inputs, weight):
        qp.RX(angle(inputs[..., 0], weight), 0)
        qp.RX(weight, 0)
        return qp.expval(qp.Z(0))

    return kind(circuit, {"weight": 1}, {"weight": torch.tensor(0.5)}).double()


@pytest.mark.parametrize("use", [lambda x, s: x * s, lambda x, s: s, lambda x, s: torch.erf(x * s)])
def test_a_tensor_unfrozen_after_the_first_call_is_refused(use):
    hidden = torch.tensor(0.3)
    layer = layer_of(lambda x, weight: use(x, hidden))
    layer(X)
    hidden.requires_grad_()
    with pytest.raises(ValueError, match="would not train"):
        layer(X)


def test_a_detached_outside_tensor_is_a_constant():
    hidden = torch.tensor(2.0, requires_grad=True)
    layer = layer_of(lambda x, weight: x * hidden.detach())
    torch.testing.assert_close(layer(X), (2 * X[:, 0] + 0.5).cos())


@pytest.mark.parametrize("method", ["forward", "_evaluate_qnode"])
def test_a_subclass_keeps_its_steps_and_is_planned_without_running(method):
    kind = type(
        "Doubled", (QuantumLayer,), {method: lambda self, x: 2 * getattr(QuantumLayer, method)(self, x)}
    )
    torch.testing.assert_close(pq.jacobian(layer_of(lambda x, weight: x, kind))(X), -2 * (X + 0.5).sin())
    sampled = layer_of(lambda x, weight: x, kind, shots=10)
    with qp.Tracker(sampled.qnode.device) as tracker:
        assert pq.plan(sampled)(X).engine == "device"
    assert not tracker.totals


def test_a_stock_subclass_whose_steps_would_be_skipped_is_refused():
    class Doubled(qp.qnn.TorchLayer):
        def _evaluate_qnode(self, x):
            return 2 * super()._evaluate_qnode(x)

    with pytest.raises(TypeError, match="overrides TorchLayer"):
        pq.jacobian(layer_of(lambda x, weight: x, Doubled))(X)
