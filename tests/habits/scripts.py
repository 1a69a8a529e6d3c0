"""A circuit and its arguments as a script, which is both what runs and what a failure prints."""

import contextlib
import linecache
import textwrap
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

FEATURES = 4
DATA_DTYPES = {"float64": 0.45, "float32": 0.25, "int64": 0.12, "uint8": 0.09, "bool": 0.09}

_CONSTRUCTORS = {
    "numpy": "numpy.array({values}, dtype='{dtype}')",
    "autograd": "qp.numpy.array({values}, dtype='{dtype}', requires_grad={trains})",
    "torch": "torch.tensor({values}, dtype=torch.{dtype}, requires_grad={trains})",
    "jax": "jnp.array({values}, dtype='{dtype}')",
}

_SCRIPT = """\
import math
import jax, jax.numpy as jnp, numpy, pennylane as qp, torch
{numpy_import}

jax.config.update("jax_enable_x64", {x64})


@qp.qnode(qp.device("default.qubit"))
def circuit(x, w):
    qp.RY(0.4, 0)
{body}
    return qp.expval(qp.X(0)), qp.expval(qp.Z(0))


def arguments():
    X = {judged[0]}
    w = {judged[1]}
    return X, w


def earlier_arguments():  # with jit=True, the first call gets these
    X = {earlier[0]}
    w = {earlier[1]}
    return X, w
"""


@dataclass(frozen=True, eq=False)
class Script:
    """`body` acts on a sample `x` and weights `w`, and applies RX, RY and RZ gates to wire 0."""

    name: str
    body: str
    data_library: str
    weight_library: str
    judged: tuple[np.ndarray, np.ndarray]
    earlier: tuple[np.ndarray, np.ndarray]
    x64: bool = True

    @cached_property
    def source(self):
        def literal(array, library, trains):
            return _CONSTRUCTORS[library].format(values=array.tolist(), dtype=array.dtype, trains=trains)

        def literals(data, weights):
            return literal(data, self.data_library, False), literal(weights, self.weight_library, True)

        return _SCRIPT.format(
            numpy_import="np = qp.numpy" if self.weight_library == "autograd" else "np = numpy",
            x64=self.x64,
            body=textwrap.indent(self.body, "    "),
            judged=literals(*self.judged),
            earlier=literals(*self.earlier),
        )

    @property
    def is_double(self):
        """Whether nothing is rounded to single precision, which torch and JAX do to mere masks."""
        return (
            all(array.dtype == np.float64 for array in self.judged)
            and {self.data_library, self.weight_library} <= {"numpy", "autograd"}
            and "float32" not in self.body
        )

    @contextlib.contextmanager
    def loaded(self):
        """Run the script and yield its variables. JAX's precision is the script's until the block ends."""
        file, x64 = f"<{self.name}>", jax.config.jax_enable_x64
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(keepends=True), file)
        variables = {"__name__": "habit"}
        try:
            exec(compile(self.source, file, "exec"), variables)
            yield variables
        finally:
            jax.config.update("jax_enable_x64", x64)


def pick(rng, options):
    """Return an item of a sequence, or a key of a dict of probabilities."""
    chances = list(options.values()) if isinstance(options, dict) else None
    return list(options)[rng.choice(len(options), p=chances)]


def draw_data(rng, dtype, kind, samples):
    """`kind` is "generic", "tenths", "quarters", or "mixed": generic but for a few entries."""
    shape = (samples, FEATURES)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype == "uint8":
        return rng.choice([0, 1, 2, 3, 7, 16, 128, 200, 255], shape).astype(dtype)
    if dtype == "int64":
        return rng.integers(-2 if kind == "mixed" else 0, 4, shape)
    low = pick(rng, [0, -1])
    if kind in ("tenths", "quarters"):
        steps = 10 if kind == "tenths" else 4
        return (rng.integers(low * steps, steps + 1, shape) / steps).astype(dtype)
    data = rng.uniform(low, 1.5, shape).round(6)
    if kind == "mixed":
        zero, tie, grid = rng.integers(samples, size=3)
        data[zero, : pick(rng, [1, 2, FEATURES])] = 0
        data[tie, 1] = data[tie, 0] = data[tie].max()
        data[grid] = data[grid].round(1)
    return data.astype(dtype)


def draw_arguments(rng, data_dtype, data_kind, weight_dtype, weights_on_grid=False):
    """Return the judged and the earlier ``(X, w)``. The earlier batch repeats two samples."""
    samples = int(rng.integers(8, 13))
    judged, earlier = rng.uniform(-1, 1.5, (2, FEATURES)).round(6).astype(weight_dtype)
    if weights_on_grid:
        judged = (rng.integers(-2, 5, FEATURES) / 4).astype(weight_dtype)
    data = draw_data(rng, data_dtype, data_kind, samples + 2)
    return (data[2:], judged), (np.resize(data[:2], (samples, FEATURES)), earlier)
