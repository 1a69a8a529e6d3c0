"""Derivatives of a function of NumPy arrays from plain runs alone, where no autodiff can follow it."""

import functools
from collections.abc import Callable

import numpy as np

from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.support.arrays import Array

# The longest comes first, since rounding errors grow as the step shrinks.
_STEPS = (2.0**-7, 2.0**-11, 2.0**-15)
# Two estimates of fourth order that agree this well give one of sixth order that is good to about 1e-10.
_AGREEMENT = 1e-8


def derivatives(function: Callable[[Array], Array], point: Array, order: int) -> list[Array]:
    """Return the derivatives of a vector function up to `order`, the zeroth excepted."""
    tensors = []
    for _ in range(order):
        function = functools.partial(_jacobian, function)
        tensors.append(function(point))
    return tensors


def _jacobian(function: Callable[[Array], Array], point: Array) -> Array:
    return np.stack([_slope(function, point, unit) for unit in np.eye(len(point))], axis=-1)


def _slope(function: Callable[[Array], Array], point: Array, unit: Array) -> Array:
    """Extrapolate central differences to a step of zero. A kink nearby calls for shorter steps."""
    for longest in _STEPS:
        try:
            second_order = [
                (function(point + step * unit) - function(point - step * unit)) / (2 * step)
                for step in (longest, longest / 2, longest / 4)
            ]
        except Untraceable:
            continue
        coarse, fine = ((4 * second_order[k + 1] - second_order[k]) / 3 for k in (0, 1))
        if np.all(abs(fine - coarse) <= _AGREEMENT * (1 + abs(fine))):
            return (16 * fine - coarse) / 15
    raise Untraceable("its gates jump or bend sharply at these weights. Move the weights slightly")
