"""Quantum neural tangent kernels and training forecasts for any PennyLane circuit."""

import importlib
from typing import Any

from pennylane_qntk import kernels, plot, templates, theory
from pennylane_qntk.engines.noisy import noisy_device
from pennylane_qntk.engines.options import Options
from pennylane_qntk.fallbacks import FallbackWarning
from pennylane_qntk.kernels.fidelity import fidelity_kernel
from pennylane_qntk.results.comparison import Comparison
from pennylane_qntk.results.ensemble_forecast import EnsembleForecast
from pennylane_qntk.results.expansion import Expansion
from pennylane_qntk.results.forecast import Forecast
from pennylane_qntk.results.history import History
from pennylane_qntk.results.report import Report
from pennylane_qntk.results.saving import load, save
from pennylane_qntk.transforms.comparison import compare
from pennylane_qntk.transforms.concentration import concentration_scan
from pennylane_qntk.transforms.diagnosis import diagnose
from pennylane_qntk.transforms.ensembles import Ensemble, ensemble
from pennylane_qntk.transforms.forecasting import forecast
from pennylane_qntk.transforms.kernel_models import PathKernel, TangentKernel
from pennylane_qntk.transforms.kernels import jacobian, qntk
from pennylane_qntk.transforms.linearization import kernel_operator, linearize
from pennylane_qntk.transforms.meta_kernel import dqntk
from pennylane_qntk.transforms.planning import Plan, plan
from pennylane_qntk.transforms.training import train
from pennylane_qntk.transforms.width import width_scan

__all__ = [
    "Comparison",
    "Ensemble",
    "EnsembleForecast",
    "Expansion",
    "FallbackWarning",
    "Forecast",
    "History",
    "Options",
    "PathKernel",
    "Plan",
    "Report",
    "TangentKernel",
    "compare",
    "concentration_scan",
    "diagnose",
    "dqntk",
    "ensemble",
    "fidelity_kernel",
    "forecast",
    "jacobian",
    "kernel_operator",
    "kernels",
    "linearize",
    "load",
    "noisy_device",
    "plan",
    "plot",
    "qntk",
    "save",
    "templates",
    "theory",
    "train",
    "width_scan",
]


def __getattr__(name: str) -> Any:
    if name == "nn":  # it loads torch, so it waits for its first use
        return importlib.import_module("pennylane_qntk.nn")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
