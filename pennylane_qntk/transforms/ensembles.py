"""A model over its initialisations."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pennylane_qntk.arrays import Array, library_of, one_of, whole_number
from pennylane_qntk.circuits.arguments import require_same_index
from pennylane_qntk.engines.memory import require
from pennylane_qntk.results.ensemble_forecast import EnsembleForecast
from pennylane_qntk.results.losses import squared_loss
from pennylane_qntk.results.measurement import jacobians_held
from pennylane_qntk.theory import Descent, Estimate, FrozenDynamics, Preactivations
from pennylane_qntk.theory.moments import JointMoments, Moments, RunningMoments, joint_moments
from pennylane_qntk.theory.width import FEWEST_DRAWS
from pennylane_qntk.transforms.dispatch import apply
from pennylane_qntk.transforms.drawing import Init, check_init, draw_weights, new_seed
from pennylane_qntk.transforms.groups import one_rate
from pennylane_qntk.transforms.linearised_members import with_mean_kernel, with_own_kernels
from pennylane_qntk.transforms.preflight import check_rank_tolerance
from pennylane_qntk.transforms.problem import Problem
from pennylane_qntk.transforms.weight_batches import WeightBatches, stacked_products
from pennylane_qntk.transforms.width import preactivations_of

ENTRIES = ("all", "diagonal", "trace")
# Running sums, their temporaries and the result each hold a copy of the tensor.
_COPIES = 20
# The objects that make up one member of a forecast take as much room as this many numbers.
_MEMBER_NUMBERS = 250


def ensemble(
    model: Any = None, /, *, draws: int = 1000, init: Init = None, seed: Any = None, **options: Any
) -> Any:
    """Transform a QNode or a module into its `Ensemble` over random initialisations.

    The result takes the model's own arguments. Weights that train give only their shapes and are not
    changed; all others keep their values.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        draws: The number of initialisations. Errors fall as its square root.
        init: ``init(rng, shape)`` returns all draws of one array of weights: `shape` starts with `draws`,
            and `rng` is a NumPy generator. A dict gives such functions by the name of an argument, parameter
            or submodule. By default, the weights of a QNode or a quantum layer are uniform in ``[0, 2 pi)``,
            and other layers use their ``reset_parameters``.
        seed: A whole number, or a NumPy or torch generator. It fixes the draws and the shots. By default, a
            module uses torch's global generator.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(x, weights):
    ...     qp.RY(x + weights[0], 0)
    ...     return qp.expval(qp.Z(0))
    >>> kernel = pq.ensemble(circuit, draws=100_000, seed=0)([0, np.pi], np.zeros(1)).kernel()
    >>> kernel.mean.value.round(2)
    array([[ 0.5, -0.5],
           [-0.5,  0.5]])
    """
    draws = whole_number(draws, "draws", minimum=FEWEST_DRAWS)
    check_init(init)
    if model is None:
        return functools.partial(ensemble, draws=draws, init=init, seed=seed, **options)
    if library_of(model) == "torch" and type(model) is sys.modules["torch"].nn.ModuleList:
        model = sys.modules["torch"].nn.Sequential(*model)
    if library_of(seed) == "torch":
        seed = np.random.default_rng(new_seed(seed, True))
    elif seed is not None and not isinstance(seed, np.random.Generator):
        seed = whole_number(seed, "seed", minimum=0)

    def compute(problem: Problem) -> Ensemble:
        return Ensemble(problem, model, draws, init, new_seed(seed, problem.engine == "torch"))

    return apply(model, compute, (), {**options, "seed": seed})


class Ensemble:
    """Statistics over initialisations. Each method runs the model when called, on the same draws.

    With shots, every draw is measured twice, so that means and variances hold no bias from them.

    Attributes:
        draws: The number of initialisations.
        n_outputs: ``M``, the number of outputs on the whole batch.
        n_weights: ``P``, the number of weights that each one sets.
    """

    def __init__(self, problem: Problem, model: Any, draws: int, init: Init, seed: int) -> None:
        problem.data = problem.data._replace(rows=problem.data.rows.copy())
        self.draws, self.n_weights = draws, len(problem.weights)
        self._problem, self._source, self._init, self._seed = problem, model, init, seed
        self._layout = problem.layout(problem.data)
        if self._layout.is_complex:
            raise TypeError(
                "ensemble takes real outputs, but the model's are complex. Return expval or probs."
            )
        self.n_outputs = self._layout.rows
        self._batches, self._data = WeightBatches(problem), problem.data
        self._repeats = 1 if problem.model.is_exact else 2

    @property
    def weights(self) -> Any:
        """The drawn weights in the form they were given, each with a leading axis of draws."""
        self._require(2 * self.draws * self.n_weights, f"A copy of {self.draws} draws", "Lower draws")
        return self._problem.view(None).weights(self._flat_weights.copy())

    @functools.cached_property
    def preactivations(self) -> Preactivations:
        """For hybrid layers: the last one's statistics, with its ``W`` and ``b`` integrated exactly.

        It takes draws of its own, by the layers' rules, of frozen parameters too.
        """
        from pennylane_qntk.nn.initializations import Initializations

        if self._init is not None:
            raise ValueError("preactivations follows the layers' own distributions. Leave init= out.")
        inputs = np.stack([self._data.sample(row) for row in self._data.rows])
        return preactivations_of(Initializations(self._source, inputs, self.draws, self._seed))

    def outputs(self) -> JointMoments:
        """Return the mean of the untrained outputs, in the model's shape, and their covariance ``(M, M)``."""
        rows = self.n_outputs
        self._require(rows * (6 * self.draws + 6 * rows), f"The covariance of {rows} outputs", "Lower draws")
        with self._batches.session():
            self._problem.require_budget((self._data, 0, self._repeats * self.draws))
            found = [
                [self._batches.outputs(self._data, chunk) for _ in range(self._repeats)]
                for chunk in self._batches.chunks(self._flat_weights, self._data)
            ]
        mean, covariance = joint_moments(*np.concatenate(found, axis=1))
        shaped = Estimate(*map(self._layout.outputs, mean))
        return JointMoments(self._converted(shaped), self._converted(covariance))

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
        check_rank_tolerance(rank_tolerance)
        problem, rows = self._problem, self.n_outputs
        rate, loss = one_rate(learning_rate, "An ensemble"), squared_loss(loss, "An ensemble")
        descent = Descent(learning_rate=rate, n_outputs=rows, loss=loss, flow=flow)
        require_same_index(self._data.row_index, self._data.name, y)
        targets = self._layout.targets(y)
        if not problem.model.is_exact:
            raise ValueError(
                "Shots would bias an ensemble's forecast, which is not linear in the kernel. Use the circuit "
                "with shots=None; kernel(), meta_kernel() and outputs() are unbiased with shots."
            )
        test = None if x_test is None else problem.other_data(x_test, "x_test")
        data = self._data if test is None else problem.join(self._data, test)
        total = problem.layout(data).rows
        modes = self.draws * min(rows, self.n_weights) if kernel == "own" else 4 * rows
        what = f"A forecast of {total} outputs for {self.draws} draws"
        numbers = total * (modes + 5 * self.draws) + _MEMBER_NUMBERS * self.draws
        numbers += (self.draws + 4 * total) * self.n_weights
        self._require(numbers, what, "Lower draws or pass fewer samples")
        with self._batches.session():
            chunks = self._batches.chunks(self._flat_weights, data)
            starts = (with_own_kernels if kernel == "own" else with_mean_kernel)(
                (self._batches.jacobians(data, chunk) for chunk in chunks), descent, rank_tolerance
            )
        descent.require_stable(np.concatenate([spectrum.eigenvalues[:1] for spectrum, _, _ in starts]))
        members = [
            FrozenDynamics(spectrum, descent, z[:rows], targets, test_slopes=slopes, test_outputs=z[rows:])
            for spectrum, z, slopes in starts
        ]
        return EnsembleForecast(members, problem.view(test)._replace(max_memory=problem.model.max_memory))

    @functools.cached_property
    def _flat_weights(self) -> Array:
        count = self.n_weights  # each array of weights is drawn whole, and then copied into place
        self._require(2 * self.draws * count, f"{self.draws} draws of {count} weights", "Lower draws")
        return draw_weights(self._problem, self._init, self.draws, self._seed)

    def check_kernel(self) -> None:
        """Raise what would stop `kernel`, a faulty ``init`` or the budget, without running a circuit."""
        runs = self._repeats * len(self._flat_weights) * self._problem.model.measurement_runs
        with self._batches.session():
            self._problem.require_budget((self._data, 1, runs))

    def _moments(self, measure: Callable[[Array, bool], Array], entries: str, order: int) -> Moments:
        one_of(entries, "entries", ENTRIES)
        rows, is_whole, sums = self.n_outputs, entries == "all", RunningMoments()
        size = rows ** (order + 1) if is_whole else rows
        directions = (
            0 if order == 1 else min(rows, self.n_weights) if is_whole else rows // len(self._data.rows)
        )
        slopes = 3 * directions * rows * self.n_weights
        what = f"The moments of {size} entries"
        held = (self.draws + rows * (jacobians_held(self._problem.model) + order)) * self.n_weights
        self._require(_COPIES * size + slopes + held, what, 'Pass fewer samples or entries="diagonal"')
        with self._batches.session():
            runs = self._repeats * self.draws
            jacobians = runs * (self._problem.model.measurement_runs if order == 1 else 2)
            self._problem.require_budget((self._data, 1, jacobians), (self._data, 2, (order - 1) * runs))
            for chunk in self._batches.chunks(self._flat_weights, self._data, 6 * size + slopes):
                found = [measure(chunk, is_whole) for _ in range(self._repeats)]
                sums.add(*(values.sum(1) if entries == "trace" else values for values in found))
        return Moments(*map(self._converted, sums.result()))

    def _kernels(self, weights: Array, is_whole: bool) -> Array:
        if not is_whole:
            return self._batches.kernel_diagonals(self._data, weights)
        jacobians, bias = self._batches.jacobians_and_bias(self._data, weights)
        kernels = stacked_products(jacobians, jacobians)
        for kernel, own in () if bias is None else zip(kernels, bias, strict=True):
            self._layout.remove_bias(kernel, own)
        return kernels

    def _meta_kernels(self, weights: Array, is_whole: bool) -> Array:
        # With shots, the three factors of H_a[J_b, J_c] are measured apart, so their noises are independent.
        found = [self._batches.jacobians(self._data, weights)[1] for _ in range(self._repeats)]
        left, right = found[0], found[-1]
        if not is_whole:
            return np.vecdot(self._batches.own_slopes(self._data, weights, left), right)
        count = self.n_weights
        if self.n_outputs <= count:
            slopes = self._batches.slopes(self._data, weights, left)
        else:
            units = np.broadcast_to(np.eye(count), (len(weights), count, count))
            slopes = stacked_products(left[:, None], self._batches.slopes(self._data, weights, units).mT)
        tensors = stacked_products(slopes, right[:, None])
        return tensors if left is right else (tensors + tensors.mT) / 2

    def _require(self, numbers: int, what: str, fix: str) -> None:
        require(8 * numbers, self._problem.model.max_memory, what, fix)

    def _converted(self, estimate: Estimate) -> Estimate:
        convert = self._problem.convert
        return Estimate(*(convert(part) if np.ndim(part) else float(part) for part in estimate))

    def __repr__(self) -> str:
        return f"<Ensemble: {self.draws} draws of {self.n_weights} weights, outputs {self._layout.shape}>"
