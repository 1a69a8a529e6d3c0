"""Loss, eigenvalues and kernel entries against the training step."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pennylane_qntk.plot.canvas import axis_or_new, require_history
from pennylane_qntk.results.forecast import Forecast
from pennylane_qntk.results.history import History
from pennylane_qntk.support.arrays import Array, finite_array, to_numpy
from pennylane_qntk.support.checks import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Eigenvalues and losses are squares, so their rounding noise lies this far below the largest.
_ZERO_EIGENVALUE, _ZERO_LOSS = 1e-16, 1e-32
_LOG_SCALE_SPAN = 1e3
_MOST_FORECAST_POINTS = 2001
_MOST_LEGEND_ROWS = 12
_FORECAST_STYLES = ("--", "-.", ":")


def loss(
    history: History | None = None,
    forecasts: Forecast | Sequence[Forecast] | Mapping[Any, Forecast] | None = None,
    *,
    steps: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the loss of a real run as a solid line, and forecasts of it as broken ones.

    The scale turns logarithmic if the loss spans more than three decades. NaN losses are skipped.

    Args:
        history: A `History`, or None to draw forecasts alone.
        forecasts: A `Forecast`, a list of them, or a dict from label to forecast.
        steps: The last step of the forecasts, or a sequence of steps at which to draw them. By default they
            end with the run, or without one when their slowest mode has decayed.
        ax: The axis to draw on. By default, that of a new figure.
    """
    labelled = _labelled(forecasts)
    curves: list[tuple[Array, Array, dict[str, Any]]] = []
    style: dict[str, Any]
    if history is not None:
        if isinstance(history, Forecast):
            raise TypeError("history must be a History, got Forecast. Pass it as forecasts=.")
        require_history(history)
        losses = to_numpy(history.loss, "history.loss")
        known = np.flatnonzero(np.isfinite(losses))
        if len(known):
            style = {"label": "gradient descent", "linewidth": 2.5, "marker": _marker(known)}
            curves.append((known, losses[known], style))
        steps = len(losses) - 1 if steps is None else steps
    if labelled:
        times = _times(_settling_step(labelled) if steps is None else steps)
        for (label, forecast), dashes in zip(labelled, itertools.cycle(_FORECAST_STYLES)):
            style = {"label": label, "linestyle": dashes, "marker": _marker(times)}
            curves.append((times, to_numpy(forecast.loss(times), "forecasts"), style))
    if not curves:
        raise ValueError("There is no loss to draw. Pass a history that has recorded one, or forecasts.")

    ax = axis_or_new(ax)
    for times, values, style in curves:
        ax.plot(times, values, **style)
    _scale_loss(ax, np.concatenate([values for _, values, _ in curves]))
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def eigenvalues(history: History, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the kernel's non-zero eigenvalues over training, on a logarithmic scale.

    Dashed lines mark the kernel frozen at the last recorded step.

    Args:
        history: A `History`.
        ax: The axis to draw on. By default, that of a new figure.
    """
    require_history(history)
    values = to_numpy(history.eigenvalues, "history.eigenvalues")
    is_nonzero = values > _ZERO_EIGENVALUE * values.max(axis=1, keepdims=True, initial=0)
    values = np.where(is_nonzero, values, np.nan)[:, is_nonzero.any(axis=0)]
    if not values.size:
        raise ValueError("The kernel in history is zero at every step. Start from other weights.")
    ax = axis_or_new(ax)
    from matplotlib import colormaps

    for curve, colour in zip(
        values.T, colormaps["viridis"](np.linspace(0, 0.9, values.shape[1])), strict=True
    ):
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
    require_history(history)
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
    (line,) = ax.plot(steps, values, marker=_marker(steps), **style)
    if np.isfinite(values[-1]):
        ax.plot(steps[[0, -1]], values[[-1, -1]], "--", color=line.get_color(), linewidth=0.8)


def _marker(steps: Array) -> str:
    """A line through one point is invisible."""
    return "o" if len(steps) == 1 else ""


def _labelled(forecasts: Any) -> list[tuple[str, Forecast]]:
    if forecasts is None:
        return []
    if isinstance(forecasts, Mapping):
        labelled = [(str(label), forecast) for label, forecast in forecasts.items()]
    elif isinstance(forecasts, list | tuple):
        labelled = [(f"forecast {number}", forecast) for number, forecast in enumerate(forecasts, 1)]
    else:
        labelled = [("forecast", forecasts)]
    for _, forecast in labelled:
        if not isinstance(forecast, Forecast):
            raise TypeError(
                f"forecasts must be a Forecast, or a list or dict of them, got {type(forecast).__name__}. "
                "Make one with pq.forecast."
            )
    return labelled


def _settling_step(labelled: list[tuple[str, Forecast]]) -> int:
    """Return the step, from 10 to 10,000, by which the slowest mode has fallen, or grown, twentyfold."""
    slowest = abs(min(float(forecast.slowest_rate) for _, forecast in labelled))
    return math.ceil(np.clip(3 / slowest, 10, 10_000)) if slowest > 0 else 100


def _times(steps: Any) -> Array:
    times = finite_array(steps, "steps")
    if not times.ndim:
        last = whole_number(times, "steps", minimum=0)
        if last < _MOST_FORECAST_POINTS:
            return np.arange(last + 1)
        # Half of the points crowd towards the start, where the fast modes decay.
        count = _MOST_FORECAST_POINTS // 2
        return np.unique(np.concatenate([np.linspace(0, last, count), np.geomspace(1, last, count)]).round())
    if times.ndim > 1 or not times.size or times.min() < 0:
        raise ValueError(
            f"steps must be the last step, or a flat sequence of steps from 0 up, got {steps!r}."
        )
    return np.sort(times)


def _scale_loss(ax: "Axes", losses: Array) -> None:
    positive = losses[np.isfinite(losses) & (losses > 0)]
    # A quadratic forecast can fall below zero, which a logarithmic scale would hide.
    if positive.size and not (losses < 0).any() and positive.max() > _LOG_SCALE_SPAN * positive.min():
        ax.set_yscale("log")
        # A forecast decays for ever, and would squeeze all that double precision can resolve into a corner.
        if positive.min() < _ZERO_LOSS * positive.max():
            ax.set_ylim(_ZERO_LOSS * positive.max(), 10 * positive.max())
