"""Time one circuit with pre-processing as it is written for each array library, and by each slower method."""

import argparse
import math
import warnings
from typing import Any

import numpy as np
import pennylane as qp
from scipy import special

from benchmarks import harness
from benchmarks.contenders import configured_jax
from benchmarks.harness import figure, print_table
from benchmarks.scaling import first_and_warm


def qnode_with(prepare: Any, qubits: int) -> Any:
    @qp.qnode(qp.device("default.qubit", wires=qubits))
    def circuit(x: Any, weights: Any) -> Any:
        angles = prepare(x, weights)
        qp.AngleEmbedding(angles, range(qubits), rotation="Y")
        qp.StronglyEntanglingLayers(weights, range(qubits))
        return qp.expval(qp.Z(0))

    return circuit


def rows_for(qubits: int, layers: int, samples: int) -> list[list[str]]:
    import torch

    import pennylane_qntk as pq

    jax, rng = configured_jax(cache=False), np.random.default_rng(0)
    data, weights = rng.normal(size=(samples, qubits)), rng.uniform(0, 6, (layers, qubits, 3))

    def scaled(tanh: Any, **spread: int) -> Any:
        return lambda x, w: tanh(w[0, 0, 0]) * (x - x.mean()) / x.std(**spread)

    forms = {
        "NumPy": (scaled(np.tanh), np.array),
        "qp.numpy": (scaled(qp.numpy.tanh), qp.numpy.array),
        "torch": (scaled(torch.tanh, correction=0), torch.tensor),
        "JAX": (scaled(jax.numpy.tanh), jax.numpy.array),
        "SciPy on the data": (
            lambda x, w: np.tanh(w[0, 0, 0]) * special.ndtri(special.ndtr(x - x.mean())) / x.std(),
            np.array,
        ),
        "math on a weight": (scaled(math.tanh), np.array),
    }
    peer = jax.jit(jax.vmap(jax.grad(qnode_with(forms["JAX"][0], qubits), argnums=1), (0, None)))
    expected = np.reshape(peer(data, weights), (samples, -1))
    peer_seconds = first_and_warm(lambda: peer(data, weights).block_until_ready())[1]
    rows = []
    for name, (prepare, convert) in forms.items():
        circuit = qnode_with(prepare, qubits)
        arguments = data if convert is qp.numpy.array else convert(data), convert(weights)
        seconds = []
        for jit in (False, True):
            jacobian = pq.jacobian(circuit, jit=jit, progress=False)
            np.testing.assert_allclose(jacobian(*arguments), expected, rtol=0, atol=harness.TOLERANCE)
            seconds.append(first_and_warm(lambda call=jacobian, given=arguments: call(*given))[1])
        times = [figure(1e3 * value) for value in (peer_seconds, *seconds)]
        tracing = pq.plan(circuit)(*arguments).tracing
        rows.append(
            [f"{qubits}x{layers},{samples}", name, tracing, *times, figure(peer_seconds / seconds[1])]
        )
    return rows


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__).parse_args()
    warnings.filterwarnings("ignore", "The model is read as")
    rows = [row for size in ((4, 2, 32), (8, 3, 128)) for row in rows_for(*size)]
    harness.print_machine()
    header = ["workload", "written with", "tracing", "jitted JAX", "default", "jit=True", "JAX / jit=True"]
    print_table("Warm Jacobian (ms)", header, rows)


if __name__ == "__main__":
    main()
