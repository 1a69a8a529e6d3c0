"""Models with dense, analytic Hessians, and forecasts of them."""

import numpy as np

from pennylane_qntk.theory import CorrectedDynamics, FrozenDynamics, stack
from tests.theory.models import SIZES

N_TEST = 6


class WaveModel:
    """Sums of plane waves of `rank` bent combinations of the weights, so the rank is the same everywhere.

    The first `rows` outputs train. With `is_complex`, the waves are complex and outputs come stacked.
    """

    def __init__(self, rows, columns, rank, seed=0, is_complex=False):
        rng = np.random.default_rng(seed)
        width = columns if rank == rows else rank
        self.rows, self.is_complex = rows, is_complex
        self.mixing = np.linalg.qr(rng.normal(size=(columns, width)))[0].T
        self.bending = rng.normal(size=(width, columns)) / np.sqrt(columns)
        count = (rows + N_TEST) // (2 if is_complex else 1)
        self.waves = rng.normal(size=(count, 3, width)) / np.sqrt(width)
        self.phases = rng.uniform(0, 2 * np.pi, (count, 3))
        self.start = rng.normal(size=columns)

    def complex_parts(self, weights):
        angles = self.bending @ weights
        slopes = self.waves @ (self.mixing + 0.3 * np.cos(angles)[:, None] * self.bending)
        terms = np.exp(1j * (self.waves @ (self.mixing @ weights + 0.3 * np.sin(angles)) + self.phases))
        return terms, slopes, angles

    def complex_outputs(self, weights):
        return self.complex_parts(weights)[0].sum(axis=1)

    def complex_jacobian(self, weights):
        terms, slopes, _ = self.complex_parts(weights)
        return 1j * np.einsum("ak,akp->ap", terms, slopes)

    def complex_hessians(self, weights):
        terms, slopes, angles = self.complex_parts(weights)
        inner = np.einsum("ak,akw,w->aw", terms, self.waves, -0.3j * np.sin(angles))
        bent = np.einsum("aw,wp,wq->apq", inner, self.bending, self.bending)
        return bent - np.einsum("ak,akp,akq->apq", terms, slopes, slopes)

    def split(self, values):
        """Return the real training and test rows."""
        if self.is_complex:
            return [stack(part) for part in np.split(values, [self.rows // 2])]
        return np.split(values.real, [self.rows])

    def outputs(self, weights):
        return self.split(self.complex_outputs(weights))

    def jacobians(self, weights):
        return self.split(self.complex_jacobian(weights))

    def hessians(self, weights):
        return self.split(self.complex_hessians(weights))

    def descend(self, targets, learning_rate, steps, start=None):
        """Take real steps. Complex models descend ``1/2 sum |eps|^2`` without any stacking."""
        weights = self.start if start is None else start
        if self.is_complex:
            targets = targets[::2] + 1j * targets[1::2]
        for _ in range(steps):
            residuals = self.complex_outputs(weights)[: len(targets)] - targets
            residuals = residuals if self.is_complex else residuals.real
            gradient = (residuals.conj() @ self.complex_jacobian(weights)[: len(targets)]).real
            weights = weights - learning_rate * gradient
        return weights


MODELS = {name: WaveModel(*sizes) for name, sizes in SIZES.items()}
MODELS["complex"] = WaveModel(8, 24, 8, is_complex=True)
MODELS["complex-redundant"] = WaveModel(24, 12, 7, is_complex=True)


def unit_vector(size, seed=1):
    vector = np.random.default_rng(seed).normal(size=size)
    return vector / np.linalg.norm(vector)


def corrected(jacobians, hessians, outputs, targets, **options):
    """Return the corrected forecast from pairs of training and test arrays."""
    frozen = FrozenDynamics.from_jacobian(
        jacobians[0], outputs[0], targets, test_jacobian=jacobians[1], test_outputs=outputs[1], **options
    )
    directions = frozen.spectrum.weight_vectors
    return CorrectedDynamics(frozen, *(np.einsum("apq,qj->jap", part, directions) for part in hessians))


def expansion(model, weights=None):
    weights = model.start if weights is None else weights
    return model.jacobians(weights), model.hessians(weights), model.outputs(weights)


def safe_rate(model):
    return 1 / np.linalg.norm(model.jacobians(model.start)[0], 2) ** 2


def assert_order(errors, order):
    """Check that each halving divided every error by ``2**order``."""
    np.testing.assert_allclose(np.log2(np.divide(errors[:-1], errors[1:])), order, atol=0.1)
