import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pennylane_qntk.theory import AlgorithmProjectors, FrozenDynamics, meta_kernel
from tests.theory.curved import MODELS, corrected, expansion, safe_rate, unit_vector
from tests.theory.models import matrix_with


def explicit_tensors(kernel, eta):
    """Return the four-index tensors of eq 44 and eq 42."""
    identity, inverse = np.eye(len(kernel)), np.linalg.inv(kernel)
    x = np.linalg.inv(np.kron(kernel, identity) + np.kron(identity, kernel) - eta * np.kron(kernel, kernel))
    x = x.reshape(kernel.shape * 2)
    z_a = np.einsum("ac,bd->abcd", inverse, inverse) - np.einsum("be,aecd->abcd", inverse, x)
    return x, z_a, z_a + eta / 2 * x


@pytest.mark.parametrize("flow", [False, True])
def test_operators_equal_the_four_index_tensors(flow):
    rng = np.random.default_rng(0)
    jacobian, matrix = matrix_with([1, 0.7, 0.7, 0.2], 4, 6, rng), rng.normal(size=(4, 4))
    frozen = FrozenDynamics.from_jacobian(
        jacobian, np.ones(4), np.zeros(4), learning_rate=3, loss="mean", flow=flow
    )
    projectors = AlgorithmProjectors(frozen)
    operators = projectors.x_parallel, projectors.z_a, projectors.z_b
    for operator, tensor in zip(
        operators, explicit_tensors(jacobian @ jacobian.T, 0 if flow else 1.5), strict=True
    ):
        assert_allclose(operator(matrix), np.tensordot(tensor, matrix), rtol=1e-10)


def test_x_parallel_sums_the_steps_on_the_range_of_a_singular_kernel():
    rng = np.random.default_rng(0)
    jacobian, matrix = matrix_with([1, 0.5], 4, 3, rng), rng.normal(size=(4, 4))
    kernel = jacobian @ jacobian.T
    powers = [
        np.linalg.matrix_power(np.eye(4) - 1.5 * kernel, k) @ jacobian @ np.linalg.pinv(jacobian, 1e-9)
        for k in range(80)
    ]
    projectors = AlgorithmProjectors(
        FrozenDynamics.from_kernel(kernel, np.ones(4), np.zeros(4), learning_rate=1.5)
    )
    assert_allclose(projectors.x_parallel(matrix), 1.5 * sum(power @ matrix @ power for power in powers))
    with pytest.raises(ValueError, match="matrix has shape"):
        projectors.z_a(np.ones(4))


@pytest.mark.parametrize("flow", [False, True])
def test_the_corrected_limit_is_equation_41(flow):
    model = MODELS["over"]
    jacobians, hessians, outputs = arrays = expansion(model)
    rate, residuals, rows = 1.5 * safe_rate(model), 0.3 * unit_vector(model.rows), model.rows
    future = corrected(*arrays, outputs[0] - residuals, learning_rate=rate, flow=flow)

    kernel = jacobians[0] @ jacobians[0].T
    transfer = jacobians[1] @ jacobians[0].T @ np.linalg.inv(kernel)
    mu = meta_kernel(np.concatenate(jacobians), np.concatenate(hessians))
    expected = outputs[1] - transfer @ residuals
    _, z_a, z_b = explicit_tensors(kernel, 0 if flow else rate)
    for tensor, bracket in ((z_a, mu.swapaxes(0, 1)[:, :rows, :rows]), (z_b, mu[:, :rows, :rows])):
        terms = np.einsum("xab,abcd,c,d->x", bracket, tensor, residuals, residuals)
        expected += terms[rows:] - transfer @ terms[:rows]
    assert_allclose(future.test(math.inf), expected, rtol=0, atol=1e-13)
