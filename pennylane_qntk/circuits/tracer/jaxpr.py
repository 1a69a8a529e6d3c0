"""Traces a circuit on JAX arrays, by lowering JAX's own trace of it, a jaxpr, into the graph."""

import functools
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from scipy import special

from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.parameters import take_tape_apart
from pennylane_qntk.circuits.scalar_functions import PARTIAL
from pennylane_qntk.circuits.tracer.array_functions import clipped, moved
from pennylane_qntk.circuits.tracer.common_rules import COMPARISONS, ELEMENTWISE, Rules, from_numpy, relu
from pennylane_qntk.circuits.tracer.dtypes import as_dtype, converted, stopped
from pennylane_qntk.circuits.tracer.traced import Traced, mapped, objects_of, pinned
from pennylane_qntk.support.arrays import ArrayType, to_numpy

_LONGEST_LOOP = 100_000


class JaxRecorder:
    """Writes what a function does to JAX arrays to `graph`.

    Attributes:
        has_custom_derivatives: Whether a function brought its own derivative, which the graph may not share.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.has_custom_derivatives = graph, False

    def tape_of(self, build: Callable[..., tuple[Any, bool]], arguments: Sequence[Any]) -> tuple[Any, bool]:
        """Call `build` on JAX tracers in place of the traced `arguments`, and return a traced tape."""
        built: list[Any] = []

        def parameters_of(*tracers: Any) -> list[Any]:
            with jax.ensure_compile_time_eval():  # constants stay concrete, for Python to branch on
                tape, bare = build(*tracers)
            parameters, rebuild = take_tape_apart(tape, lambda leaf: isinstance(leaf, jax.core.Tracer))
            built.extend([rebuild, bare])
            return parameters

        shapes = [jax.ShapeDtypeStruct(a.shape, jax.dtypes.canonicalize_dtype(a.dtype)) for a in arguments]
        results = self._run(jax.make_jaxpr(parameters_of)(*shapes), arguments)
        rebuild, bare = built
        return rebuild(results), bare

    def _run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        """Return the traced results of a jaxpr, which may be `closed` over constants."""
        jaxpr = getattr(closed, "jaxpr", closed)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        known = dict(zip(variables, [*getattr(closed, "consts", ()), *arguments], strict=True))

        def read(atom: Any) -> Any:
            value = atom.val if isinstance(atom, Literal) else known[atom]
            dtype = ArrayType("jax", atom.aval.dtype.name).numpy_dtype
            if isinstance(value, Traced):
                return value.astype(dtype, copy=False)
            return converted(to_numpy(value, "a constant"), dtype, self.graph)

        for equation in jaxpr.eqns:
            try:
                results = self._lower(equation, [read(atom) for atom in equation.invars])
            except Untraceable as error:
                error.place = _place_of(equation) or error.place
                raise
            known.update(zip(equation.outvars, results if equation.primitive.multiple_results else [results]))  # noqa: B905
        return [read(atom) for atom in jaxpr.outvars]

    def _lower(self, equation: Any, operands: list[Any]) -> Any:
        name, settings = equation.primitive.name, equation.params
        if name in _ELEMENTWISE:
            return _ELEMENTWISE[name](*operands)
        if name in _WITH_SETTINGS:
            return _WITH_SETTINGS[name](*operands, **settings)
        if name in _MOVED_OPERANDS:
            return self._moved(equation, operands)
        if name in _SCATTERED_UPDATES:
            return self._scattered(equation, *operands)
        if name in ("jit", "pjit", "closed_call", "remat", "checkpoint"):
            if settings.get("name") == "relu":
                return [relu(*operands)]
            return self._run(settings.get("jaxpr") or settings["call_jaxpr"], operands)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            self.has_custom_derivatives = True
            return self._run(settings["call_jaxpr"], operands)
        if name == "cond":
            return self._cond(*operands, branches=settings["branches"])
        if name == "scan":
            return self._scan(operands, **settings)
        if name == "while":
            return self._while(operands, **settings)
        self.graph.refuse(f"the tracer has no rule for JAX's {name}")

    def _moved(self, equation: Any, operands: list[Any]) -> Any:
        """Let JAX itself move the entries, by running the operation on their serial numbers."""
        settings = dict(equation.params)
        if "fill_value" in settings:
            settings["fill_value"] = np.nan  # which `moved` takes for an index out of range

        def run(numbered: list[Any]) -> Any:
            arguments = [jax.numpy.asarray(pinned(operand)) for operand in numbered]
            return np.asarray(equation.primitive.bind(*arguments, **settings))

        return moved(run, operands, _MOVED_OPERANDS[equation.primitive.name], operands[0].dtype)

    def _scattered(self, equation: Any, target: Any, indices: Any, updates: Any) -> Any:
        """Return ``a.at[i].add(b)`` or its like, where no entry is updated twice."""
        numbers = equation.params["dimension_numbers"]
        arguments = pinned(indices), np.arange(1.0, updates.size + 1).reshape(updates.shape), numbers
        added, placed = (
            np.asarray(scatter(np.zeros(target.shape), *arguments, mode=equation.params["mode"]), np.intp)
            for scatter in (jax.lax.scatter_add, jax.lax.scatter)
        )
        if (added != placed).any():
            self.graph.refuse("an entry is updated twice in one step")
        updated = _SCATTERED_UPDATES[equation.primitive.name](target, np.ravel(updates)[placed - 1])
        return np.where(placed > 0, updated, target)

    def _cond(self, index: Any, *operands: Any, branches: Any) -> list[Any]:
        """Select among all branches, unless one may be undefined for the samples that do not take it."""
        first = len(self.graph.steps)
        results = [self._run(branch, list(operands)) for branch in branches]
        if any(code in PARTIAL for code, _, _ in list(self.graph.steps)[first:]):
            return results[int(pinned(index))]
        return [_select(index, *cases) for cases in zip(*results, strict=True)]

    def _scan(self, operands: list[Any], jaxpr: Any, length: int, reverse: bool, **sizes: Any) -> list[Any]:
        first, last = sizes["num_consts"], sizes["num_consts"] + sizes["num_carry"]
        carry, rows = operands[first:last], {}
        for step in reversed(range(length)) if reverse else range(length):
            results = self._run(jaxpr, [*operands[:first], *carry, *(xs[step] for xs in operands[last:])])
            carry, rows[step] = results[: last - first], results[last - first :]
        return [*carry, *map(np.stack, zip(*(rows[step] for step in range(length)), strict=True))]

    def _while(self, operands: list[Any], cond_jaxpr: Any, body_jaxpr: Any, **sizes: Any) -> list[Any]:
        first, last = sizes["cond_nconsts"], sizes["cond_nconsts"] + sizes["body_nconsts"]
        carry = operands[last:]
        for _ in range(_LONGEST_LOOP):
            if not self._run(cond_jaxpr, [*operands[:first], *carry])[0]:
                return carry
            carry = self._run(body_jaxpr, [*operands[first:last], *carry])
        self.graph.refuse(f"a loop takes more than {_LONGEST_LOOP:,} steps")


def _place_of(equation: Any) -> tuple[str, int] | None:
    traceback = equation.source_info.traceback
    frames = [f for f in (traceback.frames if traceback else ()) if "site-packages" not in f.file_name]
    return (frames[0].file_name, frames[0].line_num) if frames else None


def _select(which: Any, *cases: Any) -> Any:
    if which.dtype == bool:
        return np.where(which, cases[1], cases[0])
    return functools.reduce(
        lambda chosen, k: np.where(which >= k, cases[k], chosen), range(1, len(cases)), cases[0]
    )


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b


def _absolute(a: Any) -> Any:
    """Return ``abs(a)`` with the slope 1 at zero, which JAX gives it, unlike autograd and torch."""
    return clipped(a, 0, None, True) - clipped(a, None, 0, False)


def _round(a: Any, rounding_method: int) -> Any:
    return np.rint(a) if rounding_method else np.sign(a) * np.floor(abs(a) + 0.5)


def _broadcast(a: Any, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, a.shape, strict=True))
    return np.broadcast_to(np.reshape(a, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(a: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return a[tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))]


def _dynamic_slice(a: Any, *starts: Any, slice_sizes: tuple[int, ...]) -> Any:
    bounds = zip(starts, slice_sizes, a.shape, strict=True)
    firsts = [min(max(int(start), 0), whole - size) for start, size, whole in bounds]
    return a[tuple(slice(first, first + size) for first, size in zip(firsts, slice_sizes, strict=True))]


def _dot_general(a: Any, b: Any, dimension_numbers: Any, **_: Any) -> Any:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for one, other in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right[other] = left[one]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    return np.einsum(
        f"{''.join(left)},{''.join(right)}->{''.join([left[k] for k in left_batch] + free)}", a, b
    )


def _cumulative(function: Any) -> Callable[..., Any]:
    def accumulate(a: Any, axis: int, reverse: bool) -> Any:
        return np.flip(function(np.flip(a, axis), axis), axis) if reverse else function(a, axis)

    return accumulate


def _sort(*operands: Any, dimension: int, num_keys: int, **_: Any) -> list[Any]:
    keys, *others = operands
    if num_keys > 1:
        keys.graph.refuse("an array is sorted by several keys")
    order: Any = np.argsort(keys, dimension, kind="stable") if others else None
    return [np.sort(keys, dimension), *(np.take_along_axis(other, order, dimension) for other in others)]


def _reducing(function: Any) -> Callable[..., Any]:
    return lambda a, axes, **_: function(a, tuple(axes))


# Their settings concern only their accuracy and the result's dtype, to which reading converts it.
_ELEMENTWISE: Rules = {
    **ELEMENTWISE,
    **COMPARISONS,
    **from_numpy("add", "real", "imag", "conj", "square", "cbrt"),
    "sub": operator.sub,
    "mul": operator.mul,
    "logistic": special.expit,
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "abs": lambda a: abs(a) if a.dtype.kind == "c" else _absolute(a),
    "div": _divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "erfc": lambda a: 1 - special.erf(a),
    "is_finite": np.isfinite,
    "clamp": lambda low, a, high: np.clip(a, low, high),
    "select_n": _select,
    **dict.fromkeys(["copy", "convert_element_type"], lambda a: a),
    "stop_gradient": lambda a: as_dtype(mapped(stopped, objects_of(a)), a.dtype, a.graph),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
}
_WITH_SETTINGS: Rules = {
    "integer_pow": lambda a, y: a**y,
    "round": _round,
    "device_put": lambda *operands, **_: operands,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "broadcast_in_dim": _broadcast,
    "reshape": lambda a, new_sizes, dimensions, **_: np.reshape(
        np.transpose(a, dimensions or range(a.ndim)), new_sizes
    ),
    "squeeze": lambda a, dimensions: np.squeeze(a, tuple(dimensions)),
    "transpose": lambda a, permutation: np.transpose(a, permutation),
    "rev": lambda a, dimensions: np.flip(a, tuple(dimensions)),
    "concatenate": lambda *operands, dimension: np.concatenate(operands, dimension),
    "stack": lambda *operands, axis: np.stack(operands, axis),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
    "tile": lambda a, reps: np.tile(a, reps),
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dot_general": _dot_general,
    **{f"reduce_{name}": _reducing(getattr(np, name)) for name in ("sum", "prod", "max", "min")},
    "reduce_and": _reducing(np.all),
    "reduce_or": _reducing(np.any),
    "argmax": lambda a, axes, **_: np.argmax(a, axes[0]),
    "argmin": lambda a, axes, **_: np.argmin(a, axes[0]),
    "cumsum": _cumulative(np.cumsum),
    "cumprod": _cumulative(np.cumprod),
    "sort": _sort,
}
# These only move entries about, and the positions of the operands that supply them.
_MOVED_OPERANDS = {"gather": (0,), "scatter": (0, 2), "dynamic_update_slice": (0, 1), "pad": (0, 1)}
_SCATTERED_UPDATES = {"scatter-add": np.add, "scatter-sub": np.subtract, "scatter-mul": np.multiply}
