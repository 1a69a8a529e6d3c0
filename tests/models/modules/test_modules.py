"""The transforms on torch modules, against plain per-sample autograd on backprop QNodes."""

import copy
import math

import numpy as np
import pennylane as qp
import pytest
import torch
from torch import nn

import pennylane_qntk as pq
from pennylane_qntk.nn import QuantumLayer

RNG = np.random.default_rng(0)
X, X2, Y = (torch.tensor(RNG.normal(size=shape)) for shape in [(4, 2), (3, 2), (4, 2)])
TOKENS = torch.tensor(RNG.integers(5, size=(4, 2)))


def circuit(inputs, weights):
    qp.AngleEmbedding(inputs, range(2))
    qp.BasicEntanglerLayers(weights, range(2), rotation=qp.RY)
    return [qp.expval(qp.Z(0)), qp.expval(qp.X(1))]


def layer(kind=qp.qnn.TorchLayer, function=circuit, device="default.qubit", **settings):
    return kind(qp.QNode(function, qp.device(device, wires=2), **settings), {"weights": (2, 2)})


def hybrid(*args, **settings):
    torch.manual_seed(1)
    quantum = [layer(*args, **settings) for _ in range(2)]
    return nn.Sequential(nn.Linear(2, 2), quantum[0], nn.Linear(2, 2), nn.Tanh(), quantum[1], nn.Linear(2, 2))


class Custom(nn.Module):
    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *args, **kwargs):
        return self.step(self, x, *args, **kwargs)


def flat_gradient(value, model):
    trained = [p for p in model.parameters() if p.requires_grad]
    if not value.requires_grad:
        return torch.cat([torch.zeros_like(p).ravel() for p in trained])
    found = torch.autograd.grad(value, trained, create_graph=True, materialize_grads=True)
    return torch.cat([gradient.ravel() for gradient in found])


def oracle_jacobian(model, x):
    return torch.stack([flat_gradient(z, model) for sample in x for z in model(sample[None]).ravel()])


def oracle_dqntk(model, x):
    jacobian = oracle_jacobian(model, x)
    fixed = jacobian.detach()
    return torch.stack([torch.stack([fixed @ flat_gradient(a @ b, model) for b in fixed]) for a in jacobian])


def double(model):
    return copy.deepcopy(model).double()


def assert_close(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found.detach(), expected.detach(), atol=tolerance, rtol=0)


def tied():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first)


def partly_frozen():
    model = hybrid()
    model[0].bias.requires_grad_(False)
    model[1].requires_grad_(False)
    return model


def normalised():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh(), nn.LayerNorm(3))
    model(X.float())
    return model.eval()


def with_tuple_layer():
    quantum = layer(function=lambda inputs, weights: tuple(circuit(inputs, weights)))
    return Custom(lambda m, x: m.out(m.quantum(x)[..., 0].T), quantum=quantum, out=nn.Linear(2, 1))


def with_bare_qnode(**settings):
    qnode = qp.QNode(circuit, qp.device("default.qubit"), **settings)
    return Custom(lambda m, x: torch.stack(qnode(x, m.w), -1), w=nn.Parameter(torch.rand(2, 2)))


class Scaled(qp.qnn.TorchLayer):
    def forward(self, inputs):
        return 3 * super().forward(inputs.sin())


MODELS = {
    "stock layers": hybrid,
    "one layer": layer,
    "subclass": lambda: layer(Scaled),
    "tuple layer": with_tuple_layer,
    "bare qnode": with_bare_qnode,
    "tied": tied,
    "frozen": partly_frozen,
    "normalised": normalised,
    "group norm": lambda: nn.Sequential(nn.Linear(2, 3), nn.GroupNorm(1, 3)),
    "raw layer norm": lambda: Custom(lambda m, x: torch.layer_norm(m.a(x), (3,)), a=nn.Linear(2, 3)),
    "squeezed": lambda: Custom(lambda m, x: m.a(x).tanh().squeeze(), a=nn.Linear(2, 1)),
    "branching": lambda: Custom(
        lambda m, x: torch.stack([m.a(s).sin() if s[0] > 0 else m.a(s) ** 3 for s in x]), a=nn.Linear(2, 2)
    ),
    "unused": lambda: Custom(lambda m, x: m.a(x).sin(), a=nn.Linear(2, 1), b=nn.Linear(2, 1)),
    "recurrent": lambda: Custom(lambda m, x: m.a(x[..., None])[0][:, -1], a=nn.LSTM(1, 2, batch_first=True)),
    "parametrised": lambda: nn.Sequential(nn.utils.parametrizations.orthogonal(nn.Linear(2, 2)), nn.Tanh()),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.falls_back("aten::lstm", "data-dependent control flow")
def test_jacobian_and_kernels_match_autograd(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    reference = double(model)
    left, right = oracle_jacobian(reference, X), oracle_jacobian(reference, X2)
    assert_close(pq.jacobian(model)(X), left)
    assert_close(pq.qntk(model)(X.numpy(), x2=X2), left @ right.T)
    assert_close(pq.dqntk(model)(X[:2]), oracle_dqntk(reference, X[:2]))


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": QuantumLayer},
        {"device": "lightning.qubit", "diff_method": "adjoint"},
        {"diff_method": "parameter-shift"},
    ],
    ids=str,
)
def test_second_derivatives_do_not_depend_on_the_layers_own_method(settings):
    model, reference = hybrid(**settings), hybrid().double()
    reference.load_state_dict(model.state_dict())
    assert_close(pq.dqntk(model)(X[:2]), oracle_dqntk(reference, X[:2]))


@pytest.mark.falls_back("autograd.Function")
def test_a_bare_qnode_without_a_second_derivative_is_refused():
    model = with_bare_qnode(diff_method="adjoint")
    assert_close(pq.jacobian(model)(X), oracle_jacobian(double(model), X))
    with pytest.raises(ValueError, match="second derivative"):
        pq.dqntk(model)(X)


def test_weight_norm_has_its_whole_second_derivative():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)).double()
    g, v = model.parameters()
    reference = Custom(lambda m, x: x @ (m.g * m.v / m.v.square().sum(1, keepdim=True).sqrt()).T, g=g, v=v)
    assert_close(pq.dqntk(model)(X[:2]), oracle_dqntk(reference, X[:2]))


def test_a_kink_is_not_taken_for_a_faulty_derivative():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1)), torch.cat([0 * X[:1], X[:2]])
    nn.init.zeros_(model[0].bias)
    assert_close(pq.dqntk(model)(x), oracle_dqntk(double(model), x))


def test_a_seed_repeats_the_shots_and_samples_do_not_share_them():
    kernel = pq.jacobian(layer(shots=1000), seed=0, max_memory=100_000)
    first, second = (kernel(X[[0] * 40]).detach() for _ in range(2))
    assert torch.equal(first, second)
    assert len(first.view(40, -1).unique(dim=0)) == 40


def test_a_complex_module_splits_into_doubled_kernels():
    model = layer(QuantumLayer, lambda inputs, weights: state.func(inputs, weights, weights[1]))
    expected = pq.qntk(qp.QNode(model.qnode.func, model.qnode.device))(X, model.weights.detach())
    with torch.no_grad():
        parts = pq.qntk(model, split="kind")(X)
    assert_close(parts["quantum"], expected)
    assert_close(parts["classical"], 0 * expected)


def test_a_tuple_layer_on_its_own_has_one_row_for_each_output():
    model, reference = layer(function=lambda inputs, weights: tuple(circuit(inputs, weights))), layer()
    reference.load_state_dict(model.state_dict())
    assert_close(pq.jacobian(model)(X), oracle_jacobian(reference.double(), X))


def test_chunks_change_nothing():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    expected = oracle_dqntk(double(model), X)
    for limit in (26_000, 40_000):
        assert_close(pq.dqntk(model, max_memory=limit)(X), expected)
    assert_close(pq.jacobian(model, max_memory=1100)(X), oracle_jacobian(double(model), X))
    with pytest.raises(MemoryError, match="max_memory"):
        pq.jacobian(model, max_memory=1000)(X)


def test_integers_serve_as_numbers_and_as_indices():
    linear, embedding = hybrid(), nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(4, 1))
    assert_close(pq.jacobian(linear)(TOKENS), oracle_jacobian(double(linear), TOKENS.double()))
    assert_close(pq.jacobian(embedding)(TOKENS), oracle_jacobian(double(embedding), TOKENS))


def test_single_precision_inside_forward_is_widened():
    matrix = torch.rand(2, 2)
    model = Custom(
        lambda m, x, gain: gain * m.a(x.float() @ m.matrix).sin(), a=nn.Linear(2, 1), matrix=matrix
    )
    reference = Custom(lambda m, x: 2 * m.a(x @ matrix.double()).sin(), a=double(model.a))
    assert_close(pq.jacobian(model)(X, gain=2), oracle_jacobian(reference, X))
    assert model.matrix is matrix


def test_the_module_is_left_as_it_was():
    def step(m, x):
        m.calls += 1
        m.last = m.net(x.mul_(2))
        return m.last

    model, x = Custom(step, net=hybrid()), X.clone()
    model.register_buffer("calls", torch.zeros(()))
    model.net[0].eval()
    model.net(X.float()).sum().backward()
    state, gradients = copy.deepcopy(model.state_dict()), [p.grad.clone() for p in model.parameters()]
    attributes, generator = [dict(vars(part)) for part in model.modules()], torch.get_rng_state()
    pq.forecast(model, learning_rate=0.01, theory="dqntk")(x, y=Y)
    pq.train(model, learning_rate=0.01, steps=2)(x, y=Y)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, atol=0, rtol=0)
    assert [vars(part) for part in model.modules()] == attributes
    assert torch.equal(torch.get_rng_state(), generator) and torch.equal(x, X)
    assert torch.get_default_dtype() is torch.float32


def hidden_mixing():
    model = Custom(lambda m, x: m.a(x - x.mean(0)), a=nn.Linear(2, 1))
    nn.init.zeros_(model.a.weight)
    return model


def aliased():
    weight = nn.Parameter(torch.ones(2))
    return Custom(lambda m, x: x * m.weight * m.table[0], weight=weight, table=[weight])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: normalised().train(), "BatchNorm1d '1' mixes"),
        (lambda: nn.BatchNorm1d(2, track_running_stats=False).eval(), "LayerNorm"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.Dropout()), "Dropout '1' is random"),
        (lambda: Custom(lambda m, x: m.a(x + torch.randn_like(x)), a=nn.Linear(2, 1)), "random numbers"),
        (lambda: nn.Sequential(layer(shots=10), nn.Softmax(dim=0)), "rest of the batch"),
        (hidden_mixing, "rest of the batch"),
        (aliased, "parameter weight through a second reference"),
        (lambda: Custom(lambda m, x: m.a(x).sum(), a=nn.Linear(2, 1)), "first axis"),
        (lambda: Custom(lambda m, x: m.a(x).mul(0).log(), a=nn.Linear(2, 1)), r"not finite at X\[0\]"),
        (lambda: nn.Linear(2, 1).requires_grad_(False), "no parameters"),
        (lambda: nn.LazyLinear(1), "no shape yet"),
    ],
)
def test_modules_without_a_kernel_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        pq.qntk(build())(X)


@pytest.mark.parametrize("outputs", [1, 3])
def test_plan_counts_the_circuits_and_runs_none(outputs):
    model = nn.Sequential(nn.Linear(2, 2), layer(shots=50), nn.Linear(2, outputs))
    with qp.Tracker(model[1].qnode.device) as tracker:
        plan = pq.plan(model)(X)
        assert not tracker.totals
        jacobian = pq.jacobian(model)(X)
    assert (plan.engine, plan.shape) == ("device", jacobian.shape)
    assert (plan.shots, plan.jobs) == (tracker.totals["shots"], tracker.totals["batches"])
    assert pq.plan(hybrid())(X).engine == "compiled"
    assert pq.plan(hybrid(QuantumLayer), engine="device")(X).engine == "device"
    assert pq.plan(tied())(X).engine == "torch"


def grouped_sgd(model, scale=1.0):
    """The first layer is left out, so it does not move."""
    groups = [
        {"params": model[1].parameters(), "lr": 0.2 * scale},
        {"params": model[2:].parameters(), "lr": 0.05 * scale},
    ]
    return torch.optim.SGD(groups)


def descend(model, optimizer, y, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X), y).backward()
        optimizer.step()
    return torch.cat([p.detach().ravel() for p in model.parameters()])


def flat(weights):
    return torch.cat([value.ravel() for value in weights.values()])


@pytest.mark.parametrize("form", ["optimiser", "groups", "names"])
def test_train_takes_the_steps_of_the_optimiser(form):
    model = hybrid().double()
    optimizer = grouped_sgd(model)
    rates = {"optimiser": optimizer, "groups": optimizer.param_groups, "names": {"": 0.05, "0": 0, "1": 0.2}}
    history = pq.train(model, learning_rate=rates[form], steps=5, stride=5, loss="mean")(X, y=Y, x_test=X2)
    assert list(history.weights) == [name for name, _ in model.named_parameters()]
    expected = descend(model, optimizer, Y, 5)
    assert_close(flat({name: value[-1] for name, value in history.weights.items()}), expected)
    assert_close(history.outputs[-1], model(X))
    assert_close(history.test_outputs[-1], model(X2))


@pytest.mark.parametrize(("theory", "order"), [("frozen", 2), ("dqntk", 3), ("hessian", 2)])
def test_forecasts_at_several_rates_keep_their_order(theory, order):
    errors = []
    for size in (0.02, 0.01):
        model = nn.Sequential(nn.Linear(2, 2), *hybrid()[1:4]).double()
        model[0].load_state_dict(hybrid()[0].state_dict())
        y, optimizer = model(X).detach() + size * Y, grouped_sgd(model)
        if theory == "hessian":  # it needs positive curvature, which a near fit of few weights has
            optimizer.param_groups[1]["params"] = [model[2].bias]
            optimizer.param_groups[0]["params"] = [model[2].weight]
        future = pq.forecast(model, learning_rate=optimizer, theory=theory, loss="mean")(X, y=y)
        errors.append((flat(future.weights(10)) - descend(model, optimizer, y, 10)).norm())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        (lambda m: torch.optim.Adam(m.parameters()), "Adam"),
        (lambda m: torch.optim.Adam(m.parameters()).param_groups, "betas"),
        (lambda m: torch.optim.SGD(m.parameters(), momentum=0.9, dampening=0.5), "dampening"),
        (lambda m: torch.optim.SGD(m.parameters(), maximize=True), "maximize"),
        (lambda m: torch.optim.SGD(tied().parameters()), "this model's parameters"),
        (lambda m: [{"params": m.parameters()}], 'no "lr"'),
        (lambda m: {"0": 0.1}, "2.bias no rate"),
        (lambda m: {"0": 0.1, "2": 0.2}, r"the rates \[0.1, 0.2\]"),
        (lambda m: {"": 0.1, "0.w": 0.2}, "'0.w'"),
        (lambda m: {"": -0.1}, "above zero"),
    ],
)
def test_rates_that_cannot_be_represented_are_refused(rates, message):
    model = tied()
    with pytest.raises(ValueError, match=message):
        pq.forecast(model, learning_rate=rates(model))(X, y=Y)


@pytest.mark.parametrize("tracked", [False, True])
def test_split_gives_each_groups_share(tracked):
    model = hybrid()
    jacobian = oracle_jacobian(double(model), X)
    owners = np.array([name[0] for name, p in model.named_parameters() for _ in range(p.numel())])

    def share(layers):
        columns = jacobian[:, np.isin(owners, list(layers))]
        return columns @ columns.T

    cases = [
        ({"split": "kind"}, {"quantum": share("14"), "classical": share("025")}),
        ({"split": "layer"}, {name: share(name) for name in "01245"}),
        ({"split": ["4.weights"]}, {"4.weights": share("4")}),
        ({"split": {"a": model[:2], "b": ["2", model[4].weights]}}, {"a": share("01"), "b": share("24")}),
        (
            {"split": "kind", "learning_rate": grouped_sgd(model)},
            {"quantum": 0.2 * share("1") + 0.05 * share("4"), "classical": 0.05 * share("25")},
        ),
    ]
    with torch.set_grad_enabled(tracked):
        for options, expected in cases:
            torch.testing.assert_close(pq.qntk(model, **options)(X), expected, atol=1e-10, rtol=0)
        assert list(pq.qntk(model, split="parameter")(X)) == [name for name, _ in model.named_parameters()]


@qp.qnode(qp.device("default.qubit"))
def two_arguments(x, first, second):
    qp.RX(second[0] * second[1], 0)
    return circuit(x, first)


def test_a_qnode_groups_by_argument():
    first, second = RNG.normal(size=(2, 2)), RNG.normal(size=2)
    jacobian = pq.jacobian(two_arguments)(X.numpy(), first, second)
    rates = {"first": 0.1, "second": 0.3}
    parts = pq.qntk(two_arguments, split="argument", learning_rate=rates)(X.numpy(), first, second)
    np.testing.assert_allclose(parts["second"], 0.3 * jacobian[:, 4:] @ jacobian[:, 4:].T, atol=1e-12)
    history = pq.train(two_arguments, learning_rate=rates, steps=1)(X.numpy(), first, second, y=Y)
    gradient = (history.outputs[0] - Y.numpy()).ravel() @ jacobian
    np.testing.assert_allclose(history.weights[0][1].ravel(), first.ravel() - 0.1 * gradient[:4], atol=1e-12)
    np.testing.assert_allclose(history.weights[1][1], second - 0.3 * gradient[4:], atol=1e-12)


def test_the_kernel_of_a_module_can_be_part_of_a_loss():
    model = hybrid().double()
    found = flat_gradient(pq.qntk(model)(X, x2=X2).sin().sum(), model)
    kernel = oracle_jacobian(model, X) @ oracle_jacobian(model, X2).T
    assert_close(found, flat_gradient(kernel.sin().sum(), model))


@qp.qnode(qp.device("default.qubit"))
def state(x, first, second):
    qp.RX(x[0] * second[0], 0)
    qp.Rot(*first[0], second[1], 0)
    return qp.state()


@pytest.mark.parametrize("qnode", [two_arguments, state])
@pytest.mark.parametrize("transform", [pq.jacobian, pq.qntk])
def test_gradients_of_a_qnodes_kernel_pass_gradcheck(transform, qnode):
    weights = [X2[:2].clone().requires_grad_(), X2[2].clone().requires_grad_()]
    function = transform(qnode, jit=True, argnums=(1, 2))
    assert torch.autograd.gradcheck(lambda *w: function(X[:2], *w), weights, fast_mode=True)
    assert_close(function(X, *weights), function(X, *(w.detach() for w in weights)))


def test_other_derivatives_raise():
    model, x = tied(), X.clone().requires_grad_()
    for kernel in (pq.qntk(model)(x), pq.qntk(model)(X, x2=x)):
        gradient = flat_gradient(kernel.sum(), model)
        with pytest.raises(NotImplementedError, match="weights only"):
            torch.autograd.grad(kernel.sum() + x.sum(), x)
        with pytest.raises(NotImplementedError, match="once only"):
            torch.autograd.grad(gradient.sum() + model[0].bias.sum(), model[0].bias)
    first, second = X2[:2].clone().requires_grad_(), X2[2].clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="weights only"):
        pq.qntk(two_arguments, argnums="first")(X, first, second).sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode_the_kernel_is_plain(mode):
    model = hybrid()
    with mode():
        kernel = pq.qntk(model)(X)
    assert not kernel.requires_grad
    assert_close(kernel, pq.qntk(model)(X))
