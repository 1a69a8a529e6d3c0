"""Derivatives from outcomes at shifted parameters, whatever backend gives those."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.engines.base import Cost, NotFinite, Request
from pennylane_qntk.engines.device.shift_rules import runs_as_written
from pennylane_qntk.engines.device.shifted import ShiftedCircuit
from pennylane_qntk.engines.tiles import by_sample, by_tile

TARGET = Target(runs_as_written, defers=False)


class Backend(Protocol):
    """Each argument `points` has an entry for each circuit: its parameter vectors, or their number."""

    is_exact: bool
    is_remote: bool

    def cost(self, points: Sequence[int]) -> Cost: ...

    def jobs(self, points: Sequence[int]) -> int: ...

    def evaluate(self, points: Sequence[Array], copies: int) -> list[Array]:
        """Return ``outcomes[copy, point, outcome]``. Copies after the first are draws of its shot noise."""


class ShiftEngine:
    is_simulator = False

    def __init__(
        self,
        program: Program,
        backend: Callable[[Sequence[ShiftedCircuit]], Backend],
        order: int = 0,
        growth: int = 0,
        defers: bool = False,
    ) -> None:
        """`growth` is the factor by which each wire grows a state that the backend holds in memory.

        With `defers`, conditional gates are shifted as the controlled ones that they become.
        """
        self._growth = growth
        self._circuits = [ShiftedCircuit(circuit, program.one, defers) for circuit in program.circuits]
        self._backend, self._order = backend(self._circuits), order
        self.is_exact, self.is_remote = self._backend.is_exact, self._backend.is_remote

    def prefers_spread(self, samples: int) -> bool:
        return False

    def cost(self, request: Request) -> Cost:
        points = self._points(request)
        cost = self._backend.cost(points)
        tables = sum(
            count * len(circuit.outcomes) for count, circuit in zip(points, self._circuits, strict=True)
        )
        qubits = max((len(circuit.wires) for circuit in self._circuits), default=0)
        return cost._replace(
            qubits=qubits, memory=(cost.memory + 32 * tables) * request.copies + 32 * self._growth**qubits
        )

    def jobs(self, request: Request, samples: int) -> int:
        return self._backend.jobs([samples * count for count in self._points(request)])

    def start(self, values: Array, samples: int, request: Request) -> "_Derivatives":
        order = max(self._order, request.order)
        points, factors = [], []
        for circuit in self._circuits:
            parameters = by_sample(values["value"][0][:, circuit.nodes])[:samples] * circuit.scales
            if not np.isfinite(parameters).all():
                raise NotFinite(int(np.argmin(np.isfinite(parameters).all(axis=1))))
            own, factor = circuit.points(parameters, order)
            points.append(own)
            factors.append(factor)
        tables = []
        for circuit, found, factor in zip(
            self._circuits, self._backend.evaluate(points, request.copies), factors, strict=True
        ):
            combination = circuit.design(order).combination
            by_move = (
                (found * factor[:, None])
                .reshape(request.copies, samples, combination.shape[1], -1)
                .T.swapaxes(0, 1)
            )
            derivatives = (combination @ by_move.reshape(len(by_move), -1)).reshape(-1, *by_move.shape[1:])
            tables.append(by_tile(derivatives.transpose(2, 3, 0, 1)).swapaxes(0, 1))
        return _Derivatives(self._circuits, tables, request.dual)

    def _points(self, request: Request) -> list[int]:
        return [circuit.evaluations(max(self._order, request.order)) for circuit in self._circuits]


class _Derivatives:
    """Each circuit's ``table[copy, tile, derivative, outcome, lane]``, applied to tiles of samples.

    The index letters are d (direction or copy), t(ile), r (backward pass), j and k (parameter), e (outcome)
    and l(ane).
    """

    def __init__(self, circuits: Sequence[ShiftedCircuit], tables: Sequence[Array], dual: bool) -> None:
        self._parts, self._dual = list(zip(circuits, tables, strict=True)), dual

    def measure(self, values: Array) -> None:
        for circuit, table in self._parts:
            values["value"][:, :, circuit.outcomes] = table[:, :, 0]
            if self._dual:
                moves = values["tangent"][:, :, circuit.nodes[circuit.trained]]
                gradient = table[0, :, 1 : 1 + len(circuit.trained)]
                values["tangent"][:, :, circuit.outcomes] = np.einsum("tkel,dtkl->dtel", gradient, moves)

    def pull_back(self, values: Array, adjoints: Array, measure: bool) -> None:
        if measure:
            self.measure(values)
        for circuit, table in self._parts:
            nodes = circuit.nodes[circuit.trained]
            gradient, places = table[:, :, 1 : 1 + len(nodes)], np.s_[:, :, :, nodes]
            cotangents = adjoints[:, :, :, circuit.outcomes]
            gains = {
                part: np.einsum("dtkel,dtrel->dtrkl", gradient, cotangents[part])
                for part in values.dtype.names or ()
            }
            if self._dual:
                triangle = np.zeros((len(nodes), len(nodes)), np.int64)
                upper = np.triu_indices(len(nodes))
                triangle[upper] = triangle.T[upper] = 1 + len(nodes) + np.arange(len(upper[0]))
                change = np.einsum("tjkel,dtjl->dtkel", table[0][:, triangle], values["tangent"][:, :, nodes])
                gains["tangent"] += np.einsum("dtkel,dtrel->dtrkl", change, cotangents["value"])
            for part, gain in gains.items():
                np.add.at(adjoints[part], places, gain)  # type: ignore[arg-type]
