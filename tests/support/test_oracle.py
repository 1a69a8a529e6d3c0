"""The oracle against central differences and closed forms, so that the other tests can lean on it."""

import numpy as np
import pennylane as qp
import pytest

from tests.support.cases import CASES, STATE_CASES
from tests.support.oracle import assert_close, central_difference, leaves, oracle_of, plain
from tests.support.random_circuits import GATES, GATES_PER_CIRCUIT, gate_names, random_case

TWINS = {name: case for name, case in CASES.items() if case.twin}
TWINS |= {f"random_{seed}": random_case(seed) for seed in range(0, 40, 6)}


def direction_for(oracle):
    return np.random.default_rng(0).normal(size=oracle.theta.size)


def test_oracle_matches_a_closed_form():
    @qp.qnode(qp.device("default.qubit"))
    def circuit(x, w):
        qp.RX(x * w[0] * w[1], 0)
        return qp.expval(qp.Z(0))

    x, w = np.array([0.5, 2.0]), np.array([0.3, -1.1])
    angles, slopes = x * w.prod(), np.outer(x, w[::-1])
    oracle = oracle_of(circuit, x, w)
    assert_close(oracle.outputs, np.cos(angles))
    assert_close(oracle.jacobian, -np.sin(angles)[:, None] * slopes)
    assert_close(
        oracle.hessian,
        -np.einsum("n,ni,nj->nij", np.cos(angles), slopes, slopes)
        - np.multiply.outer(x * np.sin(angles), 1 - np.eye(2)),
    )


@pytest.mark.parametrize("name", [*CASES, *STATE_CASES])
def test_oracle_jacobian_matches_central_differences(name):
    oracle = (CASES | STATE_CASES)[name].oracle
    direction = direction_for(oracle)
    slope = central_difference(oracle.outputs_at, oracle.theta, direction, step=2e-4)
    assert_close(oracle.jacobian @ direction, slope, 1e-9)


@pytest.mark.parametrize("case", [CASES["powers_of_weights"], CASES["channels"], STATE_CASES["state"]])
def test_oracle_hessian_matches_central_differences(case):
    oracle = case.oracle
    direction = direction_for(oracle)
    slope = central_difference(oracle.jacobian_at, oracle.theta, direction, step=2e-4)
    assert_close(oracle.hessian @ direction, slope, 1e-9)


@pytest.mark.parametrize("name", TWINS)
def test_twins_compute_the_same_outputs(name):
    case = TWINS[name]
    results = [case.qnode(sample, case.arguments["w"]) for sample in case.arguments["x"]]
    assert_close(np.concatenate([plain(leaf).ravel() for leaf in leaves(results)]), case.oracle.outputs)


def test_consecutive_random_circuits_hold_every_gate():
    seeds = range(len(GATES) // GATES_PER_CIRCUIT + 1)
    assert {name for seed in seeds for name in gate_names(seed)} == set(GATES)
