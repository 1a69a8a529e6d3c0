"""Runs a script through the transforms, with and without jit, and compares with the plain QNode."""

import contextlib
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import pennylane_qntk as pq
from tests.habits.reference import NoReference, fresh, qnode_outputs, reference, samples_of
from tests.support.oracle import plain

OUTCOMES = ("right", "refused", "crashed", "WRONG")  # from best to worst


class Verdict(NamedTuple):
    """The worst outcome of any call, what went amiss in it, and `pq.plan`'s method of tracing."""

    outcome: str
    detail: str
    tracing: str


@contextlib.contextmanager
def quietly():
    """Scripts divide by zero in branches that they drop, and some are slow to read on purpose."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def tolerance_of(script):
    """The error allowed in a sample whose angles and slopes are at most 1."""
    if script.is_double:
        return 1e-8
    return 1e-4 if script.weight_library == "numpy" else 1e-5  # differences magnify rounding


def checked_reference(script, variables):
    """Return the `Reference` of the judged batch, if the plain QNode also takes the earlier one."""
    circuit, (earlier_data, earlier_weights) = variables["circuit"], variables["earlier_arguments"]()
    reference(script, circuit, samples_of(earlier_data)[:2], earlier_weights)
    data, weights = variables["arguments"]()
    expected = reference(script, circuit, data, weights)
    if script.weight_library != "jax":  # where it is slow, and takes any number
        try:
            simulated = qnode_outputs(circuit, samples_of(data)[0], weights)
        except Exception as error:
            raise NoReference(f"the plain QNode raises {error!r}") from error
        if not np.allclose(simulated, expected.outputs[0], rtol=0, atol=1e-5 * expected.scales[0]):
            raise NoReference("default.qubit does not turn the qubit by the angles that it is given")
    return expected


def judge(script):
    """Return the `Verdict` on a script, or raise `NoReference`."""
    with script.loaded() as variables, quietly():
        expected = checked_reference(script, variables)
        findings = [
            _finding(script, variables, expected, quantity, jit)
            for quantity in ("outputs", "jacobian")
            for jit in (False, True)
        ]
        try:
            tracing = pq.plan(variables["circuit"])(*variables["arguments"]()).tracing
        except Exception as error:
            tracing = "none"
            findings.append(_failure("plan", error))
    return Verdict(*max(findings, key=lambda finding: OUTCOMES.index(finding[0])), tracing)


def _finding(script, variables, expected, quantity, jit):
    label = f"{quantity} with jit={jit}"
    try:
        transformed = (pq.linearize if quantity == "outputs" else pq.jacobian)(variables["circuit"], jit=jit)
        if jit:
            transformed(*variables["earlier_arguments"]())
        result = transformed(*variables["arguments"]())
        actual = plain(result(script.judged[1].astype(float)) if quantity == "outputs" else result)
    except Exception as error:
        return _failure(label, error)

    wanted = getattr(expected, quantity)
    if actual.shape != wanted.shape:
        return "WRONG", f"{label}: expected shape {wanted.shape}, got {actual.shape}"
    actual, wanted = (array.reshape(len(expected.scales), -1) for array in (actual, wanted))
    allowed = tolerance_of(script) * expected.scales[:, None]
    if not np.all(abs(actual - wanted) <= allowed):
        allowed = allowed + 4 * _rounding_noise(script, variables, expected, quantity)
    wrong = np.flatnonzero(~np.all(abs(actual - wanted) <= allowed, axis=1))
    wrong = np.array(
        [row for row in wrong if not _is_more_precise(script, variables, quantity, row, actual, wanted)]
    )
    if not len(wrong):
        return "right", ""
    return (
        "WRONG",
        f"{label}, samples {wrong.tolist()}:\nexpected {wanted[wrong[0]]}\n     got {actual[wrong[0]]}",
    )


def _rounding_noise(script, variables, expected, quantity):
    """How far each sample's reference moves with the last bits of the weights, or with the step.

    Code such as ``(v - v.mean()) / (v.std() + 1e-6)`` can magnify rounding without bound. Weights on a grid
    stay put, since they sit on ties on purpose.
    """
    data, weights = variables["arguments"]()
    values = script.judged[1]
    nudge = 0 if np.all(values % 0.25 == 0) else 2 * float(np.finfo(values.dtype).eps)
    noise = np.zeros((len(data), 1))
    for factor, step_factor in ((1 + nudge, 0.71), (1 - nudge, 0.37), (1 + 2 * nudge, 0.53)):
        for row, sample in enumerate(samples_of(data)):
            with contextlib.suppress(NoReference):
                moved = reference(
                    script, variables["circuit"], [sample], fresh(weights * factor), step_factor
                )
                before = getattr(expected, quantity).reshape(len(data), -1)[row]
                noise[row] = max(noise[row, 0], abs(getattr(moved, quantity).ravel() - before).max())
    return noise


def _is_more_precise(script, variables, quantity, row, actual, wanted):
    """Whether a row is the plain QNode's in double precision, which only rounding sets apart.

    ``sin(w + 255)`` loses three digits in float32 that no nudge of the weights reveals.
    """
    data, weights = variables["arguments"]()
    sample = samples_of(data)[row]
    try:
        precise = reference(script, variables["circuit"], [_doubled(sample)], _doubled(weights))
    except NoReference:
        return False
    values, scale = getattr(precise, quantity).ravel(), precise.scales[0]
    return abs(values - actual[row]).max() <= 1e-8 * scale and abs(values - wanted[row]).max() <= 1e-4 * scale


def _doubled(array):
    if "float32" not in str(array.dtype):
        return array
    return array.double() if hasattr(array, "double") else array.astype(float)


def _failure(label, error):
    if isinstance(error, ValueError | TypeError):
        return "refused", f"{label}: {error!r}"
    return "crashed", f"{label}:\n{''.join(traceback.format_exception(error, limit=-3))}"
