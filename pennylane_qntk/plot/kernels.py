"""A kernel as a heat map, and its eigenvalues and entries against the training step."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pennylane_qntk.plot.canvas import axis_or_new, marker_for
from pennylane_qntk.results.history import History
from pennylane_qntk.support import checks
from pennylane_qntk.support.arrays import Array, to_numpy
from pennylane_qntk.support.checks import instance_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# An eigenvalue is a square, so its rounding noise lies this far below the largest.
_ZERO_EIGENVALUE = 1e-16
_MOST_LEGEND_ROWS = 12


def kernel(matrix_or_history: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a kernel as a heat map with a colour bar.

    Positive entries are red, negative ones blue and zero is white. A complex kernel is drawn by magnitude.

    Args:
        matrix_or_history: A matrix, which need not be square, or a `History`, for its last kernel.
        ax: The axis to draw on. By default, that of a new figure.
    """
    matrix = matrix_or_history.kernel(-1) if isinstance(matrix_or_history, History) else matrix_or_history
    matrix = checks.matrix(matrix, "matrix_or_history", allow_complex=True)
    ax = axis_or_new(ax)
    largest = np.abs(matrix).max() or 1.0
    aspect: Any = "equal" if matrix.shape[0] == matrix.shape[1] else "auto"
    if np.iscomplexobj(matrix):
        image, label = ax.imshow(np.abs(matrix), "Reds", aspect=aspect, vmin=0, vmax=largest), "|kernel|"
    else:
        image, label = ax.imshow(matrix, "RdBu_r", aspect=aspect, vmin=-largest, vmax=largest), "kernel"
    ax.figure.colorbar(image, ax=ax, label=label)
    ax.set(xlabel="column", ylabel="row")
    ax.locator_params(integer=True, min_n_ticks=1)
    return ax


def eigenvalues(history: History, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the kernel's non-zero eigenvalues over training, on a logarithmic scale.

    Dashed lines mark the kernel frozen at the last recorded step.

    Args:
        history: A `History`.
        ax: The axis to draw on. By default, that of a new figure.
    """
    instance_of(history, "history", History, "Make one with pq.train")
    values = to_numpy(history.eigenvalues, "history.eigenvalues")
    is_nonzero = values > _ZERO_EIGENVALUE * values.max(axis=1, keepdims=True, initial=0)
    values = np.where(is_nonzero, values, np.nan)[:, is_nonzero.any(axis=0)]
    if not values.size:
        raise ValueError("The kernel in history is zero at every step. Start from other weights.")
    ax = axis_or_new(ax)
    from matplotlib import colormaps

    colours = colormaps["viridis"](np.linspace(0, 0.9, values.shape[1]))
    for curve, colour in zip(values.T, colours, strict=True):
        _draw_settling(ax, history.steps, curve, color=colour)
    ax.set(xlabel="step", ylabel="kernel eigenvalue", yscale="log")
    return ax


def kernel_entries(
    history: History, entries: Sequence[tuple[int, int]] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draw entries of the kernel over training.

    Dashed lines mark the kernel frozen at the last recorded step. A complex entry off the diagonal gives
    two curves, its real and imaginary parts.

    Args:
        history: A `History`.
        entries: ``(row, column)`` pairs. By default, up to three on the diagonal and the three between those.
        ax: The axis to draw on. By default, that of a new figure.
    """
    instance_of(history, "history", History, "Make one with pq.train")
    if entries is None:
        rows = np.unique(np.linspace(0, math.prod(history.outputs.shape[1:]) - 1, 3).astype(int)).tolist()
        entries = [(row, row) for row in rows] + list(itertools.combinations(rows, 2))
    values = to_numpy(history.kernel_entries(entries), "history")
    curves = []
    for (row, column), curve in zip(entries, values.T, strict=True):
        name = f"K[{row}, {column}]"
        if np.iscomplexobj(curve) and row != column:
            curves += [(f"Re {name}", curve.real), (f"Im {name}", curve.imag)]
        else:
            curves.append((name, curve.real))
    ax = axis_or_new(ax)
    for label, curve in curves:
        _draw_settling(ax, history.steps, curve, label=label)
    ax.set(xlabel="step", ylabel="kernel entry")
    if len(curves) <= _MOST_LEGEND_ROWS:
        # Beside the axis, since the dashed lines leave no free space inside it.
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    return ax


def _draw_settling(ax: "Axes", steps: Array, values: Array, **style: Any) -> None:
    """Draw a curve, and a dashed line at its last value."""
    (line,) = ax.plot(steps, values, marker=marker_for(steps), **style)
    if np.isfinite(values[-1]):
        ax.plot(steps[[0, -1]], values[[-1, -1]], "--", color=line.get_color(), linewidth=0.8)
