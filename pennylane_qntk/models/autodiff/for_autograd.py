"""A model as one operation of autograd, which ``qp.grad`` uses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.extend import defvjp_argnum, primitive

from pennylane_qntk.models.autodiff.rules import Rows, pull_back


@primitive
def _derivative(rows: Rows, weights: Any, *vectors: Any) -> Any:
    arrays = [v if v is None else np.asarray(v, np.float64) for v in vectors]
    return rows.derivative(None, np.asarray(weights, np.float64), len(weights), arrays)


def _vjp(position: int, _: Any, arguments: Sequence[Any], __: Any) -> Callable[[Any], Any]:
    rows, weights, *vectors = arguments  # so the weights are operand -1, the point
    return lambda incoming: _derivative(rows, weights, *pull_back(vectors, position - 2, incoming))


defvjp_argnum(_derivative, _vjp)


def outputs(rows: Rows, weights: Any) -> Any:
    """Return the outputs at a row of `weights` for each sample."""
    return _derivative(rows, weights, None)
