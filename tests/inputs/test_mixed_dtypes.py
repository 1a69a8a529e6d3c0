"""Each of two batches keeps its own numbers, whatever the dtype of the other."""

import numpy as np
import pennylane as qp
import pytest

from tests.support.models import X_TEST, W, X, one_output, qnode
from tests.support.oracle import assert_close
from tests.support.second_batches import WITH_A_SECOND_BATCH

COMPLEX, REAL = np.array([[0.6, 0.8j], [1j, 0], [0.8, -0.6]]), np.array([[0.8, 0.6], [0.28, -0.96]])
INTEGERS = np.array([[1, -2], [3, 1], [0, 2]])


def prepared(x, w):
    qp.StatePrep(x, 0)
    qp.RY(w[0], 0)
    qp.RX(w[1] * w[2], 0)
    return qp.expval(qp.Z(0))


PAIRS = {
    "complex_real": (prepared, COMPLEX, REAL),
    "real_complex": (prepared, REAL, COMPLEX),
    "integer_float": (one_output, INTEGERS, X_TEST),
    "float_integer": (one_output, X, INTEGERS),
    "single_double": (one_output, X.astype(np.float32), X_TEST / 3),
}


@pytest.mark.parametrize("verb", WITH_A_SECOND_BATCH.values(), ids=WITH_A_SECOND_BATCH)
@pytest.mark.parametrize(("function", "first", "second"), PAIRS.values(), ids=PAIRS)
def test_batches_of_two_dtypes_give_what_they_do_in_the_wider(verb, function, first, second):
    wider = np.result_type(first, second)
    expected = verb(qnode(function), first.astype(wider), second.astype(wider), W)
    assert_close(verb(qnode(function), first, second, W), expected)
