"""One result of each kind. The files in ``version_1`` were saved from these, and must never be rewritten."""

import collections

import numpy as np
import pennylane as qp
import torch

import pennylane_qntk as pq
from tests.support.models import X_TEST, W, X, Y, gates, qnode, two_outputs

Pair = collections.namedtuple("Pair", ["first", "rest"])
NEAR = np.array([qnode()(x, W) for x in X]) + Y / 100


def nested(x, head, tail):
    return two_outputs(x, [head["pair"].first, head["pair"].rest[0], tail[0, 0]])


def state(x, w):
    gates(x, w)
    return qp.state()


def quartic(outputs, y):
    return ((outputs - y) ** 4).mean()


def _grouped(transform, **options):
    head = {"pair": Pair(np.array(W[0]), W[1:2]), 3: "a constant"}
    options |= {"learning_rate": {"head": 0.3, "tail": 0.1}, "momentum": 0.5, "weight_decay": 0.02}
    run = transform(qnode(nested), loss="cross_entropy", **options)
    return run(X, head, W[2:].reshape(1, 1), y=Y, x_test=X_TEST)


def _forecast(weights=W, **options):
    return pq.forecast(qnode(), learning_rate=0.2, **options)(X, weights, y=NEAR, x_test=X_TEST)


EXAMPLES = {
    "history": lambda: _grouped(pq.train, steps=5, stride=2),
    "complex_history": lambda: pq.train(qnode(state), learning_rate=0.1, steps=1)(
        X[:1], W, y=[1, 0, 0, 0], x_test=X_TEST
    ),
    "frozen": lambda: _forecast(torch.tensor(W), loss="mean", flow=True),
    "dqntk": lambda: _forecast(theory="dqntk", rank_tolerance=1e-6),
    "hessian": lambda: _forecast(theory="hessian"),
    "stepped": lambda: _grouped(pq.forecast),
    "own_loss": lambda: _forecast(loss=quartic),
    "report": lambda: pq.diagnose(qnode())(X, W, y=NEAR),
}
