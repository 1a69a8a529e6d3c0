"""A fidelity kernel depends on its two samples alone, as they were given, and never drops a gradient."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pennylane as qp
import pytest
import torch
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime import SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import pennylane_qntk as pq
from pennylane_qntk.kernels import NoisyKernelClassifier, NoisyKernelRidge, overlaps

ENGINES = pytest.mark.parametrize("engine", ["auto", "device"])
X = np.random.default_rng(0).uniform(-1.5, 1.5, (6, 2))
Y = np.cos(X[:, 0]) * np.sin(X[:, 1])


def rotations(x, scale=1.0):
    qp.RY(scale * x[0], 0)
    qp.RY(x[1], 1)
    return qp.state()


def rectified(x):
    for wire in range(len(x)):
        if x[wire] > 0:
            qp.RY(x[wire], wire)
    return qp.state()


def ideal(function):
    return qp.QNode(function, qp.device("default.qubit"))


def product_kernel(left, right):
    return np.prod(np.cos((left[:, None] - right) / 2) ** 2, axis=2)


def assert_close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@ENGINES
@pytest.mark.parametrize("jit", [False, True])
def test_depolarizing_acts_on_the_wires_of_each_pair(engine, jit, monkeypatch):
    monkeypatch.setattr(overlaps, "_BLOCK", 3)
    random = np.random.default_rng(1)
    data = np.vstack([-np.ones(3), random.uniform(-1, 1, (6, 3))])
    wires = ((data[:, None] > 0) | (data > 0)).sum(axis=2)
    expected = 0.49 * product_kernel(data.clip(0), data.clip(0)) + 0.51 / 2.0**wires
    kernel = pq.fidelity_kernel(ideal(rectified), depolarizing=0.3, engine=engine, jit=jit)
    for _ in range(3):
        rows, columns = random.permutation(7)[:3], random.permutation(7)[:4]
        assert_close(kernel(data[rows], x2=data[columns]), expected[np.ix_(rows, columns)])
    assert_close(kernel(data), expected)


def test_a_noisy_test_circuit_does_not_depend_on_other_samples():
    kernel = pq.fidelity_kernel(qp.QNode(rectified, pq.noisy_device(FakeBogotaV2(), 5)))
    data = np.array([[0.1, -1], [0.5, -1], [0.2, 1]])
    assert_close(kernel(data)[:2, :2], kernel(data[:2]))


def test_a_prediction_does_not_depend_on_its_batch():
    model = NoisyKernelRidge(ideal(rectified), depolarizing=0.3, clip=None).fit(X, Y)
    assert_close(model.predict(X), model.gram_ @ model.dual_coef_)
    assert_close([model.predict(x[None])[0] for x in X], model.predict(X))
    with pytest.raises(ValueError, match=r"different wires.*qp\.Identity"):
        model.set_params(denoise=True).fit(X, Y)


def test_a_subclass_of_an_ideal_device_gets_no_bound():
    class Subclass(qp.devices.DefaultQubit):
        pass

    plain, derived = (
        NoisyKernelRidge(qp.QNode(rotations, kind())).fit(X, Y).report()
        for kind in (qp.devices.DefaultQubit, Subclass)
    )
    assert plain.bound is not None and derived.bound is None and "Subclass" in derived.why_no_bound


@ENGINES
@pytest.mark.parametrize("library", ["autograd", "jax"])
@pytest.mark.parametrize("place", ["constant", "data", "x2", "closure"])
def test_a_running_autodiff_is_refused(engine, library, place):
    def entry(scale):
        function = (lambda x: rotations(x, scale)) if place == "closure" else rotations
        kernel = pq.fidelity_kernel(ideal(function), engine=engine)
        arguments = {"constant": (X, scale), "data": (X * scale,)}.get(place, (X,))
        return kernel(*arguments, x2=X * scale if place == "x2" else None)[0, 1]

    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        qp.grad(entry)(qp.numpy.array(0.7)) if library == "autograd" else jax.grad(entry)(0.7)


@ENGINES
@pytest.mark.parametrize("place", ["constant", "data", "closure"])
def test_torch_gives_the_value_and_refuses_the_backward_pass(engine, place):
    scale, data = torch.tensor(0.7, dtype=torch.float64, requires_grad=True), torch.tensor(X)
    function = (lambda x: rotations(x, scale)) if place == "closure" else rotations
    arguments = {"constant": (data, scale), "data": (torch.stack([scale * data[:, 0], data[:, 1]], 1),)}
    kernel = pq.fidelity_kernel(ideal(function), engine=engine)(*arguments.get(place, (data,)))
    assert_close(kernel.detach(), product_kernel(X * [0.7, 1], X * [0.7, 1]))
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        (kernel.sum() + scale).backward()


@ENGINES
def test_jit_reads_once_and_follows_the_arguments(engine):
    readings = []
    circuit = ideal(lambda x, scale: (readings.append(x), rotations(x, scale[0]))[1])
    kernel, scale = pq.fidelity_kernel(circuit, jit=True, engine=engine), np.ones(1)
    kernel(X, scale)
    readings.clear()
    assert_close(kernel(2 * X[:3], scale, x2=X), product_kernel(2 * X[:3], X))
    assert not readings
    scale[0] = 3
    assert_close(kernel(X, scale), product_kernel(X * [3, 1], X * [3, 1]))
    circuit._set_shots(2)
    assert set(kernel(X, scale).ravel()) <= {-1, 0, 1}


@ENGINES
def test_jit_keeps_the_meaning_of_a_seed(engine):
    jitted, plain = (
        pq.fidelity_kernel(ideal(rotations), 50, 0.1, seed=3, engine=engine, jit=jit) for jit in (True, False)
    )
    assert np.array_equal(jitted(X), plain(X)) and np.array_equal(jitted(X), plain(X))


@ENGINES
@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32, complex])
@pytest.mark.falls_back("data is converted", "integers are taken")
def test_each_batch_keeps_its_dtype(engine, dtype):
    def scaled(x):
        plain = np.array(x.tolist(), complex).real  # concrete numbers, whatever the tracer could follow
        return rotations(plain / 3 if x.dtype == dtype else plain)

    kernel = pq.fidelity_kernel(ideal(scaled), engine=engine)
    other, tolerance = np.array([[0, 1], [1, 1]]), 1e-7 if dtype is np.float32 else 1e-12
    assert_close(kernel(other.astype(dtype), X), product_kernel(other / 3, X), tolerance)
    assert_close(kernel(X, other.astype(dtype)), product_kernel(X, other / 3), tolerance)


@pytest.mark.parametrize("columns", [["a", "b"], [0, 1]])
def test_columns_are_matched_by_name(columns):
    frame, targets = pd.DataFrame(X, columns=columns), pd.DataFrame({"u": Y, "v": -Y})
    turned, renamed = frame[columns[::-1]], frame.set_axis([columns[0], columns[1] * 2], axis=1)
    assert_close(pq.fidelity_kernel(ideal(rotations))(frame, x2=turned), product_kernel(X, X))
    model = NoisyKernelRidge(ideal(rotations)).fit(frame, targets)
    assert_close(model.predict(turned), NoisyKernelRidge(ideal(rotations)).fit(X, targets).predict(X))
    assert model.score(turned, targets[["v", "u"]]) == model.score(frame, targets)
    with pytest.raises(ValueError, match="but the fit had"):
        model.predict(renamed)


def test_an_estimator_with_an_executor_is_cloned_and_pickled():
    with ThreadPoolExecutor(1) as pool:
        model = NoisyKernelRidge(ideal(rotations), kernel_options={"executor": pool})
        assert clone(model).kernel_options["executor"] is pool
        best = GridSearchCV(model, {"ridge": [0.1]}, cv=2, error_score="raise").fit(X, Y).best_estimator_
        expected = best.predict(X)
    assert_close(pickle.loads(pickle.dumps(best)).predict(X), expected)


def test_nothing_is_sent_before_all_arguments_are_checked(mocker):
    def faulty_last(x):
        qp.RY(x[0], 0)
        if x[1] > 5:
            qp.measure(0)
        return qp.state()

    circuit = qp.QNode(faulty_last, qp.device("qiskit.remote", 1, backend=AerSimulator()), shots=100)
    options = {"kernel_options": {"method": "inversion"}}
    regressor = NoisyKernelRidge(circuit, **options).fit(X, Y)
    classifier = NoisyKernelClassifier(circuit, **options).fit(X, Y > 0)
    sent = mocker.spy(SamplerV2, "run")
    for call, message in [
        (lambda: pq.fidelity_kernel(circuit, method="inversion", jit=True)([*X, [0, 9]]), "undoes"),
        (lambda: regressor.predict([*X, [0, 9]]), "undoes"),
        (lambda: regressor.score(X, Y[1:]), "inconsistent"),
        (lambda: regressor.score(X, Y * np.nan), "finite"),
        (lambda: classifier.score(X, Y), "continuous|Mix"),
        (lambda: regressor.report(X, Y, output=3), "output"),
        (lambda: clone(regressor).set_params(delta=2).fit(X, Y), "delta"),
        (lambda: clone(regressor).set_params(clip=0.01).fit(X, Y), "clip"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not sent.called
