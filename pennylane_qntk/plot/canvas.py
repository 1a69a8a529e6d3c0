"""What the figures share: the axis, the check of their argument, and the marker of a curve."""

from typing import TYPE_CHECKING, Any

from pennylane_qntk.support.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axis_or_new(ax: "Axes | None") -> "Axes":
    """Return `ax`, or the axis of a new figure. Only the latter loads pyplot."""
    from matplotlib.axes import Axes

    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib axis, got {type(ax).__name__}. Pass one such as axes[0].")
    return ax


def require_result(value: Any, name: str, kind: type, verb: str) -> None:
    """Refuse a `value` that is not the `kind` of result which `verb` returns."""
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, got {type(value).__name__}. Make one with {verb}."
        )


def marker_for(steps: Array) -> str:
    """Return a marker for a curve of one point, whose line would be invisible, and none for a longer one."""
    return "o" if len(steps) == 1 else ""
