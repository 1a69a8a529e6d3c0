"""scikit-learn estimators for kernels that are measured with noise and finite shots (Beigi)."""

import copy
import hashlib
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pennylane as qp
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d

from pennylane_qntk.circuits.source import qnode_source
from pennylane_qntk.engines.traits import traits_of, without_facade
from pennylane_qntk.inputs.binding import AUTO
from pennylane_qntk.kernels import fidelity
from pennylane_qntk.kernels.fit_report import FitReport
from pennylane_qntk.kernels.tables import TableEstimator
from pennylane_qntk.support import checks, pickling
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.checks import one_of, positive_number, whole_number
from pennylane_qntk.support.compat import device_stream
from pennylane_qntk.theory.regression import budgets, denoising, generalization
from pennylane_qntk.theory.regression.ridge import gram_matrix, solve_ridge


class IndefiniteKernelWarning(UserWarning):
    """The measured kernel had an eigenvalue below ``-ridge / 2``, and the fit was repaired."""


@dataclass(eq=False, repr=False)
class _NoisyKernelModel(TableEstimator):
    """Measures the kernel and solves for the coefficients. Subclasses turn labels into targets and back."""

    kernel: Any = "precomputed"
    _: KW_ONLY
    ridge: float = 1.0
    shots: int | str | None = None
    depolarizing: float = 0.0
    denoise: bool | float = False
    indefinite: str = "shift"
    delta: float = 0.05
    kernel_options: Mapping[str, Any] | None = None
    random_state: Any = None

    def report(self, X_test: Any = None, y_test: Any = None, *, output: int | None = None) -> FitReport:
        """Return the budget, the bounds and the errors of this fit. Only test samples run circuits.

        Args:
            X_test: Samples that were held out of the fit.
            y_test: Their labels.
            output: Which column of the targets (or which class) to report on, if there are several.
        """
        check_is_fitted(self)
        if (X_test is None) != (y_test is None):
            raise ValueError("X_test and y_test go together. Pass both or neither.")
        n, outputs = len(self._targets), self._targets[0].size
        column = 0 if output is None and outputs == 1 else output
        one_of(column, "output", range(outputs))

        def pick(values: Array) -> Array:
            return values.reshape(len(values), outputs)[:, column]

        def error(predictions: Array, targets: Array) -> float:
            return float(np.abs(pick(self._clipped(predictions)) - pick(targets)).mean())

        held_out_error = None
        if X_test is not None:
            targets = self._test_targets(self._checked_labels(X_test, y_test, suffix="_test"), "y_test")
            held_out_error = error(self._scores(X_test), targets)
        gram, targets = self._denoised(self.gram_), pick(self._targets)
        repaired = qp.kernels.threshold_matrix(gram) if self.repair_ == "project" else gram
        bound, why_no_bound = None, self._why_no_bound()
        if why_no_bound is None:
            bound = generalization.error_bound(
                self.gram_,
                targets,
                pick(self.dual_coef_),
                shots=self.shots_,
                test_shots=self.shots_,
                delta=self.delta,
                label_bound=self.clip_ or 1.0,
                denoised=self._noise,
            )
        ridge = self.ridge_ * denoising.surviving_share(self.depolarizing_ or 0.0)
        method = self._options.get("method", "swap")
        return FitReport(
            samples=n,
            ridge=self.ridge_,
            delta=self.delta,
            shots=self.shots_,
            required_shots=budgets.required_shots(n, ridge, self.delta, method=method),
            failure_probability=self.shots_
            and budgets.failure_probability(n, ridge, self.shots_, method=method),
            margin=float(np.linalg.eigvalsh(gram)[0]) + self.ridge / 2,
            repair=self.repair_,
            scaling=generalization.scaling_terms(repaired, targets, self.ridge_, self.delta),
            bound=bound,
            why_no_bound=why_no_bound,
            training_error=error(gram @ self.dual_coef_, self._targets),
            held_out_error=held_out_error,
        )

    def _encode(self, y: Any) -> Array:
        """Return the numbers to fit for the labels `y`."""
        raise NotImplementedError

    def _fit(self, X: Array, targets: Array, clip: float | None) -> Self:
        self._check_parameters()
        self.X_fit_, self._targets, self.clip_ = X.copy(), targets.copy(), clip
        self.shots_ = self._shots(len(X))
        self._dimension = self._noisy_dimension(X) if self.depolarizing or self.denoise else 0
        self._entropy = int(check_random_state(self.random_state).randint(2**63 - 1, dtype=np.int64))
        self.gram_: Array = gram_matrix(self._measure(None), "The kernel")
        if self._is_precomputed():
            self.X_fit_ = self.gram_
        self._noise = self._find_noise()
        self.depolarizing_ = None if self._noise is None else self._noise[0]
        ridge = float(self.ridge)
        solution = solve_ridge(
            self._denoised(self.gram_), targets, ridge, project=self.indefinite == "project"
        )
        self.ridge_, self.repair_ = solution.ridge, None
        if (lowest := solution.offending_eigenvalue) is not None:
            problem = f"The kernel has the eigenvalue {lowest:.3g}, below -ridge / 2 = {-ridge / 2:.3g}."
            fix = f"Use more shots, or a ridge above {-2 * lowest:.3g}."
            if self.indefinite == "raise":
                raise ValueError(f"{problem} {fix}")
            done = "The ridge was raised" if self.indefinite == "shift" else "Negative modes were left out"
            warnings.warn(f"{problem} {done}. {fix}", IndefiniteKernelWarning, stacklevel=3)
            self.repair_ = self.indefinite
        self.dual_coef_: Array = solution.coefficients
        return self

    def _check_parameters(self) -> None:
        positive_number(self.ridge, "ridge")
        budgets.confidence_level(self.delta)
        denoising.surviving_share(self.depolarizing)
        one_of(self.indefinite, "indefinite", ("shift", "project", "raise"))
        if not isinstance(self.denoise, bool | np.bool_):
            denoising.surviving_share(self.denoise, "denoise")
        if taken := {"shots", "depolarizing", "seed"} & set(self._options):
            raise ValueError(
                f"kernel_options holds {sorted(taken)}. Use the estimator's shots, depolarizing and "
                "random_state."
            )
        if isinstance(self.kernel, qp.QNode):
            return
        if not (self._is_precomputed() or callable(self.kernel)):
            raise ValueError(
                f'kernel must be a feature-map QNode, "precomputed" or a function kernel(X, X2), '
                f"got {self.kernel!r}."
            )
        for name in ("shots", "depolarizing", "denoise", "kernel_options"):
            if value := getattr(self, name):
                raise ValueError(
                    f"{name}={value!r} needs a feature-map QNode as the kernel: any other kernel is used as "
                    f"it comes. Leave {name} out, and apply it where the kernel is computed."
                )

    def _test_targets(self, y: Any, name: str) -> Array:
        """Return the targets of labels that were not fitted, which must have as many outputs as the fit."""
        targets, outputs = self._encode(y), self._targets[0].size
        if targets[0].size != outputs:
            raise ValueError(f"{name} has {targets[0].size} outputs, but the fit had {outputs}.")
        return targets

    def _noisy_dimension(self, X: Array, x2: Array | None = None) -> int:
        """Return two to the number of wires in use. De-noising needs every sample to use them all."""
        inputs = self._options.get("inputs", AUTO)
        wire_sets = fidelity.fidelity_kernel(self.kernel, inputs=inputs).wire_sets(X, x2=x2)
        if self.denoise and len(wire_sets) > 1:
            raise ValueError(
                "denoise= needs one dimension for all entries, but the samples act on different wires. "
                "Apply qp.Identity to every wire in the feature map."
            )
        return 1 << len(frozenset().union(*wire_sets))

    def _is_precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    @property
    def _options(self) -> Mapping[str, Any]:
        return self.kernel_options or {}

    def _shots(self, n: int) -> int | None:
        """Return the shots of each entry in a fit of `n` samples, or None if it is exact or not a circuit."""
        if not isinstance(self.kernel, qp.QNode):
            return None
        if self.shots is None:
            kernel = fidelity.fidelity_kernel(self.kernel, **self._options)
            return kernel.plan(self.X_fit_[:1]).shots_per_entry
        if not isinstance(self.shots, str):
            return whole_number(self.shots, "shots")
        one_of(self.shots, "shots", ("auto",))
        # De-noising magnifies shot noise. Only a strength that is known beforehand can be budgeted for.
        estimated = isinstance(self.denoise, bool | np.bool_)
        known = self.depolarizing if estimated and self.denoise else float(self.denoise)
        ridge = self.ridge * denoising.surviving_share(known)
        return budgets.required_shots(n, ridge, self.delta, method=self._options.get("method", "swap"))

    def _measure(self, X: Array | None) -> Array:
        """Return the rows of `X` against the training samples or, for None, the Gram matrix."""
        samples = self.X_fit_ if X is None else X
        if self._is_precomputed():
            return samples
        if isinstance(self.kernel, qp.QNode):
            # Seeding by the batch makes a prediction repeatable, without reusing noise for other samples.
            content = b"" if X is None else np.asarray(X, dtype=float).tobytes()
            digest = hashlib.sha256(self._entropy.to_bytes(8) + content).digest()
            kernel = fidelity.fidelity_kernel(
                self.kernel,
                shots=None if self.shots is None else self.shots_,
                depolarizing=self.depolarizing,
                seed=int.from_bytes(digest[:8]) >> 1 if self._is_seeded() else None,
                **self._options,
            )
            return finite_array(kernel(samples, x2=None if X is None else self.X_fit_), "The kernel")
        shape = (len(samples), len(self.X_fit_))
        values = self.kernel(samples, self.X_fit_)
        values = checks.shaped(values, "kernel(X, X2)", shape, "one entry for each pair of samples")
        # A sampled kernel measures the two triangles separately.
        return (values + values.T) / 2 if X is None else values

    def _is_seeded(self) -> bool:
        """Whether to give the kernel a seed: always on a simulator, and elsewhere only the user's."""
        # A made-up seed would keep a remote fit from resuming, and most other devices cannot take one.
        device = qnode_source(self.kernel).device
        family = traits_of(device).family
        is_simulator = device_stream(device) is not None or family in ("ideal", "qiskit.aer")
        return is_simulator or self.random_state is not None

    def _find_noise(self) -> tuple[float, int] | None:
        """Return the strength and dimension of the noise to undo, if any."""
        if not self.denoise:
            return None
        if isinstance(self.denoise, bool | np.bool_):
            return denoising.estimate_depolarizing(self.gram_, self._dimension), self._dimension
        return float(self.denoise), self._dimension

    def _denoised(self, values: Array) -> Array:
        return values if self._noise is None else denoising.denoise(values, *self._noise)

    def _scores(self, X: Any) -> Array:
        check_is_fitted(self)
        X = self._test_data(X)
        if self._dimension and self._noisy_dimension(X, self.X_fit_) != self._dimension:
            raise ValueError(
                "X uses wires that no training sample did, so its depolarising noise would differ. "
                "Apply qp.Identity to every wire in the feature map."
            )
        return self._denoised(self._measure(X)) @ self.dual_coef_

    def _clipped(self, scores: Array) -> Array:
        return scores if self.clip_ is None else np.clip(scores, -self.clip_, self.clip_)

    def _why_no_bound(self) -> str | None:
        if not isinstance(self.kernel, qp.QNode):
            return "it is not known how the kernel was measured; see theory.error_bound"
        device = qnode_source(self.kernel).device
        family = traits_of(device).family
        from_states = self._options.get("engine") != "device"
        if not (family == "ideal" or (family == "mixed" and from_states)):
            name = f"{device.name} ({type(without_facade(device)).__name__})"
            return f"on {name}, noise in the overlap test itself may bias the entries"
        if self.clip_ is None:
            return "it needs a limit on the labels; set clip"
        return None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "dual_coef_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed()
        return tags

    def __sklearn_clone__(self) -> Self:
        """Share the QNode and the executor: either may be a connection, which cannot be copied."""
        if not isinstance(self.kernel, qp.QNode):
            return super().__sklearn_clone__()
        bare = object.__new__(type(self))
        bare.__dict__.update(self.__dict__, kernel=None, kernel_options=None)
        options = copy.copy(self.kernel_options)
        return bare.__sklearn_clone__().set_params(kernel=self.kernel, kernel_options=options)

    def __getstate__(self) -> dict[str, Any]:
        """An executor belongs to its process, and changes no result, so a pickle leaves it out."""
        state = {**super().__getstate__(), "kernel": pickling.dumps(self.kernel)}
        if isinstance(self.kernel_options, Mapping) and self.kernel_options.get("executor") is not None:
            state["kernel_options"] = {**self.kernel_options, "executor": None}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "kernel": pickle.loads(state["kernel"])})


@dataclass(eq=False, repr=False, kw_only=True)
class NoisyKernelRidge(MultiOutputMixin, RegressorMixin, _NoisyKernelModel):
    """Kernel ridge regression whose Gram matrix and test rows are measured with the same noise and shots.

    Args:
        kernel: A feature-map QNode, for its fidelity kernel; ``"precomputed"``; or a function
            ``kernel(X, X2)`` that returns a ``(len(X), len(X2))`` matrix.
        ridge: What is added to the diagonal, as ``alpha`` in scikit-learn's ``KernelRidge``.
        shots: The shots of each entry. None leaves them to the QNode, and ``"auto"`` is `required_shots`.
        depolarizing: The strength of simulated global depolarising noise on every state.
        denoise: Undo such noise. True estimates its strength from the diagonal, and a number gives it.
        clip: Predictions are clipped to ``[-clip, clip]``, or not at all for None. ``"auto"`` is the
            paper's 1 if every training label lies in that range, and otherwise None.
        indefinite: What to do about an eigenvalue below ``-ridge / 2``. ``"shift"`` raises the ridge and
            ``"project"`` leaves the negative modes out, each with a warning; ``"raise"`` is an error.
        delta: The probability of failure, for ``shots="auto"`` and `report`.
        kernel_options: Further keywords of `fidelity_kernel`, such as ``method``.
        random_state: Seeds the shots of the fit and of all its predictions.

    Attributes:
        dual_coef_: The coefficient of each training sample.
        X_fit_: The training samples.
        gram_: Their kernel as measured, before de-noising or repair.
        ridge_: The ridge that was used.
        shots_: The shots that were used.
        clip_: The limit on predictions, or None.
        depolarizing_: The strength that was undone, or None.
        repair_: The value of `indefinite` if a repair was needed, or None.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def feature_map(x):
    ...     qp.RY(x[0], 0)
    ...     return qp.state()
    >>> X = np.linspace(0, 6, 40)[:, None]
    >>> model = NoisyKernelRidge(feature_map, ridge=0.1, shots="auto", depolarizing=0.2, random_state=0)
    >>> model.fit(X, np.cos(X[:, 0])).predict([[1.0]]).round(1)
    array([0.5])
    """

    clip: float | str | None = "auto"

    def fit(self, X: Any, y: Any) -> Self:
        """Measure the Gram matrix of `X` and fit `y`, of shape ``(N,)`` or ``(N, outputs)``."""
        X, y = self._training_data(X, y, multi_output=True, y_numeric=True)
        targets = self._encode(y)
        return self._fit(X, targets, self._limit(targets))

    def predict(self, X: Any) -> Array:
        """Measure the rows of `X` and predict. On a simulator, one fit and one `X` give one result."""
        return self._clipped(self._scores(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination of the predictions."""
        y = self._checked_labels(X, y, sample_weight)
        self._test_targets(y, "y")
        return super().score(X, y, sample_weight)

    def _encode(self, y: Any) -> Array:
        return finite_array(y, "y")

    def _limit(self, targets: Array) -> float | None:
        if self.clip is None:
            return None
        if isinstance(self.clip, str):
            one_of(self.clip, "clip", ("auto",))
            return 1.0 if generalization.within(targets, 1) else None
        if not generalization.within(targets, limit := positive_number(self.clip, "clip")):
            raise ValueError(
                f"y reaches {np.abs(targets).max():.3g}, beyond clip={self.clip!r}. Raise clip, or pass None."
            )
        return limit


class NoisyKernelClassifier(ClassifierMixin, _NoisyKernelModel):
    """`NoisyKernelRidge` on targets of +-1: one fit for two classes, and one against the rest for more.

    It has the same arguments and attributes but for ``clip``, and all classes share one Gram matrix. For
    two classes, the errors and the bound in `report` are upper limits on the rate of wrong predictions.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Measure the Gram matrix of `X` and fit the classes `y`."""
        X, y = self._training_data(X, y)
        check_classification_targets(y)
        if len(classes := np.unique(y)) < 2:
            raise ValueError(f"y holds only one class, {classes.tolist()[0]!r}. Give at least two.")
        self.classes_ = classes
        return self._fit(X, self._encode(y), 1.0)

    def decision_function(self, X: Any) -> Array:
        """Return unclipped scores: ``(N,)`` in favour of ``classes_[1]``, or one column for each class."""
        return self._scores(X)

    def predict(self, X: Any) -> Array:
        """Return the class with the highest score."""
        scores = self._scores(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of the predictions."""
        y = self._checked_labels(X, y, sample_weight)
        unique_labels(y, self.classes_)
        return super().score(X, y, sample_weight)

    def _encode(self, y: Any) -> Array:
        labels = column_or_1d(y)
        matches = labels[:, None] == self.classes_
        if unknown := labels[~matches.any(axis=1)].tolist():
            raise ValueError(f"y_test holds {unknown[0]!r}, which is not in {self.classes_.tolist()}.")
        return np.where(matches[:, 1] if len(self.classes_) == 2 else matches, 1.0, -1.0)
