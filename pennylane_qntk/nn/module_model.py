"""A torch module as a model: outputs and derivatives for each sample of a batch."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pennylane.qnn import TorchLayer

from pennylane_qntk.arrays import Array
from pennylane_qntk.blas import inner_products
from pennylane_qntk.circuits.arguments import AUTO, Data, read_data
from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.circuit_model import NotFiniteError
from pennylane_qntk.engines.memory import require
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.seam import ShotNoise, from_two_runs
from pennylane_qntk.engines.session import job_has_failed
from pennylane_qntk.engines.workers import Progress
from pennylane_qntk.fallbacks import Fallback
from pennylane_qntk.nn.derivatives import (
    VMAP_FAILURES,
    Looped,
    Vectorised,
    check_slopes,
    generic,
    looped_because,
)
from pennylane_qntk.nn.functional import Functional
from pennylane_qntk.nn.inner_layers import InnerLayers, Reading
from pennylane_qntk.nn.probe import MIXES, Probe, Prober, as_batch, distinct_rows, real_rows, same_outputs
from pennylane_qntk.nn.quantum_layer import QuantumLayer

# Larger chunks are no faster.
_CHUNK_BYTES = 1 << 27
# A loop over this many samples earns a warning.
_MANY_SAMPLES = 100


class ModuleCall:
    """The `Binding` of a module: its first argument is the data, and its own parameters are the weights."""

    def __init__(self, function: Functional, data: Data) -> None:
        self.data, self.weights, self.unflatten = data, function.weights, function.unflatten
        self.originals = [block.original for block in function.blocks]


class ModuleModels:
    """Makes the model for each call of a module."""

    def __init__(self, module: Any, options: Options) -> None:
        for name, default in (("inputs", AUTO), ("argnums", None), ("amplitudes", None)):
            if getattr(options, name) != default:
                raise ValueError(
                    f"{name}={getattr(options, name)!r} is for QNodes. A module takes the data first, and "
                    "trains the parameters that have requires_grad=True."
                )
        self._module, self._options = module, options
        self._circuits: dict[str, Any] = {}

    def __call__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], evaluation: bool = False
    ) -> tuple["ModuleModel", ModuleCall]:
        if not args:
            raise TypeError("Pass the batch of data as the first argument, by position.")
        function = Functional(self._module, args[1:], kwargs, evaluation=evaluation)
        call = ModuleCall(function, read_data(args[0], "X"))
        inner = InnerLayers(self._options, self._circuits)
        return ModuleModel(function, inner, self._options, call.data), call


class ModuleModel:
    """A `Model` that leaves the module exactly as it found it. `data` is the batch of the call.

    Attributes:
        fallbacks: Why the module runs in its own precision, or one sample at a time, as far as is known yet.
    """

    def __init__(self, function: Functional, inner: InnerLayers, options: Options, data: Data) -> None:
        self.function, self._inner, self._data = function, inner, data
        self.max_memory, self.progress = options.memory_limit(), options.progress
        self._overrides = inner.on_engines(function.layers)
        self._prober = Prober(function, inner, self.max_memory)
        self.fallbacks = self._prober.fallbacks
        # By the form of the module: the reason, if any, to loop for second derivatives only.
        self._checked_slopes: dict[tuple[bool, Any], Fallback | None] = {}

    @property
    def is_exact(self) -> bool:
        if not self._prober.has_run:  # which reads the layers
            self.probe(self._data)
        return self._inner.are_exact

    def without_progress(self) -> "ModuleModel":
        quiet = copy.copy(self)
        quiet.progress = False
        return quiet

    def probe(self, data: Data) -> Probe:
        """Check the module on all of `data`, without running a circuit, and return how to run it."""
        return self._prober(data)

    def signature(self, data: Data, weights: Array) -> Signature:
        return self.probe(data).signature

    def outputs(self, data: Data, weights: Array) -> Array:
        return _finite(self._batched_outputs(self.probe(data), data, weights), data).ravel()

    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        outputs, gradients = self._differentiate(data, weights, None, None)
        return outputs.ravel(), gradients.reshape(-1, len(weights))

    @property
    def measurement_runs(self) -> int:
        return 1 if self.is_exact else 2

    def noisy_jacobian(self, data: Data, weights: Array, draws: int) -> tuple[Array, Array, ShotNoise]:
        return from_two_runs(self, data, weights)  # torch carries no counts

    def require_budget(self, needs: Sequence[tuple[Data, int, int]], weights: Array) -> None:
        for data, order, times in () if self.is_exact else needs:
            for model, inputs, own, varies in self.readings(data):
                model.require_budget([(inputs, order * varies, times)], own)

    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        return self._differentiate(data, weights, None, cotangents)[1][0, :, 0]

    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        """Use a few rows of the Jacobian at a time, since not every module has a forward mode."""
        sample_bytes = self.probe(data).signature.width * weights.nbytes
        step = max(1, min(self.max_memory // 4, _CHUNK_BYTES) // sample_bytes)
        parts = (data._replace(rows=data.rows[part]) for part in _slices(len(data.rows), step))
        return np.hstack([inner_products(directions, self.jacobian(part, weights)[1]) for part in parts])

    def hessian_along(
        self, data: Data, weights: Array, directions: Array, cotangents: Array | None = None
    ) -> Array:
        found = self._differentiate(data, weights, directions, cotangents)[1]
        return found.reshape(len(found), found.shape[1] * found.shape[2], len(weights))

    def readings(self, data: Data) -> list[Reading]:
        """Return each call of a quantum layer for this batch. Later layers see stand-in values."""
        readings: list[Reading] = []
        known = self.probe(data)
        with known.function.borrowed(self._inner.stand_ins(self.function.layers, readings)):
            known.function(self._tensor(self.function.weights).requires_grad_(), known.batch(data))
        return readings

    def working_bytes(self, data: Data) -> int:
        """Estimate the working space of the Jacobian."""
        known = self.probe(data)
        sweep, rows = self._sweep_bytes(known), len(data.rows) * known.signature.width
        return max(sweep, min(rows * sweep, self.max_memory, _CHUNK_BYTES))

    def _sweep_bytes(self, known: Probe) -> int:
        """Estimate the working space of one backward pass for one sample."""
        return 3 * (self.function.weights.nbytes + known.tape_bytes)

    def _differentiate(
        self, data: Data, weights: Array, directions: Array | None, cotangents: Array | None
    ) -> tuple[Array, Array]:
        known, samples = self.probe(data), len(data.rows)
        width, count = known.signature.width, 1 if directions is None else len(directions)
        shape = (count, samples, width if cotangents is None else 1, len(weights))
        size = 8 * count * samples * shape[2] * len(weights)
        what = f"A result for {samples} samples, {width} outputs and {len(weights)} weights"
        require(size, self.max_memory, what, "Pass fewer samples")
        cotangents = np.eye(width)[None] if cotangents is None else cotangents.reshape(samples, 1, width)
        cotangents = np.broadcast_to(cotangents, (*shape[1:3], width))
        if directions is not None:
            directions = directions[:, None] if directions.ndim == 2 else directions
            directions = np.broadcast_to(directions, (count, samples, len(weights)))
        outputs, results = np.zeros((samples, width)), np.empty(shape)
        sweeps = min(self.max_memory - size, _CHUNK_BYTES) // self._sweep_bytes(known)
        slopes_loop = None if directions is None else self._check_slopes(known, data, weights)
        with (
            known.function.borrowed(self._overrides),
            Progress(results.size // len(weights), self.progress, "row") as bar,
        ):
            flat = self._tensor(weights)
            for d, n, c in _chunks(shape[:3], sweeps):
                arguments = flat, known.batch(data, n), self._tensor(cotangents[n, c])
                if directions is None:
                    values, chunk = self._attempt(known, "gradients", arguments, samples)
                    outputs[n] = values.numpy(force=True)
                else:
                    chunk = self._attempt(
                        known, "slopes", (*arguments, self._tensor(directions[d, n])), samples, slopes_loop
                    )
                results[d, n, c] = chunk.numpy(force=True)
                bar.advance(chunk.numel() // len(weights))
        _finite(results.swapaxes(0, 1), data)
        _finite(outputs, data)
        if directions is None:
            self._require_batched_outputs(known, data, weights, outputs)
        return outputs, results

    def _attempt(
        self, known: Probe, task: str, arguments: Sequence[Any], samples: int, loop: Fallback | None = None
    ) -> Any:
        """Run `task` under ``vmap``, or in a loop if there is a reason to. The call has `samples` in all."""
        loop, failure = loop or self._prober.loop, None
        if loop is None:
            try:
                return getattr(Vectorised(known.one_sample), task)(*arguments)
            except VMAP_FAILURES as error:  # a fault that is not vmap's comes up again below
                if job_has_failed():
                    raise
                failure = error
        result = getattr(Looped(known.one_sample), task)(*arguments)
        if failure is not None:
            self._prober.loop_from_now(loop := looped_because(failure))
        if loop is not None and samples >= _MANY_SAMPLES:
            loop.warn("It is much faster if that step works under torch.vmap, as torch.where does for an if.")
        return result

    def _check_slopes(self, known: Probe, data: Data, weights: Array) -> Fallback | None:
        """Refuse wrong second derivatives, and return the reason to find them in a loop, if there is one."""
        key = known.function.is_widened, known.dtype
        if key not in self._checked_slopes:
            with known.function.borrowed(self._inner.stand_ins(self.function.layers)):
                loop = check_slopes(
                    known.one_sample,
                    self._tensor(weights),
                    as_batch(data, distinct_rows(data), known.dtype, self.function.device),
                    known.signature.width,
                    known.tolerances,
                    try_vmap=self._prober.loop is None,
                )
            self._checked_slopes[key] = loop
            self.fallbacks += [] if loop is None else [loop]
        return self._checked_slopes[key]

    def _batched_outputs(self, known: Probe, data: Data, weights: Array) -> Array:
        """Return the outputs ``(N, width)`` of a forward pass on the whole batch, as far as that fits."""
        outputs = np.empty((len(data.rows), known.signature.width))
        with known.function.borrowed(self._overrides), torch.no_grad():
            for group in self._prober.groups(known, data):
                batch = known.batch(data, group)
                rows = real_rows(known.function(self._tensor(weights), batch))
                outputs[group] = rows.reshape(len(batch), -1).numpy(force=True)
        return outputs

    def _require_batched_outputs(self, known: Probe, data: Data, weights: Array, by_sample: Array) -> None:
        """Refuse mixing that the probe cannot see: at other weights, or at the layers' real outputs."""
        is_probed = not self.function.layers and np.array_equal(weights, self.function.weights)
        is_bare_layer = type(self.function.module) in (TorchLayer, QuantumLayer)
        if is_probed or is_bare_layer or len(data.rows) == 1 or not self._inner.are_free_to_run:
            return
        alone, together = map(torch.from_numpy, (by_sample, self._batched_outputs(known, data, weights)))
        if same_outputs(alone, together, known.tolerances.gradients):
            return
        # Huge weights, as in a run that diverges, amplify rounding just as they amplify a nudge.
        nudged = weights * (1 + known.tolerances.nudge * generic(weights.shape, "cpu").numpy())
        rounding = (together - torch.from_numpy(self._batched_outputs(known, data, nudged))).abs().max()
        if not same_outputs(alone, together, known.tolerances.gradients, rounding):
            raise ValueError(MIXES)

    def _tensor(self, array: Array) -> Any:
        return torch.tensor(np.ascontiguousarray(array), device=self.function.device)


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def _chunks(shape: Sequence[int], sweeps: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cut directions, samples and outputs into boxes. Samples go first, as they share no forward pass."""
    directions, samples, outputs = shape
    output_step = max(1, min(outputs, sweeps))
    direction_step = max(1, min(directions, sweeps // output_step))
    for n in _slices(samples, max(1, sweeps // (output_step * direction_step))):
        for d in _slices(directions, direction_step):
            for c in _slices(outputs, output_step):
                yield d, n, c


def _finite(by_sample: Array, data: Data) -> Array:
    is_finite = np.isfinite(by_sample).all(axis=tuple(range(1, by_sample.ndim)))
    if not is_finite.all():
        raise NotFiniteError(
            f"The module's output or its derivative is not finite at {data.name}[{is_finite.argmin()}]. "
            "Check that every step is defined there, and rescale the data."
        )
    return by_sample
