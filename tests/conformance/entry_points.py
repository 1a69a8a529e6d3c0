"""A check for each way into the package. Each takes a `Case` and compares with the table's oracle."""

import autograd
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qp
import torch

import pennylane_qntk as pq
from tests.conformance.table import batch, expected, expected_input_slopes
from tests.support.oracle import assert_close, plain


def in_library(library, array, trains=False):
    if library == "torch":
        return torch.tensor(array, requires_grad=trains)
    if library == "autograd":
        return qp.numpy.array(array, requires_grad=trains)
    return jnp.asarray(array) if library == "jax" else array


def arguments_of(case, library):
    """Return the batch, the second batch and the weights by name."""
    weights = {name: in_library(library, value, trains=True) for name, value in case.weights().items()}
    if library == "autograd" and "float32" in (case.data, case.second):
        library = "numpy"  # qp.numpy widens single numbers to double precision, so the oracle would not hold
    return in_library(library, batch(case.data)), in_library(library, batch(case.second, True)), weights


def layer_of(case, kind, **options):
    start = {name: torch.tensor(value) for name, value in case.weights().items()}
    return kind(case.qnode(), {name: tuple(value.shape) for name, value in start.items()}, start, **options)


def _check_transforms(case, model, call, data, second, columns, options):
    """`call(transformed, batch, **keywords)` passes the arguments. `columns` orders the weights' names."""
    in_pennylane = isinstance(data, qp.numpy.tensor)
    wanted = expected(case.circuit, case.data, False, in_pennylane)
    wanted_second = expected(case.circuit, case.second, True, in_pennylane)
    rows, second_rows = wanted.jacobian(columns), wanted_second.jacobian(columns)

    jacobian = pq.jacobian(model, **options)
    assert_close(call(jacobian, second), second_rows, case.tolerance)
    assert_close(call(jacobian, data), rows, case.tolerance)  # with jit, after a reading of another batch
    assert_close(call(pq.qntk(model, **options), data, x2=second), rows @ second_rows.T, 10 * case.tolerance)

    expansion = call(pq.linearize(model, **options), data, x_test=second)
    assert_close(plain(expansion(expansion.weights)).ravel(), wanted.outputs.ravel(), case.tolerance)
    assert_close(
        plain(expansion.test(expansion.weights)).ravel(), wanted_second.outputs.ravel(), case.tolerance
    )


def transforms_of_a_qnode(case, library, **options):
    data, second, weights = arguments_of(case, library)

    def call(transformed, inputs, **keywords):
        return case.call(transformed, inputs, weights, **keywords)

    _check_transforms(case, case.qnode(), call, data, second, case.parameters, options)


def transforms_of_a_layer(case, kind, **options):
    data, second, _ = arguments_of(case, "torch")

    def call(transformed, inputs, **keywords):
        return transformed(inputs, **keywords)

    _check_transforms(case, layer_of(case, kind), call, data, second, case.order.split(), options)


def the_layer_itself(case, **options):
    layer = layer_of(case, pq.nn.QuantumLayer, **options)
    data, second, _ = arguments_of(case, "torch")
    wanted, wanted_second = expected(case.circuit, case.data), expected(case.circuit, case.second, True)
    with torch.no_grad():
        assert_close(layer(second).reshape(len(second), -1), wanted_second.outputs, case.tolerance)
        assert_close(layer(data[1]).reshape(-1), wanted.outputs[1], case.tolerance)

    cotangent = np.cos(np.arange(wanted.outputs.size)).reshape(wanted.outputs.shape)
    for inputs_train in (False, True) if data.is_floating_point() else (False,):
        layer.zero_grad()
        outputs = layer(data.requires_grad_(inputs_train)).reshape(len(data), -1)
        assert_close(outputs, wanted.outputs, case.tolerance)
        (outputs * torch.tensor(cotangent)).sum().backward()
        for name, weight in layer.named_parameters():
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            assert_close(gradient.reshape(-1), cotangent.ravel() @ wanted.blocks[name], case.tolerance)
    if data.requires_grad:
        slopes = expected_input_slopes(case.circuit, case.data)
        assert_close(data.grad, np.einsum("nd,ndf->nf", cotangent, slopes), case.tolerance)


def the_device(case, library, jit=False, device="qntk.qubit"):
    """The batch is broadcast, and the library pulls one cotangent back to the weights."""
    qnode, wanted = case.qnode(device), expected(case.circuit, case.data)
    data, _, weights = arguments_of(case, library)
    cotangent = np.cos(np.arange(wanted.outputs.size)).reshape(wanted.outputs.shape)

    def run(values):
        result = case.call(qnode, data, dict(zip(weights, values, strict=True)))
        stacked = qp.math.stack(result, axis=-1) if isinstance(result, list | tuple) else result
        return qp.math.reshape(stacked, (len(data), -1))

    outputs, gradients = _pull_back(library, run, list(weights.values()), cotangent, jit)
    assert_close(outputs, wanted.outputs, case.tolerance)
    for name, gradient in zip(weights, gradients, strict=True):
        assert_close(plain(gradient).ravel(), cotangent.ravel() @ wanted.blocks[name], case.tolerance)


def _pull_back(library, function, values, cotangent, jit):
    if library == "autograd":
        pull_back, outputs = autograd.make_vjp(function)(values)
        return outputs, pull_back(cotangent)
    if library == "torch":
        outputs = function(values)
        return outputs, torch.autograd.grad(outputs, values, torch.tensor(cotangent), materialize_grads=True)

    def forward_and_back(values):
        outputs, pull_back = jax.vjp(function, values)
        return outputs, pull_back(cotangent.astype(outputs.dtype))[0]

    return (jax.jit(forward_and_back) if jit else forward_and_back)(values)
