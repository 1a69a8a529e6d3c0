import numpy as np
import pennylane as qp
import pytest
import torch
from matplotlib.figure import Figure

import pennylane_qntk as pq
from benchmarks import advice as benchmark
from tests.support.models import W, X, Y, one_output, qnode, refused
from tests.support.oracle import assert_close

STARTS = [W, W + 0.5, W - 1]


def fixed_starts():
    starts = iter(STARTS)
    return lambda random: next(starts)


def deaf(x, w):
    qp.RZ(w[0], 0)
    return qp.expval(qp.Z(0))


@pytest.mark.parametrize("warmup", [0, 4, 30])
@pytest.mark.parametrize("loss", ["sum", "mean"])
def test_the_score_is_real_steps_and_then_a_frozen_forecast(warmup, loss):
    found = pq.compare({"a": (qnode(), fixed_starts())}, steps=30, warmup=warmup, draws=3, loss=loss)(X, Y)
    curves, rates = [], []
    for start in STARTS:
        rates.append(pq.diagnose(qnode(), loss=loss)(X, start, y=Y).recommended_learning_rate)
        real = pq.train(qnode(), learning_rate=rates[-1], steps=warmup, loss=loss)(X, start, y=Y)
        rest = pq.forecast(qnode(), learning_rate=rates[-1], loss=loss)(X, real.weights[-1], y=Y)
        curves.append(np.r_[real.loss[:-1], rest.loss(range(31 - warmup))][found.steps])
    assert found.steps[-1] == 30 and found["a"].learning_rate == min(rates)
    assert_close(found["a"].curve.value, np.mean(curves, 0))
    assert_close(found["a"].loss, [np.mean(curves, 0)[-1], np.std(curves, 0)[-1] / np.sqrt(2)])


def test_every_way_to_give_weights_draws_the_same_and_ties_are_reported():
    ansatzes = {
        "<deaf>": (qnode(deaf), 1),
        "shape": (qnode(), (3,)),
        "named": (qnode(), {"w": 3}),
        "function": (qnode(), lambda random: random.uniform(0, 2 * np.pi, 3)),
        "data last": (qnode(lambda w, x: one_output(x, w)), 3),
    }
    found = pq.compare(ansatzes, steps=20, seed=1)(X, y=-Y)
    assert found.ranking[-1] == "<deaf>" and found.contenders == found.ranking[:-1]
    rows = found.to_dict()
    assert rows["shape"] == rows["named"] == rows["function"] == rows["data last"]
    assert (rows["<deaf>"]["loss"], rows["<deaf>"]["learning_rate"]) == (pytest.approx(5), None)
    assert "Too close to call" in repr(found) and "&lt;deaf&gt;" in found._repr_html_()


def test_modules_are_built_from_seeds():
    def linear(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 1).double()

    found = pq.compare({"linear": linear}, steps=500, draws=2, seed=0)(torch.tensor(X), Y)["linear"]
    assert found.loss.value == pytest.approx(np.linalg.lstsq(np.c_[X, np.ones(4)], Y)[1][0] / 2)
    assert (found.n_weights, found.qubits) == (3, 0)


def test_shots_are_seeded_and_counted():
    noisy = qp.set_shots(qnode(), 1000)
    first, second = (pq.compare({"a": (noisy, 3)}, steps=10, draws=2, seed=0)(X, Y) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    assert first["a"].shots == pq.plan(noisy)(X, W).shots > 0 and "shots" in repr(first)


def test_the_ranking_follows_real_training():
    assert benchmark.check_ranking(0)["`compare`"][0] > 0.7


def test_bad_arguments_are_named():
    good = {"a": (qnode(), 3)}
    with refused("ansatzes must be a dict"):
        pq.compare([qnode()])
    with refused("'a'", r"\(qnode, shape\)"):
        pq.compare({"a": qnode()})
    with refused("weights.shape"):
        pq.compare({"a": (qnode(), W)})(X, Y)
    with refused("draws", "at least 2"):
        pq.compare(good, draws=1)
    with refused("warmup=9"):
        pq.compare(good, steps=5, warmup=9)
    with refused("y has shape", "ansatz 'a'"):
        pq.compare(good)(X, Y[:2])
    with refused("inputs="):
        pq.compare({"a": (qnode(lambda a, b: one_output(a, b)), 3)})(X, Y)
    with refused("Report"):
        pq.plot.report(good)
    with refused("Comparison"):
        pq.plot.comparison(good)


def test_figures_show_the_results_own_numbers():
    report = pq.diagnose(qnode())(X, W, y=Y)
    ax = pq.plot.report(report, ax=Figure().subplots())
    assert_close(ax.lines[0].get_ydata(), report.eigenvalues)
    assert_close([bar.get_height() for bar in ax.figure.axes[1].patches], report.label_shares)
    empty = pq.plot.report(pq.diagnose(qnode(deaf))(X, W, y=Y), ax=Figure().subplots())
    assert not len(empty.lines[0].get_ydata())
    found = pq.compare({"a": (qnode(), 3)}, steps=10, draws=2, seed=0)(X, Y)
    assert_close(
        pq.plot.comparison(found, ax=Figure().subplots()).lines[0].get_ydata(), found["a"].curve.value
    )


def test_the_tutorial_s_choice_survives_training(run_tutorial):
    found = run_tutorial("choosing_an_ansatz", figures=1)
    assert sorted(found.curves, key=lambda name: found.curves[name][:, -1].mean()) == found.comparison.ranking
    assert found.report.verdict == "not lazy" and len(found.report.idle_weights)
    assert found.accuracies[found.comparison.ranking[0]] > 0.85
