"""The circuits, the forms of their arguments, and what ``default.qubit`` gives for them, sample by sample.

Every circuit takes three features and the same named weights, and is written both for a sample and for a
batch, as a stock `TorchLayer` needs. `theta` and `phi` have one shape, so swapping them raises no error.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import autograd.numpy as anp
import numpy as np
import pennylane as qp

from tests.support.oracle import Oracle, backpropagating, leaves, rows_of_derivatives

# Single precision holds these exactly, so one oracle serves weights of either dtype.
WEIGHTS = {"theta": np.array([0.375, -1.125]), "phi": np.array([0.8125, 0.21875]), "gain": np.array(0.6875)}

_FLOATS = [[0.1, 0.7, -0.4], [0.9, 0.0, 0.3], [0.3, 0.3, 1.2]], [[0.7, -0.2, 0.1], [0.1, 1.1, 0.6]]
_BATCHES = {
    "float64": _FLOATS,
    "float32": _FLOATS,
    "int64": ([[1, 0, -2], [3, 1, 1], [0, 2, 1]], [[2, -1, 0], [0, 1, 3]]),
    "uint8": ([[255, 0, 16], [3, 128, 1], [0, 2, 200]], [[7, 255, 0], [130, 1, 3]]),
    "bool": ([[1, 0, 1], [0, 1, 1], [0, 0, 1]], [[1, 1, 0], [0, 1, 0]]),
}


def batch(dtype, second=False):
    return np.array(_BATCHES[dtype][second], dtype=dtype)


def _mix(theta, phi, gain):
    qp.RY(theta[0], 0)
    qp.RX(2 * theta[1], 1)
    qp.CNOT([0, 1])
    qp.RX(gain * phi[0], 0)
    qp.RY(phi[1] - gain, 1)


def reuploading(x, theta, phi, gain):
    for layer in range(2):
        qp.RX(theta[layer] * x[..., layer] + phi[layer], 0)
        qp.RY(gain * x[..., 2] + 0.3, 0)
    return qp.expval(qp.Z(0))


def templates(x, theta, phi, gain):
    qp.AngleEmbedding(gain * x, wires=range(3), rotation="Y")
    qp.BasicEntanglerLayers(qp.math.stack([theta, 2 * phi]), wires=[0, 2])
    qp.CZ([0, 1])
    return [qp.expval(qp.Z(0)), qp.expval(qp.X(1) @ qp.Z(2))]


def probabilities(x, theta, phi, gain):
    qp.RY(0.5 * x[..., 0] + x[..., 2], 0)
    qp.RX(np.pi / 3 * x[..., 1], 1)
    _mix(theta, phi, gain)
    return qp.probs(wires=[1, 0])


def several_measurements(x, theta, phi, gain):
    qp.AngleEmbedding(1.0 * x[..., 1:], wires=[1, 0])
    _mix(theta, phi, gain)
    return [qp.var(qp.Z(0)), qp.expval(0.5 * qp.X(0) @ qp.Y(1) - qp.Z(1))]


def trained_observable(x, theta, phi, gain):
    qp.RY(theta[0] * x[..., 0] + x[..., 1], 0)
    qp.RX(theta[1] + x[..., 2], 0)
    return qp.expval(qp.Hamiltonian([phi[0], phi[1], gain], [qp.Z(0), qp.X(0), qp.I(0)]))


def symbolic_operators(x, theta, phi, gain):
    qp.Hadamard("control")
    qp.evolve(qp.X("target"), x[..., 0])
    qp.ctrl(qp.RY(theta[0] + x[..., 1], "target"), "control")
    qp.adjoint(qp.Rot(theta[1], phi[0], gain, "control"))
    qp.IsingXX(phi[1], ["target", "control"])
    return qp.expval(qp.Z("target") @ qp.Y("control"))


def amplitudes(x, theta, phi, gain):
    qp.AmplitudeEmbedding(x, wires=range(2), pad_with=0.5, normalize=True)
    _mix(theta, phi, gain)
    return qp.expval(qp.Z(1))


def preprocessing(x, theta, phi, gain):
    length = qp.math.sqrt(1 + qp.math.sum(x**2, axis=-1))
    qp.RY(qp.math.tanh(gain * x[..., 0]) + x[..., 1] / length, 0)
    qp.RX(qp.math.sum(qp.math.sin(theta * x[..., 1:] + phi), axis=-1), 0)
    return qp.expval(qp.Z(0))


def unused_weight(x, theta, phi, gain):
    qp.RY(phi[1] * x[..., 0] + gain, 0)
    qp.RX(phi[1] + x[..., 2], 0)
    return qp.expval(qp.Z(0))


def thresholds(x, theta, phi, gain):
    """In single precision 0.1 is not above 0.1, and ten times 0.7 is 7. Widened, neither holds."""
    qp.RY(theta[0] * (x[..., 0] > 0.1) + phi[0] * x[..., 2], 0)
    qp.RX(theta[1] * (10 * x[..., 1] >= 7) + phi[1] * (10 * x[..., 0] >= 7) + gain, 0)
    return qp.expval(qp.Z(0))


def pixels(x, theta, phi, gain):
    x = x / 255 if qp.math.get_dtype_name(x) == "uint8" else x
    return reuploading(x, theta, phi, gain)


def flags(x, theta, phi, gain):
    return reuploading(1.0 * ~x, theta, phi, gain)


class Case(NamedTuple):
    """A circuit and one way to call it.

    Attributes:
        signature: The QNode's parameters. Those after ``*`` are passed by keyword.
        order: The order of the keywords and of `weight_shapes`.
        data: The dtype of the batch.
        second: The dtype of a second batch.
        single: The weights that are held in single precision.
    """

    circuit: Callable
    signature: str = "inputs, theta, phi, gain"
    order: str = "theta phi gain"
    data: str = "float64"
    second: str = "float64"
    single: str = ""

    def __str__(self):
        signature = self.signature.replace(" ", "")
        return f"{self.circuit.__name__}({signature})-{self.data}-{self.second}"

    @property
    def parameters(self):
        return [name for name in self.signature.split(", ") if name != "*"]

    @property
    def tolerance(self):
        """torch and JAX compute on integers and booleans in single precision."""
        return 1e-9 if self.data == self.second == "float64" and not self.single else 1e-5

    def weights(self):
        dtypes = {name: "float32" if name in self.single.split() else "float64" for name in WEIGHTS}
        return {name: WEIGHTS[name].astype(dtypes[name]) for name in self.order.split()}

    def qnode(self, device="default.qubit"):
        function = eval(
            f"lambda {self.signature}: circuit(inputs, theta, phi, gain)", {"circuit": self.circuit}
        )
        return qp.QNode(function, qp.device(device))

    def call(self, function, inputs, weights, **options):
        """Call the QNode, or a transform of it."""
        positional = self.signature.partition("*")[0].replace(",", " ").split()
        keywords = weights | {"inputs": inputs}
        return function(*[keywords.pop(name) for name in positional], **keywords, **options)


ALL_SINGLE = "theta phi gain"

CASES = [
    Case(reuploading),
    Case(reuploading, "inputs, phi, theta, gain", "gain theta phi", "float32", "float64", ALL_SINGLE),
    Case(reuploading, "gain, theta, phi, inputs", "phi gain theta", "int64", "float64"),
    Case(templates, "inputs, *, theta, phi, gain", "phi theta gain"),
    Case(templates, "phi, inputs, *, gain, theta", "theta gain phi", "float32", "float32", "phi"),
    Case(probabilities, "*, gain, phi, theta, inputs", "theta phi gain", "float64", "int64"),
    Case(probabilities, "theta, inputs, gain, phi", "gain phi theta", "bool", "float32", ALL_SINGLE),
    Case(several_measurements, "inputs, gain, *, phi, theta", "theta gain phi", "float64", "float32", "gain"),
    Case(trained_observable, "phi, theta, inputs, gain", "gain theta phi"),
    Case(symbolic_operators, "inputs, theta, gain, phi", "phi theta gain"),
    Case(amplitudes, "theta, phi, gain, inputs", "gain phi theta"),
    Case(preprocessing, "inputs, phi, *, gain, theta", "theta phi gain", "float32", "float64"),
    Case(unused_weight, "inputs, theta, phi, gain", "phi gain theta", "float64", "bool", "theta gain"),
    Case(thresholds, "inputs, gain, phi, theta", "phi theta gain", "float32", "float64", ALL_SINGLE),
    Case(thresholds, "theta, inputs, phi, gain", "gain phi theta", "float64", "float32"),
    Case(pixels, "inputs, theta, phi, gain", "phi theta gain", "uint8", "float32", ALL_SINGLE),
    Case(flags, "gain, inputs, *, theta, phi", "phi gain theta", "bool", "bool"),
]


class Expected(NamedTuple):
    """Outputs ``(N, d)``, and their derivatives ``(N d, size)`` by the name of the weight."""

    outputs: np.ndarray
    blocks: dict[str, np.ndarray]

    def jacobian(self, names):
        return np.hstack([self.blocks[name] for name in names if name != "inputs"])


@functools.cache
def expected(circuit, dtype, second=False, in_pennylane=False):
    qnode = Case(circuit).qnode()
    # Each sample is passed as a constant, which keeps its dtype.
    samples = batch(dtype, second)
    if in_pennylane and dtype == "float32":  # its single numbers have double precision, whatever the dtype
        samples = samples.astype(float)
    oracles = [Oracle(qnode, {"inputs": x, **WEIGHTS}, None, list(WEIGHTS)) for x in samples]
    ends = np.cumsum([weight.size for weight in WEIGHTS.values()])
    blocks = np.split(np.concatenate([oracle.jacobian for oracle in oracles]), ends[:-1], axis=1)
    return Expected(np.array([oracle.outputs for oracle in oracles]), dict(zip(WEIGHTS, blocks, strict=True)))


@functools.cache
def expected_input_slopes(circuit, dtype):
    """The derivatives ``(N, d, 3)`` of each sample's outputs by its own features."""
    qnode = backpropagating(Case(circuit).qnode())

    def outputs(x):
        return anp.concatenate([anp.ravel(leaf) for leaf in leaves(qnode(x, **WEIGHTS))])

    return np.array([rows_of_derivatives(outputs, x) for x in batch(dtype)])
