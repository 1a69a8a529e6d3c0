"""Executors, Dask, forks and GPUs give what one process on the CPU gives."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pennylane as qp
import pytest
import torch
from dask.distributed import Client, LocalCluster

import pennylane_qntk as pq
from tests.support.oracle import assert_close

SCALE = 1.0
X, W = np.random.default_rng(0).normal(size=(70, 4)), np.random.default_rng(1).normal(size=(2, 2, 3))


def function(x, w):
    qp.AmplitudeEmbedding(x, [0, 1], normalize=True)
    qp.StronglyEntanglingLayers(SCALE * w, [0, 1])
    if x[0] > 1:
        qp.X(0)
    return qp.var(qp.Z(0) + qp.X(1)), qp.probs([1])


def circuit(device="default.qubit", shots=None):
    return qp.QNode(function, qp.device(device), shots=shots)


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("device", ["default.qubit", "lightning.qubit"])
@pytest.mark.parametrize("engine", ["auto", "device"])
def test_threads_give_the_same_kernels(device, engine):
    data = X[: 20 if engine == "auto" else 2]
    with ThreadPoolExecutor(3) as executor:
        assert_close(
            pq.qntk(circuit(device), engine=engine, executor=executor)(data, W), pq.qntk(circuit())(data, W)
        )
        assert_close(pq.dqntk(circuit(device), executor=executor)(data, W), pq.dqntk(circuit())(data, W))


def test_processes_see_a_global_that_changed_after_they_started(monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        jacobian = pq.jacobian(circuit(), executor=executor)
        before = jacobian(X, W)
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        assert_close(jacobian(X, W), pq.jacobian(circuit())(X, W))
        assert np.abs(jacobian(X, W) - before).max() > 0.1


@pytest.mark.parametrize("device", ["default.qubit", "default.mixed"])
def test_seeded_shots_do_not_depend_on_the_workers(device, client):
    def run(executor):
        return pq.jacobian(circuit(device, 100), seed=3, max_memory=1 << 16, executor=executor)(X[:30], W)

    assert pq.plan(circuit("default.qubit", 100), max_memory=1 << 16)(X[:30], W).jobs > 2
    with ThreadPoolExecutor(1) as one:
        assert_close(run(one), run(None), 0)
    assert_close(run(client), run(None), 0)


def test_unseeded_chunks_do_not_repeat_each_other_s_shots(client):
    equal = np.tile(X[0], (40, 1))
    rows = pq.jacobian(circuit(shots=1000), max_memory=1 << 16, executor=client)(equal, W).reshape(40, -1)
    assert len(np.unique(rows, axis=0)) == 40


def test_a_bad_sample_is_named(client):
    data = X.copy()
    data[41] = 0
    with pytest.raises(ValueError, match=r"x\[41\]"):
        pq.jacobian(circuit(), executor=client)(data, W)


def test_a_killed_dask_worker_loses_nothing(client):
    @qp.qnode(qp.device("default.qubit"))
    def deep(x, w):
        qp.AngleEmbedding(x, range(4))
        qp.StronglyEntanglingLayers(w, range(12))
        return qp.expval(qp.Z(0))

    data, weights = np.resize(X, (8000, 4)), np.ones((8, 12, 3))
    processes, killed = client.run(os.getpid), []

    def kill_one_at_work():
        deadline = time.monotonic() + 60
        while not killed and time.monotonic() < deadline:
            killed.extend([address for address, tasks in client.processing().items() if tasks][:1])
        os.kill(processes[killed[0]], signal.SIGKILL)

    killer = threading.Thread(target=kill_one_at_work)
    killer.start()
    found = pq.jacobian(deep, executor=client, progress=False)(data, weights)
    killer.join()
    assert killed
    assert_close(found, np.resize(pq.jacobian(deep)(X, weights), found.shape))


def kernel_in_a_child(queue, data):
    queue.put(pq.qntk(circuit())(data, W)[:3, :3])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_call_after_a_fork_is_right_and_does_not_hang():
    data = np.resize(X, (1500, 4))
    expected = pq.qntk(circuit())(data, W)[:3, :3]  # starts this process's threads
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=kernel_in_a_child, args=(queue, data), daemon=True)
    child.start()
    assert_close(queue.get(timeout=60), expected)
    child.join()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_go_in_and_come_out():
    data, weights = torch.tensor(X, device="cuda"), torch.tensor(W, device="cuda")
    kernel = pq.qntk(circuit())(data, weights)
    assert kernel.is_cuda
    assert_close(kernel.cpu(), pq.qntk(circuit())(X, W))
    layer = pq.nn.QuantumLayer(
        qp.QNode(lambda inputs, w: function(inputs, w), qp.device("default.qubit")), {"w": W.shape}
    )
    expected = pq.qntk(layer)(X)
    layer.cuda()(data.float()).sum().backward()
    assert layer.w.grad.is_cuda
    assert_close(pq.qntk(layer)(data).cpu(), expected)
