import decimal
import itertools
import math
import re
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.integrate
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pennylane_qntk.theory import CorrectedDynamics, FrozenDynamics, Reliability
from tests.theory.curved import MODELS, assert_order, corrected, expansion, safe_rate, unit_vector
from tests.theory.models import matrix_with, quick

all_models = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)

SPECTRA = {
    "spread": np.geomspace(1, 1e-3, 5),
    "equal": [1, 1, 0.01, 0.01, 0.01 + 1e-13],
    "tiny": [1, 0.3, 1e-7, 1e-12, 1e-15],
    "resonant": [1, 0.0199, 0.02, 0.01, 0.01],  # 1 - 0.0199 = (1 - 0.01)^2
}


def problem(eigenvalues, rows=7, columns=6, seed=0):
    """Return Jacobians, Hessians, outputs and targets with no structure beyond the spectrum."""
    rng = np.random.default_rng(seed)
    jacobians = matrix_with(np.sqrt(eigenvalues), rows, columns, rng), rng.normal(size=(3, columns))
    hessians = rng.normal(size=(rows + 3, columns, columns))
    hessians = np.split(hessians + hessians.swapaxes(1, 2), [rows])
    return jacobians, hessians, np.split(rng.normal(size=rows + 3), [rows]), rng.normal(size=rows)


def velocities(jacobians, hessians, outputs, targets, a, b):
    jacobian, change = jacobians[0], hessians[0] @ a
    residuals = outputs[0] - targets + jacobian @ a
    return -jacobian.T @ residuals, -jacobian.T @ (jacobian @ b + change @ a / 2) - change.T @ residuals


def recursion(arrays, rate, steps):
    history = np.zeros((steps + 1, 2, arrays[0][0].shape[1]))
    for k in range(steps):
        history[k + 1] = history[k] + rate * np.array(velocities(*arrays, *history[k]))
    return history[:, 0], history[:, 1]


def assert_rows_close(actual, expected, tolerance):
    scale = np.abs(expected).max(axis=-1, keepdims=True) + 1
    assert_allclose(actual / scale, expected / scale, rtol=0, atol=tolerance)


def assert_follows(future, times, arrays, a, b, tolerance):
    assert_rows_close(future.displacement(times), a + b, tolerance)
    for method, jacobian, hessians, start in zip((future.train, future.test), *arrays[:3], strict=True):
        bends = np.einsum("apq,tp,tq->ta", hessians, a, a) / 2
        scale = np.abs(a + b).max(axis=1, keepdims=True) + np.abs(bends).max(axis=1, keepdims=True) + 1
        expected = start + (a + b) @ jacobian.T + bends
        assert_allclose(method(times) / scale, expected / scale, rtol=0, atol=tolerance)


@all_models
@pytest.mark.parametrize("t", [10, 201, math.inf])
def test_error_against_real_descent_falls_eightfold_when_the_residual_halves(model, t):
    arrays, rate = expansion(model), safe_rate(model)
    errors = []
    for size in (0.004, 0.002, 0.001):
        targets = arrays[2][0] - size * unit_vector(model.rows)
        future = corrected(*arrays, targets, learning_rate=rate)
        weights = model.descend(targets, rate, min(t, int(30 / future.slowest_rate)))
        train, test = model.outputs(weights)
        misses = [future.test(t) - test, model.start + future.displacement(t) - weights]
        if t > 10 and future.spectrum.rank == model.rows:
            assert_allclose(future.train(t), train, atol=1e-10)  # both reach the targets
        else:
            misses.append(future.train(t) - train)
        errors.append([np.linalg.norm(miss) for miss in misses])
    assert future.limit_exists
    assert_order(errors, 3)


@pytest.mark.parametrize("eigenvalues", SPECTRA.values(), ids=SPECTRA)
@pytest.mark.parametrize("rate", [1e-4, 0.5, 1, 1.5, 1.999])
def test_every_step_matches_the_recursion(eigenvalues, rate):
    arrays = problem(eigenvalues)
    future = corrected(*arrays, learning_rate=rate)
    assert future.spectrum.rank == 5
    assert_follows(future, range(2201), arrays, *recursion(arrays, rate, 2200), 1e-10)


@quick
@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 6), st.floats(1e-3, 1.999) | st.just(1.0))
def test_any_shape_and_rank_matches_the_recursion(rows, columns, rank, rate):
    arrays = problem(np.geomspace(1, 0.05, min(rank, rows, columns)), rows, columns, seed=rank)
    future = corrected(*arrays, learning_rate=rate)
    assert_follows(future, range(300), arrays, *recursion(arrays, rate, 299), 1e-10)


@pytest.mark.parametrize("eigenvalues", [*SPECTRA.values(), [1, 0.5]], ids=[*SPECTRA, "settled"])
def test_flow_matches_an_integrator(eigenvalues):
    arrays, times = problem(eigenvalues), np.r_[0, np.geomspace(1e-3, 300, 40)]
    solution = scipy.integrate.solve_ivp(
        lambda _, state: 3 * np.concatenate(velocities(*arrays, *np.split(state, 2))),
        (0, times[-1]),
        np.zeros(12),
        method="DOP853",
        t_eval=times,
        rtol=1e-13,
        atol=1e-13,
    )
    future = corrected(*arrays, learning_rate=3, flow=True)
    assert_follows(future, times, arrays, *np.split(solution.y.T, 2, axis=1), 1e-10)


def exact_correction(values, hessians, residuals, rate, t, flow):
    """Return ``b`` for ``J = diag(values)``, summing each geometric series in 100 digits."""
    with decimal.localcontext(prec=100):
        exact, modes = np.frompyfunc(decimal.Decimal, 1, 1), range(len(values))
        s, hessians, residuals, rate = map(exact, (values, hessians, residuals, rate))
        rho = [(-rate * value**2).exp() if flow else 1 - rate * value**2 for value in s]
        final = [-residuals[j] / s[j] for j in modes]

        def series(x, y):
            if x == y:
                return t * x ** (t if flow else t - 1)
            return (x**t - y**t) / ((x / y).ln() if flow else x - y)

        b = [0] * len(values)
        for i, j, m in itertools.product(modes, repeat=3):
            one, left, right, both = (series(rho[i], x) for x in (1, rho[j], rho[m], rho[j] * rho[m]))
            b[i] -= s[i] * hessians[i, j, m] * final[j] * final[m] * (one - left - right + both) / 2
            b[i] -= final[j] * hessians[m, j, i] * residuals[m] * (right - both)
        return np.array([float(rate * value) for value in b])


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize("t", [7, 10**5 + 1, 10**9, 10**9 + 1, 10**14, 10**15 + 1, 10**17])
def test_late_times_and_tiny_modes_keep_their_digits(t, flow):
    values = [1, 0.6, 1e-3, 1e-3 * (1 - 1e-12), 3e-5, 1e-7]
    jacobians, hessians, outputs, targets = problem([1], rows=6)
    jacobians = np.diag(values), jacobians[1]
    future = corrected(jacobians, hessians, outputs, targets, learning_rate=1.75, flow=flow)
    expected = exact_correction(values, hessians[0], outputs[0] - targets, 1.75, t, flow)
    assert_allclose(future.displacement(t) - future.frozen.displacement(t), expected, rtol=1e-9)


@all_models
@pytest.mark.parametrize("flow", [False, True])
def test_times_approach_the_limit(model, flow):
    arrays = expansion(model)
    future = corrected(*arrays, arrays[2][0] + 0.1, learning_rate=1.7 * safe_rate(model), flow=flow)
    for t in (int(40 / future.slowest_rate), 10**9, 10**30):
        assert_allclose(future.displacement(t), future.displacement(math.inf), rtol=0, atol=1e-11)
        assert_allclose(future.test(t), future.test(math.inf), rtol=0, atol=1e-11)
        assert future.loss(t) == pytest.approx(future.loss_floor, abs=1e-12)


def test_very_many_tiny_steps_are_the_flow():
    arrays = problem(SPECTRA["spread"])
    steps, flow = corrected(*arrays, learning_rate=1e-25), corrected(*arrays, learning_rate=1, flow=True)
    assert_rows_close(steps.displacement([10**24, 10**28]), flow.displacement([0.1, 1000]), 1e-11)


def test_mean_loss_is_a_change_of_rate():
    arrays, times = problem(SPECTRA["spread"]), [0, 5, 999]
    mean = corrected(*arrays, learning_rate=3.5, loss="mean")
    a, b = recursion(arrays, 1, 999)
    assert_follows(mean, times, arrays, a[times], b[times], 1e-10)
    assert_allclose(mean.loss(times), np.mean((mean.train(times) - arrays[3]) ** 2, axis=1))
    assert mean.max_learning_rate == pytest.approx(7)
    assert (mean.fastest_rate, mean.slowest_rate) == (mean.frozen.fastest_rate, mean.frozen.slowest_rate)


def test_answers_do_not_depend_on_earlier_questions():
    arrays, times = problem(SPECTRA["tiny"]), [5000, 3, 10**7 + 1, 128, 129, 256, 0, 3]
    together = corrected(*arrays, learning_rate=1.5).test(times)
    future = corrected(*arrays, learning_rate=1.5)
    assert_allclose([future.test(t) for t in times], together, rtol=1e-11)
    assert future.test([]).shape == (0, 3)


def test_a_changing_rank_warns_in_the_limit_only():
    arrays = problem([1, 0.5])
    future = corrected(*arrays, learning_rate=1)
    with warnings.catch_warnings(action="error"):
        assert future.reliability().limit_exists is False
        assert_follows(future, range(400), arrays, *recursion(arrays, 1, 399), 1e-10)
        repr(future)
    for method in (future.loss, future.train, future.test, future.displacement):
        with pytest.warns(RuntimeWarning, match="does not exist"):
            assert np.isfinite(method([1, math.inf])).all()


def test_hessians_of_rounding_error_do_not_deny_the_limit():
    jacobians, hessians, *rest = problem([1, 0.5])
    assert corrected(jacobians, [1e-16 * part for part in hessians], *rest, learning_rate=1).limit_exists


@pytest.mark.parametrize("flow", [False, True])
def test_nothing_moves_at_rank_zero(flow):
    arrays = problem([])
    future = corrected(*arrays, learning_rate=1, flow=flow)
    assert_array_equal(future.test([0, 9, math.inf]), [arrays[2][1]] * 3)
    assert future.reliability() == Reliability(0, 0, True)


def test_reliability_measures_both_orders():
    arrays = problem([1, 0.5, 0.2], rows=3)
    future = corrected(*arrays, learning_rate=1)
    a, b = (np.linalg.norm(part, axis=1) for part in recursion(arrays, 1, 200))
    for t, step in ((4, 4), (math.inf, 200)):
        signs = future.reliability(t)
        assert (signs.step, signs.correction) == pytest.approx((a[step], b[step] / a[step]))
        assert future.frozen.reliability(t) == Reliability(signs.step, None, None)
    assert future.reliability(0) == Reliability(0, 0, True)
    with pytest.raises(ValueError, match="one time"):
        future.reliability([1, 2])


def test_memory_does_not_grow_with_samples_times_jacobian():
    arrays = problem([1, 1e-12], rows=2000, columns=20)
    future = corrected(*arrays, learning_rate=1)
    tracemalloc.start()
    future.loss(10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6  # all 1095 samples of H[a] would take 350 MB


def test_bad_input_is_named():
    plain = FrozenDynamics.from_jacobian(np.eye(2), [0, 0], [1, 1], learning_rate=1)
    tested = FrozenDynamics.from_jacobian(
        np.eye(2), [0, 0], [1, 1], learning_rate=1, test_jacobian=[[1, 1]], test_outputs=[0]
    )
    good = np.zeros((2, 2, 2))
    for arguments, message in [
        ((plain, good[:1]), "derivatives has shape (1, 2, 2), but must have shape (2, 2, 2)"),
        ((plain, good + np.nan), "derivatives[0, 0, 0] is nan"),
        ((plain, good, good), "frozen has no test points"),
        ((tested, good), "test_derivatives is None"),
        ((tested, good, good), "must have shape (2, 1, 2)"),
        ((FrozenDynamics.from_kernel(np.eye(2), [0, 0], [1, 1], learning_rate=1), good), "from_jacobian"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            CorrectedDynamics(*arguments)
    with pytest.raises(TypeError, match="must be a FrozenDynamics"):
        CorrectedDynamics(np.eye(2), good)
    with pytest.raises(ValueError, match="no test points"):
        CorrectedDynamics(plain, good).test(1)
