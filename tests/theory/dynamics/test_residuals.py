import math

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pennylane_qntk.theory import FrozenDynamics, ResidualSplit, meta_kernel, single_output_residual
from tests.theory.curved import MODELS, WaveModel, assert_order, corrected, expansion, safe_rate, unit_vector
from tests.theory.models import matrix_with, quick

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

spectra = st.lists(st.sampled_from([1, 1 - 1e-13, 0.7, 0.5, 0.1, 1e-6]), max_size=4)


def random_split(values, rows, **options):
    rng = np.random.default_rng(rows)
    jacobian = matrix_with(values[:rows], rows, 5, rng)
    change, residuals = rng.normal(size=(rows, 5)), rng.normal(size=rows)
    frozen = FrozenDynamics.from_jacobian(jacobian, residuals, np.zeros(rows), **options)
    return (
        ResidualSplit(frozen, change),
        jacobian @ jacobian.T,
        jacobian @ change.T + change @ jacobian.T,
        residuals,
    )


@quick
@given(spectra, st.integers(1, 5), st.floats(1e-3, 1.99) | st.sampled_from([1.0, 1.6]))
def test_steps_match_the_sum_and_the_bound_of_theorem_4(values, rows, rate):
    split, kernel, delta, start = random_split(values, rows, learning_rate=rate)
    step, free, interacting = np.eye(rows) - rate * kernel, start, np.zeros(rows)
    for t in range(12):
        assert_allclose(split.free(t), free, rtol=0, atol=1e-12)
        assert_allclose(split.interacting(t), interacting, rtol=0, atol=1e-11)
        norms = np.linalg.norm(step, 2) ** max(t - 1, 0) * np.linalg.norm(delta, 2) * np.linalg.norm(start)
        assert split.bound(t) == pytest.approx(rate * t * norms, abs=1e-12)
        assert np.linalg.norm(interacting) <= split.bound(t) + 1e-12
        free, interacting = step @ free, step @ interacting - rate * delta @ free


@quick
@given(spectra, st.integers(1, 5), st.floats(0, 9))
def test_flow_matches_the_derivative_of_the_exponential(values, rows, t):
    split, kernel, delta, start = random_split(values, rows, learning_rate=3, flow=True)
    expected = scipy.linalg.expm_frechet(-3 * t * kernel, -3 * t * delta)[1] @ start
    assert_allclose(split.interacting(t), expected, rtol=0, atol=1e-10)
    assert np.linalg.norm(expected) <= split.bound(t) + 1e-10


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize(("rows", "bound"), [(3, 0), (5, math.inf)])
def test_the_interacting_part_outlasts_training_only_for_a_singular_kernel(rows, bound, flow):
    split, *_ = random_split([1, 0.9, 0.5], rows, learning_rate=1.5, flow=flow)
    assert_allclose(split.interacting([10**9, math.inf]), split.interacting([300, 301]), rtol=0, atol=1e-12)
    assert (np.linalg.norm(split.interacting(math.inf)) > 0.1, split.bound(math.inf)) == (rows == 5, bound)


def test_the_interacting_part_gains_an_order_while_the_offset_dominates():
    model, errors = MODELS["over"], []
    (jacobian, _), (hessians, _), _ = expansion(model)
    rate = safe_rate(model)
    for h in (0.02, 0.01, 0.005):
        offset = h * unit_vector(len(model.start))
        outputs = model.outputs(model.start + offset)[0]
        targets = outputs - h**2 * unit_vector(model.rows)
        split = ResidualSplit(
            FrozenDynamics.from_jacobian(jacobian, outputs, targets, learning_rate=rate), hessians @ offset
        )
        miss = (
            model.outputs(model.descend(targets, rate, 6, model.start + offset))[0] - targets - split.free(6)
        )
        errors.append([np.linalg.norm(miss), np.linalg.norm(miss - split.interacting(6))])
    assert_order(np.array(errors)[:, 0], 3)
    assert_order(np.array(errors)[:, 1], 4)


@pytest.mark.parametrize("options", [{}, {"flow": True}, {"loss": "mean"}], ids=str)
@pytest.mark.parametrize("stride", [0.01, 0.5, 0.9])
def test_the_single_output_form_is_the_corrected_forecast(stride, options):
    model, times = WaveModel(1, 5, 1), [0, 1, 2, 9, 333, 10**9, math.inf]
    (jacobian, _), (hessians, _), (outputs, _) = arrays = expansion(model)
    options = options | {"learning_rate": stride * safe_rate(model)}
    expected = corrected(*arrays, outputs - 0.3, **options).residuals(times)[:, 0]
    actual = single_output_residual(
        0.3, jacobian @ jacobian.T, meta_kernel(jacobian, hessians), times, **options
    )
    assert_allclose(actual, expected, rtol=0, atol=1e-13)


def test_single_output_edge_cases():
    assert_allclose(single_output_residual(0.1, 1, 2, [0, 1, 2], learning_rate=1), [0.1, 0.01, 0])
    assert_allclose(single_output_residual(0.1, 0, 0, [3, math.inf], learning_rate=1), 0.1)
    with pytest.raises(ValueError, match="stability limit"):
        single_output_residual(0.1, 2, 0, 1, learning_rate=1)
    with pytest.raises(ValueError, match="kernel has shape"):
        single_output_residual(0.1, np.eye(2), 0, 1, learning_rate=1)
