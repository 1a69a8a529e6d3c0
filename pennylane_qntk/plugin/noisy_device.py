"""The one call from a Qiskit backend to a noisy device. Qiskit loads only when it is made."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np


def noisy_device(
    backend: Any,
    wires: Any,
    *,
    shots: int | None = None,
    initial_layout: Sequence[int] | None = None,
    optimization_level: int = 1,
    seed: int | np.random.Generator | None = None,
) -> Any:
    """Return a PennyLane device that simulates a Qiskit backend locally.

    Circuits are routed on the backend's coupling map, and get its gate, relaxation and asymmetric readout
    errors. The backend is only read: it is never changed, and no job is sent to it.

    Args:
        backend: A fake or real Qiskit backend.
        wires: The number of wires, or their labels.
        shots: The shots of a QNode that sets none. None gives exact noisy probabilities.
        initial_layout: The physical qubit on which each wire starts. By default the transpiler picks them
            for each circuit.
        optimization_level: The transpiler's, from 0 to 3. Folds for zero-noise extrapolation survive it.
        seed: An integer or a NumPy generator for the shots. Routing is the same for every seed.

    >>> from qiskit_ibm_runtime.fake_provider import FakeBogotaV2
    >>> @qp.qnode(pq.noisy_device(FakeBogotaV2(), 1, initial_layout=[0]))
    ... def circuit():
    ...     return qp.probs(0)
    >>> circuit().round(3)
    array([0.982, 0.018])
    """
    if not all(find_spec(name) for name in ("pennylane_qiskit", "qiskit", "qiskit_aer")):
        raise ImportError('noisy_device needs Qiskit. Install it with: pip install "pennylane-qntk[qiskit]"')
    from pennylane_qntk.engines.qiskit.device import NoisyDevice

    return NoisyDevice(backend, wires, shots, initial_layout, optimization_level, seed)
