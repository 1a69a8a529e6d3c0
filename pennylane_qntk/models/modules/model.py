"""A torch module as a model: outputs and derivatives for each sample of a batch."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.run import Run, current_run
from pennylane_qntk.inputs.binding import AUTO
from pennylane_qntk.inputs.data import Data, read_data
from pennylane_qntk.inputs.weights import Block, WeightTree
from pennylane_qntk.models.initialisation import LARGEST_SEED
from pennylane_qntk.models.model import Model, NotFiniteError, Quantity, Workload
from pennylane_qntk.models.modules.derivatives import (
    VMAP_FAILURES,
    Looped,
    Vectorised,
    check_slopes,
    generic,
    looped_because,
)
from pennylane_qntk.models.modules.functional import Functional
from pennylane_qntk.models.modules.inner_layers import InnerLayers, LayerUse
from pennylane_qntk.models.modules.probe import (
    MIXES,
    Probe,
    Prober,
    as_batch,
    distinct_rows,
    real_rows,
    same_outputs,
)
from pennylane_qntk.models.modules.resetting import redraw
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.support.fallbacks import Fallback, is_library
from pennylane_qntk.support.memory import chunks, slices
from pennylane_qntk.support.progress import Progress

# Larger chunks are no faster.
_CHUNK_BYTES = 1 << 27
# A loop over this many samples earns a warning.
_MANY_SAMPLES = 100


class ModuleBuilder:
    """Makes the model for each call of a module. With `evaluation`, that runs as after ``eval()``."""

    signature = inspect.signature(lambda X, /, *args, **kwargs: None)

    def __init__(self, module: Any, options: Options, evaluation: bool = False) -> None:
        for name, default in (("inputs", AUTO), ("argnums", None), ("amplitudes", None)):
            if getattr(options, name) != default:
                raise ValueError(
                    f"{name}={getattr(options, name)!r} is for QNodes. A module takes the data first, and "
                    "trains the parameters that have requires_grad=True."
                )
        self.function, self._module, self._options, self._evaluation = (
            module.forward,
            module,
            options,
            evaluation,
        )
        self._circuits: dict[str, Any] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "ModuleModel":
        if not args:
            raise TypeError("Pass the batch of data as the first argument, by position.")
        function = Functional(self._module, args[1:], kwargs, evaluation=self._evaluation)
        inner = InnerLayers(self._options, self._circuits)
        return ModuleModel(function, inner, read_data(args[0], "X"), self._options, (args, kwargs))


class ModuleModel(Model):
    """A module on the batch `data`. It leaves the module exactly as it found it."""

    def __init__(
        self, function: Functional, inner: InnerLayers, data: Data, options: Options, arguments: Any
    ) -> None:
        super().__init__(data, function.weights, function.blocks, options, arguments, Run())
        self.function, self._inner, self._overrides = function, inner, inner.on_engines(function.layers)
        self.probe = Prober(function, inner, self.max_memory)
        self.fallbacks: list[Fallback] = self.probe.fallbacks
        # By the form of the module: the reason, if any, to loop for second derivatives only.
        self._checked_slopes: dict[tuple[bool, Any], Fallback | None] = {}

    @functools.cached_property
    def tree(self) -> WeightTree:
        return WeightTree({block.names[0]: block for block in self.function.blocks})

    @functools.cached_property
    def signature(self) -> Signature:
        return self.probe(self.data).signature

    @property
    def is_exact(self) -> bool:
        return bool(self.signature) and self._inner.are_exact  # finding the signature reads the layers

    @property
    def is_free(self) -> bool:
        return self.is_exact and self._inner.are_free_to_run

    def read_batch(self, value: Any, name: str) -> Data:
        self.probe(data := super().read_batch(value, name))  # before anything takes a part of it
        return data

    def layer_uses(self, data: Data) -> list[LayerUse]:
        """Return each call of a quantum layer for this batch. Later layers see stand-in values."""
        uses: list[LayerUse] = []
        known = self.probe(data)
        with known.function.borrowed(self._inner.stand_ins(self.function.layers, uses)):
            known.function(self._tensor(self.function.weights).requires_grad_(), known.batch(data))
        return uses

    def workloads(self, data: Data, quantity: Quantity) -> list[Workload]:
        """A layer runs forward once. A Jacobian adds a backward pass for each output that it needs."""
        workloads = []
        for layer, varies in self.layer_uses(data):
            workloads += layer.workloads(layer.data, "outputs")
            if varies and quantity != "outputs":
                passes = min(self.signature.width, layer.signature.width) if quantity == "jacobian" else 1
                workloads += [
                    each._replace(repeats=passes) for each in layer.workloads(layer.data, "gradients")
                ]
            if varies and quantity == "hessian_along":
                workloads += layer.workloads(layer.data, quantity)
        return workloads

    def outside_tensors(self, data: Data) -> list[Any]:
        return self.probe(data).outside_tensors

    def default_draws(self, blocks: Sequence[Block], draws: int, seed: int) -> list[Array | None]:
        return [*redraw(self.function, blocks, draws, seed)] if blocks else []

    def default_seed(self) -> int:
        return int(torch.randint(LARGEST_SEED, ()))

    def working_bytes(self, data: Data) -> int:
        known = self.probe(data)
        sweep, rows = self._sweep_bytes(known), data.samples * known.signature.width
        return max(sweep, min(rows * sweep, self.max_memory, _CHUNK_BYTES))

    def outputs(self, data: Data, weights: Array) -> Array:
        known = self.probe(data)
        if weights.ndim == 1:
            return _finite(self._batched_outputs(known, data, weights), data).ravel()
        outputs = np.empty((data.samples, known.signature.width))
        with self._evaluating(known), torch.no_grad():
            for part in chunks(data.samples, known.forward_bytes + weights[0].nbytes, self.max_memory):
                arguments = self._tensor(weights[part]), known.batch(data, part)
                outputs[part] = self._attempt(known, "outputs", arguments, data.samples).numpy(force=True)
        self._require_batched_outputs(known, data, weights, _finite(outputs, data))
        return outputs.ravel()

    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        outputs, gradients = self._differentiate(data, weights, None, None)
        return outputs.ravel(), gradients.reshape(-1, len(self.weights))

    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        return self._differentiate(data, weights, None, cotangents)[1][0, :, 0]

    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        """Use a few rows of the Jacobian at a time, since not every module has a forward mode."""
        products, width = [], self.signature.width
        for part in chunks(data.samples, width * self.weights.nbytes, self.max_memory, _CHUNK_BYTES):
            jacobian = self.jacobian(data.take(part), weights if weights.ndim == 1 else weights[part])[1]
            if directions.ndim == 2:
                products.append(inner_products(directions, jacobian))
            else:
                products.append(np.vecdot(directions[:, part].repeat(width, axis=1), jacobian))
        return np.hstack(products)

    def hessian_along(
        self, data: Data, weights: Array, directions: Array, cotangents: Array | None = None
    ) -> Array:
        slopes = self._differentiate(data, weights, directions, cotangents)[1]
        return slopes.reshape(len(slopes), slopes.shape[1] * slopes.shape[2], slopes.shape[3])

    @contextlib.contextmanager
    def _evaluating(self, known: Probe) -> Iterator[None]:
        with self.run.unless_one_is_open(), known.function.borrowed(self._overrides):
            yield

    def _sweep_bytes(self, known: Probe) -> int:
        """Estimate the working space of one backward pass for one sample."""
        return 3 * (self.function.weights.nbytes + known.tape_bytes)

    def _differentiate(
        self, data: Data, weights: Array, directions: Array | None, cotangents: Array | None
    ) -> tuple[Array, Array]:
        known, samples = self.probe(data), len(data.rows)
        width, count = known.signature.width, 1 if directions is None else len(directions)
        shape = (count, samples, width if cotangents is None else 1, len(self.weights))
        size = 8 * count * samples * shape[2] * len(self.weights)
        what = f"A result for {samples} samples, {width} outputs and {len(self.weights)} weights"
        self.require_room(size / 8, what)
        cotangents = np.eye(width)[None] if cotangents is None else cotangents.reshape(samples, 1, width)
        cotangents = np.broadcast_to(cotangents, (*shape[1:3], width))
        if directions is not None:
            directions = directions[:, None] if directions.ndim == 2 else directions
            directions = np.broadcast_to(directions, (count, samples, len(self.weights)))
        outputs, results = np.zeros((samples, width)), np.empty(shape)
        sweeps = min(self.max_memory - size, _CHUNK_BYTES) // self._sweep_bytes(known)
        slopes_loop = (
            None if directions is None else self._check_slopes(known, data, np.atleast_2d(weights)[0])
        )
        with (
            self._evaluating(known),
            Progress(results.size // len(self.weights), self.progress, "row") as bar,
        ):
            for d, n, c in _boxes(shape[:3], sweeps):
                arguments = (
                    self._tensor(weights if weights.ndim == 1 else weights[n]),
                    known.batch(data, n),
                    self._tensor(cotangents[n, c]),
                )
                if directions is None:
                    values, chunk = self._attempt(known, "gradients", arguments, samples)
                    outputs[n] = values.numpy(force=True)
                else:
                    chunk = self._attempt(
                        known, "slopes", (*arguments, self._tensor(directions[d, n])), samples, slopes_loop
                    )
                results[d, n, c] = chunk.numpy(force=True)
                bar.advance(chunk.numel() // len(self.weights))
        _finite(results.swapaxes(0, 1), data)
        _finite(outputs, data)
        if directions is None:
            self._require_batched_outputs(known, data, weights, outputs)
        return outputs, results

    def _attempt(
        self, known: Probe, task: str, arguments: Sequence[Any], samples: int, loop: Fallback | None = None
    ) -> Any:
        """Run `task` under ``vmap``, or in a loop if there is a reason to. The call has `samples` in all."""
        loop, failure = loop or self.probe.loop, None
        if loop is None:
            try:
                return getattr(Vectorised(known.one_sample), task)(*arguments)
            except VMAP_FAILURES as error:  # a fault that is not vmap's comes up again below
                if current_run().job_is_open:  # it came from a job, which the loop would pay for again
                    raise
                failure = error
        result = getattr(Looped(known.one_sample), task)(*arguments)
        if failure is not None:
            self.probe.loop_from_now(loop := looped_because(failure))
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
                    try_vmap=self.probe.loop is None,
                )
            self._checked_slopes[key] = loop
            self.fallbacks += [] if loop is None else [loop]
        return self._checked_slopes[key]

    def _batched_outputs(self, known: Probe, data: Data, weights: Array) -> Array:
        """Return the outputs ``(N, width)`` of a forward pass on the whole batch, as far as that fits."""
        outputs = np.empty((len(data.rows), known.signature.width))
        with self._evaluating(known), torch.no_grad():
            for group in self.probe.groups(known, data):
                batch = known.batch(data, group)
                rows = real_rows(known.function(self._tensor(weights), batch))
                outputs[group] = rows.reshape(len(batch), -1).numpy(force=True)
        return outputs

    def _require_batched_outputs(self, known: Probe, data: Data, weights: Array, by_sample: Array) -> None:
        """Refuse mixing that the probe cannot see: at other weights, or at the layers' real outputs."""
        if weights.ndim > 1:  # the samples that share the first weights can run together
            shared = (weights == weights[0]).all(axis=1)
            data, weights, by_sample = data.take(shared), weights[0], by_sample[shared]
        is_probed = not self.function.layers and np.array_equal(weights, self.function.weights)
        is_bare_layer = "" in self.function.layers and is_library(type(self.function.module).__module__)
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


def _boxes(shape: Sequence[int], sweeps: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cut directions, samples and outputs into boxes. Samples go first, as they share no forward pass."""
    directions, samples, outputs = shape
    output_step = max(1, min(outputs, sweeps))
    direction_step = max(1, min(directions, sweeps // output_step))
    for n in slices(samples, max(1, sweeps // (output_step * direction_step))):
        for d in slices(directions, direction_step):
            for c in slices(outputs, output_step):
                yield d, n, c


def _finite(by_sample: Array, data: Data) -> Array:
    is_finite = np.isfinite(by_sample).all(axis=tuple(range(1, by_sample.ndim)))
    if not is_finite.all():
        raise NotFiniteError(
            f"The module's output or its derivative is not finite at {data.name}[{is_finite.argmin()}]. "
            "Check that every step is defined there, and rescale the data."
        )
    return by_sample
