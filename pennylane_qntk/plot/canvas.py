"""What the figures share: the axis, and the marker of a curve."""

from typing import TYPE_CHECKING

from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.checks import instance_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axis_or_new(ax: "Axes | None") -> "Axes":
    """Return `ax`, or the axis of a new figure. Only the latter loads pyplot."""
    from matplotlib.axes import Axes

    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(layout="constrained")[1]
    instance_of(ax, "ax", Axes, "Pass one such as axes[0]", "one matplotlib axis")
    return ax


def marker_for(steps: Array) -> str:
    """Return a marker for a curve of one point, whose line would be invisible, and none for a longer one."""
    return "o" if len(steps) == 1 else ""
