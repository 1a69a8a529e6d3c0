"""The meta-kernel against a Hessian from backpropagation."""

import itertools
from functools import cache

import jax.numpy as jnp
import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.cases import CASES, RIGHT_OR_REFUSED, case_fallbacks
from tests.support.models import (
    ONE_OUTPUT,
    TWO_OUTPUTS,
    X_TEST,
    W,
    X,
    engines,
    gates,
    qnode,
    refused,
    two_outputs,
)
from tests.support.oracle import assert_close, oracle_of
from tests.support.random_circuits import random_case

SECOND_ORDER = 1e-9
patterns = pytest.mark.parametrize(
    "summed", list(itertools.product([False, True], repeat=3)), ids=lambda summed: str(np.array(summed, int))
)


def meta_kernel_of(oracle):
    """``H_a[J_b, J_c]``, or for complex outputs the doubled tensor of the paper's equation S177."""
    hessian, jacobian = oracle.hessian, oracle.jacobian
    if np.iscomplexobj(jacobian):
        hessian, jacobian = (np.concatenate([part, part.conj()]) for part in (hessian, jacobian))
    return np.einsum("aij,bi,cj->abc", hessian, jacobian.conj(), jacobian.conj())


def contracted(tensor, vectors):
    for axis in (2, 1, 0):
        if vectors[axis] is not None:
            tensor = np.tensordot(tensor, vectors[axis], (axis, 0))
    return tensor


def state_of_gates(x, w):
    gates(x, w)
    return qp.state()


@cache
def with_test_rows(function, samples):
    return oracle_of(qnode(function), np.concatenate([X[:samples], X_TEST[:1]]), W)


@engines
@pytest.mark.parametrize("name", CASES)
@case_fallbacks
def test_dqntk_matches_the_oracle(name, engine):
    case = CASES[name]
    assert_close(case.bind(pq.dqntk, engine=engine)(), meta_kernel_of(case.oracle), SECOND_ORDER)


# Eleven seeds hold every gate. Second-order shift rules are slow, so the device gets only a few.
@pytest.mark.parametrize(
    ("seed", "engine"), [*((seed, "auto") for seed in range(11)), *((seed, "device") for seed in (0, 1, 3))]
)
def test_random_circuits_match_the_oracle(seed, engine):
    case = random_case(seed)
    assert_close(case.bind(pq.dqntk, engine=engine)(), meta_kernel_of(case.oracle), SECOND_ORDER)


@engines
@pytest.mark.parametrize(
    "name",
    [
        *("powers_of_weights", "control_flow_on_weights", "control_flow_on_data", "torch_methods"),
        *("trainable_unitary", "user_gate_with_matrix", "merge_rotations_at_zero"),
    ],
)
@case_fallbacks
def test_a_stored_trace_holds_no_earlier_value(name, engine):
    case = CASES[name]
    dqntk = case.bind(pq.dqntk, engine=engine, jit=True)
    dqntk(**case.other_arguments())
    assert_close(dqntk(), meta_kernel_of(case.oracle), SECOND_ORDER)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RIGHT_OR_REFUSED)
@pytest.mark.falls_back("differences per sample")
def test_weights_hidden_from_autodiff_never_get_a_wrong_curvature(name):
    case = RIGHT_OR_REFUSED[name]
    try:
        tensor = case.bind(pq.dqntk)()
    except (ValueError, TypeError):
        return
    assert_close(tensor, meta_kernel_of(case.oracle), SECOND_ORDER)


@engines
def test_the_curvature_of_pre_processing_is_included(engine):
    def circuit(w):
        qp.RY(w[0] ** 2, 0)
        return qp.expval(qp.Z(0))

    w = 0.8
    slope, curvature = -2 * w * np.sin(w**2), -2 * np.sin(w**2) - 4 * w**2 * np.cos(w**2)
    assert_close(pq.dqntk(qnode(circuit), engine=engine)(np.array([w])), [[[curvature * slope**2]]])


@engines
@pytest.mark.parametrize("device", ["default.qubit", "lightning.qubit"])
@pytest.mark.parametrize("name", ["powers_of_weights", "CRot", "trainable_coefficients"])
def test_qnodes_declared_adjoint_have_the_right_curvature(name, device, engine):
    case = CASES[name]
    circuit = qnode(case.qnode.func, qp.device(device, wires=2), diff_method="adjoint")
    tensor = pq.dqntk(circuit, engine=engine)(*case.arguments.values())
    assert_close(tensor, meta_kernel_of(case.oracle), SECOND_ORDER)


def test_shots_give_a_noisy_tensor_near_the_exact_one():
    circuit = qp.set_shots(qnode(device=qp.device("default.qubit", seed=0)), 20_000)
    error = np.abs(pq.dqntk(circuit)(X, W) - meta_kernel_of(ONE_OUTPUT)).max()
    assert 1e-4 < error < 0.05


@engines
def test_test_rows_are_appended_to_every_axis(engine):
    tensor = pq.dqntk(qnode(two_outputs), engine=engine)(X[:3], W, x_test=X_TEST[:1])
    assert_close(tensor, meta_kernel_of(with_test_rows(two_outputs, 3)), SECOND_ORDER)


def test_integer_data_does_not_truncate_the_test_rows():
    x = np.array([[1, 0], [2, -1]])
    expected = meta_kernel_of(oracle_of(qnode(), np.concatenate([x, X_TEST]), W))
    assert_close(pq.dqntk(qnode())(x, W, x_test=X_TEST), expected, SECOND_ORDER)


@patterns
@engines
@pytest.mark.parametrize("function", [two_outputs, state_of_gates], ids=["real", "complex"])
def test_contractions_equal_sums_over_the_tensor(function, engine, summed):
    tensor = meta_kernel_of(with_test_rows(function, 1))
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(3, len(tensor), 2)) @ [1, 1j if np.iscomplexobj(tensor) else 0]
    vectors = tuple(draw if is_summed else None for draw, is_summed in zip(draws, summed, strict=True))
    found = pq.dqntk(qnode(function), engine=engine)(X[:1], W, x_test=X_TEST[:1], contract=vectors)
    assert_close(found, contracted(tensor, vectors), SECOND_ORDER)


@patterns
def test_contractions_with_fewer_rows_than_weights(summed):
    case = CASES["powers_of_weights"]
    draws = np.random.default_rng(0).normal(size=(3, 2))
    vectors = [draw if is_summed else None for draw, is_summed in zip(draws, summed, strict=True)]
    found = pq.dqntk(case.qnode)(*case.arguments.values(), contract=vectors)
    assert_close(found, contracted(meta_kernel_of(case.oracle), vectors), SECOND_ORDER)


@engines
def test_a_tensor_that_does_not_fit_is_refused_before_any_circuit_runs(engine):
    circuit = qnode()
    with qp.Tracker(circuit.device) as tracker, refused("contract=", "max_memory", "100000"):
        pq.dqntk(circuit, engine=engine)(np.tile(X, (25_000, 1)), W)
    assert tracker.totals == {}


@pytest.mark.parametrize("kept", range(3))
def test_a_contraction_fits_where_the_tensor_does_not(kept):
    copies = 500
    x, dqntk = np.tile(X, (copies, 1)), pq.dqntk(qnode(), max_memory=2**23)
    with refused("contract="):
        dqntk(x, W)
    draws = np.random.default_rng(0).normal(size=(3, copies, len(X))) / np.sqrt(copies)
    vectors = [None if axis == kept else draw.ravel() for axis, draw in enumerate(draws)]
    folded = [None if axis == kept else draw.sum(axis=0) for axis, draw in enumerate(draws)]
    expected = np.tile(contracted(meta_kernel_of(ONE_OUTPUT), folded), copies)
    assert_close(dqntk(x, W, contract=vectors), expected, SECOND_ORDER)


@pytest.mark.parametrize(
    "contract",
    [
        (None, np.ones(4)),
        np.ones(4),
        (None, None, np.ones(3)),
        (None, None, [1, 2, np.nan, 4]),
        (None, None, 1j * np.ones(4)),
    ],
    ids=["two_axes", "bare_vector", "short", "nan", "complex"],
)
def test_bad_contractions_are_named(contract):
    with refused("contract"):
        pq.dqntk(qnode())(X, W, contract=contract)


@pytest.mark.parametrize("hold", [torch.tensor, jnp.asarray], ids=["torch", "jax"])
def test_the_result_is_in_the_library_of_the_weights(hold):
    weights = hold(W.astype(np.float32))
    tensor = pq.dqntk(qnode(two_outputs))(X, weights)
    assert type(tensor) is type(weights)
    assert_close(tensor, meta_kernel_of(TWO_OUTPUTS), SECOND_ORDER)


def test_dqntk_works_as_a_decorator_with_options():
    assert_close(pq.dqntk(engine="device")(qnode())(X, W), meta_kernel_of(ONE_OUTPUT), SECOND_ORDER)


@pytest.mark.parametrize("trainable", [[0, 1, 2, 3], [1, 3]], ids=str)
@pytest.mark.parametrize(
    "measurements",
    [
        lambda: qp.expval(qp.Z(0) @ qp.Y(1)),
        lambda: (qp.probs([1]), qp.var(qp.Z(0) + qp.X(1))),
        qp.state,
    ],
    ids=["expval", "probs_and_var", "state"],
)
def test_a_tape_gives_tapes_and_their_postprocessing(measurements, trainable):
    angles = np.array([0.3, -0.8, 1.1, 0.5])

    def circuit(x, w):
        a, b, c, d = (w[trainable.index(k)] if k in trainable else angles[k] for k in range(4))
        qp.RY(a, 0)
        qp.RX(b, 1)
        qp.PhaseShift(c, 0)
        qp.CRY(d, [1, 0])
        return measurements()

    tape = qp.tape.make_qscript(circuit)(0, angles[trainable]).copy(trainable_params=trainable)
    tapes, postprocessing = pq.dqntk(tape)
    expected = meta_kernel_of(oracle_of(qnode(circuit), [0.0], angles[trainable]))
    assert_close(postprocessing(qp.device("default.qubit").execute(tapes)), expected, SECOND_ORDER)
