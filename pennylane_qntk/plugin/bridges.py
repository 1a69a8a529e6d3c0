"""Makes the engine one differentiable operation of autograd, torch or JAX.

PennyLane's own boundary for device derivatives hands torch constants, so that a second backward pass
leaves out the circuit's curvature without a word. Here each derivative is itself an operation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp_argnum, primitive

from pennylane_qntk.arrays import Array, device_for_doubles
from pennylane_qntk.circuits.arguments import Data
from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.parameters import peek
from pennylane_qntk.engines.circuit_model import CircuitModel

_THIRD_ORDER = 'qntk.qubit has derivatives up to the second. For this one, use diff_method="backprop".'


class Rows(NamedTuple):
    """A model at its data. Every argument and result has one row for each sample."""

    model: CircuitModel
    data: Data

    def outputs(self, weights: Array) -> Array:
        return self.model.outputs(self.data, weights).reshape(len(weights), -1)

    def gradients(self, weights: Array, cotangents: Array) -> Array:
        return self.model.gradients(self.data, weights, cotangents)

    def tangents(self, weights: Array, directions: Array) -> Array:
        return self.model.tangents(self.data, weights, directions[None]).reshape(len(weights), -1)

    def curvature(self, weights: Array, cotangents: Array, directions: Array) -> Array:
        return self.model.hessian_along(self.data, weights, directions[None], cotangents)[0]

    def derivative(self, weights: Array, order: int) -> Array:
        """Return all derivatives of this order, shape ``(N, width)`` and then `order` times ``V``."""
        samples, variables = weights.shape
        if order == 0:
            return self.outputs(weights)
        if order == 1:
            return self.model.jacobian(self.data, weights)[1].reshape(samples, -1, variables)
        columns = self.model.hessian_along(self.data, weights, np.eye(variables))
        return np.moveaxis(columns, 0, -1).reshape(samples, -1, variables, variables)


def _pull_back(operation: str, argument: int, arguments: Sequence[Any], incoming: Any) -> tuple[Any, ...]:
    """Return the method of `Rows`, and its arguments, that gives the VJP of `operation` in one argument."""
    weights = arguments[0]
    match operation, argument:
        case ("outputs", 0) | ("tangents", 1):
            return "gradients", weights, incoming
        case "gradients", 0:
            return "curvature", weights, arguments[1], incoming
        case "gradients", 1:
            return "tangents", weights, incoming
        case "tangents", 0:
            return "curvature", weights, incoming, arguments[1]
    raise NotImplementedError(_THIRD_ORDER)


def _evaluate(rows: Rows, operation: str, *arguments: Any) -> Array:
    return getattr(rows, operation)(*(np.asarray(argument, np.float64) for argument in arguments))


class Bridge:
    """The array operations around the engine. These are NumPy's."""

    library: Any = np

    def reshape(self, value: Any, shape: tuple[int, ...]) -> Any:
        return self.library.reshape(value, shape)

    def join(self, blocks: list[Any], axis: int) -> Any:
        return blocks[0] if len(blocks) == 1 else self.library.concatenate(blocks, axis)

    def repeat(self, row: Any, times: int) -> Any:
        return self.library.tile(row, (times, 1))

    def native(self, array: Array) -> Any:
        return array

    def peek(self, weights: Any) -> Array:
        """Return numbers at which to read the circuit."""
        return peek(weights)

    def outputs(self, rows: Rows, weights: Any) -> Any:
        return rows.outputs(weights)


_autograd_operation = primitive(_evaluate)


def _autograd_vjp(position: int, _: Any, arguments: Sequence[Any], __: Any) -> Callable[[Any], Any]:
    rows, operation, *arrays = arguments
    return lambda incoming: _autograd_operation(rows, *_pull_back(operation, position - 2, arrays, incoming))


defvjp_argnum(_autograd_operation, _autograd_vjp)


class _Autograd(Bridge):
    library = anp

    def outputs(self, rows: Rows, weights: Any) -> Any:
        return _autograd_operation(rows, "outputs", weights)


class _Torch(Bridge):
    def __init__(self) -> None:
        import torch

        class Operation(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, rows: Rows, operation: str, *tensors: Any) -> Any:
                context.call = rows, operation
                context.save_for_backward(*tensors)
                found = _evaluate(rows, operation, *(tensor.numpy(force=True) for tensor in tensors))
                return torch.from_numpy(found).to(tensors[0].device)

            @staticmethod
            def backward(context: Any, incoming: Any) -> tuple[Any, ...]:
                (rows, operation), tensors = context.call, context.saved_tensors
                found = [
                    Operation.apply(rows, *_pull_back(operation, index, tensors, incoming))
                    if needed
                    else None
                    for index, needed in enumerate(context.needs_input_grad[2:])
                ]
                return None, None, *found

        self.library, self._operation = torch, Operation

    def is_transforming(self) -> bool:
        """Whether tensors may carry tangents or hidden batches, which ``requires_grad`` does not show."""
        torch = self.library
        return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0

    def native(self, array: Array) -> Any:
        return self.library.from_numpy(array)

    def outputs(self, rows: Rows, weights: Any) -> Any:
        return self._operation.apply(rows, "outputs", weights.to(device_for_doubles(weights.device)).double())


class _Jax(Bridge):
    def __init__(self) -> None:
        import jax

        self._jax, self.library = jax, jax.numpy

    def native(self, array: Array) -> Any:
        return self.library.asarray(array)

    def peek(self, weights: Any) -> Array:
        # Under jit there are no numbers yet. A branch that these miss is read when it is first taken.
        return np.random.default_rng(0).uniform(0.1, 1.0, (1, weights.shape[1]))

    def outputs(self, rows: Rows, weights: Any) -> Any:
        width = rows.model.signature(rows.data, self.peek(weights)).width
        return self._derivative(rows, width, 0)(weights.astype(float))

    def _derivative(self, rows: Rows, width: int, order: int) -> Callable[[Any], Any]:
        """Whole derivative arrays serve both of JAX's modes, where a VJP would serve only one."""
        if order > 2:
            raise NotImplementedError(_THIRD_ORDER)
        jax = self._jax

        def on_host(weights: Any) -> Array:
            flat = np.asarray(weights, np.float64).reshape(-1, weights.shape[-1])
            # vmap adds leading axes, which become more samples.
            data = rows.data._replace(rows=np.tile(rows.data.rows, (len(flat) // len(rows.data.rows), 1)))
            found = Rows(rows.model, data).derivative(flat, order)
            return found.reshape(*weights.shape[:-1], *found.shape[1:]).astype(weights.dtype)

        def derivative(weights: Any) -> Any:
            shape = (len(weights), width, *weights.shape[1:] * order)
            result = jax.ShapeDtypeStruct(shape, weights.dtype)
            return jax.pure_callback(on_host, result, weights, vmap_method="expand_dims")

        def push_forward(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            higher = self._derivative(rows, width, order + 1)(*primals)
            return operation(*primals), self.library.einsum("n...v,nv->n...", higher, *tangents)

        operation = jax.custom_jvp(derivative)
        operation.defjvp(push_forward)
        return operation


@functools.cache
def _bridge(library: str) -> Bridge:
    return {"numpy": Bridge, "autograd": _Autograd, "torch": _Torch, "jax": _Jax}[library]()


def bridge_for(libraries: set[str]) -> Bridge:
    """Return the bridge for parameters of these array libraries."""
    others = libraries - {"numpy"}
    if len(others) > 1:
        raise Unsupported(f"the parameters mix {sorted(others)}")
    bridge = _bridge(others.pop() if others else "numpy")
    if isinstance(bridge, _Torch) and bridge.is_transforming():
        raise Unsupported("a torch.func transform or forward mode is active")
    return bridge
