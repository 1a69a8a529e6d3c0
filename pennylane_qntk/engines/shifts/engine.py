"""Derivatives from outcomes at shifted parameters, whatever backend gives those."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from pennylane_qntk.circuits.program import Program
from pennylane_qntk.engines.engine import Engine, Evaluation
from pennylane_qntk.engines.shifts.shifted import ShiftedCircuit
from pennylane_qntk.engines.task import Cost, Request
from pennylane_qntk.support.arrays import Array


class Backend(Protocol):
    """Gives the outcomes of circuits at shifted parameters.

    Each argument `points` has an entry for each circuit: its parameter vectors, or their number.
    """

    is_exact: bool
    is_remote: bool

    def cost(self, points: Sequence[int]) -> Cost: ...

    def jobs(self, points: Sequence[int]) -> int: ...

    def evaluate(self, points: Sequence[Array], copies: int) -> list[Array]:
        """Return ``outcomes[copy, point, outcome]``. Copies after the first are draws of its shot noise."""


class ShiftEngine(Engine):
    """Measures all derivatives up to the order of a request, and at least to `order`, in one batch.

    `growth` is the factor by which each wire grows a state that the backend holds in memory. With `defers`,
    conditional gates are shifted as the controlled ones that they become.
    """

    def __init__(
        self,
        program: Program,
        backend: Callable[[Sequence[ShiftedCircuit]], Backend],
        order: int = 0,
        growth: int = 0,
        defers: bool = False,
    ) -> None:
        super().__init__(program)
        self._circuits = [ShiftedCircuit(circuit, program.one, defers) for circuit in program.circuits]
        self._backend, self._order, self._growth = backend(self._circuits), order, growth
        self.is_exact, self.is_remote = self._backend.is_exact, self._backend.is_remote

    def circuit_cost(self, request: Request) -> Cost:
        points = self._points(request)
        cost = self._backend.cost(points)
        tables = sum(
            count * len(circuit.outcomes) for count, circuit in zip(points, self._circuits, strict=True)
        )
        qubits = max((len(circuit.wires) for circuit in self._circuits), default=0)
        memory = (cost.memory + 32 * tables) * request.copies + 32 * self._growth**qubits
        return cost._replace(qubits=qubits, memory=memory)

    def batch_jobs(self, request: Request, samples: int) -> int:
        return self._backend.jobs([samples * count for count in self._points(request)])

    def run(self, angles: Array, request: Request) -> Evaluation:
        order, samples = max(self._order, request.order), angles.shape[2]
        columns = [np.searchsorted(self.program.angle_nodes, circuit.nodes) for circuit in self._circuits]
        shifted = [
            c.points(angles[0, 0][:, used] * c.scales, order)
            for c, used in zip(self._circuits, columns, strict=True)
        ]
        results = self._backend.evaluate([points for points, _ in shifted], request.copies)
        tables = []
        for circuit, used, outcomes, (_, factors) in zip(
            self._circuits, columns, results, shifted, strict=True
        ):
            combination = circuit.design(order).combination
            by_move = (outcomes * factors[:, None]).reshape(request.copies, samples, combination.shape[1], -1)
            by_move = np.moveaxis(by_move, 2, 0)
            derivatives = (combination @ by_move.reshape(len(by_move), -1)).reshape(-1, *by_move.shape[1:])
            tables.append((derivatives, used[circuit.trained]))
        return _Derivatives(tables, angles)

    def _points(self, request: Request) -> list[int]:
        return [circuit.evaluations(max(self._order, request.order)) for circuit in self._circuits]


class _Derivatives:
    """The `Evaluation` from each circuit's ``table[derivative, copy, sample, outcome]``.

    A table holds the value, the gradient and the upper triangle of the Hessian. The index letters are
    p(art), c(opy), n (sample), r (backward pass), j and k (angle), and e (outcome).
    """

    def __init__(self, tables: Sequence[tuple[Array, Array]], angles: Array) -> None:
        self._tables, self._angles, self._is_dual = tables, angles, len(angles) > 1

    def outcomes(self) -> Array:
        outcomes = [np.empty((*self._angles.shape[:3], 0))]
        for table, trained in self._tables:
            outcomes.append(np.empty((*self._angles.shape[:3], table.shape[-1])))
            outcomes[-1][0] = table[0]
            if self._is_dual:
                outcomes[-1][1] = np.einsum(
                    "kne,cnk->cne", table[1 : 1 + len(trained), 0], self._angles[1][..., trained]
                )
        return np.concatenate(outcomes, axis=-1)

    def pull_back(self, cotangents: Array) -> Array:
        gradients, end = np.zeros((*cotangents.shape[:-1], self._angles.shape[-1])), 0
        for table, trained in self._tables:
            count, incoming = len(trained), cotangents[..., end : (end := end + table.shape[-1])]
            gains = np.einsum("kcne,pcnre->pcnrk", table[1 : 1 + count], incoming)
            if self._is_dual:
                triangle, upper = np.zeros((count, count), np.int64), np.triu_indices(count)
                triangle[upper] = triangle.T[upper] = 1 + count + np.arange(len(upper[0]))
                change = np.einsum("jkne,cnj->kcne", table[triangle, 0], self._angles[1][..., trained])
                gains[1] += np.einsum("kcne,cnre->cnrk", change, incoming[0])
            np.add.at(gradients.T, trained, gains.T)  # several gates may share an angle
        return gradients
