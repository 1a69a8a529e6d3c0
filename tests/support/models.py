"""The small model and the checks that these tests share."""

from contextlib import contextmanager

import numpy as np
import pennylane as qp
import pytest

from tests.support.oracle import oracle_of

engines = pytest.mark.parametrize("engine", ["auto", "device"])
jit_or_not = pytest.mark.parametrize("jit", [False, True], ids=["traced", "jit"])


def gates(x, w):
    qp.AngleEmbedding(x, [0, 1], rotation="Y")
    qp.RX(w[0], 0)
    qp.CNOT([0, 1])
    qp.RY(w[1] * x[0], 1)
    qp.CNOT([1, 0])
    qp.RY(w[2], 0)


def one_output(x, w):
    gates(x, w)
    return qp.expval(qp.Z(0))


def two_outputs(x, w):
    gates(x, w)
    return [qp.expval(qp.Z(0)), qp.expval(qp.X(1))]


def qnode(function=one_output, device="default.qubit", **settings):
    return qp.QNode(function, qp.device(device) if isinstance(device, str) else device, **settings)


# Multiples of 1/8, so that single precision holds them exactly.
X = np.array([[3, -5], [-7, 2], [9, 6], [1, 11]]) / 8
X_TEST = np.array([[5, 4], [-2, -9]]) / 8
W = np.array([5, -9, 3]) / 8
Y = np.array([1.0, 0.0, 0.0, 1.0])
for shared in (X, X_TEST, W, Y):
    shared.setflags(write=False)

ONE_OUTPUT = oracle_of(qnode(), X, W)
TWO_OUTPUTS = oracle_of(qnode(two_outputs), X, W)


@contextmanager
def refused(*patterns, errors=(ValueError, TypeError)):
    """Expect an error whose message matches every regular expression."""
    with pytest.raises(errors) as caught:
        yield
    for pattern in patterns:
        caught.match(pattern)
