"""A circuit as a model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.engines.executors import run_on_executor
from pennylane_qntk.engines.run import Run
from pennylane_qntk.engines.shifts import coin_tosses
from pennylane_qntk.engines.shifts.noise_copies import copies_for, separate_noise
from pennylane_qntk.engines.task import NotFinite, Request, Task
from pennylane_qntk.inputs.binding import ArgumentNames, Call
from pennylane_qntk.inputs.data import ALL, NO_DATA, Data
from pennylane_qntk.inputs.weights import Block, WeightTree
from pennylane_qntk.models.measurement import NOISE_DRAWS, Measurement
from pennylane_qntk.models.model import Model, NotFiniteError, Quantity, Workload
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.progress import Progress

_REQUESTS = {"outputs": Request(), "gradients": Request(1), "hessian_along": Request(1, dual=True)}
_TOSSED_DRAWS, _TOSSED_SAMPLES = 256, 8


class CircuitModel(Model):
    """One `call` of the circuit that `readings` holds.

    If the readings' data varies, derivatives list each sample's features before the weights.
    """

    def __init__(self, readings: Readings, call: Call, arguments: Any = (), run: Run | None = None) -> None:
        options = readings.context.options
        super().__init__(call.data, call.weights, call.blocks, options, arguments, run or Run())
        self.readings, self.call = readings, call
        if readings.signature is not None:  # known under jit, where each lookup would count
            self.signature = readings.signature

    @property
    def tree(self) -> WeightTree:
        return self.call.tree

    @property
    def argument_names(self) -> ArgumentNames:  # type: ignore[override]
        return self.call.names

    @functools.cached_property
    def signature(self) -> Signature:
        return self.readings.signature or self.readings.read_first(self.call)

    def read(self) -> Readings:
        """Return the readings, after reading the first sample if they have none yet."""
        if self.readings.signature is None:
            self.readings.read_first(self.call)
        return self.readings

    @property
    def is_exact(self) -> bool:
        return bool(self.signature) and not self.readings.has_shots  # finding the signature reads the circuit

    @property
    def is_free(self) -> bool:
        return self.is_exact and self.readings.selection.candidate.name == "compiled"

    @property
    def is_random(self) -> bool:
        return self.read().is_random

    @property
    def uses_shifts(self) -> bool:
        return self.read().selection.candidate.uses_shifts

    @property
    def measurement_runs(self) -> int:
        """The number of Jacobians that `measure` costs. One shot shows no variance, and needs a second."""
        return 2 if self.readings.source.shots.total_shots == 1 else 1

    def workloads(self, data: Data, quantity: Quantity) -> list[Workload]:
        call = self.call._replace(data=data, weights=self.weights)
        if quantity != "jacobian":
            return [Workload(self.readings, call, _REQUESTS[quantity])]
        if self._runs_forward(data):
            return [Workload(self.readings, call, Request(dual=True), self._variables(data))]
        return [Workload(self.readings, call, Request(self.signature.width))]

    def outside_tensors(self, data: Data) -> list[Any]:
        return self.read().outside_tensors

    def default_draws(self, blocks: Sequence[Block], draws: int, seed: int) -> list[Array | None]:
        return [None] * len(blocks)

    def outputs(self, data: Data, weights: Array) -> Array:
        return self._evaluate(data, weights, outputs=True)[0].ravel()

    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        if self._runs_forward(data):
            values, units = self.outputs(data, weights), np.eye(self._variables(data))
            columns = self._evaluate(data, weights, units, outputs=True, beside=values.nbytes)[0]
            return values, np.ascontiguousarray(columns.reshape(len(units), -1).T)
        outputs, gradients = self._evaluate(data, weights, outputs=True, gradients=True)
        return outputs.ravel(), gradients.reshape(-1, gradients.shape[-1])

    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        return self._evaluate(data, weights, cotangents=cotangents, gradients=True)[1][0, :, 0]

    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        return self._evaluate(data, weights, directions, outputs=True)[0].reshape(len(directions), -1)

    def hessian_along(
        self, data: Data, weights: Array, directions: Array, cotangents: Array | None = None
    ) -> Array:
        slopes = self._evaluate(data, weights, directions, cotangents, gradients=True)[1]
        return slopes.reshape(len(slopes), slopes.shape[1] * slopes.shape[2], slopes.shape[3])

    def measure(self, data: Data, weights: Array, draws: int = NOISE_DRAWS) -> Measurement:
        """Return ``z`` and ``J``. Draws of their noise come from the counts of the same run."""
        if self.is_exact:
            return Measurement(*self.jacobian(data, weights), None, len(data.rows))
        if self.measurement_runs > 1:
            measured = super().measure(data, weights)
            self.require_one_draw("the second run that shots=1 needs")  # any sample may have shown it
            return measured
        copies = copies_for(draws)
        outputs, gradients = self._evaluate(data, weights, outputs=True, gradients=True, copies=copies)
        rows = outputs.reshape(copies, -1), gradients.reshape(copies, -1, gradients.shape[-1])
        return Measurement(*separate_noise(*rows), data.samples)

    def error_of_one_shot(self) -> float:
        local: dict[str, Any] = {"mitigation": None, "max_executions": None, "executor": None}
        options = dataclasses.replace(self.readings.context.options, seed=0, progress=False, **local)
        readings = Readings(self.readings.source, options, [coin_tosses.offer_coin_tosses])
        # The largest inputs usually give the largest derivatives of angles.
        data = self.data.take(np.argsort(np.linalg.norm(self.data.rows, axis=1))[-_TOSSED_SAMPLES:])
        tossed, copies = CircuitModel(readings, self.call), copies_for(_TOSSED_DRAWS)
        results = tossed._evaluate(data, self.weights, outputs=True, gradients=True, copies=copies)
        draws = separate_noise(*results)[2].jacobian_draws
        return float(np.sqrt(np.mean(draws**2, axis=0).max() * coin_tosses.SHOTS))

    def _variables(self, data: Data) -> int:
        return self.weights.shape[-1] + self.readings.data_varies * data.rows.shape[1]

    def _runs_forward(self, data: Data) -> bool:
        """Whether one sweep for each variable is cheaper than one for each output."""
        return self.signature.width > self._variables(data) and not self.uses_shifts and not self.is_random

    def _evaluate(
        self,
        data: Data,
        weights: Array,
        directions: Array | None = None,
        cotangents: Array | None = None,
        *,
        outputs: bool = False,
        gradients: bool = False,
        copies: int = 1,
        beside: int = 0,
    ) -> tuple[Array, Array]:
        """Allocate the results of a `Task`, and fill them.

        A Jacobian by forward sweeps holds `beside` bytes already, and wants the directions last in memory.
        """
        samples, width, variables = len(data.rows), self.signature.width, self._variables(data)
        count, passes = copies, gradients * (width if cotangents is None else 1)
        if directions is not None:
            count = len(directions)
            directions = np.ascontiguousarray(directions[:, None] if directions.ndim == 2 else directions)
        if cotangents is not None:
            cotangents = np.ascontiguousarray(cotangents).reshape(samples, width)
        size = beside + samples * 8 * count * (outputs * width + passes * variables)
        if size > self.max_memory:
            what = f"A result for {samples} samples, {width} outputs and {variables} weights"
            self.require_room(size / 8, what)
        shape = (samples, outputs * 1, width)
        # Writing across the directions is slower than transposing later, but needs no second copy.
        is_across = beside > 0 and 2 * size > self.max_memory
        values = np.moveaxis(np.empty((*shape, count)), -1, 0) if is_across else np.empty((count, *shape))
        slopes = np.empty((count, samples, passes, variables))
        rows = np.ascontiguousarray(weights if weights.ndim == 2 else weights[None])
        results = values if outputs else None, slopes if gradients else None
        task = Task(data.rows, rows, directions, cotangents, *results, copies)
        if count:
            with self.run.unless_one_is_open(), Progress(count * samples, self.progress) as progress:
                self._fill(task, data, size, progress)
        return values, slopes

    def _fill(self, task: Task, data: Data, size: int, progress: Progress) -> None:
        """Send each group of samples to the engine that has its program. The results take `size` bytes."""
        readings, order = self.readings, (task.gradients is not None) + (task.directions is not None)
        free_bytes, most = self.max_memory - size, self.max_memory // 4 * len(data.rows) // max(size, 1)
        for engine, chosen in readings.groups(self.call, data, task.weights, order, most):
            if task.directions is not None:
                self.require_one_draw("second derivatives or products with the kernel")
            part = task if chosen is ALL else task.part(ALL, chosen)
            try:
                if readings.context.options.executor is None:
                    engine.evaluate(part, free_bytes, progress)
                else:
                    run_on_executor(engine, part, readings.selection, free_bytes, progress)
            except NotFinite as error:
                raise _not_finite(data, int(np.arange(data.samples)[chosen][error.args[0]])) from None
            except Unsupported as error:
                if engine.is_remote:  # the next engine would pay for the earlier groups again
                    raise ValueError(f"The circuit cannot be differentiated: {error}.") from error
                readings.turn_down(str(error), data.samples)
                return self._fill(task, data, size, progress)
            if chosen is not ALL:
                for whole, filled in zip(task.results, part.results, strict=True):
                    if whole is not None:
                        whole[:, chosen] = filled


def _not_finite(data: Data, sample: int) -> NotFiniteError:
    where = "" if data is NO_DATA else f"{data.name}[{sample}] = {data.sample(data.rows[sample])} and "
    return NotFiniteError(
        f"The circuit's output or its derivative is not finite at {where}these weights. Check that the "
        "pre-processing is defined there (arccos beyond 1, log or sqrt at 0, normalising a zero vector), "
        "also in a branch that `where` drops, and rescale it. Merged Rot gates (qp.compile) and decomposed "
        "states also lack a derivative at special weights, such as zeros: drop that transform, or move the "
        "weights slightly."
    )
