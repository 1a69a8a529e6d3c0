"""What a fitted kernel estimator says about its budget and its error."""

from dataclasses import dataclass

from pennylane_qntk.theory.regression.generalization import ErrorBound, ScalingTerms


@dataclass(frozen=True, repr=False)
class FitReport:
    """The budget, the bounds and the measured errors of one fit. Errors are mean absolute errors.

    Attributes:
        samples: The number of training samples.
        ridge: The ridge that was used.
        delta: The probability with which the statements may fail.
        shots: The shots of each entry, or None if they were not sampled or are not known.
        required_shots: What Theorem 2 asks for at this ridge.
        failure_probability: The Hoeffding bound on the chance that inequality (5) fails, or None as `shots`.
        margin: The smallest eigenvalue of ``K + (ridge / 2) I``, at the ridge that was asked for.
        repair: ``"shift"`` or ``"project"`` if the margin was negative, else None.
        scaling: The paper's scaling terms for the matrix that was fitted.
        bound: This project's bound, or None where it does not apply.
        why_no_bound: The reason for that.
        training_error: The error on the training samples, with the rows of the Gram matrix.
        held_out_error: The error on the test samples, if any were given.
    """

    samples: int
    ridge: float
    delta: float
    shots: int | None
    required_shots: int
    failure_probability: float | None
    margin: float
    repair: str | None
    scaling: ScalingTerms
    bound: ErrorBound | None
    why_no_bound: str | None
    training_error: float
    held_out_error: float | None

    def __repr__(self) -> str:
        rows = {}
        if self.shots is not None:
            rows["shots an entry"] = f"{self.shots:,} (Theorem 2 asks for {self.required_shots:,})"
            rows["chance that (5) fails"] = f"at most {self.failure_probability:.2g}"
        rows["margin"] = f"{self.margin:.2g}" + (f", repaired by {self.repair!r}" if self.repair else "")
        rows["scaling terms"] = (
            f"{self.scaling.simplified:.2g} + {self.scaling.confidence:.2g} (constants unknown: no guarantee)"
        )
        rows["this project's bound"] = (
            f"{self.bound.total:.2g} with probability {1 - self.delta:g}"
            if self.bound
            else f"none: {self.why_no_bound}"
        )
        rows["training error"] = f"{self.training_error:.2g}"
        if self.held_out_error is not None:
            rows["held-out error"] = f"{self.held_out_error:.2g}"
        lines = [f"  {label:<23}{text}" for label, text in rows.items()]
        return "\n".join([f"Fit of {self.samples} samples with ridge {self.ridge:.3g}", *lines])
