"""Saves results and loads them again. The names written here are the file format: never rename one."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from pennylane_qntk.engines.options import Options
from pennylane_qntk.inputs.binding import ArgumentNames
from pennylane_qntk.inputs.weights import WeightTree
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.results import archive
from pennylane_qntk.results.forecast import Forecast
from pennylane_qntk.results.history import History, Record
from pennylane_qntk.results.report import Report
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.training.forecast_inputs import ForecastInputs
from pennylane_qntk.training.losses import checked_loss
from pennylane_qntk.training.optimizers import SGD

_RULE = ("learning_rate", "momentum", "nesterov", "decay", "pull", "velocity")
_RECORD = ("step", "weights", "outputs", "jacobian", "test_outputs", "bias")
_FORECAST = (
    *("theory", "loss_library", "flow", "rank_tolerance", "noise_floor", "targets"),
    *("outputs", "jacobian", "test_outputs", "test_jacobian"),
    *("curvature", "directions", "derivatives", "test_derivatives"),
    *("output_errors", "error_shares"),
)
# Version 1 stored no noise of the outputs, so its forecasts keep the losses that they were saved with.
_ADDED_IN_VERSION_2 = {"output_errors": None, "error_shares": None}


def save(result: History | Forecast | Report, path: str | os.PathLike[str]) -> None:
    """Write a `History`, `Forecast` or `Report` to exactly this path, replacing any file that is there.

    The file holds numbers and text only. If writing fails, the old file is left whole.
    """
    if isinstance(result, History):
        kind, content = "History", _history_content(result)
    elif isinstance(result, Forecast):
        kind, content = "Forecast", _forecast_content(result)
    elif isinstance(result, Report):
        kind, content = "Report", result.to_dict()
    else:
        raise TypeError(
            f"result must be a History, Forecast or Report, got {type(result).__name__}. "
            "Call save(result, path), and use numpy.save for arrays."
        )
    archive.write(Path(path), kind, content)


def load(
    path: str | os.PathLike[str], *, loss: Any = None, max_memory: int | None = None
) -> History | Forecast | Report | Any:
    """Read what `save` wrote. It needs no circuit, runs no stored code, and gives NumPy arrays.

    Args:
        path: The file.
        loss: For a forecast with a loss of your own, that loss again, since a file holds no code.
        max_memory: The most bytes that a method of the result may use, as in `Options`.
    """
    path, limit = Path(path), Options(max_memory=max_memory).memory_limit()
    kind, content = archive.read(path)
    if kind not in ("History", "Forecast", "Report") or not isinstance(content, dict):
        raise ValueError(f"{path} holds a {kind}, which this release cannot read. Upgrade pennylane-qntk.")
    if kind == "Report" and (unknown := set(content) - {field.name for field in dataclasses.fields(Report)}):
        raise ValueError(f"{path} has the unknown fields {sorted(unknown)}. Upgrade pennylane-qntk.")
    has_own_loss = "starting_loss" in content
    if has_own_loss and loss is None:
        raise ValueError(f"{path} is a forecast for a loss of your own. Pass that loss again, as loss=.")
    if loss is not None:
        loss = checked_loss(loss)
        is_same_name = isinstance(loss, str) and kind != "History" and loss == content.get("loss")
        if not is_same_name and not (has_own_loss and callable(loss)):
            raise ValueError(f"loss={loss!r} is not what {path} was made with. Give only a loss of your own.")
    try:
        if kind != "Forecast":
            return _history(content, limit) if kind == "History" else Report(**content)
        forecast = _forecast(_ADDED_IN_VERSION_2 | content, loss, limit)
    except (LookupError, TypeError, ValueError) as error:
        if has_own_loss and isinstance(error, ValueError):
            raise
        raise archive.damaged(path, f"{type(error).__name__}: {error}") from error
    if has_own_loss and not math.isclose(forecast.loss(0), content["starting_loss"], rel_tol=1e-9):
        raise ValueError(
            f"loss starts at {forecast.loss(0):.10g}, but the loss of {path} started at "
            f"{content['starting_loss']:.10g}. Pass the loss that the forecast was made with."
        )
    return forecast


def _named(source: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _view_content(view: View) -> dict[str, Any]:
    return {
        "shape": view.train.shape,
        "test_shape": None if view.test is None else view.test.shape,
        "is_complex": view.train.is_complex,
        "structure": view.tree.structure,
    }


def _view(content: dict[str, Any], max_memory: int) -> View:
    train = Layout(tuple(content["shape"]), content["is_complex"])
    test = None if content["test_shape"] is None else Layout(content["test_shape"], train.is_complex)
    return View(train, test, lambda array: array, WeightTree(content["structure"]), max_memory)


def _unscaled(weights: Array, content: dict[str, Any]) -> Array:
    """Return the model's weights. A file with a ``rescaling`` holds the ``u`` of `SGD.about`."""
    start, scales = content["rescaling"] or (0, 1)
    return start + scales * weights


def _history_content(history: History) -> dict[str, Any]:
    return _view_content(history.view) | {
        "rescaling": None,
        "loss": history.loss,
        "status": history.status,
        "arguments": history.arguments and history.arguments._asdict(),
        "records": [_named(record, _RECORD) for record in history.records],
    }


def _history(content: dict[str, Any], max_memory: int) -> History:
    records = [
        Record(**record | {"weights": _unscaled(record["weights"], content)}) for record in content["records"]
    ]
    arguments = ArgumentNames(**content["arguments"]) if content.get("arguments") else None
    return History(content["loss"], records, content["status"], _view(content, max_memory), arguments)


def _forecast_content(forecast: Forecast) -> dict[str, Any]:
    inputs = forecast.inputs
    loss = {"starting_loss": float(forecast.loss(0))} if callable(inputs.loss) else {"loss": inputs.loss}
    weights: dict[str, Any] = {"weights": inputs.weights, "rescaling": None}
    if inputs.scales is not None:
        weights = {"weights": 0 * inputs.weights, "rescaling": (inputs.weights, inputs.scales)}
    fields = _named(inputs, _FORECAST) | _named(inputs.rule, _RULE)
    return _view_content(forecast.view) | fields | loss | weights


def _forecast(content: dict[str, Any], loss: Any, max_memory: int) -> Forecast:
    inputs = ForecastInputs(
        loss=checked_loss(content["loss"]) if loss is None else loss,
        rule=SGD(**{name: content[name] for name in _RULE}),
        weights=_unscaled(content["weights"], content),
        scales=content["rescaling"] and content["rescaling"][1],
        **{name: content[name] for name in _FORECAST},
    )
    return Forecast(inputs, _view(content, max_memory))
