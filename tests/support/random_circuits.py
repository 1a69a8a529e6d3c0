"""Seeded random circuits over PennyLane's qubit gates, with random wires, pre-processing and measurements."""

from functools import cache, partial

import numpy as np
import pennylane as qp
from scipy.stats import unitary_group

from tests.support.cases import Case

LABELS = [0, 1, 2, 3, 11, -4, "a", "q0", "aux"]
N_WIRES, N_FEATURES, N_WEIGHTS, GATES_PER_CIRCUIT = 4, 2, 4, 6

FIXED_SIZE_GATES = """
    H X Y Z S T SX RX RY RZ Rot PhaseShift U1 U2 U3 CNOT CY CZ CH SWAP ISWAP SISWAP ECR CRX CRY CRZ CRot
    ControlledPhaseShift CPhaseShift00 CPhaseShift01 CPhaseShift10 IsingXX IsingYY IsingZZ IsingXY PSWAP
    SingleExcitation SingleExcitationMinus SingleExcitationPlus FermionicSWAP CCZ CSWAP Toffoli QubitSum
    DoubleExcitation DoubleExcitationMinus DoubleExcitationPlus OrbitalRotation QubitCarry
""".split()  # noqa: SIM905


def fixed_size(gate):
    return gate.num_wires, gate.num_params, lambda rng: gate


def unitary(rng, n_wires):
    return unitary_group.rvs(2**n_wires, random_state=rng)


def pauli_word(rng, length):
    return "".join(rng.choice(list("XYZ"), length))


# name: (wires, angles, a function that draws the gate's constants and returns gate(*angles, wires=))
GATES = {name: fixed_size(getattr(qp, name)) for name in FIXED_SIZE_GATES} | {
    "Identity": (1, 0, lambda rng: qp.Identity),
    "GlobalPhase": (1, 1, lambda rng: qp.GlobalPhase),
    "MultiRZ": (3, 1, lambda rng: qp.MultiRZ),
    "PauliRot": (3, 1, lambda rng: partial(qp.PauliRot, pauli_word=pauli_word(rng, 3))),
    "PCPhase": (2, 1, lambda rng: partial(qp.PCPhase, dim=int(rng.integers(1, 4)))),
    "MultiControlledX": (4, 0, lambda rng: partial(qp.MultiControlledX, control_values=bits(rng, 3))),
    "IntegerComparator": (3, 0, lambda rng: partial(qp.IntegerComparator, int(rng.integers(1, 4)))),
    "QubitUnitary": (3, 0, lambda rng: partial(qp.QubitUnitary, unitary(rng, 3))),
    "ControlledQubitUnitary": (3, 0, lambda rng: partial(qp.ControlledQubitUnitary, unitary(rng, 2))),
    "DiagonalQubitUnitary": (2, 0, lambda rng: partial(qp.DiagonalQubitUnitary, 1j ** rng.uniform(0, 4, 4))),
    "SpecialUnitary": (2, 0, lambda rng: partial(qp.SpecialUnitary, rng.normal(size=15))),
    "BlockEncode": (2, 0, lambda rng: partial(qp.BlockEncode, rng.uniform(-0.4, 0.4, (2, 2)))),
}

ANGLES = [
    lambda x, w, v, c: w,
    lambda x, w, v, c: w,
    lambda x, w, v, c: c * w + 0.3,
    lambda x, w, v, c: w * x,
    lambda x, w, v, c: w * v - x,
    lambda x, w, v, c: w**2,
    lambda x, w, v, c: qp.math.sin(w + x) * c,
    lambda x, w, v, c: np.cos(x),
    lambda x, w, v, c: c,
]


def bits(rng, length):
    return rng.integers(0, 2, length).tolist()


def pick(rng, options, count=None):
    chosen = [options[index] for index in rng.permutation(len(options))]
    return chosen[0] if count is None else chosen[:count]


def random_angle(rng):
    form, constant = pick(rng, ANGLES), rng.uniform(-2, 2)
    feature, first, second = rng.integers([N_FEATURES, N_WEIGHTS, N_WEIGHTS])
    return lambda x, w: form(x[feature], w[first], w[second], constant)


def repeated(operation, count):
    """A power as a product, since autograd cannot differentiate the power of a matrix."""
    return qp.prod(*[operation] * count)


def random_gate(rng, name, labels):
    n_wires, n_angles, draw = GATES[name]
    shuffled = pick(rng, labels, N_WIRES)
    wires, spare = shuffled[:n_wires], shuffled[n_wires:]
    gate, angles = draw(rng), [random_angle(rng) for _ in range(n_angles)]
    wrappers = []
    if rng.random() < 0.25:
        # Whole powers only: a fractional power of a matrix depends on the choice of branch.
        wrappers.append(pick(rng, [2, 3]))
    if rng.random() < 0.25:
        wrappers.append(qp.adjoint)
    if spare and rng.random() < 0.3:
        control = spare[: rng.integers(1, 3)]
        wrappers.append(partial(qp.ctrl, control=control, control_values=bits(rng, len(control))))
    wrappers = pick(rng, wrappers, len(wrappers))

    def apply(x, w, power):
        operation = gate(*(angle(x, w) for angle in angles), wires=wires)
        for wrap in wrappers:
            operation = power(operation, wrap) if isinstance(wrap, int) else wrap(operation)

    return apply


def random_measurement(rng, labels):
    def word():
        wires = pick(rng, labels, rng.integers(1, 4))
        return qp.pauli.PauliWord(dict(zip(wires, pauli_word(rng, len(wires)), strict=True))).operation()

    wires, matrix = pick(rng, labels, 2), unitary(rng, 2)
    observable = pick(
        rng,
        [
            word(),
            qp.dot(rng.normal(size=3), [word(), word(), word()]),
            qp.Hermitian(matrix + matrix.conj().T, wires),
            qp.Projector(bits(rng, 2), wires),
        ],
    )
    expval = partial(qp.expval, observable)
    return pick(rng, [expval, expval, partial(qp.var, observable), partial(qp.probs, wires)])


def gate_names(seed):
    """Deal from shuffled decks of all gates, so that any run of consecutive seeds soon holds every one."""
    dealt = range(seed * GATES_PER_CIRCUIT, (seed + 1) * GATES_PER_CIRCUIT)
    positions = (divmod(index, len(GATES)) for index in dealt)
    return [str(np.random.default_rng(deck).permutation(list(GATES))[card]) for deck, card in positions]


@cache
def random_case(seed):
    rng = np.random.default_rng(seed)
    labels = pick(rng, LABELS, N_WIRES)
    gates = [random_gate(rng, name, labels) for name in gate_names(seed)]
    measurements = [random_measurement(rng, labels) for _ in range(rng.integers(1, 3))]
    start, end = unitary(rng, N_WIRES)[0], unitary(rng, N_WIRES)
    device = qp.device("default.qubit", wires=pick(rng, [None, pick(rng, labels, N_WIRES)]))

    # A generic state before and a generic unitary after make every gate's effect reach the outputs.
    def circuit(x, w, power):
        qp.StatePrep(start, labels)
        qp.RY(w[0] + x[0], labels[0])
        for apply in gates:
            apply(x, w, power)
        qp.QubitUnitary(end, labels)
        return [measure() for measure in measurements]

    return Case(
        qp.QNode(lambda x, w: circuit(x, w, qp.pow), device),
        {"x": rng.uniform(-1, 1, (2, N_FEATURES)), "w": rng.uniform(-2, 2, N_WEIGHTS)},
        twin=qp.QNode(lambda x, w: circuit(x, w, repeated), device),
    )
