"""The functions that torch and JAX have in common, on traced arrays."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

Rules = dict[str, Callable[..., Any]]


def from_numpy(*names: str) -> Rules:
    """Return the functions that have these names in NumPy too."""
    return {name: getattr(np, name) for name in names}


# By the name that each has both in ATen and in a jaxpr.
ELEMENTWISE: Rules = {
    **from_numpy("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    **from_numpy("asinh", "acosh", "atanh", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "pow"),
    **from_numpy("floor", "ceil", "sign"),
    "neg": operator.neg,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": special.erf,
    "complex": lambda real, imag: real + 1j * imag,
}
COMPARISONS: Rules = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


def relu(x: Any) -> Any:
    return np.clip(x, 0, None)  # like both libraries, this gives zero no slope


def leaky_relu(x: Any, slope: float = 0.01) -> Any:
    return relu(x) + slope * (x - relu(x))


def elu(x: Any, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    return scale * (relu(x) + alpha * np.expm1(input_scale * (x - relu(x))))


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + special.erf(x / math.sqrt(2))) / 2


def softplus(x: Any, beta: float = 1.0, threshold: float = math.inf) -> Any:
    smooth = np.logaddexp(beta * x, 0.0) / beta
    return np.where(beta * x > threshold, x, smooth) if threshold < math.inf else smooth


def log_sum_exp(x: Any, axis: Any, keepdims: bool = False) -> Any:
    largest = np.max(x, axis, keepdims=True)
    total = largest + np.log(np.sum(np.exp(x - largest), axis, keepdims=True))
    return total if keepdims else np.squeeze(total, axis)


def log_softmax(x: Any, axis: int) -> Any:
    return x - log_sum_exp(x, axis, keepdims=True)
