"""A circuit as a model: outputs and derivatives for any batch."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.circuits.arguments import NO_DATA, Call, Data
from pennylane_qntk.circuits.program import Signature
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.base import NotFinite, Request
from pennylane_qntk.engines.choice import Choice
from pennylane_qntk.engines.distribution import run_on_executor
from pennylane_qntk.engines.evaluation import Job
from pennylane_qntk.engines.memory import require
from pennylane_qntk.engines.readings import ALL, Group, Readings
from pennylane_qntk.engines.sampling.copies import copies_for, separate_noise
from pennylane_qntk.engines.seam import ShotNoise, from_two_runs
from pennylane_qntk.engines.session import Ledger, shared_run
from pennylane_qntk.engines.workers import Progress


class NotFiniteError(ValueError):
    """An output or a derivative is NaN or infinite."""


class CircuitModel:
    """Keeps every trace it makes, so the circuit's Python code and constants are fixed for its lifetime.

    `weights` is ``(P,)``, or ``(N, P)`` for each sample's own. The ``V`` variables are the weights, after a
    sample's features if `data_varies`. Each sample has ``signature.width`` real outputs, ``M`` in all.
    """

    def __init__(
        self,
        source: Source,
        call: Call,
        choice: Choice,
        max_memory: int,
        progress: bool | None,
        data_varies: bool = False,
    ) -> None:
        self.source, self.call, self.data_varies = source, call, data_varies
        self.max_memory, self.progress = max_memory, progress
        self.readings = Readings(source, choice, data_varies)

    @property
    def choice(self) -> Choice:
        return self.readings.choice

    @property
    def redraws(self) -> bool:
        """Whether the circuit is random, so that only the results of one evaluation belong together."""
        return self.readings.redraws

    def refuse_second_draw(self, job: str) -> None:
        """Raise if the circuit is random, since `job` would combine results of different draws."""
        if self.redraws:
            raise ValueError(
                f"The circuit is random, and {job} would mix different draws of it. Draw the random numbers "
                "outside the circuit and pass them as columns of the data, or give the template a seed."
            )

    @property
    def is_exact(self) -> bool:
        return not self.readings.has_shots

    @property
    def measurement_runs(self) -> int:
        """One shot shows no variance, so it takes a second run."""
        return 2 if self.source.shots.total_shots == 1 else 1

    def without_progress(self) -> "CircuitModel":
        """Return a model that shares this one's traces, for a caller that shows its own bar."""
        quiet = copy.copy(self)
        quiet.progress = False
        return quiet

    def signature(self, data: Data, weights: Array) -> Signature:
        """Describe one sample's output."""
        return self.readings.signature or self.readings.first_signature(self.call, data, weights)

    def outputs(self, data: Data, weights: Array) -> Array:
        """Return ``z``, shape ``(M,)``."""
        return self._evaluate(data, weights, outputs=True)[0].ravel()

    def jacobian(self, data: Data, weights: Array) -> tuple[Array, Array]:
        """Return ``z`` and ``J``, shapes ``(M,)`` and ``(M, V)``."""
        if self._runs_forward(data, weights):
            values, units = self.outputs(data, weights), np.eye(self._variables(data, weights))
            columns = self._evaluate(
                data, weights, units, outputs=True, beside=values.nbytes, transposes=True
            )[0]
            return values, np.ascontiguousarray(columns.reshape(len(units), -1).T)
        outputs, gradients = self._evaluate(data, weights, outputs=True, gradients=True)
        return outputs.ravel(), gradients.reshape(-1, gradients.shape[-1])

    def noisy_jacobian(self, data: Data, weights: Array, draws: int) -> tuple[Array, Array, ShotNoise]:
        """Return ``z``, ``J``, and `draws` draws of their shot noise."""
        if self.measurement_runs > 1:
            measured = from_two_runs(self, data, weights)
            self.refuse_second_draw("the second run that shots=1 needs")
            return measured
        copies = copies_for(draws)
        outputs, gradients = self._evaluate(data, weights, outputs=True, gradients=True, copies=copies)
        return separate_noise(outputs.reshape(copies, -1), gradients.reshape(copies, -1, gradients.shape[-1]))

    def require_budget(self, needs: Sequence[tuple[Data, int, int]], weights: Array) -> None:
        """Refuse a run that would exceed its budget. A need is (data, order of derivative, times)."""
        self.signature(needs[0][0], weights)
        if self.is_exact:
            return
        total, calibration, is_remote = 0, 0, False
        for data, order, times in needs:
            for evaluator, chosen in self.groups(data, weights, order):
                cost = evaluator.cost(Request(min(order, 1), order > 1))
                total += times * cost.shots * len(data.rows[chosen])
                calibration, is_remote = max(calibration, cost.calibration_shots), evaluator.engine.is_remote
        self.choice.session.require_budget(total + calibration, is_remote)

    def gradients(self, data: Data, weights: Array, cotangents: Array) -> Array:
        """Return the gradient of each sample's outputs weighted by `cotangents`, shape ``(N, V)``."""
        return self._evaluate(data, weights, cotangents=cotangents, gradients=True)[1][0, :, 0]

    def tangents(self, data: Data, weights: Array, directions: Array) -> Array:
        """Return ``J v``, shape ``(D, M)``. `directions` is ``(D, V)`` or ``(D, N, V)``."""
        return self._evaluate(data, weights, directions, outputs=True)[0].reshape(len(directions), -1)

    def hessian_along(
        self, data: Data, weights: Array, directions: Array, cotangents: Array | None = None
    ) -> Array:
        """Return ``H[v]``, shape ``(D, M, V)``, or its sum with `cotangents`, ``(D, N, V)``."""
        found = self._evaluate(data, weights, directions, cotangents, gradients=True)[1]
        return found.reshape(len(found), found.shape[1] * found.shape[2], found.shape[3])

    def request(self, data: Data, weights: Array) -> tuple[Request, int]:
        """Return what `jacobian` asks of the engine, and how many times for each sample."""
        if self._runs_forward(data, weights):
            return Request(0, True), self._variables(data, weights)
        return Request(self.signature(data, weights).width, False), 1

    def groups(self, data: Data, weights: Array, order: int) -> Iterator[Group]:
        """Split the samples by the program that holds for them."""
        return self.readings.groups(self.call, data, weights, order)

    def _variables(self, data: Data, weights: Array) -> int:
        return weights.shape[-1] + self.data_varies * data.rows.shape[1]

    def _runs_forward(self, data: Data, weights: Array) -> bool:
        """Whether one sweep for each variable is cheaper than one for each output."""
        return (
            self.signature(data, weights).width > self._variables(data, weights)
            and not self.choice.uses_shifts
            and not self.redraws
        )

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
        transposes: bool = False,
    ) -> tuple[Array, Array]:
        """The caller holds `beside` bytes already. If it `transposes`, it wants the directions last."""
        samples, width, variables = (
            len(data.rows),
            self.signature(data, weights).width,
            self._variables(data, weights),
        )
        count, passes = copies, gradients * (width if cotangents is None else 1)
        if directions is not None:
            count = len(directions)
            directions = np.ascontiguousarray(directions[:, None] if directions.ndim == 2 else directions)
        if cotangents is not None:
            cotangents = np.ascontiguousarray(cotangents).reshape(samples, width)
        sample_bytes = 8 * count * (outputs * width + passes * variables)
        size = beside + samples * sample_bytes
        if size > self.max_memory:
            what = f"A result for {samples} samples, {width} outputs and {variables} weights"
            require(size, self.max_memory, what, "Pass fewer samples")
        shape = (samples, outputs * 1, width)
        # Writing across the directions is slower than transposing later, but needs no second copy.
        is_across = transposes and 2 * size > self.max_memory
        results = (
            np.moveaxis(np.empty((*shape, count)), -1, 0) if is_across else np.empty((count, *shape)),
            np.empty((count, samples, passes, variables)),
        )
        rows = np.ascontiguousarray(weights if weights.ndim == 2 else weights[None])
        job = Job(
            data.rows,
            rows,
            directions,
            cotangents,
            results[0] if outputs else None,
            results[1] if gradients else None,
            copies,
        )
        if not count:
            return results
        with Progress(count * samples, self.progress) as progress:
            order, most = gradients + (directions is not None), self.max_memory // 4 // max(sample_bytes, 1)
            for evaluator, chosen in self.readings.groups(self.call, data, weights, order, most):
                if directions is not None:
                    self.refuse_second_draw("second derivatives or products with the kernel")
                part = job if chosen is ALL else job.part(ALL, chosen)
                try:
                    if self.readings.choice.session.options.executor is None:
                        evaluator.run(part, self.max_memory - size, progress)
                    else:
                        run_on_executor(
                            evaluator, part, self.source, self.choice, self.max_memory - size, progress
                        )
                except NotFinite as error:
                    raise _not_finite(data, int(np.arange(samples)[chosen][error.args[0]])) from None
                for whole, own in zip(results, part.results, strict=True) if chosen is not ALL else ():
                    if own is not None:
                        whole[:, chosen] = own
        return results


def one_run(model: object) -> AbstractContextManager[Ledger]:
    """Mark a run of a circuit, or of all the circuits inside any other model. Runs of one model may nest."""
    return model.readings.choice.session if isinstance(model, CircuitModel) else shared_run()


def _not_finite(data: Data, sample: int) -> NotFiniteError:
    where = "" if data is NO_DATA else f"{data.name}[{sample}] = {data.sample(data.rows[sample])} and "
    return NotFiniteError(
        f"The circuit's output or its derivative is not finite at {where}these weights. Check that the "
        "pre-processing is defined there (arccos beyond 1, log or sqrt at 0, normalising a zero vector), "
        "also in a branch that `where` drops, and rescale it. Merged Rot gates (qp.compile) and decomposed "
        "states also lack a derivative at special weights, such as zeros: drop that transform, or move the "
        "weights slightly."
    )
