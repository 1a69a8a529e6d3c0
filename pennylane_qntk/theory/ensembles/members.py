"""What each draw of an ensemble starts its linearised training from."""

from collections.abc import Iterable

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.theory import Descent, Spectrum
from pennylane_qntk.theory.dynamics.forecasts import default_noise_floor
from pennylane_qntk.theory.dynamics.frozen import slopes_along_modes

# Outputs ``(S, M + M*)`` and Jacobians ``(S, M + M*, P)``, with the test rows last.
Chunks = Iterable[tuple[Array, Array]]
# The kernel's modes, all outputs, and the test outputs' slopes along the modes.
Start = tuple[Spectrum, Array, Array | None]


def with_own_kernels(chunks: Chunks, descent: Descent, rank_tolerance: float | None) -> list[Start]:
    """Start each draw from the modes of its Jacobian, without keeping their weight vectors."""
    rows, starts = descent.n_outputs, []
    for chunk in chunks:
        for outputs, jacobian in zip(*chunk, strict=True):
            train, test = jacobian[:rows], jacobian[rows:]
            floor = default_noise_floor(train.shape, outputs[:rows], descent)
            spectrum = Spectrum.of_jacobian(train, rank_tolerance=rank_tolerance, noise_floor=floor)
            slopes = slopes_along_modes(spectrum, test)
            starts.append((Spectrum(spectrum.singular_values, spectrum.output_vectors), outputs, slopes))
    return starts


def with_mean_kernel(chunks: Chunks, descent: Descent, rank_tolerance: float | None) -> list[Start]:
    """Start every draw from the modes of the mean kernel, so that only their outputs differ."""
    rows, total = descent.n_outputs, np.zeros(())
    drawn_outputs: list[Array] = []
    for outputs, jacobians in chunks:
        joined = np.hstack(list(jacobians))
        total = total + inner_products(joined, joined[:rows])
        drawn_outputs.extend(outputs)
    train, test = np.split(total / len(drawn_outputs), [rows])
    floor = default_noise_floor(train.shape, drawn_outputs[0][:rows], descent)
    spectrum = Spectrum.of_kernel(train, rank_tolerance=rank_tolerance, noise_floor=floor)
    slopes = slopes_along_modes(spectrum, test)
    return [(spectrum, outputs, slopes) for outputs in drawn_outputs]
