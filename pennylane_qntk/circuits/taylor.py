"""Reads a circuit that cannot be traced, by writing its gate parameters as Taylor polynomials.

Such a program holds for one `Sample` and its weights only.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits import autodiff, differences
from pennylane_qntk.circuits.agreement import is_numeric, paired, require_close, require_same
from pennylane_qntk.circuits.errors import Refused, StoppedGradient, Unsupported, Untraceable
from pennylane_qntk.circuits.graph import Graph, generic_direction
from pennylane_qntk.circuits.parameters import peek, take_tape_apart, undisguised_tape, varies
from pennylane_qntk.circuits.program import Draft, Program, build_program, real_array
from pennylane_qntk.circuits.sample import Sample
from pennylane_qntk.circuits.source import varying_observables
from pennylane_qntk.circuits.tracer.rounding import DOUBLE_BITS
from pennylane_qntk.circuits.tracer.traced import wrap
from pennylane_qntk.support.arrays import Array, ArrayType

# Large enough to see through single-precision rounding.
_PROBE_STEP = 1e-3
# Short enough for a tangent to be exact.
_CHECK_STEP = 1e-8


class _Parameters(NamedTuple):
    """The parameters' `values` in one run, which of them are `followed`, and the `rest` of its result."""

    values: list[Array]
    followed: list[bool]
    rest: Any = None

    def flat(self) -> Array:
        parts = (part for value in self.values for part in _real_parts(value.ravel()))
        return np.concatenate([[0.0], *parts])


def by_autodiff(sample: Sample, data_type: ArrayType, order: int, is_random: bool) -> Program:
    """Let the arguments' library differentiate the parameters, with the sample held in `data_type`."""
    unchecked = [] if is_random else [sample.plain_tape]

    def run(variables: Any) -> tuple[list[Any], Any]:
        tape, bare = _followed_tape(sample, data_type, variables)
        if unchecked:  # the first run is at the weights themselves
            require_same(tape, unchecked.pop(), bits=sample.runs.fewest_bits())
        drafts, combine, tapes = sample.draft(tape)
        if varying_observables(tapes) < varying_observables([tape]):
            raise Untraceable("a transform moves trained coefficients out of it; remove that transform")
        items: list[Any] = [item for draft in drafts for item in (*draft.gates, *draft.readouts)]
        values = [value for item in items for value in item.parameters]
        return values, (drafts, combine, bare, tape.batch_size)

    centre, tensors, loses_slopes = _differentiated(sample, run, order, is_repeatable=not is_random)
    if loses_slopes and not stops_gradients(sample, data_type):
        raise StoppedGradient(
            "a gate depends on a weight through a step that drops the derivative, such as math.sin, "
            "float, item, tolist or torch.tensor. Use qp.math or your array library's functions"
        )
    graph, offsets = _pinned_graph(sample)
    replacements = iter(_polynomials(centre, tensors, offsets) if tensors else centre.values)

    def swap(items: list[Any]) -> list[Any]:
        return [
            item._replace(parameters=tuple(next(replacements) for _ in item.parameters)) for item in items
        ]

    drafts, *rest = centre.rest
    return build_program(graph, [Draft(swap(d.gates), swap(d.readouts), d.shots) for d in drafts], *rest)


def stops_gradients(sample: Sample, data_type: ArrayType) -> bool:
    """Whether the user's code stops or replaces a derivative on purpose."""

    def run(variables: Any) -> tuple[list[Any], None]:
        return _followed_tape(sample, data_type, variables)[0].get_parameters(trainable_only=False), None

    if not (sample.detaches or sample.runs.has_autodiff()):
        return False
    try:
        loses_slopes = _differentiated(sample, run, 1, is_repeatable=True)[2]
    except Exception:  # this autodiff cannot run the function
        return False
    return loses_slopes and not autodiff.lets_numbers_out(
        run, sample.variables, sample.library, sample.runs.device
    )


def by_differences(sample: Sample, order: int) -> Program:
    """Take finite differences of the parameters in plain runs."""
    runs, (graph, offsets) = sample.runs, _pinned_graph(sample)

    def run(weights: Array) -> tuple[Any, bool]:
        return runs.build(runs.sample(sample.row), lambda block: block.cut(weights.copy()))

    plain_tape, bare = run(sample.variables)
    numbers, rebuild = take_tape_apart(undisguised_tape(plain_tape), is_numeric)
    centre = _Parameters([*map(peek, numbers)], [True] * len(numbers))

    def entries(weights: Array) -> Array:
        other = run(weights)[0]
        paired(other, plain_tape)  # which raises if the gates differ
        return centre._replace(values=[*map(peek, take_tape_apart(other, is_numeric)[0])]).flat()

    tape = rebuild(_polynomials(centre, differences.derivatives(entries, sample.variables, order), offsets))
    # Only parameters have been followed. A weight may also have gone into an operator's settings.
    nearby = graph.nudged(_CHECK_STEP, graph.first_variable)
    pairs = paired(tape, run(nearby[graph.first_variable :])[0])
    require_close(pairs, graph.replay([nearby])[0], DOUBLE_BITS)
    require_same(tape, sample.plain_tape, runs.fewest_bits())
    return sample.program(graph, tape, bare)


def _pinned_graph(sample: Sample) -> tuple[Graph, Any]:
    """Return a graph that holds at `sample` only, and the traced offsets of its variables from there."""
    graph = sample.graph()
    graph.pin_leaves(graph.leaves)
    return graph, real_array(graph, range(graph.first_variable, graph.leaves)) - sample.variables


def _followed_tape(sample: Sample, data_type: ArrayType, variables: Any) -> tuple[Any, bool]:
    """Run the function on `variables` that an autodiff follows, and a sample of `data_type`."""
    runs = sample.runs

    def constant(value: Any) -> Any:
        value = runs.constant(value)
        if not isinstance(value, np.ndarray):
            return value
        if "numpy" != sample.library == data_type.library:
            return autodiff.native(value, sample.library, runs.device)
        return np.asarray(value)

    held = None if sample.data_varies else runs.sample(sample.row, data_type)
    return runs.followed_tape(variables, held, constant)


def _differentiated(
    sample: Sample, run: Callable[[Any], tuple[list[Any], Any]], order: int, is_repeatable: bool
) -> tuple[_Parameters, list[Array], bool]:
    """Return the parameters that `run` gives, their derivatives, and whether the autodiff has lost any.

    A loss shows against a difference quotient, which only a circuit that `is_repeatable` has.
    """
    point, library, device = sample.variables, sample.library, sample.runs.device
    results: list[_Parameters] = []

    def followed_entries(variables: Any) -> Any:
        values, rest = run(variables)
        results.append(_Parameters([*map(peek, values)], [*map(varies, values)], rest))
        pieces = [0 * variables[:1], *(qp.math.reshape(value, (-1,)) for value in values if varies(value))]
        return qp.math.concatenate([part for piece in pieces for part in _real_parts(piece)])

    if not len(point):  # a circuit without weights has nothing to expand
        autodiff.run(followed_entries, point, library, device)
        return results[0], [], False
    tensors = autodiff.derivatives(followed_entries, point, library, order, device)
    centre, direction = results[-1], generic_direction(len(point))
    if not is_repeatable:
        return centre, tensors, False
    try:
        for sign in (-1, 1):
            autodiff.run(followed_entries, point + sign * _PROBE_STEP * direction, library, device)
    except (Refused, Unsupported):
        raise
    except ValueError:  # the circuit takes only valid input, such as a state of norm 1
        return centre, tensors, False
    return centre, tensors, _loses_slopes(results[-2], centre, results[-1], tensors[0] @ direction)


def _polynomials(centre: _Parameters, tensors: list[Array], offsets: Any) -> list[Any]:
    """Return the parameters of `centre` as traced polynomials. `tensors` are its derivatives."""
    changes = (_polynomial([tensor[k] for tensor in tensors], offsets) for k in range(1, len(tensors[0])))
    parameters = []
    for value, followed in zip(centre.values, centre.followed, strict=True):
        shape = value.shape
        for unit in (1, 1j)[: followed * len(_real_parts(value))]:
            change = wrap(np.fromiter(changes, object, int(np.prod(shape))).reshape(shape))
            value = value + unit * change if varies(change) else value
        parameters.append(value[()])
    return parameters


def _loses_slopes(before: _Parameters, centre: _Parameters, after: _Parameters, slopes: Array) -> bool:
    """Whether `slopes` differ from a difference quotient. Autodiff is silent when a weight leaves it."""
    low, middle, high = before.flat(), centre.flat(), after.flat()
    if low.shape != middle.shape != high.shape:
        raise Untraceable(
            "it has other gates at exactly these weights than beside them, as when a zero rotation is "
            "dropped, so a derivative would be lost. Move the weights slightly"
        )
    if not low.shape == middle.shape == high.shape:  # the weights sit on the edge of a branch
        return False
    sizes = [value.size * len(_real_parts(value)) for value in centre.values]
    claimed = np.zeros(len(middle))
    claimed[np.repeat([True, *centre.followed], [1, *sizes])] = slopes
    left, right = (middle - low) / _PROBE_STEP, (high - middle) / _PROBE_STEP
    rounding = np.where(claimed == 0, 1e-5, 1e-3 * (1 + np.abs(middle) + np.abs(claimed)))
    return bool(np.any(np.abs((left + right) / 2 - claimed) > 10 * np.abs(right - left) + rounding))


def _real_parts(array: Any) -> list[Any]:
    return [qp.math.real(array), qp.math.imag(array)] if "complex" in str(array.dtype) else [array]


def _polynomial(tensors: list[Array], offsets: Any) -> Any:
    """Return ``g . d + d . H . d / 2`` for one parameter's gradient and, if given, its Hessian."""
    total: Any = 0.0
    for order, tensor in enumerate(tensors, 1):
        for index in np.argwhere(tensor):
            term = float(tensor[tuple(index)]) / order
            for position in index:
                term = term * offsets[position]
            total = total + term
    return total
