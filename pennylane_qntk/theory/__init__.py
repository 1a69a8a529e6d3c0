"""The mathematics of training, on plain Jacobians and kernels: arrays in, NumPy arrays out."""

from pennylane_qntk.theory.amplitudes import (
    doubled_kernel,
    doubled_meta_kernel,
    kernel_blocks,
    stack,
    unstack,
)
from pennylane_qntk.theory.dynamics.classical import LinearModel, QuadraticModel
from pennylane_qntk.theory.dynamics.corrected import CorrectedDynamics
from pennylane_qntk.theory.dynamics.delta_scale import DeltaScale
from pennylane_qntk.theory.dynamics.descent import Descent
from pennylane_qntk.theory.dynamics.forecasts import Dynamics
from pennylane_qntk.theory.dynamics.frozen import FrozenDynamics
from pennylane_qntk.theory.dynamics.hessian import HessianDynamics
from pennylane_qntk.theory.dynamics.meta_kernel import (
    delta_kernel,
    effective_kernel,
    kernel_drift,
    meta_kernel,
)
from pennylane_qntk.theory.dynamics.projectors import AlgorithmProjectors
from pennylane_qntk.theory.dynamics.reliability import Reliability
from pennylane_qntk.theory.dynamics.residuals import ResidualSplit, single_output_residual
from pennylane_qntk.theory.ensembles.bounds import kernel_bound_from_norms, kernel_bound_from_spreads
from pennylane_qntk.theory.ensembles.haar import haar_kernel, haar_meta_kernel
from pennylane_qntk.theory.ensembles.moments import JointMoments, Moments
from pennylane_qntk.theory.ensembles.width import Preactivations, WidthScan
from pennylane_qntk.theory.estimates import ConcentrationScan, Estimate, ExponentialLaw, PowerLaw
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
from pennylane_qntk.theory.spectrum import Spectrum

__all__ = [
    "AlgorithmProjectors",
    "ConcentrationScan",
    "CorrectedDynamics",
    "DeltaScale",
    "Descent",
    "Dynamics",
    "ErrorBound",
    "Estimate",
    "ExponentialLaw",
    "FrozenDynamics",
    "HessianDynamics",
    "JointMoments",
    "LinearModel",
    "Moments",
    "PowerLaw",
    "Preactivations",
    "QuadraticModel",
    "Reliability",
    "ResidualSplit",
    "ScalingTerms",
    "ShotBudgets",
    "Spectrum",
    "WidthScan",
    "compare_budgets",
    "delta_kernel",
    "denoise",
    "doubled_kernel",
    "doubled_meta_kernel",
    "effective_kernel",
    "error_bound",
    "estimate_depolarizing",
    "failure_probability",
    "haar_kernel",
    "haar_meta_kernel",
    "kernel_blocks",
    "kernel_bound_from_norms",
    "kernel_bound_from_spreads",
    "kernel_drift",
    "meta_kernel",
    "required_shots",
    "scaling_terms",
    "single_output_residual",
    "smallest_ridge",
    "stack",
    "unstack",
]
