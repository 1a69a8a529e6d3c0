"""What the plain QNode gives for a script, sample by sample, in the caller's own library and dtype.

Running the simulator for every sample would take most of the time. So the circuit's function is run for its
gates, the caller's library differentiates their angles, and the Bloch vector is turned in closed form.
`through_the_qnode` does it all the slow way. Nothing here imports the package under test.
"""

from typing import NamedTuple

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qp
import torch

from tests.support.oracle import plain

_TURNED_AXES = {"RX": (1, 2), "RY": (2, 0), "RZ": (0, 1)}
_LARGEST_ANGLE, _LARGEST_SLOPE = 300, 1000


class NoReference(Exception):
    """The plain QNode fails, is not finite, or has no derivative to compare with."""


class Reference(NamedTuple):
    """Outputs ``(N, 2)``, the Jacobian ``(2 N, P)``, and the size of each sample's angles and slopes."""

    outputs: np.ndarray
    jacobian: np.ndarray
    scales: np.ndarray


def fresh(array):
    """Return a copy that the circuit may write to."""
    if isinstance(array, torch.Tensor):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array if isinstance(array, jax.Array) else array.copy()


def samples_of(data):
    if isinstance(data, jax.Array):  # indexing it would compile a slice for each size of batch
        return [jnp.asarray(row) for row in np.asarray(data)]
    return [fresh(data[row]) for row in range(len(data))]


def reference(script, circuit, data, weights, step_factor=1.0):
    """Return the `Reference` for one batch, or raise `NoReference`."""
    rows = []
    for sample in samples_of(data):
        try:
            names, angles = _plain_run(circuit, sample, weights)
            slopes = _slopes(script, _angles_of(circuit, sample, names), weights, angles, step_factor)
        except NoReference:
            raise
        except Exception as error:
            raise NoReference(f"the plain run raises {error!r}") from error
        if not np.all(abs(slopes) < _LARGEST_SLOPE):
            raise NoReference("a derivative is huge or not finite")
        rows.append((*_measure(names, angles, slopes), max(1, abs(angles).max()) * max(1, abs(slopes).max())))
    outputs, jacobians, scales = zip(*rows, strict=True)
    return Reference(np.array(outputs), np.concatenate(jacobians), np.array(scales))


def qnode_outputs(circuit, sample, weights):
    return np.array([plain(output) for output in circuit(fresh(sample), fresh(weights))])


def through_the_qnode(script, circuit, sample, weights):
    """Return one sample's outputs and Jacobian from ``default.qubit`` itself."""
    outputs = qnode_outputs(circuit, sample, weights)
    return outputs, _slopes(script, lambda at: circuit(fresh(sample), at), weights, outputs, 1.0)


def _gates(circuit, sample, weights):
    with qp.queuing.AnnotatedQueue() as queue:
        circuit.func(fresh(sample), weights)
    return [gate for gate in queue.queue if isinstance(gate, qp.operation.Operator)]


def _plain_run(circuit, sample, weights):
    given = fresh(weights)
    gates = _gates(circuit, sample, given)
    if not np.array_equal(plain(given), plain(weights)):
        raise NoReference("the circuit overwrites its weights, so each sample would get others")
    if any(getattr(gate.data[0], "dtype", None) == np.float16 for gate in gates):
        raise NoReference("default.qubit would simulate in half precision")
    angles = np.array([plain(gate.data[0]) for gate in gates], dtype=float)
    if angles.ndim != 1 or not np.all(abs(angles) < _LARGEST_ANGLE):
        raise NoReference("an angle is an array, huge or not finite")
    return [gate.name for gate in gates], angles


def _angles_of(circuit, sample, names):
    def angles(weights):
        gates = _gates(circuit, sample, weights)
        if [gate.name for gate in gates] != names:
            raise NoReference("other gates are applied while differentiating")
        return [gate.data[0] for gate in gates]

    return angles


def _slopes(script, function, weights, values, step_factor):
    """Differentiate a function that returns a list of numbers, which are `values` in a plain run."""
    if script.weight_library == "numpy":
        again, slopes = _by_differences(function, weights, script.is_double, step_factor)
    else:
        again, slopes = _AUTODIFF[script.weight_library](function, fresh(weights))
    if not np.allclose(plain(again), values, rtol=1e-5, atol=1e-5):
        raise NoReference("the circuit computes something else while it is differentiated")
    return plain(slopes)


def _by_differences(function, weights, is_double, step_factor):
    step, roughness = (2.0**-13 * step_factor, 1e-8) if is_double else (2.0**-8 * step_factor, 1e-4)
    centre = weights.astype(float)
    values = np.array(function(centre.copy()), dtype=float)
    columns = []
    for direction in step * np.eye(len(centre)):
        far_left, left, right, far_right = (
            np.array(function(centre + steps * direction), dtype=float) for steps in (-2, -1, 1, 2)
        )
        third = far_right - 2 * right + 2 * left - far_left
        fourth = far_right - 4 * right + 6 * values - 4 * left + far_left
        size = step * np.maximum(1, abs(values))
        if np.any(abs(fourth) > roughness * size) or np.any(abs(third) > 0.01 * size):
            raise NoReference("the weights are at a kink")
        columns.append((8 * (right - left) - (far_right - far_left)) / (12 * step))
    return values, np.column_stack(columns)


def _by_autograd(function, weights):
    pull_back, values = autograd.make_vjp(lambda at: anp.array([1.0 * v for v in function(at)]))(weights)
    return values, np.array([pull_back(row) for row in np.eye(len(values))])


def _by_torch(function, weights):
    values = function(weights)
    rows = [
        torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)[0]
        if getattr(value, "requires_grad", False)
        else torch.zeros_like(weights)
        for value in values
    ]
    return [float(plain(value)) for value in values], torch.stack(rows)


def _by_jax(function, weights):
    def traced_values(at):
        values = function(at)
        moves = [isinstance(v, jax.core.Tracer) and v.dtype.kind == "f" for v in values]
        return [value if moving else None for value, moving in zip(values, moves, strict=True)], values

    rows, values = jax.jacfwd(traced_values, has_aux=True)(weights)
    rows = [np.zeros(len(weights)) if row is None else np.asarray(row) for row in rows]
    return [float(value) for value in values], np.array(rows)


_AUTODIFF = {"autograd": _by_autograd, "torch": _by_torch, "jax": _by_jax}


def _measure(names, angles, slopes):
    """Return <X> and <Z> after these rotations of |0>, and their derivatives by a complex step."""
    step = 1e-30
    moved = angles[:, None] + 1j * step * slopes
    bloch = [np.full(slopes.shape[1], start, dtype=complex) for start in (0, 0, 1)]
    for name, cos, sin in zip(names, np.cos(moved), np.sin(moved), strict=True):
        a, b = _TURNED_AXES[name]
        bloch[a], bloch[b] = cos * bloch[a] - sin * bloch[b], sin * bloch[a] + cos * bloch[b]
    measured = np.array([bloch[0], bloch[2]])
    return measured[:, 0].real, measured.imag / step
