"""Turns what a user passes as a model into a `Model`. No other module asks which kind it is."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import pennylane as qp

from pennylane_qntk.engines.options import Options
from pennylane_qntk.inputs.binding import Binder, Reference
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.qnodes import QNodeBuilder
from pennylane_qntk.support.arrays import Array, to_numpy


class Builder(Protocol):
    """Makes the `Model` for each call of one QNode or module, whose code is `function`."""

    function: Callable[..., Any]
    signature: inspect.Signature

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Model: ...


def builder_for(subject: Any, options: Options) -> Builder:
    """Return the builder for a QNode or a torch module. A new kind of model adds its case here."""
    if isinstance(subject, qp.QNode):
        return QNodeBuilder(subject, options)
    if "torch" in sys.modules and isinstance(subject, sys.modules["torch"].nn.Module):
        from pennylane_qntk.models.modules.model import ModuleBuilder

        return ModuleBuilder(subject, options)
    raise TypeError(
        f"Expected a QNode or a torch module, got {subject!r}. Decorate a circuit with "
        "@qp.qnode(device). For a function around a QNode, move its steps into the measurement, as "
        "in qp.expval(scale * qp.Z(0) + bias * qp.I(0)), or make it a torch module."
    )


def held_arrays(subject: Any, trained: bool) -> dict[str, Array]:
    """Return copies of the arrays that a module holds, those that train or the others. A QNode holds none."""
    if isinstance(subject, qp.QNode):
        return {}
    arrays = [(name, value) for name, value in subject.named_parameters() if value.requires_grad == trained]
    if not trained:
        arrays += subject.named_buffers()
    return {name: to_numpy(value, name).copy() for name, value in arrays}


def data_place(subject: Any, inputs: Reference | None) -> tuple[int, str]:
    """Return the position and the name of the argument that takes the data."""
    if not isinstance(subject, qp.QNode):
        return 0, ""
    binder = Binder(subject.func, inputs, needs_data=True)
    parameters, name = binder.signature.parameters, binder.data_name()
    if name is None:
        raise ValueError("A kernel needs data, but the circuit takes no arguments. Give it one for the data.")
    is_keyword = parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    return sys.maxsize if is_keyword else list(parameters).index(name), name
