"""Every circuit gives the oracle's Jacobian, on each engine, or an error: never another number."""

import numpy as np
import pytest

import pennylane_qntk as pq
from tests.support.cases import CASES, REFUSED, RIGHT_OR_REFUSED, case_fallbacks
from tests.support.models import engines, jit_or_not, refused
from tests.support.oracle import assert_close
from tests.support.random_circuits import random_case


def jacobian_of(case, engine, jit):
    jacobian = case.bind(pq.jacobian, engine=engine, jit=jit)
    if jit:
        # Any value frozen into the stored trace then shows in the second call.
        jacobian(**case.other_arguments())
    return jacobian()


@jit_or_not
@engines
@pytest.mark.parametrize("name", CASES)
@case_fallbacks
def test_jacobian_matches_the_oracle(name, engine, jit):
    assert_close(jacobian_of(CASES[name], engine, jit), CASES[name].oracle.jacobian)


@pytest.mark.parametrize("name", CASES)
@case_fallbacks
def test_forecast_starts_at_the_circuit_s_outputs(name):
    case = CASES[name]
    outputs = case.oracle.outputs
    samples = len(case.arguments[case.data]) if case.data else 1
    labels = np.zeros(samples if outputs.size == samples else (samples, outputs.size // samples))
    forecast = case.bind(lambda qnode: with_labels(pq.forecast(qnode, learning_rate=1e-4), labels))()
    assert_close(forecast.train(0).reshape(-1), outputs)
    assert_close(forecast.train(1).reshape(-1), outputs - 1e-4 * case.oracle.kernel @ outputs)


def with_labels(forecast, labels):
    return lambda *args, **kwargs: forecast(*args, y=labels, **kwargs)


@pytest.mark.parametrize(("engine", "jit"), [("auto", False), ("auto", True), ("device", False)])
@pytest.mark.parametrize("seed", range(40))
def test_random_circuits_match_the_oracle(seed, engine, jit):
    case = random_case(seed)
    assert_close(jacobian_of(case, engine, jit), case.oracle.jacobian)


@pytest.mark.filterwarnings("ignore")
@jit_or_not
@engines
@pytest.mark.parametrize("name", RIGHT_OR_REFUSED)
@pytest.mark.falls_back("differences per sample")
def test_weights_hidden_from_autodiff_never_get_a_zero_derivative(name, engine, jit):
    case = RIGHT_OR_REFUSED[name]
    try:
        jacobian = jacobian_of(case, engine, jit)
    except (ValueError, TypeError):
        return
    assert_close(jacobian, case.oracle.jacobian)


@engines
@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_fix(name, engine):
    case, words = REFUSED[name]
    with refused("(?i)" + "|".join(words)):
        case.bind(pq.qntk, engine=engine)()


# These need the value of the data or of a weight, or use functions that only their own library follows.
READ_PER_SAMPLE = {
    "data_channel",
    *("data_as_index", "data_as_depth", "data_unitary", "data_Hermitian", "user_gate_with_matrix"),
    *("BasisEmbedding", "StatePrep_after_a_gate", "MottonenStatePreparation", "trainable_diagonal"),
    *("math_on_data", "merge_rotations_at_zero", "compile_at_zero"),
}


@pytest.mark.parametrize("name", [name for name in CASES if name not in READ_PER_SAMPLE])
@case_fallbacks
def test_ordinary_circuits_never_fall_back_to_a_slow_reading(name):
    assert CASES[name].bind(pq.plan)().tracing == "traced"
