"""Shows the progress of long work."""

import math
import time
from contextvars import ContextVar
from typing import Any, Self

_QUIET_SECONDS = 2.0
_is_inside_another = ContextVar("is_inside_another_progress", default=False)


class Progress:
    """A bar that appears at once (``show=True``), never (False), or when the work proves long (None).

    Only the outermost one shows, so the evaluations inside a training run have no bars of their own.
    """

    def __init__(self, total: int, show: bool | None, unit: str = "sample") -> None:
        self._total, self._unit, self.done = total, unit, 0
        is_silent = (show is not None and not show) or _is_inside_another.get()
        self._due = math.inf if is_silent else 0.0 if show else time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def __enter__(self) -> Self:
        if not self._due:
            self.advance(0)
        self._token = _is_inside_another.set(True)
        return self

    def advance(self, count: int) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self.done < self._total and time.monotonic() >= self._due:
            from tqdm.auto import tqdm  # slow to import, and most calls are short

            self._bar = tqdm(total=self._total, initial=self.done, unit=self._unit, desc="pennylane-qntk")

    def __exit__(self, *_: object) -> None:
        _is_inside_another.reset(self._token)
        if self._bar is not None:
            self._bar.close()
