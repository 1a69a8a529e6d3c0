"""From a QNode and the arguments of a call to a model."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pennylane as qp
from cachetools import LRUCache

from pennylane_qntk.circuits.arguments import Binder, Call
from pennylane_qntk.circuits.fingerprint import Opaque, fingerprint
from pennylane_qntk.circuits.source import qnode_source
from pennylane_qntk.engines.choice import choose
from pennylane_qntk.engines.circuit_model import CircuitModel
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.session import Session
from pennylane_qntk.engines.settings import SettingsKey
from pennylane_qntk.fallbacks import Fallback, fall_back, user_line
from pennylane_qntk.forks import fork_safe_lock

Reading = TypeVar("Reading")


class JitCache(Generic[Reading]):
    """Keeps what has been read from a QNode, for each form of its arguments and each of its settings."""

    def __init__(self, qnode: Any, is_on: bool) -> None:
        self._is_on, self._settings = is_on, SettingsKey(qnode)
        self._readings: LRUCache[Hashable, Reading] = LRUCache(16)
        self._last: tuple[Hashable, Any] = None, None
        self._lock = fork_safe_lock()
        self.fallback: Fallback | None = None

    def get(self, call: Call, variant: Hashable, read: Callable[[], Reading]) -> Reading:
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


class QNodeModels:
    """Makes the model for each call of a QNode: a fresh one, or under ``jit`` the one for these shapes."""

    def __init__(self, qnode: Any, options: Options) -> None:
        if not isinstance(qnode, qp.QNode):
            raise TypeError(
                f"Expected a QNode or a torch module, got {qnode!r}. Decorate a circuit with "
                "@qp.qnode(device). For a function around a QNode, move its steps into the measurement, as "
                "in qp.expval(scale * qp.Z(0) + bias * qp.I(0)), or make it a torch module."
            )
        self._qnode, self._options, self._memory = qnode, options, options.memory_limit()
        self.binder = Binder(qnode.func, options.inputs, options.argnums)
        self.signature = self.binder.signature
        self._models: JitCache[CircuitModel] = JitCache(qnode, options.jit)
        # Calls that do not begin a session, such as a layer's, must not repeat each other's shots.
        self._random = None if options.seed is None else np.random.default_rng(options.seed)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[CircuitModel, Call]:
        call = self.binder.bind(args, kwargs)
        return self.model_of(call), call

    def model_of(self, call: Call, data_varies: bool = False) -> CircuitModel:
        """Return the model of a bound call. With `data_varies`, it has derivatives in the data too."""
        model = self._models.get(call, data_varies, lambda: self._model(call, data_varies))
        model.call = call  # the earlier call's constants may since have been changed in place
        if self._models.fallback is not None:
            model.readings.fallbacks.append(self._models.fallback)
        return model

    def _model(self, call: Call, data_varies: bool) -> CircuitModel:
        source = qnode_source(self._qnode, self._options.amplitudes)
        return CircuitModel(
            source,
            call,
            choose(source, Session(self._options, self._random, source.device)),
            self._memory,
            self._options.progress,
            data_varies,
        )
