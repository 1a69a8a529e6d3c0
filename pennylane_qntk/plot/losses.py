"""The loss of a real run and of its forecasts, against the training step."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pennylane_qntk.plot.canvas import axis_or_new, marker_for
from pennylane_qntk.results.forecast import Forecast
from pennylane_qntk.results.history import History
from pennylane_qntk.support.arrays import Array, finite_array, to_numpy
from pennylane_qntk.support.checks import instance_of, whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A loss is a square, so its rounding noise lies this far below the largest.
_ZERO_LOSS = 1e-32
_LOG_SCALE_SPAN = 1e3
_MOST_FORECAST_POINTS = 2001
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
        instance_of(history, "history", History, "Make one with pq.train")
        losses = to_numpy(history.loss, "history.loss")
        known = np.flatnonzero(np.isfinite(losses))
        if len(known):
            curves.append((known, losses[known], {"label": "gradient descent", "linewidth": 2.5}))
        steps = len(losses) - 1 if steps is None else steps
    if labelled:
        times = _times(_settling_step(labelled) if steps is None else steps)
        for (label, forecast), dashes in zip(labelled, itertools.cycle(_FORECAST_STYLES)):
            style = {"label": label, "linestyle": dashes}
            curves.append((times, to_numpy(forecast.loss(times), "forecasts"), style))
    if not curves:
        raise ValueError("There is no loss to draw. Pass a history that has recorded one, or forecasts.")

    ax = axis_or_new(ax)
    for times, values, style in curves:
        ax.plot(times, values, marker=marker_for(times), **style)
    _scale_loss(ax, np.concatenate([values for _, values, _ in curves]))
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def _labelled(forecasts: Any) -> list[tuple[str, Forecast]]:
    if forecasts is None:
        return []
    if isinstance(forecasts, Mapping):
        labelled = [(str(label), forecast) for label, forecast in forecasts.items()]
    elif isinstance(forecasts, list | tuple):
        labelled = [(f"forecast {number}", forecast) for number, forecast in enumerate(forecasts, 1)]
    else:
        labelled = [("forecast", forecasts)]
    what = "a Forecast, or a list or dict of them"
    for _, forecast in labelled:
        instance_of(forecast, "forecasts", Forecast, "Make one with pq.forecast", what)
    return labelled


def _settling_step(labelled: list[tuple[str, Forecast]]) -> int:
    """Return the step, from 10 to 10,000, by which the slowest mode has fallen, or grown, twentyfold."""
    slowest = abs(min(float(forecast.slowest_rate) for _, forecast in labelled))
    return math.ceil(np.clip(3 / slowest, 10, 10_000)) if slowest > 0 else 100


def _times(steps: Any) -> Array:
    """Return the steps at which to draw forecasts, from the last one or from a sequence of them."""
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
    """Make the y axis logarithmic if the losses span several decades."""
    positive = losses[np.isfinite(losses) & (losses > 0)]
    # A quadratic forecast can fall below zero, which a logarithmic scale would hide.
    if positive.size and not (losses < 0).any() and positive.max() > _LOG_SCALE_SPAN * positive.min():
        ax.set_yscale("log")
        # A forecast decays for ever, and would squeeze all that double precision can resolve into a corner.
        if positive.min() < _ZERO_LOSS * positive.max():
            ax.set_ylim(_ZERO_LOSS * positive.max(), 10 * positive.max())
