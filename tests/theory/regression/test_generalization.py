import numpy as np
import pytest

from pennylane_qntk.theory import denoise, error_bound, scaling_terms
from tests.theory.regression.test_budgets import noisy_states, overlaps

OBSERVABLE = np.diag([1.0, -1.0])


def problem(seed, n, p):
    clean, noisy = (noisy_states(np.random.default_rng(seed), n, 2, strength) for strength in (0, p))
    return noisy, np.einsum("iab,ba->i", clean, OBSERVABLE).real


def swap_tests(rng, kernel, shots):
    return 2 * rng.binomial(shots, np.clip((1 + kernel) / 2, 0, 1)) / shots - 1


def measured_gram(rng, states, shots):
    draws = swap_tests(rng, overlaps(states, states), shots)
    return np.triu(draws) + np.triu(draws, 1).T


@pytest.mark.parametrize("ridge", [0.01, 1, 7])
def test_scaling_terms_are_the_printed_formulas(ridge):
    states, y = problem(0, 20, 0)
    kernel = overlaps(states, states)
    inverse = np.linalg.inv(kernel + ridge * np.eye(20))
    terms = scaling_terms(kernel, y, ridge, 0.1, depolarizing=0.3)
    assert terms.training**2 == pytest.approx(ridge**2 * y @ inverse @ inverse @ y / 20)
    assert terms.norm**2 == pytest.approx(y @ inverse @ kernel @ inverse @ y / 20)
    assert terms.simplified**2 == pytest.approx(max(1, ridge) * y @ inverse @ y / 20)
    assert terms.noisy**2 == pytest.approx(max(1, ridge) * y @ inverse @ y / (0.49 * 20))
    assert terms.confidence**2 == pytest.approx(np.log(10) / 20)


@pytest.mark.parametrize("seed", range(10))
def test_remark_1_and_theorem_2_dominate_the_terms_of_a_measured_kernel(seed):
    rng = np.random.default_rng(seed)
    ridge, p = 10 ** rng.uniform(-1, 1), rng.uniform(0, 0.8)
    (clean, y), (noisy, _) = problem(seed, 30, 0), problem(seed, 30, p)
    measured = scaling_terms(measured_gram(rng, noisy, int(2000 / ridge**2)), y, ridge)
    exact = scaling_terms(overlaps(clean, clean), y, ridge, depolarizing=p)
    assert measured.training + measured.norm <= np.sqrt(2) * measured.simplified
    assert measured.simplified <= np.sqrt(2) * exact.noisy


@pytest.mark.parametrize("denoised", [False, True])
@pytest.mark.parametrize("shots", [30, 10**4, 10**8])
@pytest.mark.parametrize("p", [0, 0.4])
def test_each_step_of_the_proof_holds(p, shots, denoised):
    rng, n = np.random.default_rng(0), 300
    (states, y), (new_states, new_y) = problem(1, n, p), problem(2, 500, p)
    y, new_y = (y + 1) / 2, (new_y + 1) / 2  # a mean makes the offset of de-noising matter
    gram, q = measured_gram(rng, states, shots), 1 - (1 - p) ** 2 if denoised else 0
    restore = (lambda values: denoise(values, p, 2)) if denoised else (lambda values: values)
    alpha = np.linalg.solve(restore(gram) + (1 + 100 / np.sqrt(shots)) * np.eye(n), y)
    bound = error_bound(gram, y, alpha, shots=shots, test_shots=shots, denoised=(p, 2) if denoised else None)

    theta = np.einsum("i,iab->ab", alpha, states - q * np.eye(2) / 2) / (1 - q)
    on_training, on_new = (overlaps(batch, theta[None])[:, 0] for batch in (states, new_states))
    predictions = restore(swap_tests(rng, overlaps(new_states, states), shots)) @ alpha
    assert np.linalg.norm(theta) <= bound.capacity * np.sqrt(n) / 2
    assert np.abs(on_training - y).mean() <= bound.training
    assert np.abs(predictions - on_new).mean() <= bound.test_shots
    assert np.abs(predictions.clip(-1, 1) - new_y).mean() <= bound.total
    if shots == 10**8:
        assert bound.training == pytest.approx(np.sqrt(np.mean((on_training - y) ** 2)), abs=1e-3)


def test_the_bound_on_a_case_worked_by_hand():
    bound = error_bound(np.eye(4), [1] * 4, [1.5] * 4, shots=8, test_shots=36, delta=16 / np.e**4)
    # s = 2, ||alpha|| = 3, gamma = ceil(sqrt(9 + 18)) = 6
    terms = [(1 + 6) / 2, 6, np.sqrt((np.log(84 / 16) + 4) / 2), 0.5]
    np.testing.assert_allclose([bound.training, bound.capacity, bound.confidence, bound.test_shots], terms)
    assert bound.total == pytest.approx(sum(terms))


def test_the_bound_scales_with_the_labels():
    states, y = problem(0, 20, 0.1)
    kernel, budget = overlaps(states, states), {"shots": 100, "test_shots": 50}
    large = error_bound(kernel, 40 * y, 8 * y, label_bound=40, **budget)
    assert large.total == pytest.approx(40 * error_bound(kernel, y, y / 5, **budget).total)


def test_what_the_statements_do_not_cover_is_refused():
    exact = {"shots": None, "test_shots": None}
    with pytest.raises(ValueError, match="label_bound"):
        error_bound(np.eye(2), [3, 0], [1, 0], **exact)
    with pytest.raises(ValueError, match="overlaps of states"):
        error_bound(5 * np.eye(2), [1, 0], [1, 0], **exact)
    with pytest.raises(ValueError, match="Raise the ridge to 2"):
        scaling_terms([[0, 1], [1, 0]], [1, 0], 0.5)
    with pytest.raises(ValueError, match="symmetric"):
        scaling_terms([[1, 1], [0, 1]], [1, 0], 0.5)
