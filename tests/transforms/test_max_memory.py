"""Calls and the methods of results stay within 1.5 times ``max_memory``, or refuse before allocating."""

import math
import tracemalloc

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.oracle import assert_close

LIMIT = 4 << 20


def model(qubits, depth, measure=lambda: qp.expval(qp.Z(0)), shots=None, device="default.qubit"):
    def function(x, w):
        for layer in w:
            for wire in range(qubits):
                qp.RY(layer[wire] + x * (1 + wire), wire)
            for wire in range(qubits - 1):
                qp.CNOT([wire, wire + 1])
        return measure()

    return qp.QNode(function, qp.device(device), shots=shots), np.ones((depth, qubits))


def call(verb, built, samples, has_targets=False, limit=LIMIT, **options):
    x = np.linspace(0, 1, samples)
    return verb(built[0], max_memory=limit, progress=False, **options)(
        x, built[1], **{"y": x} if has_targets else {}
    )


def peak_of(action):
    """Return the most bytes that `action` held, and its result or its refusal."""
    tracemalloc.start()
    try:
        try:
            outcome = action()
        except MemoryError as error:
            outcome = error
        return tracemalloc.get_traced_memory()[1], outcome
    finally:
        tracemalloc.stop()


def fitting(action):
    action()  # compiling and importing are paid once
    peak, outcome = peak_of(action)
    assert not isinstance(outcome, MemoryError), outcome
    assert peak < 1.5 * LIMIT
    return outcome


def assert_refused(action):
    peak, outcome = peak_of(action)
    assert isinstance(outcome, MemoryError) and "max_memory is 4 MiB" in str(outcome)
    assert peak < LIMIT / 4


def sampled(shots=100):
    return model(1, 2, shots=shots, device="default.mixed")


def test_a_jacobian_of_probabilities_is_not_held_twice():
    built = model(6, 2, qp.probs)
    assert_close(fitting(lambda: call(pq.jacobian, built, 580)), call(pq.jacobian, built, 580, limit=None))


@pytest.mark.parametrize(("shots", "samples"), [(300_000, 1), (2000, 60)])
def test_shots_are_drawn_in_portions(shots, samples):
    def measure():
        return qp.expval(qp.X(0) @ qp.X(1) @ qp.Z(2)), qp.probs([1, 2])

    value, error = fitting(
        lambda: call(pq.jacobian, model(3, 1, measure, shots), samples, errors=True, seed=0)
    )
    deviations = (value - call(pq.jacobian, model(3, 1, measure), samples))[error > 0] / error[error > 0]
    assert 0.5 < deviations.std() < 1.5 and np.abs(deviations).max() < 5
    assert error.max() < 1 / shots**0.5


def test_errors_of_a_jacobian_are_drawn_for_a_few_samples_at_a_time():
    value, error = fitting(lambda: call(pq.jacobian, sampled(1000), 3000, errors=True, seed=0))
    deviations = (value - call(pq.jacobian, sampled(None), 3000)) / error
    assert deviations.std() == pytest.approx(1, abs=0.1)


def test_errors_count_towards_the_size_of_a_result():
    built = model(2, 10)
    assert not fitting(lambda: call(pq.jacobian, built, 12_000, errors=True)).error.any()
    assert_refused(lambda: call(pq.jacobian, built, 20_000, errors=True))
    fitting(lambda: call(pq.qntk, sampled(), 300, errors=True))
    assert_refused(lambda: call(pq.qntk, sampled(), 600, errors=True))


def test_complex_results_count_their_copies():
    built = model(3, 2, qp.state)
    fitting(lambda: call(pq.jacobian, built, 2500))
    assert_refused(lambda: call(pq.jacobian, built, 5000))
    fitting(lambda: call(pq.qntk, built, 21))
    assert_refused(lambda: call(pq.qntk, built, 40))


def test_the_methods_of_a_history(tmp_path):
    exact, noisy = (
        call(pq.train, sampled(shots), 2000, True, learning_rate=1e-7, steps=1) for shots in (None, 100)
    )
    pq.save(exact, tmp_path / "history")
    for history in (exact, noisy, pq.load(tmp_path / "history", max_memory=LIMIT)):
        assert_refused(history.kernel)
        assert fitting(lambda history=history: history.kernel_entries([(0, 0)])).shape == (2, 1)
    assert exact.eigenvalues.shape == (2, 2)
    assert_refused(lambda: noisy.eigenvalues)
    wide, pairs = call(pq.train, model(2, 50), 100, True, learning_rate=1e-7, steps=0), np.indices((100, 100))
    assert_close(fitting(lambda: wide.kernel_entries(pairs.reshape(2, -1).T))[0], wide.kernel().ravel())


def test_a_long_history_counts_the_objects_of_its_records():
    assert_refused(lambda: call(pq.train, model(1, 1), 1, True, learning_rate=0.1, steps=20_000))


@pytest.mark.parametrize("recipe", [{}, {"theory": "hessian"}, {"theory": "dqntk"}, {"momentum": 0.5}])
def test_the_methods_of_a_forecast(recipe):
    future, whole = (
        call(pq.forecast, model(2, 1), 500, True, limit, learning_rate=1e-4, **recipe)
        for limit in (LIMIT, None)
    )
    steps = np.arange(120).repeat(4 if recipe.get("theory") == "dqntk" else 8)[::-1]
    assert_close(fitting(lambda: future.train(steps)), whole.train(steps))
    assert_close(fitting(lambda: future.loss(steps.repeat(5))), whole.loss(steps.repeat(5)))
    assert_close(fitting(lambda: future.weights(steps.repeat(5))), whole.weights(steps.repeat(5)))
    assert_refused(lambda: future.train(range(2500)))
    assert_refused(lambda: future.loss(range(10**9)))


def test_the_table_of_a_corrected_forecast_counts():
    future = call(pq.forecast, model(2, 1), 5000, True, learning_rate=1e-6, theory="dqntk")
    assert_refused(lambda: future.loss(1000))
    assert fitting(lambda: future.loss(math.inf)) < future.inputs.frozen.loss(0)


def test_the_methods_of_an_ensemble_s_forecast():
    drawn = call(pq.ensemble, model(2, 2), 450, draws=20, seed=0)
    future = drawn.forecast(y=np.zeros(450), learning_rate=1e-6)
    covariance = fitting(lambda: future.train(5)).covariance.value
    assert_close(covariance, np.cov([member.train(5) for member in future.members], rowvar=False))
    assert_refused(lambda: future.train([5, 6]))
    assert_refused(lambda: future.loss(range(40_000)))


def test_an_ensemble_counts_its_weights_and_jacobians():
    built = model(2, 5)
    assert_refused(lambda: call(pq.ensemble, built, 20_000, draws=20).kernel("diagonal"))
    assert_refused(lambda: call(pq.ensemble, built, 2, draws=50_000).kernel())


def test_a_monitor_forms_no_kernel_and_stops_when_its_records_fill_the_memory():
    module, inputs = torch.nn.Linear(49, 1), torch.arange(49_000.0).reshape(1000, 49).sin()
    monitor = fitting(lambda: pq.nn.KernelMonitor(module, None, inputs, inputs[:, :1], max_memory=LIMIT))
    kernel, y = pq.qntk(module)(inputs).detach(), inputs[:, 0].double()
    assert_close(monitor.latest["alignment"], float(y @ kernel @ y / kernel.norm() / (y @ y)))
    with pytest.warns(RuntimeWarning, match="max_memory"):
        for _ in range(8):
            monitor.step()
    assert monitor.history.status == "interrupted"
    assert sum(record.jacobian.nbytes for record in monitor.history.records) < LIMIT
