"""A key for all that a QNode holds besides its function's code, so that a change in place is noticed."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.engines.traits import traits_of, without_facade
from pennylane_qntk.support import compat


class _Identity:
    """Equal only for the very same object, which it keeps alive so that no other gets its address."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class SettingsKey:
    """Gives the key of one QNode's function, device, shots, transforms and noise."""

    def __init__(self, qnode: Any) -> None:
        self.qnode = qnode
        self._known: tuple[_Identity, bool] = _Identity(None), False  # the last device, and if it is ideal

    def __call__(self) -> Hashable:
        qnode = self.qnode
        device, pipeline, options = qnode.device, qnode.compile_pipeline, qnode.execute_kwargs
        identity, is_ideal = self._known
        if device is not identity.value:
            identity, is_ideal = self._known = _Identity(device), traits_of(device).family == "ideal"
        return (
            qnode.func,
            identity,
            qnode.shots.shot_vector,
            options.get("mcm_method"),
            options.get("postselect_mode"),
            _transforms_key(pipeline) if pipeline else None,
            None if is_ideal else _device_key(device),
        )


def _transforms_key(pipeline: Any) -> Hashable:
    return tuple(_content_key((step.tape_transform, step.args, step.kwargs)) for step in pipeline)


def _device_key(device: Any) -> Hashable:
    """Describe what an engine reads from a device once. Whatever it reads at each run needs no key."""
    if hasattr(device, "original_device"):
        added = device.transform, device.targs, device.tkwargs
        return _content_key(added), _device_key(device.original_device)
    family, inner = traits_of(device).family, without_facade(device)
    if family == "qntk.noisy":
        return _content_key((inner.target, inner.noise_model))
    if family == "qiskit.aer":
        backends = inner.backend, dict(inner.backend.options.items()), inner.compile_backend
        return _content_key((backends, inner.run_args, inner.transpile_args))
    if family == "qiskit.remote":
        options = compat.runtime_keywords(inner), compat.transpile_arguments(inner)
        return _content_key((inner.backend, inner.compile_backend, options))
    return family


def _content_key(value: Any) -> Hashable:
    """Describe numbers, containers and noise models by content, and any other object by identity."""
    if isinstance(value, int | float | complex | str | None):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_content_key, value))
    if isinstance(value, dict):
        return _content_key(list(value.items()))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, qp.NoiseModel):
        return _content_key((value.model_map, value.meas_map, value.metadata))
    if hasattr(value, "add_quantum_error"):
        from pennylane_qntk.engines.qiskit.noise import Noise

        return _Identity(value), Noise(value).key()
    return _Identity(value)
