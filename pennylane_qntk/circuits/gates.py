"""Decomposes operators until an engine takes them. Parameters may be traced, or any autodiff's arrays."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Refused, Unsupported, Untraceable
from pennylane_qntk.circuits.parameters import in_numpy, is_library_class, peek, trains, undisguised, varies
from pennylane_qntk.circuits.tracer.traced import Traced
from pennylane_qntk.support.arrays import is_tensor

# Up to this size a fixed gate's matrix is cheaper than its decomposition.
_MATRIX_WIRES = 3
MAX_MATRIX_WIRES = 12
MAX_TRAINED_MATRIX_WIRES = 4


def postselects(op: Any) -> bool:
    """Whether an operator keeps only the runs with one outcome."""
    return isinstance(op, qp.Projector) or getattr(op, "postselect", None) is not None


class Gate(NamedTuple):
    """An operator and the parameters that replace its own."""

    op: Any
    parameters: tuple[Any, ...]


def has_coefficient(op: Any) -> bool:
    """Whether a parameter may be a complex factor, and not an angle."""
    if isinstance(op, qp.ops.Exp | qp.ops.SProd):
        return True
    parts = [op.base] if isinstance(op, qp.ops.SymbolicOp) else getattr(op, "operands", ())
    return any(map(has_coefficient, parts))


def expand(operations: Iterable[Any], keeps: Callable[[Any], bool], joins_states: bool = False) -> list[Gate]:
    """Return gates that are each kept by the engine, a unitary matrix, or the initial state.

    With `joins_states`, a trained state on unused wires becomes a factor of the initial one. Its
    decomposition would have no derivative at a zero amplitude.
    """
    gates: list[Gate] = []

    def visit(op: Any) -> None:
        if isinstance(op, qp.Barrier | qp.Snapshot) and not keeps(op):
            return
        if postselects(op):
            raise Refused(
                f"The circuit postselects ({op}), which is not differentiated. Return the joint "
                "probabilities of the postselected wire and the outputs instead."
            )
        as_written, op = op, undisguised(op)
        if not gates and isinstance(op, qp.StatePrep):
            gates.append(Gate(op, (initial_amplitudes(op),)))
        elif joins_states and isinstance(op, qp.StatePrep) and _can_join(op, gates):
            _join(op, gates)
        elif keeps(op):
            gates.append(Gate(op, op.data))
        elif isinstance(op, qp.ops.Conditional):
            for inner in expand([qp.Identity(op.wires), op.base], keeps)[1:]:
                gates.append(Gate(qp.ops.Conditional(op.meas_val, inner.op), inner.parameters))
        elif (parts := _users_decomposition(as_written) or _decomposition(op)) is not None:
            for part in parts:
                visit(part)
        else:
            matrix = _matrix(op)
            gates.append(Gate(qp.QubitUnitary(np.eye(len(matrix)), op.wires), (matrix,)))

    for op in operations:
        visit(op)
    return gates


def initial_amplitudes(op: Any) -> Any:
    """Return the state that a ``StatePrep`` prepares."""
    state = op.data[0]
    if trains(state) and (op.hyperparameters["normalize"] or op.hyperparameters["pad_with"] is not None):
        # PennyLane skips the division when the norm happens to be 1, and with it a derivative.
        return state / qp.math.sum(qp.math.real(state) ** 2 + qp.math.imag(state + 0j) ** 2) ** 0.5
    return state


def _can_join(op: Any, gates: list[Gate]) -> bool:
    prepared = gates[0].op.wires if isinstance(gates[0].op, qp.StatePrep) else ()
    is_unused = all(set(op.wires).isdisjoint(gate.op.wires) for gate in gates)
    return trains(op) and is_unused and len(prepared) + len(op.wires) <= MAX_MATRIX_WIRES


def _join(op: Any, gates: list[Gate]) -> None:
    """Make the state that `op` prepares a factor of the initial state of `gates`."""
    state, wires = initial_amplitudes(op), op.wires
    if isinstance(gates[0].op, qp.StatePrep):
        first, (earlier,) = gates.pop(0)
        earlier = earlier if varies(earlier) else qp.math.convert_like(peek(earlier), state)
        state, wires = qp.math.reshape(earlier[:, None] * state, (-1,)), first.wires + wires
    gates.insert(0, Gate(qp.StatePrep(np.eye(1, len(state))[0], wires), (state,)))


def _users_decomposition(op: Any) -> list[Any] | None:
    """Decompose a user's operator on the tensors that its code is written for, if it holds any."""
    is_users = not is_library_class(type(op)) and op.has_decomposition
    return op.decomposition() if is_users and any(is_tensor(value, "torch") for value in op.data) else None


def _decomposition(op: Any) -> list[Any] | None:
    """Return the operators that replace `op`, or None to use its matrix."""
    base = op
    while isinstance(base, qp.ops.Controlled | qp.ops.Adjoint):
        base = base.base
    if isinstance(op, qp.ops.Exp) and varies(op):
        return _evolution(op)
    if isinstance(base, qp.QubitUnitary | qp.SpecialUnitary | qp.DiagonalQubitUnitary):
        return None
    # PennyLane decomposes a controlled gate by looking at its matrix, which loses derivatives at special
    # angles.
    is_controlled = type(op) in (qp.ops.Controlled, qp.ops.ControlledOp)
    if (is_controlled or (isinstance(base, qp.ops.Exp) and base is not op)) and varies(op):
        inner = _decomposition(op.base)
        if inner is not None and isinstance(op, qp.ops.Adjoint):
            return [qp.adjoint(part) for part in reversed(inner)]
        if inner is not None:
            return [qp.ctrl(part, op.control_wires, op.control_values) for part in inner]
        if isinstance(base, qp.ops.Exp):
            return None
    # A fractional power of a fixed gate is the principal one, which scaling its angle is not.
    fixed_power = isinstance(base, qp.ops.Pow) and not trains(op) and float(base.z) % 1
    if op.has_matrix and (fixed_power or (0 < len(op.wires) <= _MATRIX_WIRES and not varies(op))):
        return None
    is_complex = any(
        isinstance(value, Traced) and value.shape and np.iscomplexobj(value) for value in op.data
    )
    is_whole_power = isinstance(op, qp.ops.Pow) and float(op.z).is_integer()
    # ``Exp.pow`` returns a bare operator where PennyLane expects a list.
    if is_whole_power and (is_complex or has_coefficient(op) or not op.has_decomposition):
        return [op.base if op.z > 0 else qp.adjoint(op.base)] * abs(int(op.z))
    if is_complex:
        raise Untraceable("complex arrays are decomposed by code that inspects their dtype")
    if op.has_decomposition:
        parts = op.decomposition()
        return [parts] if isinstance(parts, qp.operation.Operator) else parts
    if isinstance(op, qp.ops.Adjoint) and (inner := _decomposition(op.base)) is not None:
        return [qp.adjoint(part) for part in reversed(inner)]
    if isinstance(op, qp.DoubleExcitationPlus | qp.DoubleExcitationMinus) and varies(op):
        return _evolution(qp.ops.Exp(op.generator(), 1j * op.data[0]))
    return None


def _evolution(op: Any) -> list[Any] | None:
    """Return ``exp(coeff * base)`` as Pauli rotations, where that is exact."""
    words, basis = op.base.pauli_rep, None
    if words is None or not all(a.commutes_with(b) for a, b in itertools.combinations(words, 2)):
        if varies(op.base) or len(op.wires) > MAX_MATRIX_WIRES:
            return None
        matrix = np.asarray(in_numpy(op.base).matrix(), complex)  # some are in single precision
        if not np.allclose(matrix, matrix.conj().T, rtol=0, atol=1e-13):
            return None
        energies, basis = np.linalg.eigh(matrix)
        words = qp.pauli_decompose(np.diag(energies), wire_order=op.wires, pauli=True)
    exponents = {word: op.coeff * weight + 0j for word, weight in words.items()}
    for exponent in exponents.values():
        if exponent.real if isinstance(exponent, Traced) else peek(exponent).real:
            raise Unsupported(f"{op.name} has a real exponent, so it is not unitary")
    rotations = [pauli_rotation(-2 * qp.math.imag(exponent), word) for word, exponent in exponents.items()]
    if basis is None:
        return rotations
    return [qp.QubitUnitary(basis.conj().T, op.wires), *rotations, qp.QubitUnitary(basis, op.wires)]


def pauli_rotation(angle: Any, word: Any) -> Any:
    """Return the gate ``exp(-i angle word / 2)``."""
    if not word:
        return qp.GlobalPhase(angle / 2)
    return qp.PauliRot(angle, "".join(word.values()), wires=list(word))


def _matrix(op: Any) -> Any:
    """Return the matrix of `op`, by steps that keep the derivatives of its parameters."""
    if varies(op) and not trains(op):
        raise Untraceable("a matrix depends on the data")
    if not (op.has_matrix or op.has_sparse_matrix):
        raise Unsupported(f"{op.name} has neither a decomposition nor a matrix")
    limit = MAX_TRAINED_MATRIX_WIRES if trains(op) else MAX_MATRIX_WIRES
    if len(op.wires) > limit:
        raise Unsupported(
            f"{op.name} is known only by its matrix, on {len(op.wires)} wires (at most {limit})"
        )
    if not varies(op):
        return in_numpy(op).matrix() if op.has_matrix else op.sparse_matrix().toarray()
    if isinstance(op, qp.ops.Pow) and float(op.z) % 1:
        raise Refused(
            f"A fractional power of a trained {op.base.name} has no derivative here. Write it as rotations "
            "whose angles you scale, or use qp.exp of its generator."
        )
    if isinstance(op, qp.ops.Adjoint):
        return qp.math.conj(qp.math.transpose(_matrix(op.base)))
    if isinstance(op, qp.ops.Controlled):
        inner = _matrix(op.base) + 0j
        pattern = int("".join(str(int(value)) for value in op.control_values), 2)
        chosen = np.eye(2 ** len(op.control_wires))[:, [pattern]]
        embedding = np.kron(chosen, np.eye(len(inner))).astype(complex)
        rest, embedding = (
            qp.math.convert_like(m, inner)
            for m in (np.eye(len(embedding)) - embedding @ embedding.T, embedding)
        )
        return rest + embedding @ inner @ embedding.T
    if isinstance(op, qp.DiagonalQubitUnitary):
        return op.data[0] * qp.math.convert_like(np.eye(2 ** len(op.wires)), op.data[0])
    if isinstance(op, qp.SpecialUnitary):
        paulis = qp.ops.qubit.special_unitary.pauli_basis_matrices(len(op.wires))
        return _exponential(qp.math.tensordot(1j * op.data[0], paulis, axes=[[0], [0]]))
    if isinstance(op, qp.ops.Exp):
        return _exponential(op.coeff * qp.math.convert_like(op.base.matrix(), op.coeff))
    return op.matrix()


def _exponential(matrix: Any) -> Any:
    """Return a matrix exponential by scaling and squaring, since SciPy's ``expm`` has no derivative."""
    halvings = max(0, math.frexp(np.linalg.norm(peek(matrix), 1))[1] + 1)
    matrix = matrix / 2**halvings
    result = identity = qp.math.convert_like(np.eye(len(matrix), dtype=complex), matrix)
    for order in range(16, 0, -1):
        result = identity + (matrix / order) @ result
    for _ in range(halvings):
        result = result @ result
    return result
