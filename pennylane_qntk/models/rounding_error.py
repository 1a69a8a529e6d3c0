"""Tells the derivatives of a model from rounding error, whatever the units of its outputs and weights."""

import numpy as np

from pennylane_qntk.models.model import Model
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.theory.spectrum import rounding_floor

# A column this much shorter than the longest may be the rounding error of a weight with a large factor.
_DOUBTFUL_COLUMN = 1e-8
# A trial step changes the outputs by this fraction: far above their rounding, and far below their curvature.
_TRIAL_CHANGE = 1e-9
_LONGEST_TRIAL = 1e-3
_TRIAL_TOLERANCE = 0.1


class RoundingError:
    """The rounding error of one Jacobian. Where its size leaves doubt, real outputs settle it.

    Attributes:
        floor: The largest singular value that rounding alone gives.
    """

    def __init__(self, model: Model, outputs: Array, jacobian: Array, targets: Array | None) -> None:
        self._model, self._jacobian = model, jacobian
        self._outputs = outputs.reshape(model.data.samples, -1)
        self._peaks = np.maximum(jacobian.max(axis=0), -jacobian.min(axis=0))
        # Outputs may all be near zero by symmetry. Slopes and targets then show their unit, but count for no
        # more than an expectation value can be: they may be large for reasons of their own.
        hint = max(self._peaks.max(), 0 if targets is None else np.abs(targets).max())
        self._unit = float(max(np.abs(outputs).max(), min(hint, 1)))
        per_unit = rounding_floor(jacobian.shape)
        self.floor = self._unit * per_unit
        if self.floor < self._peaks.max() <= per_unit and model.is_exact:
            # Either the units are tiny, or every number here is the rounding error of one of order one.
            signs = np.sign(jacobian[np.abs(jacobian).max(axis=1).argmax()])
            if not self._is_real(np.where(signs, signs, 1)):
                self.floor = per_unit

    def idle_columns(self, cut: float, longest: float) -> Array:
        """Return which columns are no longer than `cut`, or rounding error. None is longer than `longest`."""
        lengths = np.sqrt(np.einsum("ap,ap->p", self._jacobian, self._jacobian))
        is_idle = lengths <= min(cut, longest)
        if self._model.is_exact:
            is_doubtful = lengths <= min(_DOUBTFUL_COLUMN * lengths.max(), longest)
            for column in np.flatnonzero(is_doubtful & ~is_idle):
                is_idle[column] = not self._is_real(np.eye(1, len(lengths), int(column))[0])
        return is_idle

    def _is_real(self, direction: Array) -> bool:
        """Whether a short step along `direction` moves the most sensitive output as the Jacobian says."""
        model, slopes = self._model, np.einsum("ap,p->a", self._jacobian, direction)
        row = int(np.abs(slopes).argmax())
        sample, output = divmod(row, self._outputs.shape[1])
        step = min(_TRIAL_CHANGE * self._unit / abs(slopes[row]), _LONGEST_TRIAL)
        weights = model.weights + step * direction
        data = model.data.take(slice(sample, sample + 1))
        change = model.outputs(data, weights)[output] - self._outputs[sample, output]
        expected = self._jacobian[row] @ (weights - model.weights)
        return bool(abs(change - expected) < _TRIAL_TOLERANCE * abs(expected))
