"""Checks that a module, run sample by sample, computes what its own forward pass does on the whole batch.

Quantum layers are replaced by stand-ins throughout, so no circuit is run.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.inputs.data import Data
from pennylane_qntk.models.modules.derivatives import (
    VMAP_FAILURES,
    Tolerances,
    agree,
    generic,
    looped_because,
    pull_back,
)
from pennylane_qntk.models.modules.functional import Functional
from pennylane_qntk.models.modules.inner_layers import InnerLayers
from pennylane_qntk.models.modules.layer_gates import LayerInputs
from pennylane_qntk.models.modules.precision import wider
from pennylane_qntk.models.modules.watching import Watch, without_randomness
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array, ArrayType
from pennylane_qntk.support.fallbacks import Fallback, fall_back, user_line

OWN_PRECISION = "the module runs in its own precision"
MIXES = (
    "The module's output for a sample changes with the rest of the batch, or from call to call, so a "
    "sample has no Jacobian. Call model.eval() first, or remove the step that mixes or is random."
)

_SAMPLES = 3
# A check may use this much under any max_memory, since groups of one or two samples would show little.
_LEAST_BYTES = 1 << 24
_MOST_TAPE_BYTES = 1 << 27


class Probe(NamedTuple):
    """How to run a module on data of one type.

    Attributes:
        function: The module, in double precision unless that changes what it computes.
        dtype: The dtype in which `function` takes the data.
        signature: One sample's output.
        tape_bytes: What autograd keeps for each sample.
        forward_bytes: What a forward pass makes for each sample.
        outside_tensors: Tensors that require a gradient and reach the output, but are not the module's.
        tolerances: The rounding of `function`.
        own_dtype: The user's dtype, if the module's own forward pass takes it and `function` is widened.
    """

    function: Functional
    dtype: Any
    signature: Signature
    tape_bytes: int
    forward_bytes: int
    outside_tensors: list[Any]
    tolerances: Tolerances
    own_dtype: Any = None

    def batch(self, data: Data, chosen: Any = slice(None)) -> Any:
        """Return these rows of `data` as `function` takes them."""
        return as_batch(data, data.rows[chosen], self.dtype, self.function.device)

    def one_sample(self, weights: Any, sample: Any) -> Any:
        return real_rows(self.function(weights, sample[None]))


class _Pass(NamedTuple):
    """The outputs ``(N, width)`` for a batch, one generic gradient of them, and the layers' inputs."""

    outputs: Any
    gradient: Any
    calls: list[LayerInputs]


class Prober:
    """Checks each new batch of one module.

    Attributes:
        fallbacks: Why the module runs in its own precision, or one sample at a time.
        loop: The one of them that rules out ``vmap``, if any.
    """

    def __init__(self, function: Functional, inner: InnerLayers, max_memory: int) -> None:
        self._function, self._inner = function, inner
        self._memory = max(max_memory, _LEAST_BYTES)
        self._probes: dict[ArrayType, Probe] = {}
        self._checked_rows: dict[ArrayType, set[int]] = {}
        self.fallbacks: list[Fallback] = []
        self.loop: Fallback | None = None

    def __call__(self, data: Data) -> Probe:
        """Return how to run the module on `data`, or refuse it. Parts of a checked batch pass as they are."""
        rows, checked = set(map(hash, map(bytes, data.rows))), self._checked_rows.setdefault(data.type, set())
        if not rows <= checked:
            known = self._probes.get(data.type) or self._first_look(data)
            self._probes[data.type] = self._check(known, data)
            checked |= rows
        return self._probes[data.type]

    def groups(self, known: Probe, data: Data, with_tape: bool = False) -> list[slice]:
        """Return the whole batch, or if that would not fit in memory, groups that each span all of it."""
        memory = min(self._memory, _MOST_TAPE_BYTES) if with_tape else self._memory
        sample_bytes = known.forward_bytes * (1 + with_tape) + 2 * data.rows[0].nbytes
        count = math.ceil(len(data.rows) / max(2 * _SAMPLES, memory // sample_bytes))
        return [slice(start, None, count) for start in range(count)]

    def loop_from_now(self, fallback: Fallback) -> None:
        self.loop = fallback
        self.fallbacks.append(fallback)

    def _first_look(self, data: Data) -> Probe:
        """Find the precision and the dtype in which the module runs, on a few samples."""
        _refuse_known_layers(self._function)
        own_dtype = getattr(torch, data.type.dtype, torch.complex128 if data.kind == "c" else torch.float64)
        widened = self._attempt(self._function, wider(own_dtype), data)
        own = self._attempt(self._function.in_own_precision(), own_dtype, data)
        if isinstance(own, _Truncates) and data.type.library == "torch":
            raise own
        if isinstance(widened, Probe):
            return widened._replace(own_dtype=own_dtype) if isinstance(own, Probe) else widened
        if isinstance(own, Probe):
            reason = f"it fails in double precision: {widened}".partition("\n")[0]
            self.fallbacks.append(fall_back(OWN_PRECISION, reason, user_line(widened)))
            return own
        # The module has no forward pass of its own for these integers: they serve as numbers, or as indices.
        for dtype in (torch.float64, torch.int64) if data.kind == "i" else ():
            if isinstance(converted := self._attempt(self._function, dtype, data), Probe):
                return converted
        raise widened

    def _attempt(self, function: Functional, dtype: Any, data: Data) -> Probe | Exception:
        """Return the `_describe` of this form of the module, or the error with which it rejects `dtype`."""
        try:
            return self._describe(function, as_batch(data, distinct_rows(data), dtype, function.device))
        except MemoryError:
            raise
        except Exception as error:
            return error

    def _describe(self, function: Functional, batch: Any) -> Probe:
        sizes: list[int] = []
        calls: list[LayerInputs] = []

        def count(tensor: Any) -> Any:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        casts = not function.is_widened
        with function.borrowed(self._inner.stand_ins(function.layers, calls=calls, casts=casts)):
            weights, batch = _weights(function), batch.clone()
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor), Watch() as watch:
                forward = functools.partial(function, weights, batch)
                outputs = without_randomness(forward, function.parts.values(), function.device)
            if casts and (truncating := [call for call in calls if call.truncates]):
                raise _Truncates(truncating[0])
            if not (outputs.is_floating_point() or outputs.is_complex()):
                raise TypeError(
                    f"The module returns {outputs.dtype}, which has no gradient. Return the scores."
                )
            outside_tensors = [leaf for leaf in _leaves(outputs) if leaf is not weights]
            _refuse_second_references(function, outside_tensors)
            # A backward pass of the user's own may hold to single precision where the forward pass does not.
            pull_back(real_rows(outputs), weights, torch.ones_like(real_rows(outputs)))
        shape, is_complex = tuple(outputs.shape[1:]), outputs.is_complex()
        signature = Signature(shape, is_complex, math.prod(shape) * (1 + is_complex))
        tolerances = Tolerances.of(torch.float64 if function.is_widened else _coarsest(function, batch.dtype))
        tape_bytes, forward_bytes = sum(sizes) // len(batch), watch.made_bytes // len(batch)
        return Probe(function, batch.dtype, signature, tape_bytes, forward_bytes, outside_tensors, tolerances)

    def _check(self, known: Probe, data: Data) -> Probe:
        """Check all of `data`, and return `known`, or the module in its own precision if that differs."""
        if len(data.rows) == 1:  # two copies show a module that counts its samples or squeezes their axis
            data = data._replace(rows=np.tile(data.rows, (2, 1)))
            self._require_independent_samples(known, known.batch(data), with_tape=True)
            data = data._replace(rows=data.rows[:1])
        # Gradients count too: a last layer that starts at zero hides everything from the outputs.
        rounds = [(group, True) for group in self.groups(known, data, with_tape=True)]
        if len(rounds) > 1:
            rounds += [(group, False) for group in self.groups(known, data)]
        for group, with_tape in rounds:
            batch = known.batch(data, group)
            together = self._together(known.function, batch, with_tape, read=True)
            for call in together.calls if len(batch) == len(data.rows) else ():
                call.refuse_indexing_of_the_batch()
            if len(batch) > 1:
                self._require_independent_samples(known, batch, with_tape, together)
            if with_tape and known.own_dtype is not None:
                own_function = known.function.in_own_precision()
                own_batch = as_batch(data, data.rows[group], known.own_dtype, own_function.device)
                if reason := self._effect_of_widening(own_function, own_batch, together):
                    self.fallbacks.append(fall_back(OWN_PRECISION, reason))
                    return self._check(self._describe(own_function, own_batch[[0, -1]]), data)
        return known

    def _effect_of_widening(self, function: Functional, batch: Any, widened: _Pass) -> str | None:
        """Say how `widened` differs from the pass of `function`, which is in the module's own precision."""
        own = self._together(function, batch, with_tape=True)
        tolerances = Tolerances.of(_coarsest(function, batch.dtype))
        if len(own.calls) != len(widened.calls) or not _same_passes(own, widened, function, tolerances):
            return "its outputs or gradients change in double precision"
        for call, widened_call in zip(own.calls, widened.calls, strict=True):
            if not call.makes_same_gates(widened_call, tolerances.outputs):
                return f"the gates of {call.label} change in double precision"
        return None

    def _require_independent_samples(
        self, known: Probe, batch: Any, with_tape: bool, together: _Pass | None = None
    ) -> None:
        together = together or self._together(known.function, batch, with_tape)
        alone = self._alone(known, batch, with_tape)
        if not (
            _same_passes(together, alone, known.function, known.tolerances)
            and torch.equal(together.outputs.isfinite(), alone.outputs.isfinite())
        ):
            raise ValueError(MIXES)

    def _together(self, function: Functional, batch: Any, with_tape: bool, read: bool = False) -> _Pass:
        calls: list[LayerInputs] = []
        stand_ins = self._inner.stand_ins(function.layers, [] if read else None, calls)

        def forward() -> Any:
            calls.clear()
            return function(weights, batch)

        with function.borrowed(stand_ins), torch.set_grad_enabled(with_tape):
            weights = _weights(function)
            outputs = without_randomness(forward, function.parts.values(), function.device)
            outputs = real_rows(outputs).reshape(len(batch), -1)
            gradient = pull_back(outputs, weights, generic(outputs.shape, outputs.device))
        return _Pass(outputs.detach(), gradient, calls)

    def _alone(self, known: Probe, batch: Any, with_tape: bool) -> _Pass:
        function, failure = known.function, None
        with function.borrowed(self._inner.stand_ins(function.layers)), torch.set_grad_enabled(with_tape):
            weights, batch = _weights(function), batch.clone()
            cotangents = generic((len(batch), known.signature.width), function.device)
            if self.loop is None:
                try:
                    outputs = torch.vmap(functools.partial(known.one_sample, weights))(batch)
                    return _Pass(outputs.detach(), _pulled_back(outputs, weights, cotangents), [])
                except (*VMAP_FAILURES, IndexError) as error:  # a fault of the module comes up again below
                    failure = error
            rows, gradient = [], torch.zeros_like(weights)
            for sample, cotangent in zip(batch, cotangents, strict=True):
                outputs = _on_one_sample(known, weights, sample)
                rows.append(outputs.detach())
                gradient += _pulled_back(outputs, weights, cotangent)
        if failure is not None:
            self.loop_from_now(looped_because(failure))
        return _Pass(torch.stack(rows), gradient, [])


class _Truncates(TypeError):
    def __init__(self, call: LayerInputs) -> None:
        super().__init__(
            f"{call.label} gets inputs of dtype {call.inputs.dtype}, and casts its weights and outputs to "
            "that, so it has no gradient. Convert its inputs with .float(), or use pq.nn.QuantumLayer."
        )


def as_batch(data: Data, rows: Array, dtype: Any, device: Any) -> Any:
    rows = np.ascontiguousarray(rows).view(np.complex128) if data.kind == "c" else rows
    return torch.tensor(rows.reshape(len(rows), *data.shape), dtype=dtype, device=device)


def real_rows(outputs: Any) -> Any:
    return (torch.view_as_real(outputs.resolve_conj()) if outputs.is_complex() else outputs).reshape(-1)


def distinct_rows(data: Data) -> Array:
    """Return two or three rows, which differ if any do."""
    rows = data.rows
    chosen, is_new = [0], np.ones(len(rows), bool)
    while len(chosen) < _SAMPLES and (is_new := is_new & (rows != rows[chosen[-1]]).any(axis=1)).any():
        chosen.append(int(is_new.argmax()))
    return rows[chosen * 2 if len(chosen) == 1 else chosen]


def same_outputs(expected: Any, found: Any, tolerance: float, floor: Any = 0.0) -> bool:
    """Compare entry by entry, so that one sample in a large batch shows. Skips what `expected` lacks."""
    if expected.shape != found.shape:
        return False
    sizes = expected.nan_to_num(0, 0, 0).abs()
    allowed = tolerance * (sizes + sizes.mean()) + floor
    return bool((((expected - found).abs() <= allowed) | ~expected.isfinite()).all())


def _same_passes(expected: _Pass, found: _Pass, function: Functional, tolerances: Tolerances) -> bool:
    # An output may be a small difference of large terms. Their size is what the weights contribute.
    terms = expected.gradient.nan_to_num(0, 0, 0).cpu() * torch.from_numpy(function.weights)
    term_size = float(terms.norm()) / math.sqrt(expected.outputs.numel())
    if not same_outputs(expected.outputs, found.outputs, tolerances.outputs, tolerances.outputs * term_size):
        return False
    # The gradient of a constant, such as a sum of probabilities, is nothing but rounding.
    rounding = tolerances.nudge * expected.outputs.nan_to_num(0, 0, 0).norm()
    is_constant = expected.gradient.abs().max() <= rounding and found.gradient.abs().max() <= rounding
    return bool(is_constant) or agree(expected.gradient, found.gradient, tolerances.gradients)


def _pulled_back(outputs: Any, weights: Any, cotangents: Any) -> Any:
    if outputs.shape != cotangents.shape:
        raise ValueError(MIXES)
    return pull_back(outputs, weights, cotangents)


def _on_one_sample(known: Probe, weights: Any, sample: Any) -> Any:
    try:
        return known.one_sample(weights, sample)
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(
            f"The module fails on a batch of one sample ({error}). It must treat each sample on its own; "
            "give any squeeze() its axis."
        ) from error


def _weights(function: Functional) -> Any:
    return torch.tensor(function.weights, device=function.device, requires_grad=True)


def _coarsest(function: Functional, data_dtype: Any) -> Any:
    """Return the dtype that rounds most. Single precision always counts, since a cast may bring it in."""
    dtypes = [torch.float32, data_dtype, *(parameter.dtype for parameter in function.module.parameters())]
    return max((dtype for dtype in dtypes if dtype.is_floating_point), key=lambda d: torch.finfo(d).eps)


def _refuse_known_layers(function: Functional) -> None:
    for name, part in function.parts.items():
        training, where = function.training[name], f"{type(part).__name__} {name!r}"
        if isinstance(part, compat.BatchNorm) and (training or part.running_mean is None):
            fix = "Use LayerNorm instead" if part.running_mean is None else "Call model.eval() first"
            raise ValueError(f"{where} mixes the samples of a batch, so a sample has no Jacobian. {fix}.")
        if isinstance(part, compat.Dropout) and training and part.p:
            raise ValueError(f"{where} is random in training mode. Call model.eval() first.")


def _refuse_second_references(function: Functional, outside_tensors: list[Any]) -> None:
    for block in function.blocks:
        if any(block.original is leaf for leaf in outside_tensors):
            raise ValueError(
                f"The forward pass reaches the parameter {block.names[0]} through a second reference, such "
                "as a list, a dict, a closure or a stored view, so its derivative would be lost. Read it as "
                "an attribute of its module in forward, or use torch.nn.ParameterList or ParameterDict."
            )


def _leaves(tensor: Any) -> Iterator[Any]:
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
