"""From a QNode and the arguments of a call to a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pennylane_qntk.circuits.source import qnode_source
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.run import LayerRun, Run
from pennylane_qntk.inputs.binding import Binder, Call
from pennylane_qntk.inputs.weights import leaves_of
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.jit_cache import JitCache
from pennylane_qntk.models.readings import Readings


class QNodeBuilder:
    """Makes the model for each call of a QNode. Under ``jit``, calls of the same form share their readings.

    For a layer, `continues` makes each call go on with the shots and calibrations of the one before.
    """

    def __init__(self, qnode: Any, options: Options, continues: bool = False) -> None:
        self.function, self._qnode, self._options, self._continues = qnode.func, qnode, options, continues
        self._binder = Binder(qnode.func, options.inputs, options.argnums)
        self.signature = self._binder.signature
        self._cache: JitCache[Readings] = JitCache(qnode, options.jit)
        self._root = np.random.default_rng(options.seed) if continues and options.seed is not None else None

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> CircuitModel:
        call = self._binder.bind(args, kwargs)
        model = self.model_of(call, arguments=(args, kwargs))
        if len(call.slots) > 2:
            self._refuse_second_batch(model, call)
        return model

    def model_of(self, call: Call, data_varies: bool = False, arguments: Any = ()) -> CircuitModel:
        """Return the model of a bound call. With `data_varies`, it has derivatives in the data too."""

        def unread() -> Readings:
            source = qnode_source(self._qnode, self._options.amplitudes)
            return Readings(source, self._options, data_varies=data_varies, root=self._root)

        readings = self._cache.get(call, data_varies, unread)
        if self._cache.fallback is not None:
            readings.fallbacks.append(self._cache.fallback)
        run = LayerRun(readings.calibrations) if self._continues else Run()
        return CircuitModel(readings, call, arguments, run)

    def _refuse_second_batch(self, model: CircuitModel, call: Call) -> None:
        """Refuse a second batch of samples, which would be taken for weights or for a constant.

        Weights may have as many rows as the data by chance. So an argument counts as a batch only if the
        circuit also broadcasts when it is given one sample.
        """
        samples = len(call.data.rows)
        if samples < 2 or not model.signature.shape:
            return
        declared = [] if self._binder.argnums is None else call.trained
        lengths = {name: _length(value) for name, value in call.slots.items() if name not in declared}
        suspects = [name for name in lengths if lengths[name] == samples]
        if suspects and model.readings.first.plain_run[0].batch_size is not None:
            raise ValueError(
                f"{' and '.join(suspects)} and the data, {call.data_name}, have {samples} rows each, and the "
                "circuit broadcasts for a single sample. Only one argument can vary by sample: pass "
                f"np.stack([{call.data_name}, {suspects[-1]}], axis=1) as the data, and split it inside the "
                "circuit. If you mean to broadcast, list the weights in argnums=, and move constants inside."
            )


def _length(value: Any) -> int:
    """Return the length of an argument's first axis, or 0 if it is not an array or a container of them."""
    if shape := getattr(value, "shape", ()):
        return int(shape[0]) if isinstance(shape, tuple) else 0
    if isinstance(value, dict):
        return max(map(_length, leaves_of(value)), default=0)
    return len(value) if isinstance(value, list | tuple) else 0
