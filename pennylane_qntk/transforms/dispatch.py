"""Makes one computation on a `Problem` usable as a function and as a decorator."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from pennylane_qntk.circuits.arguments import require_same_index
from pennylane_qntk.engines.circuit_model import one_run
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.qnode_models import QNodeModels
from pennylane_qntk.transforms.call_checks import CallChecks
from pennylane_qntk.transforms.problem import Problem

Computation = Callable[..., Any]


def apply(model: Any, compute: Computation, keywords: Sequence[str], options: dict[str, Any]) -> Any:
    """Return `model` transformed, or a decorator if it is None.

    The result takes the model's own arguments, and passes `keywords` on to ``compute(problem, ...)``.
    """
    if misplaced := [name for name in keywords if name in options]:
        raise TypeError(
            f"{misplaced[0]}= is not an option. Pass it with the model's arguments, in the second call: "
            f"transform(model)(..., {misplaced[0]}=...)."
        )
    checked = Options(**options)
    if model is None:
        return lambda model: apply(model, compute, keywords, options)
    models: Any
    check_call: CallChecks | None = None
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from pennylane_qntk.nn.module_model import ModuleModels

        models, function, clashes = ModuleModels(model, checked), model.forward, []
    else:
        models, function = QNodeModels(model, checked), model.func
        clashes = [name for name in keywords if name in models.signature.parameters]
        check_call = CallChecks(function, models.binder)

    @functools.wraps(function, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        for name in clashes:
            if name in kwargs and name not in models.signature.bind_partial(*args).arguments:
                raise TypeError(
                    f"{name}= belongs to the transform, but the circuit has an argument {name} too. "
                    "Pass the circuit's by position, or rename it."
                )
        call_options = {name: kwargs.pop(name) for name in keywords if name in kwargs}
        bound_model, call = models(args, kwargs)
        if "y" in call_options:
            require_same_index(call.data.row_index, call.data.name, call_options["y"])
        with one_run(bound_model) as ledger:
            ledger.call = ledger.call or (compute, call_options, args, kwargs)
            if check_call is not None:
                check_call(bound_model, call)
            return compute(Problem(bound_model, call, (args, kwargs)), **call_options)

    return transformed
