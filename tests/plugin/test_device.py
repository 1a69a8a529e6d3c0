"""The qntk.qubit device against backpropagation on default.qubit."""

import copy
import pickle

import jax
import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.plugin import device as plugin
from tests.support.cases import CASES, STATE_CASES
from tests.support.oracle import Oracle

RNG = np.random.default_rng(0)
X, W = RNG.uniform(-1, 1, (3, 2)), RNG.uniform(-1, 1, (2, 2, 3))


def assert_close(found, expected, tolerance=1e-10):
    found, expected = (jax.tree.leaves(tree) for tree in (found, expected))
    for a, b in zip(found, expected, strict=True):
        assert qp.math.shape(a) == qp.math.shape(b)
        a, b = (v.numpy(force=True) if torch.is_tensor(v) else np.asarray(v) for v in (a, b))
        assert np.iscomplexobj(a) == np.iscomplexobj(b)
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


def pair(function, wires=None, **options):
    """Return the circuit on our device, and the reference."""
    return (
        qp.QNode(function, qp.device("qntk.qubit", wires=wires), **options),
        qp.QNode(function, qp.device("default.qubit", wires=wires), diff_method="backprop"),
    )


@pytest.fixture
def engine_only(monkeypatch):
    monkeypatch.setattr(plugin, "_simulate", lambda *_: pytest.fail("The tape did not run on the engine."))


def ending(measure):
    def circuit(x, w):
        qp.AngleEmbedding(qp.math.sin(x), [0, 1], rotation="Y")
        qp.StronglyEntanglingLayers(w**2, [0, 1])
        qp.CRX(w[0, 0, 0], [1, 0])
        return measure(w[1, 0])

    return circuit


def starting(prepare):
    def circuit(x, w):
        prepare(x, w[0, 0])
        return ending(lambda _: qp.expval(qp.Z(0) @ qp.X(1)))(x, w)

    return circuit


class Tilt(qp.operation.Operation):
    def decomposition(self):
        return [qp.RY(2 * self.data[0], self.wires)]


def feed_forward(x, v):
    qp.RY(v[0], 2)
    qp.cond(qp.measure(2), qp.RX)(v[1], 0)


def postselect(x, v):
    qp.RY(v[0], 2)
    qp.CRY(v[1], [2, 0])
    qp.measure(2, postselect=1)


def rotation_matrix(v):
    return qp.math.reshape(qp.math.stack([v[0], v[1], -v[1], v[2]]), (2, 2))


expectations = ending(lambda v: (qp.expval(qp.Z(0)), qp.expval(qp.X(0) @ qp.Y(1))))
COMPILED = {
    "expectations": expectations,
    "variance": ending(lambda v: qp.var(qp.Z(0) + qp.X(1))),
    "probabilities": ending(lambda v: (qp.probs(), qp.probs([1, 0]), qp.probs(op=qp.X(0)))),
    "state": ending(lambda v: qp.state()),
    "state_and_expectation": ending(lambda v: (qp.expval(qp.Z(1)), qp.state())),
    "coefficients": ending(lambda v: qp.expval(qp.Hamiltonian(v, [qp.Z(0), qp.X(1), qp.Y(0)]))),
    "hermitian": ending(lambda v: qp.expval(qp.Hermitian(np.array([[1, 2j], [-2j, 3]]), 1))),
    "wrapped_broadcast": starting(lambda x, v: qp.adjoint(qp.ctrl(qp.RY(x[..., 0], 0), 1, [0]))),
    "own_operator": starting(lambda x, v: Tilt(v[0], 0)),
    "feed_forward": starting(feed_forward),
    "basis_state": starting(lambda x, v: qp.BasisState(np.array([1, 0]), [0, 1])),
}
OTHERS = {
    "entropy": ending(lambda v: qp.vn_entropy([0])),
    "purity": ending(lambda v: qp.purity([0])),
    "density_matrix": ending(lambda v: qp.density_matrix([1])),
    "eigenvalues": ending(
        lambda v: qp.measurements.ExpectationMP(eigvals=[2.0, 5.0], wires=qp.wires.Wires(0))
    ),
    "amplitudes": starting(lambda x, v: qp.AmplitudeEmbedding(x, [0], normalize=True)),
    "trained_matrix": starting(lambda x, v: qp.QubitUnitary(rotation_matrix(v), 0)),
    "not_unitary": starting(lambda x, v: (qp.RY(v[0], 0), qp.QubitUnitary(np.array([[1, 0.5], [0, 2]]), 0))),
    "scaled_gate": starting(lambda x, v: (qp.RY(v[0], 0), qp.s_prod(2.0, qp.X(0)))),
    "evolution": starting(lambda x, v: qp.evolve(qp.X(0) + qp.Z(0) @ qp.Y(1), v[0])),
}


def loss(qnode):
    def total(*arguments):
        found = qnode(*arguments)
        parts = [qp.math.reshape(part, (-1,)) for part in (found if type(found) is tuple else [found])]
        parts = [qp.math.real(part * (1 + 0.5j)) for part in parts]
        return sum(qp.math.sum(qp.math.sin(part + qp.math.arange(len(part), like=part))) for part in parts)

    return total


def with_torch(qnode, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    return qnode(*tensors), torch.autograd.grad(loss(qnode)(*tensors), tensors)


def with_autograd(qnode, *arrays):
    return qnode(*arrays), qp.grad(loss(qnode))(*map(qp.numpy.array, arrays))


@pytest.mark.parametrize("x", [X, X[0]], ids=["batch", "sample"])
@pytest.mark.parametrize("differentiate", [with_torch, with_autograd])
@pytest.mark.parametrize("name", COMPILED)
def test_engine_gives_results_and_gradients(name, differentiate, x, engine_only):
    ours, reference = pair(COMPILED[name])
    assert_close(differentiate(ours, x, W), differentiate(reference, x, W))


def test_a_batch_of_one_keeps_its_axis(engine_only):
    ours, reference = pair(COMPILED["state_and_expectation"])
    assert_close(with_torch(ours, X[:1], W), with_torch(reference, X[:1], W))


@pytest.mark.parametrize("differentiate", [with_torch, with_autograd])
def test_variance_with_a_trained_coefficient(differentiate, engine_only):
    # default.qubit caches this observable's eigenvalues with the autodiff graph of an earlier call.
    ours = pair(ending(lambda v: qp.var(qp.s_prod(v[0], qp.Z(0)) + qp.X(0))))[0]
    means = pair(ending(lambda v: (qp.expval(qp.Z(0)), qp.expval(qp.X(0)))))[1]

    def reference(x, w):
        z_mean, x_mean = means(x, w)
        return w[1, 0, 0] ** 2 + 1 - (w[1, 0, 0] * z_mean + x_mean) ** 2

    for x in (X, X[0]):
        assert_close(differentiate(ours, x, W), differentiate(reference, x, W))


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.falls_back("run by default.qubit", "a matrix depends on the data")
def test_other_circuits_agree(name):
    ours, reference = pair(OTHERS[name])
    assert_close(with_torch(ours, X, W), with_torch(reference, X, W))


@pytest.mark.falls_back("postselects")
def test_postselection_agrees():
    ours, reference = pair(starting(postselect))
    assert_close(with_torch(ours, X[0], W), with_torch(reference, X[0], W))


@pytest.mark.parametrize("name", ["expectations", "state_and_expectation", "coefficients"])
def test_jax_with_jit_and_vmap(name, engine_only):
    ours, reference = pair(COMPILED[name])
    expected = with_autograd(reference, X, W)
    assert_close((jax.vmap(ours, (0, None))(X, W), jax.jit(jax.grad(loss(ours), (0, 1)))(X, W)), expected)
    assert_close(jax.jacfwd(lambda w: loss(ours)(X, w))(W), expected[1][1])


@pytest.fixture(scope="module")
def hessian():
    total = loss(pair(expectations)[1])
    return torch.autograd.functional.hessian(lambda w: total(torch.tensor(X), w), torch.tensor(W))


@pytest.mark.parametrize("method", ["best", "adjoint", "device"])
def test_second_derivatives_need_no_max_diff(method, hessian, engine_only):
    total = loss(pair(expectations, diff_method=method)[0])
    found = torch.autograd.functional.hessian(lambda w: total(torch.tensor(X), w), torch.tensor(W))
    assert_close(found, hessian)
    assert_close(qp.jacobian(qp.grad(lambda w: total(X, w)))(qp.numpy.array(W)), hessian)
    assert_close(jax.hessian(lambda w: total(X, w))(W), hessian)


def cosine(angle):
    qp.RX(angle, 0)
    return qp.expval(qp.Z(0))


def third_with_torch(qnode):
    value = qnode(angle := torch.tensor(0.4, dtype=torch.float64, requires_grad=True))
    for _ in range(3):
        (value,) = torch.autograd.grad(value, angle, create_graph=True)
    return value


@pytest.mark.parametrize(
    "third", [third_with_torch, lambda qnode: qp.grad(qp.grad(qp.grad(qnode)))(qp.numpy.array(0.4))]
)
@pytest.mark.falls_back("backpropagates")
def test_third_derivatives_are_refused_or_right(third):
    with pytest.raises(NotImplementedError, match="backprop"):
        third(pair(cosine)[0])
    for options in ({"diff_method": "backprop"}, {"max_diff": 3}):
        assert_close(third(pair(cosine, **options)[0]), np.sin(0.4))


@pytest.mark.falls_back("up to the second")
def test_third_derivatives_in_jax():
    assert_close(jax.grad(jax.grad(jax.grad(pair(cosine)[0])))(0.4), np.sin(0.4))


@pytest.mark.falls_back("run by default.qubit")
def test_torch_forward_mode_keeps_its_tangents():
    ours, angle = pair(cosine)[0], torch.tensor(0.4, dtype=torch.float64)
    assert_close(torch.func.jacfwd(ours)(angle), -np.sin(0.4))
    assert_close(torch.func.vmap(torch.func.grad(ours))(angle[None]), -np.sin([0.4]))
    with torch.autograd.forward_ad.dual_level():
        found = ours(torch.autograd.forward_ad.make_dual(angle, torch.ones_like(angle)))
        assert_close(torch.autograd.forward_ad.unpack_dual(found).tangent, -np.sin(0.4))


def test_torch_layer_in_single_precision(engine_only):
    layers = [
        qp.qnn.TorchLayer(qnode, {"w": W.shape}, {"w": torch.tensor(W).float()})
        for qnode in pair(lambda inputs, w: list(expectations(inputs, w)))
    ]
    found = [
        (out := layer(torch.tensor(X).float()), torch.autograd.grad(out.sum(), layer.w)) for layer in layers
    ]
    assert_close(*found, tolerance=1e-5)


def on_ideal_device(case):
    return type(case.qnode.device) is qp.devices.DefaultQubit and not case.qnode.shots


def off_the_engine(*names):
    """Return parameters for which ``default.qubit`` may take over, and so be compared with itself."""
    mark = pytest.mark.falls_back("run by default.qubit", "a matrix depends on the data")
    return [pytest.param(name, marks=mark) for name in names]


DECLINED = (
    *("fractional_power", "barrier_and_snapshot", "trainable_unitary", "trainable_diagonal", "exp"),
    *("user_gate_with_matrix", "SpecialUnitary", "evolve_non_commuting_terms", "expval_of_an_outcome"),
    *("probs_of_an_outcome", "arithmetic_on_outcomes", "trainable_Hermitian", "purity"),
    *("SparseHamiltonian", "density_matrix"),
)
TAKEN = [name for name, c in (CASES | STATE_CASES).items() if on_ideal_device(c) and name not in DECLINED]


@pytest.mark.parametrize("name", [*TAKEN, *off_the_engine(*DECLINED)])
def test_cases(name):
    case = (CASES | STATE_CASES)[name]
    reference = case.twin or case.qnode
    device = qp.device("qntk.qubit", wires=reference.device.wires)
    found = Oracle(reference, case.arguments, case.data, case.trains)
    found._qnode = found._qnode.update(device=device, diff_method="best")
    assert_close((found.outputs, found.jacobian), (case.oracle.outputs, case.oracle.jacobian))


def test_tapes_of_one_structure_run_as_one_call(engine_only, monkeypatch):
    calls, outputs = [], CircuitModel.outputs
    monkeypatch.setattr(CircuitModel, "outputs", lambda *a: calls.append(a[1].samples) or outputs(*a))
    make = qp.tape.make_qscript
    tapes = [make(expectations)(X, W), make(cosine)(0.3), make(expectations)(X[1:], -2 * W)]
    assert_close(qp.execute(tapes, qp.device("qntk.qubit")), qp.execute(tapes, qp.device("default.qubit")))
    assert calls == [5, 1]


def test_parameter_shift_runs_on_the_engine(engine_only):
    ours, reference = pair(expectations, diff_method="parameter-shift")
    assert_close(with_torch(ours, X[0], W), with_torch(reference, X[0], W))


def test_changed_constants_are_seen(engine_only):
    matrix, settings = np.eye(2), {}

    def circuit(angle):
        qp.RY(angle, 0)
        qp.QubitUnitary(matrix, 0)
        return qp.expval(settings["scale"] * qp.Z(0))

    ours, reference = pair(circuit)
    for scale in (1.0, 1.0, 2.0):
        settings["scale"], matrix[:] = scale, matrix[::-1].copy()
        assert_close(ours(0.3), reference(0.3))


@pytest.mark.parametrize("wires", [None, ["b", 0, "a", "idle"]])
def test_wire_order(wires, engine_only):
    def circuit():
        qp.RY(0.3, "a")
        qp.CRX(0.7, ["a", "b"])
        return qp.state(), qp.probs(), qp.expval(qp.X(0))

    ours, reference = pair(circuit, wires)
    assert_close(ours(), reference())


@pytest.mark.parametrize("name", ["state_and_expectation", "coefficients", *off_the_engine("entropy")])
def test_device_derivatives(name):
    tape = qp.tape.make_qscript((COMPILED | OTHERS)[name])(X, W)
    parameters = [jax.numpy.asarray(value) for value in tape.get_parameters()]

    def reference(*values):
        bound = tape.bind_new_parameters(values, tape.trainable_params)
        return qp.execute([bound], qp.device("default.qubit"), diff_method="backprop")[0]

    device, tangents = qp.device("qntk.qubit"), [np.cos(value) for value in parameters]
    result, pull_back = jax.vjp(reference, *parameters)
    cotangents = jax.tree.map(np.cos, result)
    assert_close(device.execute_and_compute_vjp(tape, cotangents), (result, pull_back(cotangents)))
    jacobian = device.compute_derivatives(tape)
    assert_close(jacobian, jax.jacfwd(reference, range(len(parameters)))(*parameters))
    assert_close(device.compute_jvp(tape, tangents), jax.jvp(reference, parameters, tangents)[1])


@pytest.mark.falls_back("has shots")
def test_sampling_is_pennylanes():
    circuit = ending(lambda v: (qp.sample(wires=0), qp.expval(qp.Z(1))))
    ours, reference = (
        qp.QNode(circuit, qp.device(n, seed=1), shots=50) for n in ("qntk.qubit", "default.qubit")
    )
    assert_close(ours(X, W), reference(X, W))


@pytest.mark.falls_back("snapshots")
def test_snapshots():
    ours, reference = pair(starting(lambda x, v: (qp.RY(v[0], 0), qp.Snapshot("early"))))
    assert_close(qp.snapshots(ours)(X[0], W), qp.snapshots(reference)(X[0], W))


@pytest.mark.parametrize("circuit", [expectations, OTHERS["entropy"]])
@pytest.mark.falls_back("does not take its measurements")
def test_tracker_counts_once(circuit):
    totals = []
    for qnode in pair(circuit):
        with qp.Tracker(qnode.device) as tracker:
            qnode(X, W)
        totals.append([tracker.totals[key] for key in ("batches", "simulations", "executions")])
    assert totals[0] == totals[1]


@pytest.mark.falls_back("not finite", "BitFlip")
def test_faults_get_pennylanes_errors():
    with pytest.raises(qp.exceptions.WireError):
        pair(expectations, wires=1)[0](X, W)
    with pytest.raises(qp.exceptions.DeviceError):
        pair(starting(lambda x, v: qp.BitFlip(0.1, 0)))[0](X, W)
    assert np.isnan(pair(cosine)[0](np.nan))


def test_copies_work(engine_only):
    device = qp.device("qntk.qubit")
    for other in (device, copy.deepcopy(device), pickle.loads(pickle.dumps(device))):
        assert_close(qp.QNode(cosine, other)(0.4), np.cos(0.4))


def test_transforms_use_the_compiled_engine():
    ours, reference = pair(expectations)
    assert pq.plan(ours)(X, W).engine == "compiled"
    assert_close(pq.qntk(ours, engine="device")(X, W), pq.qntk(reference)(X, W))
