"""Reads a circuit that cannot be traced, by expanding its gate parameters about the present weights."""

import functools
from typing import Any

import numpy as np

from pennylane_qntk.circuits import autodiff, taylor
from pennylane_qntk.circuits.agreement import require_same
from pennylane_qntk.circuits.errors import StoppedGradient, Untraceable
from pennylane_qntk.circuits.plain import held_as, shaped_like_a_sample
from pennylane_qntk.circuits.program import Draft, Program, build_program, real_array
from pennylane_qntk.circuits.sample import Sample
from pennylane_qntk.circuits.source import varying_observables
from pennylane_qntk.support.arrays import Array, ArrayType


class TaylorReading:
    """Makes programs that hold for one `Sample` and its weights only."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample

    def _followed_tape(self, data_type: ArrayType, variables: Any) -> tuple[Any, bool]:
        """Run the function on `variables` that an autodiff follows, and a sample of `data_type`."""
        sample = self._sample
        runs, features = sample.runs, len(sample.row)

        def constant(value: Any) -> Any:
            value = runs.constant(value)
            if not isinstance(value, np.ndarray):
                return value
            if "numpy" != sample.library == data_type.library:
                return held_as(value, ArrayType(sample.library, value.dtype.name), runs.device)
            return np.asarray(value)

        if sample.data_varies:
            held, variables = shaped_like_a_sample(sample.data, variables[:features]), variables[features:]
        else:
            held, variables = runs.sample(sample.row, data_type), runs.differentiable(variables)
        tape, bare = runs.build(held, lambda leaf: leaf.cut(variables), constant)
        autodiff.require_followed(tape.get_parameters(trainable_only=False))
        return tape, bare

    def stops_gradients(self, data_type: ArrayType) -> bool:
        """Whether the user's code stops or replaces a derivative on purpose."""
        sample = self._sample

        def run(variables: Any) -> tuple[list[Any], None]:
            return self._followed_tape(data_type, variables)[0].get_parameters(trainable_only=False), None

        if not (sample.detaches or sample.runs.has_autodiff()):
            return False
        graph = sample.graph()
        variables = real_array(graph, range(graph.first_variable, graph.leaves))
        try:
            taylor.by_autodiff(run, variables, sample.library, 1, sample.runs.device, lambda: False)
        except Exception as error:  # any other error means that this autodiff cannot run the function
            point = sample.point[graph.first_variable :]
            return isinstance(error, StoppedGradient) and not autodiff.lets_numbers_out(
                run, point, sample.library, sample.runs.device
            )
        return False

    def by_autodiff(self, data_type: ArrayType, order: int, is_random: bool) -> Program:
        """Let the library differentiate the parameters, with the sample held in `data_type`."""
        sample = self._sample
        graph, runs = sample.graph(), sample.runs
        graph.pin_leaves(graph.leaves)
        unchecked = [] if is_random else [sample.plain_tape]

        def run(variables: Any) -> tuple[list[Any], Any]:
            tape, bare = self._followed_tape(data_type, variables)
            if unchecked:  # the first run is at the weights themselves
                require_same(tape, unchecked.pop(), bits=runs.fewest_bits())
            drafts, combine, tapes = sample.draft(tape)
            if varying_observables(tapes) < varying_observables([tape]):
                raise Untraceable("a transform moves trained coefficients out of it; remove that transform")
            items: list[Any] = [item for draft in drafts for item in (*draft.gates, *draft.readouts)]
            values = [value for item in items for value in item.parameters]
            return values, (drafts, combine, bare, tape.batch_size)

        variables = real_array(graph, range(graph.first_variable, graph.leaves))
        is_intended = None if is_random else functools.partial(self.stops_gradients, data_type)
        parameters, (drafts, *rest) = taylor.by_autodiff(
            run, variables, sample.library, order, runs.device, is_intended
        )
        replacements = iter(parameters)

        def swap(items: list[Any]) -> list[Any]:
            return [
                item._replace(parameters=tuple(next(replacements) for _ in item.parameters)) for item in items
            ]

        drafts = [Draft(swap(draft.gates), swap(draft.readouts), draft.shots) for draft in drafts]
        return build_program(graph, drafts, *rest)

    def by_differences(self, order: int) -> Program:
        """Take finite differences of the parameters in plain runs."""
        sample = self._sample
        graph, runs = sample.graph(), sample.runs
        graph.pin_leaves(graph.leaves)

        def run(weights: Array) -> tuple[Any, bool]:
            return runs.build(runs.sample(sample.row), lambda leaf: leaf.cut(weights.copy()))

        tape, bare = taylor.by_differences(
            run, real_array(graph, range(len(sample.row), graph.leaves)), order
        )
        require_same(tape, sample.plain_tape, runs.fewest_bits())
        drafts, combine, _ = sample.draft(tape)
        return build_program(graph, drafts, combine, bare, tape.batch_size)
