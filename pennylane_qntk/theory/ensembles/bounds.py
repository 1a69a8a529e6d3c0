"""Upper bounds on the kernel of a circuit of gates ``exp(i theta X)``, which hold at all weights and data.

A PennyLane rotation such as ``RY`` has ``X = -Y / 2``: norm 1/2 and spread 1. Both bounds are on one
diagonal entry of ``K``. Their sum over the outputs bounds the trace, and so the largest eigenvalue.
"""

from typing import Any

import numpy as np

from pennylane_qntk.support import checks


def kernel_bound_from_norms(observable_norm: float, generator_norms: Any) -> float:
    """Return ``4 L ||O||^2 max ||X||^2``: equation 11 of Liu et al., with its factor 2 corrected to 4.

    Args:
        observable_norm: The largest absolute eigenvalue of the observable.
        generator_norms: That of the generator, for each of the ``L`` weights. For a weight that enters
            several gates, give the sum over those gates.

    >>> kernel_bound_from_norms(1, [0.5] * 12)
    12.0
    """
    norm = checks.magnitude(observable_norm, "observable_norm")
    norms = checks.magnitudes(generator_norms, "generator_norms")
    return float(4 * len(norms) * (norm * norms.max()) ** 2)


def kernel_bound_from_spreads(observable_spread: float, generator_spreads: Any) -> float:
    """Return ``spread(O)^2 sum spread(X)^2 / 4``, which is never above the bound from norms.

    Args:
        observable_spread: The observable's largest eigenvalue minus its smallest.
        generator_spreads: That of the generator, for each weight. For a weight that enters several
            gates, give the sum over those gates.

    >>> kernel_bound_from_spreads(1, [1] * 12)  # a projector, whose norm is also 1
    3.0
    """
    spread = checks.magnitude(observable_spread, "observable_spread")
    spreads = checks.magnitudes(generator_spreads, "generator_spreads")
    return float(spread**2 * np.sum(spreads**2) / 4)
