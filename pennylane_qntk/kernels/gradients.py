"""A fidelity kernel has no gradient, so an autodiff that asks for one gets an error and never zero."""

import sys
from collections.abc import Iterable
from typing import Any

from autograd.tracer import Box

from pennylane_qntk.support.arrays import library_of

NO_GRADIENT = (
    "A fidelity kernel cannot be differentiated. Detach its arguments or compute it outside the traced "
    "function. To train a feature map, write the overlap as a QNode and use qp.kernels.square_kernel_matrix."
)


def tracked_tensors(values: Iterable[Any]) -> list[Any]:
    """Return the torch tensors that a later backward pass may reach. Refuse any autodiff that is running."""
    tensors = []
    for value in values:
        library = library_of(value)
        if isinstance(value, Box) or (library == "jax" and isinstance(value, sys.modules["jax"].core.Tracer)):
            raise NotImplementedError(NO_GRADIENT)
        if library == "torch" and sys.modules["torch"].is_tensor(value):
            if sys.modules["torch"].autograd.forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(NO_GRADIENT)
            if value.requires_grad:
                tensors.append(value)
    return tensors


def refusing_backward(kernel: Any, tensors: list[Any]) -> Any:
    """Return `kernel`, such that a backward pass from it to one of `tensors` raises."""
    if not tensors or library_of(kernel) != "torch":
        return kernel
    from pennylane_qntk.models.autodiff.for_torch import refusing

    return refusing(kernel, tensors, NO_GRADIENT)
