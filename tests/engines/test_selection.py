"""Which engine runs, and that the user's device keeps its shots and noise."""

import numpy as np
import pennylane as qp
import pytest

import pennylane_qntk as pq
from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.source import qnode_source
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.selection import Selection
from tests.support.cases import CASES, TEMPLATES, damped
from tests.support.models import (
    ONE_OUTPUT,
    TWO_OUTPUTS,
    W,
    X,
    engines,
    gates,
    jit_or_not,
    one_output,
    qnode,
    refused,
    two_outputs,
)
from tests.support.oracle import assert_close, oracle_of

SHOTS = 4000


def sampled(function=one_output, seed=0, shots=SHOTS, device="default.qubit"):
    return qp.set_shots(qnode(function, qp.device(device, seed=seed)), shots)


def on_device(case, device):
    return qnode(case.qnode.func, qp.device(device, wires=case.qnode.device.wires))


@pytest.mark.parametrize("device", ["default.qubit", "lightning.qubit"])
@pytest.mark.parametrize("name", [*TEMPLATES, "AmplitudeEmbedding", "BasisEmbedding", "probs", "CRot"])
def test_templates_run_on_the_compiled_engine(name, device):
    case = CASES[name]
    circuit = on_device(case, device)
    assert pq.plan(circuit)(*case.arguments.values()).engine == "compiled"
    assert_close(pq.jacobian(circuit)(*case.arguments.values()), case.oracle.jacobian)


@pytest.mark.parametrize(
    "circuit", [sampled(), sampled(device="lightning.qubit")], ids=["default", "lightning"]
)
def test_shots_run_on_the_device(circuit):
    assert pq.plan(circuit)(X, W).engine == "device"


def test_the_device_engine_can_be_chosen():
    plan = pq.plan(qnode(), engine="device")(X, W)
    assert plan.engine == "device"
    assert "device" in repr(plan)


@engines
@pytest.mark.parametrize("circuit", [qnode(), sampled()], ids=["exact", "shots"])
def test_plan_runs_no_circuit(circuit, engine):
    with qp.Tracker(circuit.device) as tracker:
        pq.plan(circuit, engine=engine)(X, W)
    assert tracker.totals == {}


@pytest.mark.parametrize(("engine", "is_used"), [("auto", False), ("device", True)])
def test_only_the_device_engine_uses_the_device(engine, is_used):
    circuit = qnode()
    with qp.Tracker(circuit.device) as tracker:
        pq.qntk(circuit, engine=engine)(X, W)
    assert bool(tracker.totals) == is_used


@pytest.mark.parametrize("device", ["lightning.qubit", "reference.qubit", "default.mixed"])
@pytest.mark.parametrize(
    "name",
    [
        "StronglyEntanglingLayers",
        "powers_of_weights",
        "CRot",
        "data_coefficients",
        "mixed_measurements",
        "trainable_coefficients",
        "var_of_a_sum",
        "string_wires",
    ],
)
def test_other_simulators_give_the_oracle_s_jacobian(name, device):
    case = CASES[name]
    jacobian = pq.jacobian(on_device(case, device), engine="device")(*case.arguments.values())
    assert_close(jacobian, case.oracle.jacobian)


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift", "finite-diff", None])
def test_the_qnode_s_own_method_of_differentiation_does_not_matter(diff_method):
    case = CASES["trainable_coefficients"]
    circuit = qnode(case.qnode.func, diff_method=diff_method)
    assert_close(pq.jacobian(circuit, engine="device")(*case.arguments.values()), case.oracle.jacobian)


@jit_or_not
@engines
def test_depolarising_noise_shrinks_the_kernel(engine, jit):
    def circuit(x, w):
        gates(x, w)
        qp.DepolarizingChannel(0.3, 0)
        return qp.expval(qp.Z(0))

    kernel = pq.qntk(qnode(circuit, "default.mixed"), engine=engine, jit=jit)(X, W)
    assert_close(kernel, (1 - 4 * 0.3 / 3) ** 2 * ONE_OUTPUT.kernel)


@jit_or_not
@engines
def test_noise_attached_to_the_device_is_kept(engine, jit):
    circuit = qnode(device=damped(qp.device("default.mixed", wires=2)))
    kernel = pq.qntk(circuit, engine=engine, jit=jit)(X, W)
    assert_close(kernel, oracle_of(circuit, X, W).kernel)
    assert np.trace(kernel) < 0.9 * np.trace(ONE_OUTPUT.kernel)


def test_a_subclass_of_a_simulator_is_not_replaced_by_the_ideal_one():
    class Faded(qp.devices.DefaultQubit):
        def execute(self, circuits, execution_config=None):
            return tuple(0.5 * result for result in super().execute(circuits, execution_config))

        def supports_derivatives(self, execution_config=None, circuit=None):
            return False

    assert_close(pq.jacobian(qnode(device=Faded()))(X, W), 0.5 * ONE_OUTPUT.jacobian)


@engines
@pytest.mark.falls_back("BitFlip")
def test_a_channel_on_a_noiseless_device_is_not_dropped(engine):
    with pytest.raises((ValueError, TypeError, qp.exceptions.DeviceError), match="BitFlip"):
        pq.qntk(qnode(lambda x, w: (qp.BitFlip(0.2, 0), one_output(x, w))[1]), engine=engine)(X, W)


@engines
def test_a_wire_that_the_device_lacks_is_an_error(engine):
    with pytest.raises((ValueError, qp.exceptions.WireError), match=r"(?i)wire"):
        pq.qntk(qnode(device=qp.device("default.qubit", wires=1)), engine=engine)(X, W)


@jit_or_not
@engines
def test_shots_give_a_noisy_jacobian_near_the_exact_one(engine, jit):
    jacobian = pq.jacobian(sampled(two_outputs), engine=engine, jit=jit)
    first, second = jacobian(X, W), jacobian(X, W)
    # Each entry is half the difference of two means of +-1 outcomes, times a feature of at most 9/8.
    largest_deviation = 9 / 8 / np.sqrt(2 * SHOTS)
    assert_close(first, TWO_OUTPUTS.jacobian, 5 * largest_deviation)
    assert np.std(first - TWO_OUTPUTS.jacobian) > 0.2 * largest_deviation
    assert np.std(first - second) > 0.2 * largest_deviation


def test_shots_give_a_noisy_kernel_near_the_exact_one():
    error = np.abs(pq.qntk(sampled())(X, W) - ONE_OUTPUT.kernel).max()
    assert 1e-3 < error < 0.1


def test_equal_samples_get_independent_shots():
    jacobian = pq.jacobian(sampled())(X[[0, 0]], W)
    assert np.abs(jacobian[0] - jacobian[1]).max() > 1e-4


def test_a_seeded_device_repeats_its_kernel():
    assert_close(pq.qntk(sampled(seed=5))(X, W), pq.qntk(sampled(seed=5))(X, W), 0)


def test_every_circuit_runs_with_the_qnode_s_shots():
    circuit = sampled(shots=23)
    with qp.Tracker(circuit.device) as tracker:
        pq.jacobian(circuit)(X, W)
    assert tracker.totals["shots"] == 23 * tracker.totals["executions"]


@pytest.mark.parametrize("name", ["var_of_a_sum", "probs", "trainable_coefficients", "cond_on_a_measurement"])
def test_other_measurements_converge_with_shots(name):
    case = CASES[name]
    # By default PennyLane simulates mid-circuit measurements one shot at a time, which takes minutes.
    circuit = sampled(case.qnode.func, shots=40_000).update(mcm_method="deferred")
    assert_close(pq.jacobian(circuit)(*case.arguments.values()), case.oracle.jacobian, 0.05)


@pytest.mark.parametrize("options", [{}, {"max_memory": 2**20}], ids=["default", "budget"])
def test_a_state_too_large_for_memory_is_refused(options):
    n_wires = 20 if options else 40

    def circuit(x, w):
        qp.RY(w[0] * x[0], 0)
        for wire in range(n_wires - 1):
            qp.CNOT([wire, wire + 1])
        return qp.expval(qp.prod(*map(qp.X, range(n_wires))))

    with refused("max_memory", errors=(ValueError, MemoryError)):
        pq.qntk(qnode(circuit), **options)(X, W)


def test_two_callers_that_meet_one_refusal_move_on_only_once():
    source = qnode_source(qp.QNode(lambda: qp.expval(qp.Z(0)), qp.device("default.qubit")))
    selection = Selection(source, RunContext(pq.Options(), source.device))

    def on_the_device(candidate):
        if candidate.name == "compiled":
            raise Unsupported("it is not native")
        return candidate.name

    def overtaken(candidate):
        selection.attempt(on_the_device)
        return on_the_device(candidate)

    assert selection.attempt(overtaken) == "device"
