"""Groups a circuit's measurements into bases, and says how bit strings add to each outcome."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.readout import Repeated
from pennylane_qntk.support.arrays import Array


class Parity(NamedTuple):
    """Adds ``weight * (-1) ** (sum of these bits)`` to an outcome."""

    outcome: int
    positions: list[int]
    weight: float


class Lookup(NamedTuple):
    """Adds ``values[k]`` to `outcome`, where ``k`` is the number that the bits at `positions` spell.

    If `values` is None it measures probabilities: each shot counts towards outcome ``outcome + k``.
    """

    outcome: int
    positions: list[int]
    values: Array | None


class Basis(NamedTuple):
    """The `rotations` before `wires` (or `mid_circuit` values) are read, and what their bits add up to."""

    rotations: list[Any]
    wires: list[Hashable]
    terms: list[Parity | Lookup]
    mid_circuit: Any = None


def measurement_bases(measurements: Sequence[Any], sizes: Sequence[int]) -> tuple[list[Basis], Array]:
    """Return the bases, and the constant part of each outcome. `sizes` counts each measurement's outcomes."""
    constants = np.zeros(sum(sizes))
    placed = list(zip(measurements, np.cumsum([0, *sizes]).tolist(), strict=False))
    first = [pair for pair in placed if not isinstance(pair[0], Repeated)]
    repeated = [pair for pair in placed if isinstance(pair[0], Repeated)]
    return _bases(first, constants) + _bases(repeated, constants), constants


def _bases(placed: Sequence[tuple[Any, int]], constants: Array) -> list[Basis]:
    """Return the bases of measurements, each given with its first outcome, and add to `constants`."""
    bases: list[Basis] = []
    # A Pauli word, its outcome, and its weight unless it stands for probabilities.
    shareable: list[tuple[Any, int, float | None]] = []
    for measurement, outcome in placed:
        if isinstance(measurement, qp.measurements.ExpectationMP):
            for weight, term in _summands(measurement.obs):
                if not isinstance(term, qp.pauli.PauliWord):
                    bases.append(_eigenbasis(term, outcome, weight * np.real(term.eigvals())))
                elif term:
                    shareable.append((term, outcome, weight))
                else:
                    constants[outcome] += weight
        elif measurement.mv is not None:
            bits = measurement.mv if isinstance(measurement.mv, list) else measurement.mv.measurements
            lookup = Lookup(outcome, list(range(len(bits))), None)
            bases.append(Basis([], list(range(len(bits))), [lookup], measurement.mv))
        elif measurement.obs is not None:
            bases.append(_eigenbasis(measurement.obs, outcome, None))
        else:
            shareable.append((qp.pauli.PauliWord(dict.fromkeys(measurement.wires, "Z")), outcome, None))
    words = [word.operation() for word, _, _ in shareable]
    groups = qp.pauli.compute_partition_indices(words) if len(words) > 1 else [[0]] * len(words)
    return [_shared_basis([shareable[k] for k in group]) for group in groups] + bases


def _summands(observable: Any) -> list[tuple[float, Any]]:
    if observable.pauli_rep is not None:
        return [(float(np.real(weight)), word) for word, weight in observable.pauli_rep.items()]
    if isinstance(observable, qp.ops.Sum):
        return [pair for operand in observable.operands for pair in _summands(operand)]
    if isinstance(observable, qp.ops.SProd):
        scalar = float(np.real(observable.scalar))
        return [(scalar * weight, term) for weight, term in _summands(observable.base)]
    if not observable.has_diagonalizing_gates:
        raise Refused(f"{observable.name} cannot be measured with shots. Write it as a sum of Pauli words.")
    return [(1.0, observable)]


def _eigenbasis(observable: Any, outcome: int, values: Array | None) -> Basis:
    lookup = Lookup(outcome, list(range(len(observable.wires))), values)
    return Basis(list(observable.diagonalizing_gates()), list(observable.wires), [lookup])


def _shared_basis(members: Sequence[tuple[Any, int, float | None]]) -> Basis:
    letters = {wire: letter for word, _, _ in members for wire, letter in word.items()}
    places = {wire: position for position, wire in enumerate(letters)}
    paulis = [getattr(qp, letter)(wire) for wire, letter in letters.items()]
    terms: list[Parity | Lookup] = []
    for word, outcome, weight in members:
        bits = [places[wire] for wire in word]
        terms.append(Lookup(outcome, bits, None) if weight is None else Parity(outcome, bits, weight))
    return Basis([gate for pauli in paulis for gate in pauli.diagonalizing_gates()], list(letters), terms)
