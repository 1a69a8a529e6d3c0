"""The options that every transform shares."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict, TypeVar

import numpy as np

from pennylane_qntk.inputs.binding import AUTO, Reference
from pennylane_qntk.support.checks import checked_seed, one_of, whole_number
from pennylane_qntk.support.memory import default_limit

Function = TypeVar("Function", bound=Callable[..., Any])
_CALL_KEYWORDS = ("y", "x_test", "x2", "contract")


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
        seed: An integer that reproduces the shots of a run, or a NumPy or torch generator to draw them from.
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
        _require_known(options, _DEFAULTS, "Options")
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
        object.__setattr__(self, "seed", checked_seed(self.seed))
        if self.amplitudes is not None:
            indices = [whole_number(index, "amplitudes", minimum=0) for index in np.ravel(self.amplitudes)]
            if not indices:
                raise ValueError(
                    "amplitudes is empty. List the indices to keep, or leave it out to keep all."
                )
            object.__setattr__(self, "amplitudes", tuple(indices))

    def memory_limit(self) -> int:
        return default_limit() if self.max_memory is None else whole_number(self.max_memory, "max_memory")


_DEFAULTS = {option.name: option.default for option in fields(Options)}
_PARAMETERS = [
    inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type)
    for each in fields(Options)
    if each.repr
]
Options.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]


class SeedlessKeywords(TypedDict, total=False):
    """`Options` as keywords, for editors and type checkers, without the seed that some functions declare."""

    inputs: Reference | None
    argnums: Reference | Sequence[Reference] | None
    amplitudes: Sequence[int] | None
    engine: Literal["auto", "device"]
    jit: bool
    max_memory: int | None
    executor: Any
    mitigation: Literal["readout"] | None
    max_executions: int | None
    max_job_executions: int | None
    checkpoint: str | os.PathLike[str] | None
    progress: bool | None


class Keywords(SeedlessKeywords, total=False):
    """All of `Options` as keywords."""

    seed: int | np.random.Generator | None


def takes_options(function: Function, passed_to: Callable[..., Any] | None = None) -> Function:
    """Spell out the ``**options`` of `function` in its signature, and refuse any other keyword.

    They are the fields of `Options`, or the keywords of the function that they are `passed_to`.
    """
    declared = inspect.signature(function)
    parameters = {name: p for name, p in declared.parameters.items() if p.kind is not p.VAR_KEYWORD}
    for name, option in inspect.signature(passed_to or Options).parameters.items():
        if option.kind is option.KEYWORD_ONLY:
            parameters.setdefault(name, option)
    by_keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    names = [name for name, p in parameters.items() if p.kind in by_keyword and name != "self"]

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _require_known(kwargs, names, function.__qualname__.partition(".")[0])
        return function(*args, **kwargs)

    checked.__signature__ = declared.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    return checked  # type: ignore[return-value]


def _require_known(given: Iterable[str], names: Collection[str], receiver: str) -> None:
    for name in given:
        if name in names:
            continue
        if name in _CALL_KEYWORDS:
            raise TypeError(
                f"{name}= is not an option. Pass it with the model's arguments, in the second call: "
                f"transform(model)(..., {name}=...)."
            )
        closest = difflib.get_close_matches(name, names, n=1)
        hint = f" Did you mean {closest[0]}=?" if closest else ""
        listed = ", ".join(known for known in names if not known.startswith("_"))
        raise TypeError(f"{receiver} has no option {name}=.{hint} Its options are {listed}.")
