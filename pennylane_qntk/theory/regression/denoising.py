"""Undoes global depolarising noise in a fidelity kernel (Beigi, Remark 2).

Strength ``p`` on both states turns every entry into ``(1 - q) K + q / D``, with ``q = 1 - (1 - p)^2``.
"""

import math
from typing import Any

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.checks import whole_number
from pennylane_qntk.theory.regression.ridge import gram_matrix


def surviving_share(depolarizing: Any, name: str = "depolarizing") -> float:
    """Return ``1 - q``, the factor by which noise of this strength shrinks a kernel."""
    strength = checks.magnitude(depolarizing, name)
    if strength >= 1:
        raise ValueError(f"{name} must be below 1, got {depolarizing!r}: at 1 no signal is left. Lower it.")
    return (1 - strength) ** 2


def estimate_depolarizing(kernel: Any, dimension: int) -> float:
    """Return the strength ``p`` that explains the measured diagonal, for an encoding into pure states.

    An encoding that is mixed by design reads as noise. A diagonal above 1 on average gives 0.

    >>> round(estimate_depolarizing([[0.73, 0.2], [0.2, 0.73]], dimension=4), 6)
    0.2
    """
    floor = 1 / whole_number(dimension, "dimension", minimum=2)
    purity = float(gram_matrix(kernel).diagonal().mean())
    share = (purity - floor) / (1 - floor)
    if share < 1e-12:
        raise ValueError(
            f"The kernel's mean diagonal is {purity:.3g}, no more than the {floor:.3g} of pure noise, so "
            "there is no signal to restore. Use more shots or a shallower circuit, or do not de-noise."
        )
    return 1 - math.sqrt(min(share, 1.0))


def denoise(kernel: Any, depolarizing: float, dimension: int) -> Array:
    """Return ``(kernel - q / D) / (1 - q)``. Shot noise grows by ``1 / (1 - q)``.

    Treat the Gram matrix and the test rows alike, or predictions are off by a factor ``1 - q``.

    >>> denoise([[0.73, 0.09]], 0.2, dimension=4).round(6) + 0
    array([[1., 0.]])
    """
    share = surviving_share(depolarizing)
    return (finite_array(kernel, "kernel") - (1 - share) / whole_number(dimension, "dimension")) / share
