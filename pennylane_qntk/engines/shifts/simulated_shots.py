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
from pennylane_qntk.engines.shifts.sampler import Counts, Experiment, LocalSampler, Prepared, draw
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
            gates = operations(objects_of(real_array(graph, range(parameters))))
            (tape,), _ = qp.defer_measurements(qp.tape.QuantumScript(gates, [qp.probs(wires)]))
            readout = split(tape.measurements[0], None)
            draft = Draft(expand(tape.operations, NOISY_TARGET.keeps), [readout], None)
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


class SimulatedSampler(LocalSampler):
    """Draws shots in place of ``default.mixed``, from its random stream unless the run has a seed."""

    def __init__(self, device: Any) -> None:
        self.device_stream = device_stream(device)

    def prepare(self, experiment: Experiment) -> Prepared:
        if experiment.mid_circuit is not None:
            raise Unsupported("the circuit samples mid-circuit measurements")
        simulator = Probabilities(experiment.operations, experiment.parameters, experiment.wires)

        def run(points: Array, random: np.random.Generator, memory: int) -> Counts:
            return draw(simulator(points, memory), experiment.shots, random)

        size = 8 * experiment.parameters + 64 * 2 ** len(experiment.wires)
        return Prepared(run, tuple(experiment.wires), experiment.shots, simulator.cost.seconds, size)
