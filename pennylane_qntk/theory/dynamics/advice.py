"""From a Jacobian and the loss's curvature to a learning rate, a step count and a verdict."""

import bisect
import math
from collections.abc import Callable

import numpy as np
import scipy.linalg

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics
from pennylane_qntk.theory.dynamics.laziness import Departure, Probe
from pennylane_qntk.theory.spectrum import Spectrum

# The default target leaves this fraction of the loss that the frozen kernel can remove.
TARGET_FRACTION = 0.1
# Lazy training reaches the target within this fraction of the forecast number of steps.
STEP_TOLERANCE = 0.2

_DENSE_WEIGHTS = 64
_LANCZOS_STEPS = 24
_MOST_STEPS = 2**62


def steepness(spectrum: Spectrum, probe: Probe) -> tuple[float, float]:
    """Return the top eigenvalue of the loss Hessian ``J^T J + C``, and ``max eig(K) + ||C||``.

    The second bounds the first. It counts negative curvature too, because a weight that starts on a hill of
    a periodic loss ends in a valley about as sharp.
    """
    directions, eigenvalues = spectrum.require_weight_vectors(), spectrum.eigenvalues
    curvature = probe.curvature

    def gauss_newton(vectors: Array) -> Array:
        return (vectors @ directions * eigenvalues) @ directions.T

    if len(directions) <= _DENSE_WEIGHTS:
        identity = np.eye(len(directions))
        matrix = curvature(identity)
        of_curvature, of_hessian = _eigenvalues(matrix), _eigenvalues(matrix + gauss_newton(identity))
    else:
        of_curvature = _ritz_values(curvature, len(directions))
        of_hessian = _ritz_values(lambda vectors: curvature(vectors) + gauss_newton(vectors), len(directions))
    return float(of_hessian[-1]), float(eigenvalues.max(initial=0) + np.abs(of_curvature).max())


def _eigenvalues(nearly_symmetric: Array) -> Array:
    return np.linalg.eigvalsh((nearly_symmetric + nearly_symmetric.T) / 2)


def _ritz_values(multiply: Callable[[Array], Array], size: int) -> Array:
    """Estimate the extreme eigenvalues by Lanczos, in a fixed number of products, unlike ARPACK."""
    basis, images = np.empty((0, size)), np.empty((0, size))
    vector = np.random.default_rng(0).normal(size=size)
    for _ in range(_LANCZOS_STEPS):
        length = np.linalg.norm(vector)
        for _ in range(2):  # one pass loses orthogonality
            vector = vector - basis @ vector @ basis
        if np.linalg.norm(vector) <= 1e-10 * length:
            break
        basis = np.vstack([basis, vector / np.linalg.norm(vector)])
        vector = multiply(basis[-1:])[0]
        images = np.vstack([images, vector])
    return _eigenvalues(basis @ images.T)


def default_target(frozen: FrozenDynamics) -> float:
    """Return the loss to aim for if the user names none."""
    return frozen.loss_floor + TARGET_FRACTION * (float(frozen.loss(0)) - frozen.loss_floor)


def steps_to(frozen: FrozenDynamics, target: float) -> float:
    """Return the first step at which the frozen loss is at most `target`, or infinity."""
    if frozen.loss(0) <= target:
        return 0.0
    steps = bisect.bisect(range(_MOST_STEPS), False, key=lambda step: bool(frozen.loss(step) <= target))
    return float(steps) if steps < _MOST_STEPS and target > frozen.loss_floor else math.inf


def is_lazy(frozen: FrozenDynamics, departure: Departure, reliable_steps: float, target: float) -> bool:
    """Whether the frozen forecast holds up to `target`, and the corrected one arrives at about its step."""
    steps = steps_to(frozen, target)
    if steps > min(reliable_steps, departure.horizon):
        return False
    # On a plateau, a small error in the loss is a large one in the step.
    slack = max(1, round(STEP_TOLERANCE * steps))
    early, late = max(int(steps) - slack - 1, 0), min(int(steps) + slack, departure.horizon)
    return departure.correction(late)[1] <= target < departure.correction(early)[1]


def spare_weights(spectrum: Spectrum, is_idle: Array) -> tuple[Array, Array]:
    """Return the indices of the idle weights, and of the others that add no rank."""
    columns = (spectrum.require_weight_vectors() * spectrum.singular_values).T
    active = np.flatnonzero(~is_idle)
    if len(active) <= spectrum.rank:
        return np.flatnonzero(is_idle), active[:0]
    with quiet_blas(columns.size * spectrum.rank):
        order = scipy.linalg.qr(columns[:, active], mode="r", pivoting=True)[1]
    return np.flatnonzero(is_idle), np.sort(active[order[spectrum.rank :]])


def effective_rank(eigenvalues: Array) -> float:
    """Return the exponential of the entropy of the normalised eigenvalues."""
    if not len(eigenvalues):
        return 0.0
    shares = eigenvalues / eigenvalues.sum()
    return math.exp(-float(shares @ np.log(shares)))


def mode_shares(spectrum: Spectrum, vector: Array) -> Array:
    """Return the fraction of the squared norm of `vector` that lies in each mode."""
    square = float(vector @ vector)
    return (vector @ spectrum.output_vectors) ** 2 / square if square else np.zeros(spectrum.rank)


def alignment(spectrum: Spectrum, targets: Array) -> float:
    """Return ``y K y / (|K| |y|^2)``, or zero if the kernel or the targets vanish."""
    size = np.linalg.norm(spectrum.eigenvalues)
    return float(mode_shares(spectrum, targets) @ spectrum.eigenvalues / size) if size else 0.0
