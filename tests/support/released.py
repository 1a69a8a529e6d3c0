"""Objects that users pickle or save, and the numbers that each must give after loading.

``tests/fixtures/released`` holds them as commit 7f29bd7 saved them, and must never be rewritten.
The pickles name the functions here, so that they hold no bytecode: keep this module's name and theirs.
"""

import numpy as np
import pennylane as qp
import torch

import pennylane_qntk as pq
from tests.support.oracle import leaves

X = np.array([[3, -5], [-7, 2], [9, 6], [1, 11], [-4, -3], [6, 1]]) / 8
X_TEST, Y, W = np.array([[5, 4], [-2, -9]]) / 8, np.array([1, 0, 1, 0, 0, 1]), np.array([[0.4, -1.1]])


def circuit(inputs, weights):
    pq.templates.ZZFeatureMap(inputs, range(2))
    qp.BasicEntanglerLayers(weights, range(2))
    return qp.expval(qp.Z(0))


def feature_map(x):
    qp.AngleEmbedding(x, range(2))
    return qp.state()


def qnode(function=circuit, device="default.qubit"):
    return qp.QNode(function, qp.device(device, seed=0))


def layer(device="default.qubit", **options):
    return pq.nn.QuantumLayer(
        qnode(device=device), {"weights": W.shape}, {"weights": torch.tensor(W)}, **options
    )


def network(seed=0):
    return pq.nn.HybridNetwork([2, 2, 1], 3, seed=seed, dtype=torch.float64)


def ridge(kernel, **settings):
    return pq.kernels.NoisyKernelRidge(kernel, **settings).fit(X, Y - 0.5)


EXAMPLES = {
    "layer": lambda: layer(jit=True, max_memory=1 << 28),
    "plugin_layer": lambda: layer("qntk.qubit"),
    "network": network,
    "ridge": lambda: ridge(qnode(feature_map), shots=500, depolarizing=0.1, denoise=0.1, random_state=0),
    "classifier": lambda: pq.kernels.NoisyKernelClassifier(qnode(feature_map)).fit(X, Y),
    "ridge_on_fidelity_kernel": lambda: ridge(pq.fidelity_kernel(qnode(feature_map))),
    "ridge_on_tangent_kernel": lambda: ridge(pq.TangentKernel(qnode(), W)),
    "tangent_kernel": lambda: pq.TangentKernel(qnode(), W),
    "tangent_kernel_of_layer": lambda: pq.TangentKernel(layer()),
    "path_kernel": lambda: pq.PathKernel(qnode(), pq.train(qnode(), learning_rate=0.1, steps=3)(X, W, y=Y)),
}


def in_groups(inputs, first, second):
    return circuit(inputs, qp.math.stack([first, second])[None])


def by_group(verb, **settings):
    """Return a result with a rate for each argument, for targets near the outputs."""
    run = verb(qnode(in_groups), learning_rate={"first": 0.2, "second": 0.05}, **settings)
    y = np.array([qnode()(x, W) for x in X]) + (Y - 0.5) / 10
    return run(X, np.array(W[0, 0]), np.array(W[0, 1]), y=y, x_test=X_TEST)


# Saved by `pq.save`.
RESULTS = {
    "history_by_group": lambda: by_group(pq.train, steps=4),
    "frozen_by_group": lambda: by_group(pq.forecast),
    "dqntk_by_group": lambda: by_group(pq.forecast, theory="dqntk"),
    "hessian_by_group": lambda: by_group(pq.forecast, theory="hessian"),
    "momentum_by_group": lambda: by_group(pq.forecast, momentum=0.5, weight_decay=0.02),
}


def numbers(example):
    """Use `example` in all the usual ways, which also fills whatever it caches."""
    if isinstance(example, pq.History):
        values = {name: getattr(example, name) for name in ("loss", "outputs", "test_outputs", "eigenvalues")}
        values |= {"kernel": example.kernel(4), "weights": np.hstack(leaves(example.weights))}
        return {name: value.tolist() for name, value in values.items()}
    if isinstance(example, pq.Forecast):
        values = {name: getattr(example, name)([1, 20]) for name in ("loss", "train", "test")}
        values |= {"eigenvalues": example.eigenvalues, "weights": np.hstack(leaves(example.weights(20)))}
        return {name: value.tolist() for name, value in values.items()}
    if isinstance(example, torch.nn.Module):
        outputs = example(torch.tensor(X))
        gradients = torch.autograd.grad(outputs.square().sum(), list(example.parameters()))
        values = {"outputs": outputs, "gradient": torch.cat([each.ravel() for each in gradients])}
        values["kernel"] = pq.qntk(example)(torch.tensor(X))
        return {name: value.tolist() for name, value in values.items()}
    if isinstance(example, pq.TangentKernel):
        return {"kernel": example(X).tolist(), "test kernel": example(X_TEST, X).tolist()}
    report = example.report(X_TEST, Y[:2] if hasattr(example, "classes_") else Y[:2] - 0.5)
    return {
        "scores": getattr(example, "decision_function", example.predict)(X_TEST).tolist(),
        "errors": [report.training_error, report.held_out_error],
        "budget": [report.required_shots, report.margin],
        "bound": [] if report.bound is None else [float(report.bound.total)],
    }
