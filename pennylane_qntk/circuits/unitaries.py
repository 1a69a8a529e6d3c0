"""Turns a trained matrix into rotations, so that every engine can differentiate it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.circuits.gates import Gate, pauli_rotation
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.parameters import peek
from pennylane_qntk.support.arrays import Array


def pauli_components(matrix: Any, wires: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return each Pauli word with the real part of its coefficient in `matrix`."""
    components = []
    for word in pauli_words(wires):
        pauli = word.to_mat(wire_order=wires)
        rows, columns = np.nonzero(pauli)
        trace = sum(matrix[j, i] * complex(pauli[i, j]) for i, j in zip(rows, columns, strict=True))
        components.append((word, qp.math.real(trace) / len(pauli)))
    return components


def pauli_words(wires: Sequence[Any]) -> list[Any]:
    letters = itertools.product("IXYZ", repeat=len(wires))
    return [qp.pauli.PauliWord(dict(zip(wires, word, strict=True))) for word in letters]


def as_rotations(gate: Gate, graph: Graph) -> list[Gate]:
    """Write ``U(w)`` as ``U(w0) exp(B(w))``, exact to second order about the present weights ``w0``.

    ``B`` is the anti-Hermitian part of ``U(w0)^H U(w)``, and a palindrome of half-angle rotations has
    no second-order Trotter error. The program then holds for this sample and these weights only.
    """
    (matrix,), wires = gate.parameters, gate.op.wires
    present = peek(matrix)
    if not is_unitary(peek(matrix, graph.replay([graph.nudged(1e-7, graph.first_variable)])[0]), 1e-9):
        raise Refused(
            f"The trained matrix on wires {list(wires)} does not stay unitary when the weights or the "
            "inputs that need a gradient move. Build it from angles, or use qp.SpecialUnitary."
        )
    graph.pin_leaves(graph.leaves)
    components = pauli_components((1j * present.conj().T) @ matrix, wires)
    half = [pauli_rotation(angle, word) for word, angle in components]
    return [*(Gate(op, op.data) for op in half + half[::-1]), Gate(gate.op, (present,))]


def is_unitary(matrix: Array, tolerance: float) -> bool:
    """Whether the columns are orthonormal."""
    return bool(np.abs(matrix.conj().T @ matrix - np.eye(matrix.shape[1])).max() < tolerance)
