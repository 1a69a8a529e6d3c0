"""Driven modes at any time, from samples whose number grows only with the logarithm of that time.

Every quantity of the corrected forecast is built from decaying exponentials. Whatever their rates, one
polynomial of degree 20 fits such a function to rounding error between ``T`` and ``2T``. So time is cut into
panels that double in length, and each is solved by collocation at Chebyshev nodes. Unlike the closed form,
this divides by no difference of eigenvalues, so tiny, equal and resonant ones lose no digits.

A mode that overshoots changes sign at every step, so even and odd steps get a polynomial each. The first
steps are too few to sample, and are all taken.
"""

import functools

import numpy as np

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.theory.dynamics.descent import Descent

_DEGREE = 20
_FIRST_STEPS = 128

_NODES = np.sin(np.linspace(0, np.pi / 2, _DEGREE + 1)) ** 2
_BARYCENTRIC_WEIGHTS = (-1.0) ** np.arange(_DEGREE + 1) * np.r_[0.5, np.ones(_DEGREE - 1), 0.5]


class TimeGrid:
    """Sample times from zero to at least `horizon`, for modes of curvature up to `steepest`.

    Attributes:
        times: The ``S`` sample times. Most lie between whole steps.
        odd: Whether each sample continues the odd steps, shape ``(S,)``.
        horizon: The last time that `interpolate` reaches.
    """

    def __init__(self, descent: Descent, steepest: float, horizon: float) -> None:
        self._descent = descent
        first_edge = 2 / (descent.step_size * steepest) if descent.flow else float(_FIRST_STEPS)
        edges = [0.0, first_edge] if descent.flow else [first_edge]
        while edges[-1] < horizon:
            edges.append(2 * edges[-1])
        self.horizon = edges[-1]
        self._starts, self._lengths = np.array(edges[:-1]), np.diff(edges)
        self._n_first, self._n_parities = (0, 1) if descent.flow else (_FIRST_STEPS + 1, 2)

        nodes = self._starts[:, None, None] + self._lengths[:, None, None] * _NODES
        first, parities = np.arange(self._n_first), np.arange(self._n_parities)[:, None]
        self.times = np.concatenate([first, (nodes + parities).ravel()])
        self.odd = np.concatenate([first % 2, (np.zeros(nodes.shape) + parities).ravel()]) == 1

    def respond(self, curvatures: Array, forces: Array) -> Array:
        """Return the samples of ``y``, which starts at zero and takes steps ``-eta (curvature y + force)``.

        `forces` and the result have shape ``(S, modes, n)``: each curvature drives ``n`` independent values.
        """
        pushes = -self._descent.step_size * forces
        response = np.zeros_like(pushes)
        first, panels = self._split(response)
        first_pushes, panel_pushes = self._split(pushes)
        if self._descent.flow:
            rates = self._descent.decay_rates(curvatures)
            panels[:, 0] = self._collocate(rates, panel_pushes[:, 0], np.zeros(forces.shape[1:]), stride=0)
            return response

        # A scan by doubling: after each pass, every row sums twice as many of the pushes before it.
        first[1:] = first_pushes[:-1]
        spans = 2 ** np.arange(_FIRST_STEPS.bit_length() - 1)
        factors = self._descent.remaining(curvatures, spans)[..., None]
        for span, factor in zip(spans, factors, strict=True):
            first[span:] += factor * first[:-span]

        if len(panels):
            rho, even, odd = factors[0], panel_pushes[:, 0], panel_pushes[:, 1]
            rates = self._descent.progress(curvatures, np.array([2.0]))[0] / 2
            panels[:, 0] = self._collocate(rates, (rho * even + odd) / 2, first[-1], stride=2)
            panels[:, 1] = rho * panels[:, 0] + even
        return response

    def interpolate(self, samples: Array, times: Array) -> Array:
        """Return the rows at `times` of a function with these `samples`, shape ``(S, n)``."""
        first, panels = self._split(samples)
        values = np.empty((len(times), samples.shape[1]))
        is_first = times <= self._n_first - 1
        values[is_first] = first[times[is_first].astype(np.intp)]

        rows = np.flatnonzero(~is_first)
        later = times[rows]
        panel = np.searchsorted(self._starts, later, side="right") - 1
        parity = np.zeros_like(panel) if self._descent.flow else (later % 2).astype(np.intp)
        weights = _interpolation_weights((later - parity - self._starts[panel]) / self._lengths[panel])
        piece = panel * self._n_parities + parity
        pieces = panels.reshape(-1, *panels.shape[2:])
        with quiet_blas(weights.size * samples.shape[1]):
            for index in np.flatnonzero(np.bincount(piece)):
                chosen = np.flatnonzero(piece == index)
                values[rows[chosen]] = weights[chosen] @ pieces[index]
        return values

    def _split(self, samples: Array) -> tuple[Array, Array]:
        """Return views of the first steps, and of the rest with axes for panel, parity and node."""
        shape = (len(self._starts), self._n_parities, len(_NODES), *samples.shape[1:])
        return samples[: self._n_first], samples[self._n_first :].reshape(shape)

    def _collocate(self, rates: Array, pushes: Array, start: Array, *, stride: int) -> Array:
        """Solve ``(y(t + stride) - y(t)) / stride + rate y(t) = push(t)``, with a derivative at stride 0."""
        lengths = self._lengths[:, None, None, None]
        slopes = np.array([_difference_matrix(stride / length) for length in self._lengths])[:, None, 1:]
        systems = slopes[..., 1:] + lengths * rates[:, None, None] * np.eye(_DEGREE)
        # Each panel is solved from rest, and in one more column for a unit start, so all go in one batch.
        sides = np.empty((*systems.shape[:-1], pushes.shape[-1] + 1))
        sides[..., :-1] = lengths * pushes[:, 1:].swapaxes(1, 2)
        sides[..., -1] = -slopes[..., 0]
        solutions = np.linalg.solve(systems, sides).swapaxes(1, 2)

        values = np.empty_like(pushes)
        for panel, solution in zip(values, solutions, strict=True):
            panel[0] = start
            panel[1:] = solution[..., :-1] + solution[..., -1:] * start
            start = panel[-1]
        return values


def _interpolation_weights(positions: Array) -> Array:
    """Return the weight of each node in the value at each position in ``[0, 1]``."""
    gaps = positions[:, None] - _NODES
    gaps[np.abs(gaps) < 1e-300] = 1e-300  # on a node, its weight swamps the others
    weights = _BARYCENTRIC_WEIGHTS / gaps
    weights /= np.einsum("tn->t", weights)[:, None]
    return weights


@functools.cache
def _difference_matrix(shift: float) -> Array:
    """Return the map from ``y(x)`` to ``(y(x + shift) - y(x)) / shift``, both at the nodes."""
    identity = np.eye(len(_NODES))
    derivative = _BARYCENTRIC_WEIGHTS / _BARYCENTRIC_WEIGHTS[:, None] / (_NODES[:, None] - _NODES + identity)
    derivative -= identity * derivative.sum(axis=1)
    # Taylor's series ends for a polynomial, and unlike the plain quotient it survives a tiny shift.
    series = identity
    for order in range(_DEGREE, 1, -1):
        series = identity + shift / order * derivative @ series
    return derivative @ series
