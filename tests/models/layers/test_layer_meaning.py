"""A `QuantumLayer` computes what `TorchLayer` computes, or says why it cannot tell what is meant."""

import itertools

import pennylane as qp
import pytest
import torch
from torch.testing import assert_close

import pennylane_qntk as pq
from pennylane_qntk.nn import QuantumLayer

X = torch.tensor([[0.1, 0.5, 0.9], [0.8, 0.2, 0.3], [0.7, 0.1, 0.9], [0.0, 0.6, 1.0]], dtype=torch.double)
jits = pytest.mark.parametrize("jit", [False, True])


def layers_with(prepare, perturb=lambda weights: weights, **options):
    """Return a stock layer and ours, which embed ``prepare(inputs)``."""

    @qp.qnode(qp.device("default.qubit"))
    def circuit(inputs, weights):
        qp.AngleEmbedding(prepare(inputs), range(3), rotation="Y")
        qp.BasicEntanglerLayers(perturb(weights), range(3))
        return [qp.expval(qp.Z(1)), qp.expval(qp.X(2))]

    arguments = circuit, {"weights": (1, 3)}, {"weights": torch.tensor([[0.1, 0.2, 0.3]], dtype=torch.double)}
    return qp.qnn.TorchLayer(*arguments), QuantumLayer(*arguments, **options)


def both_passes(layer, inputs):
    inputs = inputs.clone().requires_grad_()
    outputs = layer(inputs)
    return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()])


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_weights_are_matched_by_name(order):
    @qp.qnode(qp.device("default.qubit"))
    def circuit(inputs, a, b, c):
        qp.RY(a + inputs[..., 0], 0)
        qp.RX(2 * b[0] + b[1], 0)
        qp.RY(3 * c, 0)
        return qp.expval(qp.Z(0))

    start = {"a": torch.tensor(0.2), "b": torch.tensor([0.9, -0.4]), "c": torch.tensor(0.5)}
    shapes = {name: tuple(start[name].shape) for name in order}
    stock, ours = (kind(circuit, shapes, start).double() for kind in (qp.qnn.TorchLayer, QuantumLayer))
    assert_close(both_passes(ours, X), both_passes(stock, X))
    rows = [torch.autograd.grad(stock(x), list(stock.parameters())) for x in X]
    assert_close(pq.jacobian(stock)(X), torch.stack([torch.hstack(row) for row in rows]))


@jits
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x / x.std(-1, keepdim=True),
        lambda x: (x > 0.1) * 2.0 + x,
        lambda x: torch.floor(10 * x) + torch.erf(x),
        lambda x: torch.tanh(x) if torch.is_tensor(x) else x,
    ],
)
def test_training_and_evaluation_agree_with_the_stock_layer(prepare, dtype, jit):
    stock, ours = (layer.to(dtype) for layer in layers_with(prepare, jit=jit))
    assert_close(both_passes(ours, X.to(dtype)), both_passes(stock, X.to(dtype)))
    with torch.inference_mode():
        assert_close(ours(X.to(dtype)), stock(X.to(dtype)))


def test_a_detached_weight_gets_no_gradient():
    stock, ours = layers_with(lambda x: x, lambda w: torch.cat([qp.math.detach(w[:, :1]), w[:, 1:]], 1))
    assert_close(both_passes(ours, X), both_passes(stock, X))


@jits
@pytest.mark.parametrize(
    "prepare", [lambda x: x - x.mean(0), lambda x: x / x.max(), lambda x: x / x.std(), lambda x: x.flip(0)]
)
def test_mixing_is_refused_in_a_batch_and_harmless_for_one_sample(prepare, jit):
    stock, ours = layers_with(prepare, jit=jit)
    assert_close(ours(X[0]), stock(X[0]))
    assert_close(torch.vmap(ours)(X), torch.stack([stock(x) for x in X]))
    for call in (ours, pq.jacobian(stock, jit=jit)):
        with pytest.raises(ValueError, match="mixes the samples"):
            call(X)


@jits
@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x / x.abs().max().clamp(min=1),
        lambda x: x / 255 if x.max() > 1 else x,
        lambda x: torch.where(x < -1, x.mean(0), x),
    ],
)
def test_mixing_that_only_a_later_batch_shows_is_refused_then(prepare, jit):
    stock, ours = layers_with(prepare, jit=jit)
    assert_close(ours(X), stock(X))
    later = X.repeat(20, 1)
    later[37] = torch.tensor([5.0, -2.0, 0.5])
    with pytest.raises(ValueError, match="mixes the samples"):
        ours(later)


@pytest.mark.parametrize("samples", [2, 3, 4])
def test_a_circuit_that_runs_on_one_sample_only_keeps_that_meaning(samples):
    stock, ours = layers_with(lambda x: torch.stack([x[0] - x.mean(), x[1], x[2]], -1))
    assert_close(ours(X[:samples]), torch.stack([stock(x) for x in X[:samples]]))


@jits
@pytest.mark.falls_back("is random")
@pytest.mark.parametrize(
    ("prepare", "perturb"),
    [
        (lambda x: torch.nn.functional.dropout(x, 0.3), lambda w: w),
        (lambda x: x + 0.1 * torch.randn_like(x), lambda w: w),
        (lambda x: x, lambda w: w * (1 + 0.1 * torch.randn_like(w))),
    ],
)
def test_a_random_circuit_draws_as_the_stock_layer_does(prepare, perturb, jit):
    results = []
    for layer in layers_with(prepare, perturb, jit=jit):
        torch.manual_seed(0)
        results.append([both_passes(layer, inputs) for inputs in (X, X, X[0])])
    assert_close(*results)
    assert not torch.equal(results[0][0][0], results[0][1][0])


@pytest.mark.falls_back("is random")
def test_a_random_circuit_for_one_sample_is_drawn_for_each():
    stock, ours = layers_with(lambda x: torch.stack([x[0] + torch.randn(()), x[1], x[2]]))
    torch.manual_seed(0)
    expected = torch.stack([stock(x) for x in X])
    torch.manual_seed(0)
    assert_close(ours(X), expected)


def test_the_shape_of_the_result_follows_the_circuit():
    returns_probabilities = False

    @qp.qnode(qp.device("default.qubit"))
    def circuit(inputs, weight):
        qp.RY(inputs[..., 0] * weight, 0)
        qp.H(1)
        return qp.probs([0, 1]) if returns_probabilities else qp.density_matrix(0)

    layer = QuantumLayer(circuit, {"weight": 1})
    assert layer(X).shape == (4, 2, 2)
    returns_probabilities = True
    assert layer(X).shape == (4, 4)


@pytest.mark.parametrize("batch", [(0,), (2, 0)])
def test_an_empty_batch_gives_an_empty_result_and_a_zero_gradient(batch):
    layer = layers_with(lambda x: x)[1]
    outputs, _, gradient = both_passes(layer, torch.zeros(*batch, 3))
    assert (outputs.shape, outputs.dtype) == ((*batch, 2), torch.float32)
    assert not gradient.any()


def trotter_layers(time_of):
    """Return a stock layer and ours, with a template that broadcasts but declares no batch size."""

    @qp.qnode(qp.device("default.qubit"))
    def circuit(inputs, w):
        qp.RY(w, 0)
        qp.TrotterProduct(qp.X(0) + qp.Y(0), time_of(inputs))
        return qp.expval(qp.Z(0))

    return [
        kind(circuit, {"w": ()}, torch.nn.init.ones_).double() for kind in (qp.qnn.TorchLayer, QuantumLayer)
    ]


def test_mixing_is_refused_in_a_template_that_declares_no_batch():
    stock, ours = trotter_layers(lambda x: (x / x.max())[..., 0])
    assert not torch.allclose(stock(X), torch.stack([stock(x) for x in X]))
    with pytest.raises(ValueError, match="mixes the samples"):
        ours(X)


def test_indexing_of_the_batch_is_refused_in_a_template_that_declares_no_batch():
    with pytest.raises(ValueError, match="picks a sample"):
        pq.jacobian(trotter_layers(lambda x: x[0])[0])(X[:3])


def test_a_template_that_declares_no_batch_takes_a_batch_that_is_not_mixed():
    # The samples take different branches, so one trace cannot vouch for them all.
    def time_of(x):
        times = [row[0] if row[0] > 0.5 else -row[1] for row in x.reshape(-1, 3)]
        return torch.stack(times).reshape(x.shape[:-1])

    stock, ours = trotter_layers(time_of)
    assert_close(ours(X), stock(X))
