"""A forked child finds no lock held by a thread that it has lost."""

import contextlib
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pennylane as qp
import pytest
from numba.core.compiler_lock import global_compiler_lock
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2

import pennylane_qntk as pq
from pennylane_qntk.circuits.source import alone_in_pennylane
from pennylane_qntk.engines.simulator.cpu import engine
from pennylane_qntk.support import fallbacks
from pennylane_qntk.support.blas import quiet_blas
from pennylane_qntk.support.forks import fork_safe_lock
from tests.support.oracle import assert_close

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-?threaded"),
]

X, W = np.linspace(0, 1, 5), np.array([0.3])


def rotations(x, w):
    qp.RY(x + w[0], 0)
    return qp.expval(qp.Z(0))


def check_a_jacobian():
    found = pq.jacobian(qp.QNode(rotations, qp.device("default.qubit")))(X, W)
    assert_close(found[:, 0], -np.sin(X + W))


def succeeds_in_a_child(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode == 0


@contextlib.contextmanager
def another_thread_in(context):
    entered, leave = threading.Event(), threading.Event()

    def stay():
        with context:
            entered.set()
            leave.wait()

    thread = threading.Thread(target=stay)
    thread.start()
    entered.wait()
    try:
        yield leave
    finally:
        leave.set()
        thread.join()


@pytest.mark.parametrize(
    "context", [qp.queuing.AnnotatedQueue, qp.tape.QuantumTape, alone_in_pennylane, lambda: quiet_blas(10**6)]
)
def test_a_child_works_whatever_another_thread_was_in(context):
    def work():
        assert not qp.QueuingManager.recording()
        with qp.tape.QuantumTape(), quiet_blas(10**6):
            check_a_jacobian()

    check_a_jacobian()
    with another_thread_in(context()):
        assert succeeds_in_a_child(work)


def test_the_forking_thread_keeps_its_own_queue_and_locks():
    def work():
        qp.X(0)
        assert queue.queue == [qp.X(0)]
        lock.release()  # raises unless it is held

    with qp.queuing.AnnotatedQueue() as queue, (lock := fork_safe_lock()):
        assert succeeds_in_a_child(work)


@pytest.mark.skipif(not hasattr(engine.SimulatorEngine._spread, "lock"), reason="gone since Python 3.12")
def test_the_locks_of_cached_properties_are_freed():
    lock = engine.SimulatorEngine._spread.lock
    with another_thread_in(lock):
        assert succeeds_in_a_child(lock.acquire)


def test_a_fork_waits_for_the_compiler():
    with another_thread_in(global_compiler_lock) as leave:
        threading.Timer(0.2, leave.set).start()
        assert succeeds_in_a_child(global_compiler_lock.acquire)
    assert not global_compiler_lock.is_locked()


def test_a_child_starts_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(engine, "_LONG_PIECE_SECONDS", 0)
    check_a_jacobian()
    assert succeeds_in_a_child(check_a_jacobian)


@pytest.mark.parametrize("engine", ["auto", "device"])
@pytest.mark.parametrize(
    "device", [lambda: pq.noisy_device(FakeBogotaV2(), 1), lambda: qp.device("qiskit.aer", wires=1)]
)
@pytest.mark.falls_back("forks its workers")
def test_qiskit_devices_are_kept_out_of_a_forking_pool(device, engine, monkeypatch):
    monkeypatch.setattr(fallbacks, "_already_warned", set())
    circuit = qp.QNode(rotations, device(), shots=100)
    expected = pq.jacobian(circuit, engine=engine, seed=0)(X, W)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        monkeypatch.setattr(pool, "submit", lambda *_: pytest.fail("A forked worker would hang."))
        with pytest.warns(fallbacks.FallbackWarning, match="spawn"):
            assert_close(pq.jacobian(circuit, engine=engine, seed=0, executor=pool)(X, W), expected, 0)


def test_other_devices_use_a_forking_pool():
    circuit = qp.QNode(rotations, qp.device("default.qubit"))
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert_close(pq.jacobian(circuit, executor=pool)(X, W)[:, 0], -np.sin(X + W))
        assert set(multiprocessing.active_children()) - others
