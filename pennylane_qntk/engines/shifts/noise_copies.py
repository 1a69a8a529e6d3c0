"""The copies in which a result passes through the chain rule, so that its shot noise can be read from them.

The first copy holds the measured frequencies. The next ones add random draws of their noise. The last fifth
subtract the first few of those draws again, which separates the part of an error that is linear in the noise
from the part that is quadratic.
"""

from typing import NamedTuple

import numpy as np

from pennylane_qntk.support.arrays import Array

_DRAWS_PER_MIRROR = 4


class ShotNoise(NamedTuple):
    """Random errors of ``z`` and ``J``, shapes ``(R, M)`` and ``(R, M, P)``.

    The products of any two entries, summed with `shares`, are an unbiased estimate of their covariance. Rows
    with a positive share are draws of the noise. The others take out what those hold in excess where an
    output is a product of measured values.
    """

    outputs: Array
    jacobian: Array
    shares: Array

    @property
    def jacobian_draws(self) -> Array:
        return self.jacobian[: np.count_nonzero(self.shares > 0)]


def copies_for(draws: int) -> int:
    """Count the copies that give this many draws."""
    return 1 + draws + draws // _DRAWS_PER_MIRROR


def standard_noise(copies: int, size: int, random: np.random.Generator) -> Array:
    """Return standard normal numbers for each copy, shape ``(copies, size)``."""
    mirrors = _mirrors(copies)
    noise = np.zeros((copies, size))
    random.standard_normal(out=noise[1 : copies - mirrors])
    noise[copies - mirrors :] = -noise[1 : 1 + mirrors]
    return noise


def separate_noise(outputs: Array, jacobians: Array) -> tuple[Array, Array, ShotNoise]:
    """Return ``z``, ``J`` and their noise from their copies along the first axis, which are overwritten.

    A product of independent values with variances ``u`` and ``v`` has the variance ``a^2 v + b^2 u + u v``.
    Draws about the measured ``a`` and ``b`` overstate that by ``2 u v``: twice the mean square of the
    quadratic part.
    """
    mirrors = _mirrors(len(outputs))
    draws = len(outputs) - 1 - mirrors
    for copies in (outputs, jacobians):
        copies[1:] -= copies[0]
        copies[1 + draws :] += copies[1 : 1 + mirrors]
        copies[1 + draws :] /= 2
    shares = np.repeat([1 / draws, -2 / max(mirrors, 1)], [draws, mirrors])
    return outputs[0].copy(), jacobians[0].copy(), ShotNoise(outputs[1:], jacobians[1:], shares)


def _mirrors(copies: int) -> int:
    return (copies - 1) // (_DRAWS_PER_MIRROR + 1)
