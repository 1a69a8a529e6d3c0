import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from pennylane_qntk.theory import kernel_bound_from_norms, kernel_bound_from_spreads
from tests.theory.models import quick

Y, Z = np.array([[0, -1j], [1j, 0]]), np.diag([1, -1])


def kernel_of(observable, generators, angles):
    """Return the squared gradient of the expectation value, by central differences."""

    def output(angles):
        state = np.eye(len(observable))[0]
        for angle, generator in zip(angles, generators, strict=True):
            state = scipy.linalg.expm(1j * angle * generator) @ state
        return np.vdot(state, observable @ state).real

    return sum(((output(angles + h) - output(angles - h)) / 2e-6) ** 2 for h in 1e-6 * np.eye(len(angles)))


@pytest.mark.parametrize("gates", [1, 5])
def test_both_bounds_are_reached(gates):
    kernel = kernel_of(Z, [Y] * gates, np.full(gates, np.pi / 4 / gates))
    assert kernel_bound_from_norms(1, [1] * gates) == pytest.approx(kernel)
    assert kernel_bound_from_spreads(2, [2] * gates) == pytest.approx(kernel)


def test_gates_that_share_a_weight_add_their_sizes():
    kernel = kernel_of(3 * Z, [Y + Y / 2], np.array([np.pi / 6]))
    assert kernel_bound_from_norms(3, [1 + 0.5]) == pytest.approx(kernel)
    assert kernel_bound_from_spreads(6, [2 + 1]) == pytest.approx(kernel)


@quick
@given(st.integers(2, 4), st.integers(1, 4), st.integers(0, 999))
def test_random_circuits_stay_below_both_bounds(dimension, gates, seed):
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(gates + 1, dimension, dimension, 2)) @ [1, 1j]
    operators = draws + draws.conj().mT
    eigenvalues = np.linalg.eigvalsh(operators)
    norms, spreads = np.abs(eigenvalues).max(axis=1), np.ptp(eigenvalues, axis=1)
    kernel = kernel_of(operators[0], operators[1:], rng.normal(size=gates))
    sharp = kernel_bound_from_spreads(spreads[0], spreads[1:])
    assert kernel <= sharp <= kernel_bound_from_norms(norms[0], norms[1:])


@pytest.mark.parametrize("bound", [kernel_bound_from_norms, kernel_bound_from_spreads])
@pytest.mark.parametrize(
    ("arguments", "name"), [((-1, [1]), "observable"), ((1, [1, -1]), "generator"), ((1, []), "generator")]
)
def test_bad_sizes_are_named(bound, arguments, name):
    with pytest.raises(ValueError, match=name):
        bound(*arguments)
