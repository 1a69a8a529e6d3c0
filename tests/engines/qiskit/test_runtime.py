import copy
import functools
import inspect
import io
import itertools
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pennylane as qp
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pennylane_qiskit import qiskit_session
from qiskit import qpy
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.transpiler import InstructionProperties
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, pauli_error
from qiskit_ibm_runtime import Batch, SamplerV2
from qiskit_ibm_runtime.exceptions import IBMRuntimeError, RuntimeJobFailureError, RuntimeJobNotFound
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2, FakeSherbrooke

import pennylane_qntk as pq
from pennylane_qntk.engines.qiskit.descriptions import describe
from pennylane_qntk.engines.qiskit.jobs import Jobs, Order
from pennylane_qntk.engines.qiskit.packing import Demand, Limits, pack
from pennylane_qntk.engines.qiskit.record import JobRecord, default_folder

ROOT = Path(__file__).parents[3]
X, WEIGHTS = np.array([0.3, 1.1, 2.0]), np.array([0.4, 0.9])
# A sample and its four shifts, at 200 shots, fill a job.
SPLIT = {"max_job_executions": 1000, "seed": 1}


def model(x, weights):
    qp.RY(x + weights[0], 0)
    qp.CNOT([0, 1])
    qp.RX(weights[1], 1)
    return qp.expval(qp.Z(1))


def remote(backend=None, function=model, shots=200, wires=2, **keywords):
    device = qp.device("qiskit.remote", wires=wires, backend=backend or AerSimulator(), **keywords)
    return qp.QNode(function, device, shots=shots)


def exact(function=model):
    return qp.QNode(function, qp.device("default.qubit"))


def flips(chance):
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(pauli_error([("X", chance), ("I", 1 - chance)]), ["rx", "ry"])
    return noise


def records():
    return sorted(default_folder().glob("*"))


class Job:
    """Raises its `fault` once, in place of a result, as Runtime's jobs do."""

    def __init__(self, local, fault, pubs, sampler):
        self.local, self.fault, self.pubs, self.sampler = local, fault, pubs, sampler
        self.job_id = local.job_id

    def status(self):
        return "ERROR" if isinstance(self.fault, RuntimeJobFailureError) else "DONE"

    def result(self):
        result, fault = self.local.result(), self.fault
        if self.status() == "DONE":
            self.fault = None
        if fault:
            raise fault
        return result


class Service:
    """Keeps every job that Runtime's Sampler is given. `faults` maps a job's position to its fault."""

    def __init__(self):
        self.jobs, self.faults = [], {}

    def job(self, job_id):
        for job in self.jobs:
            if job.job_id() == job_id:
                return job
        raise RuntimeJobNotFound(job_id)

    def hosting(self, backend):
        backend.service = self
        return backend

    def __deepcopy__(self, _):
        return self


@pytest.fixture
def service(monkeypatch):
    service, run = Service(), SamplerV2.run

    def watched(sampler, pubs):
        local = run(sampler, pubs)
        local.result()
        service.jobs.append(Job(local, service.faults.get(len(service.jobs)), pubs, sampler))
        return service.jobs[-1]

    monkeypatch.setattr(SamplerV2, "run", watched)
    return service


def fail(service, call, position=1):
    service.faults[len(service.jobs) + position] = RuntimeJobFailureError("injected")
    with pytest.raises(RuntimeError, match=r"(?s)injected.*Repeat the same call"):
        call()


def spent(service, call):
    before = len(service.jobs)
    return call(), len(service.jobs) - before


def classifier(x, weights):
    pq.templates.ZZFeatureMap(x, wires=range(3))
    pq.templates.RealAmplitudes(weights, wires=range(3))
    return qp.expval(qp.Z(0) @ qp.Z(1) @ qp.Z(2))


def test_the_paper_s_jacobian_with_mitigation_is_one_job(service):
    random = np.random.default_rng(0)
    data, weights = random.uniform(0, 6, (20, 3)), random.uniform(0, 6, 12)
    circuit = remote(FakeBogotaV2(), classifier, 8192, 3)
    plan = pq.plan(circuit, mitigation="readout")(data, weights)
    assert (plan.engine, plan.jobs, len(service.jobs)) == ("qiskit", 1, 0)
    found = pq.jacobian(qp.set_shots(circuit, 512), mitigation="readout", seed=0)(data, weights)
    assert len(service.jobs) == 1 and not records()
    ideal = pq.jacobian(exact(classifier))(data, weights)
    assert np.corrcoef(found.ravel(), ideal.ravel())[0, 1] > 0.95


@pytest.mark.parametrize("shots", [2000, 5003])
def test_bits_wires_and_bases_agree_with_the_exact_jacobian(shots):
    def function(x, weights):
        qp.RY(x + weights[0], "b")
        qp.X("c")
        qp.CRX(weights[1], ["b", "a"])
        return qp.probs(["a", "c", "b"]), qp.expval(qp.X("b") + 0.5 * qp.Y("a"))

    circuit = remote(None, function, shots, ["c", "b", "a"])
    found = pq.jacobian(circuit, seed=0, max_job_executions=7 * shots)(X, WEIGHTS)
    np.testing.assert_allclose(found, pq.jacobian(exact(function))(X, WEIGHTS), atol=4 / np.sqrt(shots))


@pytest.mark.falls_back("transpiled for each set of angles")
def test_data_in_a_state_preparation_resumes(service):
    def function(x, weights):
        qp.AmplitudeEmbedding(x, [0, 1], normalize=True)
        return model(0.0, weights)

    data = np.array([[1.0, 2, 0, 1], [0, 1, 3, 1]])
    jacobian = pq.jacobian(remote(None, function, 2000), seed=0, max_job_executions=10_000)
    fail(service, lambda: jacobian(data, WEIGHTS))
    found, again = spent(service, lambda: jacobian(data, WEIGHTS))
    assert again == 1
    np.testing.assert_allclose(found, pq.jacobian(exact(function))(data, WEIGHTS), atol=0.07)


def test_mitigation_calibrates_the_physical_qubits():
    noise = NoiseModel(["cx", "rz", "sx", "x"])
    noise.add_readout_error(ReadoutError([[0.9, 0.1], [0.3, 0.7]]), [3])
    backend = AerSimulator.from_backend(FakeBogotaV2(), noise_model=noise)
    circuit, ideal = remote(backend, shots=8000, initial_layout=[4, 3]), pq.jacobian(exact())(X, WEIGHTS)
    np.testing.assert_allclose(pq.jacobian(circuit, seed=0)(X, WEIGHTS), 0.6 * ideal, atol=0.03)
    np.testing.assert_allclose(
        pq.jacobian(circuit, seed=0, mitigation="readout")(X, WEIGHTS), ideal, atol=0.05
    )


def test_a_backend_of_127_qubits_works_and_is_not_changed():
    backend = FakeSherbrooke()
    circuit = remote(backend, shots=2000)
    before = copy.deepcopy((dict(backend.options.items()), circuit.device._kwargs))
    found = pq.jacobian(circuit, mitigation="readout", seed=0)(X, WEIGHTS)
    np.testing.assert_allclose(found, pq.jacobian(exact())(X, WEIGHTS), atol=0.08)
    assert (dict(backend.options.items()), circuit.device._kwargs) == before


def test_equal_circuits_share_no_shots_and_a_seed_repeats_the_run(service):
    def function(x, weights):
        qp.RY(x + weights[0], 0)
        return qp.expval(qp.Z(0))

    circuit = remote(AerSimulator(method="statevector", noise_model=flips(0.5)), function, 4226, 1)
    pq.jacobian(circuit, seed=0, max_job_executions=4 * 4226)(np.zeros(2), WEIGHTS)
    shots = np.concatenate([job.result()[0].data.c.array.reshape(-1, 2113) for job in service.jobs])
    assert abs(np.corrcoef(shots) - np.eye(12)).max() < 0.1
    jacobian = pq.jacobian(qp.set_shots(circuit, 50), seed=0, max_job_executions=200)
    np.testing.assert_array_equal(jacobian(np.zeros(2), WEIGHTS), jacobian(np.zeros(2), WEIGHTS))


def test_the_device_s_seed_starts_a_stream_that_goes_on():
    first, second = (pq.qntk(remote(simulator={"seed_simulator": 0})) for _ in range(2))
    found = first(X, WEIGHTS)
    np.testing.assert_array_equal(found, second(X, WEIGHTS))
    assert (found != first(X, WEIGHTS)).any()


@pytest.mark.parametrize(
    ("limits", "jobs"),
    [
        ({}, 1),
        ({"max_circuits": 5}, 3),
        ({"max_experiments": 8}, 2),
        ({"max_shots": 70, "max_circuits": 9}, 5),
    ],
)
def test_limits_of_the_backend_split_the_run_as_planned(service, limits, jobs):
    circuit = remote(type("Limited", (AerSimulator,), limits)())
    assert pq.plan(circuit)(X, WEIGHTS).jobs == jobs
    found = pq.jacobian(circuit, seed=0)(X, WEIGHTS)
    assert len(service.jobs) == jobs
    assert max(pub[2] for job in service.jobs for pub in job.pubs) <= limits.get("max_shots", 200)
    np.testing.assert_allclose(found, pq.jacobian(exact())(X, WEIGHTS), atol=0.2)


def test_a_plan_counts_the_calibration_in_one_batch_only(service):
    def branching(x, weights):
        if x > 1:
            qp.X(1)
        return model(x, weights)

    options = {"mitigation": "readout", "max_job_executions": 1000}
    for circuit, memory in (remote(function=branching), None), (remote(), 6000):
        plan = pq.plan(circuit, max_memory=memory, **options)(X, WEIGHTS)
        _, jobs = spent(
            service, functools.partial(pq.jacobian(circuit, max_memory=memory, **options), X, WEIGHTS)
        )
        assert plan.jobs == jobs == 4


def test_folded_gates_reach_the_backend(service):
    circuit = qp.noise.mitigate_with_zne(
        remote(FakeBogotaV2(), shots=10), [1, 3, 5], qp.noise.fold_global, qp.noise.richardson_extrapolate
    )
    pq.jacobian(circuit)(X[:1], WEIGHTS)
    assert [pub[0].count_ops()["cx"] for pub in service.jobs[0].pubs] == [1, 3, 5]


def test_shots_beyond_those_asked_for_are_dropped(monkeypatch):
    run = SamplerV2.run
    monkeypatch.setattr(SamplerV2, "run", lambda own, pubs: run(own, [(*pub[:2], 224) for pub in pubs]))
    found = pq.jacobian(remote(), seed=0)(X, WEIGHTS)
    np.testing.assert_allclose(found, pq.jacobian(exact())(X, WEIGHTS), atol=0.2)
    np.testing.assert_allclose(found * 200, np.rint(found * 200), atol=1e-9)


def test_a_job_holds_ten_million_executions():
    plan = pq.plan(remote(shots=1000))
    assert [plan(np.zeros(samples), WEIGHTS).jobs for samples in (2000, 2001)] == [1, 2]


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.builds(Demand, st.integers(0, 9), st.integers(1, 3), st.integers(1, 4)), max_size=5),
    st.builds(Limits, st.integers(12, 60), st.none() | st.integers(3, 9), st.booleans()),
)
def test_jobs_hold_every_point_in_order_and_are_full(demands, limits):
    def fits(points):
        own = [demands[k] for k, _ in points]
        return (
            sum(d.repeats * d.shots for d in own) <= limits.executions
            and sum(d.repeats for d in own) <= (limits.circuits or np.inf)
            and (not limits.equal_shots or len({d.shots for d in own}) == 1)
        )

    jobs = [[(k, n) for k, start, stop in job for n in range(start, stop)] for job in pack(demands, limits)]
    assert [p for job in jobs for p in job] == [
        (k, n) for k, d in enumerate(demands) for n in range(d.points)
    ]
    assert all(job and fits(job) for job in jobs)
    assert not any(fits(job + after[:1]) for job, after in itertools.pairwise(jobs))


def test_jobs_use_the_device_s_options_and_its_session_or_batch(service):
    backend = AerSimulator()
    batch = Batch(backend)
    circuit = remote(backend, session=batch, max_execution_time=77, resilience_level=0)
    jacobian = pq.jacobian(circuit, jit=True)
    jacobian(X, WEIGHTS)
    with qiskit_session(circuit.device) as session:
        jacobian(X, WEIGHTS)
    assert [job.sampler.mode for job in service.jobs] == [batch, session]
    assert service.jobs[0].sampler.options.max_execution_time == 77


def test_a_circuit_without_shots_warns_and_gets_the_plugin_s_default(service):
    with pytest.warns(UserWarning, match="1024 shots"):
        pq.jacobian(remote(shots=None))(X, WEIGHTS)
    assert service.jobs[0].pubs[0][2] == 1024


@pytest.mark.parametrize(
    ("keywords", "options", "message"),
    [
        ({"resilience_level": 1}, {}, "resilience_level"),
        ({"execution": {"meas_type": "kerneled"}}, {}, "gives no bits"),
        ({}, {"max_job_executions": 199}, "needs 200 shots"),
        ({}, {"max_job_executions": 0}, "max_job_executions"),
        ({}, {"max_executions": 2999}, "max_executions"),
        ({}, {"checkpoint": False}, "checkpoint"),
        ({}, {"checkpoint": Path(__file__) / "jobs"}, "checkpoint"),
    ],
)
def test_bad_settings_are_refused_before_the_first_job(service, keywords, options, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        pq.jacobian(remote(**keywords), **options)(X, WEIGHTS)
    assert not service.jobs


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("transform", "keywords"),
    [
        (pq.jacobian, {}),
        (pq.qntk, {"x2": X[2:]}),
        (functools.partial(pq.train, learning_rate=0.1, steps=1), {"y": X[:2] / 2}),
    ],
    ids=["jacobian", "x2", "train"],
)
def test_a_failed_run_resumes_to_the_unbroken_result(service, transform, keywords, jit):
    transformed = transform(remote(), mitigation="readout", jit=jit, **SPLIT)

    def run():
        found = transformed(X[:2], WEIGHTS, **keywords)
        return getattr(found, "outputs", found)

    unbroken, jobs = spent(service, run)
    fail(service, run, jobs - 2)
    resumed, again = spent(service, run)
    assert again == 2 and not records()
    np.testing.assert_array_equal(resumed, unbroken)


def test_equal_jobs_of_one_run_keep_their_own_results(service):
    circuit = remote()

    def outputs():
        return pq.train(circuit, learning_rate=1e-300, steps=3)(X, WEIGHTS, y=X).outputs

    _, jobs = spent(service, outputs)
    fail(service, outputs, jobs - 1)
    found, again = spent(service, outputs)
    assert again == 1 and len(np.unique(found, axis=0)) == 4
    assert (found != outputs()).any()


def test_a_module_s_run_is_calibrated_once_and_resumes_as_a_whole(service):
    circuit = remote(function=lambda inputs, weights: model(inputs[0], weights))
    layer, data = pq.nn.QuantumLayer(circuit, {"weights": 2}).double(), torch.tensor(X[:, None])

    def run():
        return pq.qntk(layer, mitigation="readout", seed=1)(data).detach()

    unbroken, jobs = spent(service, run)
    assert sum(not pub[0].parameters for job in service.jobs for pub in job.pubs) == 2
    # The kernel takes two Jacobians. They are equal jobs, and neither may be answered by the other's record.
    assert sum(job.pubs[-1][1].shape[0] == 15 for job in service.jobs) == 2
    fail(service, run, jobs - 1)
    resumed, again = spent(service, run)
    assert again == 1 < jobs and not records()
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_an_estimator_s_fit_resumes_without_a_random_state(service):
    options = {"method": "inversion", "max_job_executions": 400}
    feature_map = remote(function=lambda x: model(x[0], WEIGHTS))
    fit = functools.partial(
        pq.kernels.NoisyKernelRidge(feature_map, kernel_options=options).fit, X[:, None], X
    )
    fail(service, fit, 2)
    assert spent(service, fit)[1] == 1 and not records()


def test_a_record_serves_nothing_but_its_own_call(service):
    def other_model(x, weights):
        qp.X(0)
        return model(x, weights)

    def jobs(backend=None, function=model, shots=200, data=X, weights=WEIGHTS, seed=1, **keywords):
        circuit = remote(backend or AerSimulator(noise_model=flips(0.1)), function, shots, **keywords)
        jacobian = pq.jacobian(circuit, max_job_executions=1000, seed=seed)
        return spent(service, lambda: jacobian(data, weights))[1]

    fail(service, jobs, 2)
    kept = records()
    changes = [
        {"backend": AerSimulator(noise_model=flips(0.2))},
        {"backend": FakeBogotaV2()},
        {"function": other_model},
        {"shots": 199},
        {"data": X + np.array([0, 0, 1e-12])},
        {"weights": WEIGHTS + 1e-12},
        {"seed": 2},
        {"seed": np.random.default_rng(2)},
        {"simulator": {"noise_model": flips(0.3)}},
    ]
    assert [jobs(**change) for change in changes] == [3] * len(changes)
    assert records() == kept
    assert jobs(max_execution_time=500) == 1


@pytest.mark.parametrize("is_hosted", [False, True])
def test_an_interrupted_job_is_collected_and_not_submitted_again(service, is_hosted):
    jacobian = pq.jacobian(remote(service.hosting(AerSimulator()) if is_hosted else None), **SPLIT)
    service.faults[1] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        jacobian(X, WEIGHTS)
    assert len(service.jobs) == (3 if is_hosted else 2)
    found = jacobian(X, WEIGHTS)
    assert len(service.jobs) == 3 and not records()
    np.testing.assert_allclose(found, pq.jacobian(exact())(X, WEIGHTS), atol=0.25)


def test_only_jobs_that_the_service_failed_or_lost_are_submitted_again(service, monkeypatch):
    jacobian = pq.jacobian(remote(service.hosting(AerSimulator())), max_job_executions=800)
    service.faults = {0: ConnectionError(), 1: RuntimeJobFailureError("failed"), 2: ConnectionError()}
    with pytest.raises(RuntimeError, match="1 of the 4 jobs"):
        jacobian(X, WEIGHTS)

    def offline(_):
        raise IBMRuntimeError("offline")

    with monkeypatch.context() as patch, pytest.raises(IBMRuntimeError):
        patch.setattr(service, "job", offline)
        jacobian(X, WEIGHTS)
    assert len(service.jobs) == 4
    del service.jobs[2]
    service.faults = {}
    with pytest.warns(UserWarning, match="no longer knows"):
        assert spent(service, lambda: jacobian(X, WEIGHTS))[1] == 2


def test_a_run_resumes_after_a_recalibration_has_changed_the_best_layout(service):
    backend = service.hosting(FakeBogotaV2())
    jacobian = pq.jacobian(remote(backend), mitigation="readout", **SPLIT)

    def last_pair():
        circuit = service.jobs[-1].pubs[-1][0]
        return next(
            tuple(circuit.find_bit(q).index for q in i.qubits) for i in circuit.data if i.name == "cx"
        )

    fail(service, lambda: jacobian(X, WEIGHTS), 3)
    pair = last_pair()
    for qubits in pair, pair[::-1]:
        backend.target.update_instruction_properties("cx", qubits, InstructionProperties(4e-7, 0.4))
    assert spent(service, lambda: jacobian(X, WEIGHTS))[1] == 1
    assert last_pair() == pair and not records()
    jacobian(X, WEIGHTS)
    assert set(last_pair()) != set(pair)


CRASH = """
import os, numpy as np, pennylane as qp, pennylane_qntk as pq
from qiskit_ibm_runtime import SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2
run, jobs = SamplerV2.run, iter(range(2))
SamplerV2.run = lambda *args: os._exit(9) if next(jobs, None) is None else run(*args)
@qp.qnode(qp.device("qiskit.remote", wires=2, backend=FakeBogotaV2()), shots=200)
{model}
pq.jacobian(model, checkpoint={folder!r}, **{options})(np.array({x}), np.array({weights}))
"""


def test_a_new_process_resumes_after_a_crash(service, tmp_path):
    script = CRASH.format(
        model=inspect.getsource(model),
        folder=str(tmp_path),
        options=SPLIT,
        x=X.tolist(),
        weights=WEIGHTS.tolist(),
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    jacobian = pq.jacobian(remote(FakeBogotaV2()), checkpoint=tmp_path, **SPLIT)
    resumed, jobs = spent(service, lambda: jacobian(X, WEIGHTS))
    assert jobs == 1
    np.testing.assert_array_equal(resumed, jacobian(X, WEIGHTS))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"0": ', '"0": 1'), "checksum"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_record_is_refused_and_kept(service, damage, message):
    jacobian = pq.jacobian(remote(), **SPLIT)
    fail(service, lambda: jacobian(X, WEIGHTS))
    (path,) = (path for path in records() if json.loads(path.read_text())["content"]["counts"])
    path.write_text(text := damage(path.read_text()))
    with pytest.raises(ValueError, match=message):
        jacobian(X, WEIGHTS)
    assert len(service.jobs) == 2 and path.read_text() == text


def test_a_circuit_is_known_by_its_angles_and_not_by_its_objects():
    def circuit(scale):
        found, (a, b) = QuantumCircuit(1), map(Parameter, "ab")
        found.rz(scale * a - b / 3 + np.pi, 0)
        return found

    stream = io.BytesIO()
    qpy.dump(circuit(2), stream)
    (loaded,) = qpy.load(io.BytesIO(stream.getvalue()))
    assert describe(loaded) == describe(circuit(2)) != describe(circuit(2 + 1e-9))


def test_a_record_of_version_1_is_read(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/record_v1", tmp_path, dirs_exist_ok=True)
    waiting = SimpleNamespace(status=lambda: "QUEUED", job_id=lambda: "job-2", result=lambda: [{"11": 8}])
    jobs = Jobs(JobRecord(tmp_path), "fake_bogota", SimpleNamespace(job={"job-2": waiting}.get))
    found = jobs.complete([Order(key, pytest.fail, list) for key in ("finished", "submitted")])
    assert found == [{"00": 5, "10": 3}, {"11": 8}]


def test_the_tutorial_resumes_where_it_failed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = SimpleNamespace(**runpy.run_path(str(ROOT / "tutorials/ibm_workflow.py")))
    assert (found.plan.jobs, found.before, found.resubmitted) == (4, 3, 2)
    assert 0.3 < np.trace(found.noisy) / np.trace(found.ideal) < 0.9
