"""From a QNode and the arguments of a call to a model."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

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
        self._models: LRUCache[Hashable, CircuitModel] = LRUCache(16)
        # Calls that do not begin a session, such as a layer's, must not repeat each other's shots.
        self._random = None if options.seed is None else np.random.default_rng(options.seed)
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[CircuitModel, Call]:
        call = self.binder.bind(args, kwargs)
        return self.model_of(call), call

    def model_of(self, call: Call, data_varies: bool = False) -> CircuitModel:
        """Return the model of a bound call. With `data_varies`, it has derivatives in the data too."""
        key = self._key(call, data_varies) if self._options.jit else None
        if key is None:
            return self._model(call, data_varies)
        with self._lock:
            model = self._models.get(key)
            if model is None:
                model = self._models[key] = self._model(call, data_varies)
        model.call = call  # the earlier call's constants may since have been changed in place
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

    def _key(self, call: Call, data_varies: bool) -> Hashable | None:
        try:
            return call.data.shape, call.data.type, data_varies, fingerprint(call.slots, trust_hash=True)
        except Opaque:  # a constant that could change unnoticed
            return None
