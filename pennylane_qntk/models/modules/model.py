"""A torch module as a model: outputs and derivatives for each sample of a batch."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.run import Run, paying_for_layers
from pennylane_qntk.inputs.binding import AUTO
from pennylane_qntk.inputs.data import Data, read_data
from pennylane_qntk.inputs.weights import Block, WeightTree
from pennylane_qntk.models.model import Model, NotFiniteError, Quantity, Workload
from pennylane_qntk.models.modules.derivatives import Looped, Vectorised, check_slopes, generic
from pennylane_qntk.models.modules.functional import Functional
from pennylane_qntk.models.modules.inner_layers import InnerLayers
from pennylane_qntk.models.modules.layer_gates import LayerCall
from pennylane_qntk.models.modules.probe import (
    MIXES,
    ModuleSetup,
    Prober,
    few_samples,
    real_rows,
    same_outputs,
)
from pennylane_qntk.models.modules.resetting import redraw
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.support.checks import LARGEST_SEED
from pennylane_qntk.support.fallbacks import Fallback, is_library
from pennylane_qntk.support.memory import chunks, slices
from pennylane_qntk.support.progress import Progress

# Larger chunks are no faster.
_CHUNK_BYTES = 1 << 27
# A loop over this many samples earns a warning.
_MANY_SAMPLES = 100


class ModuleBuilder:
    """Makes the model for each call of a module.

    With `evaluation` it runs as after ``eval()``. With `with_frozen`, frozen parameters count as weights.
    """

    signature = inspect.signature(lambda X, /, *args, **kwargs: None)

    def __init__(
        self, module: Any, options: Options, evaluation: bool = False, with_frozen: bool = False
    ) -> None:
        for name, default in (("inputs", AUTO), ("argnums", None), ("amplitudes", None)):
            if getattr(options, name) != default:
                raise ValueError(
                    f"{name}={getattr(options, name)!r} is for QNodes. A module takes the data first, and "
                    "trains the parameters that have requires_grad=True."
                )
        self.function = module.forward
        self._module, self._options, self._mode = module, options, (evaluation, with_frozen)
        self._circuits: dict[str, Any] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "ModuleModel":
        if not args:
            raise TypeError("Pass the batch of data as the first argument, by position.")
        function = Functional(self._module, args[1:], kwargs, *self._mode)
        inner = InnerLayers(function.layers, self._options, self._circuits)
        return ModuleModel(function, inner, read_data(args[0], "X"), self._options, (args, kwargs))


class ModuleModel(Model):
    """A module on the batch `data`. It leaves the module exactly as it found it."""

    def __init__(
        self, function: Functional, inner: InnerLayers, data: Data, options: Options, arguments: Any
    ) -> None:
        super().__init__(data, function.weights, function.blocks, options, arguments, Run())
        self.function, self._inner, self._overrides = function, inner, inner.on_engines()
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
        # Finding the signature reads the layers.
        return bool(self.signature) and all(model.is_exact for model in self._inner.models.values())

    @property
    def is_free(self) -> bool:
        return self.is_exact and all(model.is_free for model in self._inner.models.values())

    def read_batch(self, value: Any, name: str) -> Data:
        self.probe(data := super().read_batch(value, name))  # before anything takes a part of it
        return data

    def layer_calls(self, data: Data) -> list[LayerCall]:
        """Return each call of a quantum layer for this batch. Later layers see stand-in values."""
        calls: list[LayerCall] = []
        setup = self.probe(data)
        with setup.function.borrowed(self._inner.stand_ins(calls, read=True)):
            setup.function(self._tensor(self.function.weights).requires_grad_(), setup.batch(data))
        return calls

    def workloads(self, data: Data, quantity: Quantity) -> list[Workload]:
        """List a forward pass for each call of a layer, and the backward passes that `quantity` needs."""
        workloads = []
        for call in self.layer_calls(data):
            of_layer = functools.partial(call.model.workloads, call.model.data)
            workloads += of_layer("outputs")
            if call.varies and quantity != "outputs":
                # A Jacobian takes one for each output of the module or of the layer, whichever are fewer.
                width = min(self.signature.width, call.model.signature.width) if quantity == "jacobian" else 1
                workloads += [each._replace(repeats=width) for each in of_layer("gradients")]
            if call.varies and quantity == "hessian_along":
                workloads += of_layer(quantity)
        return workloads

    def outside_tensors(self, data: Data) -> list[Any]:
        return self.probe(data).outside_tensors

    def default_draws(self, blocks: Sequence[Block], draws: int, seed: int) -> list[Array | None]:
        return [*redraw(self.function, blocks, draws, seed)] if blocks else []

    def default_seed(self) -> int:
        return int(torch.randint(LARGEST_SEED, ()))

    def working_bytes(self, data: Data) -> int:
        setup = self.probe(data)
        sweep, rows = self._sweep_bytes(setup), data.samples * setup.signature.width
        return max(sweep, min(rows * sweep, self.max_memory, _CHUNK_BYTES))

    def outputs(self, data: Data, weights: Array) -> Array:
        return _finite(self._batched_outputs(self.probe(data), data, weights), data).ravel()

    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        outputs, gradients = self._differentiate(data, weights, None, None)
        return outputs.ravel(), gradients.reshape(-1, len(self.weights))

    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        return self._differentiate(data, weights, None, cotangents)[1][0, :, 0]

    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        """Return ``J v`` from a few rows of ``J`` at a time, since not every module has a forward mode."""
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
    def _evaluating(self, setup: ModuleSetup) -> Iterator[None]:
        with self.run.unless_one_is_open(), paying_for_layers(), setup.function.borrowed(self._overrides):
            yield

    def _sweep_bytes(self, setup: ModuleSetup) -> int:
        """Estimate the working space of one backward pass for one sample."""
        return 3 * (self.function.weights.nbytes + setup.tape_bytes)

    def _differentiate(
        self, data: Data, weights: Array, directions: Array | None, cotangents: Array | None
    ) -> tuple[Array, Array]:
        """Return the outputs ``(N, width)``, and the gradients or their slopes, ``(D, N, C, P)``."""
        setup, samples, columns = self.probe(data), data.samples, len(self.weights)
        width, count = setup.signature.width, 1 if directions is None else len(directions)
        shape = (count, samples, width if cotangents is None else 1, columns)
        what = f"A result for {samples} samples, {width} outputs and {columns} weights"
        self.require_room(math.prod(shape), what)
        cotangents = np.eye(width)[None] if cotangents is None else cotangents.reshape(samples, 1, width)
        cotangents, loop = np.broadcast_to(cotangents, (*shape[1:3], width)), None
        if directions is not None:
            directions = directions[:, None] if directions.ndim == 2 else directions
            directions = np.broadcast_to(directions, (count, samples, columns))
            loop = self._check_slopes(setup, data, np.atleast_2d(weights)[0])
        outputs, results = np.zeros((samples, width)), np.empty(shape)
        sweeps = min(self.max_memory - results.nbytes, _CHUNK_BYTES) // self._sweep_bytes(setup)
        with self._evaluating(setup), Progress(results.size // columns, self.progress, "row") as bar:
            for n, d, c in _boxes(shape[:3], sweeps):
                point = self._tensor(weights if weights.ndim == 1 else weights[n])
                arguments = [point, setup.batch(data, n), self._tensor(cotangents[n, c])]
                if directions is None:
                    values, chunk = self._evaluate(setup, "gradients", arguments, samples)
                    outputs[n] = values.numpy(force=True)
                else:
                    arguments.append(self._tensor(directions[d, n]))
                    chunk = self._evaluate(setup, "slopes", arguments, samples, loop)
                results[d, n, c] = chunk.numpy(force=True)
                bar.advance(chunk.numel() // columns)
        _finite(results.swapaxes(0, 1), data)
        _finite(outputs, data)
        if directions is None:
            self._refuse_mixing(setup, data, weights, outputs)
        return outputs, results

    def _evaluate(
        self, setup: ModuleSetup, task: str, arguments: Any, samples: int, loop: Fallback | None = None
    ) -> Any:
        """Run `task` under ``vmap``, or in a loop if there is a reason to. The call has `samples` in all."""
        vectorised = functools.partial(getattr(Vectorised(setup.one_sample), task), *arguments)
        looped = functools.partial(getattr(Looped(setup.one_sample), task), *arguments)
        result = looped() if loop else self.probe.vmap_or_loop(vectorised, looped)
        if (loop := loop or self.probe.loop) and samples >= _MANY_SAMPLES:
            loop.warn("It is much faster if that step works under torch.vmap, as torch.where does for an if.")
        return result

    def _check_slopes(self, setup: ModuleSetup, data: Data, weights: Array) -> Fallback | None:
        """Refuse wrong second derivatives, and return the reason to find them in a loop, if there is one."""
        key = setup.function.is_widened, setup.dtype
        if key not in self._checked_slopes:
            with setup.function.borrowed(self._inner.stand_ins()):
                arguments = setup.one_sample, self._tensor(weights), setup.batch(few_samples(data))
                loop = check_slopes(*arguments, setup.signature.width, setup.tolerances, not self.probe.loop)
            self._checked_slopes[key] = loop
            self.fallbacks += [] if loop is None else [loop]
        return self._checked_slopes[key]

    def _batched_outputs(self, setup: ModuleSetup, data: Data, weights: Array) -> Array:
        """Return the outputs ``(N, width)`` of a forward pass on the whole batch, as far as that fits."""
        outputs = np.empty((data.samples, setup.signature.width))
        with self._evaluating(setup), torch.no_grad():
            if weights.ndim > 1:
                self._fill_by_shared_weights(outputs, setup, data, weights)
            for group in self.probe.groups(setup, data) if weights.ndim == 1 else ():
                batch = setup.batch(data, group)
                rows = real_rows(setup.function(self._tensor(weights), batch))
                outputs[group] = rows.reshape(len(batch), -1).numpy(force=True)
        return outputs

    def _fill_by_shared_weights(self, outputs: Array, setup: ModuleSetup, data: Data, weights: Array) -> None:
        """Run neighbours with the same row of `weights` as one batch, and all those batches side by side."""
        changes = np.flatnonzero((weights[1:] != weights[:-1]).any(axis=1)) + 1
        size = int(np.gcd.reduce([data.samples, *changes]))

        def forward(weights: Any, batch: Any) -> Any:
            return real_rows(setup.function(weights, batch))

        for part in chunks(
            data.samples // size, size * setup.forward_bytes + weights[0].nbytes, self.max_memory
        ):
            samples = slice(part.start * size, part.stop * size)
            points = (
                self._tensor(weights[samples][::size]),
                setup.batch(data, samples).unflatten(0, (-1, size)),
            )
            rows = self.probe.vmap_or_loop(
                functools.partial(torch.vmap(forward), *points), functools.partial(_each, forward, *points)
            )
            outputs[samples] = rows.reshape(-1, outputs.shape[1]).numpy(force=True)

    def _refuse_mixing(self, setup: ModuleSetup, data: Data, weights: Array, by_sample: Array) -> None:
        """Refuse mixing that the probe cannot see: at other weights, or at the layers' real outputs."""
        is_probed = not self.function.layers and np.array_equal(weights, self.function.weights)
        is_bare_layer = "" in self.function.layers and is_library(type(self.function.module).__module__)
        if is_probed or is_bare_layer or len(data.rows) == 1 or not self.is_free:
            return
        alone, together = map(torch.from_numpy, (by_sample, self._batched_outputs(setup, data, weights)))
        if same_outputs(alone, together, setup.tolerances.gradients):
            return
        # Huge weights, as in a run that diverges, amplify rounding just as they amplify a nudge.
        nudged = weights * (1 + setup.tolerances.nudge * generic(weights.shape[-1:], "cpu").numpy())
        rounding = (together - torch.from_numpy(self._batched_outputs(setup, data, nudged))).abs().max()
        if not same_outputs(alone, together, setup.tolerances.gradients, rounding):
            raise ValueError(MIXES)

    def _tensor(self, array: Array) -> Any:
        return torch.tensor(np.ascontiguousarray(array), device=self.function.device)


def _each(function: Callable[..., Any], *stacks: Any) -> Any:
    return torch.stack([*map(function, *stacks)])


def _boxes(shape: Sequence[int], sweeps: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield slices of samples, directions and outputs, which together take at most `sweeps` passes."""
    directions, samples, outputs = shape
    # Samples are cut first, as they share no forward pass.
    output_step = max(1, min(outputs, sweeps))
    direction_step = max(1, min(directions, sweeps // output_step))
    sample_parts = slices(samples, sweeps // (output_step * direction_step))
    return itertools.product(sample_parts, slices(directions, direction_step), slices(outputs, output_step))


def _finite(by_sample: Array, data: Data) -> Array:
    """Return `by_sample`, or raise and name the first sample at which it is not finite."""
    is_finite = np.isfinite(by_sample).all(axis=tuple(range(1, by_sample.ndim)))
    if not is_finite.all():
        raise NotFiniteError(
            f"The module's output or its derivative is not finite at {data.name}[{is_finite.argmin()}]. "
            "Check that every step is defined there, and rescale the data."
        )
    return by_sample
