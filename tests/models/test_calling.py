"""The ways to call a transform, and when it reads the circuit again."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pennylane as qp
import pytest

import pennylane_qntk as pq
from tests.support.models import (
    ONE_OUTPUT,
    W,
    X,
    Y,
    engines,
    jit_or_not,
    one_output,
    qnode,
    refused,
)
from tests.support.oracle import assert_close, oracle_of

SCALE = 1.0

both_transforms = pytest.mark.parametrize("name", ["jacobian", "qntk"])


def expected_of(name, jacobian):
    return jacobian if name == "jacobian" else jacobian @ jacobian.T


@both_transforms
@pytest.mark.parametrize("home", [pq, qp.transforms], ids=["pq", "qp.transforms"])
def test_function_and_decorator_forms_agree(home, name):
    transform = getattr(home, name)

    @transform
    @qp.qnode(qp.device("default.qubit"))
    def bare(x, w):
        return one_output(x, w)

    @transform(inputs="point", argnums=0, jit=True)
    @qp.qnode(qp.device("default.qubit"))
    def with_options(w, point, constant):
        return one_output(point + constant, w)

    expected = expected_of(name, ONE_OUTPUT.jacobian)
    assert_close(transform(qnode())(X, W), expected)
    assert_close(bare(X, W), expected)
    assert_close(with_options(W, X, np.zeros(2)), expected)


def test_plan_and_forecast_work_as_decorators():
    assert pq.plan(engine="device")(qnode())(X, W).engine == "device"
    assert_close(pq.forecast(learning_rate=0.1)(qnode())(X, W, y=Y).train(0), ONE_OUTPUT.outputs)


def test_the_qnode_is_left_as_it_was():
    circuit = qnode()
    pq.qntk(circuit)(X, W)
    assert_close(circuit(X[0], W), ONE_OUTPUT.outputs[0])


def test_a_function_that_is_no_qnode_is_an_error():
    with refused("(?i)qnode"):
        pq.qntk(one_output)(X, W)


def test_a_call_inside_another_recording_adds_no_gates_to_it():
    with qp.queuing.AnnotatedQueue() as queue:
        pq.qntk(qnode())(X, W)
    assert not queue.queue


def tape_of(angles, measurements, trainable=None):
    a, b, c, d, e = angles
    gates = [qp.RY(a, 0), qp.RX(b, "q"), qp.CRot(c, d, e, [0, "q"]), qp.H(0)]
    return qp.tape.QuantumScript(gates, measurements(), trainable_params=trainable)


@both_transforms
@pytest.mark.parametrize("trainable", [None, [1], [0, 3, 4]], ids=str)
@pytest.mark.parametrize(
    "measurements",
    [
        lambda: [qp.expval(qp.Z(0) @ qp.Y("q"))],
        lambda: [qp.probs(["q", 0]), qp.expval(qp.X("q"))],
        lambda: [qp.var(qp.Z(0) + qp.X("q"))],
    ],
    ids=["expval", "probs_and_expval", "var_of_a_sum"],
)
def test_a_tape_gives_tapes_and_their_postprocessing(measurements, trainable, name):
    def circuit(x, w):
        with qp.QueuingManager.stop_recording():
            tape = tape_of(w, measurements)
        return [qp.apply(item) for item in tape][len(tape.operations) :]

    angles = np.array([0.3, -0.8, 1.1, 0.5, 0.7])
    jacobian = oracle_of(qnode(circuit), [0.0], angles).jacobian[:, trainable or slice(None)]
    tapes, postprocessing = getattr(pq, name)(tape_of(angles, measurements, trainable))
    assert_close(postprocessing(qp.device("default.qubit").execute(tapes)), expected_of(name, jacobian))


def test_the_tapes_of_a_tape_keep_its_shots():
    tape = tape_of(np.ones(5), lambda: [qp.expval(qp.Z(0))]).copy(shots=17)
    tapes, _ = pq.qntk(tape)
    assert {shifted.shots.total_shots for shifted in tapes} == {17}


@jit_or_not
@engines
def test_the_published_kernel_of_a_variational_eigensolver(engine, jit):
    """Zhang, Liu, Wu, Jiang and Zhuang, arXiv:2311.18144."""
    coupling = qp.X(0) @ qp.X(1) + qp.Y(0) @ qp.Y(1) + 4 * qp.Z(0) @ qp.Z(1)
    hamiltonian = -coupling - 4 * (qp.Z(0) + qp.Z(1))

    @qp.qnode(qp.device("default.qubit"))
    def energy(p):
        for layer in range(4):
            for wire in range(2):
                qp.RY(p[4 * layer + wire], wire)
                qp.RZ(p[4 * layer + 2 + wire], wire)
            qp.CNOT([0, 1])
        return qp.expval(hamiltonian)

    start = np.random.RandomState(20).uniform(0, 4 * np.pi, 16)
    kernel, residual = 111.82397331497033, 11.891171103731239
    assert_close(pq.qntk(energy, engine=engine, jit=jit)(start), [[kernel]])
    forecast = pq.forecast(energy, learning_rate=1e-3, engine=engine, jit=jit)(start, y=-10)
    assert_close(forecast.train([0, 10]) + 10, residual * (1 - 1e-3 * kernel) ** np.array([[0], [10]]))


@engines
def test_a_changed_global_is_seen(engine, monkeypatch):
    circuit = qnode(lambda x, w: one_output(x, SCALE * w))
    jacobian = pq.jacobian(circuit, engine=engine)
    assert_close(jacobian(X, W), ONE_OUTPUT.jacobian)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_close(jacobian(X, W / 2), 2 * ONE_OUTPUT.jacobian)


@engines
def test_a_changed_closure_is_seen(engine):
    matrix, gates = np.eye(2), []

    def circuit(x, w):
        qp.QubitUnitary(matrix, 0)
        for gate in gates:
            gate(1)
        return one_output(x, w)

    jacobian = pq.jacobian(qnode(circuit), engine=engine)
    jacobian(X, W)
    matrix[:] = [[0, 1], [1, 0]]
    assert_close(jacobian(X, W), oracle_of(qnode(circuit), X, W).jacobian)
    gates.append(qp.H)
    assert_close(jacobian(X, W), oracle_of(qnode(circuit), X, W).jacobian)


@engines
@pytest.mark.parametrize(
    ("jit", "expected"), [(False, [True] * 3), (True, [True, False, False])], ids=["traced", "jit"]
)
def test_the_circuit_is_read_once_a_call_or_once_ever(jit, expected, engine):
    readings = []

    def circuit(x, w):
        readings.append(None)
        return one_output(x, w)

    kernel = pq.qntk(qnode(circuit), engine=engine, jit=jit)
    was_run = []
    for shift in range(3):
        kernel(X + shift, W - shift)
        was_run.append(bool(readings))
        readings.clear()
    assert was_run == expected


@engines
def test_a_stored_trace_follows_constant_arguments(engine):
    def circuit(x, w, scale, repeats, axis):
        for _ in range(repeats):
            getattr(qp, "R" + axis)(scale * w[0], 0)
        return one_output(x, w)

    jacobian = pq.jacobian(qnode(circuit), engine=engine, jit=True)
    for constants in [(0.5, 1, "X"), (0.7, 1, "X"), (0.7, 2, "X"), (0.7, 2, "Y"), (0.5, 1, "X")]:
        oracle = oracle_of(qnode(lambda x, w, constants=constants: circuit(x, w, *constants)), X, W)
        assert_close(jacobian(X, W, *constants), oracle.jacobian)


@engines
def test_a_stored_trace_follows_an_array_that_does_not_train(engine):
    jacobian = pq.jacobian(
        qnode(lambda x, w, shift: one_output(x, w + shift)), argnums=1, engine=engine, jit=True
    )
    shift = np.ones(3)
    jacobian(X, W, shift)
    shift[:] = 0
    assert_close(jacobian(X, W, shift), ONE_OUTPUT.jacobian)


@engines
def test_a_stored_trace_follows_shapes(engine):
    def circuit(x, w):
        qp.AngleEmbedding(x, [0, 1])
        qp.BasicEntanglerLayers(w, [0, 1])
        return qp.expval(qp.Z(0))

    jacobian = pq.jacobian(qnode(circuit), engine=engine, jit=True)
    for x, w in [(X, X[:1]), (X[:3], X[:1]), (X, X[:2]), (X[:, :1], X[:2])]:
        assert_close(jacobian(x, w), oracle_of(qnode(circuit), x, w).jacobian)


@engines
def test_a_trace_stored_at_zero_holds_elsewhere(engine):
    jacobian = pq.jacobian(qp.transforms.merge_rotations(qnode()), engine=engine, jit=True)
    jacobian(0 * X, 0 * W)
    assert_close(jacobian(X, W), ONE_OUTPUT.jacobian)


@jit_or_not
def test_a_later_call_does_not_overwrite_an_earlier_result(jit):
    jacobian = pq.jacobian(qnode(), jit=jit)
    first = jacobian(X, W)
    jacobian(X, -W)
    assert_close(first, ONE_OUTPUT.jacobian)


@jit_or_not
@engines
def test_calls_from_several_threads_do_not_mix(engine, jit):
    jacobian = pq.jacobian(qnode(), engine=engine, jit=jit)
    weights = [W + shift for shift in range(4)]
    expected = [oracle_of(qnode(), X, w).jacobian for w in weights]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that threads take turns inside calls this short
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda w: jacobian(X, w), weights * 4))
    finally:
        sys.setswitchinterval(interval)
    assert_close(np.array(results), np.array(expected * 4))


@engines
def test_progress_is_shown_on_request_only(engine, capsys):
    pq.qntk(qnode(), engine=engine)(X, W)
    pq.qntk(qnode(), engine=engine, progress=False)(X, W)
    assert capsys.readouterr() == ("", "")
    assert_close(pq.qntk(qnode(), engine=engine, progress=True)(X, W), ONE_OUTPUT.kernel)
    assert "%|" in capsys.readouterr().err


def test_importing_the_package_loads_no_optional_library():
    # PennyLane itself loads matplotlib where it is installed, so count only what comes on top.
    script = "import sys, pennylane; old = {*sys.modules}\n"
    script += "import pennylane_qntk; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pennylane_qntk" in loaded.split()
    assert not {"torch", "qiskit", "matplotlib", "sklearn"} & {name.split(".")[0] for name in loaded.split()}


def test_layers_without_torch_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "pennylane_qntk.nn")
    with pytest.raises(ImportError, match=r"pennylane-qntk\[torch\]"):
        __import__("pennylane_qntk.nn")
