"""Figures of training runs, forecasts and kernels. Each function takes and returns a matplotlib axis."""

from pennylane_qntk.plot.advice import comparison, report
from pennylane_qntk.plot.kernels import eigenvalues, kernel, kernel_entries
from pennylane_qntk.plot.losses import loss
from pennylane_qntk.plot.scans import concentration_scan, width_scan

__all__ = [
    "comparison",
    "concentration_scan",
    "eigenvalues",
    "kernel",
    "kernel_entries",
    "loss",
    "report",
    "width_scan",
]
