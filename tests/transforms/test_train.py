"""Recorded training against a plain loop, torch, and a published run."""

from functools import cache

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.support.cases import CASES, case_fallbacks
from tests.support.models import (
    ONE_OUTPUT,
    X_TEST,
    W,
    X,
    Y,
    engines,
    gates,
    one_output,
    qnode,
    refused,
    two_outputs,
)
from tests.support.oracle import assert_close, oracle_of
from tests.transforms.test_dqntk import state_of_gates

RATE, STEPS = 0.2, 5
pytestmark = pytest.mark.filterwarnings("error:Training:RuntimeWarning")


def probabilities(x, w):
    gates(x, w)
    return qp.probs([0, 1])


DRAWS = np.random.default_rng(0).uniform(-1, 1, (2, 2, 4))
LABELS = {
    one_output: Y[:2],
    two_outputs: DRAWS[0, :, :2],
    probabilities: DRAWS[0],
    state_of_gates: DRAWS[0] + 1j * DRAWS[1],
}


def descent(oracle, labels, steps, rate=RATE):
    """The weights, outputs and Jacobians before each step and after the last."""
    theta, path = oracle.theta, []
    for _ in range(steps + 1):
        outputs, jacobian = oracle.outputs_at(theta), oracle.jacobian_at(theta)
        path.append((theta, outputs.reshape(np.shape(labels)), jacobian))
        theta = theta - rate * np.real(jacobian.conj().T @ (outputs - np.ravel(labels)))
    return [np.array(column) for column in zip(*path, strict=True)]


@cache
def reference(function):
    return descent(oracle_of(qnode(function), X[:2], W), LABELS[function], STEPS)


def kernel_of(jacobian):
    rows = np.concatenate([jacobian, jacobian.conj()]) if np.iscomplexobj(jacobian) else jacobian
    return rows @ rows.conj().T


def history_of(function=one_output, w=W, x_test=None, learning_rate=RATE, steps=STEPS, **options):
    train = pq.train(qnode(function), learning_rate=learning_rate, steps=steps, **options)
    return train(X[:2], w, y=LABELS.get(function, Y[:2]), x_test=x_test)


@engines
@pytest.mark.parametrize(("stride", "recorded"), [(1, range(6)), (2, [0, 2, 4, 5]), (9, [0, 5])], ids=str)
@pytest.mark.parametrize("function", LABELS)
def test_the_history_is_that_of_a_plain_loop(function, stride, recorded, engine):
    weights, outputs, jacobians = reference(function)
    history = history_of(function, stride=stride, engine=engine)
    assert (history.status, history.steps.tolist()) == ("finished", list(recorded))
    assert_close(history.loss, (np.abs(outputs - LABELS[function]) ** 2).reshape(STEPS + 1, -1).sum(1) / 2)
    assert_close(history.weights, weights[recorded])
    assert_close(history.outputs, outputs[recorded])
    kernels = np.array([kernel_of(jacobian) for jacobian in jacobians[recorded]])
    assert_close(np.array([history.kernel(step) for step in recorded]), kernels)
    assert_close(history.kernel(), kernels[-1])
    assert_close(history.kernel_entries([(0, 1), (-1, 0)]), kernels[:, [0, -1], [1, 0]])
    assert_close(history.eigenvalues, np.linalg.eigvalsh(kernels)[:, ::-1][:, : W.size])


@engines
def test_test_outputs_follow_the_weights(engine):
    oracle = oracle_of(qnode(two_outputs), X_TEST[:1], W)
    expected = [oracle.outputs_at(theta).reshape(1, 2) for theta in reference(two_outputs)[0][[0, 3, 5]]]
    history = history_of(two_outputs, x_test=X_TEST[:1], stride=3, engine=engine)
    assert_close(history.test_outputs, expected)


@engines
def test_the_mean_loss_follows_torch_step_for_step(engine):
    circuit, weights = qnode(two_outputs), torch.tensor(W, requires_grad=True)
    history = history_of(two_outputs, w=weights, learning_rate=0.8, loss="mean", engine=engine)
    assert weights.grad is None
    assert isinstance(history.loss, torch.Tensor)
    optimiser = torch.optim.SGD([weights], lr=0.8)
    for step in range(STEPS + 1):
        optimiser.zero_grad()
        outputs = torch.stack([torch.stack(circuit(sample, weights)) for sample in torch.tensor(X[:2])])
        loss = torch.nn.MSELoss()(outputs, torch.tensor(LABELS[two_outputs]))
        assert_close(history.loss[step], loss)
        assert_close(history.weights[step], weights)
        loss.backward()
        optimiser.step()


@engines
@pytest.mark.parametrize(
    "name",
    [
        *("control_flow_on_data", "torch_methods", "trainable_diagonal", "merge_rotations_at_zero"),
        *("trainable_coefficients", "trainable_StatePrep", "user_gate_with_matrix", "channels"),
    ],
)
@case_fallbacks
def test_nothing_from_the_first_step_is_frozen_into_later_ones(name, engine):
    case = CASES[name]
    labels = np.linspace(0.5, -0.5, len(case.arguments["x"]))
    history = pq.train(case.qnode, learning_rate=0.05, steps=2, engine=engine)(
        *case.arguments.values(), y=labels
    )
    weights, outputs, _ = descent(case.oracle, labels, 2, rate=0.05)
    assert_close(history.weights.reshape(3, -1), weights)
    assert_close(history.outputs, outputs)


@engines
def test_a_branch_on_the_weights_is_followed_when_they_cross_it(engine):
    def circuit(x, w):
        qp.RY(x + (w[0] if w[0] > 0 else 2 * w[0]), 0)
        return qp.expval(qp.X(0))

    x, start, labels = np.array([0.1]), np.array([0.25]), np.array([-0.6])
    weights = descent(oracle_of(qnode(circuit), x, start), labels, STEPS)[0]
    assert weights[-2, 0] < 0 < weights[1, 0]
    history = pq.train(qnode(circuit), learning_rate=RATE, steps=STEPS, engine=engine)(x, start, y=labels)
    assert_close(history.weights, weights)


@engines
def test_the_circuit_is_read_once_for_a_run(engine):
    readings = []

    def circuit(x, w):
        readings.append(None)
        return one_output(x, w)

    pq.plan(qnode(circuit), engine=engine)(X, W)
    for_one_reading = len(readings)
    history_of(circuit, x_test=X_TEST, engine=engine)
    assert len(readings) <= 2 * for_one_reading


def test_the_caller_s_arrays_are_neither_changed_nor_kept():
    x, w, y = X[:2].copy(), W.copy(), Y[:2].copy()
    history = pq.train(qnode(), learning_rate=RATE, steps=STEPS)(x, w, y=y)
    for array, original in ((x, X[:2]), (w, W), (y, Y[:2])):
        assert_close(array, original, 0)
        array += 1
    assert_close(history.weights, reference(one_output)[0])


def test_weights_come_back_in_their_own_form():
    history = history_of(
        lambda x, w: one_output(x, [*w["b"], w["a"][0, 0]]), w={"b": W[:2], "a": W[None, 2:]}
    )
    assert_close(history.weights["b"], reference(one_output)[0][:, :2])
    assert_close(history.weights["a"], reference(one_output)[0][:, None, 2:])


def test_no_steps_record_the_start():
    history = history_of(steps=0)
    assert history.loss.shape == (1,)
    assert_close(history.weights, [W])


class Interrupted(qp.devices.DefaultQubit):
    """Ctrl-C arrives once, during the batch that follows `batches` others."""

    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def execute(self, circuits, execution_config=None):
        self.batches -= 1
        if self.batches == -1:
            raise KeyboardInterrupt
        return super().execute(circuits, execution_config)


@pytest.mark.parametrize("x_test", [None, X_TEST], ids=["train", "test"])
@pytest.mark.parametrize("batches", [3, 4, 5])
def test_an_interrupt_returns_what_was_recorded(batches, x_test):
    train = pq.train(qnode(device=Interrupted(batches)), learning_rate=RATE, steps=STEPS, stride=2)
    with pytest.warns(RuntimeWarning, match="interrupted"):
        history = train(X[:2], W, y=Y[:2], x_test=x_test)
    weights, outputs, jacobians = reference(one_output)
    last = history.steps[-1]
    assert history.status == "interrupted"
    assert 0 < last < STEPS
    assert_close(history.loss, ((outputs[: last + 1] - Y[:2]) ** 2).sum(1) / 2)
    assert_close(history.weights, weights[history.steps])
    assert_close(history.kernel(), kernel_of(jacobians[last]))


def test_an_interrupt_before_any_record_is_passed_on():
    with pytest.raises(KeyboardInterrupt):
        pq.train(qnode(device=Interrupted(0)), learning_rate=RATE, steps=STEPS)(X, W, y=Y)


def scaled_output(x, w):
    gates(x, w)
    return qp.expval(qp.dot([w[0], w[1]], [qp.Z(0), qp.X(1)]))


def exponential_output(x, w):
    gates(x, w)
    return qp.expval(qp.s_prod(qp.math.exp(w[0] ** 2), qp.Z(0)))


@pytest.mark.parametrize(
    ("function", "rate"),
    [
        *((function, rate) for function in (one_output, two_outputs, scaled_output) for rate in (5, 1000)),
        (exponential_output, 1000),
    ],
)
def test_a_diverging_run_stops_and_says_so(function, rate):
    labels = np.stack([Y, -Y], axis=1) if function is two_outputs else Y
    with pytest.warns(RuntimeWarning, match=f"diverged.*learning_rate={rate}"):
        history = pq.train(qnode(function), learning_rate=rate, steps=2000, stride=7)(X, W, y=labels)
    assert history.status == "diverged"
    assert "diverged" in repr(history)
    assert history.steps[-1] == len(history.loss) - 1 < 300
    assert np.isfinite(history.loss).all()
    assert np.isfinite(history.weights).all()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("distance", [0, 1e-9, 0.1])
def test_a_stable_run_is_never_called_diverged(distance, seed):
    """Once the fit is exact, rounding makes the loss rise and fall."""
    start = W + distance * np.random.default_rng(seed).normal(size=3)
    rate = 1.7 / np.linalg.eigvalsh(ONE_OUTPUT.kernel)[-1]
    history = pq.train(qnode(), learning_rate=rate, steps=300, stride=300)(X, start, y=ONE_OUTPUT.outputs)
    assert history.status == "finished"
    assert history.loss[-1] <= max(history.loss[0] / 100, 1e-25)


def test_a_run_resumed_at_a_minimum_with_a_large_loss_is_not_called_diverged():
    train = pq.train(qnode(two_outputs), learning_rate=0.1, steps=1500, stride=1500)
    labels = 5 * np.stack([Y, -Y], axis=1)
    history = train(X, train(X, W, y=labels).weights[-1], y=labels)
    assert history.status == "finished"
    assert_close(history.loss[-1], history.loss[0])


@pytest.mark.parametrize("shots", [1, 100])
def test_shot_noise_at_a_minimum_is_not_called_divergence(shots):
    def circuit(w):
        qp.RY(w[0], 0)
        return qp.expval(qp.X(0))

    sampled = qp.set_shots(qnode(circuit, qp.device("default.qubit", seed=0)), shots)
    history = pq.train(sampled, learning_rate=0.1, steps=120)(np.array([np.pi / 6]), y=0.5)
    assert history.status == "finished"
    assert (np.diff(history.loss) > 0).sum() > 15
    assert abs(history.weights.mean() - np.pi / 6) < 0.5 / np.sqrt(shots)


@pytest.mark.parametrize(
    ("option", "value"),
    [("steps", -1), ("steps", 2.5), ("stride", 0), ("learning_rate", -0.1), ("loss", "hinge")],
)
def test_bad_options_are_named(option, value):
    with refused(option, str(value)):
        history_of(**{option: value})


def test_missing_and_misshapen_labels_are_named():
    train = pq.train(qnode(), learning_rate=RATE, steps=1)
    with refused(r"\by\b"):
        train(X, W)
    with refused(r"\by\b", "4, 4"):
        train(X, W, y=np.zeros((4, 4)))


def test_what_was_not_recorded_is_named():
    history = history_of(stride=2)
    for step in (3, 6, -7):
        with refused("step", str(step)):
            history.kernel(step)
    with refused("x_test"):
        _ = history.test_outputs
    with refused("entries"):
        history.kernel_entries([(0, 2)])


def test_a_history_that_does_not_fit_is_refused():
    with refused("stride", "max_memory"):
        history_of(steps=10**6, max_memory=2**26)


# The run of Zhang, Liu, Wu, Jiang and Zhuang, arXiv:2311.18144. The ground energy is -12.

PUBLISHED_RATE = 1e-3


def energy(p):
    for layer in range(4):
        for wire in range(2):
            qp.RY(p[4 * layer + wire], wire)
            qp.RZ(p[4 * layer + 2 + wire], wire)
        qp.CNOT([0, 1])
    coupling = qp.X(0) @ qp.X(1) + qp.Y(0) @ qp.Y(1) + 4 * qp.Z(0) @ qp.Z(1)
    return qp.expval(-coupling - 4 * (qp.Z(0) + qp.Z(1)))


def published_run(target, steps, **options):
    """The residual and the kernel at each recorded step."""
    start = np.random.RandomState(20).uniform(0, 4 * np.pi, 16)
    history = pq.train(qnode(energy), learning_rate=PUBLISHED_RATE, steps=steps, **options)(start, y=target)
    return history.outputs[:, 0] - target, history.eigenvalues[:, 0]


@pytest.mark.parametrize(("engine", "steps"), [("auto", 199), ("device", 10)])
def test_the_published_run_is_reproduced(engine, steps):
    residuals, kernels = published_run(-10, steps, engine=engine)
    published = {0: 11.891171103731239, 10: 2.4437211144560074, 199: 2.8480851231194038e-05}
    reached = [step for step in published if step <= steps]
    assert_close(residuals[reached], [published[step] for step in reached])
    assert_close(kernels[0], 111.82397331497033)


def test_above_the_ground_energy_the_kernel_freezes_and_the_residual_decays_exponentially():
    residuals, kernels = published_run(-10, 260)
    assert_close(kernels[200:] / kernels[-1], np.ones(61), 1e-4)
    assert_close(residuals[201:] / residuals[200:-1], np.full(60, 1 - PUBLISHED_RATE * kernels[-1]), 1e-6)


def test_at_the_ground_energy_the_kernel_decays_as_one_over_time_and_the_residual_as_a_power():
    residuals, kernels = published_run(-12, 8000, stride=1000)
    residual_powers, kernel_powers = -np.diff(np.log2([residuals, kernels])[:, [1, 2, 4, 8]])
    assert_close(kernel_powers, np.ones(3), 0.01)
    # d log(residual) / d log(t) = -rate K t, which here is near 0.83 and drifts up only slowly.
    assert_close(residual_powers, np.full(3, PUBLISHED_RATE * kernels[4] * 4000), 0.01)


def test_below_the_ground_energy_the_residual_freezes_and_the_kernel_decays_exponentially():
    residuals, kernels = published_run(-14, 1500, stride=250)
    assert_close(residuals[-1], 2, 1e-6)
    exponents = np.log(kernels[-4:-1] / kernels[-3:])
    assert exponents[-1] > 1
    assert_close(exponents / exponents[-1], np.ones(3), 0.05)
