"""How the kernel shrinks as a family of circuits grows."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from pennylane_qntk.engines.options import SeedlessKeywords, takes_options
from pennylane_qntk.models.initialisation import Init, new_seed
from pennylane_qntk.support.checks import checked_seed, different_sizes
from pennylane_qntk.theory.estimates import ConcentrationScan, ExponentialLaw
from pennylane_qntk.transforms.ensemble import ensemble


@takes_options
def concentration_scan(
    build: Callable[[int], Sequence[Any]],
    /,
    sizes: Sequence[int],
    *,
    draws: int = 1000,
    init: Init = None,
    seed: Any = None,
    **options: Unpack[SeedlessKeywords],
) -> ConcentrationScan:
    """Measure the kernel's diagonal at several numbers of qubits or layers, and fit exponentials.

    Args:
        build: Takes a size, and returns a QNode or a module followed by its arguments: ``(circuit, X, w)``.
        sizes: At least two different whole numbers.
        draws: The number of initialisations at each size, independent of those at the others.
        init: As in `ensemble`.
        seed: Likewise.
        **options: See `Options`.

    >>> def build(n):
    ...     @qp.qnode(qp.device("default.qubit"))
    ...     def circuit(weights):
    ...         qp.AngleEmbedding(weights, range(n))
    ...         return qp.expval(qp.prod(*map(qp.Z, range(n))))
    ...     return circuit, np.zeros(n)
    >>> round(pq.concentration_scan(build, [2, 4, 6], draws=5000, seed=0).gradient.factor.value, 1)
    0.5
    """
    checked = different_sizes(sizes, "sizes")
    random = None if seed is None else np.random.default_rng(new_seed(checked_seed(seed)))
    ensembles = []
    for size in checked:
        built = build(size) if callable(build) else build
        if not callable(build) or not isinstance(built, tuple | list) or len(built) < 2:
            raise TypeError(
                "build must be a function that returns a model and its arguments, as in (circuit, X, w), "
                f"but gave {type(built).__name__}."
            )
        ensembles.append(ensemble(built[0], draws=draws, init=init, seed=random, **options)(*built[1:]))
        ensembles[-1].check_kernel()
    kernels, gradients, spreads = [], [], []
    while ensembles:  # each lets go of its drawn weights when done
        drawn = ensembles.pop(0)
        trace = drawn.kernel("trace")
        kernels.append(np.divide(trace.mean, drawn.n_outputs))
        gradients.append(kernels[-1] / drawn.n_weights)
        spreads.append(np.divide(trace.spread, drawn.n_outputs))
    return ConcentrationScan(
        ExponentialLaw(checked, kernels, "mean kernel"),
        ExponentialLaw(checked, gradients, "mean square derivative"),
        ExponentialLaw(checked, spreads, "spread of the kernel"),
    )
