"""Circuits as people write them, each tiny, by name.

CASES must all work. STATE_CASES have complex outputs. RIGHT_OR_REFUSED hide their weights from automatic
differentiation, so they may raise instead. REFUSED pairs a case with words of which the error must hold one.
"""

import inspect
import math
import zlib
from dataclasses import dataclass, field
from functools import cached_property, partial

import jax.numpy as jnp
import numpy as np
import pennylane as qp
import pytest
import torch
from scipy.stats import unitary_group

from tests.support.oracle import Oracle, map_leaves

CASES, STATE_CASES, RIGHT_OR_REFUSED, REFUSED = {}, {}, {}, {}

# The slower paths that some of the cases need by their nature.
case_fallbacks = pytest.mark.falls_back(
    "treats specially", "depends on the data", "data is converted", "not unitary", "BitFlip is trained"
)


@dataclass
class Case:
    """A QNode and its arguments. `twin` is the same function written so that backpropagation can take it."""

    qnode: qp.QNode
    arguments: dict
    data: str | None = "x"
    trains: tuple = ("w",)
    keywords: tuple = ()
    twin: qp.QNode | None = None
    options: dict = field(default_factory=dict)

    @cached_property
    def oracle(self):
        return Oracle(self.twin or self.qnode, self.arguments, self.data, self.trains)

    def bind(self, transform, **options):
        """Return `transform(qnode)` as a function of those arguments that are to differ from the case's."""
        transformed = transform(self.qnode, **self.options, **options)

        def call(**changes):
            arguments = self.arguments | changes
            keywords = {name: arguments.pop(name) for name in self.keywords}
            return transformed(*arguments.values(), **keywords)

        return call

    def other_arguments(self):
        """Return other values of the same shapes, which take the other branch of any control flow."""
        changes = {name: map_leaves(lambda leaf: -leaf, self.arguments[name]) for name in self.trains}
        if self.data:
            batch = self.arguments[self.data]
            changes[self.data] = batch[np.roll(np.arange(len(batch)), 1)]
        return changes


class Draw:
    """Stands for a seeded random array of this shape."""

    def __init__(self, *shape):
        self.shape = shape


def add(name, function, *, into=CASES, device="default.qubit", transform=None, twin=None, hold=None, **given):
    """Register `function`. `given` holds fields of Case, and arguments; `x` and `w` are drawn by default."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    settings = {key: given.pop(key) for key in ("data", "trains", "keywords", "options") if key in given}
    given = {"x": Draw(2, 2), "w": Draw(3)} | given

    def draw(leaf):
        if not isinstance(leaf, Draw):
            return leaf
        array = rng.uniform(0.2, 0.9, leaf.shape) * rng.choice([-1, 1], leaf.shape)
        return hold(array) if hold else array

    arguments = {key: map_leaves(draw, given[key]) for key in inspect.signature(function).parameters}
    device = qp.device(device) if isinstance(device, str) else device
    qnode = qp.QNode(function, device)
    assert name not in into
    into[name] = Case(
        transform(qnode) if transform else qnode, arguments, twin=twin and qp.QNode(twin, device), **settings
    )


def case(**settings):
    return lambda function: add(function.__name__, function, **settings)


def embed(x, wires=2):
    for wire in range(wires):
        qp.RY(x[wire % 2] + 0.4 * wire, wire)
        qp.RZ(x[1 - wire % 2] - 0.3 * wire, wire)


def layer(w, wires=(0, 1)):
    first, second = wires
    qp.RX(w[0], first)
    qp.CNOT([first, second])
    qp.RY(w[1], second)
    qp.CNOT([second, first])
    qp.RY(w[2], first)


def tilted(wires=2):
    """Measure along no special axis, so that a wrong phase shows."""
    axes = [qp.X(wire) + 0.7 * qp.Y(wire) - 0.4 * qp.Z(wire) for wire in range(wires)]
    return qp.expval(qp.sum(*axes, qp.Z(0) @ qp.X(wires - 1)) if wires > 1 else axes[0])


def around(gates, wires=2):
    """The circuit that applies `gates(x, w)` to a generic state."""

    def circuit(x, w):
        embed(x, wires)
        gates(x, w)
        return tilted(wires)

    return circuit


def with_angles(angles):
    return around(lambda x, w: layer(angles(x, w)))


def starting_with(preparation):
    def circuit(x, w):
        preparation(x, w)
        layer(w)
        return tilted()

    return circuit


def ending_with(measurements):
    def circuit(x, w):
        embed(x)
        layer(w)
        return measurements(x, w)

    return circuit


plain_circuit = around(lambda x, w: layer(w))
UNITARY = unitary_group.rvs(4, random_state=1)
HERMITIAN = UNITARY + UNITARY.conj().T
MIXER = np.arange(9).reshape(3, 3) / 7 - 0.5
PAULI_X, PAULI_Y, PAULI_Z = (gate.compute_matrix() for gate in (qp.X, qp.Y, qp.Z))

# Arguments

add("batch_as_long_as_a_sample", plain_circuit)
add("batch_of_one", plain_circuit, x=Draw(1, 2))
add("batch_as_long_as_the_weights", plain_circuit, x=Draw(3, 2))
add("all_zero_weights", plain_circuit, w=np.zeros(3))
add("unused_weight", plain_circuit, w=Draw(4))
add("unused_data", lambda x, w: plain_circuit([0.3, 0.5], w))
add("scalar_data", lambda x, w: plain_circuit([x, 2 * x], w), x=Draw(3))
add("matrix_data", lambda x, w: plain_circuit([x[0, 1], x[1][0]], w), x=Draw(2, 2, 2))
add("ellipsis_indexing", lambda x, w: plain_circuit([x[..., 1], x[..., 0]], w))
add("scalar_weight", lambda x, w: plain_circuit(x, [w, 0.3, 2 * w]), w=np.array(0.4))
add("weights_first", lambda w, x: plain_circuit(x, w))
add("no_data", lambda w: plain_circuit([0.3, 0.5], w), data=None)
add("keyword_weights", lambda x, *, w: plain_circuit(x, w), keywords=("w",))
add("keyword_data", lambda w, x: plain_circuit(x, w), keywords=("x",))
add("fortran_weights", with_angles(lambda x, w: [w[0, 1], w[1, 0], w[0, 0]]), w=MIXER[:2, :2].T)
add("list_of_arrays", with_angles(lambda x, w: [w[1][0], *w[0]]), w=[Draw(2), Draw(1)])
add("tuple_of_arrays", with_angles(lambda x, w: [w[1][0], *w[0]]), w=(Draw(2), Draw(1)))
add("dict_weights", with_angles(lambda x, w: [w["a"][0], *w["b"]]), w={"b": Draw(2), "a": Draw(1)})
add("nested_weights", with_angles(lambda x, w: [*w["a"][1], *w["a"][0]]), w={"a": [Draw(2), Draw(1)]})
add("several_weights", lambda w, x, v: plain_circuit(x, [v[0], *w]), w=Draw(2), v=Draw(1), trains=("w", "v"))


@case(w=Draw(2, 3), n_layers=2)
def integer_argument(x, w, n_layers):
    embed(x)
    for index in range(n_layers):
        layer(w[index])
    return tilted()


@case(x=np.array([[0.7, 0.2], [-0.4, 0.5], [0.1, -0.3]]))
def control_flow_on_data(x, w):
    embed(x)
    if x[0] > 0:
        qp.CRY(w[2], [0, 1])
    layer(w, (0, 1) if x[1] > 0 else (1, 0))
    return tilted()


# Pre-processing


def library_functions(library):
    def angles(x, w):
        hidden = library.tanh(library.stack([x[0], x[1], x[0] * x[1]]) * w)
        return library.concatenate([library.sin(hidden[:2]), library.exp(w[:1]) * library.sum(w**2)])

    return with_angles(angles)


def assign_into_array(x, w):
    angles = np.zeros(3)
    angles[:2] = w[:2]
    return angles + w


ANGLES = {
    "weight_times_data": lambda x, w: [w[0] * x[1], w[1] + x[0], w[2] / x[0]],
    "powers_of_weights": lambda x, w: [w[0] ** 2, w[0] * w[1], 2.0 ** w[2] - 1 / (2 + w[1])],
    "one_weight_in_many_gates": lambda x, w: [w[0], w[0], -w[0]],
    "numpy_on_data": lambda x, w: [np.sin(x[0]) * w[0], np.linalg.norm(x) + w[1], np.sum(x) * w[2]],
    "math_on_data": lambda x, w: [math.sin(x[0]) * w[0], float(x[1]) + w[1], max(x) * w[2]],
    "qp_math_on_data": lambda x, w: [qp.math.arccos(x[0]) * w[0], w[1], w[2]],
    "qp_math_on_weights": lambda x, w: qp.math.stack([qp.math.sin(w[0]), qp.math.dot(w[1:], x), w[2]]),
    "reductions_over_a_sample": lambda x, w: w * x.mean() + x.sum() / len(x) + x.shape[0] * x[::-1][0],
    "reductions_over_weights": lambda x, w: w / qp.math.sqrt((w**2).sum()) + w.mean(),
    "array_of_weights": lambda x, w: np.array([w[0], w[1], w[0] * w[2]]) * x[0],
    "matrix_times_weights": lambda x, w: MIXER @ w + MIXER[:, :2] @ x,
    "reshaped_weights": lambda x, w: w.reshape(3, 1).T.flatten()[::-1][[1, 1, 0]],
    "absolute_value_and_modulus": lambda x, w: [abs(w[0]), w[1] % np.pi, abs(x[0]) * w[2]],
    "where_on_data": lambda x, w: qp.math.where(x[0] > x[1], w, w**2),
    "control_flow_on_weights": lambda x, w: [w[0] ** 2, w[1], w[2]] if w[0] > 0 else [w[2], w[0], 3 * w[1]],
}
for name, angles in ANGLES.items():
    add(name, with_angles(angles))
add("weight_matrix_times_data", with_angles(lambda x, w: qp.math.tanh(w @ x)), w=Draw(3, 2))
add("data_times_weight_matrix", with_angles(lambda x, w: x @ w), w=Draw(2, 3))
add("data_as_index", with_angles(lambda x, w: [w[x[0]], w[x[1]], 0.3]), x=np.array([[0, 2], [1, 1]]))
add("data_as_wire", around(lambda x, w: layer(w, (int(x[0]), int(x[1])))), x=np.array([[0, 1], [1, 0]]))
add("data_as_depth", around(lambda x, w: [layer(w) for _ in range(x[0])]), x=np.array([[1, 0], [2, 1]]))
add("qp_numpy_functions", library_functions(qp.numpy))
add("torch_functions", library_functions(torch), twin=library_functions(qp.numpy), hold=torch.tensor)
add("jax_functions", library_functions(jnp), twin=library_functions(qp.numpy), hold=jnp.asarray)
add(
    "torch_methods",
    with_angles(lambda x, w: torch.nn.functional.linear(x, w).sin().view(-1)),
    twin=with_angles(lambda x, w: qp.math.sin(w @ x)),
    hold=torch.tensor,
    w=Draw(3, 2),
)

sine_of_first = with_angles(lambda x, w: [qp.math.sin(w[0]), w[1], w[0] * w[2]])
for library, hold in {"numpy": None, "torch": torch.tensor, "jax": jnp.asarray}.items():
    add_hidden = partial(add, into=RIGHT_OR_REFUSED, hold=hold, twin=sine_of_first)
    add_hidden(f"math_sin_{library}", with_angles(lambda x, w: [math.sin(w[0]), w[1], w[0] * w[2]]))
    add_hidden(f"numpy_sin_{library}", with_angles(lambda x, w: [np.sin(w[0]), w[1], w[0] * w[2]]))
    add_hidden = partial(add_hidden, twin=plain_circuit)
    add_hidden(f"float_{library}", with_angles(lambda x, w: [float(w[0]), w[1], w[2]]))
    add_hidden(f"item_{library}", with_angles(lambda x, w: [w[0].item(), w[1], w[2]]))
    add_hidden(f"tolist_{library}", with_angles(lambda x, w: w.tolist()))
    add_hidden(f"asarray_{library}", with_angles(lambda x, w: np.asarray(w, dtype=float)))
add_hidden("torch_tensor", with_angles(lambda x, w: torch.tensor([w[0], w[1], w[2]])), hold=torch.tensor)
add_hidden(
    "assignment", with_angles(assign_into_array), twin=with_angles(lambda x, w: w * [2, 2, 1]), hold=None
)

# Gates


class Twist(qp.operation.Operation):
    """A user's gate, known only by its decomposition."""

    @staticmethod
    def compute_decomposition(angle, wires):
        return [qp.RY(angle, wires[0]), qp.CNOT(wires), qp.RX(angle**2, wires[1])]


class Tilt(qp.operation.Operation):
    """A user's gate, known only by its matrix."""

    @staticmethod
    def compute_matrix(angle):
        return rotation(3 * angle)


def rotation(angle):
    return qp.math.cos(angle) * np.eye(2) + qp.math.sin(angle) * (0.6j * PAULI_X + 0.8j * PAULI_Z)


def pauli_sum(coefficients=(0.7, -0.4)):
    return qp.Hamiltonian([coefficients[0], coefficients[1]], [qp.X(0) @ qp.Y(1), qp.Z(0)])


def exact_evolution(time):
    energies, vectors = np.linalg.eigh(qp.matrix(pauli_sum(), wire_order=[0, 1]))
    qp.QubitUnitary((vectors * qp.math.exp(-1j * time * energies)) @ vectors.conj().T, [0, 1])


def special_unitary(w):
    length = qp.math.sqrt(qp.math.sum(w**2))
    axis = (w[0] * PAULI_X + w[1] * PAULI_Y + w[2] * PAULI_Z) / length
    qp.QubitUnitary(qp.math.cos(length) * np.eye(2) + 1j * qp.math.sin(length) * axis, 1)


TWO_WIRE_GATES = {
    "CRX": lambda x, w: (qp.CRX(w[0], [0, 1]), qp.CRX(w[1] * x[0], [1, 0])),
    "CRot": lambda x, w: qp.CRot(*w, wires=[1, 0]),
    "U3": lambda x, w: qp.U3(*w, wires=1),
    "IsingXY": lambda x, w: qp.IsingXY(w[0], [0, 1]),
    "adjoint_gate": lambda x, w: (qp.adjoint(qp.Rot(*w, wires=0)), qp.adjoint(qp.S(1))),
    "adjoint_function": lambda x, w: qp.adjoint(layer)(w),
    "integer_power": lambda x, w: (qp.pow(qp.CRY(w[0], [0, 1]), 3), qp.pow(qp.Rot(*w, wires=0), 2)),
    "fractional_power": lambda x, w: (qp.pow(qp.RX(w[0], 0), 0.3), qp.pow(qp.T(0), 1.5)),
    "product_of_gates": lambda x, w: qp.prod(qp.RX(w[0], 0), qp.CNOT([0, 1]), qp.RY(w[1], 0)),
    "controlled_global_phase": lambda x, w: (qp.GlobalPhase(w[0]), qp.ctrl(qp.GlobalPhase(w[1]), 0)),
    "barrier_and_snapshot": lambda x, w: (layer(w), qp.Barrier([0, 1]), qp.Snapshot(), qp.Identity(0)),
    "no_trainable_gate": lambda x, w: qp.CNOT([0, 1]),
    "constant_unitary": lambda x, w: (layer(w), qp.QubitUnitary(UNITARY, [1, 0]), qp.RX(w[0], 1)),
    "data_unitary": lambda x, w: (layer(w), qp.QubitUnitary(rotation(x[0]), 0)),
    "trainable_unitary": lambda x, w: (qp.QubitUnitary(rotation(w[0] * x[0]), 0), layer(w)),
    "trainable_diagonal": lambda x, w: qp.DiagonalQubitUnitary(qp.math.exp(1j * w[[0, 1, 2, 0]]), [1, 0]),
    "user_gate_with_decomposition": lambda x, w: Twist(w[0], wires=[1, 0]),
    "user_gate_with_matrix": lambda x, w: (Tilt(x[0], wires=0), Tilt(w[0], wires=1)),
    "exp": lambda x, w: qp.exp(qp.X(0) @ qp.Y(1), 1j * w[0]),
    "evolve": lambda x, w: qp.evolve(0.5 * qp.Y(0) @ qp.Z(1), w[0]),
    "TrotterProduct": lambda x, w: qp.TrotterProduct(pauli_sum(), w[0], n=2, order=2),
    "TrotterProduct_coefficients": lambda x, w: qp.TrotterProduct(pauli_sum(w), w[2], n=2),
    "ApproxTimeEvolution": lambda x, w: qp.ApproxTimeEvolution(pauli_sum([w[1], x[0]]), w[0], 2),
    "CommutingEvolution": lambda x, w: qp.CommutingEvolution(qp.X(0) @ qp.Y(1) - qp.Y(0) @ qp.X(1), w[0]),
    "qaoa": lambda x, w: qp.qaoa.cost_layer(w[0], qp.Hamiltonian([0.5, x[0]], [qp.Z(0) @ qp.Z(1), qp.Z(1)])),
    "for_loop": lambda x, w: qp.for_loop(2)(lambda index: layer(w * (index + 1)))(),
    "cond_on_data": lambda x, w: qp.cond(x[0] > x[1], qp.RX, qp.RY)(w[0], 0),
}
THREE_WIRE_GATES = {
    "MultiRZ": lambda x, w: qp.MultiRZ(w[0], [2, 0, 1]),
    "PauliRot": lambda x, w: (qp.PauliRot(w[0], "XYZ", [2, 0, 1]), qp.PauliRot(w[1], "YI", [1, 2])),
    "ctrl_gate": lambda x, w: qp.ctrl(qp.RY(w[0], 1), control=[2, 0], control_values=[0, 1]),
    "ctrl_function": lambda x, w: qp.ctrl(layer, control=2)(w),
    "ctrl_unitary": lambda x, w: (layer(w), qp.ctrl(qp.QubitUnitary(UNITARY, [2, 0]), 1)),
    "QFT_and_Grover": lambda x, w: (layer(w), qp.QFT([2, 0, 1]), qp.GroverOperator([0, 1, 2])),
    "Permute": lambda x, w: (layer(w), qp.Permute([2, 0, 1], [0, 1, 2])),
}
FOUR_WIRE_GATES = {
    "DoubleExcitation": lambda x, w: qp.DoubleExcitation(w[0], [0, 2, 1, 3]),
    "FermionicDoubleExcitation": lambda x, w: qp.FermionicDoubleExcitation(w[0], [0, 1], [2, 3]),
}
for wires, table in {2: TWO_WIRE_GATES, 3: THREE_WIRE_GATES, 4: FOUR_WIRE_GATES}.items():
    for name, gates in table.items():
        add(name, around(gates, wires))
add(
    "SpecialUnitary",
    around(lambda x, w: qp.SpecialUnitary(w, 1)),
    twin=around(lambda x, w: special_unitary(w)),
)
add(
    "evolve_non_commuting_terms",
    around(lambda x, w: qp.evolve(pauli_sum(), w[0])),
    twin=around(lambda x, w: exact_evolution(w[0])),
)

# Templates and state preparation

TEMPLATES = {
    "StronglyEntanglingLayers": (Draw(1, 2, 3), lambda x, w: qp.StronglyEntanglingLayers(w, [0, 1])),
    "BasicEntanglerLayers": (Draw(2, 2), lambda x, w: qp.BasicEntanglerLayers(w, [0, 1])),
    "RandomLayers": (Draw(1, 4), lambda x, w: qp.RandomLayers(w, [0, 1], seed=3)),
    "SimplifiedTwoDesign": (Draw(1, 1, 2), lambda x, w: qp.SimplifiedTwoDesign(x, w, [0, 1])),
    "QAOAEmbedding": (Draw(1, 3), lambda x, w: qp.QAOAEmbedding(x, w, [0, 1])),
    "AngleEmbedding": (
        Draw(2),
        lambda x, w: (qp.AngleEmbedding(x, [0, 1]), qp.AngleEmbedding(w * x, [1, 0])),
    ),
    "IQPEmbedding": (Draw(2), lambda x, w: (qp.IQPEmbedding(x, [0, 1]), qp.IQPEmbedding(w * x, [0, 1]))),
    "ArbitraryUnitary": (Draw(3), lambda x, w: qp.ArbitraryUnitary(w, [1])),
    "ArbitraryStatePreparation": (Draw(2), lambda x, w: qp.ArbitraryStatePreparation(w, [1])),
    "ParticleConservingU2": (Draw(1, 3), lambda x, w: qp.ParticleConservingU2(w, [0, 1], np.array([0, 0]))),
    "MPS": (Draw(1, 3), lambda x, w: qp.MPS([0, 1], 2, lambda weights, wires: layer(weights, wires), 3, w)),
}
for name, (shape, gates) in TEMPLATES.items():
    add(name, around(gates), w=shape)


def normalised(vector):
    return vector / qp.math.sqrt(qp.math.sum(qp.math.abs(vector) ** 2))


RAW = np.array([[0.7, 0, -0.9, 0.49], [0, 0, 2.0, 0], [0.1, 0.2, 0.3, -0.4]])
UNIT = RAW / np.linalg.norm(RAW, axis=1, keepdims=True)
BITS = np.array([[0, 1], [1, 1], [0, 0]])
PREPARATIONS = {
    "AmplitudeEmbedding": (RAW, lambda x, w: qp.AmplitudeEmbedding(x, [0, 1], normalize=True)),
    "AmplitudeEmbedding_padded": (RAW[:, :3], lambda x, w: qp.AmplitudeEmbedding(x, [1, 0], pad_with=0.3)),
    "BasisEmbedding": (BITS, lambda x, w: qp.BasisEmbedding(x, [0, 1])),
    "BasisEmbedding_of_integers": (np.array([2, 1]), lambda x, w: qp.BasisEmbedding(int(x), [0, 1])),
    "BasisState": (BITS, lambda x, w: (qp.BasisState(np.array([1, 0]), [1, 0]), embed(x))),
    "StatePrep": (UNIT, lambda x, w: qp.StatePrep(x, [1, 0])),
    "StatePrep_of_complex_data": (UNITARY[:2], lambda x, w: qp.StatePrep(x, [0, 1])),
    "StatePrep_on_one_wire": (BITS, lambda x, w: (qp.StatePrep(np.array([0.6, 0.8j]), 1), embed(x))),
    "StatePrep_after_a_gate": (UNIT, lambda x, w: (qp.RY(w[0], 2), qp.StatePrep(x, [0, 1]), qp.CNOT([2, 0]))),
    "MottonenStatePreparation": (UNIT, lambda x, w: qp.MottonenStatePreparation(x, [0, 1])),
    "trainable_StatePrep": (
        RAW[::2] + 0.1,
        lambda x, w: qp.StatePrep(normalised(x * w[[0, 1, 2, 0]]), [0, 1]),
    ),
    "trainable_amplitudes_with_a_zero": (
        RAW[::2],
        lambda x, w: qp.AmplitudeEmbedding(x * w[[0, 1, 2, 0]], [0, 1], normalize=True),
    ),
}
for name, (batch, preparation) in PREPARATIONS.items():
    add(name, starting_with(preparation), x=batch)

# Wires


@case(device=qp.device("default.qubit", wires=["b", "idle", "a"]))
def string_wires(x, w):
    qp.AngleEmbedding(x, ["a", "b"], rotation="Y")
    layer(w, ("a", "b"))
    return qp.probs()


@case()
def wires_out_of_order(x, w):
    qp.AngleEmbedding(x, [7, 2], rotation="Y")
    layer(w, (2, 7))
    return qp.probs([2, 7])


@case()
def wire_order_left_to_the_tape(x, w):
    qp.AngleEmbedding(x, ["b", "a"], rotation="Y")
    layer(w, ("a", "b"))
    return qp.probs()


add("integer_wires_first_used_in_reverse", lambda x, w: (layer(w * x[0], (1, 0)), qp.probs())[1])
add("reversed_device_wires", ending_with(lambda x, w: qp.probs()), device=qp.device("default.qubit", [1, 0]))
add("idle_wires", plain_circuit, device=qp.device("default.qubit", wires=4))
add("measured_idle_wire", ending_with(lambda x, w: [qp.probs([2, 0]), qp.expval(qp.Z(0) @ qp.Z(3))]))

# Mid-circuit measurements


def measuring_midway(measurements, **options):
    def circuit(x, w):
        embed(x)
        layer(w)
        outcome = qp.measure(0, **options)
        qp.cond(outcome, qp.RX, qp.RY)(w[0] * x[1], 1)
        qp.CRY(w[1], [1, 0])
        return measurements(outcome)

    return circuit


add("cond_on_a_measurement", measuring_midway(lambda outcome: tilted()))
add("mid_circuit_reset", measuring_midway(lambda outcome: tilted(), reset=True))
add("expval_of_an_outcome", measuring_midway(lambda outcome: [qp.expval(outcome), qp.expval(qp.X(1))]))
add("probs_of_an_outcome", measuring_midway(lambda outcome: qp.probs(op=outcome)))
add("arithmetic_on_outcomes", measuring_midway(lambda outcome: qp.expval(2 * outcome - qp.measure(1))))

# Measurements

MEASUREMENTS = {
    "list_of_expvals": lambda x, w: [qp.expval(qp.Z(0)), qp.expval(qp.X(1)), qp.expval(qp.Y(0))],
    "tuple_of_expvals": lambda x, w: (qp.expval(qp.Z(1)), qp.expval(qp.Y(0) @ qp.X(1))),
    "list_of_one_expval": lambda x, w: [qp.expval(qp.Z(0))],
    "same_observable_twice": lambda x, w: [qp.expval(qp.Z(0)), qp.expval(qp.Z(0))],
    "identity_terms": lambda x, w: [qp.expval(qp.I(0)), qp.expval(2 * qp.I() + qp.Z(0) - 3 * qp.Z(0))],
    "Hadamard_observable": lambda x, w: qp.expval(qp.H(0) @ qp.Y(1)),
    "probs": lambda x, w: qp.probs([1, 0]),
    "marginal_probs": lambda x, w: qp.probs([1]),
    "probs_of_an_operator": lambda x, w: qp.probs(op=qp.Y(1) @ qp.X(0)),
    "probs_of_a_Hermitian": lambda x, w: qp.probs(op=qp.Hermitian(HERMITIAN, [0, 1])),
    "mixed_measurements": lambda x, w: (qp.var(qp.Y(1)), qp.probs([0]), qp.expval(qp.X(0))),
    "var_of_a_sum": lambda x, w: qp.var(qp.Z(0) + qp.X(1)),
    "var_of_a_scaled_word": lambda x, w: qp.var(3 * qp.Z(0) @ qp.X(1)),
    "var_of_a_Hermitian": lambda x, w: qp.var(qp.Hermitian(HERMITIAN, [1, 0])),
    "Hermitian": lambda x, w: qp.expval(qp.Hermitian(HERMITIAN, [1, 0])),
    "Hermitian_in_a_product": lambda x, w: qp.expval(qp.Hermitian(HERMITIAN[:2, :2], 1) @ qp.X(0) + qp.Z(1)),
    "data_Hermitian": lambda x, w: qp.expval(qp.Hermitian(x[0] * PAULI_Y + x[1] * PAULI_Z, 0)),
    "trainable_Hermitian": lambda x, w: qp.expval(qp.Hermitian(w[0] * PAULI_Y + w[1] ** 2 * PAULI_Z, 0)),
    "basis_Projector": lambda x, w: qp.expval(qp.Projector([0, 1], [1, 0])),
    "state_Projector": lambda x, w: qp.expval(qp.Projector(UNITARY[0], [0, 1])),
    "trainable_coefficients": lambda x, w: qp.expval(pauli_sum([w[0], w[1] * w[2]])),
    "trainable_dot": lambda x, w: qp.expval(qp.dot([w[0], w[1] * x[0]], [qp.Z(0), qp.X(1)])),
    "var_with_trainable_coefficients": lambda x, w: qp.var(qp.s_prod(w[0], qp.Z(0)) + qp.X(1)),
    "data_coefficients": lambda x, w: qp.expval(pauli_sum(x)),
    "data_picks_the_observable": lambda x, w: qp.expval(qp.Z(0) if x[0] > x[1] else qp.X(1)),
    "purity": lambda x, w: qp.purity([0]),
}
for name, measurements in MEASUREMENTS.items():
    add(name, ending_with(measurements))
add(
    "SparseHamiltonian",
    ending_with(lambda x, w: qp.expval(qp.SparseHamiltonian(pauli_sum().sparse_matrix(), [1, 0]))),
    twin=ending_with(lambda x, w: qp.expval(qp.map_wires(pauli_sum(), {0: 1, 1: 0}))),
)
add(
    "weight_times_observable",
    ending_with(lambda x, w: qp.expval(w[0] * qp.Z(0) + w[1] * qp.X(1))),
    twin=ending_with(lambda x, w: qp.expval(qp.s_prod(w[0], qp.Z(0)) + qp.s_prod(w[1], qp.X(1)))),
)
add(
    "products_on_one_wire",
    ending_with(lambda x, w: qp.expval((qp.X(0) + qp.Z(1)) @ (qp.X(0) + qp.Z(1)))),
    twin=ending_with(lambda x, w: qp.expval(2 * qp.I(0) + 2 * qp.X(0) @ qp.Z(1))),
)
add("weights_only_in_the_observable", lambda x, w: (embed(x), qp.expval(pauli_sum(w)))[1])

HYDROGEN, _ = qp.qchem.molecular_hamiltonian(["H", "H"], np.array([[0, 0, -0.66], [0, 0, 0.66]]))


@case(data=None)
def molecular_hamiltonian(w):
    qp.AllSinglesDoubles(w, range(4), np.array([1, 1, 0, 0]), [[0, 2], [1, 3]], [[0, 1, 2, 3]])
    return qp.expval(HYDROGEN)


for name, measurements in {
    "state": lambda x, w: qp.state(),
    "state_with_a_global_phase": lambda x, w: (qp.GlobalPhase(w[0] * x[0]), qp.U3(*w, 1), qp.state())[2],
    "state_beside_an_expval": lambda x, w: (qp.expval(qp.X(1)), qp.state(), qp.var(qp.Y(0))),
    "state_after_a_controlled_phase": lambda x, w: (qp.ctrl(qp.GlobalPhase(w[1] ** 2), 1), qp.state())[1],
    "density_matrix": lambda x, w: qp.density_matrix([1]),
}.items():
    add(name, ending_with(measurements), into=STATE_CASES)
add(
    "state_of_reordered_wires",
    ending_with(lambda x, w: qp.state()),
    into=STATE_CASES,
    device=qp.device("default.qubit", [1, 2, 0]),
)
add_state = partial(add, into=STATE_CASES, x=Draw(1, 2))
add_state("state_of_string_wires", lambda x, w: (layer(w * x[0], ("b", "a")), qp.state())[1])
add_state("state_of_wires_first_used_in_reverse", lambda x, w: (layer(w * x[0], (1, 0)), qp.state())[1])
add_state("state_with_a_gap_in_its_wires", lambda x, w: (layer(w * x[0], (2, 0)), qp.state())[1])
add_state("state_of_real_amplitudes", lambda x, w: (qp.RY(w[0] * w[1] + x[0], 0), qp.state())[1])
add_state("state_without_data", lambda w: (layer(w), qp.state())[1], data=None)
add_state(
    "state_from_trained_amplitudes",
    lambda x, w: (qp.StatePrep(normalised(w[:2] + x), 0), qp.RX(w[0] * w[2], 0), qp.state())[2],
)

# Transforms on the QNode, and noise

repeated_rotations = around(lambda x, w: (qp.RX(w[0], 0), qp.RX(w[1], 0), qp.H(1), qp.H(1), layer(w)))
non_commuting = ending_with(lambda x, w: [qp.expval(qp.Z(0)), qp.expval(qp.X(0)), tilted()])
damped = partial(qp.noise.insert, op=qp.AmplitudeDamping, op_args=0.1)
depolarised = qp.NoiseModel({qp.noise.op_eq(qp.CNOT): qp.noise.partial_wires(qp.DepolarizingChannel, 0.1)})


@qp.transform
def squared_result(tape):
    return [tape], lambda results: results[0] ** 2


@qp.transform
def over_rotated(tape):
    gates = [qp.RX(1.5 * gate.data[0], gate.wires) if gate.name == "RX" else gate for gate in tape.operations]
    return [tape.copy(operations=gates)], lambda results: results[0]


def extrapolated(qnode):
    return qp.noise.mitigate_with_zne(qnode, [1, 3], qp.noise.fold_global, qp.noise.richardson_extrapolate)


for name, transform in {"merge_rotations": qp.transforms.merge_rotations, "compile": qp.compile}.items():
    add(name, repeated_rotations, transform=transform)
    add(f"{name}_at_zero", repeated_rotations, transform=transform, twin=repeated_rotations, w=np.zeros(3))
add("split_non_commuting", non_commuting, transform=qp.transforms.split_non_commuting)
add("defer_measurements", measuring_midway(lambda outcome: tilted()), transform=qp.defer_measurements)
add("transform_of_gates", plain_circuit, transform=over_rotated)
add("transform_of_results", plain_circuit, transform=squared_result)
add("transform_on_the_device", plain_circuit, device=over_rotated(qp.device("default.qubit")))

add_noisy = partial(add, device=qp.device("default.mixed", wires=2))
add_noisy(
    "channels", around(lambda x, w: (layer(w), qp.DepolarizingChannel(0.2, 0), qp.PhaseDamping(0.3, 1)))
)
add_noisy("data_channel", around(lambda x, w: (layer(w), qp.AmplitudeDamping(x[0] ** 2, 0))))
add_noisy("trainable_channel", around(lambda x, w: (layer(w), qp.BitFlip(w[0] ** 2, 0))))
add_noisy("channels_with_torch_weights", plain_circuit, transform=damped, hold=torch.tensor)
add_noisy("purity_under_noise", ending_with(lambda x, w: qp.purity([0, 1])), transform=damped)
add_noisy("inserted_noise", plain_circuit, transform=damped)
add_noisy("noise_model", plain_circuit, transform=partial(qp.add_noise, noise_model=depolarised))
noisy_device = damped(qp.device("default.mixed", wires=2))
add("noisy_device", plain_circuit, device=noisy_device)
# Noise follows each gate, so decomposing a gate before the device sees it would add noise.
add("noisy_device_with_composite_gates", around(lambda x, w: qp.CRot(*w, [0, 1])), device=noisy_device)
add("zero_noise_extrapolation", plain_circuit, device=noisy_device, transform=extrapolated)

# Refusals

for name, (circuit, shots, words) in {
    "sample": (ending_with(lambda x, w: qp.sample(qp.Z(0))), 10, ("expval", "probs")),
    "counts": (ending_with(lambda x, w: qp.counts()), 10, ("expval", "probs")),
    "vn_entropy": (ending_with(lambda x, w: qp.vn_entropy([0])), None, ("expval", "probs", "purity")),
    "mutual_info": (ending_with(lambda x, w: qp.mutual_info([0], [1])), None, ("expval", "probs", "purity")),
    "postselection": (measuring_midway(lambda outcome: tilted(), postselect=1), None, ("postselect",)),
}.items():
    add(name, circuit, into=REFUSED, transform=partial(qp.set_shots, shots=shots))
    REFUSED[name] = REFUSED[name], words
