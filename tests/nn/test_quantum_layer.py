"""QuantumLayer against PennyLane's own backpropagation, one sample at a time."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pennylane as qp
import pytest
import torch
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from pennylane_qntk.models.layers.forward import quantum_forward
from pennylane_qntk.nn.quantum_layer import QuantumLayer

SHAPES = {"weights": (1, 2, 3), "scale": 1}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def body(first, second, weights, scale):
    qp.RX(first * scale, 0)
    qp.RY(second, 1)
    qp.StronglyEntanglingLayers(weights, range(2))
    qp.RY(first * second, 0)


def circuit(inputs, weights, scale):
    body(inputs[0], inputs[1], weights, scale)
    return qp.expval(qp.Z(0)), qp.var(qp.X(1))


@qp.qnode(qp.device("default.qubit"))
def decorated(inputs, weights, scale):
    return circuit(inputs, weights, scale)


def qnode_of(function, device="default.qubit"):
    return qp.QNode(function, qp.device(device, wires=2))


def layer_of(function=circuit, shapes=SHAPES, device="default.qubit", **options):
    return QuantumLayer(qnode_of(function, device), shapes, **options).double()


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def oracle(x, weights, scale, function=circuit):
    results = [qnode_of(function)(sample, weights, scale) for sample in x]
    return torch.stack([torch.hstack(r) if isinstance(r, tuple | list) else r for r in results])


def as_function(layer):
    return lambda x, weights, scale: functional_call(layer, {"weights": weights, "scale": scale}, x)


def point():
    return rand(3, 2), rand(1, 2, 3), rand()


def close(found, expected, tolerance=1e-11):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def check_values_and_gradients(function, reference, arguments):
    arguments = [argument.requires_grad_() for argument in arguments]
    found, expected = function(*arguments), reference(*arguments)
    close(found, expected)
    cotangent = torch.randn_like(expected)
    close(*(torch.autograd.grad(result, arguments, cotangent) for result in (found, expected)))


@pytest.mark.parametrize("options", [{}, {"jit": True}, {"engine": "device"}])
@pytest.mark.parametrize("device", ["default.qubit", "lightning.qubit", "default.mixed"])
def test_values_and_gradients_match_backpropagation(device, options):
    function = as_function(layer_of(device=device, **options))
    for _ in range(2):
        check_values_and_gradients(function, oracle, point())


@pytest.mark.parametrize(
    "measure",
    [
        lambda: qp.expval(qp.Z(0)),
        lambda: [qp.expval(qp.Z(0))],
        lambda: (qp.expval(qp.Z(0)), qp.probs(wires=1)),
        qp.probs,
        qp.state,
        lambda: qp.density_matrix(0),
    ],
)
@pytest.mark.parametrize(
    "feature",
    [
        lambda x, i: x[i],
        lambda x, i: x[..., i],
        lambda x, i: x[:, i],
        lambda x, i: x.reshape(x.shape[0], -1).T[i],
    ],
)
def test_every_way_to_index_gives_the_same_results(feature, measure):
    def written(inputs, weights, scale, feature=feature):
        body(feature(inputs, 0), feature(inputs, 1), weights, scale)
        return measure()

    def per_sample(*arguments):
        return written(*arguments, feature=lambda x, i: x[i])

    layer = layer_of(lambda inputs, weights, scale: written(inputs, weights, scale))
    square = (rand(2, 2), *point()[1:])
    check_values_and_gradients(as_function(layer), lambda *a: oracle(*a, per_sample), square)
    close(layer(square[0][1]), layer(square[0])[1])


def test_a_batch_axis_that_the_bare_sample_would_broadcast_over_is_kept():
    def flattening(inputs, weights):
        qp.AngleEmbedding(inputs.reshape(inputs.shape[0], -1), range(2))
        qp.BasicEntanglerLayers(weights, range(2))
        return [qp.expval(qp.Z(0)), qp.expval(qp.Z(1))]

    stock = qp.qnn.TorchLayer(qnode_of(flattening), {"weights": (1, 2)}).double()
    layer, x = layer_of(flattening, {"weights": (1, 2)}), rand(3, 2)
    layer.load_state_dict(stock.state_dict())
    close(layer(x), stock(x))


def test_a_stock_layer_runs_with_its_current_parameters():
    stock, x = qp.qnn.TorchLayer(decorated, SHAPES).double(), rand(3, 2)
    stock.weights = torch.nn.Parameter(rand(1, 2, 3))
    close(quantum_forward(stock, x), oracle(x, stock.weights, stock.scale))


def test_initial_weights_are_those_of_the_stock_layer():
    stock = qp.qnn.TorchLayer(decorated, SHAPES)
    torch.manual_seed(0)
    close(QuantumLayer(decorated, SHAPES).state_dict(), stock.state_dict(), 0)


def test_leading_axes_are_batch_axes():
    layer, x = layer_of(), rand(2, 3, 2)
    close(layer(x), oracle(x.reshape(6, 2), layer.weights, layer.scale).reshape(2, 3, 2))


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_gradcheck_and_gradgradcheck(engine):
    function = as_function(layer_of(engine=engine, jit=True))
    arguments = [argument.requires_grad_() for argument in (rand(2, 2), *point()[1:])]
    fast = engine == "device"
    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True, fast_mode=fast)
    assert torch.autograd.gradgradcheck(function, arguments, check_fwd_over_rev=True, fast_mode=fast)


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("inner", [jacrev, jacfwd])
@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 1), (1, 0), (1, 1), (2, 1)])
def test_second_derivatives_in_every_mode(outer, inner, first, second):
    def squashed(function):
        return lambda *arguments: function(*arguments).sin()

    arguments = (rand(2, 2), *point()[1:])
    expected = jacrev(jacrev(squashed(oracle), first), second)(*arguments)
    close(outer(inner(squashed(as_function(layer_of())), first), second)(*arguments), expected)


def test_vmap_over_samples_and_over_weights():
    function, (x, weights, scale) = as_function(layer_of()), point()
    per_sample = vmap(jacrev(function, (0, 1)), (0, None, None))(x, weights, scale)
    expected = jacrev(oracle, (0, 1))(x, weights, scale)
    close(per_sample, (expected[0].sum(2), expected[1]))
    check_values_and_gradients(
        vmap(function, (None, 3, None)),
        lambda x, many, scale: torch.stack([oracle(x, w, scale) for w in many.unbind(3)]),
        (x, rand(1, 2, 3, 4), scale),
    )


def test_hessian_vector_products_by_the_double_backward_trick():
    arguments, vectors = point(), point()
    found, expected = (
        torch.autograd.functional.hvp(lambda *a, f=f: f(*a).square().sum(), arguments, vectors)
        for f in (as_function(layer_of()), oracle)
    )
    close(found, expected)


@pytest.mark.parametrize("outer", [grad, jacfwd])
@pytest.mark.parametrize("middle", [grad, jacfwd])
@pytest.mark.parametrize("inner", [grad, jacfwd])
def test_third_derivatives_raise(outer, middle, inner):
    function, (x, weights, scale) = as_function(layer_of()), point()
    with pytest.raises(NotImplementedError, match="third"):
        outer(middle(inner(lambda s: function(x, weights, s).sum())))(scale)


def test_a_third_backward_pass_raises():
    layer = layer_of()
    value = layer(rand(2, 2)).sum()
    for _ in range(2):
        (value,) = torch.autograd.grad(value, layer.scale, create_graph=True)
    with pytest.raises(NotImplementedError, match="third"):
        value.backward()


def test_torch_operations_that_the_tracer_lacks_are_differentiated():
    def smooth(inputs, weights, scale):
        return circuit(torch.erf(inputs.unsqueeze(0))[0], torch.softmax(weights, -1), scale)

    function = as_function(layer_of(smooth))
    check_values_and_gradients(function, lambda *a: oracle(*a, smooth), point())
    arguments = (rand(1, 2), *point()[1:])
    close(*(jacrev(jacrev(f, 2), 0)(*arguments) for f in (function, lambda *a: oracle(*a, smooth))))


def test_replaced_frozen_and_parametrised_weights_reach_the_circuit():
    layer, (x, weights, scale) = layer_of(), point()
    layer(x)
    layer.load_state_dict({"weights": weights, "scale": scale}, assign=True)
    layer.scale.requires_grad_(False)
    close(layer(x), oracle(x, weights, scale))
    parametrize.register_parametrization(layer, "weights", torch.nn.Tanh())
    original = layer.parametrizations.weights.original
    results = layer(x), oracle(x, original.tanh(), scale)
    close(*(torch.autograd.grad(result.sum(), original) for result in results))
    close(layer.qnode_weights["weights"], original.tanh())


@pytest.mark.parametrize("jit", [False, True])
def test_only_jit_keeps_a_trace_and_backward_follows_its_own_forward(jit):
    factor = 1.0
    layer = layer_of(lambda inputs, weights, scale: circuit(inputs * factor, weights, scale), jit=jit)
    x = rand(3, 2).requires_grad_()
    before = layer(x)
    factor = 2.0
    close(layer(x), oracle(x * (1 if jit else 2), layer.weights, layer.scale))
    results = before, oracle(x, layer.weights, layer.scale)
    close(*(torch.autograd.grad(result.sum(), x) for result in results))


@pytest.mark.parametrize("weight_type", [torch.float32, torch.float64])
@pytest.mark.parametrize("input_type", [torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_results_take_the_inputs_precision_and_are_never_integers(input_type, weight_type):
    layer, x = layer_of().to(weight_type), (3 * rand(3, 2)).to(input_type)
    expected = oracle(x.double(), layer.weights.double(), layer.scale.double())
    found = layer(x)
    torch.testing.assert_close(found, expected.to(input_type if x.is_floating_point() else weight_type))
    gradients = (torch.autograd.grad(result.sum(), layer.weights) for result in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", [torch.float64, torch.complex128])
def test_amplitudes_as_inputs(kind):
    def embedded(inputs, weights, scale):
        qp.AmplitudeEmbedding(inputs, range(2), normalize=True)
        body(0.1, 0.2, weights, scale)
        return qp.probs()

    arguments = (torch.randn(3, 4, dtype=kind), *point()[1:])
    check_values_and_gradients(as_function(layer_of(embedded)), lambda *a: oracle(*a, embedded), arguments)


def test_bits_as_inputs():
    def embedded(inputs, weights, scale):
        qp.BasisEmbedding(inputs, range(2))
        body(0.1, 0.2, weights, scale)
        return qp.probs()

    layer, bits = layer_of(embedded), torch.tensor([[0, 1], [1, 1], [0, 1]])
    close(layer(bits), oracle(bits, layer.weights, layer.scale, embedded))


def test_a_layer_without_weights():
    def fixed(inputs):
        qp.RX(inputs[0], 0)
        return qp.expval(qp.Z(0))

    check_values_and_gradients(layer_of(fixed, {}), lambda x: x[:, 0].cos(), [rand(3, 1)])


def test_shots_give_noisy_unbiased_gradients_to_inputs_and_weights():
    shots = 20_000
    qnode = qp.set_shots(qp.QNode(circuit, qp.device("default.qubit", seed=1)), shots)
    arguments = [argument.requires_grad_() for argument in point()]
    found, expected = as_function(QuantumLayer(qnode, SHAPES))(*arguments), oracle(*arguments)
    assert 1e-6 < (found - expected).abs().max() < 5 / np.sqrt(shots)
    close(*(torch.autograd.grad(z.sum(), arguments) for z in (found, expected)), 15 / np.sqrt(shots))


def test_an_overflowed_gradient_comes_back_as_nan_for_its_sample_only():
    layer, x = layer_of(), rand(2, 2).requires_grad_()
    layer(x).backward(torch.tensor([[1, 1], [torch.inf, 1]]))
    assert x.grad.isnan().tolist() == [[False, False], [True, True]]


def saved(layer):
    stream = io.BytesIO()
    torch.save(layer, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("device", [None, "lightning.qubit"])
def test_copies_are_equal_and_independent(clone, device):
    qnode = qnode_of(circuit, device) if device else decorated
    layer, x = QuantumLayer(qnode, SHAPES, engine="device").double(), rand(2, 2)
    expected = layer(x)
    twin = clone(layer)
    torch.nn.init.zeros_(layer.weights)
    assert twin.engine_options.engine == "device"
    close(twin(x), expected)
    close(layer(x), oracle(x, layer.weights, layer.scale))


class Owner(torch.nn.Module):
    """A model whose circuit refers back to it."""

    def __init__(self, as_method):
        super().__init__()
        self.register_buffer("factor", rand())

        def closure(inputs, weights, scale):
            return self.method(inputs, weights, scale)

        self.layer = layer_of(self.method if as_method else closure)

    def method(self, inputs, weights, scale):
        return circuit(inputs * self.factor, weights, scale)


@pytest.mark.parametrize(("clone", "as_method"), [(saved, True), (saved, False), (copy.deepcopy, True)])
def test_a_copied_circuit_refers_to_the_copied_model(clone, as_method):
    model, x = Owner(as_method), rand(2, 2)
    model.layer(x)
    twin = clone(model)
    twin.factor.fill_(2)
    for owner in (model, twin):
        close(owner.layer(x), oracle(x * owner.factor, model.layer.weights, model.layer.scale))


def test_a_model_that_has_run_is_freed():
    model = Owner(as_method=True)
    model.layer(rand(2, 2))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    layer, x = layer_of(), rand(3, 2).requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(oracle(x, layer.weights, layer.scale).sum(), (x, layer.weights))
    close((x.grad, layer.weights.grad), expected)


def test_samples_and_ensemble_members_may_take_different_branches():
    def branching(inputs, weights, scale):
        return circuit(inputs if inputs[0] > scale else -2 * inputs, weights, scale)

    x, scales = torch.tensor([[0.1, 0.4], [0.5, 0.2], [0.9, 0.3]]).double(), torch.tensor([0.3, 0.7]).double()
    check_values_and_gradients(
        vmap(as_function(layer_of(branching)), (None, None, 0)),
        lambda x, weights, scales: torch.stack([oracle(x, weights, s, branching) for s in scales]),
        (x, rand(1, 2, 3), scales),
    )


def test_data_loader_workers_run_the_layer():
    layer, x = QuantumLayer(decorated, SHAPES).double().requires_grad_(False), rand(4, 2)
    expected = layer(x)
    loader = torch.utils.data.DataLoader(x, batch_size=None, collate_fn=layer, num_workers=1, timeout=60)
    close(torch.stack(list(loader)), expected)


def test_inside_a_compiled_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), layer_of(), torch.nn.Linear(2, 1)).double()
    check_values_and_gradients(
        torch.compile(model, backend="aot_eager"),
        lambda x: model[2](oracle(model[0](x), model[1].weights, model[1].scale)),
        [rand(4, 3)],
    )


def test_inference_mode_and_in_place_activations():
    layer, x = layer_of(), rand(3, 2)
    expected = oracle(x, layer.weights, layer.scale)
    with torch.inference_mode():
        close(layer(x), expected)
    close(*(torch.autograd.grad(z.sum(), layer.weights) for z in (layer(x).relu_(), expected.relu())))


def test_pennylane_draws_the_layer():
    layer, x = layer_of(lambda scale, inputs, weights: circuit(inputs, weights, scale)), rand(2)
    assert qp.draw(layer)(x) == qp.draw(layer.qnode)(layer.scale, x, layer.weights)
    assert qp.specs(layer)(x).resources == qp.specs(layer.qnode)(layer.scale, x, layer.weights).resources


def test_a_circuit_that_mixes_samples_is_refused():
    def centred(inputs, weights, scale):
        return circuit((inputs - inputs.mean(0))[:, :].T, weights, scale)

    with pytest.raises(ValueError, match="mixes the samples"):
        layer_of(centred)(rand(3, 2))


def test_a_trainable_tensor_outside_the_arguments_is_refused():
    hidden = rand().requires_grad_()
    layer = layer_of(lambda inputs, weights, scale: circuit(inputs, weights, scale * hidden))
    with pytest.raises(ValueError, match="would not train"):
        layer(rand(3, 2))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ones((3, 2)), TypeError, "must be a tensor"),
        (torch.ones(3, 1), ValueError, "number of features"),
        (torch.ones(2, 0), ValueError, "empty"),
        (torch.tensor([[0, 1], [torch.nan, 1]]), ValueError, r"inputs\[1, 0\] is nan"),
    ],
)
def test_bad_inputs_are_named_and_leave_the_layer_usable(x, error, message):
    layer, good = layer_of(), rand(3, 2)
    with pytest.raises(error, match=message):
        layer(x)
    close(layer(good), oracle(good, layer.weights, layer.scale))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="must be a QNode"):
        QuantumLayer(circuit, SHAPES)
    with pytest.raises(TypeError, match="takes no argnums"):
        layer_of(argnums=1)
    with pytest.raises(ValueError, match="engine must be"):
        layer_of(engine="fast")
