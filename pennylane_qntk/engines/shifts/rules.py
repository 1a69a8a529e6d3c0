"""Exact rules that give a derivative from values at moved parameters."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.parameters import trains, varies

# Terms (coefficient, multiplier, shift): df/dp is the sum of coefficient * f(multiplier * p + shift).
Rule = Sequence[tuple[float, float, float]]
# One evaluation: the (parameter, multiplier, shift) of each parameter that moves.
Move = tuple[tuple[int, float, float], ...]

_HALF, _PROJECTOR, _CONTROLLED = (-0.5, 0.5), (0.0, 1.0), (-0.5, 0.0, 0.5)
# The eigenvalues of each parameter's generator, for gates that have several or may be too wide to ask.
_SPECTRA = {
    qp.RX: [_HALF],
    qp.RY: [_HALF],
    qp.RZ: [_HALF],
    qp.MultiRZ: [_HALF],
    qp.PauliRot: [_HALF],
    qp.GlobalPhase: [(-1.0,)],
    qp.Rot: [_HALF] * 3,
    qp.CRot: [_CONTROLLED] * 3,
    qp.U2: [_PROJECTOR] * 2,
    qp.U3: [_HALF, _PROJECTOR, _PROJECTOR],
}
_LINEAR_CHANNELS = (qp.BitFlip, qp.PhaseFlip, qp.DepolarizingChannel, qp.PauliError)
_MAX_GENERATOR_WIRES = 6

# Outcomes are at most quadratic in the initial amplitudes, so a central difference is exact.
AMPLITUDE_RULE: Rule = [(2.0, 1.0, 0.25), (-2.0, 1.0, -0.25)]


def runs_as_written(op: Any) -> bool:
    """Whether a device gets `op` itself. Decomposing more than needed would change the device's noise."""
    if not varies(op):
        return True
    if isinstance(op, qp.ops.Conditional):
        return _spectra(op.base) is not None
    if isinstance(op, qp.operation.Channel):
        if trains(op) and not isinstance(op, _LINEAR_CHANNELS):
            names = ", ".join(channel.__name__ for channel in _LINEAR_CHANNELS)
            raise Refused(f"A trained {op.name} has no exact shift rule. Fix its strength, or use {names}.")
        return True
    return _spectra(op) is not None or (isinstance(op, qp.QubitUnitary) and not trains(op))


def rules(op: Any, amplitudes: bool, defers: bool = False) -> list[Rule]:
    """Return the first-derivative rule of each parameter of `op`, for `amplitudes` or for expectations.

    A device that `defers` measurements runs a conditional gate as a controlled one, with noise inside it.
    """
    if isinstance(op, _LINEAR_CHANNELS):
        return [[(1.0, 0.0, 1.0), (-1.0, 0.0, 0.0)]]
    spectra = _spectra(op.base if isinstance(op, qp.ops.Conditional) else op)
    if defers and isinstance(op, qp.ops.Conditional):
        spectra = [(*spectrum, 0.0) for spectrum in spectra or ()]
    return [_rule(spectrum, amplitudes) for spectrum in spectra or ()]


def _spectra(op: Any) -> list[tuple[float, ...]] | None:
    """Return the eigenvalues of each parameter's generator, or None if `op` must be decomposed."""
    if type(op) in _SPECTRA:
        return _SPECTRA[type(op)]  # type: ignore[return-value]
    base = op
    while isinstance(base, qp.ops.Controlled | qp.ops.Adjoint):
        base = base.base
    # Templates and users' operators may name a generator that their decomposition does not follow.
    is_plain_gate = not isinstance(base, qp.ops.SymbolicOp | qp.ops.Pow) and (
        type(base).__module__.startswith("pennylane.ops.") or not base.has_decomposition
    )
    if not (is_plain_gate and len(op.data) == 1 and np.ndim(op.data[0]) == 0 and op.has_generator):
        return None
    if len(op.wires) > _MAX_GENERATOR_WIRES:
        return None
    generator = np.asarray(qp.matrix(op.generator(), wire_order=op.wires), complex)
    return [tuple(np.unique(np.linalg.eigvalsh(generator).round(13)).tolist())]


@functools.cache
def _rule(spectrum: tuple[float, ...], amplitudes: bool) -> Rule:
    # An amplitude oscillates with the generator's eigenvalues, an expectation with their differences.
    gaps = spectrum if amplitudes else [a - b for a, b in itertools.combinations(spectrum, 2)]
    frequencies = tuple(sorted({round(abs(gap), 13) for gap in gaps} - {0}))
    if not frequencies:
        return []
    return [(float(c), 1.0, float(shift)) for c, shift in qp.gradients.generate_shift_rule(frequencies)]


def stencil(parameters: Sequence[int], first_order: Sequence[Rule]) -> dict[Move, float]:
    """Return the coefficient of each evaluation in the derivative by all of `parameters` in turn."""
    coefficients: dict[Move, float] = {}
    for terms in itertools.product(*(first_order[k] for k in parameters)):
        coefficient = 1.0
        moved: dict[int, tuple[float, float]] = {}
        for k, (factor, multiplier, shift) in zip(parameters, terms, strict=True):
            earlier_multiplier, earlier_shift = moved.get(k, (1.0, 0.0))
            moved[k] = (multiplier * earlier_multiplier, multiplier * earlier_shift + shift)
            coefficient *= factor
        move = tuple((k, *change) for k, change in sorted(moved.items()) if change != (1.0, 0.0))
        coefficients[move] = coefficients.get(move, 0.0) + coefficient
    return {move: coefficient for move, coefficient in coefficients.items() if coefficient}
