"""What each draw of an ensemble starts its linearised training from."""

from collections.abc import Iterable

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.theory import Descent, Spectrum
from pennylane_qntk.theory.dynamics.forecasts import default_noise_floor

# Outputs ``(S, M + M*)`` and Jacobians ``(S, M + M*, P)``, with the test rows last.
Chunks = Iterable[tuple[Array, Array]]
# The kernel's modes, all outputs, and the test outputs' slopes along the modes.
Start = tuple[Spectrum, Array, Array | None]


def with_own_kernels(chunks: Chunks, descent: Descent, rank_tolerance: float | None) -> list[Start]:
    rows, starts = descent.n_outputs, []
    for chunk in chunks:
        for outputs, jacobian in zip(*chunk, strict=True):
            train, test = jacobian[:rows], jacobian[rows:]
            floor = default_noise_floor(train.shape, outputs[:rows], descent)
            found = Spectrum.of_jacobian(train, rank_tolerance=rank_tolerance, noise_floor=floor)
            slopes = inner_products(test, found.require_weight_vectors().T) if len(test) else None
            starts.append((Spectrum(found.singular_values, found.output_vectors), outputs, slopes))
    return starts


def with_mean_kernel(chunks: Chunks, descent: Descent, rank_tolerance: float | None) -> list[Start]:
    rows, total = descent.n_outputs, np.zeros(())
    found: list[Array] = []
    for outputs, jacobians in chunks:
        joined = np.hstack(list(jacobians))
        total = total + inner_products(joined, joined[:rows])
        found.extend(outputs)
    train, test = np.split(total / len(found), [rows])
    floor = default_noise_floor(train.shape, found[0][:rows], descent)
    spectrum = Spectrum.of_kernel(train, rank_tolerance=rank_tolerance, noise_floor=floor)
    slopes = inner_products(test, spectrum.output_vectors.T) / spectrum.singular_values if len(test) else None
    return [(spectrum, outputs, slopes) for outputs in found]
