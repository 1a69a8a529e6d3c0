import math
import tracemalloc

import numpy as np
import pennylane as qp
import pytest
import torch
from matplotlib.figure import Figure
from scipy.stats import unitary_group

import pennylane_qntk as pq
from pennylane_qntk.theory.ensembles.moments import RunningMoments
from tests.support.oracle import assert_close, oracle_of

X, X_TEST, Y = np.array([0.3, 1.1, -0.8]), np.array([0.6, 2.0]), np.array([0.5, -0.2, 0.1])


def qnode(function, shots=None):
    return qp.QNode(function, qp.device("default.qubit", seed=0), shots=shots)


def entangled(x, w):
    for index, angle in enumerate(w):
        qp.RX(x * (1 + index), index % 2)
        qp.RY(angle, index % 2)
        qp.CNOT([index % 2, 1 - index % 2])
    return qp.expval(qp.Z(0))


def two_outputs(x, w):
    qp.RY(x + w[0], 0)
    if w[1] > 3:  # the draws take different branches
        qp.RX(w[0] * w[1] / 6, 1)
    qp.CRX(w[2], [0, 1])
    return qp.expval(qp.X(0)), qp.expval(qp.Z(1))


def cosine(x, w):
    qp.RY(x + w[0], 0)
    return qp.expval(qp.Z(0))


def assert_moments(found, values):
    assert_close(found.mean.value, values.mean(0))
    assert_close(found.mean.error, values.std(0, ddof=1) / len(values) ** 0.5, 1e-8)
    assert_close(found.variance.value, values.var(0, ddof=1))
    assert_close(found.spread.value, values.std(0, ddof=1), 1e-7)


def assert_within_error(estimate, exact, largest_error, errors=3.5):
    assert np.all(estimate.error < largest_error)
    assert np.all(abs(estimate.value - exact) <= errors * estimate.error + 1e-12)


@pytest.mark.parametrize(("function", "count"), [(entangled, 4), (two_outputs, 3)])
def test_moments_are_those_of_each_draws_own_derivatives(function, count):
    circuit, runs = qnode(function), [{}, {"max_memory": 60_000}, {"engine": "device"}]
    ensembles = [pq.ensemble(circuit, draws=5, seed=1, **run)(X[:2], np.zeros(count)) for run in runs]
    oracles = [oracle_of(circuit, X[:2], w) for w in ensembles[0].weights]
    outputs, kernels = np.array([o.outputs for o in oracles]), np.array([o.kernel for o in oracles])
    metas = np.array([np.einsum("apq,bp,cq->abc", o.hessian, o.jacobian, o.jacobian) for o in oracles])
    for found in ensembles:
        assert_close(found.outputs().mean.value.ravel(), outputs.mean(0))
        assert_close(found.outputs().covariance.value, np.cov(outputs.T))
        for method, values, own in ((found.kernel, kernels, "saa"), (found.meta_kernel, metas, "saaa")):
            assert_moments(method(), values)
            assert_moments(method("diagonal"), np.einsum(f"{own}->sa", values))
            assert_moments(method("trace"), np.einsum(f"{own}->s", values))


def test_errors_are_the_scatter_between_repeats_whatever_the_chunks_and_the_offset():
    random = np.random.default_rng(0)
    values = 1e6 + random.exponential(size=(600, 1500))
    for noise in (0, 1):
        sums = RunningMoments()
        for chunk in np.split(values, [1, 50]):
            sums.add(*(chunk + noise * random.normal(size=chunk.shape) for _ in range(1 + noise)))
        found = sums.result()
        for estimate, exact in ((found.mean, 1e6 + 1), (found.variance, 1), (found.spread, 1)):
            assert abs(estimate.value.mean() - exact) < 0.01
            assert estimate.error.mean() == pytest.approx(estimate.value.std(), rel=0.08)


def test_shots_bias_neither_means_nor_variances():
    def narrow(rng, shape):
        return rng.normal(0, 0.3, shape)

    exact, noisy = (
        pq.ensemble(qnode(cosine, shots), draws=400, init=narrow, seed=0)(X[:2], np.zeros(1))
        for shots in (None, 4)
    )
    for method in ("kernel", "meta_kernel", "outputs"):
        for found, expected in zip(getattr(noisy, method)(), getattr(exact, method)(), strict=True):
            assert_within_error(found, expected.value, 0.03)
    assert_within_error(noisy.kernel("diagonal").mean, exact.kernel("diagonal").mean.value, 0.03)
    assert_within_error(noisy.meta_kernel("diagonal").mean, exact.meta_kernel("diagonal").mean.value, 0.03)
    repeats = [pq.ensemble(qnode(cosine, 4), draws=5, seed=0)(X, [0.0]).kernel("trace") for _ in range(2)]
    assert repeats[0] == repeats[1]
    with pytest.raises(ValueError, match="Shots would bias"):
        noisy.forecast(y=Y[:2], learning_rate=0.1)


def test_memory_does_not_grow_with_the_kernels_of_all_draws():
    drawn = pq.ensemble(qnode(cosine), draws=2000, seed=0, max_memory=2**21)(np.linspace(0, 1, 40), [0.0])
    drawn.kernel("trace")
    tracemalloc.start()
    drawn.kernel()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21 < 8 * 2000 * 40**2
    with pytest.raises(MemoryError, match='entries="diagonal"'):
        drawn.meta_kernel()


@pytest.mark.parametrize("rotations", [2, 3])
def test_haar_formulas_match_circuits_of_haar_unitaries(rotations):
    draws, random, spectrum = 60_000, np.random.default_rng(0), np.array([3.0, 0, 0, 0])
    unitaries = unitary_group.rvs(4, draws * (rotations + 1), random).reshape(-1, draws, 4, 4)
    turn = -0.5j * np.array([1, 1, -1, -1])

    def derivative(*gates):
        state = unitaries[0, :, :, 0]
        for gate, unitary in enumerate(unitaries[1:]):
            state = np.einsum("sij,sj->si", unitary, state * turn ** gates.count(gate))
        return state

    state, firsts = derivative(), np.array([derivative(gate) for gate in range(rotations)])
    slopes = 2 * np.einsum("si,i,psi->ps", state.conj(), spectrum, firsts).real
    seconds = np.array([[derivative(p, q) for p in range(rotations)] for q in range(rotations)])
    hessians = np.einsum("si,i,pqsi->pqs", state.conj(), spectrum, seconds)
    hessians = 2 * (hessians + np.einsum("psi,i,qsi->pqs", firsts.conj(), spectrum, firsts)).real
    samples = (slopes**2).sum(0), np.einsum("pqs,ps,qs->s", hessians, slopes, slopes)
    for formula, values in zip((pq.theory.haar_kernel, pq.theory.haar_meta_kernel), samples, strict=True):
        exact = formula(np.diag(spectrum), qubits=2, rotations=rotations)
        assert abs(values.mean() - exact) < 3 * values.std() / draws**0.5 < 0.15 * exact


def test_ensembles_of_scrambling_circuits_match_the_haar_formulas():
    observable = qp.Projector([0, 0], wires=[0, 1])

    def scrambling(x, w):
        for angles, weight in zip(x, w, strict=False):
            qp.StronglyEntanglingLayers(angles, range(3))
            qp.RZ(weight, 0)
        qp.StronglyEntanglingLayers(x[-1], range(3))
        return qp.expval(observable)

    scramblers = np.random.default_rng(0).uniform(0, math.tau, (3000, 7, 6, 3, 3))
    drawn = pq.ensemble(qnode(scrambling), draws=3, seed=0)(scramblers, np.zeros(6))
    for method, formula in (
        (drawn.kernel, pq.theory.haar_kernel),
        (drawn.meta_kernel, pq.theory.haar_meta_kernel),
    ):
        values, exact = method("diagonal").mean.value, formula(observable, qubits=3, rotations=6)
        assert abs(values.mean() - exact) < 3 * values.std() / len(values) ** 0.5 < 0.25 * exact


def trained(outputs, kernels, step_size, steps):
    """Descend on every draw's linearised model. The test rows come last."""
    for _ in range(steps):
        outputs = outputs - step_size * np.einsum("sab,sb->sa", kernels[..., :3], outputs[:, :3] - Y)
    return outputs


@pytest.mark.parametrize("kernel", ["own", "mean"])
def test_forecasts_match_an_ensemble_of_trained_linearised_models(kernel):
    circuit = qnode(entangled)
    drawn = pq.ensemble(circuit, draws=6, seed=0)(X, np.zeros(6))
    oracles = [oracle_of(circuit, np.r_[X, X_TEST], w) for w in drawn.weights]
    outputs, kernels = np.array([o.outputs for o in oracles]), np.array([o.kernel for o in oracles])
    kernels = kernels if kernel == "own" else kernels.mean(0, keepdims=True)
    future = drawn.forecast(y=Y, x_test=X_TEST, learning_rate=0.3, loss="mean", kernel=kernel)
    limit = (
        outputs
        - (kernels[..., :3] @ np.linalg.solve(kernels[:, :3, :3], (outputs[:, :3] - Y)[..., None]))[..., 0]
    )
    expected = [outputs, trained(outputs, kernels, 0.2, 7), limit]
    times = [0, 7, math.inf]
    for found, rows in ((future.train(times), slice(3)), (future.test(times), slice(3, None))):
        assert_close(found.mean.value, [z[:, rows].mean(0) for z in expected])
        assert_close(found.covariance.value, [np.cov(z[:, rows].T) for z in expected])
    assert future.loss(7).value == pytest.approx(np.mean((expected[1][:, :3] - Y) ** 2), abs=1e-12)
    assert future.test(7).covariance.error.shape == (2, 2)
    assert future.max_learning_rate == pytest.approx(3 / np.linalg.eigvalsh(kernels[:, :3, :3]).max())


def test_the_default_is_right_where_the_mean_kernel_is_not():
    # One step towards zero takes z = cos(w) to cos(w) (1 - K), and its own K is sin(w)^2.
    drawn = pq.ensemble(qnode(cosine), draws=3000, seed=0)([0.0], np.zeros(1))
    own, mean = (drawn.forecast(y=[0], learning_rate=1, kernel=k).train(1) for k in ("own", "mean"))
    assert_within_error(own.covariance, 5 / 16, 0.01)  # E[cos^6]
    assert abs(mean.covariance.value - 1 / 8) < 0.01  # E[cos^2] (1 - E[sin^2])^2


def test_heavy_tails_are_reported():
    drawn = pq.ensemble(qnode(cosine), draws=500, seed=0)([0.0], np.zeros(1))
    future = drawn.forecast(y=[0.5], learning_rate=0.5, x_test=[1.0])
    assert future.test(5).covariance.error < 0.05 and future.train(math.inf).covariance.value < 1e-20
    with pytest.warns(RuntimeWarning, match="One draw holds"):
        future.test(math.inf)


def test_rules_go_by_name_seeds_repeat_and_constants_stay():
    def circuit(x, a, b, wire):
        qp.RY(x * a[0] + b["angle"], wire)
        return qp.expval(qp.Z(wire))

    def run(seed):
        transform = pq.ensemble(
            draws=500, seed=seed, init={"a": lambda rng, shape: rng.normal(1, 0.1, shape)}
        )
        return transform(qnode(circuit))(X, np.zeros(1), {"angle": np.zeros(())}, 0).weights

    a, b = run(0)
    assert a.shape == (500, 1) and abs(a.std() - 0.1) < 0.02 and abs(b["angle"].mean() - math.pi) < 0.3
    assert np.array_equal(a, run(0)[0]) and not np.array_equal(a, run(1)[0])
    assert np.array_equal(*(run(torch.Generator().manual_seed(1))[0] for _ in range(2)))


def layer_circuit(inputs, w):
    return entangled(inputs[..., 0], w)


@pytest.mark.parametrize("layer", [qp.qnn.TorchLayer, pq.nn.QuantumLayer])
def test_a_module_is_drawn_by_its_own_rules_and_left_alone(layer):
    model = torch.nn.Sequential(torch.nn.Linear(4, 1), layer(qnode(layer_circuit), {"w": 2})).double()
    inputs, before = torch.rand(2, 4, dtype=torch.float64), [p.clone() for p in model.parameters()]
    state = torch.get_rng_state()
    many = pq.ensemble(model, draws=300, seed=0)(inputs).weights
    assert 0.45 < many["0.weight"].abs().max() <= 0.5 and 6 < many["1.w"].max() < math.tau
    drawn = pq.ensemble(model, draws=3, seed=0)(inputs)
    found = drawn.kernel(), drawn.meta_kernel(), drawn.meta_kernel("diagonal")
    assert all(map(torch.equal, before, model.parameters())) and torch.equal(state, torch.get_rng_state())

    def flat_circuit(x, w):
        return entangled(qp.math.dot(x, w[:4]) + w[4], w[5:])

    flat = torch.cat([values.reshape(3, -1) for values in drawn.weights.values()], 1).numpy()
    oracles = [oracle_of(qnode(flat_circuit), inputs.numpy(), w) for w in flat]
    metas = np.array([np.einsum("apq,bp,cq->abc", o.hessian, o.jacobian, o.jacobian) for o in oracles])
    assert_moments(found[0], np.array([o.kernel for o in oracles]))
    assert_moments(found[1], metas)
    assert_moments(found[2], np.einsum("saaa->sa", metas))


def test_drawn_and_integrated_hybrid_layers_agree():
    network = pq.nn.HybridNetwork([1, 1, 1], width=3, bias_variance=0.2, seed=0)
    drawn = pq.ensemble(network, draws=300, seed=0)(X[:, None])
    covariance = drawn.outputs().covariance
    assert (
        abs(covariance.value.numpy() - drawn.preactivations.two_point().value) < 4 * covariance.error.numpy()
    ).all()
    assert pq.ensemble(network.layers[:1], draws=5)(X[:, None]).preactivations.draws == 5


def product(qubits, measured):
    def circuit(w):
        qp.AngleEmbedding(w, range(qubits))
        return qp.expval(qp.prod(qp.I(0), *map(qp.Z, range(measured))))

    return qnode(circuit), np.zeros(qubits)


def test_the_scan_tells_a_global_observable_from_a_local_one():
    sizes = [2, 3, 4, 6]
    wide = pq.concentration_scan(lambda n: product(n, n), sizes, draws=20_000, seed=0)
    assert_within_error(wide.gradient.rate, math.log(2), 0.01)
    assert_within_error(wide.gradient.factor, 0.5, 0.01)
    np.testing.assert_allclose(wide.kernel.values, np.array(sizes) / 2.0 ** np.array(sizes), rtol=0.05)
    local = pq.concentration_scan(lambda n: product(n, 1), sizes, draws=5000, seed=0)
    assert_within_error(local.kernel.rate, 0, 0.01)
    np.testing.assert_allclose(local.spread.values, 8**-0.5, rtol=0.03)
    ax = pq.plot.concentration_scan({"global": wide.gradient}, xlabel="qubits", ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [1 / 4, 1 / 64], rtol=0.05)
    assert ax.get_legend().get_texts()[0].get_text().startswith("global: factor $0.50")


class Bare(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * x


def arccos(x, w):
    return cosine(np.arccos(x), w)


def small(function=cosine, **options):
    return pq.ensemble(qnode(function), draws=options.pop("draws", 20), seed=0, **options)(X, np.zeros(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small(draws=2), "draws must be"),
        (lambda: small(init="normal"), "init must be a function"),
        (lambda: small(init=lambda rng, shape: np.zeros(1)).kernel(), r"given, \(20, 1\)"),
        (lambda: small(init={"v": print}).kernel(), "init lists 'v'"),
        (lambda: small().kernel("upper"), "entries must be"),
        (lambda: small(arccos).kernel(), r"x\[1\] = 1.1"),
        (lambda: small().forecast(y=Y, learning_rate=5), "stability limit"),
        (lambda: small().forecast(y=Y, learning_rate=0.1).test(0), "no test points"),
        (lambda: pq.ensemble(Bare())(X).kernel(), "sets the parameter scale"),
        (lambda: pq.concentration_scan(lambda n: qnode(cosine), [1, 2]), "build must be"),
        (lambda: pq.concentration_scan(print, [2, 2]), "two different sizes"),
        (lambda: pq.theory.haar_kernel([1, 0, -1], qubits=2, rotations=1), "fits no operator"),
        (lambda: pq.theory.haar_kernel([[0, 1], [0, 0]], qubits=2, rotations=1), "not Hermitian"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
