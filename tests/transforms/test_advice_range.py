"""Advice holds in any units, for every sample, and with shots; and bad arguments cost no circuits."""

import numpy as np
import pennylane as qp
import pytest

import pennylane_qntk as pq
from pennylane_qntk.theory.dynamics.subsampling import representatives
from pennylane_qntk.transforms import diagnose as diagnosis
from tests.support.models import W, X, Y, engines, gates, qnode, refused
from tests.support.oracle import assert_close

UNITS = pytest.mark.parametrize("unit", [1e-30, 1.6e-19, 1e-13, 1e12])
START = np.append(W, 0.4)


def in_units(unit):
    def circuit(x, w):
        gates(x, w)
        qp.RZ(w[3], 0)
        return qp.expval(unit * qp.Z(0))

    return qnode(circuit)


@UNITS
@pytest.mark.parametrize("distance", [0.001, 1])
def test_a_report_does_not_depend_on_the_unit_of_the_outputs(unit, distance):
    y = np.array([in_units(1)(x, START + distance) for x in X])
    plain, scaled = (pq.diagnose(in_units(s))(X, START, y=s * y).to_dict() for s in (1, unit))
    assert (scaled["rank"], list(scaled["idle_weights"])) == (3, [3])
    assert scaled["verdict"] == plain["verdict"]
    for name in ("steps_to_target", "reliable_steps", "alignment", "effective_rank"):
        assert scaled[name] == pytest.approx(plain[name])
    assert scaled["recommended_learning_rate"] * unit**2 == pytest.approx(plain["recommended_learning_rate"])
    assert_close(pq.diagnose(in_units(unit))(X, START).eigenvalues / unit**2, plain["eigenvalues"])


@UNITS
def test_a_comparison_does_not_depend_on_the_unit_of_the_outputs(unit):
    plain, scaled = (
        pq.compare({"a": (in_units(s), 4)}, steps=20, draws=2, seed=0)(X, s * Y) for s in (1, unit)
    )
    assert_close(scaled["a"].curve.value / unit**2, plain["a"].curve.value)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("y", [None, np.zeros(4), Y], ids=["no_y", "zeros", "labels"])
def test_rounding_error_is_not_taken_for_tiny_units(seed, y):
    def undone(x, w):
        gates(x, w)
        qp.adjoint(gates)(x, [w[0] + 1 - 1, w[1] * 3 / 3, w[2] + 2 - 2])
        return qp.expval(qp.X(0))

    def saddle(x, w):
        qp.RY(w[0], 0)
        qp.RY(w[1], 1)
        return qp.expval(qp.X(0) @ qp.X(1))

    for circuit, start in ((undone, np.random.default_rng(seed).normal(size=3)), (saddle, np.full(2, np.pi))):
        report = pq.diagnose(qnode(circuit))(X, start, y=y)
        assert (report.rank, len(report.idle_weights)) == (0, len(start))


@pytest.mark.parametrize("factor", [1, 1e8, 1e16])
@pytest.mark.parametrize("angle", [0, 0.3])
def test_idle_weights_do_not_depend_on_the_scale_of_other_columns(factor, angle):
    def circuit(x, w):
        qp.RY(factor * w[0] * x + w[1], 0)
        qp.RX(factor * w[2] * x, 0)
        return qp.expval(qp.X(0))

    start = np.array([angle / factor, angle, 0.7 / factor])
    assert list(pq.diagnose(qnode(circuit))([1.0, 2.0, 3.0], start).idle_weights) == [2]


@engines
@pytest.mark.parametrize("start", [0.01, 0.0])
def test_advice_does_not_depend_on_where_an_outlier_stands(engine, start, monkeypatch):
    def circuit(x, w):
        qp.RY(w[0] * x + w[1], 0)
        return qp.expval(qp.Z(0))

    x, weights = np.linspace(0.01, 0.02, 60), np.array([start, 0.01])
    x[0] = 30
    y = np.cos(x * start + 0.011)
    y[0] = -0.5
    diagnose = pq.diagnose(qnode(circuit), engine=engine)
    whole = diagnose(x, weights, y=y)
    monkeypatch.setattr(diagnosis, "_PROBED_ROWS", 6)
    for place in (0, 17, 59):
        part = diagnose(np.roll(x, place), weights, y=np.roll(y, place))
        assert (part.probed_outputs, part.verdict) == (6, whole.verdict)
        assert part.recommended_learning_rate == pytest.approx(whole.recommended_learning_rate)
        assert part.reliable_steps == whole.reliable_steps


@pytest.mark.parametrize("seed", range(10))
def test_representatives_are_distinct_and_estimate_sums(seed):
    sizes = np.random.default_rng(seed).pareto(0.5 + seed / 3, 5000)
    chosen, multiplicities = representatives([sizes, np.zeros(5000)], 200)
    assert len(set(chosen)) == 200 and set(np.flatnonzero(sizes > sizes.sum() / 100)) <= set(chosen)
    assert multiplicities.sum() == pytest.approx(5000, rel=0.02)
    assert multiplicities @ sizes[chosen] == pytest.approx(sizes.sum(), rel=0.02)


def test_losses_are_unbiased_with_shots():
    data = np.tile(X, (500, 1))
    y = np.tile([qnode()(x, W) for x in X], 500) + 0.1
    sampled = qp.set_shots(qnode(), 10)
    # The bias would be about 0.07, and the standard error is below 0.004.
    assert pq.diagnose(sampled, loss="mean", seed=0)(data, W, y=y).initial_loss == pytest.approx(
        0.01, abs=0.015
    )
    for warmup in (0, 1):
        compare = pq.compare(
            {"a": (sampled, lambda _: W)}, steps=2, warmup=warmup, draws=2, loss="mean", seed=0
        )
        assert compare(data, y)["a"].curve.value == pytest.approx(0.01, abs=0.015)


BAD_CALLS = {
    "rank_tolerance": lambda c: pq.diagnose(c, engine="device", rank_tolerance=-1)(X, W),
    "y has shape": lambda c: pq.diagnose(c, engine="device")(X, W, y=Y[:2]),
    "x_test": lambda c: pq.linearize(c, engine="device")(X, W, x_test=X[:, :1]),
    "X2": lambda c: pq.TangentKernel(c, W, engine="device")(X, X * np.nan),
    "weights.shape": lambda c: pq.compare({"a": (c, 3), "b": (c, W)}, engine="device")(X, Y),
    "ansatz 'b'": lambda c: pq.compare({"a": (c, 3), "b": (c, 2)}, engine="device")(X, Y),
    "max_memory": lambda c: pq.compare({"a": (c, 3), "b": (c, 300)}, engine="device", max_memory=10**6)(X, Y),
}


@pytest.mark.parametrize(("pattern", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_no_circuit_runs_before_a_bad_argument_is_refused(pattern, call):
    circuit = qp.set_shots(qnode(), 10)
    with qp.Tracker(circuit.device) as tracker:
        with refused(pattern, errors=Exception):
            call(circuit)
        assert not tracker.totals
        pq.jacobian(circuit, engine="device")(X[:1], W)
        assert tracker.totals["executions"]
