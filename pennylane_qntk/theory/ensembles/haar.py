"""Mean kernel and meta-kernel of fully scrambling circuits (Zhang et al., arXiv:2311.18144)."""

from typing import Any

import numpy as np

from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.checks import whole_number


def haar_kernel(observable: Any, *, qubits: int, rotations: int) -> float:
    """Return the mean of ``K[a, a]`` for Pauli rotations that lie between independent Haar unitaries.

    With ``L`` rotations, ``d = 2^qubits`` and ``t_k = tr O^k`` it is
    ``L (d t2 - t1^2) / (2 (d - 1) (d + 1)^2)``.

    Args:
        observable: A PennyLane operator, a Hermitian matrix or all its eigenvalues, on some or all qubits.
        qubits: The number of qubits in the circuit.
        rotations: The number of gates ``exp(-i theta P / 2)``, each with a weight of its own.

    >>> round(pq.theory.haar_kernel(qp.Z(0), qubits=2, rotations=75), 10)
    8.0
    """
    deviations, x = _deviations(observable, qubits)
    count = whole_number(rotations, "rotations")
    return count * float(np.mean(deviations**2)) * x / (2 * (1 - x) * (1 + x) ** 2)


def haar_meta_kernel(observable: Any, *, qubits: int, rotations: int) -> float:
    """Return the mean of ``mu[a, a, a]`` for the circuits and arguments of `haar_kernel`.

    It is ``L (L - 1) d (d^2 t3 - 3 d t2 t1 + 2 t1^3) / (8 (d - 1)^2 (d + 1)^3 (d + 2))``, and so zero for
    an observable with a symmetric spectrum, such as a Pauli word.

    >>> pq.theory.haar_meta_kernel(qp.Z(0), qubits=2, rotations=75)
    0.0
    """
    deviations, x = _deviations(observable, qubits)
    count = whole_number(rotations, "rotations")
    size = x**2 / (8 * (1 - x) ** 2 * (1 + x) ** 3 * (1 + 2 * x))
    return count * (count - 1) * float(np.mean(deviations**3)) * size


def _deviations(observable: Any, qubits: int) -> tuple[Array, float]:
    """Return the eigenvalues less their mean, which idle qubits only repeat, and ``1 / d``."""
    qubits = whole_number(qubits, "qubits")
    given = observable.eigvals() if hasattr(observable, "eigvals") else observable
    values = finite_array(given, "observable", allow_complex=True)
    size = len(values) if values.ndim else 0
    if values.shape not in {(size,), (size, size)} or size.bit_count() != 1 or size > 2**qubits:
        raise ValueError(
            f"observable has shape {values.shape}, which fits no operator on up to qubits={qubits}. "
            "Pass a square matrix or every eigenvalue, repeated ones too."
        )
    if np.abs(values - values.conj().T).max() > 1e-6 * np.abs(values).max():
        raise ValueError("observable is not Hermitian. Pass the operator whose expectation is measured.")
    values = np.linalg.eigvalsh(values) if values.ndim == 2 else values.real
    return values - values.mean(), 0.5**qubits
