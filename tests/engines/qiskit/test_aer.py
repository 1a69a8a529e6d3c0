"""Aer devices and `noisy_device`, against Aer's own density matrix and the plain plugin."""

import copy
import functools
import sys
import warnings

import numpy as np
import pennylane as qp
import pytest
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.primitives import BitArray
from qiskit.quantum_info import Kraus, random_quantum_channel
from qiskit_aer import AerSimulator, noise
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2, FakeSherbrooke

import pennylane_qntk as pq
from pennylane_qntk.engines.qiskit.conversion import Transpiled, Transpiler, counts_of
from pennylane_qntk.engines.shifts.sampler import Experiment

ENGINES = pytest.mark.parametrize("engine", ["auto", "device"])
BOGOTA = FakeBogotaV2()
X = np.random.default_rng(0).uniform(0.3, 2.8, (2, 3))
W = np.random.default_rng(1).uniform(0.3, 2.8, 3)
READOUT = {0: [[0.9, 0.1], [0.25, 0.75]], None: [[0.98, 0.02], [0.07, 0.93]]}


def triangle(x, weights):
    wires = range(3)
    for k, wire in enumerate(wires):
        qp.RY(x[k], wire)
    for k, wire in enumerate(wires):
        qp.RX(weights[k], wire)
        qp.CNOT([wire, wires[(k + 1) % 3]])
    return qp.probs([wires[2], wires[0]])


def qiskit_triangle():
    angles, circuit = ParameterVector("a", 6), QuantumCircuit(3, 2)
    for k in range(3):
        circuit.ry(angles[k], k)
    for k in range(3):
        circuit.rx(angles[3 + k], k)
        circuit.cx(k, (k + 1) % 3)
    circuit.measure([2, 0], [0, 1])
    return circuit


def aer_oracle(circuit, model, confusion):
    """Probabilities and Jacobian of a transpiled `qiskit_triangle`, by Aer's density matrix."""
    read = {circuit.find_bit(i.clbits[0]).index: i.qubits[0] for i in circuit.data if i.name == "measure"}
    qubits = [circuit.find_bit(read[bit]).index for bit in (0, 1)]
    circuit = circuit.copy()
    circuit.data = [item for item in circuit.data if item.name != "measure"]
    circuit.save_probabilities(qubits[::-1])
    shifts = np.pi / 2 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
    bound = [circuit.assign_parameters([*x, *(W + shift)]) for x in X for shift in shifts]
    result = AerSimulator(method="density_matrix", noise_model=model).run(bound, shots=1).result()
    table = np.reshape([own.data.probabilities for own in result.results], (len(X), 7, 4))
    table = table @ np.kron(*map(confusion, qubits))
    return table[:, 0], ((table[:, 1:4] - table[:, 4:]) / 2).swapaxes(1, 2).reshape(-1, 3)


def weak_channel(qubits, seed):
    """A channel with no symmetry between its qubits."""
    operators = Kraus(random_quantum_channel(2**qubits, rank=2, seed=seed)).data
    return noise.kraus_error([0.9**0.5 * np.eye(2**qubits), *(0.1**0.5 * k for k in operators)])


def asymmetric_model(seed=0, readout=True):
    model = noise.NoiseModel(["id", "rz", "sx", "x", "cx"])  # a noiseless x keeps calibrations exact
    model.add_all_qubit_quantum_error(weak_channel(2, seed), "cx")
    model.add_all_qubit_quantum_error(noise.amplitude_damping_error(0.02), "sx")
    model.add_quantum_error(weak_channel(2, seed + 1), "cx", [2, 0], warnings=False)
    model.add_quantum_error(weak_channel(2, seed + 2), "cx", [1, 0], warnings=False)  # the unused direction
    model.add_quantum_error(weak_channel(1, seed + 3), "rz", [2])
    return with_readout(model) if readout else model


def with_readout(model):
    model.add_all_qubit_readout_error(READOUT[None])
    model.add_readout_error(READOUT[0], [0], warnings=False)
    return model


def aer(model=None, wires=3, **options):
    return qp.device("qiskit.aer", wires=wires, noise_model=model, **options)


@functools.cache
def bogota():
    return pq.noisy_device(BOGOTA, 3, initial_layout=[3, 1, 2])


def backend_confusion(backend, qubit):
    own = backend.properties().qubit_property(qubit)
    up, down = own["prob_meas1_prep0"][0], own["prob_meas0_prep1"][0]
    return [[1 - up, up], [down, 1 - down]]


@ENGINES
@pytest.mark.parametrize("seed", [0, 10])
def test_asymmetric_errors_match_aers_density_matrix(engine, seed):
    model = asymmetric_model(seed)
    qnode = qp.QNode(triangle, aer(model, optimization_level=0))
    circuit = transpile(qiskit_triangle(), basis_gates=model.basis_gates, optimization_level=0)
    _, expected = aer_oracle(circuit, model, lambda qubit: READOUT.get(qubit, READOUT[None]))
    assert pq.plan(qnode, engine=engine)(X, W).engine == {"auto": "compiled", "device": "qiskit"}[engine]
    np.testing.assert_allclose(pq.jacobian(qnode, engine=engine)(X, W), expected, rtol=0, atol=1e-10)


@ENGINES
def test_noisy_device_matches_a_routed_circuit_on_aer(engine):
    circuit = transpile(
        qiskit_triangle(), BOGOTA, initial_layout=[3, 1, 2], optimization_level=1, seed_transpiler=0
    )
    assert circuit.count_ops()["cx"] > 3
    values, jacobian = aer_oracle(
        circuit, noise.NoiseModel.from_backend(BOGOTA), functools.partial(backend_confusion, BOGOTA)
    )
    qnode = qp.QNode(triangle, bogota())
    np.testing.assert_allclose(pq.jacobian(qnode, engine=engine)(X, W), jacobian, rtol=0, atol=1e-10)
    np.testing.assert_allclose([qnode(x, W) for x in X], values, rtol=0, atol=1e-10)
    plain = qp.jacobian(qnode, argnums=1)(X[0], qp.numpy.array(W))
    np.testing.assert_allclose(plain, jacobian[:4], rtol=0, atol=1e-10)


def test_idle_qubits_of_a_large_backend_are_dropped():
    backend = FakeSherbrooke()
    device = pq.noisy_device(backend, 3, initial_layout=[124, 123, 122])
    qnode = qp.QNode(triangle, device)
    assert pq.plan(qnode)(X, W).engine == "compiled"
    circuit = transpile(
        qiskit_triangle(), backend, initial_layout=[124, 123, 122], optimization_level=1, seed_transpiler=0
    )
    _, expected = aer_oracle(circuit, device.noise_model, functools.partial(backend_confusion, backend))
    np.testing.assert_allclose(pq.jacobian(qnode)(X, W), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"engine": "device"}])
def test_readout_rules_match_the_plugins_shots(options):
    """Aer's saved probabilities omit everything that happens at a measurement, so this needs its shots."""
    model = asymmetric_model()
    model.add_quantum_error(noise.amplitude_damping_error(0.5), "measure", [2])
    model.add_readout_error(np.eye(4)[::-1], [2, 0], warnings=False)
    qnode = qp.QNode(triangle, aer(model, optimization_level=0, seed_simulator=1))
    plain = qp.jacobian(qp.set_shots(qnode, 10_000), argnums=1)(X[0], qp.numpy.array(W))
    with pytest.warns(UserWarning, match="joint readout errors .* have no effect"):
        found = pq.jacobian(qnode, **options)(X[:1], W)
    np.testing.assert_allclose(found, plain, rtol=0, atol=0.012)  # the deviation is below 0.0036


@ENGINES
def test_every_kind_of_gate_and_wire_label_converts(engine):
    unitary = qp.matrix(qp.IsingXY(0.4, [0, 1]) @ qp.RY(0.3, 0))

    def circuit(x, weights):
        qp.BasisState(np.array([1, 0]), ["b", 7])
        qp.AngleEmbedding(x, ["a", "b", 7], "Y")
        qp.Rot(*weights, "b")
        qp.QubitUnitary(unitary, [7, "a"])
        qp.Barrier(["a", "b"])
        qp.PauliRot(weights[0] * x[1], "XYZ", [7, "a", "b"])
        qp.CRY(weights[1], ["b", "a"])
        qp.IsingXY(weights[2], ["a", 7])
        qp.adjoint(qp.U3(*weights, 7))
        qp.ControlledPhaseShift(weights[0], [7, "b"])
        qp.SingleExcitation(weights[1], ["b", "a"])
        qp.GlobalPhase(weights[0])
        qp.SWAP(["a", 7])
        return qp.expval(qp.X("a") @ qp.Y(7)), qp.var(qp.Hermitian(np.diag([1.0, 3]), "b"))

    qnode = qp.QNode(circuit, aer(wires=[7, "idle", "b", "a"]))
    expected = pq.jacobian(qp.QNode(circuit, qp.device("default.qubit")))(X, W)
    assert pq.plan(qnode)(X, W).engine == "compiled"
    np.testing.assert_allclose(pq.jacobian(qnode, engine=engine)(X, W), expected, rtol=0, atol=1e-10)


def test_mid_circuit_measurements_are_deferred():
    def circuit(x, weights):
        qp.RY(x[0] + weights[0], "b")
        bit = qp.measure("b")
        qp.cond(bit, qp.RX)(weights[1], "a")
        qp.RY(weights[2], "b")
        return qp.expval(qp.Z("a") @ qp.Z("b")), qp.probs(op=bit)

    expected = pq.jacobian(qp.QNode(circuit, qp.device("default.qubit")))(X, W)
    found = pq.jacobian(qp.QNode(circuit, aer(wires=["a", "b", "spare"])))(X, W)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def embedded(x, weights, embedding=qp.AmplitudeEmbedding):
    embedding(x, [0, 1, 2], normalize=True)
    qp.RY(weights[0], 0)
    qp.CNOT([0, 2])
    return qp.probs([2, 1, 0])


STATES = np.vstack([np.arange(1.0, 9), np.eye(8)[3], [1, 0, 0, 0, 0, 0, 0, 1]])


@pytest.mark.falls_back("transpiled anew")
@pytest.mark.falls_back("transpiled for each set of angles")
def test_data_dependent_states_are_bound_for_each_point():
    qnode = qp.QNode(embedded, aer(with_readout(noise.NoiseModel())))
    assert pq.plan(qnode)(STATES, W).engine == "qiskit"
    expected = pq.jacobian(qp.QNode(embedded, qp.device("default.qubit")))(STATES, W)
    np.testing.assert_allclose(
        pq.jacobian(qnode, mitigation="readout")(STATES, W), expected, rtol=0, atol=1e-10
    )


@pytest.mark.parametrize("embedding", [qp.AmplitudeEmbedding, qp.StatePrep])
@pytest.mark.falls_back("transpiled anew")
@pytest.mark.falls_back("transpiled for each set of angles")
def test_data_dependent_states_get_the_plugins_noise(embedding):
    device = aer(asymmetric_model(), optimization_level=0, seed_simulator=1)
    qnode = qp.QNode(lambda x, weights: embedded(x, weights, embedding), device)
    plain = qp.jacobian(qp.set_shots(qnode, 10_000), argnums=1)(STATES[0], qp.numpy.array(W))
    np.testing.assert_allclose(pq.jacobian(qnode)(STATES[:1], W), plain, rtol=0, atol=0.012)


@pytest.mark.falls_back("transpiled anew")
@pytest.mark.falls_back("transpiled for each set of angles")
def test_data_dependent_states_are_routed_and_mitigated():
    device = copy.copy(bogota())
    device.noise_model = with_readout(noise.NoiseModel())
    device.noise_model.add_readout_error([[0.7, 0.3], [0.1, 0.9]], [2], warnings=False)
    states = np.vstack([STATES, np.eye(8)[0]])
    for embedding in (qp.AmplitudeEmbedding, qp.StatePrep):
        circuit = functools.partial(embedded, embedding=embedding)
        expected = pq.jacobian(qp.QNode(circuit, qp.device("default.qubit")))(states, W)
        found = pq.jacobian(qp.QNode(circuit, device), mitigation="readout")(states, W)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


@pytest.mark.falls_back("transpiled for each set of angles")
def test_points_that_route_differently_are_read_on_the_same_qubits():
    def operations(point):
        return [qp.X(0), qp.CNOT([0, 2])] if float(point[0]) < 0 else [qp.X(1)]

    transpiler = Transpiler(BOGOTA, range(3), {"initial_layout": [0, 1, 2], "optimization_level": 1})
    transpiled = transpiler.experiment(Experiment(operations, 1, [0, 1, 2], 1, []))
    batches = transpiled.batches(np.array([[-1.0], [1.0]]))
    for (circuit, _), expected in zip(batches, ["101", "010"], strict=True):
        places = [(item.name, tuple(circuit.find_bit(q).index for q in item.qubits)) for item in circuit.data]
        assert all(BOGOTA.target.instruction_supported(*place) for place in places)
        assert Transpiled(circuit).qubits == transpiled.qubits == (0, 1, 2)
        assert AerSimulator().run(circuit, shots=5).result().get_counts() == {expected: 5}


@ENGINES
def test_mitigation_removes_readout_errors_and_leaves_gate_noise(engine):
    found = pq.jacobian(qp.QNode(triangle, aer(asymmetric_model())), engine=engine, mitigation="readout")(
        X, W
    )
    expected = pq.jacobian(qp.QNode(triangle, aer(asymmetric_model(readout=False))))(X, W)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def extrapolated(circuit, device):
    return qp.noise.mitigate_with_zne(
        qp.QNode(circuit, device), [1, 3, 5], qp.noise.fold_global, qp.noise.richardson_extrapolate
    )


def test_zero_noise_extrapolation_composes():
    """Depolarising both qubits shrinks the result by the same factor at each CNOT."""

    def circuit(x, weights):
        qp.AngleEmbedding(x[:2] + weights[:2], range(2), "Y")
        qp.CNOT([0, 1])
        return qp.expval(qp.Z(1))

    model = with_readout(noise.NoiseModel())
    model.add_all_qubit_quantum_error(noise.depolarizing_error(0.05, 2), "cx")
    found = pq.jacobian(extrapolated(circuit, aer(model)), mitigation="readout")(X, W)
    ideal = pq.jacobian(qp.QNode(circuit, qp.device("default.qubit")))(X, W)
    remaining = (15 * 0.95 - 10 * 0.95**3 + 3 * 0.95**5) / 8
    np.testing.assert_allclose(found, remaining * ideal, rtol=0, atol=1e-10)

    qnode = extrapolated(circuit, pq.noisy_device(BOGOTA, 2, initial_layout=[1, 2], optimization_level=0))
    plain = qp.grad(qnode, argnums=1)(X[0], qp.numpy.array(W))
    np.testing.assert_allclose(pq.jacobian(qnode)(X, W)[0], plain, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("gate", "cnots"), [(qp.CNOT, 1), (functools.partial(qp.IsingZZ, 0.7), 2)], ids=["fixed", "rotation"]
)
def test_folds_survive_on_a_default_noisy_device(gate, cnots):
    def circuit(x, weights):
        qp.RY(x[0] + weights[0], 0)
        gate([0, 1])
        return qp.expval(qp.Z(0))

    device = pq.noisy_device(BOGOTA, 2)
    device.noise_model = noise.NoiseModel()
    device.noise_model.add_all_qubit_quantum_error(noise.depolarizing_error(0.05, 2), "cx")
    qnode, kept, angle = extrapolated(circuit, device), 0.95**cnots, X[0, 0] + W[0]
    remaining = (15 * kept - 10 * kept**3 + 3 * kept**5) / 8
    assert qnode(X[0], W) == pytest.approx(remaining * np.cos(angle), abs=1e-10)
    for slopes in qp.grad(qnode, argnums=1)(X[0], qp.numpy.array(W)), pq.jacobian(qnode)(X[:1], W)[0]:
        assert slopes[0] == pytest.approx(-remaining * np.sin(angle), abs=1e-10)


def test_folds_of_a_routed_circuit_scale_its_cnots_and_lower_its_error(mocker):
    def circuit(x, weights):
        qp.AngleEmbedding(x + weights, range(3), "Y")
        for wire in range(3):
            qp.CNOT([wire, (wire + 1) % 3])
        return qp.expval(qp.Z(0))

    device, transpiled = pq.noisy_device(BOGOTA, 3), mocker.spy(Transpiler, "experiment")
    ideal = pq.jacobian(qp.QNode(circuit, qp.device("default.qubit")))(X, W)
    raw, mitigated = (
        np.linalg.norm(pq.jacobian(qnode, mitigation="readout")(X, W) - ideal)
        for qnode in (qp.QNode(circuit, device), extrapolated(circuit, device))
    )
    extrapolated(circuit, device)(X[0], W)
    cnots = [own.circuit.count_ops()["cx"] for own in transpiled.spy_return_list]
    assert cnots[1:4] == cnots[4:] == [6, 18, 26]  # the longest fold is routed with fewer swaps
    assert mitigated < raw / 2


def test_folds_start_on_the_qubits_picked_for_the_first_circuit():
    def experiment(pairs):
        return Experiment(lambda _: list(map(qp.CNOT, pairs)), 0, [0, 1, 2], None, [])

    first, second = experiment([[0, 1], [1, 2]]), experiment([[0, 2], [2, 1], [2, 1]])
    free, folding = (Transpiler(BOGOTA, range(3), {}, folds) for folds in (False, True))
    starts = [
        own.experiment(circuit).circuit.layout.initial_index_layout(filter_ancillas=True)
        for own in (free, folding)
        for circuit in (first, second)
    ]
    assert starts[1] != starts[0] == starts[2] == starts[3]


def test_data_dependent_unitaries_are_bound_for_each_point():
    def circuit(x, weights):
        qp.RX(weights[0], 0)
        qp.QubitUnitary(x, 0)
        return qp.expval(qp.Z(0))

    data = qp.RX.compute_matrix(X[0])
    found = pq.jacobian(qp.QNode(circuit, aer(wires=1)))(data, W[:1])
    np.testing.assert_allclose(found.ravel(), -np.sin(X[0] + W[0]), rtol=0, atol=1e-10)


@pytest.mark.falls_back("Aer's method")
def test_circuits_simulated_shot_by_shot_have_seeds_far_apart(mocker):
    """Aer seeds a run's circuits 2113 apart and their shots 1 apart, so each needs a run of its own."""
    run = mocker.spy(AerSimulator, "run")
    device = aer(asymmetric_model(), method="matrix_product_state", seed_simulator=1)
    pq.jacobian(qp.QNode(triangle, device, shots=2))(X[[0, 0]], W)
    seeds = sorted(call.kwargs["seed_simulator"] for call in run.call_args_list)
    assert len(seeds) == 14 and np.diff(seeds).min() > 10**9


def test_quantum_layer_has_the_noisy_values_and_gradients():
    qnode = qp.QNode(lambda inputs, weights: triangle(inputs, weights), bogota())
    layer = pq.nn.QuantumLayer(qnode, {"weights": 3}).double()
    with torch.no_grad():
        layer.weights.copy_(torch.tensor(W))
    values = layer(torch.tensor(X))
    values[:, 1].sum().backward()
    np.testing.assert_allclose(values.detach(), [qnode(x, W) for x in X], rtol=0, atol=1e-10)
    plain = sum(qp.jacobian(qnode, argnums=1)(x, qp.numpy.array(W))[1] for x in X)
    np.testing.assert_allclose(layer.weights.grad, plain, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "engine"), [({}, "auto"), ({}, "device"), ({"method": "matrix_product_state"}, "auto")]
)
@pytest.mark.falls_back("Aer's method")
def test_shots_are_seeded_and_independent(options, engine):
    def circuit(x, weights):
        qp.RX(x[0] + weights[0], 0)
        qp.CNOT([0, 1])
        return qp.expval(qp.Z(1))

    def run(seed=None, shots=100, **seeded):
        qnode = qp.QNode(circuit, aer(asymmetric_model(), **options, **seeded), shots=shots)
        return pq.jacobian(qnode, engine=engine, seed=seed)(np.zeros((12, 1)), W[:1]).ravel()

    first = run(3)
    assert np.array_equal(first, run(3, seed_simulator=8))
    assert np.array_equal(run(seed_simulator=8), run(seed_simulator=8))
    assert not np.array_equal(first, run(4))
    assert 0.02 < first.std() < 0.12  # equal samples, each with a deviation of about 0.06
    assert abs(first.mean() - run(shots=None)[0]) < 0.06


def test_statevector_method_gives_probabilities_and_not_a_trajectory():
    expected = pq.jacobian(qp.QNode(triangle, aer(asymmetric_model(), optimization_level=0)))(X, W)
    qnode = qp.QNode(triangle, aer(asymmetric_model(), method="statevector", optimization_level=0))
    for engine in ("auto", "device"):
        np.testing.assert_allclose(pq.jacobian(qnode, engine=engine)(X, W), expected, rtol=0, atol=1e-10)


@pytest.mark.falls_back("Aer's method")
def test_wide_circuits_go_to_aer():
    def circuit(weights):
        qp.RX(weights[0], 0)
        for wire in range(15):
            qp.CNOT([wire, wire + 1])
        return qp.expval(qp.Z(15))

    model = noise.NoiseModel()
    model.add_quantum_error(noise.pauli_error([("XI", 0.25), ("II", 0.75)]), "cx", [14, 15])
    model.add_all_qubit_quantum_error(noise.pauli_error([("ZZ", 0.1), ("II", 0.9)]), "cx", warnings=False)
    qnode = qp.QNode(circuit, aer(model, 16, method="matrix_product_state"))
    with pytest.raises(ValueError, match=r"16 active qubits .* Give it shots"):
        pq.jacobian(qnode)(W[:1])
    assert pq.jacobian(qp.set_shots(qnode, 1000), seed=0)(W[:1]) == pytest.approx(-np.sin(W[0]) / 2, abs=0.08)


@pytest.mark.falls_back("adds relaxation")
def test_scheduled_delays_relax_on_aer():
    def circuit(weights):
        qp.RX(weights[0], 0)
        qp.Barrier([0, 1, 2])
        for _ in range(60):
            qp.CNOT([1, 2])
        qp.Barrier([0, 1, 2])
        return qp.expval(qp.Z(0))

    def qnode(**options):
        backend = AerSimulator.from_backend(BOGOTA)
        return qp.QNode(circuit, qp.device("qiskit.aer", 3, backend=backend, optimization_level=0, **options))

    scheduled = qnode(scheduling_method="alap")
    assert pq.plan(scheduled)(W[:1]).engine == "qiskit"
    waits = 60 * BOGOTA.target["cx"][1, 2].duration
    survival = np.exp(-waits / BOGOTA.qubit_properties(0).t1)
    assert survival < 0.9
    np.testing.assert_allclose(
        pq.jacobian(scheduled)(W[:1]), survival * pq.jacobian(qnode())(W[:1]), rtol=1e-9
    )


def test_changes_to_the_noise_model_are_seen():
    model = asymmetric_model(readout=False)
    jacobian = pq.jacobian(qnode := qp.QNode(triangle, aer(model)))
    seen = [jacobian(X, W)]
    for change in (
        lambda: model.add_quantum_error(weak_channel(2, 7), "cx", [2, 0], warnings=False),
        lambda: with_readout(model),
        lambda: model.add_all_qubit_quantum_error(weak_channel(1, 8), "rz", warnings=False),
    ):
        change()
        seen.append(jacobian(X, W))
        assert abs(seen[-1] - seen[-2]).max() > 1e-4
        np.testing.assert_allclose(seen[-1], pq.jacobian(qnode, engine="device")(X, W), rtol=0, atol=1e-10)


def test_noiseless_uncoupled_pairs_are_reported():
    with pytest.warns(UserWarning, match=r"\[\(2, 0\)\] are noiseless.*noisy_device"):
        pq.jacobian(qp.QNode(triangle, aer(noise.NoiseModel.from_backend(BOGOTA))))(X, W)
    with pytest.raises(ValueError, match="never routes"):
        pq.jacobian(qp.QNode(triangle, aer(compile_backend=BOGOTA)))(X, W)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pq.jacobian(qp.QNode(triangle, bogota()))(X, W)


def test_plain_qnodes_measure_on_noisy_device():
    device = pq.noisy_device(BOGOTA, ["a", "b"], shots=4000, seed=0, initial_layout=[0, 1])

    @qp.qnode(device)
    def circuit(angle):
        qp.RY(angle, "b")
        qp.CNOT(["b", "a"])
        qp.X("a")
        return qp.expval(qp.X("a") @ qp.X("b") + 2 * qp.Z("b")), qp.var(qp.Z("a")), qp.probs()

    exact = np.hstack(qp.set_shots(circuit, None)(1.0))
    ideal = np.hstack(qp.QNode(circuit.func, qp.device("default.qubit", ["a", "b"]))(1.0))
    assert 0.01 < abs(exact - ideal).max() < 0.4
    assert 0 < abs(np.hstack(circuit(1.0)) - exact).max() < 0.12
    assert circuit(np.array([0.1, 0.2]))[2].shape == (2, 4)
    samples = qp.QNode(lambda: (qp.X("b"), qp.sample())[1], device, shots=[50, 200])()
    assert [own.shape for own in samples] == [(50, 2), (200, 2)]
    assert np.array_equal(samples[1].mean(axis=0).round(), [0, 1])


def test_noisy_device_leaves_its_backend_alone():
    backend = AerSimulator.from_backend(BOGOTA)
    before = copy.deepcopy(backend.options.noise_model)
    device = pq.noisy_device(backend, 3)
    pq.jacobian(qp.QNode(triangle, device), engine="device")(X, W)
    device.noise_model.reset()
    assert backend.options.noise_model.noise_qubits == before.noise_qubits == list(range(5))
    assert backend.options.method == "automatic"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "bogota"}, "backend must be a Qiskit backend"),
        ({"wires": 6}, "takes 1 to 5 wires"),
        ({"shots": 0}, "shots"),
        ({"initial_layout": [0, 0, 1]}, "3 different qubits below 5"),
        ({"initial_layout": [0, 1, 5]}, "3 different qubits below 5"),
        ({"optimization_level": 4}, "optimization_level"),
        ({"seed": -1}, "seed"),
    ],
)
def test_noisy_device_checks_its_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pq.noisy_device(**{"backend": BOGOTA, "wires": 3} | arguments)


def test_without_qiskit_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pennylane_qiskit", None)
    with pytest.raises(ImportError, match=r"pip install .pennylane-qntk\[qiskit\]"):
        pq.noisy_device(BOGOTA, 3)


def test_unused_parameters_are_dropped_and_the_rest_keep_their_order():
    experiment = Experiment(lambda p: [qp.RX(p[11], "b"), qp.RY(p[2], "a")], 12, ["b", "a"], None, [])
    transpiled = Transpiler(BOGOTA, ["a", "b"], {"initial_layout": [4, 1]}).experiment(experiment)
    ((_, values),) = transpiled.batches(np.arange(12.0)[None])
    assert values.tolist() == [[2, 11]]
    assert transpiled.qubits == (1, 4)


def test_bit_arrays_are_read_with_bit_zero_first():
    counts = counts_of([BitArray.from_samples(["1000000011"] * 2)])
    assert counts.bits.tolist() == [[1, 1, 0, 0, 0, 0, 0, 0, 0, 1]]
