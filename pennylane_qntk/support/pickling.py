"""Pickles circuits by value: ``@qp.qnode`` takes over its function's name, so pickle cannot find it."""

import io
from typing import Any

import cloudpickle
import pennylane as qp

from pennylane_qntk.support import compat


class QNodePickler(cloudpickle.Pickler):
    """Pickles functions by value, and a Lightning device without its state."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, qp.devices.Device) and vars(value).get(compat.LIGHTNING_STATE) is not None:
            # Lightning keeps its last state in C++, and allocates a new one when it has none.
            return object.__new__, (type(value),), {**vars(value), compat.LIGHTNING_STATE: None}
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    QNodePickler(stream).dump(value)
    return stream.getvalue()
