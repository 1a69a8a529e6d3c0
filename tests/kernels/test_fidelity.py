"""The fidelity kernel against PennyLane's density matrices and qiskit-machine-learning."""

import math
import tracemalloc

import numpy as np
import pennylane as qp
import pytest

import pennylane_qntk as pq
from pennylane_qntk.kernels import overlaps
from pennylane_qntk.kernels.fidelity import dimension

METHODS = ["swap", "ancilla_free", "inversion"]
X = np.random.default_rng(0).uniform(-1.5, 1.5, (4, 2))
X2 = np.random.default_rng(1).uniform(-1.5, 1.5, (3, 2))


def entangled(x):
    qp.IQPEmbedding(x, [0, 1])
    qp.RX(x[0], 1)


def amplitudes(x):
    qp.AmplitudeEmbedding(qp.math.stack([x[0], x[1], x[0] * x[1]]), [0, 1], pad_with=0.5, normalize=True)


def branching(x):
    qp.RY(x[1], 0)
    if x[0] < 0:
        qp.CRX(x[0], [0, 1])


def untraceable(x):
    qp.RY(math.sin(x[0]), 0)
    qp.QubitUnitary(qp.IsingXY.compute_matrix(float(x[1])), [0, 1])


def single_precision(x):
    entangled(x)
    qp.QubitUnitary(qp.Rot.compute_matrix(0.1, 0.2, 0.3).astype(np.complex64), 0)


def damped(x):
    entangled(x)
    qp.AmplitudeDamping(0.3, 0)
    qp.CRY(x[1], [0, 1])


def sometimes_noisy(x):
    entangled(x)
    if x[0] < 0:
        qp.BitFlip(x[1] ** 2 / 3, 1)


def from_density(x):
    qp.QubitDensityMatrix(np.diag([0.7, 0.3]), 0)
    entangled(x)


PURE = [entangled, amplitudes, branching, untraceable]
MIXED = [damped, sometimes_noisy, from_density]


def qnode(gates, device="default.qubit", **options):
    def circuit(x):
        gates(x)
        return qp.expval(qp.Z(0))

    return qp.QNode(circuit, qp.device(device) if isinstance(device, str) else device, **options)


def oracle(gates, left=X, right=None, p=0.0, transform=lambda circuit: circuit):
    @transform
    @qp.qnode(qp.device("default.mixed", wires=2))
    def density(x):
        gates(x)
        return qp.state()

    a, b = (
        np.array([(1 - p) * density(x) + p * np.eye(4) / 4 for x in batch])
        for batch in (left, left if right is None else right)
    )
    return np.einsum("iab,jba->ij", a, b).real


def assert_close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, strict=True)


def deviation(kernel, method, shots):
    variance = kernel * (1 - kernel) if method == "inversion" else 1 - kernel**2
    return np.sqrt(variance.clip(0) / shots)


def test_equals_qiskit_machine_learning():
    kernels = pytest.importorskip("qiskit_machine_learning.kernels")
    from qiskit.circuit.library import zz_feature_map

    reference = kernels.FidelityStatevectorKernel(feature_map=zz_feature_map(4), enforce_psd=False)
    a, b = np.split(np.random.default_rng(2).uniform(0, np.pi, (12, 4)), [7])
    kernel = pq.fidelity_kernel(qnode(lambda x: pq.templates.ZZFeatureMap(x, range(4))))
    assert_close(kernel(a), reference.evaluate(a), 1e-10)
    assert_close(kernel(a, x2=b), reference.evaluate(a, b), 1e-10)


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize(
    ("gates", "device"),
    [(gates, "default.qubit") for gates in PURE]
    + [(gates, "default.mixed") for gates in [entangled, *MIXED]]
    + [(entangled, "lightning.qubit")],
)
@pytest.mark.falls_back("QubitDensityMatrix", "channel depends on the data", "data is converted")
def test_equals_density_matrices(gates, device, p):
    kernel = pq.fidelity_kernel(qnode(gates, device), depolarizing=p)
    for found, right in (kernel(X), X), (kernel(X, X2), X2):
        expected = oracle(gates, X, right, p)
        if gates is branching:  # two samples that leave wire 1 alone have D = 2
            expected += (1 - (1 - p) ** 2) * (1 / 2 - 1 / 4) * np.outer(X[:, 0] >= 0, right[:, 0] >= 0)
        assert_close(found, expected)


@pytest.mark.parametrize("device", ["default.qubit", "default.mixed"])
@pytest.mark.falls_back("not unitary")
def test_what_the_compiled_simulator_refuses_runs_on_the_device(device):
    kernel = pq.fidelity_kernel(qnode(single_precision, device))
    assert (kernel.plan(X).engine, kernel.plan(X).circuits) == ("device", len(X))
    assert_close(kernel(X), oracle(single_precision))


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_a_mid_circuit_measurement_mixes_the_state(engine):
    def measured(x):
        entangled(x)
        qp.cond(qp.measure(0), qp.RY)(x[1], 1)

    def dephased(x):
        entangled(x)
        qp.PhaseFlip(0.5, 0)
        qp.CRY(x[1], [0, 1])

    assert_close(pq.fidelity_kernel(qnode(measured), engine=engine)(X), oracle(dephased))


@pytest.mark.parametrize("engine", ["auto", "device"])
@pytest.mark.parametrize("on_device", [False, True])
def test_noise_transforms_apply_to_each_state(engine, on_device):
    def noisy(target):
        return qp.noise.insert(target, qp.AmplitudeDamping, 0.1)

    def gates(x):
        qp.RY(x[0], 0)
        qp.CRX(x[1], [0, 1])

    circuit = (
        qnode(gates, noisy(qp.device("default.mixed"))) if on_device else noisy(qnode(gates, "default.mixed"))
    )
    assert_close(pq.fidelity_kernel(circuit, engine=engine)(X), oracle(gates, transform=noisy))


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_other_arguments_are_constants_and_measurements_are_ignored(engine):
    @qp.qnode(qp.device("default.qubit"))
    def circuit(scales, x, repeats=1):
        for _ in range(repeats):
            qp.IQPEmbedding(scales * x, ["a", "b"])
        return qp.sample(qp.X("c"))

    scales = np.array([0.5, 2.0])
    expected = oracle(lambda x: qp.IQPEmbedding(scales * x, [0, 1], n_repeats=2), X, X2, 0.2)
    assert_close(
        pq.fidelity_kernel(circuit, depolarizing=0.2, engine=engine)(scales, X, x2=X2, repeats=2), expected
    )


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_integer_and_real_batches_mix(engine):
    integers = np.array([[0, 1], [2, 1]])
    assert_close(
        pq.fidelity_kernel(qnode(entangled), engine=engine)(integers, X), oracle(entangled, integers, X)
    )
    bits = pq.fidelity_kernel(qnode(lambda x: qp.BasisEmbedding(x, [0, 1])), engine=engine)
    assert_close(bits([[0, 1], [1, 1], [0, 1]]), np.array([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]]))


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_torch_data_gives_a_torch_kernel(engine):
    torch = pytest.importorskip("torch")
    circuit = qnode(lambda x: entangled(torch.special.erf(x)))
    found = pq.fidelity_kernel(circuit, engine=engine)(torch.tensor(X))
    assert_close(found.numpy(), oracle(entangled, torch.special.erf(torch.tensor(X)).numpy()))


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_routing_that_differs_between_samples_changes_nothing(engine):
    def gates(x):
        for wire, angle in enumerate([x[0], x[1], x[0] * x[1]]):
            qp.RY(angle, wire)
        if x[0] < 0:
            qp.CNOT([0, 2])

    routed = qp.transforms.transpile(qnode(gates), coupling_map=[(0, 1), (1, 2)])
    assert_close(pq.fidelity_kernel(routed, engine=engine)(X), pq.fidelity_kernel(qnode(gates))(X))


def test_a_changed_closure_is_seen():
    scale = [1.0]
    kernel = pq.fidelity_kernel(qnode(lambda x: entangled(scale[0] * x)))
    kernel(X)
    scale[0] = 2.0
    assert_close(kernel(X), oracle(entangled, 2 * X))


def test_idle_wires_count_neither_in_cost_nor_in_dimension():
    circuit = qnode(entangled, qp.device("default.qubit", wires=60))
    assert dimension(circuit, X) == 4
    assert dimension(qnode(lambda x: (entangled(x), qp.Identity(5))), X) == 8
    assert_close(pq.fidelity_kernel(circuit, depolarizing=0.4)(X), oracle(entangled, p=0.4))


@pytest.mark.parametrize("gates", [entangled, damped])
def test_blocks_change_nothing(gates, monkeypatch):
    monkeypatch.setattr(overlaps, "_BLOCK", 3)
    both, circuit = np.vstack([X, X2]), qnode(gates, "default.mixed")
    assert_close(pq.fidelity_kernel(circuit, depolarizing=0.2)(both), oracle(gates, both, p=0.2))
    assert_close(pq.fidelity_kernel(circuit)(both, X), oracle(gates, both, X))
    sampled = pq.fidelity_kernel(circuit, shots=50)(both)
    assert np.array_equal(sampled, sampled.T)


def test_many_samples_need_little_more_than_states_and_result():
    data = np.random.default_rng(3).normal(size=(3000, 6))
    kernel = pq.fidelity_kernel(qnode(lambda x: qp.IQPEmbedding(x, range(6))), shots=10, depolarizing=0.1)
    kernel(data[:16])
    tracemalloc.start()
    kernel(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= kernel.plan(data).memory < 1.2 * (8 * 3000**2 + 16 * 3000 * 64)


@pytest.mark.parametrize(
    ("gates", "method"),
    [(gates, method) for gates in PURE for method in METHODS] + [(damped, "swap"), (damped, "ancilla_free")],
)
@pytest.mark.falls_back("data is converted")
def test_exact_circuits_equal_density_matrices(gates, method):
    circuit = qnode(gates, "default.mixed" if gates is damped else "default.qubit")
    kernel = pq.fidelity_kernel(circuit, method=method, engine="device")
    assert_close(kernel(X), oracle(gates))
    assert_close(kernel(X[:2], X2), oracle(gates, X[:2], X2))


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("engine", ["auto", "device"])
def test_shots_are_unbiased_with_the_variance_of_the_test(engine, method, p):
    repeats, shots = 30, 40
    kernel = pq.fidelity_kernel(qnode(entangled), shots, p, seed=5, method=method, engine=engine)
    draws = kernel(X[[0] * repeats], X[[1] * repeats]).ravel()
    expected = oracle(entangled, p=p)[0, 1]
    spread = deviation(expected, method, shots)
    assert abs(draws.mean() - expected) < 4 * spread / repeats
    assert draws.std() == pytest.approx(spread, rel=0.1)
    assert_close(draws * shots, np.rint(draws * shots), 1e-9)


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_the_diagonal_is_measured_and_nothing_is_clipped(engine):
    data = np.random.default_rng(4).uniform(-3, 3, (12, 2))
    kernel = pq.fidelity_kernel(qnode(damped, "default.mixed"), shots=10, seed=0, engine=engine)
    found = kernel(data)
    assert np.array_equal(found, found.T) and np.array_equal(found, kernel(data))
    assert found.min() < 0 and len(set(found.diagonal())) > 2


def test_own_shots_and_the_device_seed_are_kept():
    first, second = (
        pq.fidelity_kernel(qnode(entangled, qp.device("default.qubit", seed=1), shots=8)) for _ in range(2)
    )
    found = first(X)
    assert_close(found * 4, np.rint(found * 4))
    assert np.array_equal(found, second(X)) and not np.array_equal(found, first(X))
    assert first.plan(X).shots_per_entry == 8


@pytest.mark.parametrize(("method", "qubits"), [("swap", 5), ("ancilla_free", 4), ("inversion", 2)])
def test_the_plan_counts_the_upper_triangle_and_runs_nothing(method, qubits):
    circuit = qnode(entangled, shots=100)
    kernel = pq.fidelity_kernel(circuit, method=method, engine="device")
    with qp.Tracker(circuit.device) as tracker:
        plan = kernel.plan(X)
        assert not tracker.totals
        kernel(X)
    assert (plan.qubits, plan.circuits, plan.shots, plan.jobs) == (qubits, 10, 1000, 1)
    assert (tracker.totals["shots"], tracker.totals["batches"]) == (plan.shots, plan.jobs)


@pytest.mark.parametrize("method", METHODS)
def test_mitigation_undoes_readout_errors(method):
    aer = pytest.importorskip("qiskit_aer")
    noise = aer.noise.NoiseModel()
    noise.add_all_qubit_readout_error([[0.95, 0.05], [0.15, 0.85]])
    circuit = qnode(entangled, pq.noisy_device(aer.AerSimulator(noise_model=noise), wires=5))
    assert np.abs(pq.fidelity_kernel(circuit, method=method)(X) - oracle(entangled)).max() > 0.05
    assert_close(pq.fidelity_kernel(circuit, method=method, mitigation="readout")(X), oracle(entangled))


def qiskit_device(name):
    pytest.importorskip("pennylane_qiskit")
    from qiskit_aer import AerSimulator

    return qp.device(name, wires=5, **({"backend": AerSimulator()} if name == "qiskit.remote" else {}))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("name", "engine"), [("qiskit.aer", "auto"), ("qiskit.aer", "device"), ("qiskit.remote", "auto")]
)
def test_qiskit_devices_agree_within_shot_noise(name, engine, method, tmp_path):
    circuit = qnode(entangled, qiskit_device(name), shots=2000)
    kernel = pq.fidelity_kernel(circuit, seed=1, method=method, engine=engine, checkpoint=tmp_path)
    plan, expected = kernel.plan(X), oracle(entangled)
    assert plan.engine != "device" and plan.circuits == 10 and plan.jobs <= 1
    assert np.all(np.abs(kernel(X) - expected) <= 4.5 * deviation(expected, method, 2000) + 1e-12)


def test_a_fake_backend_lowers_the_diagonal():
    provider = pytest.importorskip("qiskit_ibm_runtime.fake_provider")
    circuit = qnode(entangled, pq.noisy_device(provider.FakeManilaV2(), wires=5), shots=4000)
    found = pq.fidelity_kernel(circuit, seed=0, method="ancilla_free")(X)
    assert np.all((found.diagonal() > 0.6) & (found.diagonal() < 0.98))
    assert np.corrcoef(found.ravel(), oracle(entangled).ravel())[0, 1] > 0.98


@pytest.mark.parametrize(
    ("circuit", "options", "message"),
    [
        (qnode(entangled), {"shots": 0}, "shots must be"),
        (qnode(entangled), {"shots": 1e30}, "more than can be counted"),
        (qnode(entangled), {"depolarizing": 1.5}, "from 0 to 1"),
        (qnode(entangled), {"method": "hadamard"}, "method must be"),
        (qnode(entangled), {"argnums": 0}, "has no weights"),
        (qnode(entangled, shots=[5, 5]), {}, "shot vector"),
        (qnode(lambda x: None), {}, "no gate"),
        (qnode(lambda x: qp.RX(x, 0)), {}, "broadcasting"),
        (qnode(lambda x: (entangled(x), qp.measure(0, postselect=1))), {}, "postselects"),
        (qnode(lambda x: qp.RX(np.log(x[0]), 0)), {}, "not finite"),
        (qnode(lambda x: [qp.RX(x[0], wire) for wire in range(45)]), {}, "max_memory"),
        (qnode(damped, "default.mixed"), {"method": "inversion"}, "undoes the feature map"),
        (qnode(entangled, qp.device("default.qubit", wires=4)), {"engine": "device"}, "needs 5 wires"),
        (qnode(entangled, shots=100), {"engine": "device", "max_executions": 999}, "1,000 executions"),
    ],
)
def test_errors_say_what_is_wrong(circuit, options, message):
    with pytest.raises(ValueError, match=message):
        pq.fidelity_kernel(circuit, **options)(X)
