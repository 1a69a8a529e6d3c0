"""The rules by which a model's derivatives differentiate into each other, for any autodiff library.

A derivative is named by its `vectors`: cotangents ``c`` or None, and then any directions ``v``.

=================  =============  =====================
vectors            result         shape for each sample
=================  =============  =====================
``None``           ``z``          outputs
``c``              ``c J``        variables
``None, v``        ``J v``        outputs
``c, v``           ``c H[v]``     variables
``None, v, w``     ``H[v, w]``    outputs
=================  =============  =====================

Each is the scalar ``c . D z[v, ...]`` with one place left open, so its derivatives are in the table too.
PennyLane's own boundary for device derivatives hands torch constants instead, so that a second backward
pass leaves out the circuit's curvature without a word.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pennylane_qntk.inputs.data import Data
from pennylane_qntk.models.model import Model
from pennylane_qntk.support.arrays import Array

# In place of the index of a vector: the features and weights at which the derivative is taken.
POINT = -1
HIGHEST_ORDER = 2


def order(vectors: Sequence[Any]) -> int:
    """Return how often the model is differentiated."""
    return len(vectors) - (vectors[0] is None)


def pull_back(vectors: Sequence[Any], operand: int, incoming: Any) -> list[Any]:
    """Return the vectors of the VJP in one `operand`: `incoming` fills the open place, and that one opens."""
    filled = [incoming, *vectors[1:]] if vectors[0] is None else [*vectors, incoming]
    if operand == POINT:
        return filled
    return [*filled[:operand], *[None] * (operand == 0), *filled[operand + 1 :]]


def push_forward(vectors: Sequence[Any], operand: int, move: Any) -> list[Any]:
    """Return the vectors of the JVP when one `operand` changes by `move`."""
    return [*vectors, move] if operand == POINT else [*vectors[:operand], move, *vectors[operand + 1 :]]


class Rows:
    """A model on one batch, with a row for each sample in every argument and result.

    Further rows repeat the batch, which is all that ``vmap`` needs. The variables of a row are its
    `features`, of which there are none unless a subclass takes them as an argument, and then its weights.

    Attributes:
        refusal: The error for a third derivative.
        follows_features: Whether an autodiff has asked for derivatives in the features.
    """

    features, follows_features = 0, False

    def __init__(self, model: Model, data: Data, refusal: str) -> None:
        self.model, self.data, self.refusal = model, data, refusal

    def notice(self, features: Any) -> None:
        """See the features as an autodiff unwraps them, which may show that they need a gradient."""

    def point(self, features: Any, weights: Array, rows: int) -> tuple[Data, int]:
        """Return the data for so many `rows`, and how many leading variables the model leaves out."""
        repeats = rows // self.data.samples
        return self.data._replace(rows=np.tile(self.data.rows, (repeats, 1))) if repeats > 1 else self.data, 0

    def derivative(self, features: Any, weights: Array, rows: int, vectors: Sequence[Array | None]) -> Array:
        """Return the derivative that `vectors` name. `weights` has one axis if all `rows` share them.

        A row whose vectors have overflowed gives NaN, which a loss scaler expects, and not an error.
        """
        if order(vectors) > HIGHEST_ORDER:
            raise NotImplementedError(self.refusal)
        spoilt = [~np.isfinite(v).all(axis=1) for v in vectors if v is not None and not np.isfinite(v).all()]
        if spoilt:
            cleaned = [v if v is None else np.where(np.isfinite(v), v, 0) for v in vectors]
            result = self.derivative(features, weights, rows, cleaned)
            result[np.any(spoilt, axis=0)] = np.nan
            return result
        data, skipped = self.point(features, weights, rows)
        model, cotangents = self.model, vectors[0]
        directions = [v[None, :, skipped:] for v in vectors[1:]]  # type: ignore[index]
        if cotangents is not None:
            if directions:
                gradients = model.hessian_along(data, weights, directions[0], cotangents)[0]
            else:
                gradients = model.gradients(data, weights, cotangents)
            return np.hstack([np.zeros((rows, skipped)), gradients]) if skipped else gradients
        if not directions:
            return model.outputs(data, weights).reshape(rows, -1)
        if len(directions) == 1:
            return model.tangents(data, weights, directions[0]).reshape(rows, -1)
        along = model.hessian_along(data, weights, directions[0])[0]
        return np.vecdot(along.reshape(rows, -1, along.shape[-1]), directions[1].swapaxes(0, 1))
