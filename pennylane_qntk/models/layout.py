"""Converts between the flat real rows that the theory uses and the outputs that the user sees."""

import math
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp

from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.blas import inner_products
from pennylane_qntk.support.memory import slices
from pennylane_qntk.theory.amplitudes import doubled_kernel

_GATHERED_NUMBERS = 1 << 14


class Layout(NamedTuple):
    """Outputs of `shape`, ``(N,)`` or ``(N, d)``. Each complex one is two rows: real part, then imaginary."""

    shape: tuple[int, ...]
    is_complex: bool

    @property
    def rows(self) -> int:
        return math.prod(self.shape) * (1 + self.is_complex)

    def outputs(self, flat: Array) -> Array:
        """Give rows along the last axis the model's own shape."""
        flat = np.ascontiguousarray(flat).view(complex) if self.is_complex else flat
        return flat.reshape(flat.shape[:-1] + self.shape)

    def jacobian(self, rows: Any) -> Any:
        """Return real rows along the first axis as the model's own, which may be complex."""
        if not self.is_complex:
            return rows
        if not isinstance(rows, np.ndarray):  # a tensor in torch's graph
            return rows[::2] + 1j * rows[1::2]
        jacobian = rows[::2].astype(complex)
        jacobian.imag = rows[1::2]
        return jacobian

    def kernel_numbers(self, columns: int, weights: int) -> int:
        """Count the real numbers that `kernel` allocates for Jacobians of `rows` and `columns` rows."""
        entries = self.rows * columns
        return 4 * entries + (self.rows + 2 * columns) * weights if self.is_complex else entries

    def kernel(self, left: Array, right: Array) -> Array:
        """Return the kernel of two Jacobians: for complex outputs, the doubled one."""
        if not self.is_complex:
            return inner_products(left, right)
        if not left.shape[1]:  # a group with no weights
            return np.zeros((len(left), len(right)), complex)
        return doubled_kernel(self.jacobian(left), self.jacobian(right))

    def unbiased_kernel(self, jacobian: Array, bias: Array | None) -> Array:
        """Return the kernel of a Jacobian with itself, less any `bias` as in `remove_bias`."""
        kernel = self.kernel(jacobian, jacobian)
        return kernel if bias is None else self.remove_bias(kernel, bias)

    def remove_bias(self, kernel: Array, bias: Array) -> Array:
        """Subtract each sample's block of `bias`, given for the real rows, from `kernel` in place."""
        rows, blocks = self._kernel_blocks(bias)
        kernel[rows[:, :, None], rows[:, None, :]] -= blocks
        return kernel

    def kernel_entries(self, jacobian: Array, bias: Array | None, rows: Array, columns: Array) -> Array:
        """Return some entries of `unbiased_kernel`, without forming it."""
        jacobian = self.kernel_rows(jacobian)
        # Gathering this many rows at a time takes no more room than the Jacobian.
        step = max(len(jacobian) // 2, _GATHERED_NUMBERS // max(jacobian.shape[1], 1))
        parts = slices(max(len(rows), 1), step)
        entries = np.concatenate([np.vecdot(jacobian[columns[part]], jacobian[rows[part]]) for part in parts])
        if bias is not None:
            members, blocks = self._kernel_blocks(bias)
            sample, place = np.divmod(np.argsort(members, axis=None), members.shape[1])
            entries -= (sample[rows] == sample[columns]) * blocks[sample[rows], place[rows], place[columns]]
        return entries

    def _kernel_blocks(self, bias: Array) -> tuple[Array, Array]:
        """Return each sample's rows of `kernel`, and its block of `bias` as it stands there."""
        rows = np.arange(math.prod(self.shape)).reshape(len(bias), -1)
        if not self.is_complex:
            return rows, bias
        doubling = self.kernel_rows(np.eye(bias.shape[1]))
        return np.hstack([rows, rows + rows.size]), doubling @ bias @ doubling.conj().T

    def kernel_rows(self, rows: Any) -> Any:
        """Return the matrix whose Gram matrix is `kernel`: for complex outputs, ``[J; conj J]``."""
        jacobian = self.jacobian(rows)
        return qp.math.concatenate([jacobian, jacobian.conj()]) if self.is_complex else jacobian

    def eigenvalues(self, of_real_kernel: Array) -> Array:
        """Return the eigenvalues of `kernel`. Doubling the kernel doubles them."""
        return of_real_kernel * (1 + self.is_complex)

    def stand_in(self) -> Array:
        """Return flat outputs that could be expectations or probabilities, for trying a loss on."""
        samples = self.shape[0]
        values = np.linspace(0.3, 0.7, self.rows).reshape(samples, -1)
        return (values if self.rows == samples else values / values.sum(axis=1, keepdims=True)).ravel()

    def targets(self, y: Any) -> Array:
        """Return flat targets. Axes of length one may differ from the outputs'; nothing broadcasts."""
        if y is None:
            raise TypeError(f"Pass the targets as y=, with the shape of the outputs, {self.shape}.")
        targets = finite_array(y, "y", allow_complex=self.is_complex)
        if [size for size in targets.shape if size != 1] != [size for size in self.shape if size != 1]:
            raise ValueError(
                f"y has shape {targets.shape}, but the outputs have shape {self.shape}. "
                "Give one target for each."
            )
        return targets.astype(complex if self.is_complex else float, order="C").ravel().view(float)
