"""Ctrl-C stops a sweep part of the way through, and the next call is right."""

import _thread
import signal
import threading

import numpy as np
import pennylane as qp
import pytest

import pennylane_qntk as pq
from pennylane_qntk.engines.simulator.cpu import engine
from pennylane_qntk.support import threads as workers
from tests.support.oracle import assert_close


def ring(qubits, device="default.qubit"):
    @qp.qnode(qp.device(device))
    def circuit(x, w):
        for layer in w:
            for wire in range(qubits):
                qp.RY(layer[wire] + x, wire)
                qp.CRX(0.3, [wire, (wire + 1) % qubits])
            if device == "default.mixed":
                qp.DepolarizingChannel(0.01, 0)
        return qp.expval(qp.Z(0))

    return circuit


def assert_a_small_jacobian_is_right(repeats=8):
    circuit, X, w = ring(3), np.linspace(0, 1, 5), qp.numpy.ones((2, 3))
    expected = qp.jacobian(lambda w: circuit(X, w))(w).reshape(5, -1)
    assert_close(pq.jacobian(circuit)(np.tile(X, repeats), w), np.tile(expected, (repeats, 1)))


@pytest.fixture
def ctrl_c_raises():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize(
    ("device", "qubits", "samples"),
    [("default.qubit", 20, 1), ("default.qubit", 17, 24), ("default.mixed", 8, 1)],
)
def test_an_interrupt_ends_every_sweep_early(device, qubits, samples, monkeypatch):
    sweep, first, ended, completed = engine.sweep, threading.Lock(), threading.Semaphore(0), []

    def interrupted_sweep(*arguments):
        if first.acquire(blocking=False):
            threading.Timer(0.01, _thread.interrupt_main).start()
        completed.append(sweep(*arguments))
        ended.release()
        return completed[-1]

    assert_a_small_jacobian_is_right()  # compiles
    with monkeypatch.context() as patch:
        patch.setattr(engine, "sweep", interrupted_sweep)
        with pytest.raises(KeyboardInterrupt):
            pq.jacobian(ring(qubits, device), progress=False)(np.ones(samples), np.ones((60, qubits)))
    assert ended.acquire(timeout=120)
    assert not any(completed)

    assert_a_small_jacobian_is_right()
    monkeypatch.setattr(engine, "_LONG_PIECE_SECONDS", 0)  # the threads that were halted work again
    assert_a_small_jacobian_is_right(4000)


def test_a_small_call_stays_on_the_calling_thread(monkeypatch):
    sweep, threads = engine.sweep, set()
    monkeypatch.setattr(engine, "sweep", lambda *args: threads.add(threading.get_ident()) or sweep(*args))
    assert_a_small_jacobian_is_right()
    assert threads == {threading.get_ident()}


def test_a_wide_matrix_counts_as_long_work(monkeypatch):
    matrix = np.linalg.qr(np.random.default_rng(0).normal(size=(256, 256)))[0]

    @qp.qnode(qp.device("default.qubit"))
    def circuit(x, w):
        qp.RY(w[0] + x, 0)
        for start in (0, 4) * 15:
            qp.QubitUnitary(matrix, range(start, start + 8))
        return qp.expval(qp.Z(4))

    threads = set()
    monkeypatch.setattr(engine, "sweep", lambda *_: threads.add(threading.get_ident()) or True)
    pq.jacobian(circuit)(np.ones(80), np.ones(1))
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("threads", [1, 2])
def test_long_tasks_report_their_progress_and_their_errors(threads):
    progress = workers.Progress(10, False)
    workers.run_all(lambda task: task, [1, 2, 3, 4], threads, progress, are_long=True)
    assert progress.done == 10
    with pytest.raises(ZeroDivisionError):
        workers.run_all(lambda task: 1 // task, [1, 0, 1], threads, progress, are_long=True)
