"""A model as one operation of JAX.

JAX transposes a JVP to get a VJP, and cannot transpose a callback. So each order is a whole array of
derivatives here, which serves both modes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pennylane_qntk.models.autodiff.rules import HIGHEST_ORDER, Rows
from pennylane_qntk.support.arrays import Array


def outputs(rows: Rows, weights: Any) -> Any:
    """Return the outputs at a row of `weights` for each sample."""
    return _derivatives(rows, 0)(weights.astype(float))


def _derivatives(rows: Rows, order: int) -> Callable[[Any], Any]:
    """Return the function for all derivatives of this order: shape ``(N, width)`` and `order` times ``P``."""
    if order > HIGHEST_ORDER:
        raise NotImplementedError(rows.refusal)
    model, width = rows.model, rows.model.signature.width

    def on_host(weights: Any) -> Array:
        count = weights.shape[-1]
        flat = np.asarray(weights, np.float64).reshape(-1, count)  # vmap adds leading axes
        data = rows.point(None, flat, len(flat))[0]
        if order < 2:
            result = model.jacobian(data, flat)[1] if order else model.outputs(data, flat)
        else:
            result = np.moveaxis(model.hessian_along(data, flat, np.eye(count)), 0, -1)
        return result.reshape(*weights.shape[:-1], width, *[count] * order).astype(weights.dtype)

    @jax.custom_jvp
    def derivatives(weights: Any) -> Any:
        result = jax.ShapeDtypeStruct((len(weights), width, *weights.shape[1:] * order), weights.dtype)
        return jax.pure_callback(on_host, result, weights, vmap_method="expand_dims")

    @derivatives.defjvp
    def push_forward(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        higher = _derivatives(rows, order + 1)(*primals)
        return derivatives(*primals), jax.numpy.einsum("n...v,nv->n...", higher, *tangents)

    return derivatives
