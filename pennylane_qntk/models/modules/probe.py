"""Checks that a module, run sample by sample, computes what its own forward pass does on the whole batch.

Quantum layers are replaced by stand-ins throughout, so no circuit is run.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import saved_tensors_hooks

from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.run import current_run
from pennylane_qntk.inputs.data import ALL, Data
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
from pennylane_qntk.models.modules.layer_gates import LayerCall
from pennylane_qntk.models.modules.precision import wider
from pennylane_qntk.models.modules.watching import ForwardWatch, without_randomness
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import ArrayType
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


class ModuleSetup(NamedTuple):
    """How to run a module on data of one type.

    Attributes:
        function: The module, in double precision unless that changes what it computes.
        dtype: The dtype in which `function` takes the data.
        signature: One sample's output.
        tape_bytes: What autograd keeps for each sample.
        forward_bytes: What a forward pass makes for each sample.
        outside_tensors: Tensors that require a gradient and reach the output, but are not the module's.
        tolerances: The rounding of `function`.
        user_dtype: The user's dtype, if the module's own forward pass takes it and `function` is widened.
    """

    function: Functional
    dtype: Any
    signature: Signature
    tape_bytes: int
    forward_bytes: int
    outside_tensors: list[Any]
    tolerances: Tolerances
    user_dtype: Any = None

    def batch(self, data: Data, chosen: Any = ALL) -> Any:
        """Return the `chosen` samples of `data` as `function` takes them."""
        return _as_batch(data.take(chosen), self.dtype, self.function.device)

    def one_sample(self, weights: Any, sample: Any) -> Any:
        return real_rows(self.function(weights, sample[None]))


class _Pass(NamedTuple):
    """The outputs ``(N, width)`` for a batch, one generic gradient of them, and the layers' inputs."""

    outputs: Any
    gradient: Any
    calls: list[LayerCall]


class Prober:
    """Finds the `ModuleSetup` for each type of data, and checks the module on each new batch.

    Attributes:
        fallbacks: Why the module runs in its own precision, or one sample at a time.
        loop: The one of them that rules out ``vmap``, if any.
    """

    def __init__(self, function: Functional, inner: InnerLayers, max_memory: int) -> None:
        self._function, self._inner = function, inner
        self._memory = max(max_memory, _LEAST_BYTES)
        self._setups: dict[ArrayType, ModuleSetup] = {}
        self._checked_rows: dict[ArrayType, set[int]] = {}
        self.fallbacks: list[Fallback] = []
        self.loop: Fallback | None = None

    def __call__(self, data: Data) -> ModuleSetup:
        """Return how to run the module on `data`, or refuse it. Parts of a checked batch pass as they are."""
        rows, checked = set(map(hash, map(bytes, data.rows))), self._checked_rows.setdefault(data.type, set())
        if not rows <= checked:
            setup = self._setups.get(data.type) or self._first_look(data)
            self._setups[data.type] = self._check(setup, data)
            checked |= rows
        return self._setups[data.type]

    def groups(self, setup: ModuleSetup, data: Data, with_tape: bool = False) -> list[slice]:
        """Return the whole batch, or if that would not fit in memory, groups that each span all of it."""
        memory = min(self._memory, _MOST_TAPE_BYTES) if with_tape else self._memory
        sample_bytes = setup.forward_bytes * (1 + with_tape) + 2 * data.rows[0].nbytes
        count = math.ceil(len(data.rows) / max(2 * _SAMPLES, memory // sample_bytes))
        return [slice(start, None, count) for start in range(count)]

    def vmap_or_loop(self, vectorised: Callable[[], Any], looped: Callable[[], Any]) -> Any:
        """Return ``vectorised()``, or from the first time that it fails, ``looped()``."""
        if self.loop is not None:
            return looped()
        try:
            return vectorised()
        except VMAP_FAILURES as error:  # a fault that is not vmap's comes up again below
            if current_run().job_is_open:  # it came from a job, which the loop would pay for again
                raise
            failure = error
        result = looped()
        self.loop = looped_because(failure)
        self.fallbacks.append(self.loop)
        return result

    def _first_look(self, data: Data) -> ModuleSetup:
        """Find the precision and the dtype in which the module runs, on a few samples."""
        _refuse_known_layers(self._function)
        user_dtype = getattr(torch, data.type.dtype, torch.complex128 if data.kind == "c" else torch.float64)
        widened = self._attempt(self._function, wider(user_dtype), data)
        narrow = self._attempt(self._function.in_own_precision(), user_dtype, data)
        if isinstance(narrow, _Truncates) and data.type.library == "torch":
            raise narrow
        if isinstance(widened, ModuleSetup):
            return widened._replace(user_dtype=user_dtype) if isinstance(narrow, ModuleSetup) else widened
        if isinstance(narrow, ModuleSetup):
            reason = f"it fails in double precision: {widened}".partition("\n")[0]
            self.fallbacks.append(fall_back(OWN_PRECISION, reason, user_line(widened)))
            return narrow
        # The module has no forward pass of its own for these integers: they serve as numbers, or as indices.
        for dtype in (torch.float64, torch.int64) if data.kind == "i" else ():
            if isinstance(converted := self._attempt(self._function, dtype, data), ModuleSetup):
                return converted
        raise widened

    def _attempt(self, function: Functional, dtype: Any, data: Data) -> ModuleSetup | Exception:
        """Return the setup of this form of the module, or the error with which it rejects `dtype`."""
        try:
            return self._describe(function, _as_batch(few_samples(data), dtype, function.device))
        except MemoryError:
            raise
        except Exception as error:
            return error

    def _describe(self, function: Functional, batch: Any) -> ModuleSetup:
        """Run `function` once on `batch`, to learn its outputs and its memory."""
        sizes: list[int] = []
        calls: list[LayerCall] = []

        def count(tensor: Any) -> Any:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        casts = not function.is_widened
        with function.borrowed(self._inner.stand_ins(calls, casts=casts)):
            weights, batch = _weights(function), batch.clone()
            with saved_tensors_hooks(count, lambda tensor: tensor), ForwardWatch() as watch:
                forward = functools.partial(function, weights, batch)
                outputs = without_randomness(forward, function.parts.values(), function.device)
            if casts and (truncating := [call for call in calls if call.truncates]):
                raise _Truncates(truncating[0])
            if not (outputs.is_floating_point() or outputs.is_complex()):
                raise TypeError(
                    f"The module returns {outputs.dtype}, which has no gradient. Return the scores."
                )
            outside = [leaf for leaf in _leaves(outputs) if leaf is not weights]
            _refuse_second_references(function, outside)
            # A backward pass of the user's own may hold to single precision where the forward pass does not.
            pull_back(real_rows(outputs), weights, torch.ones_like(real_rows(outputs)))
        shape, is_complex = tuple(outputs.shape[1:]), outputs.is_complex()
        signature = Signature(shape, is_complex, math.prod(shape) * (1 + is_complex))
        tolerances = Tolerances.of(torch.float64 if function.is_widened else _coarsest(function, batch.dtype))
        tape_bytes, forward_bytes = sum(sizes) // len(batch), watch.made_bytes // len(batch)
        return ModuleSetup(function, batch.dtype, signature, tape_bytes, forward_bytes, outside, tolerances)

    def _check(self, setup: ModuleSetup, data: Data) -> ModuleSetup:
        """Check all of `data`, and return `setup`, or the module in its own precision if that differs."""
        if data.samples == 1:  # two copies show a module that counts its samples or squeezes their axis
            twice = setup.batch(data, [0, 0])
            self._require_independence(setup, twice, True, self._together(setup.function, twice, True))
        # Gradients count too: a last layer that starts at zero hides everything from the outputs.
        rounds = [(group, True) for group in self.groups(setup, data, with_tape=True)]
        if len(rounds) > 1:
            rounds += [(group, False) for group in self.groups(setup, data)]
        for group, with_tape in rounds:
            batch = setup.batch(data, group)
            together = self._together(setup.function, batch, with_tape, read=True)
            for call in together.calls if len(batch) == len(data.rows) else ():
                call.refuse_indexing_of_the_batch()
            if len(batch) > 1:
                self._require_independence(setup, batch, with_tape, together)
            if with_tape and setup.user_dtype is not None:
                narrow = setup.function.in_own_precision()
                narrow_batch = _as_batch(data.take(group), setup.user_dtype, narrow.device)
                if reason := self._effect_of_widening(narrow, narrow_batch, together):
                    self.fallbacks.append(fall_back(OWN_PRECISION, reason))
                    return self._check(self._describe(narrow, narrow_batch[[0, -1]]), data)
        return setup

    def _effect_of_widening(self, function: Functional, batch: Any, widened: _Pass) -> str | None:
        """Say how `widened` differs from the pass of `function`, which is in the module's own precision."""
        narrow = self._together(function, batch, with_tape=True)
        tolerances = Tolerances.of(_coarsest(function, batch.dtype))
        if len(narrow.calls) != len(widened.calls) or not _same_passes(narrow, widened, function, tolerances):
            return "its outputs or gradients change in double precision"
        for call, widened_call in zip(narrow.calls, widened.calls, strict=True):
            if not call.makes_same_gates(widened_call, tolerances.outputs):
                return f"the gates of {call.label} change in double precision"
        return None

    def _require_independence(self, setup: ModuleSetup, batch: Any, with_tape: bool, together: _Pass) -> None:
        """Refuse a module whose pass on all of `batch` `together` differs from that on each sample."""
        alone = self._alone(setup, batch, with_tape)
        is_same = _same_passes(together, alone, setup.function, setup.tolerances)
        if not (is_same and torch.equal(together.outputs.isfinite(), alone.outputs.isfinite())):
            raise ValueError(MIXES)

    def _together(self, function: Functional, batch: Any, with_tape: bool, read: bool = False) -> _Pass:
        calls: list[LayerCall] = []

        def forward() -> Any:
            calls.clear()
            return function(weights, batch)

        with function.borrowed(self._inner.stand_ins(calls, read)), torch.set_grad_enabled(with_tape):
            weights = _weights(function)
            outputs = without_randomness(forward, function.parts.values(), function.device)
            outputs = real_rows(outputs).reshape(len(batch), -1)
            gradient = pull_back(outputs, weights, generic(outputs.shape, outputs.device))
        return _Pass(outputs.detach(), gradient, calls)

    def _alone(self, setup: ModuleSetup, batch: Any, with_tape: bool) -> _Pass:
        def vectorised() -> _Pass:
            outputs = torch.vmap(functools.partial(setup.one_sample, weights))(batch)
            return _Pass(outputs.detach(), _pulled_back(outputs, weights, cotangents), [])

        def looped() -> _Pass:
            rows, gradient = [], torch.zeros_like(weights)
            for sample, cotangent in zip(batch, cotangents, strict=True):
                try:
                    outputs = setup.one_sample(weights, sample)
                except (RuntimeError, IndexError, ValueError) as error:
                    raise ValueError(
                        f"The module fails on a batch of one sample ({error}). It must treat each sample on "
                        "its own; give any squeeze() its axis."
                    ) from error
                rows.append(outputs.detach())
                gradient += _pulled_back(outputs, weights, cotangent)
            return _Pass(torch.stack(rows), gradient, [])

        with setup.function.borrowed(self._inner.stand_ins()), torch.set_grad_enabled(with_tape):
            weights, batch = _weights(setup.function), batch.clone()
            cotangents = generic((len(batch), setup.signature.width), setup.function.device)
            return self.vmap_or_loop(vectorised, looped)


class _Truncates(TypeError):
    """A stock layer would round its weights to the integers of its inputs."""

    def __init__(self, call: LayerCall) -> None:
        super().__init__(
            f"{call.label} gets inputs of dtype {call.inputs.dtype}, and casts its weights and outputs to "
            "that, so it has no gradient. Convert its inputs with .float(), or use pq.nn.QuantumLayer."
        )


def _as_batch(data: Data, dtype: Any, device: Any) -> Any:
    rows = np.ascontiguousarray(data.rows).view(np.complex128) if data.kind == "c" else data.rows
    return torch.tensor(rows.reshape(len(rows), *data.shape), dtype=dtype, device=device)


def real_rows(outputs: Any) -> Any:
    """Flatten `outputs`, with each complex one as its real and then its imaginary part."""
    return (torch.view_as_real(outputs.resolve_conj()) if outputs.is_complex() else outputs).reshape(-1)


def few_samples(data: Data) -> Data:
    """Return two or three samples of `data`, which differ if any do."""
    rows = data.rows
    chosen, is_new = [0], np.ones(len(rows), bool)
    while len(chosen) < _SAMPLES and (is_new := is_new & (rows != rows[chosen[-1]]).any(axis=1)).any():
        chosen.append(int(is_new.argmax()))
    return data.take(np.array(chosen * 2 if len(chosen) == 1 else chosen))


def same_outputs(expected: Any, actual: Any, tolerance: float, floor: Any = 0.0) -> bool:
    """Compare entry by entry, so that one sample in a large batch shows. Skips what `expected` lacks."""
    if expected.shape != actual.shape:
        return False
    sizes = expected.nan_to_num(0, 0, 0).abs()
    allowed = tolerance * (sizes + sizes.mean()) + floor
    return bool((((expected - actual).abs() <= allowed) | ~expected.isfinite()).all())


def _same_passes(expected: _Pass, actual: _Pass, function: Functional, tolerances: Tolerances) -> bool:
    # An output may be a small difference of large terms. Their size is what the weights contribute.
    terms = expected.gradient.nan_to_num(0, 0, 0).cpu() * torch.from_numpy(function.weights)
    term_size = float(terms.norm()) / math.sqrt(expected.outputs.numel())
    if not same_outputs(expected.outputs, actual.outputs, tolerances.outputs, tolerances.outputs * term_size):
        return False
    # The gradient of a constant, such as a sum of probabilities, is nothing but rounding.
    rounding = tolerances.nudge * expected.outputs.nan_to_num(0, 0, 0).norm()
    is_constant = expected.gradient.abs().max() <= rounding and actual.gradient.abs().max() <= rounding
    return bool(is_constant) or agree(expected.gradient, actual.gradient, tolerances.gradients)


def _pulled_back(outputs: Any, weights: Any, cotangents: Any) -> Any:
    if outputs.shape != cotangents.shape:
        raise ValueError(MIXES)
    return pull_back(outputs, weights, cotangents)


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
    """Yield the tensors at which the autograd graph of `tensor` starts."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
