"""What ``jit=True`` keeps between the calls of a QNode."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from pennylane_qntk.circuits.fingerprint import Opaque, fingerprint
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.models.qnode_settings import SettingsKey
from pennylane_qntk.support.fallbacks import Fallback, fall_back, user_line
from pennylane_qntk.support.forks import fork_safe_lock

Kept = TypeVar("Kept")


class JitCache(Generic[Kept]):
    """Keeps what has been read from a QNode, for each form of its arguments and each of its settings."""

    def __init__(self, qnode: Any, is_on: bool) -> None:
        self._is_on, self._settings = is_on, SettingsKey(qnode)
        self._readings: LRUCache[Hashable, Kept] = LRUCache(16)
        self._last: tuple[Hashable, Any] = None, None
        self._lock = fork_safe_lock()
        self.fallback: Fallback | None = None

    def get(self, call: Call, variant: Hashable, read: Callable[[], Kept]) -> Kept:
        """Return the result of `read`, from an earlier call like this one with the same `variant` if any."""
        if not self._is_on:
            return read()
        try:
            constants = fingerprint(call.slots, opens_objects=True)
        except Opaque:
            reason = "an argument holds an object whose changes jit=True would miss"
            self.fallback = fall_back("read at every call", reason, user_line())
            self.fallback.warn("Pass the circuit only the numbers that it needs.")
            return read()
        self.fallback = None
        key = call.data.shape, call.data.type, variant, constants, self._settings()
        last_key, reading = self._last
        if key != last_key:  # comparing is quicker than hashing
            with self._lock:
                reading = self._readings.get(key)
                if reading is None:
                    reading = self._readings[key] = read()
            self._last = key, reading
        return reading

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle starts empty."""
        return type(self), (self._settings.qnode, self._is_on)
