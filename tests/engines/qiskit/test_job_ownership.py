"""A remote run owns its record: no other run deletes it or uses its shots."""

import functools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pennylane as qp
import pytest
import torch
from qiskit.transpiler import InstructionProperties
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime import SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2

import pennylane_qntk as pq
from pennylane_qntk.engines.qiskit import runtime
from pennylane_qntk.engines.qiskit.descriptions import describe_call
from pennylane_qntk.engines.qiskit.record import JobRecord
from tests.engines.qiskit.test_runtime import SPLIT, WEIGHTS, X, fail, model, records, remote, service, spent

__all__ = ["service"]


def trained_outputs(circuit, steps, **options):
    return pq.train(circuit, learning_rate=0.1, steps=steps, **options)(X[:1], WEIGHTS, y=X[:1]).outputs


@pytest.mark.parametrize("other_steps", [0, 2, 3, 5])
def test_another_call_leaves_an_unfinished_run_alone(service, other_steps):
    circuit = remote()
    unbroken = trained_outputs(circuit, 4, seed=1)
    fail(service, lambda: trained_outputs(circuit, 4, seed=1), 3)
    kept = records()
    assert spent(service, lambda: trained_outputs(circuit, other_steps, seed=1))[1] == other_steps + 1
    assert records() == kept
    resumed, jobs = spent(service, lambda: trained_outputs(circuit, 4, seed=1))
    assert jobs == 2 and not records()
    np.testing.assert_array_equal(resumed, unbroken)


@pytest.mark.parametrize(
    ("transform", "keywords"),
    [
        (functools.partial(pq.train, learning_rate=0.2, steps=2), {"y": X}),
        (functools.partial(pq.train, learning_rate=0.1, steps=2), {"y": -X}),
        (functools.partial(pq.train, learning_rate=0.1, steps=2, loss="mean"), {"y": X}),
    ],
)
def test_a_call_of_the_same_cost_leaves_an_unfinished_run_alone(service, transform, keywords):
    def run(**options):
        return pq.train(remote(), learning_rate=0.1, steps=2, **options)(X, WEIGHTS, y=X)

    fail(service, run, 2)
    assert spent(service, lambda: transform(remote())(X, WEIGHTS, **keywords))[1] == 3
    assert spent(service, lambda: run(progress=False, max_executions=10**6))[1] == 1 and not records()


def test_another_call_leaves_the_transpiled_circuits_of_an_unfinished_run(service):
    backend = service.hosting(FakeBogotaV2())
    jacobian = pq.jacobian(remote(backend), **SPLIT)
    fail(service, lambda: jacobian(X, WEIGHTS), 2)
    circuit = service.jobs[-1].pubs[-1][0]
    pair = next(tuple(circuit.find_bit(q).index for q in i.qubits) for i in circuit.data if i.name == "cx")
    jacobian(X[:1] + 1, WEIGHTS)
    for qubits in pair, pair[::-1]:
        backend.target.update_instruction_properties("cx", qubits, InstructionProperties(4e-7, 0.4))
    assert spent(service, lambda: jacobian(X, WEIGHTS))[1] == 1 and not records()


def test_an_interrupted_training_run_is_free_to_resume(service):
    circuit = remote()
    service.faults[2] = KeyboardInterrupt()
    with pytest.warns(RuntimeWarning, match="interrupted"):
        begun = trained_outputs(circuit, 3)
    resumed = trained_outputs(circuit, 3)
    assert len(service.jobs) == 4 and not records()
    np.testing.assert_array_equal(resumed[:2], begun)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("first_fails", [False, True])
def test_equal_calls_on_two_threads_have_their_own_jobs(monkeypatch, jit, first_fails):
    waiting, go_on, jobs, run = threading.Event(), threading.Event(), [], SamplerV2.run

    def queued(sampler, pubs):
        jobs.append(pubs)
        if len(jobs) == 3:
            waiting.set()
            assert go_on.wait(120)
            if first_fails:
                raise ConnectionError
        return run(sampler, pubs)

    monkeypatch.setattr(SamplerV2, "run", queued)
    train = pq.train(remote(shots=2000), learning_rate=0.1, steps=2, jit=jit)
    call = functools.partial(train, X, WEIGHTS, y=X)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(call)
        assert waiting.wait(120)
        try:
            second = call()
        finally:
            go_on.set()
        assert isinstance(first.exception(), ConnectionError) == first_fails
    first = call() if first_fails else first.result()
    assert len(jobs) == 6 + first_fails and not records()
    assert (first.outputs != second.outputs).any(axis=1).all()


HOLD = """
import sys
from pennylane_qntk.engines.qiskit.record import JobRecord
record = JobRecord(sys.argv[1])
record.claim("first", "call")
record.write("first", "paid")
print(flush=True)
sys.stdin.read()
"""


def test_a_record_is_taken_over_only_once_its_process_has_ended(tmp_path):
    def claimed():
        record = JobRecord(tmp_path)
        record.claim("first", "call")
        return record

    command = [sys.executable, "-c", HOLD, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        beside = claimed()
        holder.kill()
    heir, late = claimed(), claimed()
    assert [record.read("first") for record in (beside, heir, late)] == [None, "paid", None]
    for record in beside, heir, late:
        record.retire()
        record.release()
    assert not list(tmp_path.iterdir())


def test_a_layer_s_failed_batch_resumes(service):
    circuit = remote(function=lambda inputs, weights: model(inputs[0], weights))
    layer = pq.nn.QuantumLayer(circuit, {"weights": 2}, max_job_executions=200).double()
    forward = torch.no_grad()(lambda: layer(torch.tensor(X[:, None])))
    fail(service, forward, 2)
    assert spent(service, forward)[1] == 1 and not records()


def unequal_shots(backend):
    def function(x, weights):
        qp.RY(x + weights[0], 0)
        return qp.expval(9 * qp.Z(0) + qp.X(0))

    return qp.transforms.split_non_commuting(remote(backend, function, 1000), shot_dist="weighted")


def test_the_circuits_of_a_job_have_equal_shots(service):
    circuit = unequal_shots(service.hosting(AerSimulator()))
    pq.jacobian(circuit)(X, WEIGHTS)
    assert sorted([pub[2] for pub in job.pubs] for job in service.jobs) == [[100], [900]]
    assert pq.plan(circuit)(X, WEIGHTS).jobs == 2


def test_a_record_without_an_owner_resumes_even_with_unequal_shots(service, monkeypatch):
    jacobian = pq.jacobian(unequal_shots(service.hosting(AerSimulator())), max_job_executions=4000)
    pack = runtime.pack
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "pack", lambda work, limits: pack(work, limits._replace(equal_shots=False)))
        fail(service, lambda: jacobian(X, WEIGHTS), 0)
    assert any(len({pub[2] for pub in job.pubs}) == 2 for job in service.jobs)
    for path in records():
        assert json.loads(path.read_text())["version"] == 1
        path.rename(path.with_name(path.name.partition(".")[0] + ".json"))
    assert spent(service, lambda: jacobian(X, WEIGHTS))[1] == 1 and not records()


def test_a_call_is_known_by_its_settings_and_not_by_its_objects():
    def call(rate=0.1, y=X, **options):
        optimiser = torch.optim.SGD([torch.ones(2, requires_grad=True)], lr=rate)
        return describe_call((functools.partial(pq.train, learning_rate=optimiser), lambda: 0, y, options))

    assert json.dumps(call()) == json.dumps(call(y=X.copy(), progress=False, max_executions=10))
    assert all(call() != other for other in (call(rate=0.2), call(y=X + 1e-9), call(steps=1)))
