"""Watches a forward pass: refuses random numbers and unaccounted shots, and measures its memory."""

import contextlib
import inspect
import random
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import pennylane as qp
import torch
from torch.overrides import TorchFunctionMode

from pennylane_qntk.circuits.randomness import generators_among, states_of
from pennylane_qntk.support import compat

Result = TypeVar("Result")

# PennyLane enters this with the transformed tapes, and reads their tensors before it sends any.
_EXECUTION = inspect.unwrap(qp.workflow.run).__code__


class ForwardWatch(TorchFunctionMode):
    """Refuses a QNode with shots before it runs, and adds up the bytes of the tensors that are made."""

    made_bytes = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code is _EXECUTION:
                _refuse_sampling(frame.f_locals["tapes"], frame.f_locals["device"])
        result = function(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, torch.Tensor) and compat.viewed_tensor(part) is None:
                self.made_bytes += part.numel() * part.element_size()
        return result


def _refuse_sampling(tapes: Any, device: Any) -> None:
    # A remote backend samples even if no shots were asked for. `traits_of` would miss a subclass of one.
    if any(tape.shots for tape in tapes) or hasattr(device, "service"):
        raise ValueError(
            "The module calls a QNode with shots directly, so its shot noise and its cost cannot be "
            "accounted for. Put the QNode in a pq.nn.QuantumLayer."
        )


def without_randomness(run: Callable[[], Result], modules: Iterable[Any], device: Any) -> Result:
    """Return ``run()``, and refuse it if it draws from a global generator or one that `modules` hold."""
    held = [value for module in modules for value in vars(module).values()]
    if device.type == "cuda":
        held.append(torch.cuda.default_generators[device.index])
    generators = generators_among(held)
    rewind = rewinding(generators)
    before, result = states_of(generators), run()
    if (between := states_of(generators)) == before:
        return result
    with rewind:
        run()  # code that sets its own seed ends in the same state each time
        is_random = states_of(generators) != between
    if is_random:
        raise ValueError(
            "The module draws random numbers in its forward pass, so it has no single kernel. "
            "Call model.eval() first, or take the random step out."
        )
    return result


def rewinding(values: Iterable[Any]) -> contextlib.ExitStack:
    """Return a context whose exit puts the random generators among `values` back as they are now."""
    stack = contextlib.ExitStack()
    for value in values:
        if isinstance(value, torch.Generator | np.random.RandomState):
            stack.callback(value.set_state, value.get_state())
        elif value is random or type(value) is random.Random:
            stack.callback(value.setstate, value.getstate())
        elif isinstance(value, np.random.Generator):
            stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    return stack
