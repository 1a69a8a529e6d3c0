import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pennylane_qntk.theory import doubled_kernel, doubled_meta_kernel, kernel_blocks, stack, unstack


def complex_array(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]


def doubled(array):
    return np.concatenate([array, array.conj()])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unstack_undoes_stack(axis):
    array = complex_array(2, 3, 4)
    assert_array_equal(
        np.moveaxis(stack(array, axis), axis, -1), np.moveaxis(array, axis, -1).copy().view(float)
    )
    assert_array_equal(unstack(stack(array, axis), axis), array)


def test_real_and_empty_arrays_stack():
    assert_array_equal(stack([1, 2]), [1, 0, 2, 0])
    assert stack(np.zeros((0, 3, 2)), axis=1).shape == (0, 6, 2)


def test_the_doubled_kernel_takes_a_step_of_descent():
    jacobian, other, residuals = complex_array(3, 5), complex_array(2, 5, seed=1), complex_array(3, seed=2)
    step = -(jacobian.conj().T @ residuals).real
    assert_allclose(-doubled_kernel(other, jacobian) @ doubled(residuals) / 2, doubled(other @ step))
    plus, minus = kernel_blocks(other, jacobian)
    assert_allclose(-(plus @ residuals + minus @ residuals.conj()) / 2, other @ step)


def test_doubling_doubles_the_eigenvalues():
    jacobian = complex_array(3, 7)
    real_kernel = stack(jacobian) @ stack(jacobian).T
    assert_allclose(np.linalg.eigvalsh(doubled_kernel(jacobian)), 2 * np.linalg.eigvalsh(real_kernel))


def test_the_doubled_meta_kernel_matches_its_definition():
    jacobian, hessians = complex_array(3, 4), complex_array(2, 4, 4, seed=1)
    real = np.einsum("apq,bp,cq->abc", stack(hessians), stack(jacobian), stack(jacobian))
    rows = doubled(jacobian).conj()
    assert_allclose(doubled_meta_kernel(real), np.einsum("apq,bp,cq->abc", doubled(hessians), rows, rows))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="even length"):
        unstack([1, 2, 3])
    with pytest.raises(TypeError, match="must be real"):
        unstack([1j, 2])
    with pytest.raises(ValueError, match="mu_real has shape"):
        doubled_meta_kernel(np.zeros((2, 3, 2)))
    with pytest.raises(ValueError, match="jacobian2 has shape"):
        kernel_blocks(np.ones((2, 3)), np.ones((2, 4)))
