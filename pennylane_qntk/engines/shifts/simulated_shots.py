"""Shots drawn from the compiled simulator's exact probabilities."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Unsupported, Untraceable
from pennylane_qntk.circuits.gates import expand
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.program import Draft, build_program, real_array
from pennylane_qntk.circuits.readout import split
from pennylane_qntk.circuits.tracer.traced import objects_of
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, Prepared, Sampler, draw
from pennylane_qntk.engines.simulator.cpu.engine import SimulatorEngine
from pennylane_qntk.engines.simulator.offers import NOISY_TARGET
from pennylane_qntk.engines.task import Request, Task
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.compat import device_stream
from pennylane_qntk.support.progress import Progress

_MANY_POINTS = 1000


class Probabilities:
    """The exact probabilities of `wires` after gates and channels that depend on `parameters` numbers.

    Raises `Unsupported` for what the simulator cannot represent. Build it inside `alone_in_pennylane`.
    """

    def __init__(
        self, operations: Callable[[Array], list[Any]], parameters: int, wires: Sequence[Hashable]
    ) -> None:
        graph = Graph([1.0] * parameters, parameters)
        try:
            tape = qp.tape.QuantumScript(
                operations(objects_of(real_array(graph, range(parameters)))), [qp.probs(wires)]
            )
            (tape,), _ = qp.defer_measurements(tape)
            draft = Draft(
                expand(tape.operations, NOISY_TARGET.keeps), [split(tape.measurements[0], None)], None
            )
            program = build_program(graph, [draft], lambda results: results[0], True, None)
        except (Untraceable, TypeError) as error:
            raise Unsupported(
                f"a gate or channel depends on the parameters in a way that is not traced: {error}"
            ) from error
        if graph.guards:
            raise Unsupported("the gates depend on the values of the parameters")
        self._engine = SimulatorEngine(program)
        self.cost = self._engine.sample_cost(Request(), _MANY_POINTS)

    def __call__(self, points: Array, max_memory: int) -> Array:
        outputs = np.empty((1, len(points), 1, len(self._engine.program.outputs)))
        task = Task(np.ascontiguousarray(points), np.empty((1, 0)), None, None, outputs, None)
        self._engine.evaluate(task, max_memory, Progress(len(points), False))
        return outputs[0, :, 0]


class SimulatedSampler(Sampler):
    """Stands in for ``default.mixed``, and follows its seed unless the run has one."""

    def __init__(self, device: Any) -> None:
        self.device_stream = device_stream(device)

    def prepare(self, experiment: Experiment) -> Prepared:
        if experiment.mid_circuit is not None:
            raise Unsupported("the circuit samples mid-circuit measurements")
        simulator = Probabilities(experiment.operations, experiment.parameters, experiment.wires)
        size = 8 * experiment.parameters + 64 * 2 ** len(experiment.wires)
        return Prepared(simulator, tuple(experiment.wires), experiment.shots, simulator.cost.seconds, size)

    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        random, memory = context.stream(self.device_stream), context.options.memory_limit()
        return [draw(prepared.payload(points, memory), prepared.shots, random) for prepared, points in work]

    def jobs(self, work: Sequence[tuple[Prepared, int]]) -> int:
        return 0
