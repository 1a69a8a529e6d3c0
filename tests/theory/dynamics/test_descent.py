import decimal
import math
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pennylane_qntk.theory import Descent
from tests.theory.models import quick

STEPS = Descent(learning_rate=1, n_outputs=1)
FLOW = Descent(learning_rate=1, n_outputs=1, flow=True)


@quick
@given(
    st.floats(-30, 0).map(lambda exponent: 10**exponent) | st.floats(0.5, 2, exclude_max=True),
    st.integers(0, 20) | st.integers(0, 10**15),
)
@example(1.0, 0)
@example(1.0, 1)
@example(1e-20, 10**20)
@example(2 - 2**-40, 2**40 + 1)
def test_powers_match_eighty_digit_arithmetic(curvature, t):
    with decimal.localcontext(prec=80):
        power = (1 - decimal.Decimal(curvature)) ** t if t else decimal.Decimal(1)
        progress = 1 - power
    arguments = np.array([curvature]), STEPS.times([t])
    assert STEPS.remaining(*arguments).item() == pytest.approx(float(power), rel=1e-12, abs=1e-300)
    assert STEPS.progress(*arguments).item() == pytest.approx(float(progress), rel=1e-12, abs=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("descent", [STEPS, FLOW])
def test_every_mode_is_gone_at_huge_times(descent):
    arguments = np.array([1.99, 1, 0.5, 1e-9]), descent.times([10**30, 1e308, math.inf])
    assert (descent.remaining(*arguments) == 0).all()
    assert (descent.progress(*arguments) == 1).all()


@pytest.mark.parametrize(
    "t", [3, 3.0, np.int8(3), np.array(3), [], (2, math.inf), range(0), range(9, 0, -4), np.arange(6)[::2]]
)
def test_times_keep_their_shape_and_values(t):
    np.testing.assert_array_equal(STEPS.times(t), np.array(t, dtype=float), strict=True)


@pytest.mark.parametrize(
    ("t", "message"),
    [
        (-1, "t must be at least zero, got -1"),
        ([0, math.nan], "t must be at least zero, got nan"),
        (-math.inf, "got -inf"),
        ([1, 2.5], "t counts whole steps, got 2.5"),
        ([[1, 2]], "shape (1, 2)"),
        (True, "bool"),
        (1j, "complex"),
        ("3", "t must hold numbers only"),
    ],
)
def test_bad_times_are_named(t, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        STEPS.times(t)


@pytest.mark.parametrize(
    ("name", "value"), [("learning_rate", 0), ("learning_rate", math.nan), ("loss", "mse"), ("flow", "no")]
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be .* got {value!r}"):
        Descent(**{"learning_rate": 1, "n_outputs": 1, name: value})
