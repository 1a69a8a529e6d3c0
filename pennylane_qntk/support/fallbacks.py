"""Keeps the reason whenever a fast path gives way to a slower one, so that no error is swallowed."""

import inspect
import logging
import sys
import traceback
import warnings
from typing import NamedTuple

logger = logging.getLogger("pennylane_qntk")

_LIBRARIES = {
    *sys.stdlib_module_names,
    *("autograd", "autoray", "jax", "jaxlib", "numpy", "pennylane", "pennylane_qntk", "scipy", "torch"),
}
_already_warned: set[tuple[str, str, str, int]] = set()


class FallbackWarning(RuntimeWarning):
    """A call is right but much slower than it could be, because of the line of code that is named."""


class Fallback(NamedTuple):
    """Why a fast path was left for `slower_path`. `file` and `line` are in the user's code, if known."""

    slower_path: str
    reason: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f" ({self.file}, line {self.line})" if self.file else ""
        return f"{self.slower_path}, because {self.reason}{place}"

    def warn(self, advice: str) -> None:
        """Warn that the slower path costs much, once in a process for each cause."""
        if self not in _already_warned:
            _already_warned.add(self)
            message = f"The model is {self}. {advice}"
            warnings.warn_explicit(message, FallbackWarning, self.file or "<circuit>", self.line)


def fall_back(slower_path: str, reason: str, place: tuple[str, int] = ("", 0)) -> Fallback:
    """Log a fallback at level INFO, and return it for a plan to show."""
    fallback = Fallback(slower_path, reason, *place)
    logger.info("%s", fallback)
    return fallback


def is_library(module: str | None) -> bool:
    """Whether a module belongs to Python, to an array library, to PennyLane or to this package."""
    return (module or "").partition(".")[0] in _LIBRARIES


def user_line(error: BaseException | None = None) -> tuple[str, int]:
    """Return the innermost line of the user's code that `error` passed through, or that is running now."""
    running = traceback.walk_stack(inspect.currentframe())
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]) if error else running:
        if not is_library(frame.f_globals.get("__name__")):
            return frame.f_code.co_filename, line
    return "", 0
