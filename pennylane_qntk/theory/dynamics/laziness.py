"""How far the meta-kernel takes training from the frozen forecast, in work that is bounded at any size."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics
from pennylane_qntk.theory.dynamics.timegrid import TimeGrid

# The forecast is reliable while its error is below this fraction of the way that the outputs have moved.
TOLERANCE = 0.1

_LAST_STEP = 10**6
_SETTLING_EFOLDS = 10
_PATH_DIRECTIONS = 24
_CHECKS_PER_DECADE = 12


@dataclass(frozen=True)
class Probe:
    """A model's second derivatives and true outputs, as functions, on some or all of its rows.

    Attributes:
        rows: Which of the ``M`` rows.
        along: From a direction ``v`` to ``H[v]`` on those rows.
        curvature: From directions ``(D, P)`` to ``sum_a eps_a H_a[v]`` for each, summed over all rows.
        outputs: From a displacement of the weights to the outputs on those rows. None if they are noisy.
        multiplicities: The weight of each of those rows in a sum over all ``M``.
    """

    rows: Array
    along: Callable[[Array], Array]
    curvature: Callable[[Array], Array]
    outputs: Callable[[Array], Array] | None
    multiplicities: Array | float = 1.0


class Departure:
    """The first-order correction of `CorrectedDynamics`, reduced to its size and its effect on the loss.

    The frozen path is a sum of exponentials, so a few directions span it whatever the kernel's rank. Only
    they are differentiated along, one at a time. `frozen` must have rank one or more.
    """

    def __init__(self, frozen: FrozenDynamics, probe: Probe) -> None:
        self._frozen, self._probe = frozen, probe
        self._counts = probe.multiplicities
        self._modes = frozen.spectrum.output_vectors[probe.rows]
        settled = _SETTLING_EFOLDS / frozen.slowest_rate + 3 if frozen.slowest_rate else math.inf
        self._settles = settled <= _LAST_STEP
        self.horizon = math.ceil(min(settled, _LAST_STEP))
        self._grid = TimeGrid(frozen.descent, frozen.spectrum.eigenvalues[0], self.horizon)
        with quiet_blas(len(self._grid.times) * self._modes.size):
            self._bends, self._along_modes = self._tabulate()

    def _tabulate(self) -> tuple[Array, Array]:
        """Return ``H[a, a] / 2`` and the outputs' response ``J b`` along each mode, at the grid's times."""
        frozen, grid, spectrum = self._frozen, self._grid, self._frozen.spectrum
        eigenvalues, directions = spectrum.eigenvalues, spectrum.require_weight_vectors()
        path = frozen._coordinates(grid.times, grid.odd)
        remaining = frozen._remaining_residuals(grid.times, grid.odd)
        residuals = remaining @ self._modes.T + frozen.unreachable_residuals[self._probe.rows]
        bends, pulls = np.zeros_like(residuals), np.zeros_like(path)
        residuals *= self._counts
        for axis in _main_axes(path):
            change = self._probe.along(directions @ axis) @ directions
            amounts = (path @ axis)[:, None]
            bends += (amounts / 2 * path) @ change.T
            pulls += amounts * (residuals @ change)
        forces = self._counts * bends @ self._modes * spectrum.singular_values + pulls
        return bends, grid.respond(eigenvalues, forces[:, :, None])[:, :, 0] * spectrum.singular_values

    def correction(self, step: int) -> tuple[float, float]:
        """Return the norm of the correction to the outputs, and the corrected loss."""
        frozen, times = self._frozen, np.array([float(step)])
        bend = self._grid.interpolate(self._bends, times)[0]
        projected = self._counts * bend @ self._modes
        inside = projected + self._grid.interpolate(self._along_modes, times)[0]
        square = inside @ inside + max(self._counts * bend @ bend - projected @ projected, 0)
        remaining = frozen._remaining_residuals(times)[0]
        overlap = remaining @ inside + self._counts * frozen.unreachable_residuals[self._probe.rows] @ bend
        loss = frozen.loss(step) + frozen.descent.loss_scale * (overlap + square / 2)
        return math.sqrt(square), float(loss)

    def reliable_steps(self) -> float:
        """Return the last step up to which the frozen forecast holds: infinity if it holds for good."""
        count = 2 + int(_CHECKS_PER_DECADE * math.log10(self.horizon))
        start, good = self._frozen.train(0)[self._probe.rows], 0
        for step in np.unique(np.geomspace(1, self.horizon, count).round().astype(int)).tolist():
            if self._fails(step, start):
                between = range(good + 1, step)
                return float(good + bisect.bisect(between, False, key=lambda t: self._fails(t, start)))
            good = step
        return math.inf if self._settles else float(good)

    def _fails(self, step: int, start: Array) -> bool:
        """Whether the correction, or what the real model adds to it, exceeds `TOLERANCE` at `step`."""
        moves = self._frozen.coordinates(step) * self._frozen.spectrum.singular_values
        allowed = TOLERANCE * float(np.linalg.norm(moves))
        if self.correction(step)[0] > allowed:
            return True
        if self._probe.outputs is None:
            return False
        # The meta-kernel is blind where H vanishes by symmetry, as for sin at 0, and to the kink of a ReLU.
        bend = self._grid.interpolate(self._bends, np.array([float(step)]))[0]
        quadratic = start + inner_products(moves[None], self._modes)[0] + bend
        rest = self._probe.outputs(self._frozen.displacement(step)) - quadratic
        return bool(math.sqrt(self._counts * rest @ rest) > allowed)


def _main_axes(path: Array) -> Array:
    """Return orthonormal rows that span the directions of `path`, early and late alike."""
    lengths = np.linalg.norm(path, axis=1, keepdims=True)
    _, sizes, axes = np.linalg.svd(path / np.where(lengths > 0, lengths, 1), full_matrices=False)
    return axes[sizes > 1e-6 * sizes[0]][:_PATH_DIRECTIONS]
