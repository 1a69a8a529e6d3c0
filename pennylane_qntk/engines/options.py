"""The options that every transform shares."""

import difflib
import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from pennylane_qntk.arrays import one_of, whole_number
from pennylane_qntk.circuits.arguments import AUTO, Reference
from pennylane_qntk.engines.memory import default_limit


@dataclass(frozen=True, kw_only=True, init=False)
class Options:
    """How a transform reads and runs a circuit.

    Attributes:
        inputs: The argument that holds the data, by name or position, or None if there is none. By default
            it is the one called ``inputs``, ``x``, ``X``, ``features`` or ``data``.
        argnums: The arguments that train, by name or position. By default those marked ``requires_grad``,
            or else every floating array.
        amplitudes: For a circuit that returns ``qp.state()``, the indices of the amplitudes to keep.
        engine: ``"auto"`` uses the compiled simulator where it gives the device's own numbers.
            ``"device"`` always runs on the device.
        jit: Read the circuit once for each shape of arguments, not at every call. As with ``jax.jit``, a
            later change to a global or a closure is then not seen.
        max_memory: The most bytes to use. By default, half of the machine's or the container's memory.
        executor: A ``concurrent.futures`` executor or a Dask client, to spread the samples over.
        mitigation: ``"readout"`` calibrates the measured qubits once a run, and undoes their readout errors.
        seed: An integer that reproduces the shots of a run, or a NumPy generator to draw them from.
        max_executions: The most circuits times shots that one run may spend. By default, 100 million on
            a remote backend and no limit elsewhere.
        max_job_executions: The most circuits times shots in one remote job, if below the backend's limit.
        checkpoint: The folder in which remote runs record their jobs, so that the same call resumes them.
            By default, ``pennylane-qntk/jobs`` in the user's data folder.
        progress: Show a progress bar always, never, or (None) once a call has taken two seconds.
    """

    inputs: Reference | None = AUTO
    argnums: Reference | Sequence[Reference] | None = None
    amplitudes: Sequence[int] | None = None
    engine: str = "auto"
    jit: bool = False
    max_memory: int | None = None
    executor: Any = None
    mitigation: str | None = None
    seed: int | np.random.Generator | None = None
    max_executions: int | None = None
    max_job_executions: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool | None = None
    # A field, so that copies made by `dataclasses.replace` keep it.
    _given: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __init__(self, **options: Any) -> None:
        for name in options:
            if name not in _DEFAULTS:
                raise TypeError(_unknown_option(name))
        vars(self).update(_DEFAULTS | {"_given": tuple(options)} | options)
        self._check()

    @property
    def given(self) -> dict[str, Any]:
        """The options that the caller named, with their values, even those that equal the default."""
        return {name: getattr(self, name) for name in self._given}

    def _check(self) -> None:
        one_of(self.engine, "engine", ("auto", "device"))
        one_of(self.jit, "jit", (False, True))
        one_of(self.progress, "progress", (None, False, True))
        one_of(self.mitigation, "mitigation", (None, "readout"))
        self.memory_limit()
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise TypeError(
                f"executor must be a concurrent.futures executor or a Dask client, got {self.executor!r}."
            )
        if self.max_executions is not None:
            whole_number(self.max_executions, "max_executions")
        if self.max_job_executions is not None:
            whole_number(self.max_job_executions, "max_job_executions")
        if self.checkpoint is not None and not isinstance(self.checkpoint, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a folder, got {self.checkpoint!r}.")
        if self.seed is not None and not isinstance(self.seed, np.random.Generator):
            object.__setattr__(self, "seed", whole_number(self.seed, "seed", minimum=0))
        if self.amplitudes is not None:
            indices = tuple(
                whole_number(index, "amplitudes", minimum=0) for index in np.ravel(self.amplitudes)
            )
            if not indices:
                raise ValueError(
                    "amplitudes is empty. List the indices to keep, or leave it out to keep all."
                )
            object.__setattr__(self, "amplitudes", indices)

    def memory_limit(self) -> int:
        return default_limit() if self.max_memory is None else whole_number(self.max_memory, "max_memory")


_DEFAULTS = {option.name: option.default for option in fields(Options)}


def _unknown_option(name: str) -> str:
    """Return the message for a misspelt option, which lists those of the function that it was passed to."""
    receiver, names = _receiver_of(name)
    names += [shared for shared in _DEFAULTS if shared not in names and not shared.startswith("_")]
    closest = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {closest[0]}=?" if closest else ""
    return f"{receiver} has no option {name}=.{hint} Its options are {', '.join(names)}."


def _receiver_of(name: str) -> tuple[str, list[str]]:
    """Return the function of this package that was given `name`, and the keywords that it takes."""
    receiver, keywords, passed_on = "Options", list[str](), list[str]()
    for caller in inspect.stack(context=0):
        code, (named, _, rest, values) = caller.frame.f_code, inspect.getargvalues(caller.frame)
        is_ours = caller.frame.f_globals.get("__name__", "").startswith("pennylane_qntk.")
        if is_ours and rest is not None and name in values.get(rest, ()):
            taken = [keyword for keyword in named[code.co_posonlyargcount :] if keyword != "self"]
            if taken or receiver == "Options":  # else it only wraps the receiver
                receiver, keywords = code.co_qualname.partition(".")[0], taken
            passed_on += named[code.co_argcount :]
    return receiver, list(dict.fromkeys(keywords + passed_on))
