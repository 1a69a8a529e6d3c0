"""Training to first order in the change of the kernel: the dQNTK forecast."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.support.memory import slices
from pennylane_qntk.theory.dynamics.forecasts import Curve, Dynamics
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics, require_frozen
from pennylane_qntk.theory.dynamics.projectors import AlgorithmProjectors
from pennylane_qntk.theory.dynamics.reliability import Reliability
from pennylane_qntk.theory.dynamics.timegrid import TimeGrid
from pennylane_qntk.theory.spectrum import rounding_floor

# After this many e-folds of the slowest mode, the forecast equals its late form to rounding.
_SETTLING_EFOLDS = 45

# A drift below this fraction of ||H[a]|| ||eps(0)|| is error in the derivatives.
_DRIFT_TOLERANCE = 1e-8

_ENTRIES_PER_BLOCK = 2**21
# Building the table of corrections takes this many arrays of its size.
_TABLE_COPIES = 4


class CorrectedDynamics(Dynamics):
    """The frozen forecast plus its complete first-order correction in the output Hessian ``H``.

    The weights move by ``a + b``, where ``a`` is the frozen displacement, and the outputs by
    ``J (a + b) + H[a, a] / 2``. Against real training the error is of third order in the starting residual.

    The limit, and any time after the slowest mode has settled, is a closed form of cost ``O(r M P)``. Earlier
    times are read from a table that is built once: about ``130 + 40 log2(t / 128)`` rows of that cost.

    Args:
        frozen: The forecast to correct, from `FrozenDynamics.from_jacobian`.
        derivatives: Shape ``(r, M, P)``: the derivative of the Jacobian along each column of
            ``frozen.spectrum.weight_vectors``. It is kept, not copied.
        test_derivatives: The same for the test Jacobian, shape ``(r, M*, P)``, if `frozen` has one.

    Attributes:
        frozen: The uncorrected forecast, whose spectrum, rates and stability limit this one shares.
        limit_exists: False if the kernel's rank changes near the start, so that the weights keep drifting.
            ``t=math.inf`` then warns, and leaves that drift out.

    >>> frozen = FrozenDynamics.from_jacobian([[1.0]], [0], [0.1], learning_rate=0.5)  # z = w + w^2 / 2
    >>> future = CorrectedDynamics(frozen, frozen.spectrum.weight_vectors.reshape(1, 1, 1))
    >>> frozen.displacement(math.inf), future.displacement(math.inf)
    (array([0.1]), array([0.095]))
    >>> future.reliability()
    <Reliability: weights move 0.1, correction 5% of that, the limit exists>
    """

    def __init__(self, frozen: FrozenDynamics, derivatives: Any, test_derivatives: Any = None) -> None:
        require_frozen(frozen)
        super().__init__(frozen.descent, frozen.train(0), frozen.targets)
        self.frozen, self.spectrum = frozen, frozen.spectrum
        self._set_rates(self.spectrum.eigenvalues)
        self._directions = self.spectrum.require_weight_vectors()
        n_outputs, n_weights = self.descent.n_outputs, len(self._directions)
        self._derivatives = self._checked(derivatives, "derivatives", n_outputs)

        if (frozen.test_jacobian is None) != (test_derivatives is None):
            missing = "test_derivatives is None" if test_derivatives is None else "frozen has no test points"
            raise ValueError(
                f"test_derivatives and the frozen forecast's test_jacobian go together, but {missing}. "
                "Pass both or neither."
            )
        self._test_rows: tuple[Array, Array] | None = None
        if frozen.test_jacobian is not None:
            checked = self._checked(test_derivatives, "test_derivatives", len(frozen.test_jacobian))
            self._test_rows = frozen.test_jacobian, checked

        # A row of corrections holds those of the weights, the training outputs and the test outputs.
        self._weight_columns = slice(n_weights)
        self._train_columns = slice(n_weights, n_weights + n_outputs)
        self._test_columns = slice(n_weights + n_outputs, None)
        self._table: tuple[TimeGrid, Array] | None = None

        with quiet_blas(self._derivatives.size):
            self._limit, self._drift = self._late_form()
        self.limit_exists = not self._drift.any()
        self._floor = float(self._loss(np.array([math.inf]))[0])

    def _checked(self, derivatives: Any, name: str, rows: int) -> Array:
        shape = (self.spectrum.rank, rows, len(self._directions))
        meaning = "the Jacobian's derivative along each column of frozen.spectrum.weight_vectors"
        return np.ascontiguousarray(checks.shaped(derivatives, name, shape, meaning))

    def _at(self, t: Any, evaluate: Callable[[Array], Array]) -> Array:
        if not self.limit_exists and np.isinf(self.descent.times(t)).any():
            warnings.warn(
                "The limit t=inf does not exist: the kernel's rank changes near the starting weights, so "
                "they keep drifting. The result leaves that drift out. Use a finite t, or start from "
                "less symmetric weights.",
                RuntimeWarning,
                stacklevel=3,
            )
        return super()._at(t, evaluate)

    def working_entries(self, times: Array) -> int:
        early = times[times < self._settling_time]
        horizon = self._next_horizon(float(early.max())) if len(early) else None
        if horizon is None:
            return 0
        grid = TimeGrid(self.descent, self.spectrum.eigenvalues[0], horizon)
        return _TABLE_COPIES * len(grid.times) * len(self._limit)

    def _bias_curve(self, errors: Array, shares: Array) -> Curve:
        return self.frozen._bias_curve(errors, shares)

    def _residuals(self, times: Array) -> Array:
        return self.frozen.residuals(times) + self._corrections(times, self._train_columns)

    def _test(self, times: Array) -> Array:
        return self.frozen.test(times) + self._corrections(times, self._test_columns)

    def _displacement(self, times: Array) -> Array:
        return self.frozen.displacement(times) + self._corrections(times, self._weight_columns)

    def _reliability(self, times: Array) -> Reliability:
        step = self.frozen.reliability(times[0]).step
        correction = float(np.linalg.norm(self._corrections(times, self._weight_columns)))
        ratio = correction / step if step else math.inf if correction else 0.0
        return Reliability(step, ratio, self.limit_exists)

    def _corrections(self, times: Array, columns: slice) -> Array:
        """Return these columns of the corrections: from the late form once settled, else from the table."""
        is_late = times >= self._settling_time
        corrections = np.empty((len(times), len(self._limit[columns])))
        late = times[is_late, None]
        corrections[is_late] = (
            self._limit[columns] + np.where(late < math.inf, late, 0) * self._drift[columns]
        )
        if len(late) < len(times):
            early = times[~is_late]
            grid, samples = self._table_until(float(early.max()))
            corrections[~is_late] = grid.interpolate(samples[:, columns], early)
        return corrections

    @property
    def _settling_time(self) -> float:
        if not self.spectrum.rank:
            return 0.0
        # Even modes that one step removes take a few more to pass on their correction.
        delay = 0 if self.descent.flow else 3
        return delay + _SETTLING_EFOLDS / self.slowest_rate if self.slowest_rate else math.inf

    def _next_horizon(self, time: float) -> float | None:
        """Return how far a new table must go to cover `time`, or None if the present one does."""
        if self._table is None:
            return time
        reached = self._table[0].horizon
        # Overshoot, so that a loop over growing times rebuilds it rarely.
        return None if reached >= time else max(time, min(256 * reached, self._settling_time))

    def _table_until(self, time: float) -> tuple[TimeGrid, Array]:
        if (horizon := self._next_horizon(time)) is not None:
            grid = TimeGrid(self.descent, self.spectrum.eigenvalues[0], horizon)
            with quiet_blas(len(grid.times) * self._derivatives.size):
                self._table = grid, self._sample(grid)
        assert self._table is not None
        return self._table

    def _sample(self, grid: TimeGrid) -> Array:
        """Return the corrections at the grid's times: ``b`` is driven by ``J^T H[a, a] / 2 + H[a]^T eps``."""
        frozen, modes, directions = self.frozen, self.spectrum.output_vectors, self._directions
        coordinates = frozen._coordinates(grid.times, grid.odd)
        residuals = frozen._remaining_residuals(grid.times, grid.odd) @ modes.T + frozen.unreachable_residuals
        steps = coordinates @ directions.T

        bends, pulls = np.empty_like(residuals), np.empty_like(steps)
        for rows, changes in _jacobian_changes(self._derivatives, coordinates):
            bends[rows] = _bends(changes, steps[rows])
            pulls[rows] = (residuals[rows, None] @ changes)[:, 0]

        forces = bends @ modes * self.spectrum.singular_values + pulls @ directions
        along = grid.respond(self.spectrum.eigenvalues, forces[:, :, None])[:, :, 0]
        across = np.zeros_like(steps)
        if self.spectrum.rank < len(directions):
            across = grid.respond(np.zeros(1), self._across(pulls)[:, None])[:, 0]
        return self._rows(coordinates, bends, along, across)

    def _late_form(self) -> tuple[Array, Array]:
        """Return two rows of corrections: once every mode has settled, they are ``limit + t drift``."""
        frozen, spectrum, directions = self.frozen, self.spectrum, self._directions
        modes, values, eigenvalues = spectrum.output_vectors, spectrum.singular_values, spectrum.eigenvalues
        coordinates, leftover = frozen.final_coordinates[None], frozen.unreachable_residuals
        ((_, changes),) = _jacobian_changes(self._derivatives, coordinates)
        bends, pulls = _bends(changes, coordinates @ directions.T), leftover @ changes
        along = -(bends @ modes / values + pulls @ directions / eigenvalues)

        # Row j is eta sum_k c_j(k) eps(k), without the term that grows with the number of steps.
        history = (AlgorithmProjectors(frozen).z_a_eigenvalues.T * frozen.mode_residuals) @ modes.T
        history = coordinates.T * (eigenvalues[:, None] * history - leftover / eigenvalues[:, None])
        across = -self._across(history.reshape(1, -1) @ self._derivatives.reshape(-1, len(directions)))
        limit = self._rows(coordinates, bends, along, across)[0]

        push = self._across(pulls)
        rounding = rounding_floor(changes.shape[1:]) * np.linalg.norm(coordinates) * values.max(initial=0)
        noise = _DRIFT_TOLERANCE * np.linalg.norm(changes) + rounding
        if np.linalg.norm(push) <= noise * np.linalg.norm(self._initial_residuals):
            return limit, np.zeros_like(limit)
        return limit, self._rows(0 * coordinates, 0 * bends, 0 * along, -self.descent.step_size * push)[0]

    def _across(self, vectors: Array) -> Array:
        """Return the part of each row that the training Jacobian does not see."""
        if self.spectrum.rank == len(self._directions):
            return np.zeros_like(vectors)
        return vectors - vectors @ self._directions @ self._directions.T

    def _rows(self, coordinates: Array, bends: Array, along: Array, across: Array) -> Array:
        """Return rows of corrections, given ``b`` along the modes and across them."""
        weights = along @ self._directions.T + across
        parts = [weights, bends + (along * self.spectrum.singular_values) @ self.spectrum.output_vectors.T]
        if self._test_rows is not None:
            jacobian, derivatives = self._test_rows
            parts.append(weights @ jacobian.T)
            for rows, changes in _jacobian_changes(derivatives, coordinates):
                parts[-1][rows] += _bends(changes, coordinates[rows] @ self._directions.T)
        return np.concatenate(parts, axis=1)


def _jacobian_changes(derivatives: Array, coordinates: Array) -> Iterator[tuple[slice, Array]]:
    """Yield ``H[a]`` for blocks of rows of `coordinates`. A block is small, or no larger than the input."""
    rank, n_outputs, n_weights = derivatives.shape
    flat = derivatives.reshape(rank, n_outputs * n_weights)
    for rows in slices(len(coordinates), max(_ENTRIES_PER_BLOCK // flat.shape[1], min(rank, 32))):
        yield rows, (coordinates[rows] @ flat).reshape(-1, n_outputs, n_weights)


def _bends(changes: Array, steps: Array) -> Array:
    """Return ``H[a, a] / 2`` from ``H[a]`` and ``a``, for each row."""
    return (changes @ steps[:, :, None])[:, :, 0] / 2
