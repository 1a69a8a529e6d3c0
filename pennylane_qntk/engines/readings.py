"""Reads a circuit as often as its branches need, and finds the reading that holds for each sample."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from pennylane_qntk.arrays import Array, ArrayType
from pennylane_qntk.circuits.arguments import Call, Data
from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.circuits.reader import TRACED, Reading, read
from pennylane_qntk.circuits.source import Source, alone_in_pennylane
from pennylane_qntk.engines.choice import Choice
from pennylane_qntk.engines.evaluation import Evaluator
from pennylane_qntk.fallbacks import Fallback, fall_back

# Samples are matched to branches this many at a time, so that a branch per sample costs linear time.
_BLOCK = 1024
_KEPT_BRANCHES = 1024
# From this many readings, or samples on a slower engine, a call is slow enough to tell its user why.
_MANY = 32
_ADVICE = "That makes the call much slower. The manual's page on circuits lists what is traced."

ALL = slice(None)

Group = tuple[Evaluator, slice | Array]


class Readings:
    """The programs of one circuit, each ready on the engine of `choice`.

    Attributes:
        choice: The engine. It changes when one turns out not to take the circuit.
        method: The slowest method of reading that was needed, as an index into `METHODS`.
        fallbacks: Why a slower method or engine was needed.
        first: The first reading, of the first sample.
        outsiders: Gate parameters that require a gradient because of a torch tensor that is no argument.
    """

    def __init__(self, source: Source, choice: Choice, data_varies: bool) -> None:
        self._source, self.choice, self._data_varies = source, choice, data_varies
        self.method, self.has_shots, self.redraws = TRACED, bool(source.shots), False
        self.fallbacks: list[Fallback] = []
        self.signature: Signature | None = None
        self.first: Any = None
        self.outsiders: list[Any] = []
        # The circuit's code may act on the dtype of its data, and complex rows have another width.
        self._branches: dict[ArrayType, list[Evaluator]] = defaultdict(list)
        self._count = 0

    def first_signature(self, call: Call, data: Data, weights: Array) -> Signature:
        return self._read(call, data, 0, np.atleast_2d(weights), 1, TRACED)[1].program.signature

    def groups(
        self, call: Call, data: Data, weights: Array, order: int, most: int = _BLOCK
    ) -> Iterator[Group]:
        """Split the samples by the program that holds for them, to `order` derivatives.

        Unless one holds for all, a group has at `most` so many samples, as its results are copied.
        """
        branches = self._branches[data.type]
        if branches and not len(branches[0].program.guard_nodes):
            yield branches[0], ALL
            return
        method, weights, block = TRACED, np.atleast_2d(weights), max(1, min(most, _BLOCK))
        for start in range(0, len(data.rows), block):
            left = np.arange(start, min(start + block, len(data.rows)))
            known = iter(list(branches))
            while len(left):
                evaluator, reading = next(known, None), None
                if evaluator is None:
                    evaluator, reading = self._read(call, data, int(left[0]), weights, order, method)
                    method = reading.next_method
                if reading is not None and reading.redraws:
                    holds = np.zeros(len(left), bool)
                else:
                    holds = evaluator.holds_for(
                        data.rows[left], weights[left] if len(weights) > 1 else weights
                    )
                holds[0] |= reading is not None
                if holds.any():
                    yield evaluator, left[holds]
                left = left[~holds]

    def _read(
        self, call: Call, data: Data, sample: int, weights: Array, order: int, method: int
    ) -> tuple[Evaluator, Reading]:
        while True:
            try:
                reading = read(
                    self._source,
                    call,
                    self.choice.target,
                    data,
                    sample,
                    weights[sample % len(weights)],
                    order=order,
                    first_method=method,
                    data_varies=self._data_varies,
                )
                with alone_in_pennylane():
                    evaluator = self.choice.evaluator(reading.program)
                break
            except Unsupported as error:
                self._change_engine(error, len(data.rows))
        program = reading.program
        self.first, self.signature = self.first or reading, self.signature or program.signature
        if program.signature != self.signature:
            raise ValueError(
                f"The circuit returns shape {program.signature.shape} for {data.name}[{sample}], but "
                f"{self.signature.shape} for another sample. Return the same measurements for all."
            )
        self.method, self.redraws = max(self.method, reading.method), self.redraws or reading.redraws
        self.has_shots |= not evaluator.engine.is_exact
        self.outsiders = self.outsiders or reading.outsiders
        self._explain(reading)
        branches = self._branches[data.type]
        if not (program.pins_weights or reading.redraws) and len(branches) < _KEPT_BRANCHES:
            branches.append(evaluator)
        return evaluator, reading

    def _change_engine(self, error: Unsupported, samples: int) -> None:
        if self.choice.fallback is None:
            raise ValueError(f"The circuit cannot be differentiated: {error}.") from error
        self.choice = self.choice.fallback(str(error))
        self.fallbacks.append(
            fall_back(f"run on the {self.choice.name} engine", str(error), self._source.place)
        )
        if samples >= _MANY:
            self.fallbacks[-1].warn("That makes the call much slower.")

    def _explain(self, reading: Reading) -> None:
        """Keep the reason for a slower method, and warn once the readings add up."""
        if reading.fallback is not None and reading.fallback not in self.fallbacks:
            self.fallbacks.append(reading.fallback)
        self._count += 1
        if self._count == _MANY:
            if self.method == TRACED:
                graph = reading.trace.graph if reading.trace else None
                reason = "it trains a matrix" if reading.program.pins_weights else "it takes many branches"
                place = (graph and graph.first_branch) or self._source.place
                self.fallbacks.append(fall_back("read again and again", reason, place))
            self.fallbacks[-1].warn(_ADVICE)
