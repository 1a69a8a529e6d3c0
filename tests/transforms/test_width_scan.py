import itertools

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from pennylane_qntk.models import weight_batches
from pennylane_qntk.nn.last_layer import LastLayerDraws
from pennylane_qntk.theory import PowerLaw, Preactivations

matplotlib.use("Agg")
WIDTHS, X = [1, 2, 4, 8], np.array([[0.3], [1.1]])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def own_angles(angles, wires):
    for wire in wires:
        qp.RY(angles[wire % len(angles)], wire)


def rotations(width, shared=False, **options):
    """q_j = cos(x + angle_j), whose moments are known in closed form."""
    observables = [qp.Z(wire) for wire in range(width)]
    shape = 1 if shared else width
    return pq.nn.HybridLayer(1, 1, ansatz=own_angles, angle_shape=shape, observables=observables, **options)


def assert_within_error(estimate, exact, largest_error):
    assert np.all(estimate.error < largest_error)
    assert np.all(abs(estimate.value - exact) < 3.5 * estimate.error)


def cosines(seed, draws=4000, width=3, shared=False):
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, (draws, 1, 1 if shared else width))
    return np.cos(X + angles + np.zeros(width))


def test_the_four_point_function_is_the_sum_over_pairings_of_covariances():
    q = np.random.default_rng(0).uniform(-0.5, 1, (30, 4, 5))
    grams, found = q @ q.swapaxes(1, 2) / 5, Preactivations(q, 1.7, 0.4)
    np.testing.assert_allclose(found.two_point().value, 1.7 * grams.mean(0) + 0.4, atol=1e-14)
    for i, j, k, m in itertools.product(range(2), repeat=4):
        exact = 1.7**2 * (
            (i == j and k == m) * np.cov(grams[:, 3, 1], grams[:, 0, 2])[0, 1]
            + (i == k and j == m) * np.cov(grams[:, 3, 0], grams[:, 1, 2])[0, 1]
            + (i == m and j == k) * np.cov(grams[:, 3, 2], grams[:, 1, 0])[0, 1]
        )
        assert found.four_point((3, 1, 0, 2), (i, j, k, m)).value == pytest.approx(exact, abs=1e-14)
    matrix = np.cov((q[:, 3] * q[:, 1]).T, (q[:, 0] * q[:, 2]).T)[:5, 5:]
    np.testing.assert_allclose(found.product_covariance((3, 1, 0, 2)).value, matrix, atol=1e-14)


def test_integrating_the_linear_map_agrees_with_drawing_it():
    rng, q = np.random.default_rng(1), cosines(0, 400_000, width=2)
    z = q @ rng.normal(0, np.sqrt(1.5 / 2), (len(q), 2, 2)) + rng.normal(0, np.sqrt(0.3), (len(q), 1, 2))
    found, first, second = Preactivations(q[:50_000], 1.5, 0.3), z[:, 0, 0], z[:, 1, 1]
    np.testing.assert_allclose(found.two_point().value, np.cov(z[:, :, 0].T), atol=0.015)
    assert found.kurtosis().value == pytest.approx(np.mean(first**4) / first.var() ** 2 - 3, abs=0.04)
    mixed = np.cov(first**2, (z[:, 0, 1]) ** 2)[0, 1]
    assert found.four_point((0, 0, 0, 0), (0, 0, 1, 1)).value == pytest.approx(mixed, abs=0.015)
    apart = np.cov(first**2, second**2)[0, 1]
    assert found.four_point((0, 0, 1, 1), (0, 0, 1, 1)).value == pytest.approx(apart, abs=0.015)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda found: found.two_point(),
        lambda found: found.four_point((0, 1, 0, 1)),
        lambda found: found.kurtosis(),
        lambda found: found.orthogonality(),
        lambda found: found.product_covariance((0, 1, 1, 1)),
    ],
)
def test_standard_errors_match_the_spread_of_repeats(statistic):
    values, errors = zip(*(statistic(Preactivations(cosines(seed, 300))) for seed in range(400)), strict=True)
    np.testing.assert_allclose(np.mean(errors, 0), np.std(values, 0), rtol=0.15)


def test_the_slope_s_error_matches_the_spread_of_repeats():
    laws = [
        PowerLaw(WIDTHS, [Preactivations(cosines((seed, w), 300, w)).kurtosis() for w in WIDTHS])
        for seed in range(300)
    ]
    slopes, errors = np.transpose([law.slope for law in laws])
    assert slopes.mean() == pytest.approx(-1, abs=0.01)
    assert errors.mean() == pytest.approx(slopes.std(), rel=0.15)
    assert np.mean([law.misfit for law in laws]) == pytest.approx(1, abs=0.2)


def test_the_orthogonality_check_tells_independent_angles_from_a_shared_one():
    assert_within_error(Preactivations(cosines(0, width=6)).orthogonality(), 0, 0.03)
    assert Preactivations(cosines(0, width=6, shared=True)).orthogonality().value == pytest.approx(5)


@pytest.mark.parametrize("width", [1, 8, 32])
def test_haar_states_have_their_exact_kurtosis(width):
    words, size = pq.nn.pauli_observables(width, 4, order="random", seed=0), 16
    matrices = np.array([qp.matrix(word, range(4)) for word in words])
    states = np.random.default_rng(width).normal(size=(8000, size, 2)) @ [1, 1j]
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    q = np.sum((states.conj() @ matrices) * states, axis=2).real.T
    commuting = sum(np.allclose(a @ b, b @ a) for a, b in itertools.permutations(matrices, 2))
    others = width * (width - 1) - commuting
    exact = 6 * (size * width + size * commuting / (size + 2) - others) / ((size + 3) * width**2)
    assert_within_error(Preactivations(q[:, None]).kurtosis(), exact, 0.04 * exact)


@pytest.fixture(scope="module")
def independent():
    return pq.width_scan(rotations, WIDTHS, draws=4000, seed=0)(X)


def test_independent_angles_give_slope_minus_one(independent):
    for law, exact in (independent.kurtosis, 1.5), (independent.meta_kernel, np.sqrt(7) / 4):
        assert np.all(abs(law.values - exact / law.widths) < 3.5 * law.errors)
        assert_within_error(law.slope, -1, 0.06)
    law = independent.relative_meta_kernel  # E z^2 = 1/2, and E K = 1 + 1/width with the bias
    exact = np.sqrt(7 / 32) / law.widths / (1 + 1 / law.widths) ** 2
    assert np.all(abs(law.values - exact) < 3.5 * law.errors) and np.all(law.errors < 0.1 * exact)
    assert_within_error(independent.ensembles[-1].two_point(), np.cos(X - X.T) / 2, 0.003)


def test_one_shared_angle_gives_slope_zero():
    scan = pq.width_scan(lambda w: rotations(w, shared=True), WIDTHS, draws=4000, seed=0)(X)
    assert np.all(abs(scan.kurtosis.values - 1.5) < 3.5 * scan.kurtosis.errors)
    assert_within_error(scan.kurtosis.slope, 0, 0.02)
    # z = s cos(angle) with s standard normal, and mu = (2 s - s^3) sin^2 cos at every width.
    assert_within_error(scan.meta_kernel.slope, 0, 0.08)


def test_the_law_holds_after_several_layers():
    def build(width):
        return torch.nn.Sequential(rotations(width, activation=torch.tanh), rotations(2), rotations(width))

    scan = pq.width_scan(build, WIDTHS, draws=2000, meta_kernel=False, seed=0)(X)
    assert np.all(abs(scan.kurtosis.values - 1.5 / scan.kurtosis.widths) < 3.5 * scan.kurtosis.errors)
    assert_within_error(scan.kurtosis.slope, -1, 0.03)
    assert scan.meta_kernel is None


@pytest.mark.parametrize("parametrization", ["lecun", "ntk"])
def test_batched_draws_equal_a_loop_over_networks(parametrization, monkeypatch):
    monkeypatch.setattr(weight_batches, "_CHUNK_BYTES", 3000)
    options = {"depth": 1, "bias_variance": 0.3, "parametrization": parametrization, "dtype": torch.float64}
    network = pq.nn.HybridNetwork([2, 2, 2], [3, 5], **options)
    network.layers[0].bias.requires_grad_(False)
    inputs = torch.tensor([[0.2, 0.9], [-0.4, 0.5]], dtype=torch.float64)
    drawn = LastLayerDraws(network, inputs, 3, 7)
    expectations, diagonals = drawn.preactivations().expectations, drawn.diagonals()

    generator = torch.Generator().manual_seed(7)
    states = [layer.draw(3, generator) for layer in network.layers]
    pairs = [(p, group["lr"]) for group in network.parameter_groups(1) for p in group["params"]]
    trained, rates = [p for p, _ in pairs], torch.cat([torch.full_like(p, lr).ravel() for p, lr in pairs])

    def gradient(value):
        parts = torch.autograd.grad(value, trained, create_graph=True, materialize_grads=True)
        return torch.cat([part.ravel() for part in parts])

    for draw, sample in itertools.product(range(3), range(2)):
        for layer, state in zip(network.layers, states, strict=True):
            layer.load_state_dict({name: values[draw] for name, values in state.items()})
        q = network.layers[1].quantum(network.layers[0](inputs[sample]))
        np.testing.assert_allclose(expectations[draw, sample], q.detach(), atol=1e-12)
        output = network(inputs[sample])[0]
        slopes = gradient(output)
        step = rates * slopes.detach()
        exact = torch.stack([output, slopes @ step, gradient(slopes @ step) @ step]).detach()
        np.testing.assert_allclose(diagonals[:, draw, sample], exact, atol=1e-12)


def test_a_seed_fixes_the_draws_and_the_model_is_left_alone():
    layer = pq.nn.HybridLayer(1, 1, 3, seed=0)
    before, state = [p.clone() for p in layer.parameters()], torch.get_rng_state()
    first, again, other = (
        pq.ensemble(layer, draws=5, seed=s)(X).preactivations.expectations for s in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)
    assert all(map(torch.equal, before, layer.parameters())) and torch.equal(state, torch.get_rng_state())


def test_all_pauli_words_have_no_kurtosis_and_so_no_slope():
    scan = pq.width_scan(lambda w: pq.nn.HybridLayer(1, 1, w), [1, 3], draws=20, seed=0)(X)
    assert scan.kurtosis.values[1] == 0 and "no fit" in repr(scan)
    with pytest.raises(ValueError, match="at width 3, so no power law fits"):
        _ = scan.kurtosis.slope
    assert "no fit" in pq.plot.width_scan(scan).get_legend().get_texts()[0].get_text()


def test_the_plot_shows_points_and_fitted_line(independent):
    law = independent.kurtosis
    ax = pq.plot.width_scan({"mine": law})
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), law.values)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [1.5, 1.5 / 8], rtol=0.05)
    assert ax.get_legend().get_texts()[0].get_text().startswith(f"mine: slope ${law.slope.value:.2f}")
    assert len(pq.plot.width_scan(independent).get_legend().get_texts()) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Preactivations(np.ones((2, 1, 3))), "at least 3 draws"),
        (lambda: Preactivations(cosines(0), -1), "weight_variance must be"),
        (lambda: Preactivations(cosines(0)).four_point((0, 0, 0, 2)), "from 0 to 1"),
        (lambda: Preactivations(cosines(0)).four_point(neurons=(0, 1)), "four indices"),
        (lambda: Preactivations(1e-17 * cosines(0)).kurtosis(), "zero in every draw"),
        (lambda: Preactivations(np.ones((5, 1, 2))).orthogonality(), "same in every draw"),
        (lambda: pq.ensemble(torch.nn.Linear(1, 1))(X).preactivations, "initialise Linear"),
        (lambda: pq.width_scan(rotations, WIDTHS)(np.zeros(3)), r"shape \(N, 1\)"),
        (lambda: pq.ensemble(torch.nn.Sequential(*[rotations(1)] * 2))(X).preactivations, "one layer twice"),
        (lambda: pq.width_scan(rotations, [4, 4]), "two different widths"),
        (lambda: pq.width_scan(rotations(1), WIDTHS), "build must make a model"),
        (lambda: pq.plot.width_scan([1, 2]), "scan must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_tutorial_shows_which_circuits_have_a_limit(run_tutorial):
    found = run_tutorial("large_width", figures=1)
    scans = found.scans
    assert found.drifts[256] < found.drifts[8] / 5
    assert_within_error(scans["an angle for each"].kurtosis.slope, -1, 0.03)
    assert_within_error(scans["one shared angle"].kurtosis.slope, 0, 0.03)
    for name in "entangled", "entangled, three layers":
        assert scans[name].kurtosis.slope.value < -0.85 and scans[name].meta_kernel.slope.value > -0.5


def sampled_rotations(width):
    return rotations(width, quantum_device=qp.device("default.qubit", shots=2, seed=0))


@pytest.mark.filterwarnings("ignore:Setting shots on device")
def test_shots_in_the_last_layer_leave_no_bias():
    drawn = pq.ensemble(sampled_rotations(2), draws=3000, seed=0)(X).preactivations
    scan = pq.width_scan(sampled_rotations, [1, 2], draws=3000, meta_kernel=False, seed=0)(X[:1])
    for (value, error), expected in (
        (drawn.two_point(), np.cos(X - X.T) / 2),
        (drawn.four_point(), 3 / 16),
        (drawn.kurtosis(), 0.75),
        (drawn.product_covariance(), np.eye(2) / 8),
        (drawn.orthogonality(), 0),
        ((scan.kurtosis.values, scan.kurtosis.errors), [1.5, 0.75]),
    ):
        assert np.all(abs(value - expected) < 4 * error)
        assert np.all(error < 0.2 * np.max(expected) + 0.1 * (np.max(expected) == 0))


@pytest.mark.filterwarnings("ignore:Setting shots on device")
def test_shots_are_refused_where_repeats_cannot_remove_their_bias():
    with pytest.raises(ValueError, match="meta_kernel=False"):
        pq.width_scan(sampled_rotations, [1, 2], draws=5)(X)
    network = torch.nn.Sequential(sampled_rotations(1), rotations(1))
    with pytest.raises(ValueError, match="Shots before the last layer"):
        _ = pq.ensemble(network, draws=5)(X).preactivations
