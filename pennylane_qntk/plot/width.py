"""Measurements against width, with their fitted power laws."""

from typing import TYPE_CHECKING, Any

from pennylane_qntk.plot.laws import draw_laws, labelled
from pennylane_qntk.theory.ensembles.width import WidthScan
from pennylane_qntk.theory.estimates import PowerLaw

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def width_scan(scan: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw points with error bars and their fitted lines on logarithmic axes. The legend gives the slopes.

    Args:
        scan: A `WidthScan`, one of its `PowerLaw` members, or a dict from label to `PowerLaw`.
        ax: The axis to draw on. By default, that of a new figure.
    """
    ax = draw_laws(labelled(scan, WidthScan, PowerLaw, "pq.width_scan"), "slope", ax)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlabel("width")
    return ax
