"""Quantum neural tangent kernels and training forecasts for any PennyLane circuit."""

import importlib
from typing import TYPE_CHECKING, Any

from pennylane_qntk import kernels, plot, templates, theory
from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.engines.options import Options
from pennylane_qntk.kernels.fidelity import fidelity_kernel
from pennylane_qntk.models.model import NotFiniteError
from pennylane_qntk.plugin.noisy_device import noisy_device
from pennylane_qntk.results.comparison import Candidate, Comparison
from pennylane_qntk.results.ensemble import Ensemble
from pennylane_qntk.results.ensemble_forecast import EnsembleForecast
from pennylane_qntk.results.expansion import Expansion
from pennylane_qntk.results.forecast import Forecast
from pennylane_qntk.results.history import History
from pennylane_qntk.results.plan import Plan
from pennylane_qntk.results.report import Report
from pennylane_qntk.results.saving import load, save
from pennylane_qntk.support.fallbacks import FallbackWarning
from pennylane_qntk.support.memory import TooLarge
from pennylane_qntk.transforms.compare import compare
from pennylane_qntk.transforms.concentration_scan import concentration_scan
from pennylane_qntk.transforms.diagnose import diagnose
from pennylane_qntk.transforms.dqntk import dqntk
from pennylane_qntk.transforms.ensemble import ensemble
from pennylane_qntk.transforms.forecast import forecast
from pennylane_qntk.transforms.jacobian import jacobian
from pennylane_qntk.transforms.kernel_models import PathKernel, TangentKernel
from pennylane_qntk.transforms.kernel_operator import kernel_operator
from pennylane_qntk.transforms.linearize import linearize
from pennylane_qntk.transforms.plan import plan
from pennylane_qntk.transforms.qntk import qntk
from pennylane_qntk.transforms.train import train
from pennylane_qntk.transforms.width_scan import width_scan

__all__ = [
    "Candidate",
    "Comparison",
    "Ensemble",
    "EnsembleForecast",
    "Expansion",
    "FallbackWarning",
    "Forecast",
    "History",
    "NotFiniteError",
    "Options",
    "PathKernel",
    "Plan",
    "Refused",
    "Report",
    "TangentKernel",
    "TooLarge",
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


if TYPE_CHECKING:
    from pennylane_qntk import nn as nn


def __getattr__(name: str) -> Any:
    if name == "nn":  # it loads torch, so it waits for its first use
        return importlib.import_module("pennylane_qntk.nn")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
