"""Writes gate parameters that no tracer can follow into the graph, as Taylor polynomials."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits import autodiff, differences
from pennylane_qntk.circuits.agreement import is_numeric, paired, require_close
from pennylane_qntk.circuits.errors import Refused, StoppedGradient, Unsupported, Untraceable
from pennylane_qntk.circuits.parameters import peek, take_apart, undisguised, varies
from pennylane_qntk.circuits.tracer.rounding import DOUBLE_BITS
from pennylane_qntk.circuits.tracer.traced import wrap
from pennylane_qntk.support.arrays import Array

# Large enough to see through single-precision rounding.
_PROBE_STEP = 1e-3
# Short enough for a tangent to be exact.
_CHECK_STEP = 1e-8


class _Run(NamedTuple):
    values: list[Array]
    followed: list[bool]
    extra: Any

    def flat(self) -> Array:
        return np.concatenate(
            [[0.0], *(part for value in self.values for part in _real_parts(value.ravel()))]
        )


def by_autodiff(
    run: Callable[[Any], tuple[list[Any], Any]],
    variables: Any,
    library: str,
    order: int,
    device: Any,
    is_stop_intended: Callable[[], bool] | None,
) -> tuple[list[Any], Any]:
    """Return the result of `run`, ``(parameters, extra)``, with the parameters traced in `variables`.

    The autodiff is checked against a difference quotient, and may differ only if `is_stop_intended` says so.
    With None for that, as for a random circuit, there is no check.
    """
    runs: list[_Run] = []

    def followed_entries(point: Any) -> Any:
        parameters, extra = run(point)
        runs.append(
            _Run([peek(value) for value in parameters], [varies(value) for value in parameters], extra)
        )
        pieces = [0 * point[:1], *(qp.math.reshape(value, (-1,)) for value in parameters if varies(value))]
        return qp.math.concatenate([part for piece in pieces for part in _real_parts(piece)])

    point = peek(variables).real
    if not len(point):  # a circuit without weights has nothing to expand
        autodiff.run(followed_entries, point, library, device)
        return runs[0].values, runs[0].extra
    tensors = autodiff.derivatives(followed_entries, point, library, order, device)
    centre, direction = runs[-1], 1 + np.cos(np.arange(len(point))) / 2
    if is_stop_intended is not None:
        try:
            for sign in (-1, 1):
                autodiff.run(followed_entries, point + sign * _PROBE_STEP * direction, library, device)
        except (Refused, Unsupported):
            raise
        except ValueError:  # the circuit takes only valid input, such as a state of norm 1
            pass
        else:
            if _loses_slopes(runs[-2], centre, runs[-1], tensors[0] @ direction) and not is_stop_intended():
                raise StoppedGradient(
                    "a gate depends on a weight through a step that drops the derivative, such as math.sin, "
                    "float, item, tolist or torch.tensor. Use qp.math or your array library's functions"
                )
    return _polynomials(centre, tensors, variables - point), centre.extra


def by_differences(run: Callable[[Array], tuple[Any, bool]], variables: Any, order: int) -> tuple[Any, bool]:
    """Return the result of `run`, a tape and whether it is bare, with the tape traced in `variables`."""
    point = peek(variables).real
    tape, bare = run(point)
    items = [*tape.operations, *tape.measurements]
    parts = [take_apart(undisguised(item)) for item in items]
    values = [peek(leaf) for leaves, _ in parts for leaf in leaves if is_numeric(leaf)]
    centre = _Run(values, [True] * len(values), None)

    def entries(weights: Array) -> Array:
        other = run(weights)[0]
        paired(other, tape)  # which raises if the gates differ
        leaves = (leaf for item in (*other.operations, *other.measurements) for leaf in take_apart(item)[0])
        return centre._replace(values=[peek(leaf) for leaf in leaves if is_numeric(leaf)]).flat()

    traced = iter(_polynomials(centre, differences.derivatives(entries, point, order), variables - point))
    items = [
        rebuild([next(traced) if is_numeric(leaf) else leaf for leaf in leaves]) for leaves, rebuild in parts
    ]
    tape = tape.copy(operations=items[: len(tape.operations)], measurements=items[len(tape.operations) :])
    # Only parameters have been followed. A weight may also have gone into an operator's settings.
    nearby = variables.graph.nudged(_CHECK_STEP, variables.graph.first_variable)
    pairs = paired(tape, run(nearby[-len(point) :])[0])
    require_close(pairs, variables.graph.replay([nearby])[0], DOUBLE_BITS)
    return tape, bare


def _polynomials(centre: _Run, tensors: list[Array], offsets: Any) -> list[Any]:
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


def _loses_slopes(before: _Run, centre: _Run, after: _Run, slopes: Array) -> bool:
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
