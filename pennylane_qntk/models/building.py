"""The one function that turns what a user passes as a model into a `Model`."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import pennylane as qp

from pennylane_qntk.engines.options import Options
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.qnodes import QNodeBuilder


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
