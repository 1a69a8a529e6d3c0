"""Reads a circuit as often as its branches need, and finds the reading that holds for each sample."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.circuits.reader import TRACED, Reading, read
from pennylane_qntk.circuits.source import Source, alone_in_pennylane
from pennylane_qntk.engines.engine import Engine, EngineCandidate, Offer
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.selection import OFFERS, Selection
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.inputs.data import ALL, Data
from pennylane_qntk.support.arrays import Array, ArrayType
from pennylane_qntk.support.fallbacks import Fallback, fall_back

# Samples are matched to branches this many at a time, so that a branch per sample costs linear time.
_BLOCK = 1024
_KEPT_BRANCHES = 1024
# From this many readings, or samples on a slower engine, a call is slow enough to tell its user why.
_MANY = 32
_ADVICE = "That makes the call much slower. The manual's page on circuits lists what is traced."


Group = tuple[Engine, slice | Array]


class Readings:
    """The programs of one circuit, each ready on an engine. Under ``jit``, the models of many calls share it.

    It keeps every trace that it makes, so the circuit's Python code and constants are fixed for its lifetime.

    Attributes:
        selection: Holds the candidate engine, which changes when one turns the circuit down.
        data_varies: Whether there are derivatives in the data too.
        method: The slowest method of reading that was needed, as an index into `METHODS`.
        fallbacks: Why a slower method or engine was needed.
        first: The first reading, and `signature` its output.
        outside_tensors: Gate parameters that require a gradient because of a tensor that is no argument.
        calibrations: Those of a layer, whose calls are not part of any longer run.
    """

    def __init__(
        self,
        source: Source,
        options: Options,
        offers: Sequence[Offer] = OFFERS,
        data_varies: bool = False,
        root: np.random.Generator | None = None,
    ) -> None:
        self.source, self.data_varies = source, data_varies
        self.context = RunContext(options, source.device, root)
        self.selection = Selection(source, self.context, offers)
        self.method, self.has_shots, self.is_random = TRACED, bool(source.shots), False
        self.fallbacks: list[Fallback] = []
        self.signature: Signature | None = None
        self.first: Any = None
        self.outside_tensors: list[Any] = []
        self.calibrations: dict[Hashable, Any] = {}
        # The circuit's code may act on the dtype of its data, and complex rows have another width.
        self._branches: dict[ArrayType, list[Engine]] = defaultdict(list)
        self._count = 0

    def read_first(self, call: Call) -> Signature:
        """Read the first sample of `call`, and return its output."""
        return self._read(call, call.data, 0, np.atleast_2d(call.weights), 1, TRACED)[1].program.signature

    def turn_down(self, reason: str, samples: int) -> None:
        """Read every branch again for the next engine, since this one cannot take some of the angles."""
        self._branches.clear()
        self.selection.pass_on(reason)
        self._note_change(samples, reason)

    def _note_change(self, samples: int, reason: str) -> None:
        slower = f"run on the {self.selection.candidate.name} engine"
        self.fallbacks.append(fall_back(slower, reason, self.source.place))
        if samples >= _MANY:
            self.fallbacks[-1].warn("That makes the call much slower.")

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
                engine, reading = next(known, None), None
                if engine is None:
                    engine, reading = self._read(call, data, int(left[0]), weights, order, method)
                    method = reading.next_method
                if reading is not None and reading.is_random:
                    holds = np.zeros(len(left), bool)
                else:
                    their_weights = weights[left] if len(weights) > 1 else weights
                    holds = engine.chain_rule.holds_for(data.rows[left], their_weights)
                holds[0] |= reading is not None
                if holds.any():
                    yield engine, left[holds]
                left = left[~holds]

    def _read(
        self, call: Call, data: Data, sample: int, weights: Array, order: int, method: int
    ) -> tuple[Engine, Reading]:
        """Read the circuit at one `sample`, build its engine, and keep that for the samples to come."""
        point, source, varies = (data, sample, weights[sample % len(weights)]), self.source, self.data_varies

        def ready(candidate: EngineCandidate) -> tuple[Engine, Reading]:
            reading = read(
                source, call, candidate.target, *point, order=order, first_method=method, data_varies=varies
            )
            with alone_in_pennylane():
                return candidate.build(reading.program), reading

        engine, reading = self.selection.attempt(ready, functools.partial(self._note_change, data.samples))
        program = reading.program
        self.first, self.signature = self.first or reading, self.signature or program.signature
        if program.signature != self.signature:
            raise ValueError(
                f"The circuit returns shape {program.signature.shape} for {data.name}[{sample}], but "
                f"{self.signature.shape} for another sample. Return the same measurements for all."
            )
        self.method, self.is_random = max(self.method, reading.method), self.is_random or reading.is_random
        self.has_shots |= not engine.is_exact
        self.outside_tensors = self.outside_tensors or reading.outside_tensors
        self._explain(reading)
        branches = self._branches[data.type]
        if not (program.pins_weights or reading.is_random) and len(branches) < _KEPT_BRANCHES:
            branches.append(engine)
        return engine, reading

    def _explain(self, reading: Reading) -> None:
        """Keep the reason for a slower method, and warn once the readings add up."""
        if reading.fallback is not None and reading.fallback not in self.fallbacks:
            self.fallbacks.append(reading.fallback)
        self._count += 1
        if self._count == _MANY:
            if self.method == TRACED:
                graph = reading.trace.graph if reading.trace else None
                reason = "it trains a matrix" if reading.program.pins_weights else "it takes many branches"
                place = (graph and graph.first_branch) or self.source.place
                self.fallbacks.append(fall_back("read again and again", reason, place))
            self.fallbacks[-1].warn(_ADVICE)
