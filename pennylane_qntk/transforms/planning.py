"""What a Jacobian or kernel will cost, found without running a circuit."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pennylane_qntk.arrays import Array, positive_number
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.circuits.reader import METHODS
from pennylane_qntk.engines.base import Request
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.memory import readable
from pennylane_qntk.engines.sampling.pilot import error_of_one_shot
from pennylane_qntk.engines.workers import CORES
from pennylane_qntk.transforms.dispatch import apply
from pennylane_qntk.transforms.problem import Problem


@dataclass(frozen=True)
class Plan:
    """How the Jacobian of one call will be computed.

    Attributes:
        engine: ``"compiled"``, ``"device"`` or ``"qiskit"``; for a module without circuits, ``"torch"``.
        reason: Why that engine was chosen.
        tracing: ``"traced"`` if a reading of the circuit serves many samples, else the slower method used.
        traces: How many readings the batch needs: one for each branch that its samples take.
        shape: The Jacobian's shape, ``(M, P)``.
        qubits: The most qubits that are simulated or run at once.
        circuits: The circuit runs, counting every sample, shift and calibration.
        shots: The shots of all those runs together, or 0 if they are exact.
        jobs: The batches sent to the device, or 0 on the compiled engine.
        memory: The bytes needed for the Jacobian and for working space.
        fallbacks: For each faster path that was not taken, the reason and the line of your code.
    """

    engine: str
    reason: str
    tracing: str
    traces: int
    shape: tuple[int, int]
    qubits: int
    circuits: int
    shots: int
    jobs: int
    memory: int
    fallbacks: tuple[str, ...] = ()
    _one_shot_error: Callable[[], float] | None = field(default=None, compare=False)

    def shots_for(self, precision: float) -> int:
        """Return the shots for each circuit that give each Jacobian entry this standard error, or less.

        It assumes that all bit strings are equally likely, which is the worst case for a Pauli word. A kernel
        entry then errs by at most ``2 * precision * sqrt(max(diag K))``. Readout mitigation widens both.
        """
        precision = positive_number(precision, "precision")
        if self._one_shot_error is None:
            raise ValueError("shots_for takes the plan of a QNode, not of a module. Plan its layers' QNodes.")
        return max(2, math.ceil((self._one_shot_error() / precision) ** 2))

    def __repr__(self) -> str:
        lines = {
            "engine": f"{self.engine} ({self.reason})",
            "tracing": f"{self.tracing}, {self.traces} reading{'s' * (self.traces != 1)}",
            "jacobian": f"{self.shape[0]} x {self.shape[1]}",
            **{name: f"{getattr(self, name):,}" for name in ("qubits", "circuits", "shots", "jobs")},
            "memory": readable(self.memory),
        }
        rows = [*lines.items(), *(("fallback", text) for text in self.fallbacks)]
        return "\n".join(["Plan", *(f"  {name:<9}{text}" for name, text in rows)])


class _Work(NamedTuple):
    """One request to an engine, made `repeats` times for each sample of `data`."""

    model: CircuitModel
    data: Data
    weights: Array
    request: Request
    repeats: int


def _plan(problem: Problem, x2: Any = None) -> Plan:
    model: Any = problem.model
    batches = [problem.data] if x2 is None else [problem.data, problem.other_data(x2, "x2")]
    shape = sum(problem.layout(data).rows for data in batches), len(problem.weights)
    memory = 8 * shape[0] * (1 + shape[1])
    if isinstance(model, CircuitModel):
        request = model.request(problem.data, problem.weights)
        works = [_Work(model, data, problem.weights, *request) for data in batches]
    else:
        works = [work for data in batches for work in _layer_work(model, data)]
        memory += max(model.working_bytes(data) for data in batches)
    fallbacks = [] if isinstance(model, CircuitModel) else list(model.fallbacks)
    if not works:
        reason = "the module has no quantum layers"
        return Plan("torch", reason, "none", 0, shape, 0, 0, 0, 0, memory, tuple(map(str, fallbacks)))

    parts = [
        (work, evaluator, evaluator.cost(work.request, len(work.data.rows)), len(work.data.rows[chosen]))
        for work in works
        for evaluator, chosen in work.model.groups(work.data, work.weights, 1)
    ]
    fallbacks += [fallback for work in works for fallback in work.model.readings.fallbacks]
    choice = max((work.model.choice for work in works), key=lambda choice: choice.name != "compiled")
    working = max(cost.memory for _, _, cost, _ in parts)
    threads = max(1, min(CORES, model.max_memory // working)) if not choice.uses_shifts else 1
    return Plan(
        engine=choice.name,
        reason=choice.reason,
        tracing=METHODS[max(work.model.readings.method for work in works)],
        traces=len({evaluator for _, evaluator, _, _ in parts}),
        shape=shape,
        qubits=max(cost.qubits for _, _, cost, _ in parts),
        circuits=sum(cost.circuits * samples * work.repeats for work, _, cost, samples in parts)
        + max(cost.calibration_circuits for _, _, cost, _ in parts),
        shots=sum(cost.shots * samples * work.repeats for work, _, cost, samples in parts)
        + max(cost.calibration_shots for _, _, cost, _ in parts),
        jobs=sum(
            evaluator.jobs(work.request, samples * work.repeats, work.model.max_memory)
            for work, evaluator, _, samples in parts
        ),
        memory=memory + threads * working,
        fallbacks=tuple(dict.fromkeys(map(str, fallbacks))),
        _one_shot_error=functools.partial(error_of_one_shot, model, problem.data, problem.weights)
        if isinstance(model, CircuitModel)
        else None,
    )


def _layer_work(module: Any, batch: Data) -> Iterator[_Work]:
    """A layer runs forward once, then backward for each output: its own or the module's, if fewer."""
    for model, data, weights, varies in module.readings(batch):
        yield _Work(model, data, weights, Request(0, False), 1)
        if varies:
            repeats = min(module.probe(batch).signature.width, model.signature(data, weights).width)
            yield _Work(model, data, weights, Request(1, False), repeats)


def plan(model: Any = None, /, **options: Any) -> Any:
    """Transform a QNode into the `Plan` for its `jacobian` or `qntk`. No circuit is run.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"), shots=1000)
    ... def circuit(x, weights):
    ...     qp.RY(x + weights[0], 0)
    ...     return qp.expval(qp.Z(0))
    >>> found = pq.plan(circuit)(np.zeros(20), np.zeros(1))
    >>> found.engine, found.circuits, found.shots
    ('device', 60, 60000)
    """
    return apply(model, _plan, ("x2",), options)
