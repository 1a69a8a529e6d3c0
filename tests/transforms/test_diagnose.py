import math
import tracemalloc

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from benchmarks import advice as benchmark
from pennylane_qntk.theory import CorrectedDynamics, FrozenDynamics
from pennylane_qntk.theory.dynamics.laziness import Departure, Probe
from pennylane_qntk.transforms import diagnose as diagnosis
from tests.support.models import W, X, Y, engines, gates, qnode, refused
from tests.support.oracle import assert_close


def loss_hessian(circuit, data, weights, targets):
    def loss(w):
        return sum((circuit(x, w) - y) ** 2 for x, y in zip(data, targets, strict=True)) / 2

    return qp.jacobian(qp.grad(loss))(qp.numpy.array(weights))


def plain_jacobian(circuit, data, weights):
    return np.array([qp.grad(circuit, argnums=1)(x, qp.numpy.array(weights)) for x in data])


def sine(w):
    qp.RY(w[0], 0)
    return qp.expval(qp.X(0))


@engines
@pytest.mark.parametrize(("loss", "scale"), [("sum", 1), ("mean", 2 / len(X))])
def test_every_figure_matches_dense_algebra(engine, loss, scale):
    report = pq.diagnose(qnode(), loss=loss, engine=engine)(X, W, y=Y)
    jacobian, hessian = plain_jacobian(qnode(), X, W), loss_hessian(qnode(), X, W, Y)
    kernel, residuals = jacobian @ jacobian.T, np.array([qnode()(x, W) for x in X]) - Y
    values, vectors = (part[..., :0:-1] for part in np.linalg.eigh(kernel))
    shares = values / values.sum()
    assert (report.rank, report.n_outputs, report.n_weights) == (3, 4, 3)
    assert_close(report.eigenvalues, values)
    assert_close(report.label_shares, (Y @ vectors) ** 2 / (Y @ Y))
    assert_close(report.residual_shares, (residuals @ vectors) ** 2 / (residuals @ residuals))
    curvature = np.linalg.norm(hessian - jacobian.T @ jacobian, 2)
    expected = {
        "condition_number": values[0] / values[-1],
        "effective_rank": np.prod(shares**-shares),
        "max_learning_rate": 2 / values[0] / scale,
        "fastest_learning_rate": 2 / (values[0] + values[-1]) / scale,
        "hessian_learning_rate": 2 / np.linalg.eigvalsh(hessian)[-1] / scale,
        "recommended_learning_rate": 1 / (values[0] + curvature) / scale,
        "alignment": Y @ kernel @ Y / np.linalg.norm(kernel) / (Y @ Y),
        "initial_loss": scale * residuals @ residuals / 2,
        "loss_floor": scale * np.linalg.lstsq(jacobian, residuals)[1][0] / 2,
    }
    assert {name: getattr(report, name) for name in expected} == pytest.approx(expected, rel=1e-8)
    steps = 0
    while scale * residuals @ residuals / 2 > report.target_loss:
        residuals, steps = residuals - scale * report.learning_rate * kernel @ residuals, steps + 1
    assert report.steps_to_target == steps


def test_the_recommended_rate_converges_on_the_paper_s_problem_and_the_kernel_s_limit_does_not():
    circuit, (data, labels) = benchmark.FAMILIES[0][0], benchmark.task(4, seed=3)
    start = np.random.default_rng(3).uniform(0, 2 * np.pi, 12)
    report = pq.diagnose(circuit)(data, start, y=labels)
    assert (report.rank, report.verdict) == (12, "not lazy")
    for rate, works in ((report.recommended_learning_rate, True), (0.9 * report.max_learning_rate, False)):
        assert benchmark.converges(benchmark.losses(circuit, rate, 1000, data, start, labels)) == works


def test_advice_holds_on_every_family():
    outcomes = [benchmark.check_problem(seed) for seed in range(6)]
    assert benchmark.report_problems(outcomes) == 1
    lazy = [error for outcome in outcomes for verdict, error in outcome.step_errors if verdict == "lazy"]
    assert len(lazy) >= 5 and np.median(lazy) <= 0.2
    assert max(error for outcome in outcomes for error in outcome.held) < 0.2


@pytest.mark.parametrize(("rows", "weights", "tolerance"), [(4, 9, 1e-5), (12, 5, 1e-5), (60, 40, 1e-2)])
def test_the_reduced_correction_matches_the_complete_one(rows, weights, tolerance):
    random = np.random.default_rng(rows)
    hessians = random.normal(size=(rows, weights, weights))
    hessians += hessians.swapaxes(1, 2)
    jacobian, targets = random.normal(size=(rows, weights)), 0.01 * random.normal(size=rows)
    rate = 1.5 / np.linalg.norm(jacobian, 2) ** 2
    frozen = FrozenDynamics.from_jacobian(jacobian, np.zeros(rows), targets, learning_rate=rate)
    complete = CorrectedDynamics(frozen, [hessians @ v for v in frozen.spectrum.weight_vectors.T])
    reduced = Departure(frozen, Probe(np.arange(rows), lambda v: hessians @ v, None, None))
    for step in (1, 2, 7, reduced.horizon // 4):
        expected = np.linalg.norm(complete.train(step) - frozen.train(step)), complete.loss(step)
        assert reduced.correction(step) == pytest.approx(expected, rel=tolerance)


def test_a_vanishing_meta_kernel_does_not_pass_for_laziness():
    diagnose = pq.diagnose(qnode(sine), learning_rate=0.05)
    near, far = diagnose(np.zeros(1), y=0.05), diagnose(np.zeros(1), y=2.0)
    assert (near.verdict, near.reliable_steps, far.verdict) == ("lazy", math.inf, "not lazy")
    moves = 2 * (1 - 0.95 ** np.arange(1, 100))
    assert far.reliable_steps == np.count_nonzero(moves - np.sin(moves) <= 0.1 * moves)


def test_idle_and_redundant_weights():
    def circuit(x, w):
        qp.RY(x[0] + w[0], 0)
        qp.RY(w[1] / 2, 0)
        qp.RX(w[2] * x[1], 0)
        qp.RZ(w[3], 0)
        return qp.expval(qp.Z(0))

    report = pq.diagnose(qnode(circuit))(X, np.array([0.3, 0.4, 0.5, 0.6]))
    assert (report.rank, list(report.idle_weights), list(report.redundant_weights)) == (2, [3], [1])
    assert report.verdict is None and "Pass y=" in repr(report)


@pytest.mark.parametrize("start", [np.pi / 2, 0.0])
def test_stationary_points(start):
    report = pq.diagnose(qnode(sine))(np.array([start]), y=0.0)
    assert (report.verdict, report.steps_to_target) == ("stationary", 0)
    assert (report.recommended_learning_rate is None) == (report.rank == 0)
    assert "Stationary" in repr(report)


def test_targets_below_the_floor_and_above_the_start():
    low, high = (pq.diagnose(qnode(), target_loss=target)(X, W, y=Y) for target in (0, 100))
    assert (low.steps_to_target, low.verdict, high.steps_to_target) == (math.inf, "not lazy", 0)
    assert "never" in repr(low) and "from the start" in repr(high)


def test_a_linear_module_is_lazy_to_the_exact_step():
    torch.manual_seed(0)
    model, data, y = torch.nn.Linear(40, 2).double(), torch.randn(9, 40).double(), torch.randn(9, 2).double()
    report = pq.diagnose(model, loss="mean", target_loss=1e-3)(data, y=y)
    assert (report.verdict, report.reliable_steps) == ("lazy", math.inf)
    optimizer, steps = torch.optim.SGD(model.parameters(), report.recommended_learning_rate), 0
    while (loss := torch.nn.functional.mse_loss(model(data), y)) > 1e-3:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps += 1
    assert report.steps_to_target == steps


def test_lanczos_finds_the_hessian_s_limit_for_many_weights():
    random, circuit = np.random.default_rng(0), benchmark.FAMILIES[1][0]
    data, start, y = random.normal(size=(10, 3)), random.normal(size=(9, 3, 3)), random.normal(size=10)
    dense = pq.forecast(circuit, learning_rate=1e-3, theory="hessian")(data, start, y=y).max_learning_rate
    assert pq.diagnose(circuit)(data, start, y=y).hessian_learning_rate == pytest.approx(dense, rel=1e-4)


def test_complex_outputs_have_the_doubled_spectrum_and_the_real_rate():
    def amplitudes(x, w):
        gates(x, w)
        return qp.state()

    circuit = qnode(amplitudes)
    y = np.array([circuit(x, W + 0.01) for x in X])
    report = pq.diagnose(circuit)(X, W, y=y)
    assert_close(report.eigenvalues, np.linalg.eigvalsh(pq.qntk(circuit)(X, W))[:-4:-1])
    assert report.max_learning_rate == pytest.approx(4 / report.eigenvalues[0])
    real = pq.train(circuit, learning_rate=report.learning_rate, steps=50)(X, W, y=y).loss
    assert report.verdict == "lazy" and np.argmax(real <= report.target_loss) == report.steps_to_target


def test_shots_cut_the_noise_and_respect_the_budget():
    exact, noisy = pq.diagnose(qnode())(X, W, y=Y), qp.set_shots(qnode(), 20_000)
    report = pq.diagnose(noisy, seed=0)(X, W, y=Y)
    assert 0 < report.noise_level < report.eigenvalues[-1] and "shot noise" in repr(report)
    assert report.recommended_learning_rate == pytest.approx(exact.recommended_learning_rate, rel=0.05)
    first_order = pq.plan(noisy)(X, W).shots
    assert pq.diagnose(noisy, max_executions=first_order, seed=0)(X, W).rank == report.rank
    with refused("max_executions", errors=Exception):
        pq.diagnose(noisy, max_executions=first_order)(X, W, y=Y)


@pytest.mark.parametrize("distance", [0.01, 1])
def test_many_samples_are_probed_in_part_and_form_no_kernel(distance, monkeypatch):
    data = np.random.default_rng(0).uniform(-2, 2, (30_000, 2))
    y = pq.train(qnode(), learning_rate=1, steps=0)(data, W + distance, y=data[:, 0]).outputs[0]
    tracemalloc.start()
    part = pq.diagnose(qnode())(data, W, y=y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr(diagnosis, "_PROBED_ROWS", len(data))
    whole = pq.diagnose(qnode())(data, W, y=y)
    assert peak < 2**27 and (part.probed_outputs, whole.probed_outputs) == (4096, len(data))
    assert part.verdict == whole.verdict == ("lazy" if distance < 1 else "not lazy")
    assert part.recommended_learning_rate == pytest.approx(whole.recommended_learning_rate, rel=0.05)


def test_a_report_is_plain_and_round_trips_through_a_dict():
    report = pq.diagnose(qnode())(X, torch.tensor(W), y=Y)
    fields = report.to_dict()
    assert {type(value) for value in fields.values()} == {int, float, str, np.ndarray}
    assert repr(pq.Report(**fields)) == repr(report)
    assert "<b>" not in pq.Report(**fields | {"loss": "<b>"})._repr_html_()


def test_bad_arguments_are_named():
    with refused("target_loss", "-1"):
        pq.diagnose(qnode(), target_loss=-1)
    with refused("y="):
        pq.diagnose(qnode(), learning_rate=0.1)(X, W)
    with refused("learning_rate=100", "stability limit"):
        pq.diagnose(qnode(), learning_rate=100)(X, W, y=Y)
    with refused("y has shape"):
        pq.diagnose(qnode())(X, W, y=Y[:2])
    with refused("max_memory"):
        pq.diagnose(qnode(), max_memory=100)(X, W)
