"""The one kind of object that every verb works on, whether the user passed a QNode or a torch module."""

import abc
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.engine import Engine
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.run import Run
from pennylane_qntk.engines.shifts.noise_copies import ShotNoise, copies_for
from pennylane_qntk.engines.task import Cost, Request
from pennylane_qntk.inputs.binding import ArgumentNames, Call
from pennylane_qntk.inputs.data import Data, promoted, read_data
from pennylane_qntk.inputs.weights import Block, WeightTree, requiring_gradients
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.models.measurement import NOISE_DRAWS, Measurement
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.support.arrays import Array, converter_like, library_of
from pennylane_qntk.support.fallbacks import Fallback
from pennylane_qntk.support.memory import chunks, require

Quantity = Literal["outputs", "gradients", "jacobian", "hessian_along"]
_SINGLE_PRECISION = 1e-5


class NotFiniteError(ValueError):
    """An output or a derivative is NaN or infinite."""


class Workload(NamedTuple):
    """One `request` to a circuit's engines, made `repeats` times for each sample of the `call`."""

    readings: Readings
    call: Call
    request: Request
    repeats: int = 1

    def shares(self) -> Iterator[tuple[Engine, int]]:
        """Yield each engine that takes part, with the number of samples that it runs."""
        data = self.call.data
        for engine, chosen in self.readings.groups(self.call, data, self.call.weights, self.request.order):
            yield engine, self.repeats * len(data.rows[chosen])

    def cost(self) -> Cost:
        limit = self.readings.context.options.memory_limit()
        return sum((engine.cost(self.request, samples, limit) for engine, samples in self.shares()), Cost())


class Model(abc.ABC):
    """A function from a batch of ``N`` samples and ``P`` flat weights to ``M`` real outputs in all.

    Methods take `weights` of shape ``(P,)``, or ``(N, P)`` for a row for each sample. A subclass implements
    the abstract members, and overrides the defaults below that do not hold for it.

    Attributes:
        data: The batch that the user passed, and `weights` the weights.
        arguments: All that was passed, as it was passed.
        originals: The user's own arrays of weights. `convert` moves a result to their library.
        run: The `Run` that pays for evaluations, unless another is open.
        argument_names: For a model that takes its weights as arguments, their names.
        fallbacks: Why the model's own code, apart from its circuits, takes a slower path.
        error_of_one_shot: If not None, gives the largest error of a Jacobian entry at one shot a circuit.
    """

    argument_names: ArgumentNames | None = None
    fallbacks: Sequence[Fallback] = ()
    error_of_one_shot: Callable[[], float] | None = None

    def __init__(
        self, data: Data, weights: Array, blocks: Sequence[Block], options: Options, arguments: Any, run: Run
    ) -> None:
        self.data, self.weights, self.arguments, self.run = data, weights, arguments, run
        self.max_memory, self.progress = options.memory_limit(), options.progress
        self.originals = [block.original for block in blocks]
        self.convert = converter_like(self.originals)

    # What the model is. Finding out reads its circuits, but runs none.

    @property
    @abc.abstractmethod
    def tree(self) -> WeightTree:
        """The form of the weights, with a block for each array."""

    @property
    @abc.abstractmethod
    def signature(self) -> Signature:
        """One sample's output."""

    @property
    @abc.abstractmethod
    def is_exact(self) -> bool:
        """Whether results are free of shot noise."""

    @property
    @abc.abstractmethod
    def is_free(self) -> bool:
        """Whether results are exact and no device runs, so that a wasted evaluation costs only time."""

    @property
    def is_random(self) -> bool:
        """Whether the circuit draws random numbers, so that two evaluations do not belong together."""
        return False

    @property
    def uses_shifts(self) -> bool:
        """Whether a whole Jacobian or Hessian costs no more than one product with it."""
        return False

    @property
    def measurement_runs(self) -> int:
        """The number of Jacobians that `measure` costs. Without counts, shot noise takes a second one."""
        return 1 if self.is_exact else 2

    @abc.abstractmethod
    def workloads(self, data: Data, quantity: Quantity) -> list[Workload]:
        """Return what the method named by `quantity` asks of the engines."""

    @abc.abstractmethod
    def outside_tensors(self, data: Data) -> list[Any]:
        """Return the tensors that require a gradient and reach the outputs by no argument or parameter."""

    @abc.abstractmethod
    def default_draws(self, blocks: Sequence[Block], draws: int, seed: int) -> list[Array | None]:
        """Return initial values ``(draws, size)`` for each block, or None for uniform angles."""

    def default_seed(self) -> int | None:
        """Return the seed of initial values if the user gives none, or None for fresh ones."""
        return None

    def working_bytes(self, data: Data) -> int:
        """Estimate the space that a Jacobian needs beside that of the engines."""
        return 0

    # Evaluations.

    @abc.abstractmethod
    def outputs(self, data: Data, weights: Array) -> Array:
        """Return ``z``, shape ``(M,)``."""

    @abc.abstractmethod
    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        """Return ``z`` and ``J``, shapes ``(M,)`` and ``(M, P)``."""

    @abc.abstractmethod
    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        """Return the gradient of each sample's outputs weighted by `cotangents`, shape ``(N, P)``."""

    @abc.abstractmethod
    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        """Return ``J v``, shape ``(D, M)``. `directions` is ``(D, P)``, or ``(D, N, P)`` by sample."""

    @abc.abstractmethod
    def hessian_along(
        self, data: Data, weights: Array, directions: Array, cotangents: Array | None = None
    ) -> Array:
        """Return ``H[v]``, shape ``(D, M, P)``, or each sample's sum with `cotangents`, ``(D, N, P)``."""

    def measure(self, data: Data, weights: Array, draws: int = NOISE_DRAWS) -> Measurement:
        """Return ``z`` and ``J`` with up to `draws` draws of their shot noise.

        By default a second run gives one draw. It is not averaged in, so that training has the noise of the
        shots that were asked for.
        """
        first, noise = self.jacobian(data, weights), None
        if not self.is_exact:
            errors = self.jacobian(data, weights)
            for error, value in zip(errors, first, strict=True):
                error -= value
                error /= 2**0.5
            noise = ShotNoise(errors[0][None], errors[1][None], np.ones(1))
        return Measurement(*first, noise, data.samples)

    # The rest is the same for every model.

    def measure_outputs(self, data: Data, weights: Array) -> Measurement:
        """Measure the outputs alone, with a Jacobian of no columns. With shots it runs the model twice."""
        outputs, noise = self.outputs(data, weights), None
        if not self.is_exact:
            error = (self.outputs(data, weights) - outputs)[None] / 2**0.5
            noise = ShotNoise(error, np.empty((*error.shape, 0)), np.ones(1))
        return Measurement(outputs, np.empty((len(outputs), 0)), noise, data.samples)

    def jacobians_held(self, draws: int = NOISE_DRAWS) -> int:
        """Count the arrays as large as the Jacobian that `measure` holds."""
        if self.is_exact:
            return 1
        return self.measurement_runs if self.measurement_runs > 1 else 1 + copies_for(draws)

    def total_gradient(self, data: Data, cotangents: Array, directions: Array | None = None) -> Array:
        """Return ``c J``, shape ``(P,)``, or ``c H[v]`` for each of `directions`, in bounded memory."""
        cotangents = cotangents.reshape(data.samples, -1)
        total = np.zeros((self.weights if directions is None else directions).shape)
        for part in chunks(data.samples, total.nbytes, self.max_memory):
            batch, factors = data.take(part), cotangents[part]
            if directions is None:
                total += self.gradients(batch, self.weights, factors).sum(0)
            else:
                total += self.hessian_along(batch, self.weights, directions, factors).sum(1)
        return total

    def at(self, weights: Array) -> Self:
        """Return the same model with other `weights`."""
        moved = copy.copy(self)
        moved.weights = weights
        return moved

    def layout(self, data: Data) -> Layout:
        signature = self.signature
        return Layout((len(data.rows), *signature.shape), signature.is_complex)

    def tracks_gradients(self, *more: Any) -> bool:
        """Whether results are tensors that depend on one, perhaps in `more`, that requires a gradient."""
        libraries = [library for library in map(library_of, self.originals) if library != "numpy"]
        if libraries[:1] != ["torch"] or not sys.modules["torch"].is_grad_enabled():
            return False
        is_passed = any(map(requiring_gradients, (self.originals, self.arguments, more)))
        return is_passed or bool(self.outside_tensors(self.data))

    def read_batch(self, value: Any, name: str) -> Data:
        """Check a further batch, whose samples must be like those of `data`."""
        return read_data(value, name, like=self.data)

    def joined_with(self, other: Data) -> Data:
        """Return one batch with the samples of `data` and then those of `other`."""
        first, second = promoted(self.data, other)
        for given, common in (self.data, first), (other, second):
            if given.type.dtype != common.type.dtype and not self._treats_alike(given, common):
                raise ValueError(
                    f"{self.data.name} has dtype {self.data.type.dtype} and {other.name} has "
                    f"{other.type.dtype}, and the model may treat those differently. Give both the "
                    "same dtype."
                )
        return first._replace(rows=np.concatenate([first.rows, second.rows]), row_index=None)

    def _treats_alike(self, one: Data, other: Data) -> bool:
        """Whether the same samples in two dtypes are known to give the same outputs."""
        if not self.is_exact:
            return False
        outputs, others = (self.outputs(data, self.weights) for data in (one, other))
        return bool(abs(outputs - others).max() <= _SINGLE_PRECISION * abs(outputs).max())

    def cost(self, data: Data, quantity: Quantity = "jacobian") -> Cost:
        """Return the price of the method named by `quantity`, without the memory of its result."""
        with self.run.unless_one_is_open():  # so that a calibration counts once
            cost = sum((workload.cost() for workload in self.workloads(data, quantity)), Cost())
        return cost._replace(memory=cost.memory + self.working_bytes(data))

    def require_budget(self, *needs: tuple[Data | None, Quantity, int]) -> None:
        """Refuse a run before its first job, if it cannot afford each quantity so many times."""
        if self.is_exact:
            return
        total, payers = Cost(), []
        for data, quantity, times in needs:
            if data is None or not times:
                continue
            for workload in self.workloads(data, quantity):
                for engine, samples in workload.shares():
                    total += engine.sample_cost(workload.request, samples).times(times * samples)
                    if not engine.is_exact:
                        payers.append((workload.readings.context, engine.is_remote))
        for context, is_remote in payers:
            context.require_budget(total.shots + total.calibration_shots, is_remote)

    def require_room(self, numbers: float, what: str, fix: str = "Pass fewer samples") -> None:
        """Refuse to allocate this many real numbers if they do not fit in ``max_memory``."""
        require(int(8 * numbers), self.max_memory, what, fix)

    def require_error_bars(self) -> None:
        """Refuse ``errors=True`` if `measure` cannot give many draws of the noise."""
        if self.measurement_runs > 1:
            raise ValueError(
                "errors=True cannot estimate a spread from shots=1, and takes a QNode, not a module with "
                "shots. Use more shots, or repeat the call to see its spread."
            )

    def require_one_draw(self, purpose: str) -> None:
        """Refuse a `purpose` that combines two evaluations, if the model is random."""
        if self.is_random:
            raise ValueError(
                f"The circuit is random, and {purpose} would mix different draws of it. Draw the random "
                "numbers outside the circuit and pass them as columns of the data, or give the template "
                "a seed."
            )
