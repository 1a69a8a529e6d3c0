"""The feature map and ansatz of Liu et al., gate for gate as in Qiskit's circuit library.

Qiskit's qubit ``i`` is ``wires[i]``.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pennylane as qp
from pennylane.operation import Operation, Operator
from pennylane.wires import Wires

from pennylane_qntk.support.checks import one_of, whole_number

__all__ = ["RealAmplitudes", "ZZFeatureMap"]

_Pairs = list[tuple[int, int]]


def _line(n_wires: int) -> _Pairs:
    return list(itertools.pairwise(range(n_wires)))


def _ring(n_wires: int) -> _Pairs:
    return [(n_wires - 1, 0), *_line(n_wires)] if n_wires > 2 else _line(n_wires)


def _shifted_alternating_ring(n_wires: int, rep: int) -> _Pairs:
    ring = _ring(n_wires)
    shifted = [ring[(position - rep) % len(ring)] for position in range(len(ring))]
    return [(target, control) for control, target in shifted] if rep % 2 else shifted


# The (control, target) positions of one repetition, from the number of wires and the repetition's index.
_ENTANGLEMENTS: dict[str, Callable[[int, int], _Pairs]] = {
    "full": lambda n_wires, _: list(itertools.combinations(range(n_wires), 2)),
    "linear": lambda n_wires, _: _line(n_wires),
    "reverse_linear": lambda n_wires, _: _line(n_wires)[::-1],
    "pairwise": lambda n_wires, _: _line(n_wires)[::2] + _line(n_wires)[1::2],
    "circular": lambda n_wires, _: _ring(n_wires),
    "sca": _shifted_alternating_ring,
}


class ZZFeatureMap(Operation):
    """The second-order Pauli-Z encoding, equal to Qiskit's ``zz_feature_map`` including its global phase.

    Each repetition applies ``Hadamard`` and ``PhaseShift(2 x_i)`` to every wire, and then
    ``PhaseShift(2 (pi - x_i) (pi - x_j))`` between two CNOTs to every entangled pair.

    Args:
        x: One feature for each wire: shape ``(n,)``, or ``(batch, n)`` to broadcast.
        wires: The ``n`` wires.
        reps: The number of repetitions.
        entanglement: ``"full"``, ``"linear"``, ``"reverse_linear"``, ``"pairwise"``, ``"circular"``
            or ``"sca"``.

    >>> gates = ZZFeatureMap([0.1, 0.2], wires=[0, 1], reps=1).decomposition()
    >>> [gate.name for gate in gates]
    ['Hadamard', 'Hadamard', 'PhaseShift', 'PhaseShift', 'CNOT', 'PhaseShift', 'CNOT']
    """

    num_params = 1
    ndim_params = (1,)
    grad_method = None

    def __init__(self, x: Any, wires: Any, reps: int = 2, entanglement: str = "full") -> None:
        x, wires = _stacked(x), _checked_wires(wires)
        shape = tuple(qp.math.shape(x))
        if len(shape) not in (1, 2) or shape[-1] != len(wires):
            raise ValueError(
                f"x has shape {shape}, but ZZFeatureMap on {len(wires)} wires needs ({len(wires)},) or "
                f"(batch, {len(wires)}). Give one feature for each wire."
            )
        one_of(entanglement, "entanglement", tuple(_ENTANGLEMENTS))
        self._hyperparameters = {"reps": whole_number(reps, "reps"), "entanglement": entanglement}
        super().__init__(x, wires=wires)

    @staticmethod
    def compute_decomposition(x: Any, wires: Any, reps: int, entanglement: str) -> list[Operator]:
        """Return the template as ``Hadamard``, ``PhaseShift`` and ``CNOT`` gates."""
        x = _stacked(x)
        is_batch = len(qp.math.shape(x)) == 2
        features = [x[..., i] if is_batch else x[i] for i in range(len(wires))]
        phases = [2.0 * feature for feature in features]
        complements = [math.pi - feature for feature in features]
        gates = []
        for rep in range(reps):
            gates += [qp.Hadamard(wire) for wire in wires]
            gates += [qp.PhaseShift(phase, wire) for phase, wire in zip(phases, wires, strict=True)]
            for i, j in _ENTANGLEMENTS[entanglement](len(wires), rep):
                gates += [
                    qp.CNOT([wires[i], wires[j]]),
                    qp.PhaseShift(2.0 * complements[i] * complements[j], wires[j]),
                    qp.CNOT([wires[i], wires[j]]),
                ]
        return gates

    @staticmethod
    def shape(n_wires: int) -> tuple[int]:
        """Return the shape of one sample."""
        return (whole_number(n_wires, "n_wires"),)


class RealAmplitudes(Operation):
    """Layers of ``RY`` with CNOTs between them, equal to Qiskit's ``real_amplitudes``.

    Args:
        weights: The angles in Qiskit's order, layer by layer: shape ``((reps + 1) n,)`` or
            ``(reps + 1, n)``. A leading batch axis broadcasts; a batch of flat weights needs `reps`.
        wires: The ``n`` wires.
        reps: The number of CNOT layers. By default it follows from the size of `weights`.
        entanglement: A pattern named as in `ZZFeatureMap`.

    >>> RealAmplitudes.shape(reps=3, n_wires=3)
    (12,)
    >>> RealAmplitudes([0.1, 0.2, 0.3, 0.4], wires=[0, 1]).hyperparameters
    {'reps': 1, 'entanglement': 'reverse_linear'}
    """

    num_params = 1
    grad_method = None

    def __init__(
        self, weights: Any, wires: Any, reps: int | None = None, entanglement: str = "reverse_linear"
    ) -> None:
        weights, wires = _stacked(weights), _checked_wires(wires)
        reps = _checked_reps(reps, tuple(qp.math.shape(weights)), len(wires))
        one_of(entanglement, "entanglement", tuple(_ENTANGLEMENTS))
        self._hyperparameters = {"reps": reps, "entanglement": entanglement}
        super().__init__(weights, wires=wires)

    @property
    def ndim_params(self) -> tuple[int]:
        """The number of axes of the weights, without a batch axis."""
        return (2 if _is_layered(self.data[0], self.hyperparameters["reps"], len(self.wires)) else 1,)

    @staticmethod
    def compute_decomposition(weights: Any, wires: Any, reps: int, entanglement: str) -> list[Operator]:
        """Return the template as ``RY`` and ``CNOT`` gates."""
        weights, n_wires = _stacked(weights), len(wires)
        is_layered = _is_layered(weights, reps, n_wires)
        batch_axis = (...,) if len(qp.math.shape(weights)) > 1 + is_layered else ()
        gates = []
        for rep in range(reps + 1):
            for i, wire in enumerate(wires):
                index = (rep, i) if is_layered else (rep * n_wires + i,)
                gates.append(qp.RY(weights[batch_axis + index], wire))
            pairs = _ENTANGLEMENTS[entanglement](n_wires, rep) if rep < reps else []
            gates += [qp.CNOT([wires[i], wires[j]]) for i, j in pairs]
        return gates

    @staticmethod
    def shape(reps: int, n_wires: int) -> tuple[int]:
        """Return the shape of the flat weights."""
        return ((whole_number(reps, "reps", minimum=0) + 1) * whole_number(n_wires, "n_wires"),)


def _stacked(values: Any) -> Any:
    """Return a list as one array, keeping the gradients of its entries. Arrays pass through."""
    if not isinstance(values, list | tuple):
        return values
    entries = [_stacked(entry) for entry in values]
    if entries and qp.math.get_interface(*entries) in ("autograd", "jax", "torch"):
        # Beside torch tensors, a bare Python float would be rounded to single precision.
        return qp.math.stack([np.array(entry) if isinstance(entry, float) else entry for entry in entries])
    return np.array(entries)


def _is_layered(weights: Any, reps: int, n_wires: int) -> bool:
    return tuple(qp.math.shape(weights))[-2:] == (reps + 1, n_wires)


def _checked_wires(wires: Any) -> Wires:
    checked = Wires(wires)
    if not checked:
        raise ValueError(f"wires is {wires!r}. Give at least one wire.")
    return checked


def _checked_reps(reps: int | None, shape: tuple[int, ...], n_wires: int) -> int:
    """Return the number of repetitions, given or inferred, if weights of this shape fit it."""
    if reps is not None:
        layers = whole_number(reps, "reps", minimum=0) + 1
        layouts = ((layers * n_wires,), (layers, n_wires))
        if shape in layouts or shape[1:] in layouts:
            return layers - 1
        raise ValueError(
            f"weights has shape {shape}, but RealAmplitudes with reps={reps} on {n_wires} wires needs "
            f"{layouts[0]} or {layouts[1]}. Change the weights or reps."
        )
    if len(shape) == 1 and shape[0] and shape[0] % n_wires == 0:
        return shape[0] // n_wires - 1
    if len(shape) in (2, 3) and shape[-2] and shape[-1] == n_wires:
        return shape[-2] - 1
    raise ValueError(
        f"weights has shape {shape}, but RealAmplitudes on {n_wires} wires needs ((reps + 1) * {n_wires},) "
        f"or (reps + 1, {n_wires}). Use RealAmplitudes.shape, or pass reps with a batch of flat weights."
    )
