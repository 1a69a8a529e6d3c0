"""Every private name of another library that this package uses. Check each when a version bound is raised.

The exceptions are hooks that a subclass must override by name: those of `QuantumLayer`, of the two devices
and of Numba's cache.
"""

import copy
import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

# Imported on first use, as in ``compat.BatchNorm``, so that no library loads before it is needed.
_OBJECTS = {
    "BatchNorm": "torch.nn.modules.batchnorm:_BatchNorm",
    "Dropout": "torch.nn.modules.dropout:_DropoutNd",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "without_torch_dispatch": "torch:_C._DisableTorchDispatch",
    "torch_weight_norm": "torch:_weight_norm",
    "numpy_global_stream": "numpy.random:mtrand._rand",
    "numpy_reductions": "numpy._core._methods",
    "aer_default_options": "qiskit_aer:AerSimulator._default_options",
    "cgutils": "numba.core.cgutils",
    "numba_compiler_lock": "numba.core.compiler_lock:global_compiler_lock",
    "NumbaDispatcher": "numba.core.registry:CPUDispatcher",
    "NumbaCacheStorage": "numba.core.caching:CompileResultCacheImpl",
    "NumbaNullCache": "numba.core.caching:NullCache",
    "numba_dumps": "numba.core.serialize:dumps",
}
# Attributes that are set or looked up by name.
NUMBA_CACHE, NUMBA_ALLOCATES = "_cache", "_nrt"
PARAMETERS, BUFFERS, TORCH_RESETS = "_parameters", "_buffers", ("reset_parameters", "_reset_parameters")
EVALUATE_QNODE, LIGHTNING_STATE, ENTROPY_SOURCE = "_evaluate_qnode", "_statevector", "_urandom"
LOCAL_GATE_ERRORS, LOCAL_READOUT_ERRORS = "_local_quantum_errors", "_local_readout_errors"

Reader = Callable[[Any], Any]
default_gate_errors: Reader = attrgetter("_default_quantum_errors")
default_readout_error: Reader = attrgetter("_default_readout_error")
custom_noise_passes: Reader = attrgetter("_custom_noise_passes")
transpile_arguments: Reader = attrgetter("_transpile_args")
runtime_keywords: Reader = attrgetter("_kwargs")
boxed_value: Reader = attrgetter("_value")
trace_level: Reader = attrgetter("_trace")
viewed_tensor: Reader = attrgetter("_base")
flatten_operator: Reader = methodcaller("_flatten")
reinitialise_lock: Reader = methodcaller("_at_fork_reinit")
frame_of_caller = sys._getframe


def __getattr__(name: str) -> Any:
    if name not in _OBJECTS:
        raise AttributeError(name)
    globals()[name] = pkgutil.resolve_name(_OBJECTS[name])
    return globals()[name]


def can_flatten(value: Any) -> bool:
    return hasattr(value, "_flatten")


def unflatten_operator(kind: Any, children: Any, metadata: Any) -> Any:
    return kind._unflatten(children, metadata)


def drop_orphaned_queues(free_if_orphaned: Callable[[Any], bool]) -> None:
    """In a forked child, close the queues in which vanished threads were recording PennyLane operators."""
    qp = sys.modules["pennylane"]
    orphaned = [*filter(free_if_orphaned, (qp.queuing.AnnotatedQueue._lock, qp.tape.QuantumTape._lock))]
    queues = qp.QueuingManager._active_contexts
    queues[:] = [queue for queue in queues if queue._lock not in orphaned]


def device_stream(device: Any) -> np.random.Generator | None:
    """Return the random stream of a simulator that keeps one as PennyLane's do."""
    stream = getattr(device, "_rng", None)
    return stream if isinstance(stream, np.random.Generator) else None


def reseeded(device: Any, stream: np.random.Generator) -> Any:
    """Return a copy of a simulator that draws its shots from `stream`."""
    if device_stream(device) is None:
        raise ValueError(f"seed= cannot control the shots of {device.name}. Seed the device itself instead.")
    device = copy.copy(device)
    device._rng, device._prng_key = stream, None
    return device


def forks_its_workers(executor: Any) -> bool:
    """Whether `executor` is a process pool that starts its workers by ``fork``."""
    context = getattr(executor, "_mp_context", None)
    return context is not None and context.get_start_method() == "fork"


def torch_is_transforming() -> bool:
    """Whether tensors may carry tangents or hidden batches, which ``requires_grad`` does not show."""
    torch = sys.modules["torch"]
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
