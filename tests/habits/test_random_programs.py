"""A slice of the random programs, and checks that their judge can be trusted."""

import dataclasses

import numpy as np
import pytest

import pennylane_qntk as pq
from tests.habits.generator import first_with_a_reference
from tests.habits.reference import NoReference, samples_of, through_the_qnode
from tests.habits.scripts import Script, draw_arguments
from tests.habits.verdicts import checked_reference, judge, quietly, tolerance_of
from tests.support.oracle import assert_close


def script_of(body):
    arguments = draw_arguments(np.random.default_rng(0), "float64", "generic", "float64")
    return Script("example", body, "numpy", "numpy", *arguments)


@pytest.mark.parametrize("first", [0, 100])
@pytest.mark.falls_back("read as", "read again")
def test_no_program_is_wrong_and_most_are_answered(first):
    reports = {"right": [], "refused": [], "crashed": [], "WRONG": []}
    for seed in range(first, first + 100):
        script, verdict = first_with_a_reference(seed, judge)
        reports[verdict.outcome].append(
            f"python -m tests.habits --show {seed}\n{script.body}\n{verdict.detail}"
        )
    faults = reports["WRONG"] + reports["crashed"]
    assert not faults, "\n\n".join(faults)
    assert len(reports["right"]) >= 95, "\n\n".join(reports["refused"])


@pytest.mark.parametrize("seed", [708, 1882, 5554, 7110, 8970, 9942, 21287, 21545])
@pytest.mark.falls_back("read as", "read again")
def test_programs_whose_checked_samples_hide_a_difference(seed):
    assert first_with_a_reference(seed, judge)[1].outcome == "right"


@pytest.mark.parametrize("seed", range(30))
def test_the_closed_form_equals_the_plain_qnode(seed):
    def both_ways(script):
        with script.loaded() as variables, quietly():
            expected = checked_reference(script, variables)
            data, weights = variables["arguments"]()
            return expected, through_the_qnode(script, variables["circuit"], samples_of(data)[-1], weights)

    script, (expected, (outputs, jacobian)) = first_with_a_reference(seed, both_ways)
    tolerance = tolerance_of(script) * expected.scales[-1]
    assert_close(expected.outputs[-1], outputs, tolerance)
    assert_close(expected.jacobian[-2:], jacobian, tolerance)


@pytest.mark.parametrize("angle", ["abs(w[0])", "np.sign(w[0])", "np.floor(w[0])", "np.log(w[0])", "w[4]"])
def test_kinks_and_failures_have_no_reference(angle):
    script = script_of(f"qp.RX({angle}, 0)")
    with pytest.raises(NoReference):
        judge(dataclasses.replace(script, judged=(script.judged[0], np.zeros(4))))


@pytest.mark.parametrize("error", [1e-6, np.nan])
def test_a_small_error_in_one_sample_under_jit_is_wrong(monkeypatch, error):
    script, jacobian = script_of("qp.RX(x[0] * w[1], 0)"), pq.jacobian
    assert judge(script) == ("right", "", "traced")

    def spoilt(circuit, jit):
        def compute(data, weights):
            result = jacobian(circuit, jit=jit)(data, weights)
            result[-1, 1] += error if jit else 0
            return result

        return compute

    monkeypatch.setattr(pq, "jacobian", spoilt)
    assert judge(script).outcome == "WRONG"
