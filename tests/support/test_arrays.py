import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pennylane as qp
import pytest
import torch
from numpy.testing import assert_array_equal

from pennylane_qntk.support.arrays import converter_like, finite_array, library_of, to_numpy
from pennylane_qntk.support.checks import positive_number, whole_number

ROWS = [[1.0, 2.0], [3.0, 4.0]]

HOLDERS = {
    "list": lambda: ROWS,
    "integers": lambda: ((1, 2), (3, 4)),
    "float32": lambda: np.array(ROWS, dtype=np.float32),
    "view": lambda: np.array([[4.0, 0, 3], [2, 0, 1]])[::-1, ::-2],
    "unmasked": lambda: np.ma.array(ROWS),
    "autograd": lambda: qp.numpy.array(ROWS, requires_grad=True),
    "torch": lambda: torch.tensor(ROWS, requires_grad=True),
    "bfloat16": lambda: torch.tensor(ROWS, dtype=torch.bfloat16),
    "torch rows": lambda: list(torch.tensor(ROWS, requires_grad=True)),
    "jax": lambda: jnp.array(ROWS),
    "frame": lambda: pd.DataFrame(ROWS),
    "nullable frame": lambda: pd.DataFrame({"a": pd.array([1, 3], dtype="Int64"), "b": [2.0, 4.0]}),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_every_holder_gives_a_plain_double_array(make):
    array = finite_array(make(), "x")
    assert type(array) is np.ndarray
    assert_array_equal(array, np.array(ROWS), strict=True)


@pytest.mark.parametrize("hold", [list, np.array, torch.tensor])
@pytest.mark.parametrize(("value", "kind"), [(True, "b"), (1, "i"), (0.5, "f"), (1j, "c")])
def test_to_numpy_keeps_the_kind_of_number(hold, value, kind):
    array = to_numpy(hold([value]), "x")
    assert (array.dtype.kind, array.item()) == (kind, value)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ([[1, 2], [3, math.nan]], ValueError, "x[1, 1] is nan"),
        (-math.inf, ValueError, "x is -inf"),
        ([[1, 2], [3]], ValueError, "x is ragged"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "x has masked entries"),
        ([1, "cat"], TypeError, "x must hold numbers only, but holds 'cat'"),
        ([1, None], TypeError, "holds None"),
        (pd.DataFrame({"a": [1.0], "b": ["cat"]}), TypeError, "holds 'cat'"),
        ([1j], TypeError, "x must be real"),
    ],
)
def test_bad_arrays_are_named(value, error, message):
    with pytest.raises(error, match=re.escape(message)):
        finite_array(value, "x")


def test_complex_values_pass_on_request():
    assert_array_equal(finite_array(np.complex64([1j]), "x", allow_complex=True), [1j], strict=True)


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array(2), torch.tensor(2.0)])
def test_positive_numbers_become_floats(value):
    assert repr(positive_number(value, "rate")) == "2.0"


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, True, [1.0], 1j])
def test_other_values_are_not_positive_numbers(value):
    with pytest.raises(ValueError, match=f"rate .* got {re.escape(repr(value))}"):
        positive_number(value, "rate")


@pytest.mark.parametrize("value", [1000, 1e3, np.int32(1000), np.float32(1000)])
def test_whole_numbers_become_ints(value):
    assert repr(whole_number(value, "steps", minimum=1000)) == "1000"


@pytest.mark.parametrize("value", [0, 1.5, math.nan, math.inf, True, "3", None])
def test_other_values_are_not_whole_numbers(value):
    with pytest.raises(ValueError, match=f"steps .* at least 1, got {re.escape(repr(value))}"):
        whole_number(value, "steps")


def test_libraries_are_recognised_through_subclasses():
    values = torch.nn.Parameter(torch.ones(1)), jnp.ones(1), qp.numpy.ones(1), np.ones(1), [1.0]
    assert [library_of(value) for value in values] == ["torch", "jax", "numpy", "numpy", "numpy"]


@pytest.mark.filterwarnings("error")
def test_results_reach_torch_in_double_precision_from_any_layout():
    reversed_and_read_only = np.broadcast_to(np.array([0.1, 0.2])[::-1], (2, 2))
    result = converter_like(torch.ones(1, dtype=torch.float32))(reversed_and_read_only)
    assert (result.dtype, result.tolist()) == (torch.float64, [[0.2, 0.1]] * 2)


@pytest.mark.parametrize(("x64", "library"), [(True, "jax"), (False, "numpy")])
def test_results_for_jax_keep_their_digits(x64, library):
    previous = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", x64)
    try:
        result = converter_like(jnp.ones(1))(np.array([0.1]))
        assert (library_of(result), result.tolist()) == (library, [0.1])
    finally:
        jax.config.update("jax_enable_x64", previous)


class OnAppleGpu(torch.Tensor):
    """Stands in for a tensor on ``mps``, which has no float64."""

    device = torch.device("mps")

    def double(self):
        raise TypeError("no float64 here")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_results_for_a_device_without_doubles_go_to_the_cpu():
    weights = torch.ones(2).as_subclass(OnAppleGpu)
    assert to_numpy(weights, "weights").tolist() == [1, 1]
    result = converter_like([weights])(np.array([0.1]))
    assert (result.device.type, result.tolist()) == ("cpu", [0.1])
