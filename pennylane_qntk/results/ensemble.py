"""Statistics of a model over its initialisations."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pennylane_qntk.engines.run import Run
from pennylane_qntk.inputs.data import require_same_index
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.weight_batches import WeightBatches
from pennylane_qntk.results.ensemble_forecast import EnsembleForecast
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.blas import stacked_products
from pennylane_qntk.support.checks import one_of
from pennylane_qntk.support.progress import Progress
from pennylane_qntk.theory import Descent, Estimate, FrozenDynamics, Preactivations
from pennylane_qntk.theory.ensembles.members import with_mean_kernel, with_own_kernels
from pennylane_qntk.theory.ensembles.moments import JointMoments, Moments, RunningMoments, joint_moments
from pennylane_qntk.theory.spectrum import checked_tolerance
from pennylane_qntk.training.learning_rates import one_rate
from pennylane_qntk.training.losses import squared_loss

ENTRIES = ("all", "diagonal", "trace")
# Running sums, their temporaries and the result each hold a copy of the tensor.
_COPIES = 20
# The objects that make up one member of a forecast take as much room as this many numbers.
_MEMBER_NUMBERS = 250


class Ensemble:
    """Statistics over initialisations. Each method runs the model when called, on the same draws.

    With shots, every draw is measured twice, so that means and variances hold no bias from them.

    Attributes:
        draws: The number of initialisations.
        n_outputs: ``M``, the number of outputs on the whole batch.
        n_weights: ``P``, the number of weights that each one sets.
    """

    def __init__(
        self,
        model: Model,
        draws: int,
        draw: Callable[[], Array],
        preactivations: Callable[[], Preactivations],
    ) -> None:
        self._model, self._data, self._layout = model, model.data, model.layout(model.data)
        if self._layout.is_complex:
            raise TypeError(
                "ensemble takes real outputs, but the model's are complex. Return expval or probs."
            )
        self.draws, self.n_outputs, self.n_weights = draws, self._layout.rows, len(model.weights)
        self._draw, self._preactivations = draw, preactivations
        self._batches, self._repeats = WeightBatches(model, model.data), 1 if model.is_exact else 2

    @property
    def weights(self) -> Any:
        """The drawn weights in the form they were given, each with a leading axis of draws."""
        return View.of(self._model).weights(self._drawn.copy())

    @functools.cached_property
    def preactivations(self) -> Preactivations:
        """For hybrid layers: the last one's statistics, with its ``W`` and ``b`` integrated exactly.

        It draws frozen parameters too, and leaves those of activations as they are.
        """
        return self._preactivations()

    def outputs(self) -> JointMoments:
        """Return the mean of the untrained outputs, in the model's shape, and their covariance ``(M, M)``."""
        rows, what = self.n_outputs, f"The covariance of {self.n_outputs} outputs"
        self._model.require_room(rows * (6 * self.draws + 6 * rows), what, "Lower draws")
        with self._running(self._batches, [(self._data, "outputs", self._repeats * self.draws)]) as chunks:
            outputs = [[self._batches.outputs(chunk) for _ in range(self._repeats)] for chunk in chunks]
        mean, covariance = joint_moments(*np.concatenate(outputs, axis=1))
        mean = Estimate(*map(self._layout.outputs, mean))
        return JointMoments(self._converted(mean), self._converted(covariance))

    def kernel(self, entries: str = "all") -> Moments:
        """Return the mean and spread of ``K``.

        Args:
            entries: ``"all"`` gives shape ``(M, M)``, ``"diagonal"`` gives ``(M,)``, ``"trace"`` their sum.
        """
        return self._moments(self._kernels, entries, order=1)

    def meta_kernel(self, entries: str = "all") -> Moments:
        """Return the mean and spread of ``mu``.

        Args:
            entries: ``"all"`` gives shape ``(M, M, M)``. ``"diagonal"`` gives ``mu[a, a, a]`` and ``"trace"``
                their sum, at a cost that is linear in the number of samples.
        """
        return self._moments(self._meta_kernels, entries, order=2)

    def forecast(
        self,
        *,
        y: Any,
        learning_rate: Any,
        x_test: Any = None,
        kernel: str = "own",
        loss: Any = "sum",
        flow: bool = False,
        rank_tolerance: float | None = None,
    ) -> EnsembleForecast:
        """Forecast the mean and covariance of the outputs, if every draw trains as its linearised model.

        Args:
            y: The targets.
            learning_rate: One step size, below the stability limit of every draw.
            x_test: Optional test inputs.
            kernel: ``"own"`` trains each draw with its own kernel, which assumes nothing more. ``"mean"``
                trains all with the mean kernel: the Gaussian-process formula, which holds only where the
                kernel's spread is small. Its errors leave out the error of the mean kernel.
            loss: As in `pennylane_qntk.diagnose`.
            flow: As in `pennylane_qntk.forecast`.
            rank_tolerance: Likewise.
        """
        one_of(kernel, "kernel", ("own", "mean"))
        checked_tolerance(rank_tolerance)
        model, rows = self._model, self.n_outputs
        rate, loss = one_rate(learning_rate, "An ensemble"), squared_loss(loss, "An ensemble")
        descent = Descent(learning_rate=rate, n_outputs=rows, loss=loss, flow=flow)
        require_same_index(self._data.row_index, self._data.name, y)
        targets = self._layout.targets(y)
        if not model.is_exact:
            raise ValueError(
                "Shots would bias an ensemble's forecast, which is not linear in the kernel. Use the circuit "
                "with shots=None; kernel(), meta_kernel() and outputs() are unbiased with shots."
            )
        test = None if x_test is None else model.read_batch(x_test, "x_test")
        data = self._data if test is None else model.joined_with(test)
        total = model.layout(data).rows
        modes = self.draws * min(rows, self.n_weights) if kernel == "own" else 4 * rows
        what = f"A forecast of {total} outputs for {self.draws} draws"
        numbers = total * (modes + 5 * self.draws) + _MEMBER_NUMBERS * self.draws
        numbers += (self.draws + 4 * total) * self.n_weights
        self._model.require_room(numbers, what, "Lower draws or pass fewer samples")
        batches = WeightBatches(model, data)
        start_members = with_own_kernels if kernel == "own" else with_mean_kernel
        with self._running(batches, []) as chunks:
            starts = start_members(map(batches.jacobians, chunks), descent, rank_tolerance)  # type: ignore[arg-type]
        descent.require_stable(np.concatenate([spectrum.eigenvalues[:1] for spectrum, _, _ in starts]))
        members = [
            FrozenDynamics(spectrum, descent, z[:rows], targets, test_slopes=slopes, test_outputs=z[rows:])
            for spectrum, z, slopes in starts
        ]
        return EnsembleForecast(members, View.of(model, test))

    def check_kernel(self) -> None:
        """Raise what would stop `kernel`, a faulty ``init`` or the budget, without running a circuit."""
        jacobians = self._repeats * len(self._drawn) * self._model.measurement_runs
        self._model.require_budget((self._data, "jacobian", jacobians))

    @functools.cached_property
    def _drawn(self) -> Array:
        return self._draw()

    @contextlib.contextmanager
    def _running(self, batches: WeightBatches, needs: list[Any], extra: int = 0) -> Iterator[Iterator[Array]]:
        """Open a run within the budget for its `needs`, and give the chunks of the drawn weights."""
        with Run(), Progress(self.draws, self._model.progress, "draw") as progress:
            self._model.require_budget(*needs)
            yield batches.chunks(self._drawn, progress, extra)

    def _moments(self, measure: Callable[[Array, bool], Array], entries: str, order: int) -> Moments:
        one_of(entries, "entries", ENTRIES)
        rows, is_whole, sums = self.n_outputs, entries == "all", RunningMoments()
        size = rows ** (order + 1) if is_whole else rows
        directions = min(rows, self.n_weights) if is_whole else rows // self._data.samples
        slopes = (order - 1) * 3 * directions * rows * self.n_weights
        held = (self.draws + rows * (self._model.jacobians_held() + order)) * self.n_weights
        what, fix = f"The moments of {size} entries", 'Pass fewer samples or entries="diagonal"'
        self._model.require_room(_COPIES * size + slopes + held, what, fix)
        runs = self._repeats * self.draws
        jacobians = runs * (self._model.measurement_runs if order == 1 else self._repeats)
        needs = [(self._data, "jacobian", jacobians), (self._data, "hessian_along", (order - 1) * runs)]
        with self._running(self._batches, needs, 6 * size + slopes) as chunks:
            for chunk in chunks:
                repeats = [measure(chunk, is_whole) for _ in range(self._repeats)]
                sums.add(*(values.sum(1) if entries == "trace" else values for values in repeats))
        return Moments(*map(self._converted, sums.result()))

    def _kernels(self, weights: Array, is_whole: bool) -> Array:
        if not is_whole:
            return self._batches.kernel_diagonals(weights)
        jacobians, biases = self._batches.jacobians_and_bias(weights)
        kernels = stacked_products(jacobians, jacobians)
        if biases is not None:
            for kernel, bias in zip(kernels, biases, strict=True):
                self._layout.remove_bias(kernel, bias)
        return kernels

    def _meta_kernels(self, weights: Array, is_whole: bool) -> Array:
        # With shots, the three factors of H_a[J_b, J_c] are measured apart, so their noises are independent.
        jacobians = [self._batches.jacobians(weights)[1] for _ in range(self._repeats)]
        left, right, count = jacobians[0], jacobians[-1], self.n_weights
        if not is_whole:
            return self._batches.meta_kernel_diagonals(weights, left, right)
        if self.n_outputs <= count:
            slopes = self._batches.hessians_along(weights, left)
        else:
            units = np.broadcast_to(np.eye(count), (len(weights), count, count))
            slopes = stacked_products(left[:, None], self._batches.hessians_along(weights, units).mT)
        tensors = stacked_products(slopes, right[:, None])
        return tensors if left is right else (tensors + tensors.mT) / 2

    def _converted(self, estimate: Estimate) -> Estimate:
        convert = self._model.convert
        return Estimate(*(convert(part) if np.ndim(part) else float(part) for part in estimate))

    def __repr__(self) -> str:
        return f"<Ensemble: {self.draws} draws of {self.n_weights} weights, outputs {self._layout.shape}>"
