"""Derivatives from outcomes at shifted parameters, wherever those are measured."""

import abc
from collections.abc import Sequence

import numpy as np

from pennylane_qntk.circuits.program import Program
from pennylane_qntk.engines.engine import Engine, Evaluation
from pennylane_qntk.engines.shifts.shifted import ShiftedCircuit
from pennylane_qntk.engines.task import Cost, Request
from pennylane_qntk.support.arrays import Array


class ShiftEngine(Engine):
    """Measures all derivatives up to the order of a request, and at least to `order`, in one batch.

    A subclass finds the outcomes at shifted parameter vectors, which are called points. `growth` is the
    factor by which each wire grows a state that it holds in memory. With `defers`, conditional gates are
    shifted as the controlled ones that they become.
    """

    def __init__(self, program: Program, order: int = 0, growth: int = 0, defers: bool = False) -> None:
        super().__init__(program)
        self.circuits = [ShiftedCircuit(circuit, program.one, defers) for circuit in program.circuits]
        self._order, self._growth = order, growth

    @abc.abstractmethod
    def outcomes_at(self, points: Sequence[Array], copies: int) -> list[Array]:
        """Return each circuit's ``outcomes[copy, point, outcome]``. Later copies are draws of shot noise."""

    @abc.abstractmethod
    def points_cost(self, counts: Sequence[int]) -> Cost:
        """Return the price of `outcomes_at` for so many points of each circuit."""

    def point_counts(self, request: Request) -> list[int]:
        """Count the points of each circuit that one sample needs."""
        return [circuit.evaluations(max(self._order, request.order)) for circuit in self.circuits]

    def circuit_cost(self, request: Request) -> Cost:
        counts = self.point_counts(request)
        cost = self.points_cost(counts)
        outcomes = sum(n * sum(c.outcome_counts) for n, c in zip(counts, self.circuits, strict=True))
        qubits = max((len(circuit.wires) for circuit in self.circuits), default=0)
        memory = (cost.memory + 32 * outcomes) * request.copies + 32 * self._growth**qubits
        return cost._replace(qubits=qubits, memory=memory)

    def run(self, angles: Array, request: Request) -> Evaluation:
        order, samples = max(self._order, request.order), angles.shape[2]
        points, readings = [], []
        for circuit in self.circuits:
            columns = np.searchsorted(self.program.angle_nodes, circuit.nodes)
            shifted, factors = circuit.points(angles[0, 0][:, columns] * circuit.scales, order)
            points.append(shifted)
            readings.append((factors, circuit.design(order).combination, columns[circuit.trained]))
        results, tables = self.outcomes_at(points, request.copies), []
        for outcomes, (factors, combination, trained) in zip(results, readings, strict=True):
            by_move = (outcomes * factors[:, None]).reshape(request.copies, samples, combination.shape[1], -1)
            by_move = np.moveaxis(by_move, 2, 0)
            derivatives = (combination @ by_move.reshape(len(by_move), -1)).reshape(-1, *by_move.shape[1:])
            tables.append((derivatives, trained))
        return _Derivatives(tables, angles)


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
                directions = self._angles[1][..., trained]
                outcomes[-1][1] = np.einsum("kne,cnk->cne", table[1 : 1 + len(trained), 0], directions)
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
