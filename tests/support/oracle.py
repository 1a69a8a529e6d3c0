"""Reference outputs and derivatives: PennyLane's own backpropagation, one sample at a time.

Nothing here imports the package under test.
"""

import copy
from functools import cached_property

import autograd
import autograd.numpy as anp
import numpy as np
import pennylane as qp
from pennylane.devices import DefaultMixed, DefaultQubit

EXACT = 1e-10


def plain(value):
    """Return an array of any library as a NumPy array, with floats widened to double precision."""
    array = np.asarray(value.detach().numpy() if hasattr(value, "detach") else value)
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def assert_close(actual, expected, tolerance=EXACT):
    """Assert equal shapes, which broadcasting would hide, and equal finite values."""
    actual, expected = plain(actual), plain(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def map_leaves(function, tree):
    """Apply `function` to each array in nested lists, tuples and dicts, in their own order."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map_leaves(function, item) for item in tree)
    return function(tree)


def leaves(tree):
    found = []
    map_leaves(found.append, tree)
    return found


def backpropagating(qnode):
    """Return `qnode` with its transforms and noise, but exact and differentiated by backpropagation."""
    device = qnode.device
    if not isinstance(device, DefaultQubit | DefaultMixed):
        device = qp.device("default.qubit", wires=device.wires)
    return (
        copy.copy(qnode)
        .update_shots(None)
        .update(device=device, diff_method="backprop", interface="autograd")
    )


def rows_of_derivatives(function, theta):
    pull_back, value = autograd.make_vjp(function)(theta)
    return np.array([pull_back(row) for row in np.eye(value.size)])


class Oracle:
    """`outputs` (M,), `jacobian` (M, P), `hessian` (M, P, P) and `kernel`, each computed once.

    `arguments` maps the QNode's parameter names to values, with a batch under the name `data` (None for no
    data). `trains` names the arguments that give the columns, in order.
    """

    def __init__(self, qnode, arguments, data="x", trains=("w",)):
        self._qnode = backpropagating(qnode)
        self._weights = {name: map_leaves(plain, arguments[name]) for name in trains}
        samples = [{data: sample} for sample in plain(arguments[data])] if data else [{}]
        self._calls = [arguments | sample for sample in samples]
        self.theta = np.concatenate([leaf.ravel() for leaf in leaves(self._weights)]).astype(np.float64)

    def outputs_at(self, theta):
        return np.concatenate([self._run(call, theta) for call in self._calls])

    def jacobian_at(self, theta):
        return self._differentiate(rows_of_derivatives, theta)

    @cached_property
    def outputs(self):
        return self.outputs_at(self.theta)

    @cached_property
    def jacobian(self):
        return self.jacobian_at(self.theta)

    @cached_property
    def hessian(self):
        def second_derivatives(function, theta):
            size = function(theta).size
            gradients = [autograd.grad(lambda at, row=row: function(at)[row]) for row in range(size)]
            return np.array([rows_of_derivatives(gradient, theta) for gradient in gradients])

        return self._differentiate(second_derivatives, self.theta)

    @cached_property
    def kernel(self):
        rows = self.jacobian
        if np.iscomplexobj(rows):
            rows = np.concatenate([rows, rows.conj()])
        return rows @ rows.conj().T

    def _run(self, call, theta):
        end = 0

        def cut(leaf):
            nonlocal end
            end += leaf.size
            return anp.reshape(theta[end - leaf.size : end], leaf.shape) if leaf.ndim else theta[end - 1]

        result = self._qnode(**call | map_leaves(cut, self._weights))
        return anp.concatenate([anp.ravel(leaf) for leaf in leaves(result)])

    def _differentiate(self, derivative, theta):
        blocks = []
        for call in self._calls:
            is_complex = False

            def real_outputs(at, call=call):
                nonlocal is_complex
                outputs = self._run(call, at)
                is_complex = outputs.dtype.kind == "c"
                return anp.concatenate([anp.real(outputs), anp.imag(outputs)]) if is_complex else outputs

            block = derivative(real_outputs, theta)
            if is_complex:
                real, imaginary = np.split(block, 2)
                block = real + 1j * imaginary
            blocks.append(block)
        return np.concatenate(blocks)


def oracle_of(qnode, x, w):
    """The oracle of a QNode whose parameters are called `x` and `w`."""
    return Oracle(qnode, {"x": x, "w": w})


def central_difference(function, theta, direction, step=1e-3):
    """The derivative of `function` along `direction`, with an error of order step**4."""

    def difference(size):
        return function(theta + size * direction) - function(theta - size * direction)

    return (8 * difference(step) - difference(2 * step)) / (12 * step)
