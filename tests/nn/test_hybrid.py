import copy
import io
import pickle

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq

X = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (3, 2)))


def three_layers(**options):
    defaults = {"depth": 1, "bias_variance": 0.2, "seed": 0, "dtype": torch.float64}
    return pq.nn.HybridNetwork([2, 2, 2, 1], [4, 7, 3], **defaults | options)


def plain_forward(network, sample):
    """The same network from PennyLane's own simulator and torch's own autograd."""

    @qp.qnode(qp.device("default.qubit"), diff_method="backprop")
    def circuit(x, angles, observables):
        qp.AngleEmbedding(x, range(2), rotation="Y")
        qp.StronglyEntanglingLayers(angles, range(2))
        return [qp.expval(observable) for observable in observables]

    for layer in network.layers:
        output = layer.weight @ torch.stack(circuit(sample, layer.quantum.angles, layer.observables))
        output = output + layer.bias
        sample = torch.tanh(output)
    return output[0]


def test_kernel_and_meta_kernel_of_three_layers_match_per_sample_autograd():
    network = three_layers()

    def gradient(value):
        parts = torch.autograd.grad(
            value, list(network.parameters()), create_graph=True, materialize_grads=True
        )
        return torch.cat([part.ravel() for part in parts])

    outputs = [plain_forward(network, sample) for sample in X]
    rows = [gradient(output) for output in outputs]
    jacobian = torch.stack(rows).detach()
    meta = torch.stack([torch.stack([jacobian @ gradient(row @ v) for v in jacobian]) for row in rows])
    assert meta.abs().max() > 0.1
    for found, exact in [
        (network(X)[:, 0], torch.stack(outputs)),
        (pq.qntk(network)(X), jacobian @ jacobian.T),
        (pq.dqntk(network)(X), meta),
    ]:
        np.testing.assert_allclose(found.detach(), exact.detach(), rtol=0, atol=1e-10)


def test_first_and_second_derivatives_match_finite_differences():
    network = pq.nn.HybridNetwork([2, 2, 1], 3, depth=1, seed=0, dtype=torch.float64)
    names, values = zip(*network.named_parameters(), strict=True)

    def call(inputs, *values):
        return torch.func.functional_call(network, dict(zip(names, values, strict=True)), inputs)

    arguments = (X[:2].clone().requires_grad_(), *values)
    assert torch.autograd.gradcheck(call, arguments)
    assert torch.autograd.gradgradcheck(call, arguments)


@pytest.mark.parametrize("parametrization", ["lecun", "ntk"])
def test_initial_variances_are_those_of_each_layer(parametrization):
    options = {"weight_variance": [2, 0.5], "bias_variance": [0.3, 1.5], "parametrization": parametrization}
    network = pq.nn.HybridNetwork([2, 4000, 4000], [10, 40], seed=0, **options)
    for layer, weight, bias in zip(network.layers, [2 / 10, 0.5 / 40], [0.3, 1.5], strict=True):
        stored = layer.width if parametrization == "ntk" else 1
        for values, variance in (layer.weight, weight), (layer.bias, bias):
            tolerance = 4 * np.sqrt(2 / values.numel())
            assert values.square().mean().item() == pytest.approx(stored * variance, rel=tolerance)


def test_the_two_parametrisations_follow_one_trajectory_only_with_their_groups():
    def trajectory(parametrization, groups):
        network, outputs = three_layers(parametrization=parametrization), []
        optimiser = torch.optim.SGD(network.parameter_groups(0.2) if groups else network.parameters(), 0.2)
        for _ in range(15):
            optimiser.zero_grad()
            outputs.append(network(X))
            (outputs[-1] - X[:, :1]).square().mean().backward()
            optimiser.step()
        return torch.stack(outputs).detach()

    ntk = trajectory("ntk", groups=False)
    assert (ntk[-1] - ntk[0]).abs().max() > 0.1
    np.testing.assert_allclose(trajectory("ntk", groups=True), ntk, atol=1e-12)
    np.testing.assert_allclose(trajectory("lecun", groups=True), ntk, atol=1e-12)
    assert (trajectory("lecun", groups=False) - ntk).abs().max() > 0.01


def test_groups_hold_every_trained_parameter_once():
    network = three_layers(activation=torch.nn.PReLU())
    network.layers[1].quantum.angles.requires_grad_(False)
    grouped = [id(p) for group in network.parameter_groups(1) for p in group["params"]]
    assert sorted(grouped) == sorted(id(p) for p in network.parameters() if p.requires_grad)


def test_seeds_fix_the_weights_and_spare_the_global_generator():
    state = torch.get_rng_state()
    first, other = three_layers(), three_layers(seed=1)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(first.layers[0].quantum.angles, first.layers[1].quantum.angles)
    assert not torch.allclose(first(X), other(X))
    other.reset_parameters(torch.Generator().manual_seed(0))
    assert torch.equal(first(X), other(X))
    torch.manual_seed(0)
    assert torch.equal(first(X), three_layers(seed=None)(X))


def test_copies_compute_the_same_and_share_nothing():
    network, file = three_layers(), io.BytesIO()
    expected = network(X).detach()
    torch.save(network.state_dict(), file)
    loaded = three_layers(seed=1)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for clone in copy.deepcopy(network), pickle.loads(pickle.dumps(network)), loaded:
        assert torch.equal(clone(X), expected)
        clone.reset_parameters(5)
        assert not torch.allclose(clone(X), expected) and torch.equal(network(X), expected)


@pytest.mark.parametrize(("features", "width", "qubits"), [(1, 1, 1), (1, 16, 3), (3, 63, 3), (11, 5, 8)])
def test_default_layers_keep_batch_axes_and_see_every_feature(features, width, qubits):
    layer = pq.nn.HybridLayer(features, 2, width, seed=0)
    inputs = torch.rand(2, 3, features, generator=torch.Generator().manual_seed(0), requires_grad=True)
    outputs = layer(inputs)
    assert (layer.n_qubits, outputs.shape, outputs.dtype) == (qubits, (2, 3, 2), torch.float32)
    torch.testing.assert_close(layer(inputs[1, 2]), outputs[1, 2])
    assert torch.autograd.grad(outputs.sum(), inputs)[0].abs().amax((0, 1)).min() > 1e-4


def test_a_changed_closure_in_a_feature_map_is_seen():
    scale = 1.0
    layer = pq.nn.HybridLayer(2, 1, 3, feature_map=lambda x, wires: qp.RY(scale * x[0], 0), seed=0).double()
    expected = layer(2 * X)
    scale = 2.0
    torch.testing.assert_close(layer(X), expected)


@pytest.mark.parametrize("order", ["local", "random"])
def test_pauli_words_are_distinct_and_nested(order):
    words = pq.nn.pauli_observables(63, 3, order=order, seed=0)
    matrices = np.array([np.eye(8), *(qp.matrix(word, range(3)) for word in words)]).reshape(64, -1)
    np.testing.assert_allclose(matrices @ matrices.conj().T, 8 * np.eye(64), atol=1e-12)
    assert pq.nn.pauli_observables(20, 3, order=order, seed=0) == words[:20]
    assert len(set(pq.nn.pauli_observables(500, 60, order=order, seed=0))) == 500


def test_choosing_words_inside_a_circuit_adds_no_gates():
    with qp.queuing.AnnotatedQueue() as queue:
        pq.nn.pauli_observables(15, 2)
    assert not len(queue)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pq.nn.HybridLayer(2, 1, 16, n_qubits=2), "at least 3 qubits"),
        (lambda: pq.nn.HybridLayer(2, 1, 2, observables=[qp.Z(0)]), "Leave width out"),
        (lambda: pq.nn.HybridLayer(2, 1, observables=[qp.Z("a")]), "wire 'a'"),
        (lambda: pq.nn.HybridLayer(2, 1, observables=["ZZ"]), "list of operators"),
        (lambda: pq.nn.HybridLayer(2, 1, ansatz=qp.BasicEntanglerLayers), "angle_shape together"),
        (lambda: pq.nn.HybridLayer(2, 1, activation="tanh"), "activation must be callable"),
        (lambda: pq.nn.HybridLayer(2, 1, bias_variance=-1), "bias_variance"),
        (lambda: pq.nn.HybridLayer(2, 1, parametrization="he"), "parametrization"),
        (lambda: pq.nn.HybridLayer(3, 1)(X), "in_features=3"),
        (lambda: pq.nn.HybridNetwork([2]), "at least two sizes"),
        (lambda: pq.nn.HybridNetwork([2, 2, 1], [4]), "each of the 2 layers"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_tutorial_s_classifier_learns(run_tutorial):
    found = run_tutorial("hybrid_classifier", figures=1)
    assert found.accuracy > 0.9
    assert found.alignment[-1] < found.alignment[0] and found.drift[-1] > 0.8


@pytest.mark.parametrize("option", ["inputs", "argnums"])
def test_a_constructor_names_the_options_that_it_refuses(option):
    qnode = qp.QNode(lambda inputs, w: qp.expval(qp.Z(0)), qp.device("default.qubit"))
    arguments = {
        pq.nn.QuantumLayer: (qnode, {"w": 1}),
        pq.nn.HybridLayer: (1, 1),
        pq.nn.HybridNetwork: ([1, 1],),
        pq.nn.KernelMonitor: (torch.nn.Linear(1, 1), None, torch.ones(2, 1)),
    }
    for kind, given in arguments.items():
        assert f"``{option}``" in kind.__doc__.partition("**options:")[2]
        with pytest.raises((TypeError, ValueError), match=f"{option}="):
            kind(*given, **{option: 0})
