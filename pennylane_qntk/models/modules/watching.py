"""Watches a forward pass for what has no single kernel, random numbers and shots, and for its memory."""

import inspect
import pickle
import random
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pennylane as qp
import torch
from torch.overrides import TorchFunctionMode

from pennylane_qntk.support import compat

Result = TypeVar("Result")

# PennyLane enters this with the transformed tapes, and reads their tensors before it sends any.
_EXECUTION = inspect.unwrap(qp.workflow.run).__code__
_NUMPY_GLOBAL: Any = np.random


class Watch(TorchFunctionMode):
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
    # A remote backend samples even if no shots were asked for.
    if any(tape.shots for tape in tapes) or hasattr(device, "service"):
        raise ValueError(
            "The module calls a QNode with shots directly, so its shot noise and its cost cannot be "
            "accounted for. Put the QNode in a pq.nn.QuantumLayer."
        )


def without_randomness(run: Callable[[], Result], modules: Iterable[Any], device: Any) -> Result:
    """Return ``run()``, and refuse it if it draws from a global generator or one that `modules` hold."""
    streams = _streams(modules, device)
    saved = [get() for get, _ in streams]

    def states() -> list[bytes]:
        return [_fingerprint(get()) for get, _ in streams]

    before, result = states(), run()
    if (between := states()) == before:
        return result
    run()  # code that sets its own seed ends in the same state each time
    is_random = states() != between
    for (_, restore), state in zip(streams, saved, strict=True):
        restore(state)
    if is_random:
        raise ValueError(
            "The module draws random numbers in its forward pass, so it has no single kernel. "
            "Call model.eval() first, or take the random step out."
        )
    return result


def _fingerprint(state: Any) -> bytes:
    return state.numpy().tobytes() if torch.is_tensor(state) else pickle.dumps(state)


def _streams(modules: Iterable[Any], device: Any) -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Return the functions that get and set the state of each generator."""
    streams: list[Any] = [
        (torch.get_rng_state, torch.set_rng_state),
        (_NUMPY_GLOBAL.get_state, _NUMPY_GLOBAL.set_state),
        (random.getstate, random.setstate),
    ]
    held = [value for module in modules for value in vars(module).values()]
    if device.type == "cuda":
        held.append(torch.cuda.default_generators[device.index])
    for value in held:
        if isinstance(value, torch.Generator | np.random.RandomState):
            streams.append((value.get_state, value.set_state))
        elif type(value) is random.Random:
            streams.append((value.getstate, value.setstate))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            streams.append((partial(getattr, bits, "state"), partial(setattr, bits, "state")))
    return streams
