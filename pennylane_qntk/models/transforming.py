"""Gives a computation on a `Model` the shape of every verb: ``verb(model, **options)(*arguments, y=...)``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from pennylane_qntk.engines.options import Options, takes_options
from pennylane_qntk.inputs.data import require_same_index
from pennylane_qntk.models.building import builder_for

Settings = ParamSpec("Settings")
Result = TypeVar("Result", covariant=True)
# A QNode or a torch module.
Subject = Callable[..., Any]
_NAMES_AND_DOCSTRING = ("__module__", "__name__", "__qualname__", "__doc__")


class Verb(Protocol[Settings, Result]):
    """A transform, which is called with a model or used as a decorator."""

    @overload
    def __call__(self, model: Subject, /, *args: Settings.args, **kwargs: Settings.kwargs) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, /, *args: Settings.args, **kwargs: Settings.kwargs) -> Callable[[Subject], Result]: ...


class OfArguments(Protocol[Result]):
    def __call__(self, *args: Any, **kwargs: Any) -> Result: ...


class WithSecondBatch(Protocol[Result]):
    def __call__(self, *args: Any, x2: Any = None, **kwargs: Any) -> Result: ...


class WithTargets(Protocol[Result]):
    def __call__(self, *args: Any, y: Any = None, **kwargs: Any) -> Result: ...


class WithTestData(Protocol[Result]):
    def __call__(self, *args: Any, x_test: Any = None, **kwargs: Any) -> Result: ...


class WithTargetsAndTestData(Protocol[Result]):
    def __call__(self, *args: Any, y: Any = None, x_test: Any = None, **kwargs: Any) -> Result: ...


def verb(function: Callable[Concatenate[Subject | None, Settings], Result]) -> Verb[Settings, Result]:
    """Mark a transform, so that ``help`` shows its options and type checkers know both ways to call it."""
    return cast(Any, takes_options(function))


def transform(subject: Subject | None, compute: Callable[..., Any], options: Any) -> Any:
    """Return the function that takes the arguments of `subject`, and returns ``compute(model, ...)``.

    That function also takes the keyword-only parameters of `compute`. Without a subject, return a decorator.
    """
    checked = Options(**options)
    if subject is None:
        return lambda subject: transform(subject, compute, options)
    builder, wanted = builder_for(subject, checked), inspect.signature(compute)
    keywords = {name: p for name, p in wanted.parameters.items() if p.kind is p.KEYWORD_ONLY}
    clashes = [name for name in keywords if name in builder.signature.parameters]

    @functools.wraps(builder.function, assigned=_NAMES_AND_DOCSTRING, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        for name in clashes:
            if name in kwargs and name not in builder.signature.bind_partial(*args).arguments:
                raise TypeError(
                    f"{name}= belongs to the transform, but the circuit has an argument {name} too. "
                    "Pass the circuit's by position, or rename it."
                )
        given = {name: kwargs.pop(name) for name in keywords if name in kwargs}
        model = builder(args, kwargs)
        if "y" in given:
            require_same_index(model.data.row_index, model.data.name, given["y"])
        model.run.call = compute, given, args, kwargs
        with model.run:
            return compute(model, **given)

    added = [keywords[name] for name in keywords if name not in clashes]
    parameters = sorted([*builder.signature.parameters.values(), *added], key=lambda p: p.kind)
    transformed.__signature__ = wanted.replace(parameters=parameters)  # type: ignore[attr-defined]
    return transformed
