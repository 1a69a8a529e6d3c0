"""How many shots each entry of a measured fidelity kernel needs (Beigi, Theorem 2).

The aim is the paper's inequality (5), ``Kh + (ridge / 2) I >= Kt``, for the estimate ``Kh`` of the kernel
``Kt``. Everything here is the matrix Hoeffding bound, solved for one of its quantities.
"""

import math
from dataclasses import dataclass
from typing import Any

from pennylane_qntk.support.checks import one_of, positive_number, whole_number

# Hoeffding's lemma gives one shot the variance proxy (range / 2)^2: outcomes are +-1, or 0 and 1.
_SHOT_VARIANCE = {"swap": 1.0, "ancilla_free": 1.0, "inversion": 0.25}


@dataclass(frozen=True)
class ShotBudgets:
    """Three recommendations for the shots of one entry. The earlier two are orders, taken with constant 1.

    Attributes:
        theorem_2: `required_shots`.
        quadratic: ``N^2``, after Peters et al. (2021).
        cubic: ``N^3``, after Wang et al. (2021).
        entries: How many entries are measured: the upper triangle with its diagonal.
    """

    theorem_2: int
    quadratic: int
    cubic: int
    entries: int


def required_shots(n: int, ridge: float, delta: float = 0.05, *, method: str = "swap") -> int:
    """Return ``ceil(8 n log(2 n / delta) / ridge^2)``: with these shots, (5) fails at most ``delta / 2``.

    Args:
        n: The number of training samples.
        ridge: The whole ridge that is added to the estimate.
        delta: The probability with which Theorem 2 may fail.
        method: The overlap test. ``"inversion"`` has 0/1 outcomes, and needs a quarter of the shots.

    >>> required_shots(100, 0.1, 0.05)
    663524
    """
    ridge = positive_number(ridge, "ridge")
    shots = _shots_at_unit_ridge(n, delta, method) / ridge / ridge
    if shots == math.inf:
        raise ValueError(f"ridge={ridge!r} needs more shots than a float can count. Raise it.")
    return max(1, math.ceil(shots))


def smallest_ridge(n: int, shots: int, delta: float = 0.05, *, method: str = "swap") -> float:
    """Return the smallest ridge for which `shots` an entry are enough: the inverse of `required_shots`.

    >>> round(smallest_ridge(100, 4000), 3)
    1.288
    """
    ridge = math.sqrt(_shots_at_unit_ridge(n, delta, method) / whole_number(shots, "shots"))
    return ridge * (1 + 1e-15)  # rounding must not make the way back ask for one more shot


def failure_probability(n: int, ridge: float, shots: int, *, method: str = "swap") -> float:
    """Return ``min(1, n exp(-ridge^2 shots / (8 n)))``, which bounds the probability that (5) fails.

    >>> round(failure_probability(100, 0.1, 663524), 4)
    0.025
    """
    n, ridge = whole_number(n, "n"), positive_number(ridge, "ridge")
    exponent = ridge * ridge * whole_number(shots, "shots") / (8 * n * _shot_variance(method))
    return min(1.0, n * math.exp(-exponent))


def compare_budgets(n: int, ridge: float, delta: float = 0.05, *, method: str = "swap") -> ShotBudgets:
    """Return `required_shots` beside the earlier recommendations. It is the smallest only for large `n`.

    >>> compare_budgets(1000, 1.0)
    ShotBudgets(theorem_2=84774, quadratic=1000000, cubic=1000000000, entries=500500)
    """
    n = whole_number(n, "n")
    return ShotBudgets(required_shots(n, ridge, delta, method=method), n**2, n**3, n * (n + 1) // 2)


def confidence_level(delta: Any) -> float:
    """Return `delta` as a probability of failure, strictly between 0 and 1."""
    if (checked := positive_number(delta, "delta")) >= 1:
        raise ValueError(f"delta must be a probability below 1, got {delta!r}. For 95% confidence give 0.05.")
    return checked


def _shots_at_unit_ridge(n: int, delta: float, method: str) -> float:
    n = whole_number(n, "n")
    return 8 * n * _shot_variance(method) * math.log(2 * n / confidence_level(delta))


def _shot_variance(method: str) -> float:
    one_of(method, "method", tuple(_SHOT_VARIANCE))
    return _SHOT_VARIANCE[method]
