"""A module's numbers on our path are those of its own forward pass on the whole batch, or it is refused."""

import random
import threading
import warnings

import numpy as np
import pennylane as qp
import pytest
import torch
from torch import nn

import pennylane_qntk as pq
from pennylane_qntk.engines.options import Options
from pennylane_qntk.models.modules.derivatives import LOOP
from pennylane_qntk.models.modules.model import ModuleBuilder
from pennylane_qntk.models.modules.probe import OWN_PRECISION
from pennylane_qntk.nn import QuantumLayer
from pennylane_qntk.support.fallbacks import FallbackWarning

MIXES = "rest of the batch"
LAYERS = [qp.qnn.TorchLayer, QuantumLayer]
GRID = torch.tensor([[0.5, 0.5], [0.3, 0.2], [0.4, 0.8], [0.6, 0.0], [0.1, 0.7], [0.9, 0.1]])


class Step(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x)


def after(step, features=2):
    torch.manual_seed(0)
    return nn.Sequential(Step(step), nn.Linear(features, 1))


def layer(kind, step=lambda x: x, shots=None, **options):
    def circuit(inputs, w):
        qp.AngleEmbedding(step(inputs), range(2), rotation="Y")
        qp.BasicEntanglerLayers(w, range(2), rotation=qp.RY)
        return qp.expval(qp.Z(1))

    qnode = qp.QNode(circuit, qp.device("default.qubit", seed=0), shots=shots)
    return kind(qnode, {"w": (1, 2)}, {"w": torch.tensor([[0.3, 0.8]])}, **options)


def own_jacobian(module, x):
    """Plain autograd through one forward pass on the whole batch."""
    rows = [torch.autograd.grad(z, list(module.parameters()), retain_graph=True) for z in module(x).ravel()]
    return torch.stack([torch.cat([part.ravel() for part in row]) for row in rows]).double()


def our_run(module, x):
    model = ModuleBuilder(module, Options())([x], {})
    outputs, jacobian = map(torch.from_numpy, model.jacobian(model.data, model.weights))
    return outputs, jacobian, [fallback.slower_path for fallback in model.fallbacks]


def assert_own_numbers(module, x):
    outputs, jacobian, fallbacks = our_run(module, x)
    torch.testing.assert_close(outputs, module(x).detach().double().ravel(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(jacobian, own_jacobian(module, x), atol=1e-5, rtol=1e-5)
    return fallbacks


def shrink(x):
    return x / x.abs().max().clamp(min=1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("zero_weights", [False, True])
def test_one_sample_anywhere_shows_mixing(seed, zero_weights):
    rng, module = np.random.default_rng(seed), after(shrink)
    x = torch.tensor(rng.uniform(size=(rng.integers(5, 500), 2)), dtype=torch.float32)
    if zero_weights:
        nn.init.zeros_(module[1].weight)
    assert_own_numbers(module, x[:20])
    x[rng.integers(4, len(x)), 0] = 1.5
    with pytest.raises(ValueError, match=MIXES):
        pq.jacobian(module)(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda module, x, other: pq.qntk(module)(x, x2=other),
        lambda module, x, other: pq.forecast(module, learning_rate=0.1)(x, y=x[:, :1], x_test=other),
        lambda module, x, other: pq.train(module, learning_rate=0.1, steps=1)(x, y=x[:, :1], x_test=other),
        lambda module, x, other: pq.dqntk(module)(x, x_test=other),
        lambda module, x, other: pq.plan(module)(x, x2=other),
    ],
)
def test_every_batch_is_checked(call):
    with pytest.raises(ValueError, match=MIXES):
        call(after(shrink), GRID, torch.cat([GRID, 5 * GRID[:1]]))


@pytest.mark.parametrize("step", [shrink, lambda x: x / max(1, len(x) - 30)])
def test_chunks_do_not_hide_mixing(step):
    x = torch.cat([GRID.repeat(6, 1), 5 * GRID[:1]])
    with pytest.raises(ValueError, match=MIXES):
        pq.jacobian(after(step), max_memory=1000)(x)


def test_a_batch_beyond_the_memory_is_checked_in_groups():
    sizes = []

    def step(x):
        sizes.append(len(x))
        return shrink(x).repeat(1, 10_000).view(len(x), -1, 2).mean(1)

    x = torch.cat([GRID.repeat(40, 1), 5 * GRID[:1]])
    with pytest.raises(ValueError, match=MIXES):
        pq.jacobian(after(step), max_memory=1 << 24)(x)
    assert 8 * 20_000 * max(sizes) < 1 << 24


@pytest.mark.parametrize("last_step", [lambda z: 1e-14 * z, lambda z: z + 1e6])
def test_the_scale_of_the_outputs_does_not_hide_mixing(last_step):
    with pytest.raises(ValueError, match=MIXES):
        pq.jacobian(nn.Sequential(after(shrink), Step(last_step)))(1.5 * GRID)


def test_a_constant_module_is_not_taken_to_mix():
    module = nn.Sequential(*after(lambda x: x), nn.Linear(1, 4), nn.Softmax(1), Step(lambda p: p.sum(1)))
    assert not assert_own_numbers(module, GRID)


def test_mixing_in_the_gradient_alone_is_refused():
    module = nn.Sequential(nn.Linear(2, 1), Step(lambda z: z - z.max(0)[0] + z.max(0)[0].detach()))
    with pytest.raises(ValueError, match=MIXES):
        pq.jacobian(module)(GRID)


def test_mixing_that_starts_during_training_is_refused():
    module = nn.Sequential(nn.Linear(2, 1), Step(lambda z: z / (z.abs().max() / 3).clamp(min=1)))
    assert_own_numbers(module, GRID)
    with pytest.raises(ValueError, match=MIXES):
        pq.train(module, learning_rate=0.1, steps=20)(GRID, y=torch.full((6, 1), 10.0))


def test_mixing_of_a_layers_real_outputs_is_refused():
    module = nn.Sequential(layer(QuantumLayer), Step(lambda z: z - z.min().clamp(max=0)))
    with pytest.raises(ValueError, match=MIXES):
        pq.jacobian(module)(3 * GRID)


def test_the_check_spends_no_shots():
    module = nn.Sequential(Step(shrink), layer(QuantumLayer, shots=10))
    with qp.Tracker(module[1].qnode.device) as tracker, pytest.raises(ValueError, match=MIXES):
        pq.qntk(module)(GRID, x2=torch.cat([GRID, 5 * GRID[:1]]))
    assert not tracker.totals


@pytest.mark.parametrize("source", ["torch", "numpy", "random", "generator"])
def test_a_draw_is_refused_even_if_it_rarely_matters(source):
    generator = np.random.default_rng(0)
    legacy = np.random
    draw = {"torch": lambda: torch.rand(()), "numpy": legacy.rand, "random": random.random}.get(
        source, generator.random
    )
    module = after(lambda x: 0 * x if draw() < 1e-9 else x)
    module.generator = generator

    def states():
        own = generator.bit_generator.state
        return torch.get_rng_state().tolist(), legacy.get_state()[2], random.getstate(), own

    before = states()
    with pytest.raises(ValueError, match="random numbers"):
        pq.jacobian(module)(GRID)
    assert states() == before


def test_a_module_that_seeds_its_own_draw_is_not_random():
    def step(x):
        random.seed(1)
        return x * random.random()

    assert_own_numbers(after(step), GRID)


BYTES = torch.tensor([[255, 3], [10, 200], [0, 17]], dtype=torch.uint8)
EXACT_TYPES = {
    "rescaled bytes": (lambda x: x / 255 if x.dtype == torch.uint8 else x, BYTES),
    "bytes that wrap": (lambda x: (x + 100) / 255, BYTES),
    "negated mask": (lambda x: (~x).float(), BYTES > 15),
    "where": (lambda x: torch.where(x, 0.1, 0.7), BYTES > 15),
    "bits": (lambda x: (x >> 1 & 3) * 0.1, BYTES.int()),
    "integer test": (lambda x: x if x.is_floating_point() else x.sin(), BYTES.long()),
}


@pytest.mark.parametrize("name", EXACT_TYPES)
def test_integers_and_booleans_keep_their_dtype(name):
    step, x = EXACT_TYPES[name]
    assert not assert_own_numbers(after(step), x)
    assert torch.equal(pq.jacobian(after(step))(x.numpy()), pq.jacobian(after(step))(x))


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x: x / 255, lambda x: x / 255),
        (lambda x: x, lambda x: x),
        (lambda x: torch.where(x > 15, 0.1, 0.7), lambda x: np.where(x > 15, 0.1, 0.7)),
        (lambda x: x * torch.tensor([0.1, 0.3]), lambda x: x * [0.1, 0.3]),
        (lambda x: x + torch.linspace(0.1, 0.3, 2) @ torch.eye(2), lambda x: x + np.array([0.1, 0.3])),
    ],
)
def test_what_would_have_the_default_dtype_is_double(step, expected):
    jacobian = pq.jacobian(after(step))(BYTES).detach()
    np.testing.assert_allclose(jacobian[:, :2], expected(BYTES.numpy()), rtol=1e-14)


SINGLE = torch.tensor([[0.5, 0.25], [1.0, 2.0]])
DECISIONS = {
    "threshold": lambda x: (x > 0.1) * 2.0,
    "floor": lambda x: torch.floor(10 * x),
    "equality": lambda x: x + (x == 0.7),
    "dtype test": lambda x: 2 * x if x.dtype == torch.float32 else x,
}


@pytest.mark.parametrize("step", [*DECISIONS.values(), lambda x: x @ SINGLE], ids=[*DECISIONS, "closure"])
@pytest.mark.parametrize("zero_weights", [False, True])
@pytest.mark.falls_back("in its own precision")
def test_single_precision_decides_as_it_does_in_the_forward_pass(step, zero_weights):
    module = after(step)
    if zero_weights:
        nn.init.zeros_(module[1].weight)
    assert assert_own_numbers(module, GRID) == [OWN_PRECISION]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", DECISIONS)
@pytest.mark.falls_back("in its own precision")
def test_a_layer_decides_in_the_users_precision(kind, name):
    reference = layer(qp.qnn.TorchLayer, DECISIONS[name])
    outputs, jacobian, fallbacks = our_run(layer(kind, DECISIONS[name]), GRID)
    assert fallbacks == [OWN_PRECISION]
    torch.testing.assert_close(outputs, reference(GRID).detach().double(), atol=1e-5, rtol=0)
    torch.testing.assert_close(jacobian, own_jacobian(reference, GRID), atol=1e-5, rtol=0)


@pytest.mark.falls_back("in its own precision")
def test_second_derivatives_in_the_modules_own_precision():
    module = nn.Sequential(*after(DECISIONS["threshold"]), nn.Tanh())
    reference = nn.Sequential(*after(lambda x: x), nn.Tanh()).double()
    expected = pq.dqntk(reference)(DECISIONS["threshold"](GRID).double())
    torch.testing.assert_close(pq.dqntk(module)(GRID), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_rounding_alone_keeps_double_precision(seed):
    torch.manual_seed(seed)
    parts = nn.Linear(5, 16), nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 2), layer(LAYERS[seed % 2])
    assert our_run(nn.Sequential(*parts), 10.0 ** (seed % 4) * torch.randn(1 + 7 * seed, 5))[2] == []


def test_a_stock_layer_that_truncates_integers_is_refused():
    stock, bits = layer(qp.qnn.TorchLayer), torch.tensor([[0, 1], [1, 0], [1, 1]])
    with pytest.raises(TypeError, match=r"casts its weights.*\.float\(\)"):
        pq.jacobian(stock)(bits)
    # Neither a list nor a Linear after the layer has a forward pass of its own to differ from.
    torch.testing.assert_close(pq.jacobian(stock)(bits.tolist()), pq.jacobian(stock)(bits.double()))
    module = nn.Sequential(stock, nn.Unflatten(0, (-1, 1)), nn.Linear(1, 1))
    torch.testing.assert_close(pq.jacobian(module)(bits), pq.jacobian(module)(bits.double()))


def test_a_stock_layer_for_one_sample_is_refused_where_its_forward_pass_differs():
    def build(index):
        def circuit(inputs, w):
            qp.RY(inputs[(*index, 0)] + w, 0)
            qp.RX(inputs[(*index, 1)], 0)
            return qp.expval(qp.Z(0))

        return qp.qnn.TorchLayer(qp.QNode(circuit, qp.device("default.qubit")), {"w": ()}, nn.init.ones_)

    for_one, for_batches = build(()), build((...,))
    assert not torch.allclose(for_one(GRID[1:3]), for_batches(GRID[1:3]))
    with pytest.raises(ValueError, match=r"inputs\[\.\.\., 0\]"):
        pq.jacobian(for_one)(GRID[1:3])
    assert_own_numbers(for_batches, GRID[1:3])
    for x in (GRID[:1], GRID[:3], GRID, GRID[[1, 2, 1, 2]]):
        torch.testing.assert_close(pq.jacobian(for_one)(x), pq.jacobian(for_batches)(x))


@qp.transform
def with_shots(tape):
    return [tape.copy(shots=10)], lambda results: results[0]


def rotation(inputs, w):
    qp.RY(w[0] + inputs[..., 0], 0)
    return qp.expval(qp.Z(0))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.falls_back("gives the circuit shots")
def test_shots_from_a_transform_leave_no_bias(kind):
    qnode = with_shots(qp.QNode(rotation, qp.device("default.qubit", seed=0)))
    with torch.no_grad():
        kernel = pq.qntk(kind(qnode, {"w": (1,)}, nn.init.zeros_), seed=0)(torch.zeros(300, 1))
    # The true kernel is zero. Uncorrected shots would add 0.05, and the mean has an error of about 0.006.
    assert abs(kernel.diag().mean()) < 0.025


@pytest.mark.parametrize("add_shots", [with_shots, lambda qnode: qp.set_shots(qnode, 10)])
def test_a_bare_qnode_with_shots_is_refused_before_it_runs(add_shots):
    qnode = add_shots(qp.QNode(rotation, qp.device("default.qubit", seed=0)))
    module = Step(lambda x: qnode(x, module.w))
    module.w = nn.Parameter(torch.zeros(1))
    with qp.Tracker(qnode.device) as tracker, pytest.raises(ValueError, match="QNode with shots directly"):
        pq.qntk(module)(torch.zeros(3, 1))
    assert not tracker.totals


def test_an_option_that_equals_its_default_overrides_the_layers():
    scale = [1.0]
    module = layer(QuantumLayer, lambda x: scale[0] * x, jit=True, engine="device")
    assert pq.plan(module)(GRID).engine == "device"
    assert pq.plan(module, engine="auto")(GRID).engine == "compiled"
    jacobian = pq.jacobian(module, jit=False)
    jacobian(GRID)
    scale[0] = 2.0
    expected = own_jacobian(layer(qp.qnn.TorchLayer).double(), 2 * GRID.double())
    torch.testing.assert_close(jacobian(GRID).detach(), expected)


@pytest.mark.falls_back("data-dependent control flow")
def test_a_loop_is_recorded_and_warns_once_for_many_samples():
    def step(x):
        return torch.stack([row if row[0] > 0.45 else -row for row in x])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert assert_own_numbers(after(step), GRID) == [LOOP]
        assert not caught
        for _ in range(2):
            pq.jacobian(after(step))(GRID.repeat(20, 1))
    assert [(w.category, w.filename, w.lineno) for w in caught] == [
        (FallbackWarning, __file__, step.__code__.co_firstlineno + 1)
    ]


def test_other_threads_keep_their_default_dtype():
    seen = set()

    def step(x):
        thread = threading.Thread(target=lambda: seen.add(torch.zeros(1).dtype))
        thread.start()
        thread.join()
        return x

    pq.jacobian(after(step))(GRID)
    assert seen == {torch.float32}


def test_a_width_scan_refuses_an_activation_that_mixes():
    def build(width):
        return pq.nn.HybridNetwork([2, 2, 1], width, activation=lambda z: z - z.mean(0))

    with pytest.raises(ValueError, match=MIXES):
        pq.width_scan(build, [2, 3], draws=50)(GRID)


@pytest.mark.falls_back("in its own precision")
def test_a_width_scan_decides_in_the_users_precision():
    def scan(step, x):
        def build(width):
            def feature_map(x, wires):
                qp.AngleEmbedding(step(x), wires)

            return pq.nn.HybridLayer(2, 1, width, feature_map=feature_map)

        result = pq.width_scan(build, [2, 3], draws=50, seed=0)(x)
        return [*result.kurtosis.values, *result.meta_kernel.values]

    step = DECISIONS["floor"]
    np.testing.assert_allclose(scan(step, GRID), scan(lambda x: x, step(GRID)), rtol=1e-4)
