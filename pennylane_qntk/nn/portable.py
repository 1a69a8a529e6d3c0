"""Lets a QNode be pickled and copied, which its function and its device may each prevent."""

import copy
import io
import pickle
from typing import Any

import torch

from pennylane_qntk.support.pickling import QNodePickler


class PortableQNode:
    """Stands for a QNode in a module's state. A deep copy shares the device, which may be a connection."""

    def __init__(self, qnode: Any) -> None:
        self.qnode = qnode

    def __deepcopy__(self, memo: dict[int, Any]) -> "PortableQNode":
        memo[id(self.qnode.device)] = self.qnode.device
        return PortableQNode(copy.deepcopy(self.qnode, memo))

    def __getstate__(self) -> tuple[bytes, list[Any]]:
        # ``@qp.qnode`` takes over the function's name, so plain pickle cannot find the function by it.
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(self.qnode)
        return stream.getvalue(), pickler.left_out

    def __setstate__(self, state: tuple[bytes, list[Any]]) -> None:
        self.qnode = _Unpickler(*state).load()


class _Pickler(QNodePickler):
    """Leaves modules and tensors to the caller's pickler: a circuit often refers to the model around it."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.left_out: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.nn.Module | torch.Tensor):
            return None
        self.left_out.append(value)
        return len(self.left_out) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, left_out: list[Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._left_out = left_out

    def persistent_load(self, index: int) -> Any:
        return self._left_out[index]
