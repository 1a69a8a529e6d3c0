"""What every `Engine` promises, through every offer. A new engine adds a `Case`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pennylane as qp
import pytest
import torch
from qiskit_aer import AerSimulator

import pennylane_qntk as pq
from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.circuits.source import qnode_source
from pennylane_qntk.engines import selection
from pennylane_qntk.engines.engine import Engine, EngineCandidate
from pennylane_qntk.engines.run import Run
from pennylane_qntk.engines.task import Cost, NotFinite, Request, Task
from pennylane_qntk.inputs.binding import AUTO, Binder
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.support.progress import Progress
from tests.support.models import ONE_OUTPUT, W, X, gates, one_output, qnode
from tests.support.oracle import EXACT, assert_close, oracle_of
from tests.support.subclasses import concrete_subclasses

SHOTS, ROOMY, SPENT = 10_000, 1 << 30, ("circuits", "shots", "jobs")
REQUESTS = [Request(), Request(2), Request(dual=True), Request(1, dual=True)]


class DenseEngine(Engine):
    """The least that an engine must do. It multiplies matrices on two wires, under torch's autograd."""

    def __init__(self, program):
        super().__init__(program)
        (circuit,) = program.circuits
        if not all(set(gate.op.wires) <= {0, 1} for gate in circuit.gates):
            raise Unsupported("the dense engine has two wires")
        self.gates = circuit.gates
        self.observables = [self.matrix(measurement.obs) for measurement, _ in circuit.measurements]

    @staticmethod
    def matrix(op):
        return torch.tensor(qp.matrix(op, wire_order=[0, 1]), dtype=torch.complex128)

    def column(self, gate):
        return int(np.searchsorted(self.program.angle_nodes, gate.parameters[0].node))

    def outcomes(self, angles):
        state = torch.eye(4, dtype=torch.complex128)[0]
        for gate in self.gates:
            if gate.parameters:
                half, pauli = angles[self.column(gate)] / 2, qp.pauli.string_to_pauli_word(gate.op.name[1])
                turned = self.matrix(pauli.map_wires({0: gate.op.wires[0]})) @ state
                state = half.cos() * state - 1j * half.sin() * turned
            else:
                state = self.matrix(gate.op) @ state
        return torch.stack([(state.conj() @ matrix @ state).real for matrix in self.observables])

    def run(self, angles, request):
        jacobian = functools.partial(torch.autograd.functional.jacobian, create_graph=True)
        slopes = functools.partial(jacobian, self.outcomes)
        functions = [self.outcomes, slopes, functools.partial(jacobian, slopes)][: request.order + 1]
        points = torch.tensor(angles[0, 0])
        return Taylor(angles, *(torch.stack([*map(each, points)]).detach().numpy() for each in functions))

    def circuit_cost(self, request):
        return Cost(seconds=1e-3, memory=256, qubits=2, circuits=1)


class Taylor:
    """The `Evaluation` from each sample's ``z[n, e]``, ``J[n, e, j]`` and ``H[n, e, j, k]``."""

    def __init__(self, angles, values, jacobian=None, hessian=None):
        self.angles, self.values, self.jacobian, self.hessian = angles, values, jacobian, hessian

    def outcomes(self):
        values = np.broadcast_to(self.values, (*self.angles.shape[1:3], self.values.shape[1]))
        return np.array([values, *(np.einsum("nej,cnj->cne", self.jacobian, v) for v in self.angles[1:])])

    def pull_back(self, cotangents):
        gradients = np.einsum("nej,pcnre->pcnrj", self.jacobian, cotangents)
        for moves in self.angles[1:]:
            gradients[1] += np.einsum("nejk,cnk,cnre->cnrj", self.hessian, moves, cotangents[0])
        return gradients


class QuarterTurnEngine(DenseEngine):
    """Like a stabiliser simulator, it learns only from the angles whether it can run."""

    def run(self, angles, request):
        turns = angles[0][..., [self.column(gate) for gate in self.gates if gate.parameters]] / (np.pi / 2)
        if not np.allclose(turns, turns.round()):
            raise Unsupported("an angle is not a quarter turn")
        return super().run(angles, request)


def offer_dense(source, context, reason, build=DenseEngine):
    target = Target(lambda op: op.name in ("RX", "RY", "RZ", "CNOT"), defers=True)
    return EngineCandidate("dense", "a test asked for it", build, target)


@dataclasses.dataclass(frozen=True)
class Case:
    """A `device` that the `offer` of this name takes.

    `counted` names the figures of a `Cost` that the device can confirm. With none, it must stay unused.
    """

    offer: str
    device: Callable
    shots: int | None = None
    engine: str = "auto"
    counted: tuple = ()

    @property
    def tolerance(self):
        """With shots, five standard errors of a Pauli word."""
        return 5 / self.shots**0.5 if self.shots else EXACT

    def build(self, function, x, w):
        """Return the engine that this offer alone gives for `function`, and its device."""
        device, options = self.device(), pq.Options(engine=self.engine, seed=0)
        (offer,) = [each for each in [*selection.OFFERS, offer_dense] if each.__name__ == self.offer]
        readings = Readings(qnode_source(qnode(function, device, shots=self.shots), None), options, [offer])
        call = Binder(function, AUTO, None).bind((x, w), {})
        ((engine, _),) = readings.groups(call, call.data, call.weights, 2)
        return engine, device


def named(name, **settings):
    return lambda: qp.device(name, wires=2, **settings)


CASES = {
    # With more shots, a local backend gets each circuit in several parts.
    "runtime": Case("offer_runtime", named("qiskit.remote", backend=AerSimulator()), 2000, counted=SPENT),
    "aer on the simulator": Case("offer_aer_on_simulator", named("qiskit.aer"), SHOTS),
    # Aer gives so small a circuit's probabilities, and the shots are drawn from those.
    "aer": Case("offer_aer", named("qiskit.aer"), SHOTS, "device", counted=("circuits",)),
    "simulated shots": Case("offer_simulated_shots", named("default.mixed"), SHOTS),
    "state vector": Case("offer_simulator", named("default.qubit")),
    "density matrix": Case("offer_simulator", named("default.mixed")),
    "device": Case("offer_device", named("default.qubit"), engine="device", counted=SPENT),
    "device with shots": Case("offer_device", named("default.qubit"), SHOTS, counted=SPENT),
    "dense": Case("offer_dense", named("default.qubit")),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return request.param


def of_angles(x, w):
    """Each gate takes a weight as it is, so the angles are the weights. Two gates share the first."""
    qp.RY(w[0], 0)
    qp.RX(w[1], 1)
    qp.CNOT([0, 1])
    qp.RY(w[0], 1)
    return qp.expval(qp.Z(0) @ qp.Z(1)), qp.expval(qp.Z(1))


def with_arithmetic(x, w):
    qp.RY(qp.math.arccos(x[0]) * w[0], 0)
    qp.CNOT([0, 1])
    qp.RX(w[0] * w[1], 1)
    return qp.expval(x[1] * qp.Z(0)), qp.expval(qp.Z(1))


DATA, ROWS = np.array([[0.6, -0.9], [0.8, 0.7]]), np.array([[0.7, -0.4], [-0.8, 0.6]])


@functools.cache
def derivatives(function):
    """Return the oracle's ``z``, ``J`` and ``H`` for each of `DATA`, at its own row of `ROWS`."""
    oracles = [oracle_of(qnode(function), x[None], w) for x, w in zip(DATA, ROWS, strict=True)]
    return [
        np.array([getattr(each, name) for each in oracles]) for name in ("outputs", "jacobian", "hessian")
    ]


def vectors(*shape):
    rows = np.random.default_rng(shape).normal(size=shape)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def task_for(request, data=DATA, weights=ROWS):
    """Return a task with NaN for results. One pass takes cotangents, and two give the Jacobian."""
    samples, copies = len(data), 1 + request.dual
    return Task(
        data,
        weights,
        vectors(copies, samples, 2) if request.dual else None,
        vectors(samples, 2) if request.passes == 1 else None,
        np.full((copies, samples, 1, 2), np.nan),
        np.full((copies, samples, request.passes, 2), np.nan) if request.passes else None,
    )


@contextlib.contextmanager
def spending(device):
    """Yield a dict that ends with the circuits, shots and jobs that `device` or Aer really ran."""
    jobs, spent, run = [], {}, AerSimulator.run

    def recorded(*args, **kwargs):
        jobs.append(run(*args, **kwargs))
        return jobs[-1]

    with pytest.MonkeyPatch.context() as patch, qp.Tracker(device) as tracker:
        patch.setattr(AerSimulator, "run", recorded)
        yield spent
    shots = [experiment.shots for job in jobs for experiment in job.result().results]
    counts = [tracker.totals.get(name, 0) for name in ("executions", "shots", "batches")]
    counts = (len(shots), sum(shots), len(jobs)) if jobs else counts
    spent.update(zip(SPENT, counts, strict=True))


def assert_confirms(case, spent, cost):
    assert [spent[name] for name in case.counted] == [getattr(cost, name) for name in case.counted]
    assert any(spent.values()) == bool(case.counted) and bool(cost.jobs) == ("jobs" in case.counted)


def test_every_offer_and_every_engine_has_a_case():
    offers = {offer.__name__ for offer in [*selection.OFFERS, offer_dense] if offer is not selection.refuse}
    assert {case.offer for case in CASES.values()} == offers
    engines = {type(case.build(of_angles, DATA, ROWS[0])[0]) for case in CASES.values()}
    assert engines == {DenseEngine, *concrete_subclasses(Engine)}


@pytest.mark.parametrize("dual", [False, True], ids=["plain", "dual"])
def test_run_gives_outcomes_and_pulls_cotangents_back(case, dual):
    engine = case.build(of_angles, DATA, ROWS[0])[0]
    program, (outputs, jacobian, hessian) = engine.program, derivatives(of_angles)
    assert (engine.is_exact, engine.is_remote) == (not case.shots, case.offer == "offer_runtime")
    assert list(program.angle_nodes) == sorted([program.one, *program.variables])
    columns, parts = np.searchsorted(program.angle_nodes, program.variables), 1 + dual
    angles = np.zeros((parts, parts, len(ROWS), len(program.angle_nodes)))
    angles[0] = 1
    angles[0][..., columns] = ROWS
    cotangents = vectors(parts, parts, len(ROWS), 3, 2) / parts
    outcomes = [np.broadcast_to(outputs, (parts, *outputs.shape))]
    gradients = np.einsum("nej,pcnre->pcnrj", jacobian, cotangents)
    if dual:
        angles[1][..., columns] = moves = vectors(parts, *ROWS.shape)
        outcomes.append(np.einsum("nej,cnj->cne", jacobian, moves))
        gradients[1] += np.einsum("nejk,cnk,cnre->cnrj", hessian, moves, cotangents[0])
    before = angles.copy(), cotangents.copy()
    with Run():
        evaluation = engine.run(angles, Request(3, dual))
        pulled = evaluation.pull_back(cotangents)
        assert_close(evaluation.outcomes(), outcomes, case.tolerance)
    assert pulled.shape == (*cotangents.shape[:-1], angles.shape[-1])
    assert_close(pulled[..., columns], gradients, case.tolerance)
    assert_close(angles, before[0], 0)
    assert_close(cotangents, before[1], 0)


@pytest.mark.parametrize("request_", REQUESTS, ids=["outputs", "jacobian", "tangents", "hessian"])
def test_evaluate_fills_a_task_at_the_price_that_it_names(case, request_):
    (engine, device), task = case.build(with_arithmetic, DATA, ROWS[0]), task_for(request_)
    cost, run = engine.cost(request_, len(DATA), ROOMY), Run()
    with spending(device) as spent, run:
        engine.evaluate(task, ROOMY, Progress(0, False))
        assert run.executions == cost.shots
    assert_confirms(case, spent, cost)

    outputs, jacobian, hessian = derivatives(with_arithmetic)
    outputs, gradients = outputs[None], jacobian[None]
    if request_.dual:
        outputs = np.einsum("nap,dnp->dna", jacobian, task.directions)
        gradients = np.einsum("napq,dnq->dnap", hessian, task.directions)
    if task.cotangents is not None:
        gradients = np.einsum("na,dnap->dnp", task.cotangents, gradients)[:, :, None]
    assert_close(task.outputs, outputs[:, :, None], case.tolerance)
    if request_.passes:
        assert_close(task.gradients, gradients, case.tolerance)


def test_costs_add_up(case):
    engine = case.build(with_arithmetic, DATA, ROWS[0])[0]
    for request in REQUESTS:
        circuit, sample = engine.circuit_cost(request), engine.sample_cost(request, 40)
        batch = engine.cost(request, 40, ROOMY)
        assert 0 <= circuit.seconds < sample.seconds and 0 < circuit.memory < sample.memory <= batch.memory
        assert (batch.circuits, batch.shots) == (40 * circuit.circuits, 40 * circuit.shots)
        assert batch.seconds == pytest.approx(40 * sample.seconds)
        assert batch.qubits == 2 and circuit.shots == circuit.circuits * (case.shots or 0)
        assert circuit.circuits >= engine.circuit_cost(Request()).circuits >= 1


def test_the_least_memory_gives_the_same_numbers_and_less_is_refused(case):
    (engine, device), task = case.build(with_arithmetic, DATA, ROWS[0]), task_for(Request(2))
    least = engine.sample_cost(task.request, len(DATA)).memory
    with spending(device) as spent, Run(), pytest.raises(pq.TooLarge, match=r"2 qubits.*max_memory"):
        engine.evaluate(task, least - 1, Progress(0, False))
    assert not any(spent.values()) and np.isnan(task.gradients).all()
    with spending(device) as spent, Run():
        engine.evaluate(task, least, Progress(0, False))
    assert_confirms(case, spent, engine.cost(task.request, len(DATA), least))
    assert spent["jobs"] == (len(DATA) if case.counted else 0)
    assert_close(task.gradients[0], derivatives(with_arithmetic)[1], case.tolerance)


@pytest.mark.parametrize("is_tight", [False, True], ids=["one batch", "many batches"])
def test_an_angle_that_is_not_finite_names_its_sample(case, is_tight):
    engine, samples = case.build(with_arithmetic, DATA, ROWS[0])[0], 4 if case.counted else 21
    data = DATA[[0] * samples]
    data[-2, 0] = 2  # beyond the domain of arccos
    task = task_for(Request(), data, ROWS[:1])
    memory = engine.sample_cost(task.request, samples).memory if is_tight else ROOMY
    with Run(), pytest.raises(NotFinite) as caught:
        engine.evaluate(task, memory, Progress(0, False))
    assert caught.value.args == (samples - 2,)


@pytest.fixture
def offered():
    """Return a function that puts an engine first in `OFFERS`, and gives the list of its finished runs."""
    offers = list(selection.OFFERS)

    def offer(kind):
        runs = []

        class Counted(kind):
            def run(self, angles, request):
                evaluation = super().run(angles, request)
                runs.append(request)
                return evaluation

        selection.OFFERS.insert(0, functools.partial(offer_dense, build=Counted))
        return runs

    yield offer
    selection.OFFERS[:] = offers


def meta_kernel(oracle):
    return np.einsum("apq,bp,cq->abc", oracle.hessian, oracle.jacobian, oracle.jacobian)


def test_a_new_engine_serves_the_verbs(offered):
    runs, oracle = offered(DenseEngine), ONE_OUTPUT
    plan = pq.plan(qnode())(X, W)
    assert (plan.engine, plan.reason, plan.circuits, plan.qubits) == (
        "dense",
        "a test asked for it",
        len(X),
        2,
    )
    assert runs == []
    assert_close(pq.qntk(qnode())(X, W), oracle.kernel)
    assert runs == [Request(1)]
    assert_close(pq.dqntk(qnode())(X, W), meta_kernel(oracle))
    assert Request(1, dual=True) in runs


@pytest.mark.falls_back("two wires")
def test_a_constructor_passes_the_circuit_on(offered):
    def wider(x, w):
        gates(x, w)
        qp.CNOT([1, 2])
        return qp.expval(qp.Z(2))

    runs = offered(DenseEngine)
    assert_close(pq.qntk(qnode(wider))(X, W), oracle_of(qnode(wider), X, W).kernel)
    plan = pq.plan(qnode(wider))(X, W)
    assert runs == [] and plan.engine != "dense" and "two wires" in plan.fallbacks[0]


@pytest.mark.falls_back("quarter turn")
@pytest.mark.parametrize("jit", [False, True])
def test_run_passes_the_circuit_on_when_an_angle_is_not_a_quarter_turn(offered, jit):
    runs, kernel = offered(QuarterTurnEngine), pq.qntk(qnode(one_output), jit=jit)
    x, w = np.array([[0, 1], [0, 2], [0, -1]]) * np.pi / 2, np.array([0, 1, 1]) * np.pi / 2
    expected = oracle_of(qnode(), x, w).kernel
    assert abs(expected).max() > 0.5
    assert_close(kernel(x, w), expected)
    assert len(runs) == 1
    x[-1, 1] += 0.1
    assert_close(kernel(x, w), oracle_of(qnode(), x, w).kernel)
    assert len(runs) == 1


@pytest.mark.falls_back("two wires")
def test_a_circuit_that_a_new_engine_passes_on_still_gets_the_simulator(offered):
    def wider(x, w):
        qp.RY(x[0] * w[0], 2)
        return qp.expval(qp.Z(2))

    assert pq.plan(qnode(wider))(X, W).engine == "compiled"
    offered(DenseEngine)
    assert pq.plan(qnode(wider))(X, W).engine == "compiled"
