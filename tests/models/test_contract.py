"""What every `Model` promises. A new kind of model adds a `Case`.

The reference is torch's autograd through plain QNodes and modules, one sample at a time.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pennylane as qp
import pytest
import torch
from torch import nn

import pennylane_qntk as pq
from pennylane_qntk.models.building import builder_for
from pennylane_qntk.models.model import Model
from tests.support import models
from tests.support.models import X_TEST, W, gates, qnode, refused, two_outputs
from tests.support.oracle import EXACT, assert_close, leaves
from tests.support.subclasses import concrete_subclasses

X, SHOTS = models.X[:3], 10_000
SAMPLES, DIRECTIONS = len(X), 2
QUANTITIES = ["outputs", "gradients", "jacobian", "hessian_along"]


def state(x, w):
    gates(x, w)
    return qp.state()


def branching(x, w):
    """The first and last samples take one branch, and the middle one the other."""
    gates(x, w)
    if x[0] > 0:
        qp.RX(w[0] * w[2], 0)
    return qp.expval(qp.Z(0))


def of_inputs(inputs, w):
    return two_outputs(inputs, w)


class PlainLayer(nn.Module):
    """A quantum layer for one sample, which PennyLane differentiates by backpropagation."""

    def __init__(self, circuit, shapes):
        super().__init__()
        self.circuit, self.w = circuit, nn.Parameter(torch.empty(shapes["w"]))

    def forward(self, x):
        return torch.stack(self.circuit(x, self.w))


class Unbatchable(nn.Linear):
    """Its ``if`` on a value is something that vmap cannot run."""

    def forward(self, batch):
        rows = super().forward(batch).reshape(-1, self.out_features)
        rows = [row.sin() if row.sum() > 0 else row**3 for row in rows]
        return torch.stack(rows).reshape(*batch.shape[:-1], -1)


def with_weights(module):
    module = module.double()
    size = sum(parameter.numel() for parameter in module.parameters())
    weights = torch.tensor(np.random.default_rng(0).uniform(-1, 1, size))
    nn.utils.vector_to_parameters(weights, module.parameters())
    return module


def classical(layer, device, shots):
    return with_weights(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)))


def unbatchable(layer, device, shots):
    return with_weights(Unbatchable(2, 2))


def hybrid(layer, device, shots):
    quantum = layer(qnode(of_inputs, device, shots=shots), {"w": 3})
    return with_weights(nn.Sequential(nn.Linear(2, 2, bias=False), quantum, nn.Linear(2, 1)))


def bare_layer(layer, device, shots):
    return with_weights(layer(qnode(of_inputs, device, shots=shots), {"w": 3}))


def circuit(function):
    return lambda layer, device, shots: qnode(function, device, shots=shots)


TWO_OUTPUTS = circuit(two_outputs)


@dataclasses.dataclass(frozen=True)
class Case:
    """`subject` makes the QNode or module from a class of quantum layer, a device and shots."""

    subject: Callable
    shape: tuple
    engine: str = "auto"
    shots: int | None = None
    is_complex: bool = False

    @property
    def runs_on_device(self):
        return self.engine == "device" or bool(self.shots)

    @property
    def tolerance(self):
        """With shots, five standard errors of a Pauli word."""
        return 5 / self.shots**0.5 if self.shots else EXACT

    def build(self, x=X, device="default.qubit", **options):
        """Return the model, the QNode or module behind it, and its device."""
        device = qp.device(device, wires=2, seed=0)
        subject = self.subject(pq.nn.QuantumLayer, device, self.shots)
        arguments = (torch.tensor(x),) if isinstance(subject, nn.Module) else (x.copy(), W.copy())
        model = builder_for(subject, pq.Options(engine=self.engine, **options))(arguments, {})
        return model, subject, device


CASES = {
    "simulator": Case(TWO_OUTPUTS, (2,)),
    "device": Case(TWO_OUTPUTS, (2,), engine="device"),
    "complex": Case(circuit(state), (4,), is_complex=True),
    "branches": Case(circuit(branching), ()),
    "shots": Case(TWO_OUTPUTS, (2,), shots=SHOTS),
    "classical": Case(classical, (2,)),
    "hybrid": Case(hybrid, (1,)),
    "unbatchable": Case(unbatchable, (2,)),
    "layer with shots": Case(bare_layer, (2,), shots=SHOTS),
}
MARKS = {"unbatchable": pytest.mark.falls_back("vmap")}


class Reference:
    """The flat weights of a `subject`, and its derivatives with the samples on the first axis."""

    def __init__(self, subject):
        self.subject = subject(PlainLayer, qp.device("default.qubit", wires=2), None)
        self.is_module = isinstance(self.subject, nn.Module)
        self.arrays = dict(self.subject.named_parameters()) if self.is_module else {"w": torch.tensor(W)}
        self.weights = nn.utils.parameters_to_vector(self.arrays.values()).detach().numpy()
        self.rows = self.weights + np.random.default_rng(1).uniform(-0.5, 0.5, (SAMPLES, len(self.weights)))

    def _outputs(self, x, weights):
        if self.is_module:
            pieces = weights.split([array.numel() for array in self.arrays.values()])
            pairs = zip(self.arrays.items(), pieces, strict=True)
            named = {name: piece.reshape(array.shape) for (name, array), piece in pairs}
            return torch.func.functional_call(self.subject, named, (x,))
        outputs = torch.cat([leaf.reshape(-1) for leaf in leaves(self.subject(x, weights))])
        return torch.view_as_real(outputs).reshape(-1) if outputs.is_complex() else outputs

    def _derivatives(self, x, weights):
        def slopes(values):
            rows = [torch.autograd.grad(value, weights, create_graph=True)[0] for value in values.reshape(-1)]
            return torch.stack(rows).reshape(*values.shape, -1)

        weights = torch.tensor(weights, requires_grad=True)
        outputs = self._outputs(torch.tensor(x), weights)
        jacobian = slopes(outputs)
        return [each.detach().numpy() for each in (outputs, jacobian, slopes(jacobian))]

    def derivatives(self, x, weights):
        """Return ``z[n, a]``, ``J[n, a, p]`` and ``H[n, a, p, q]``."""
        rows = np.broadcast_to(weights, (len(x), len(self.weights)))
        return [np.array(each) for each in zip(*map(self._derivatives, x, rows), strict=True)]

    @functools.cached_property
    def shared(self):
        return self.derivatives(X, self.weights)

    @functools.cached_property
    def by_sample(self):
        return self.derivatives(X, self.rows)


reference_of = functools.cache(Reference)


@pytest.fixture(
    params=[pytest.param(case, id=name, marks=MARKS.get(name, ())) for name, case in CASES.items()]
)
def case(request):
    return request.param


@pytest.fixture
def reference(case):
    return reference_of(case.subject)


@pytest.fixture
def model(case):
    return case.build()[0]


@pytest.fixture(params=["shared", "by_sample"])
def point(request, reference):
    """Weights, and the reference's ``z``, ``J`` and ``H`` there."""
    weights = reference.weights if request.param == "shared" else reference.rows
    return weights.copy(), *getattr(reference, request.param)


def vectors(*shape):
    """Return rows of unit length, which add nothing to the shot noise."""
    rows = np.random.default_rng(shape).normal(size=shape)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def flat(by_sample):
    return by_sample.reshape(-1, *by_sample.shape[2:])


def evaluate(model, quantity):
    cotangents, direction = vectors(SAMPLES, model.signature.width), vectors(1, len(model.weights))
    more = {"gradients": [cotangents], "hessian_along": [direction, cotangents]}.get(quantity, [])
    return getattr(model, quantity)(model.data, model.weights, *more)


def test_every_kind_of_model_has_a_case():
    assert {type(case.build()[0]) for case in CASES.values()} == concrete_subclasses(Model)


def test_every_public_member_is_used_here():
    used = set(re.findall(r"\.(\w+)", Path(__file__).read_text()))
    members = {name for name in [*vars(Model), *inspect.get_annotations(Model)] if not name.startswith("_")}
    assert members - used == set()


def test_a_model_describes_itself_without_running_a_circuit(case, reference):
    model, _, device = case.build()
    width = reference.shared[0].shape[1]
    with qp.Tracker(device) as tracker:
        assert model.signature == (case.shape, case.is_complex, width)
        assert model.layout(model.data.take(slice(2))) == ((2, *case.shape), case.is_complex)
        assert model.is_exact == (not case.shots)
        assert model.is_free == (not case.runs_on_device)
        assert model.uses_shifts == (case.runs_on_device and not reference.is_module)
        assert not model.is_random and model.require_one_draw("anything") is None
        assert model.outside_tensors(model.data) == []
        assert (model.argument_names is None) == reference.is_module
        assert (model.working_bytes(model.data) > 0) == reference.is_module
        for quantity in QUANTITIES:
            assert bool(model.workloads(model.data, quantity)) == bool(
                model.cost(model.data, quantity).qubits
            )
    assert tracker.totals == {}


def test_the_tree_has_a_block_for_each_array(model, reference):
    assert_close(model.weights, reference.weights, 0)
    assert model.tree.names == list(reference.arrays)
    blocks, end = model.tree.blocks, 0
    unflattened = leaves(model.tree.unflatten(model.weights))
    for block, original, cut, (name, array) in zip(
        blocks, model.originals, unflattened, reference.arrays.items(), strict=True
    ):
        assert (block.start, block.shape, block.is_quantum) == (end, array.shape, name.split(".")[-1] == "w")
        assert block.original is original
        assert_close(original, array, 0)
        assert_close(cut, array, 0)
        end += array.numel()
    assert torch.is_tensor(model.convert(np.ones(2))) == reference.is_module
    assert model.tracks_gradients() == reference.is_module
    with torch.no_grad():
        assert not model.tracks_gradients()


def test_outputs_and_jacobian(case, model, point):
    weights, outputs, jacobian, _ = point
    assert_close(model.outputs(model.data, weights), flat(outputs), case.tolerance)
    for actual, expected in zip(model.jacobian(model.data, weights), (outputs, jacobian), strict=True):
        assert_close(actual, flat(expected), case.tolerance)
    assert bool(model.fallbacks) == (case.subject is unbatchable)


def test_gradients(case, model, point):
    weights, outputs, jacobian, _ = point
    cotangents = vectors(*outputs.shape)
    expected = np.einsum("na,nap->np", cotangents, jacobian)
    assert_close(model.gradients(model.data, weights, cotangents), expected, case.tolerance)


@pytest.mark.parametrize("rows", [(), (SAMPLES,)], ids=["one direction", "a direction each"])
def test_tangents_and_hessian_along(case, model, point, rows):
    weights, outputs, jacobian, hessian = point
    size, cotangents = weights.shape[-1], vectors(*outputs.shape)
    directions = vectors(DIRECTIONS, *rows, size)
    each = np.broadcast_to(directions.reshape(DIRECTIONS, -1, size), (DIRECTIONS, SAMPLES, size))
    tangents, bends = np.einsum("nap,dnp->dna", jacobian, each), np.einsum("napq,dnq->dnap", hessian, each)
    point = model.data, weights, directions
    assert_close(model.tangents(*point), tangents.reshape(DIRECTIONS, -1), case.tolerance)
    assert_close(model.hessian_along(*point), bends.reshape(DIRECTIONS, -1, size), case.tolerance)
    summed = np.einsum("na,dnap->dnp", cotangents, bends)
    assert_close(model.hessian_along(*point, cotangents), summed, case.tolerance)


@pytest.mark.parametrize("in_parts", [False, True], ids=["whole", "in parts"])
def test_total_gradient_sums_over_the_samples(case, model, reference, in_parts, monkeypatch):
    if in_parts:
        monkeypatch.setattr("pennylane_qntk.models.model.chunks", lambda *_: [slice(2), slice(2, None)])
    outputs, jacobian, hessian = reference.shared
    cotangents, directions = vectors(outputs.size), vectors(1, len(model.weights))
    assert_close(model.total_gradient(model.data, cotangents), cotangents @ flat(jacobian), case.tolerance)
    expected = np.einsum("a,apq,dq->dp", cotangents, flat(hessian), directions)
    assert_close(model.total_gradient(model.data, cotangents, directions), expected, case.tolerance)


def test_at_moves_a_copy(case, model, reference):
    moved, first = model.at(reference.rows[0]), model.data.take(slice(1))
    assert type(moved) is type(model)
    assert_close(moved.weights, reference.rows[0], 0)
    assert_close(model.weights, reference.weights, 0)
    cotangents = vectors(model.signature.width)
    for each, (_, jacobian, _) in (moved, reference.by_sample), (model, reference.shared):
        assert_close(each.total_gradient(first, cotangents), cotangents @ jacobian[0], case.tolerance)


def test_other_batches_are_checked_and_joined(case, model, reference):
    joined = model.joined_with(model.read_batch(X[::-1], "x_test"))
    outputs = reference.shared[0]
    assert_close(
        model.outputs(joined, model.weights), flat(np.vstack([outputs, outputs[::-1]])), case.tolerance
    )
    with refused("x_test has shape"):
        model.read_batch(np.hstack([X_TEST, X_TEST]), "x_test")


def test_measure_gives_the_numbers_with_noise_only_for_shots(case, model, reference):
    outputs, jacobian, _ = map(flat, reference.shared)
    measured, alone = (
        model.measure(model.data, model.weights),
        model.measure_outputs(model.data, model.weights),
    )
    for each, columns in (measured, jacobian), (alone, jacobian[:, :0]):
        assert_close(each.outputs, outputs, case.tolerance)
        assert_close(each.jacobian, columns, case.tolerance)
        assert each.samples == SAMPLES and (each.noise is None) == (not case.shots)
    held = 1 + (len(measured.noise.jacobian) if case.shots else 0)
    assert held <= model.jacobians_held() and (case.shots or model.jacobians_held() == 1)
    if case.is_complex:
        jacobian = jacobian[::2] + 1j * jacobian[1::2]
        jacobian = np.vstack([jacobian, jacobian.conj()])
    assert_close(measured.kernel(model.layout(model.data)), jacobian @ jacobian.conj().T, case.tolerance)


@pytest.mark.parametrize("shots", [1, 4])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.shots])
def test_the_measured_kernel_and_loss_are_unbiased(name, shots):
    """Each copy of one sample has shots of its own, so each diagonal block is one more estimate."""
    case, copies = dataclasses.replace(CASES[name], shots=shots), 500
    outputs, jacobian, _ = (each[0] for each in reference_of(case.subject).shared)
    model = case.build(X[[0] * copies], "default.mixed")[0]
    measured = model.measure(model.data, model.weights)

    def deviations(kernel):
        blocks = np.einsum("nanb->nab", kernel.reshape(copies, len(outputs), copies, len(outputs)))
        return abs(blocks.mean(axis=0) - jacobian @ jacobian.T) / blocks.std(axis=0) * copies**0.5

    assert deviations(measured.kernel(model.layout(model.data))).max() < 4
    assert deviations(measured.jacobian @ measured.jacobian.T).max() > 10
    variance = (1 - outputs**2).sum() / shots
    for each in measured, model.measure_outputs(model.data, model.weights):
        assert each.loss_bias() == pytest.approx(copies * variance / 2, rel=0.2)


@pytest.mark.parametrize("quantity", QUANTITIES)
def test_the_cost_is_what_the_device_really_runs(case, quantity):
    model, _, device = case.build()
    cost = model.cost(model.data, quantity)
    with qp.Tracker(device) as tracker:
        evaluate(model, quantity)
    assert bool(tracker.totals) == case.runs_on_device
    assert (cost.shots, cost.jobs) == (tracker.totals.get("shots", 0), tracker.totals.get("batches", 0))
    assert cost.circuits == tracker.totals.get("executions", cost.circuits)
    assert cost.memory > 0


def test_measure_costs_as_many_jacobians_as_it_says(case):
    model, _, device = case.build()
    with qp.Tracker(device) as tracker:
        model.measure(model.data, model.weights)
    assert tracker.totals.get("shots", 0) == model.measurement_runs * model.cost(model.data).shots
    if model.measurement_runs > 1:
        with refused("errors=True"):
            model.require_error_bars()
    else:
        assert model.require_error_bars() is None


def test_the_budget_refuses_one_shot_too_many_before_any_is_spent(case):
    model = case.build()[0]
    shots = 2 * model.cost(model.data).shots + model.cost(model.data.take(slice(1)), "outputs").shots
    for limit in max(shots, 1), max(shots - 1, 1):
        model, _, device = case.build(max_executions=limit)
        needs = (model.data, "jacobian", 2), (model.data.take(slice(1)), "outputs", 1), (None, "outputs", 9)
        with qp.Tracker(device) as tracker, model.run:
            if limit < shots:
                with refused(f"{shots:,} executions"):
                    model.require_budget(*needs)
            else:
                model.require_budget(*needs)
                assert model.run.planned == shots
        assert tracker.totals == {}


def test_a_result_that_cannot_fit_is_refused(case):
    model = case.build(max_memory=1 << 20)[0]
    model.require_room(model.max_memory / 8, "All of it")
    with pytest.raises(pq.TooLarge, match="One more needs"):
        model.require_room(model.max_memory / 8 + 1, "One more")
    with pytest.raises(pq.TooLarge):
        model.hessian_along(model.data, model.weights, np.ones((1 << 15, len(model.weights))))


def test_default_draws_follow_their_seed(model, reference):
    blocks = model.tree.blocks
    first, again, other = (model.default_draws(blocks, 4, seed) for seed in (1, 1, 2))
    for block, draws, same, different in zip(blocks, first, again, other, strict=True):
        assert (draws is None) == (not reference.is_module)
        if draws is not None:
            assert draws.shape == (4, block.size) and (draws != different).all()
            assert_close(draws, same, 0)
    with torch.random.fork_rng():
        seeds = [(torch.manual_seed(0), model.default_seed())[1] for _ in range(2)]
    assert seeds[0] == seeds[1] and (seeds[0] is None) == (not reference.is_module)


def test_the_error_of_one_shot_is_that_of_the_noisiest_shift_rule():
    """A shift rule halves the difference of two coin tosses, and ``w[1]`` is scaled by ``x[0]``."""
    error = CASES["shots"].build()[0].error_of_one_shot()
    assert error == pytest.approx(abs(X[:, 0]).max() / 2**0.5, rel=0.2)
    assert CASES["layer with shots"].build()[0].error_of_one_shot is None


def test_the_callers_arrays_are_neither_changed_nor_returned(case, reference):
    model, subject, _ = case.build()
    size, data = len(model.weights), model.data.take(slice(1))
    given = reference.rows[:1].copy(), vectors(1, 1, size), vectors(1, model.signature.width)
    held = [*model.arguments[0], *model.originals, model.weights, model.data.rows, *given]
    held = [each.detach().numpy() if torch.is_tensor(each) else each for each in held]
    before = [each.copy() for each in held]
    weights, directions, cotangents = given
    results = [
        model.outputs(data, weights),
        *model.jacobian(data, weights),
        model.gradients(data, weights, cotangents),
        model.tangents(data, weights, directions),
        model.hessian_along(data, weights, directions, cotangents),
        model.total_gradient(data, cotangents),
        *model.measure(data, model.weights)[:2],
    ]
    for array, copy in zip(held, before, strict=True):
        assert_close(array, copy, 0)
    for index, result in enumerate(results):
        assert not any(np.shares_memory(result, other) for other in [*held, *results[:index]])
    for parameter, original in (
        zip(subject.parameters(), model.originals, strict=True) if reference.is_module else ()
    ):
        assert parameter is original and parameter.grad is None
