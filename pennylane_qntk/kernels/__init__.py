"""Fidelity kernels under noise and finite shots."""

import importlib
from typing import TYPE_CHECKING, Any

from pennylane_qntk.kernels.fidelity import FidelityKernel, fidelity_kernel
from pennylane_qntk.kernels.fit_report import FitReport
from pennylane_qntk.results.plan import Plan as FidelityPlan
from pennylane_qntk.theory.regression.budgets import (
    ShotBudgets,
    compare_budgets,
    failure_probability,
    required_shots,
    smallest_ridge,
)
from pennylane_qntk.theory.regression.denoising import denoise, estimate_depolarizing
from pennylane_qntk.theory.regression.generalization import (
    ErrorBound,
    ScalingTerms,
    error_bound,
    scaling_terms,
)

if TYPE_CHECKING:
    from pennylane_qntk.kernels.estimators import (
        IndefiniteKernelWarning,
        NoisyKernelClassifier,
        NoisyKernelRidge,
    )

__all__ = [
    "ErrorBound",
    "FidelityKernel",
    "FidelityPlan",
    "FitReport",
    "IndefiniteKernelWarning",
    "NoisyKernelClassifier",
    "NoisyKernelRidge",
    "ScalingTerms",
    "ShotBudgets",
    "compare_budgets",
    "denoise",
    "error_bound",
    "estimate_depolarizing",
    "failure_probability",
    "fidelity_kernel",
    "required_shots",
    "scaling_terms",
    "smallest_ridge",
]


def __getattr__(name: str) -> Any:
    if name in __all__:  # only the estimators are left: they load scikit-learn, so they wait for first use
        return getattr(importlib.import_module("pennylane_qntk.kernels.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
