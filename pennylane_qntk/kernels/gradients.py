"""A fidelity kernel has no gradient, so an autodiff that asks for one gets an error and never zero."""

import sys
from typing import Any

from pennylane_qntk.inputs.weights import leaves_of, requiring_gradients
from pennylane_qntk.support.arrays import is_tensor, library_of, tracing_library

NO_GRADIENT = (
    "A fidelity kernel cannot be differentiated. Detach its arguments or compute it outside the traced "
    "function. To train a feature map, write the overlap as a QNode and use qp.kernels.square_kernel_matrix."
)


def tracked_tensors(values: Any) -> list[Any]:
    """Return the nested torch tensors that a backward pass may reach. Refuse any autodiff that is running."""
    leaves = leaves_of(values)
    tensors = [leaf for leaf in leaves if is_tensor(leaf, "torch")]
    tangents = (sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent for tensor in tensors)
    if any(map(tracing_library, leaves)) or any(tangent is not None for tangent in tangents):
        raise NotImplementedError(NO_GRADIENT)
    return requiring_gradients(tensors)


def refusing_backward(kernel: Any, tensors: list[Any]) -> Any:
    """Return `kernel`, such that a backward pass from it to one of `tensors` raises."""
    if not tensors or library_of(kernel) != "torch":
        return kernel
    from pennylane_qntk.models.autodiff.for_torch import refusing

    return refusing(kernel, tensors, NO_GRADIENT)
