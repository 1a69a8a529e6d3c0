"""A torch module as a model: outputs and derivatives for each sample of a batch."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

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
from pennylane_qntk.nn.derivatives import VMAP_FAILURES, Looped, Vectorised, checked_for_slopes
from pennylane_qntk.nn.functional import Functional
from pennylane_qntk.nn.inner_layers import InnerLayers, Reading
from pennylane_qntk.nn.probe import Probe, as_batch, distinct_rows, probe, real_rows

# Larger chunks are no faster.
_CHUNK_BYTES = 1 << 27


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
        model = ModuleModel(function, InnerLayers(self._options, self._circuits), self._options)
        return model, ModuleCall(function, read_data(args[0], "X"))


class ModuleModel:
    """A `Model` that leaves the module exactly as it found it."""

    def __init__(self, function: Functional, inner: InnerLayers, options: Options) -> None:
        self.function, self._inner = function, inner
        self.max_memory, self.progress = options.memory_limit(), options.progress
        self._overrides = inner.on_engines(function.layers)
        self._probes: dict[tuple[str, bool], Probe] = {}
        one_sample = functools.partial(_one_sample, function)
        self._stand_ins = inner.stand_ins(function.layers)
        self._methods: dict[str, list[Any]] = {"gradients": [Vectorised(one_sample), Looped(one_sample)]}

    @property
    def is_exact(self) -> bool:
        qnodes = [layer.qnode for layer in self.function.layers.values()]
        # A remote backend samples even if no shots were asked for.
        return not any(qnode.shots or hasattr(qnode.device, "service") for qnode in qnodes)

    def without_progress(self) -> "ModuleModel":
        quiet = copy.copy(self)
        quiet.progress = False
        return quiet

    def probe(self, data: Data) -> Probe:
        """Check the module, with stand-ins for its quantum layers so that no circuit is run."""
        key = data.kind, bool((data.rows == data.rows[0]).all())
        if key not in self._probes:
            with self.function.borrowed(self._stand_ins):
                self._probes[key] = probe(self.function, data)
        return self._probes[key]

    def signature(self, data: Data, weights: Array) -> Signature:
        return self.probe(data).signature

    def outputs(self, data: Data, weights: Array) -> Array:
        found = self.probe(data)
        outputs = np.empty((len(data.rows), found.signature.width))
        step = max(1, min(self.max_memory, _CHUNK_BYTES) // max(found.tape_bytes, 1))
        with self.function.borrowed(self._overrides), torch.no_grad():
            for part in _slices(len(data.rows), step):
                batch = as_batch(data, data.rows[part], found.dtype, self.function.device)
                rows = real_rows(self.function(self._tensor(weights), batch))
                outputs[part] = rows.reshape(len(batch), -1).numpy(force=True)
        return _finite(outputs, data).ravel()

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
        if "slopes" not in self._methods:
            known = self.probe(data)
            batch = as_batch(data, distinct_rows(data), known.dtype, self.function.device)
            with self.function.borrowed(self._stand_ins):
                self._methods["slopes"] = checked_for_slopes(
                    self._methods["gradients"], self._tensor(weights), batch, known.signature.width
                )
        found = self._differentiate(data, weights, directions, cotangents)[1]
        return found.reshape(len(found), found.shape[1] * found.shape[2], len(weights))

    def readings(self, data: Data) -> list[Reading]:
        """Return each call of a quantum layer for this batch. Later layers see stand-in values."""
        readings: list[Reading] = []
        batch = as_batch(data, data.rows, self.probe(data).dtype, self.function.device)
        stand_ins = self._inner.stand_ins(self.function.layers, readings)
        with self.function.borrowed(stand_ins):
            self.function(self._tensor(self.function.weights).requires_grad_(), batch)
        return readings

    def working_bytes(self, data: Data) -> int:
        """Estimate the working space of the Jacobian."""
        sweep, rows = self._sweep_bytes(data), len(data.rows) * self.probe(data).signature.width
        return max(sweep, min(rows * sweep, self.max_memory, _CHUNK_BYTES))

    def _sweep_bytes(self, data: Data) -> int:
        """Estimate the working space of one backward pass for one sample."""
        return 3 * (self.function.weights.nbytes + self.probe(data).tape_bytes)

    def _differentiate(
        self, data: Data, weights: Array, directions: Array | None, cotangents: Array | None
    ) -> tuple[Array, Array]:
        found, samples = self.probe(data), len(data.rows)
        width, count = found.signature.width, 1 if directions is None else len(directions)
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
        sweeps = min(self.max_memory - size, _CHUNK_BYTES) // self._sweep_bytes(data)
        with (
            self.function.borrowed(self._overrides),
            Progress(results.size // len(weights), self.progress, "row") as bar,
        ):
            flat = self._tensor(weights)
            for d, n, c in _chunks(shape[:3], sweeps):
                batch = as_batch(data, data.rows[n], found.dtype, self.function.device)
                arguments = flat, batch, self._tensor(cotangents[n, c])
                if directions is None:
                    values, chunk = self._attempt("gradients", *arguments)
                    outputs[n] = values.numpy(force=True)
                else:
                    chunk = self._attempt("slopes", *arguments, self._tensor(directions[d, n]))
                results[d, n, c] = chunk.numpy(force=True)
                bar.advance(chunk.numel() // len(weights))
        _finite(results.swapaxes(0, 1), data)
        return _finite(outputs, data), results

    def _attempt(self, task: str, *arguments: Any) -> Any:
        methods = self._methods[task]
        if len(methods) > 1:
            try:
                return getattr(methods[0], task)(*arguments)
            except VMAP_FAILURES:  # a fault that is not vmap's comes up again below
                if job_has_failed():
                    raise
                del methods[0]
        return getattr(methods[0], task)(*arguments)

    def _tensor(self, array: Array) -> Any:
        return torch.tensor(np.ascontiguousarray(array), device=self.function.device)


def _one_sample(function: Functional, weights: Any, sample: Any) -> Any:
    return real_rows(function(weights, sample[None]))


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
