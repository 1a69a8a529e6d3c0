import numpy as np
import pytest

import pennylane_qntk as pq
from pennylane_qntk.theory import (
    compare_budgets,
    denoise,
    estimate_depolarizing,
    failure_probability,
    required_shots,
    smallest_ridge,
)


def noisy_states(rng, n, dimension, p):
    vectors = rng.normal(size=(n, dimension)) + 1j * rng.normal(size=(n, dimension))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return (1 - p) * np.einsum("ia,ib->iab", vectors, vectors.conj()) + p * np.eye(dimension) / dimension


def overlaps(states, others):
    return np.einsum("iab,jba->ij", states, others).real


def failure_rate(kernel, ridge, shots, method, trials=200):
    rng = np.random.default_rng(1)
    size = (trials, *kernel.shape)
    if method == "swap":
        draws = 2 * rng.binomial(shots, (1 + kernel) / 2, size) / shots - 1
    else:
        draws = rng.binomial(shots, kernel, size) / shots
    return np.mean(np.linalg.eigvalsh(draws - kernel)[:, 0] < -ridge / 2)  # reads one triangle


@pytest.mark.parametrize("method", ["swap", "inversion"])
@pytest.mark.parametrize("n", [10, 40])
def test_inequality_5_holds_at_the_budget_and_fails_far_below_it(n, method):
    states = noisy_states(np.random.default_rng(0), n, 4, 0.2)
    kernel, shots = overlaps(states, states), required_shots(n, 0.5, 0.05, method=method)
    assert failure_rate(kernel, 0.5, shots, method) <= 0.025
    assert failure_rate(kernel, 0.5, shots // 16, method) > 0.8
    for fewer in (shots * 3 // 4, shots // 2):
        assert failure_rate(kernel, 0.5, fewer, method) <= failure_probability(n, 0.5, fewer, method=method)


def test_the_three_forms_of_the_budget_agree():
    rng = np.random.default_rng(0)
    for _ in range(500):
        n, shots, delta = rng.integers(1, 5000), int(10 ** rng.uniform(0.5, 10)), rng.uniform(1e-6, 0.9)
        ridge = smallest_ridge(n, shots, delta)
        assert required_shots(n, ridge, delta) == shots < required_shots(n, ridge * (1 - 1e-9), delta)
        assert failure_probability(n, ridge, shots) == pytest.approx(delta / 2)


def test_the_budget_is_the_paper_s():
    shots = pq.kernels.required_shots(100, 0.1, 0.05)
    assert shots == 663_524 and type(shots) is int
    assert required_shots(100, 0.1, method="inversion") == 165_881


def test_theorem_2_is_the_cheapest_only_for_many_samples():
    few, many = compare_budgets(20, 0.5), compare_budgets(1000, 0.5)
    assert few.quadratic < few.theorem_2 < few.cubic
    assert many.theorem_2 < many.quadratic < many.cubic


@pytest.mark.parametrize("p", [0, 0.2, 0.9])
def test_denoising_inverts_the_channel(p):
    clean, noisy = (noisy_states(np.random.default_rng(0), 9, 8, strength) for strength in (0, p))
    assert estimate_depolarizing(overlaps(noisy, noisy), 8) == pytest.approx(p, abs=1e-12)
    restored = denoise(overlaps(noisy[:2], noisy), p, 8)
    np.testing.assert_allclose(restored, overlaps(clean[:2], clean), atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: required_shots(0, 1), "n must"),
        (lambda: required_shots(5, 0), "ridge must"),
        (lambda: required_shots(5, 1e-200), "more shots than"),
        (lambda: required_shots(5, 1, 1), "delta must"),
        (lambda: required_shots(5, 1, method="other"), "method must"),
        (lambda: smallest_ridge(5, 2.5), "shots must"),
        (lambda: denoise(np.eye(2), 1, 4), "no signal"),
        (lambda: estimate_depolarizing(np.full((3, 3), 0.25), 4), "no signal"),
        (lambda: estimate_depolarizing(np.ones((2, 3)), 4), "square"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
