"""A circuit at one sample: what a plain run shows about it, and what every method of reading it needs."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from pennylane_qntk.circuits.agreement import Mismatch, require_same
from pennylane_qntk.circuits.autodiff import following_gradients
from pennylane_qntk.circuits.errors import Refused, Unsupported
from pennylane_qntk.circuits.gates import expand
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.parameters import undisguised
from pennylane_qntk.circuits.plain import first_accepted
from pennylane_qntk.circuits.program import Draft, Program, build_program
from pennylane_qntk.circuits.randomness import generators_among, states_of
from pennylane_qntk.circuits.readout import split
from pennylane_qntk.circuits.references import reachable, uses_type
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.circuits.tracer.hooks import Hooks
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.inputs.data import NO_DATA, Data
from pennylane_qntk.inputs.weights import requiring_gradients
from pennylane_qntk.support.arrays import Array, library_of, require_concrete

CIRCUIT_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class Target(NamedTuple):
    """What an engine takes: which operators, and whether mid-circuit measurements must be deferred.

    With `always_samples`, results have shot noise even if the circuit asks for no shots.
    """

    keeps: Callable[[Any], bool]
    defers: bool
    always_samples: bool = False


class Sample:
    """Runs the user's function plainly, on one `row` of `data` and flat `weights`.

    Attributes:
        variables: The numbers to differentiate by: the weights, after the row if `data_varies`.
        can_pin_data: Whether a program may hold for this row alone, and take it as a constant.
        runs: The way of calling the function that works.
        plain_tape: The tape that it made, and `bare` whether that has a bare measurement.
        libraries: The array libraries of the arguments and of the tape. `library` is the one to trace with.
        detaches: Whether the function called ``qp.math.detach``.
        draws: Whether it drew random numbers.
        uses_type: Whether it may call ``type``.
        outside_tensors: The tape's parameters that require a gradient, although the arguments did not.
    """

    def __init__(
        self,
        source: Source,
        call: Call,
        target: Target,
        data: Data,
        row: Array,
        weights: Array,
        data_varies: bool,
        hooks: Hooks,
    ) -> None:
        self.source, self.target, self.data, self.data_varies = source, target, data, data_varies
        self.row, self._weights, self.can_pin_data = row, weights, data is not NO_DATA and not data_varies
        self.variables = np.concatenate([row, weights])[0 if data_varies else len(row) :]
        referents = reachable([source.build, *call.slots.values()])
        generators, self.uses_type = generators_among(referents), any(map(uses_type, referents))
        before = states_of(generators)
        try:
            # With gradients off, `outside_tensors` would not show.
            with following_gradients() if "torch" in sys.modules else nullcontext():
                self.runs, (self.plain_tape, self.bare) = first_accepted(source, call, data, row, weights)
        except (Refused, Unsupported):
            raise
        except CIRCUIT_ERRORS as error:
            raise explained(error, data) from error
        after, self.detaches = states_of(generators), hooks.saw_detach
        # A function that seeds its own generator leaves it in the same state each time.
        self.draws = hooks.saw_entropy or (
            after != before and (not self.repeats() or states_of(generators) != after)
        )
        parameters = self.plain_tape.get_parameters(trainable_only=False)
        one_of_each_type = {type(value): value for value in parameters}.values()
        for value in one_of_each_type:  # a closure may hold what an autodiff around this call is following
            require_concrete(value, "A value that the circuit uses")
        self.libraries = [*self.runs.libraries(), *map(library_of, (*one_of_each_type, *call.slots.values()))]
        self.library = next((name for name in self.libraries if name in ("torch", "jax")), "numpy")
        self.outside_tensors = requiring_gradients(parameters) if "torch" in self.libraries else []

    def repeats(self) -> bool:
        """Whether a second plain run gives the same circuit as the first."""
        again = self.runs.tape(self.row, self._weights)[0]
        try:
            require_same(self.source.rewritten(again), self.source.rewritten(self.plain_tape))
        except Mismatch:
            return False
        return True

    def graph(self) -> Graph:
        """Return a new graph whose leaves are the row and the weights."""
        return Graph([*self.row.tolist(), *self._weights.tolist()], 0 if self.data_varies else len(self.row))

    def draft(self, tape: Any) -> tuple[list[Draft], Callable[[Any], Any], Any]:
        """Transform and decompose `tape`. Return drafts, the function of their results, and tapes."""
        target = self.target
        tapes, combine = self.source.transform(tape, target.defers)
        drafts = [
            Draft(
                expand(t.operations, target.keeps, joins_states=target.defers),
                [split(undisguised(m), t.shots or target.always_samples) for m in t.measurements],
                t.shots,
            )
            for t in tapes
        ]
        return drafts, combine, tapes

    def program(self, graph: Graph, tape: Any, bare: bool) -> Program:
        """Return the program of a `tape` that is traced in `graph`."""
        drafts, combine, _ = self.draft(tape)
        return build_program(graph, drafts, combine, bare, tape.batch_size)


def explained(error: Exception, data: Data) -> Exception:
    """Return an error of the circuit's function with its likely cause. `data` may be to blame."""
    if "ArrayBox" in str(error) or "requires grad" in str(error) or "Concretization" in type(error).__name__:
        return TypeError(
            f"The circuit takes a weight out of its array library, which drops its derivative ({error}). "
            "Replace math.*, np.*, float() and item() on weights by qp.math functions."
        )
    if not isinstance(error, IndexError | ValueError):
        return TypeError(f"The circuit failed: {error}")
    if data is NO_DATA:
        return ValueError(f"The circuit failed: {error}")
    return ValueError(
        f"{error} (This arose on one sample of {data.name}. {data.name} has shape "
        f"{(len(data.rows), *data.shape)} and is read as a batch along its first axis; check the number of "
        "features.)"
    )
