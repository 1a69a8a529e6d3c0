"""What error to expect of kernel ridge regression: Beigi's scaling terms, and a bound with constants."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.support.checks import positive_number, whole_number
from pennylane_qntk.theory.regression.budgets import confidence_level
from pennylane_qntk.theory.regression.denoising import surviving_share
from pennylane_qntk.theory.regression.ridge import gram_matrix


@dataclass(frozen=True)
class ScalingTerms:
    """The terms inside the paper's ``O(...)``. Its constants are unknown, so none of these is a guarantee.

    Attributes:
        training: Theorem 1's first term, ``ridge ||alpha|| / sqrt(N)``.
        norm: Theorem 1's second term, ``sqrt(alpha^T K alpha / N)``.
        simplified: Remark 1's ``sqrt(max(1, ridge) y^T (K + ridge I)^-1 y / N)``. The first two add up to
            at most ``sqrt(2)`` times this. For a measured kernel it is the term of equation (6).
        noisy: Theorem 2's term, `simplified` over ``1 - depolarizing``.
        confidence: ``sqrt(log(1 / delta) / N)``, which each of the three statements adds.
    """

    training: float
    norm: float
    simplified: float
    noisy: float
    confidence: float


@dataclass(frozen=True)
class ErrorBound:
    """This project's bound on the expected absolute error. It is from neither paper.

    Attributes:
        total: The bound: the sum of the other four.
        training: The training error, with the most that shot noise can hide.
        capacity: The Rademacher term.
        confidence: The price of holding with probability ``1 - delta``.
        test_shots: The shot noise of a test row.
    """

    total: float
    training: float
    capacity: float
    confidence: float
    test_shots: float


def scaling_terms(
    kernel: Any, y: Any, ridge: float, delta: float = 0.05, *, depolarizing: float = 0.0
) -> ScalingTerms:
    """Return the terms of Theorem 1, Remark 1 and Theorem 2.

    Give the noiseless kernel with `depolarizing`, or a measured one without. Theorem 1 needs a positive
    semidefinite matrix, so for its two terms as much of the ridge as that takes is moved into the kernel.

    >>> round(scaling_terms(np.eye(4), [1, -1, 1, -1], ridge=1, depolarizing=0.5).noisy, 4)
    1.4142
    """
    gram, ridge = gram_matrix(kernel), positive_number(ridge, "ridge")
    n = len(gram)
    labels = checks.one_per_row(y, "y", n)
    with quiet_blas(n**3):
        values, vectors = np.linalg.eigh(gram)
    shift = max(0.0, -float(values[0]))
    if shift >= ridge:
        raise ValueError(
            f"kernel has the eigenvalue {-shift:.3g}, which ridge={ridge!r} does not cover. "
            f"Raise the ridge to {2 * shift:.3g}, or use more shots."
        )
    squares = (labels @ vectors / (values + ridge)) ** 2 / n
    simplified = math.sqrt(max(1, ridge) * squares @ (values + ridge))
    return ScalingTerms(
        training=(ridge - shift) * math.sqrt(squares.sum()),
        norm=math.sqrt(squares @ (values + shift)),
        simplified=simplified,
        noisy=simplified / math.sqrt(surviving_share(depolarizing)),
        confidence=math.sqrt(-math.log(confidence_level(delta)) / n),
    )


def error_bound(
    kernel: Any,
    y: Any,
    coefficients: Any,
    *,
    shots: int | None,
    test_shots: int | None,
    delta: float = 0.05,
    label_bound: float = 1.0,
    denoised: tuple[float, int] | None = None,
) -> ErrorBound:
    """Bound ``E|h(x) - y|`` for ``h(x) = clip(row(x) @ coefficients)``, with probability ``1 - delta``.

    Samples must be independent and identically distributed, and all entries independent, unbiased
    estimates of ``tr(rho_i rho_j)`` for one fixed map from samples to states.
    The proof is in docs/regression.md.

    Args:
        kernel: The Gram matrix as measured, diagonal included.
        y: The training labels.
        coefficients: Any vector. It may depend on the kernel and the labels.
        shots: The shots of each entry of `kernel`, or None if it is exact.
        test_shots: The shots of each entry of a test row, or None if they are exact.
        delta: The probability that the bound fails.
        label_bound: No label, seen or unseen, is larger in size, and predictions are clipped to it.
        denoised: ``(depolarizing, dimension)``, if the coefficients apply to de-noised rows.

    >>> round(error_bound(np.ones((400, 400)), np.ones(400), np.full(400, 1 / 401), shots=None,
    ...                   test_shots=None).total, 3)
    0.251
    """
    gram, scale = gram_matrix(kernel), positive_number(label_bound, "label_bound")
    n, delta = len(gram), confidence_level(delta)
    labels = checks.one_per_row(y, "y", n) / scale
    alpha = checks.one_per_row(coefficients, "coefficients", n) / scale
    if not within(labels, 1):
        raise ValueError(
            f"y reaches {scale * np.abs(labels).max():.3g}, beyond label_bound={label_bound!r}. Raise that."
        )
    spread = math.sqrt(2 * n * math.log(4 * n / delta) * _variance(shots, "shots"))
    if gram.diagonal().max() > 1 + spread + 1e-6:
        raise ValueError(
            f"kernel has {gram.diagonal().max():.3g} on its diagonal, but the bound needs overlaps of "
            "states, which are at most 1. Rescale it, or use scaling_terms."
        )
    offset = 0.0
    if denoised is not None:
        share = surviving_share(denoised[0])
        alpha /= share
        offset = (1 - share) / whole_number(denoised[1], "dimension") * alpha.sum()
    fitted, length = gram @ alpha, float(np.linalg.norm(alpha))
    radius = max(1, math.ceil(math.sqrt(max(0.0, float(alpha @ fitted) + spread * length**2))))
    terms = [
        (float(np.linalg.norm(fitted - offset - labels)) + spread * length) / math.sqrt(n),
        2 * radius / math.sqrt(n),
        math.sqrt(2 * math.log(2 * radius * (radius + 1) / delta) / n),
        length * math.sqrt(_variance(test_shots, "test_shots")),
    ]
    return ErrorBound(scale * sum(terms), *(scale * term for term in terms))


def within(labels: Any, bound: float) -> bool:
    """Say whether no label is larger in size than `bound`, but for the rounding of a simulator."""
    return bool(np.abs(labels).max() <= bound * (1 + 1e-6))


def _variance(shots: int | None, name: str) -> float:
    return 0.0 if shots is None else 1 / whole_number(shots, name)
