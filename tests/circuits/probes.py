"""A one-qubit circuit around any pre-processing, and its Jacobian from the plain QNode."""

import jax
import numpy as np
import pennylane as qp
import torch

from tests.support.oracle import central_difference


def turning_by(angles, device="default.qubit"):
    """Return a QNode that turns a qubit by each entry of ``angles(x, w)``, about alternating axes."""

    @qp.qnode(qp.device(device))
    def circuit(x, w):
        qp.RY(0.3, 0)
        values = angles(x, w)
        for k, angle in enumerate(values if isinstance(values, list) else values.reshape(-1)):
            (qp.RX, qp.RY)[k % 2](angle, 0)
        return qp.expval(qp.Z(0))

    return circuit


def plain_jacobian(circuit, data, weights):
    """Differentiate sample by sample: by the weights' own autodiff, or for NumPy by differences."""

    def row(x):
        if torch.is_tensor(weights):
            sample = x.clone() if torch.is_tensor(x) else x.copy()
            return torch.autograd.functional.jacobian(lambda w: circuit(sample, w.clone()), weights).numpy()
        if isinstance(weights, jax.Array):
            return jax.grad(lambda w: circuit(x, w))(weights)
        if isinstance(weights, qp.numpy.tensor):
            return qp.grad(lambda w: circuit(x.copy(), w))(weights)
        units = np.eye(weights.size).reshape(-1, *weights.shape)
        return [
            central_difference(lambda w: circuit(x.copy(), w.copy()), weights, unit, 1e-5) for unit in units
        ]

    return np.array([np.ravel(row(x)) for x in data])
