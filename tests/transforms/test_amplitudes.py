"""Complex outputs: states and chosen amplitudes, read directly or by Hadamard tests."""

from dataclasses import replace
from functools import cache

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support import cases
from tests.support.cases import CASES, STATE_CASES, Case
from tests.support.models import X_TEST, W, X, engines, gates, one_output, qnode, refused
from tests.support.oracle import assert_close, oracle_of
from tests.support.random_circuits import GATES, random_case
from tests.transforms.test_dqntk import SECOND_ORDER, meta_kernel_of

SHOTS = 20_000


class OnlyExpectations(qp.devices.Device):
    """Like hardware it returns no state, but its expectation values are exact."""

    def preprocess_transforms(self, execution_config=None):
        pipeline = qp.CompilePipeline()
        pipeline.add_transform(qp.devices.preprocess.validate_device_wires, self.wires, name=self.name)
        pipeline.add_transform(
            qp.devices.preprocess.validate_measurements,
            analytic_measurements=lambda measurement: isinstance(measurement, qp.measurements.ExpectationMP),
            name=self.name,
        )
        return pipeline

    def execute(self, circuits, execution_config=None):
        return qp.execute(circuits, qp.device("default.qubit"), diff_method=None)


@qp.transform
def keeping(tape, indices):
    return [tape], lambda results: results[0][np.array(indices)]


def phased_state(x, w):
    gates(x, w)
    qp.U3(w[0], w[1] ** 2, x[1], 1)
    qp.GlobalPhase(w[2] * x[0])
    return qp.state()


STATE = oracle_of(qnode(phased_state), X[:2], W)


def with_state(case, indices=None):
    """The same gates, returning the state or its amplitudes at `indices`."""

    def converted(original):
        def circuit(x, w):
            for gate in qp.tape.make_qscript(original.func)(x, w).operations:
                qp.apply(gate)
            return qp.state()

        return qp.QNode(circuit, original.device)

    twin = converted(case.twin or case.qnode)
    if indices is None:
        return replace(case, qnode=converted(case.qnode), twin=twin)
    return replace(
        case, qnode=converted(case.qnode), twin=keeping(twin, indices), options={"amplitudes": indices}
    )


@cache
def gate_case(name):
    """One gate with trained angles, on a generic state."""
    rng = np.random.default_rng(0)
    n_wires, n_angles, draw = GATES[name]
    gate, wires = draw(rng), list(range(n_wires))[::-1]
    start = np.linalg.qr(rng.normal(size=(2**n_wires, 1, 2)) @ [1, 1j])[0][:, 0]

    def circuit(x, w):
        qp.StatePrep(start, range(n_wires))
        qp.RY(w[3] + x, 0)
        gate(*w[:n_angles], wires=wires)
        return qp.state()

    return Case(qnode(circuit), {"x": np.array([0.4]), "w": rng.uniform(-7, 7, 4)})


@cache
def template_case(name):
    return with_state(CASES[name], [0, 3])


@cache
def random_state_case(seed):
    case = with_state(random_case(seed), [11, 4])
    return replace(case, arguments=case.arguments | {"x": case.arguments["x"][:1]})


def on(case, device):
    return replace(case, qnode=qnode(case.qnode.func, device))


def start_of(circuit, x=X[:2], shape=(2, 4), **options):
    return pq.train(circuit, learning_rate=0.1, steps=0, **options)(x, W, y=np.zeros(shape)).outputs[0]


@engines
@pytest.mark.parametrize("name", STATE_CASES)
def test_jacobian_kernel_and_meta_kernel_match_the_oracle(name, engine):
    case = STATE_CASES[name]
    assert_close(case.bind(pq.jacobian, engine=engine)(), case.oracle.jacobian)
    assert_close(case.bind(pq.qntk, engine=engine)(), case.oracle.kernel)
    assert_close(case.bind(pq.dqntk, engine=engine)(), meta_kernel_of(case.oracle), SECOND_ORDER)


@engines
@pytest.mark.parametrize("name", GATES)
def test_every_gate_keeps_its_phase(name, engine):
    case = gate_case(name)
    assert_close(case.bind(pq.jacobian, engine=engine)(), case.oracle.jacobian)


@engines
@pytest.mark.parametrize(
    "name",
    [
        *(*cases.TWO_WIRE_GATES, *cases.THREE_WIRE_GATES, *cases.TEMPLATES, *cases.PREPARATIONS),
        *("SpecialUnitary", "evolve_non_commuting_terms"),
    ],
)
@pytest.mark.falls_back("a matrix depends on the data")
def test_composite_gates_and_templates_keep_their_phase(name, engine):
    case = template_case(name)
    assert_close(case.bind(pq.jacobian, engine=engine)(), case.oracle.jacobian)


@engines
@pytest.mark.parametrize("seed", range(11))
def test_random_circuits_match_the_oracle(seed, engine):
    case = random_state_case(seed)
    assert_close(case.bind(pq.jacobian, engine=engine)(), case.oracle.jacobian)
    assert_close(case.bind(pq.dqntk, engine=engine)(), meta_kernel_of(case.oracle), SECOND_ORDER)


@engines
def test_a_global_phase_alone_has_a_kernel(engine):
    def circuit(w):
        qp.X(0)
        qp.GlobalPhase(w[0])
        return qp.state()

    phase = np.exp(-0.3j)
    kernel = pq.qntk(qnode(circuit), amplitudes=[1], engine=engine)(np.array([0.3]))
    assert_close(kernel, [[1, -(phase**2)], [-(phase**-2), 1]])


@engines
def test_the_kernel_against_other_data_has_the_four_blocks(engine):
    left, right = STATE.jacobian, oracle_of(qnode(phased_state), X_TEST[:1], W).jacobian
    plus, minus = left @ right.conj().T, left @ right.T
    kernel = pq.qntk(qnode(phased_state), engine=engine)(X[:2], W, x2=X_TEST[:1])
    assert_close(kernel, np.block([[plus, minus], [minus.conj(), plus.conj()]]))


@engines
@pytest.mark.parametrize("indices", [[2], [3, 0], (1, 1), range(4), np.array([0, 2]), 3], ids=str)
def test_chosen_amplitudes_are_rows_of_the_whole(indices, engine):
    expected = STATE.jacobian.reshape(2, 4, -1)[:, np.ravel(indices)].reshape(-1, 3)
    assert_close(pq.jacobian(qnode(phased_state), amplitudes=indices, engine=engine)(X[:2], W), expected)


@engines
@pytest.mark.parametrize("wires", [None, [1, 2, 0]], ids=str)
def test_lightning_gives_its_own_state(wires, engine):
    circuit = qnode(phased_state, qp.device("lightning.qubit", wires=wires))
    oracle = oracle_of(circuit, X[:1], W)
    assert_close(circuit(X[0], W), oracle.outputs)
    assert_close(pq.jacobian(circuit, engine=engine)(X[:1], W), oracle.jacobian)
    assert_close(pq.dqntk(circuit, engine=engine)(X[:1], W), meta_kernel_of(oracle), SECOND_ORDER)


def test_a_stored_trace_holds_no_earlier_phase():
    jacobian = pq.jacobian(qnode(phased_state), jit=True)
    jacobian(X[2:], -W)
    assert_close(jacobian(X[:2], W), STATE.jacobian)


def test_torch_weights_give_a_complex_tensor():
    kernel = pq.qntk(qnode(phased_state))(X[:2], torch.tensor(W, dtype=torch.float32))
    assert kernel.dtype == torch.complex128
    assert_close(kernel, STATE.kernel)


def test_a_tape_that_returns_a_state_gives_the_doubled_kernel():
    def circuit(x, w):
        qp.RY(w[0], 0)
        qp.CRX(w[1], [0, 1])
        qp.PhaseShift(w[2], 1)
        return qp.state()

    tapes, postprocessing = pq.qntk(qp.tape.make_qscript(circuit)(0, W))
    kernel = postprocessing(qp.device("default.qubit").execute(tapes))
    assert_close(kernel, oracle_of(qnode(circuit), [0.0], W).kernel)


@engines
def test_the_forecast_steps_with_half_the_doubled_kernel(engine):
    labels = np.random.default_rng(0).normal(size=(2, 4, 2)) @ [1, 1j]
    forecast = pq.forecast(qnode(phased_state), learning_rate=0.1, engine=engine)(X[:2], W, y=labels)
    residuals = STATE.outputs - labels.ravel()
    step = np.eye(16) - 0.1 / 2 * STATE.kernel
    expected = (np.linalg.matrix_power(step, 3) @ np.concatenate([residuals, residuals.conj()]))[:8]
    assert_close(forecast.train(3), labels + expected.reshape(2, 4))
    assert_close(forecast.loss(3), np.sum(np.abs(expected) ** 2) / 2)
    assert_close(forecast.eigenvalues, np.linalg.eigvalsh(STATE.kernel)[:-4:-1])


def test_hadamard_tests_give_the_exact_amplitudes_and_derivatives():
    circuit = qnode(phased_state, OnlyExpectations())
    with pytest.raises(qp.exceptions.DeviceError):
        circuit(X[0], W)
    assert_close(start_of(circuit), STATE.outputs.reshape(2, 4))
    assert_close(pq.jacobian(circuit)(X[:2], W), STATE.jacobian)
    case = STATE_CASES["state_after_a_controlled_phase"]
    oracle = oracle_of(keeping(case.qnode, [1]), X[:1], W)
    tensor = on(case, OnlyExpectations()).bind(pq.dqntk, amplitudes=[1])(x=X[:1], w=W)
    assert_close(tensor, meta_kernel_of(oracle), SECOND_ORDER)


@pytest.mark.parametrize(
    "name",
    [
        *("U3", "IsingXY", "controlled_global_phase", "barrier_and_snapshot"),
        *("constant_unitary", "exp", "PauliRot", "SpecialUnitary"),
        *("BasisEmbedding", "StatePrep_of_complex_data", "trainable_amplitudes_with_a_zero"),
    ],
)
def test_hadamard_tests_control_any_gate(name):
    case = template_case(name)
    assert_close(on(case, OnlyExpectations()).bind(pq.jacobian)(), case.oracle.jacobian)


@pytest.mark.parametrize("wires", [[0, 1, "spare"], [1, "spare", 0]], ids=str)
def test_hadamard_tests_borrow_an_idle_wire_of_the_device(wires):
    expected = oracle_of(qnode(phased_state, qp.device("default.qubit", wires=wires)), X[:1], W).jacobian
    assert_close(pq.jacobian(qnode(phased_state, OnlyExpectations(wires=wires)))(X[:1], W), expected)


def test_a_device_with_no_wire_to_spare_is_told_to_get_one():
    with refused("Hadamard test", "3 wires"):
        pq.jacobian(qnode(phased_state, OnlyExpectations(wires=2)))(X, W)


@pytest.mark.parametrize("device", ["default.qubit", "lightning.qubit"])
def test_shots_give_noisy_amplitudes_near_the_exact_ones(device):
    circuit = qp.set_shots(qnode(phased_state, qp.device(device, seed=0)), SHOTS)
    deviation = np.sqrt(2 / SHOTS)  # at most, for two means of +-1 outcomes
    amplitudes = start_of(circuit, X[:1], (1, 2), amplitudes=[1, 2])
    assert 0.1 * deviation < np.abs(amplitudes[0] - STATE.outputs[1:3]).max() < 4 * deviation
    jacobian = pq.jacobian(circuit, amplitudes=[1, 2])(X[:1], W)
    assert 0.1 * deviation < np.abs(jacobian - STATE.jacobian[1:3]).max() < 4 * deviation


def test_the_plan_counts_the_hadamard_tests_that_run():
    circuit = qp.set_shots(qnode(phased_state), 10)
    plan = pq.plan(circuit, amplitudes=[1])(X[:1], W)
    with qp.Tracker(circuit.device) as tracker:
        pq.jacobian(circuit, amplitudes=[1])(X[:1], W)
    assert (plan.engine, plan.qubits, plan.shots) == ("device", 3, tracker.totals["shots"])


@pytest.mark.parametrize("indices", [[4], [-1], [], [0.5]], ids=str)
def test_bad_indices_are_named(indices):
    with refused("amplitudes"):
        pq.jacobian(qnode(phased_state), amplitudes=indices)(X, W)


def test_amplitudes_of_a_circuit_without_a_state_are_refused():
    with refused("amplitudes", r"qp\.state"):
        pq.jacobian(qnode(one_output), amplitudes=[0])(X, W)


@pytest.mark.parametrize("mix", [lambda: qp.BitFlip(0.1, 0), lambda: None], ids=["channel", "pure"])
def test_a_density_matrix_is_never_taken_for_amplitudes(mix):
    with refused("mixed", "probs"):
        pq.jacobian(qnode(lambda x, w: (mix(), phased_state(x, w))[1], "default.mixed"))(X, W)


def test_complex_targets_for_real_outputs_are_refused():
    with refused(r"\by\b", "complex|real"):
        pq.forecast(qnode(), learning_rate=0.1)(X, W, y=np.full(4, 1j))
