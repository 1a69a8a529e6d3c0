"""Figures of a report and of a comparison."""

from typing import TYPE_CHECKING

import numpy as np

from pennylane_qntk.plot.canvas import axis_or_new
from pennylane_qntk.results.comparison import Comparison
from pennylane_qntk.results.report import Report
from pennylane_qntk.support.checks import instance_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def report(report: Report, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the spectrum on a logarithmic axis and, with targets, bars for the labels' share in each mode.

    Args:
        report: The result of `diagnose`.
        ax: The axis to draw on. By default, that of a new figure.
    """
    instance_of(report, "report", Report, "Make one with pq.diagnose")
    ax = axis_or_new(ax)
    modes = np.arange(1, report.rank + 1)
    handles: list = ax.plot(modes, report.eigenvalues, "o-", markersize=4, label="eigenvalue")
    if report.noise_level:
        handles.append(ax.axhline(report.noise_level, color="gray", linestyle=":", label="shot noise"))
    ax.set(xlabel="mode", ylabel="eigenvalue", yscale="log" if report.rank else "linear")
    ax.locator_params(axis="x", integer=True)
    if report.label_shares is not None and report.rank:
        twin = ax.twinx()
        handles.append(twin.bar(modes, report.label_shares, color="C1", alpha=0.5, label="labels"))
        twin.set_ylabel("share of the labels")
        ax.set_zorder(twin.get_zorder() + 1)
        ax.patch.set_visible(False)
    ax.legend(handles=handles, loc="upper right")
    return ax


def comparison(comparison: Comparison, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each ansatz's forecast loss, best first, in a band of one standard error.

    Args:
        comparison: The result of `compare`.
        ax: The axis to draw on. By default, that of a new figure.
    """
    instance_of(comparison, "comparison", Comparison, "Make one with pq.compare")
    ax = axis_or_new(ax)
    for candidate in comparison.candidates:
        mean, error = candidate.curve
        (line,) = ax.plot(comparison.steps, mean, label=f"{candidate.name} (P = {candidate.n_weights})")
        ax.fill_between(comparison.steps, mean - error, mean + error, color=line.get_color(), alpha=0.2)
    ax.set(xlabel="step", ylabel="forecast loss", ylim=(0, None))
    ax.legend()
    return ax
