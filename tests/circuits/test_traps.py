"""Circuits that a tracer, a cache or PennyLane's own decompositions could silently get wrong."""

import operator

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.cases import around, layer, starting_with, with_angles
from tests.support.differential import judge
from tests.support.oracle import Oracle, assert_close, central_difference
from tests.support.random_circuits import random_case

X, W = np.array([[0.0, 0.0], [0.3, -0.8], [0.5, 0.4]]), np.array([0.4, -0.7, 0.2])
engines = pytest.mark.parametrize("engine", ["auto", "device"])


def filled(x, w):
    angles = np.zeros_like(x)
    for k in range(2):
        angles[k] = np.arccos(x[k])
    return [w[0] * angles[0], w[1] + angles[1], w[2]]


def updated(x, w):
    def shift(angles):
        angles += x
        angles *= x[0]

    angles = np.ones(2)
    shift(angles)
    return [w[0] * angles[0], w[1] + angles[1], w[2]]


# Each is run at zero weights too. The value says whether it may refuse them.
CIRCUITS = {
    "controlled_adjoint": (around(lambda x, w: qp.ctrl(qp.adjoint(qp.RY(w[0], 0)), 1)), False),
    "controlled_product": (around(lambda x, w: qp.ctrl(qp.RY(w[0], 0) @ qp.RZ(w[1], 0), 1)), False),
    "controlled_U3": (around(lambda x, w: qp.ctrl(qp.adjoint(qp.U3(w[0], w[1], -w[1], 0)), 1)), False),
    "controlled_power": (around(lambda x, w: qp.ctrl(qp.pow(qp.RX(w[0], 0), 2), 1)), False),
    "twice_controlled_Rot": (around(lambda x, w: qp.ctrl(qp.Rot(*w, 0), [1, 2]), 3), False),
    "updated_in_place": (with_angles(updated), False),
    "zeros_like": (with_angles(filled), False),
    "multiplexer": (around(lambda x, w: qp.SelectPauliRot(w[:2], [0], 1, "Y")), False),
    "multiplexer_and_matrix": (
        around(lambda x, w: [qp.SelectPauliRot(w[:2], [0], 1, "Y"), qp.SpecialUnitary(w, 0)]),
        False,
    ),
    "i_in_the_base": (around(lambda x, w: qp.exp(-1j * qp.X(0), x[0] + w[0])), False),
    "weight_in_the_base": (around(lambda x, w: qp.exp(-1j * w[0] * qp.X(0))), False),
    "count": (with_angles(lambda x, w: [w[0] * np.sum(x > 0), w[1], w[2]]), False),
    "mask": (
        with_angles(lambda x, w: [w[0] * x[0] * (x[0] > 0), w[1] * np.std(x + np.arange(2)), w[2]]),
        False,
    ),
    "imaginary_part": (
        with_angles(lambda x, w: [w[0] + np.array([np.exp(1j * a) for a in x]).imag[1], *w[1:]]),
        False,
    ),
    "text": (with_angles(lambda x, w: [w[0] * len(str(x[1])), w[1], w[2]]), False),
    "unit_norm": (
        starting_with(lambda x, w: qp.AmplitudeEmbedding(w + np.eye(3)[0], [0, 1], pad_with=0.0)),
        False,
    ),
    "simplified": (
        lambda x, w: (layer(W), qp.expval(qp.simplify(qp.dot(w[:2], [qp.X(0), qp.Z(1)]))))[1],
        True,
    ),
    "block_encoding": (around(lambda x, w: qp.FABLE(0.2 + w[0] * np.eye(2), range(3)), 3), True),
}


def differences(circuit, weights):
    def outputs(at):
        return np.array([circuit(x, at) for x in X])

    return np.transpose(
        [central_difference(outputs, weights, direction) for direction in np.eye(len(weights))]
    )


@engines
@pytest.mark.parametrize("scale", [1, 0])
@pytest.mark.parametrize("name", CIRCUITS)
@pytest.mark.falls_back(
    "treats specially", "other parameters than its trace", "turned into text", "a second name"
)
def test_jacobian_matches_differences_of_the_qnode(name, scale, engine):
    function, may_refuse = CIRCUITS[name]
    circuit = qp.QNode(function, qp.device("default.qubit"))
    try:
        found = pq.jacobian(circuit, engine=engine)(X, scale * W)
    except ValueError as error:
        assert may_refuse and not scale and "Move the weights" in str(error)
    else:
        assert_close(found, differences(circuit, scale * W), 1e-9)


@pytest.mark.parametrize(
    "angles",
    [
        lambda x, w: w.reshape(2, 2).transpose(0, 1) @ x,
        lambda x, w: w.reshape(2, 2).max(0)[0] * x,
        lambda x, w: torch.ones(2, dtype=torch.double).mul_(x) * w[:2],
        lambda x, w: torch.maximum(w[:2], w[[0, 0]]) * torch.sign(x) + torch.minimum(x, w[2:] - 0.1),
        lambda x, w: torch.arctan2(w[:2], 2 + torch.ceil(x)) * torch.linalg.norm(w) + torch.floor(3 * x),
        lambda x, w: torch.clamp(w[:2] - 0.4, min=0, max=3) * torch.relu(x) / torch.norm(w),
    ],
)
def test_torch_calls_keep_their_torch_meaning(angles):
    circuit = qp.QNode(with_angles(lambda x, w: [*angles(x, w), 0.3]), qp.device("default.qubit"))
    data, weights = torch.tensor(X), torch.tensor([0.4, 0.9, 0.1, 1.3], dtype=torch.double)
    assert_close(pq.jacobian(circuit)(data, weights), by_torch(circuit, data, weights))


def by_torch(circuit, data, weights):
    rows = [torch.autograd.functional.jacobian(lambda w, x=x: circuit(x.clone(), w), weights) for x in data]
    return torch.stack(rows)


def through_another_name(x, w):
    angle = other = 2 * w[0]
    other += x[0]
    return [angle, w[1], w[2]]


def through_a_view(x, w):
    angles = 2 * w
    first = angles[0]
    angles *= x[0]
    return [first, angles[1], angles[2]]


@engines
@pytest.mark.parametrize("angles", [through_another_name, through_a_view])
@pytest.mark.parametrize("scale", [0, 1])
def test_an_update_is_shared_in_torch_and_not_in_numpy(angles, scale, engine):
    circuit = qp.QNode(with_angles(angles), qp.device("default.qubit"))
    arguments = torch.tensor(X[1:]), torch.tensor(scale * W)
    assert_close(pq.jacobian(circuit, engine=engine)(*arguments), by_torch(circuit, *arguments))
    assert_close(pq.jacobian(circuit, engine=engine)(X, scale * W), differences(circuit, scale * W), 1e-9)


@pytest.mark.parametrize("update", ["add", "sub", "mul", "truediv", "pow", "mod"])
@pytest.mark.falls_back("data is converted")
def test_an_update_of_untraced_torch_data_reaches_the_earlier_gate(update):
    @qp.qnode(qp.device("default.qubit"))
    def circuit(x, w):
        qp.BasisEmbedding(x[1:], [1])
        angle = 2 * x[0]
        qp.RY(angle, 0)
        qp.RX(getattr(operator, f"i{update}")(angle, 0.5), 0)
        qp.RY(w[0], 0)
        return qp.expval(qp.Z(0))

    arguments = torch.tensor([[0.3, 0.0], [0.7, 1.0]], dtype=torch.double), torch.tensor(W)
    assert_close(pq.jacobian(circuit)(*arguments), by_torch(circuit, *arguments))


def test_a_running_sum_in_torch_is_still_traced():
    def angles(x, w):
        total, rest = 0, 2 * w
        for k in range(2):
            total += x[k] * w[k]
        rest[1] -= x[0]
        return [total, rest[1], rest[2]]

    circuit = qp.QNode(with_angles(angles), qp.device("default.qubit"))
    arguments = torch.tensor(X), torch.tensor(W)
    assert pq.plan(circuit)(*arguments).tracing == "traced"
    assert_close(pq.jacobian(circuit)(*arguments), differences(circuit, W), 1e-9)


def test_equal_sums_in_another_order_are_other_trotter_circuits():
    for terms in ([2.0 * qp.X(0), 3.0 * qp.Z(0)], [0.5 * qp.X(0), 3.0 * qp.Z(0), 1.5 * qp.X(0)]):
        total = qp.sum(*terms)
        circuit = qp.QNode(
            around(lambda x, w, H=total: qp.TrotterProduct(H, w[0])), qp.device("default.qubit")
        )
        assert_close(pq.jacobian(circuit)(X, W), differences(circuit, W), 1e-7)


@engines
def test_an_array_changed_after_a_call_does_not_reach_the_next(engine):
    def jacobian(matrix):
        function = lambda x, w: (layer(w), qp.expval(qp.Hermitian(matrix, 0)))[1]  # noqa: E731
        return pq.jacobian(qp.QNode(function, qp.device("default.qubit")), engine=engine)(X, W)

    matrix = np.array([[1.0, 2.0], [2.0, 0.0]])
    original, first = matrix.copy(), jacobian(matrix)
    matrix *= 2
    assert_close(jacobian(original), first)


@pytest.mark.parametrize("device", ["default.qubit", "default.mixed", "lightning.qubit", "reference.qubit"])
def test_probabilities_follow_the_device_s_own_wire_order(device):
    def function(x, w):
        for wire, angle in zip((2, 0, 1), w, strict=True):
            qp.RY(angle + x[0], wire)
        return qp.probs()

    circuit = qp.QNode(function, qp.device(device))
    assert_close(pq.jacobian(circuit)(X, W), differences(circuit, W).transpose(1, 0, 2).reshape(-1, 3), 1e-9)


@engines
@pytest.mark.parametrize("seed", [2048, 2060, 2084, *range(2000, 2008)])
def test_random_circuits_at_zero_weights(seed, engine):
    case = random_case(seed)
    zeros = {"w": 0 * case.arguments["w"]}
    oracle = Oracle(case.qnode, case.arguments | zeros)
    expected = [
        central_difference(oracle.outputs_at, oracle.theta, v, 2e-4) for v in np.eye(len(oracle.theta))
    ]
    assert_close(case.bind(pq.jacobian, engine=engine)(**zeros), np.transpose(expected), 1e-8)


def test_a_gradient_that_the_circuit_stops_stays_stopped():
    def angles(x, w):
        with torch.no_grad():
            scale = 2 * w
        return w * scale

    circuit = qp.QNode(with_angles(angles), qp.device("default.qubit"))
    assert_close(
        pq.jacobian(circuit)(X, torch.tensor(W)), by_torch(circuit, torch.tensor(X), torch.tensor(W))
    )


NONCOMMUTING = qp.dot([0.7, -0.4], [qp.X(0) @ qp.Y(1), qp.Z(0)])
PHASES, HERMITIAN = np.array([1j, -2j]), np.array([[0.5, 0.75], [0.75, 0.25]])

# name: (a gate of `(m, x, w)`, the library `m` that the package sees). The reference runs on NumPy.
GATES = {
    "fixed_exp": (lambda m, x, w: qp.exp(qp.Y(1) @ qp.Z(0), 1j * m.array(0.3)), qp.numpy),
    "fixed_evolve": (lambda m, x, w: qp.evolve(NONCOMMUTING, m.array(0.3)), qp.numpy),
    "stacked_evolve": (lambda m, x, w: qp.evolve(NONCOMMUTING, m.stack([w[0]])[0]), qp.numpy),
    "stacked_trotter": (lambda m, x, w: qp.TrotterProduct(NONCOMMUTING, m.stack([w[0]])[0]), qp.numpy),
    "conditional": (lambda m, x, w: qp.cond(qp.measure(1), qp.RY)(m.array(0.3), 0), qp.numpy),
    "power_of_exp": (lambda m, x, w: qp.pow(qp.exp(qp.Y(0), 1j * w[0]), 2), np),
    "power_of_controlled": (lambda m, x, w: qp.pow(qp.ctrl(qp.evolve(qp.Y(0), w[0]), 1), -2), np),
    "inverse": (lambda m, x, w: qp.pow(qp.PSWAP(w[0], [0, 1]), -1), np),
    "diagonal": (lambda m, x, w: qp.pow(qp.DiagonalQubitUnitary(m.exp(PHASES * w[:2]), 0), 3), np),
    "masked": (lambda m, x, w: qp.Rot(*m.tanh(w * np.array([1.0, 0.0, 1.0])), 0), np),
    "multiplexed": (lambda m, x, w: qp.SelectPauliRot(m.stack([w[0], w[1]]), [0], 1, "Y"), np),
    "single_precision": (
        lambda m, x, w: qp.evolve(qp.Hermitian(HERMITIAN if m is np else np.float32(HERMITIAN), 0), w[0]),
        qp.numpy,
    ),
}


@engines
@pytest.mark.parametrize("scale", [1, 0])
@pytest.mark.parametrize("name", GATES)
@pytest.mark.falls_back("treats specially")
def test_gates_that_pennylane_builds_differently_for_each_array_type(name, scale, engine):
    gate, library = GATES[name]
    ours, plain = (
        qp.QNode(around(lambda x, w, m=m: gate(m, x, w)), qp.device("default.qubit")) for m in (library, np)
    )
    assert_close(pq.jacobian(ours, engine=engine)(X, scale * W), differences(plain, scale * W), 1e-9)


def test_transforms_take_angles_from_pennylane_s_numpy():
    function = around(lambda x, w: [qp.Rot(*qp.numpy.stack(list(w)), 0) for _ in range(2)])
    circuit = qp.QNode(function, qp.device("default.qubit"))
    assert_close(pq.jacobian(qp.transforms.merge_rotations(circuit))(X, W), differences(circuit, W), 1e-9)


@pytest.mark.parametrize("gate", [qp.DoubleExcitationPlus, qp.DoubleExcitationMinus])
def test_controlled_phased_excitations_stay_on_the_compiled_engine(gate):
    circuit = qp.QNode(around(lambda x, w: qp.ctrl(gate(w[0], range(4)), 4), 5), qp.device("default.qubit"))
    assert pq.plan(circuit)(X, W).engine == "compiled"
    assert_close(pq.jacobian(circuit)(X, W), differences(circuit, W), 1e-9)


def test_a_second_trained_state_may_have_a_zero_amplitude():
    def function(x, w, joined):
        if joined:
            qp.AmplitudeEmbedding(np.kron(x + 1, w[:2]), [0, 1], normalize=True)
        else:
            qp.AmplitudeEmbedding(x + 1, 0, normalize=True)
            qp.AmplitudeEmbedding(w[:2], 1, normalize=True)
        qp.CRY(w[2], [0, 1])
        return qp.expval(qp.X(1))

    apart, joined = (
        qp.QNode(lambda x, w, flag=flag: function(x, w, flag), qp.device("default.qubit"))
        for flag in (False, True)
    )
    weights = np.array([0.0, -0.7, 0.2])
    assert_close(pq.jacobian(apart)(X, weights), differences(joined, weights), 1e-9)


def test_a_squared_modulus_is_smooth_at_zero():
    @qp.transform
    def squared(tape):
        return [tape], lambda results: abs(results[0]) ** 2

    @squared
    @qp.qnode(qp.device("default.qubit", wires=2))
    def circuit(w):
        qp.RX(1 + abs(w[0]) ** 2 + np.linalg.norm(w) ** 2 + abs(w[1]) ** 4, 0)
        return qp.state()

    expansion = pq.linearize(circuit, order=2)(np.zeros(2))
    slopes = np.sin(1) * np.array([[-2, -1], [0, 0], [2, 1], [0, 0]])
    assert_close(expansion.jacobian(np.ones(2)), slopes)


def test_comparisons_turned_into_numbers_share_a_reading():
    circuit = qp.QNode(with_angles(lambda x, w: w * int(x[0] > 0)), qp.device("default.qubit"))
    assert pq.plan(circuit)(X, W).tracing == "traced"
    assert_close(pq.jacobian(circuit)(X, W), differences(circuit, W), 1e-9)


@pytest.mark.falls_back("treats specially")
def test_errors_do_not_blame_good_data():
    @qp.transform
    def failing(tape):
        raise ValueError("no such gate set")

    circuit = qp.QNode(around(lambda x, w: [qp.Rot(*w, 0), qp.Rot(*w, 0)]), qp.device("default.qubit"))
    with pytest.raises(ValueError, match=r"no such gate set$"):
        pq.jacobian(failing(circuit))(X, W)
    with pytest.raises(ValueError, match="the weights slightly"):
        pq.jacobian(qp.compile(circuit))(X, 0 * W)


def test_qutrit_probabilities_are_refused():
    circuit = qp.QNode(lambda w: (qp.TRX(w[0], 0), qp.probs(0))[1], qp.device("default.qutrit", wires=1))
    with pytest.raises(ValueError, match="assume qubits"):
        pq.jacobian(circuit)(W)


@pytest.mark.parametrize("start", range(0, 80, 20))
@pytest.mark.falls_back("depends on the data", "is trained")
def test_random_circuits_match_pennylane(start):
    verdicts = [(seed, *judge(seed)) for seed in range(start, start + 20)]
    assert [verdict for verdict in verdicts if verdict[1] not in ("agrees", "invalid")] == []
    assert sum(verdict[1] == "agrees" for verdict in verdicts) >= 15
