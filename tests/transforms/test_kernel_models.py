import pickle

import numpy as np
import pennylane as qp
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

import pennylane_qntk as pq
from tests.support.oracle import assert_close, oracle_of

RANDOM = np.random.default_rng(0)
X, X2, W = RANDOM.uniform(-1, 1, (4, 2)), RANDOM.uniform(-1, 1, (3, 2)), RANDOM.uniform(0, 6, 3)
Y = np.sign(X)


@qp.qnode(qp.device("lightning.qubit", wires=2))
def circuit(x, w):
    qp.RY(x[..., 0] + w[0], 0)
    qp.RX(x[..., 1] * w[1], 1)
    qp.CRX(w[2], [0, 1])
    return [qp.expval(qp.X(0)), qp.expval(qp.Z(1))]


def expected(w, left=X, right=X2):
    one, other = (oracle_of(circuit, x, w).jacobian.reshape(len(x), -1) for x in (left, right))
    return one @ other.T


def layer():
    def on_inputs(inputs, w):
        return circuit.func(inputs, w)

    return qp.qnn.TorchLayer(qp.QNode(on_inputs, circuit.device), {"w": 3}, {"w": torch.tensor(W)}).double()


def test_the_tangent_kernel_sums_over_outputs_and_keeps_its_weights():
    weights, module = W.copy(), layer()
    kernels = pq.TangentKernel(circuit, weights), pq.TangentKernel(module)
    start = module.w.detach().numpy().copy()
    weights += 1
    torch.nn.init.zeros_(module.w)
    for kernel, w in zip(kernels, (W, start), strict=True):
        for copy in (kernel, clone(kernel, safe=False), pickle.loads(pickle.dumps(kernel))):
            assert_close(copy(X, X2), expected(w))
        assert_close(kernel(X), expected(w, X, X))


def test_the_data_may_be_any_argument():
    @qp.qnode(circuit.device)
    def reordered(a, sample, b, *, shift):
        return circuit.func(sample, [a[0], a[1], b[0] + shift])

    kernel = pq.TangentKernel(reordered, W[:2], W[2:] - 1, kwargs={"shift": 1}, inputs="sample")
    assert_close(kernel(X, X2), expected(W))


@pytest.mark.parametrize("rate", [0.1, {"w": 0.1}])
def test_the_path_kernel_is_the_mean_along_the_history(rate):
    module = layer()
    for model, args in ((circuit, (W,)), (module, ())):
        history = pq.train(model, learning_rate=rate, steps=5, stride=3)(X, *args, y=Y)
        path = history.weights if args else history.weights["w"].numpy()
        mean = np.mean([expected(w) for w in path], axis=0)
        assert abs(mean - expected(W)).max() > 1e-3
        for kernel in (
            pq.PathKernel(model, history),
            pq.PathKernel(model, history, *args, max_memory=40_000),
        ):
            assert_close(pickle.loads(pickle.dumps(kernel))(X, X2), mean)


def test_a_path_takes_several_arguments_and_a_monitors_history():
    @qp.qnode(circuit.device)
    def split(a, b, x):
        return circuit.func(x, [a["first"][0], a["first"][1], b[0]])

    history = pq.train(split, learning_rate=0.1, steps=1)({"first": W[:2]}, W[2:], X, y=Y)
    mean = np.mean([expected(w) for w in np.hstack([history.weights[0]["first"], history.weights[1]])], 0)
    assert_close(pq.PathKernel(split, history)(X, X2), mean)
    module = layer()
    monitor = pq.nn.KernelMonitor(module, None, x=X, every=1)
    start = module.w.detach().numpy().copy()
    torch.nn.init.ones_(module.w)
    monitor.step()
    assert_close(pq.PathKernel(module, monitor.history)(X, X2), (expected(start) + expected(np.ones(3))) / 2)


def test_shots_leave_no_bias():
    noisy = qp.QNode(circuit.func, qp.device("default.qubit"), shots=10)
    kernel = pq.TangentKernel(noisy, W, jit=True, seed=np.random.default_rng(0))
    found = np.array([kernel(X[:2], X[:2].copy()) for _ in range(300)])
    errors = found.std(0) / len(found) ** 0.5
    assert (abs(found.mean(0) - expected(W, X[:2], X[:2])) < 3.5 * errors).all() and errors.max() < 0.03


def test_estimators_take_the_kernels():
    history = pq.train(circuit, learning_rate=0.1, steps=2)(X, W, y=Y)
    inputs = np.random.default_rng(1).uniform(-1, 1, (40, 2))
    labels = inputs[:, 0] > 0
    for kernel in (pq.TangentKernel(circuit, W), pq.PathKernel(circuit, history)):
        gram, cross = kernel(inputs), kernel(X2, inputs)
        fitted = pickle.loads(pickle.dumps(clone(SVC(kernel=kernel, C=10)).fit(inputs, labels)))
        reference = SVC(kernel="precomputed", C=10).fit(gram, labels)
        assert_close(fitted.decision_function(X2), reference.decision_function(cross))
        assert cross_val_score(fitted, inputs, labels, cv=2).mean() > 0.8
        ridge = clone(pq.kernels.NoisyKernelRidge(kernel, ridge=0.1)).fit(inputs, inputs[:, 0])
        solution = np.linalg.solve(gram + 0.1 * np.eye(40), inputs[:, 0])
        assert_close(pickle.loads(pickle.dumps(ridge)).predict(X2), cross @ solution)


def test_a_kernel_that_no_longer_fits_its_model_is_refused():
    module = torch.nn.Linear(2, 1)
    module.bias.requires_grad_(False)
    kernel = pq.TangentKernel(module)
    module.bias += 1
    with pytest.raises(ValueError, match="frozen parameter bias has changed"):
        kernel(X)
    history = pq.train(circuit, learning_rate=0.1, steps=1)(X, W, y=Y)
    with pytest.raises(ValueError, match=r"shapes \[\(3,\)\], but the model trains \[\(4,\)\]"):
        pq.PathKernel(circuit, history, np.zeros(4))(X)
    with pytest.raises(TypeError, match="must be a History"):
        pq.PathKernel(circuit, W)
    with pytest.raises(ValueError, match="needs data"):
        pq.TangentKernel(circuit, W, inputs=None)


def test_a_pickle_of_the_first_format_still_trains_its_numpy_scalars():
    shifted = qp.QNode(lambda x, w, last: circuit.func(x, [w[0], w[1], last]), circuit.device)
    kernel = pq.TangentKernel(shifted, W[:2], W[2])
    assert not np.allclose(pickle.loads(pickle.dumps(kernel))(X, X2), expected(W))
    del kernel._paths
    assert_close(pickle.loads(pickle.dumps(kernel))(X, X2), expected(W))


@qp.qnode(qp.device("default.qubit"))
def optional(x, a=0.7, b=0.3, scale=1.0):
    qp.RY(scale * a * x + b, 0)
    return qp.expval(qp.Z(0))


@pytest.mark.parametrize("trained", ["a", "b", "ba"])
def test_a_path_gives_each_weight_to_the_argument_that_trained(trained, tmp_path):
    x, start = np.array([0.4, 1.3]), {"a": np.array(0.7), "b": np.array(0.3)}
    history = pq.train(optional, learning_rate=0.1, steps=2)(x, y=x / 2, **{n: start[n] for n in trained})
    path = start | dict(zip(sorted(trained), np.atleast_2d(history.weights), strict=True))
    slopes = np.sin(path["a"][..., None] * x + path["b"][..., None])
    mean = slopes.T @ slopes / 3 * (("a" in trained) * np.outer(x, x) + ("b" in trained))
    pq.save(history, tmp_path / "run")
    for run in (history, pq.load(tmp_path / "run")):
        assert_close(pickle.loads(pickle.dumps(pq.PathKernel(optional, run)))(x), mean)


def test_a_path_never_puts_a_default_in_place_of_the_runs_argument():
    x, b = np.array([0.4, 1.3]), np.array(0.3)
    history = pq.train(optional, learning_rate=0.1, steps=2)(x, b=b, scale=2.0, y=x / 2)
    slopes = np.sin(1.4 * x + history.weights[:, None])
    assert_close(pq.PathKernel(optional, history, kwargs={"b": b, "scale": 2.0})(x), slopes.T @ slopes / 3)
    for kwargs in ({}, {"b": b}, {"a": b, "scale": 2.0}):
        with pytest.raises(ValueError, match=r"trained \['b'\] with the constants \['scale'\]"):
            pq.PathKernel(optional, history, kwargs=kwargs)(x)
    history.arguments = None  # as in a file of version 1
    with pytest.raises(ValueError, match="does not say which"):
        pq.PathKernel(optional, history)
