"""Traces real torch tensors, by following the ATen operations that torch itself turns each call into.

The circuit gets true tensors, so type tests, methods, views and dtypes are torch's own. The storage of each
tensor that depends on data or weights has a *mirror*, an array of graph numbers. A view needs no rule, since
its strides select from the mirror, and an update in place writes to the mirror.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
import torch
from numpy.lib.stride_tricks import as_strided

from pennylane_qntk.circuits.autodiff import intercepting_torch
from pennylane_qntk.circuits.errors import Untraceable
from pennylane_qntk.circuits.graph import Graph
from pennylane_qntk.circuits.tracer import aten_rules
from pennylane_qntk.circuits.tracer.dtypes import as_dtype, converted, narrowed, numbers_as, stopped
from pennylane_qntk.circuits.tracer.rounding import significant_bits
from pennylane_qntk.circuits.tracer.scalars import Complex
from pennylane_qntk.circuits.tracer.traced import (
    Traced,
    graph_in,
    is_live,
    mapped,
    nested,
    present_values,
    real_parts,
    torch_recorder,
)
from pennylane_qntk.support import compat
from pennylane_qntk.support.arrays import Array, to_numpy

_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_INSPECTIONS = ("__get__", "dim", "size", "untyped_storage", "stride", "storage_offset")
_BASIC_INDICES = (int, type(None), type(...))
_UNSEEN = ("__dlpack__", "__reduce_ex__", "register_hook", "apply_", "map_")


class _Mirror(NamedTuple):
    """The traced `numbers` of one storage. `tensor` keeps it alive, so that no other gets its address."""

    tensor: Any
    numbers: Array


class TorchRecorder:
    """Writes what happens to the tensors made by `tensor_of`, and to all that come from them, to `graph`."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.has_stopped_gradients = graph, False
        self._mirrors: dict[int, _Mirror] = {}
        self._resolved: dict[int, Any] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Open a block in which torch's operations are recorded."""
        with self.adopting(), intercepting_torch(self._call), _Operations(self):
            yield

    @contextlib.contextmanager
    def adopting(self) -> Iterator[None]:
        """Open a block in which `adopted` gives the traced values of this recorder's tensors."""
        token = torch_recorder.set(self)
        try:
            with torch.enable_grad():
                yield
        finally:
            torch_recorder.reset(token)

    def tensor_of(self, value: Any, beside: Any = None, dtype: Any = None, device: Any = None) -> Any:
        """Return a recorded tensor for a traced value. A single number adapts to the tensor `beside` it."""
        if beside is not None:
            device = beside.device
            if not value.shape and value.dtype.kind == "f" and beside.is_floating_point():
                dtype = beside.dtype
        dtype = dtype or value.dtype.name
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        numbers = numbers_as(value, aten_rules.numpy_dtype(dtype), self.graph)
        values = present_values(numbers)
        tensor = torch.tensor(values if dtype.is_complex else values.real.copy(), device=device).to(dtype)
        if is_live(value):
            tensor = tensor.requires_grad_().clone()  # a leaf could not be updated in place
        self._write(tensor, numbers)
        return tensor

    def in_numpy(self, tensor: Any) -> Any:
        """Return a traced array for a recorded tensor, and a NumPy array for any other."""
        return self._read(tensor) if self.follows(tensor) else to_numpy(tensor, "a constant")

    def follows(self, value: Any) -> bool:
        """Whether `value` is a tensor that may depend on the data or the weights."""
        return isinstance(value, torch.Tensor) and _address(value) in self._mirrors

    def operation(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run one ATen operation, and record it."""
        followed = [*filter(self.follows, _tensors_in([*args, *kwargs.values()]))]
        if any(map(_is_custom, followed)):
            self.graph.refuse("the circuit uses a custom autograd function")
        if not followed or function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        name = function.overloadpacket.__name__
        if name in aten_rules.SHAPE_ONLY:
            return function(*args, **kwargs)
        is_in_place = name.endswith("_") and not name.endswith("__")
        target, name = (args[0], name[:-1]) if is_in_place else (kwargs.get("out"), name)
        if target is not None:
            self._prepare_update(target)
        result: Any = function(*args, **kwargs)
        if target is None and self.follows(result):  # a view that torch does not declare as one
            return result
        try:
            options = {key: value for key, value in kwargs.items() if key != "out"}
            values = aten_rules.lower(name, self._read, args, options, result)
        except Untraceable:
            raise
        except Exception as error:
            self.graph.refuse(f"the tracer cannot follow torch's {name} ({type(error).__name__}: {error})")
        if name == "clone" and (args[0].is_conj() or args[0].is_neg()):
            self._resolved[id(result)] = result  # torch may do this below autograd, for its next operation
        if type(result) in (bool, int, float, complex):
            return values
        written = [(result, values)] if torch.is_tensor(result) else zip(result, values, strict=True)
        for tensor, value in written:
            numbers = numbers_as(value, aten_rules.numpy_dtype(tensor.dtype), self.graph)
            if tensor.dtype == torch.bfloat16:  # NumPy has no such dtype to round to
                numbers = narrowed(numbers, significant_bits("bfloat16"), self.graph)
            self._write(tensor, numbers)
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run one torch call. Taking numbers out of a tensor, or putting them in, is no ATen operation."""
        name = getattr(function, "__name__", "")
        if name in _INSPECTIONS:
            return function(*args, **kwargs)
        if (name == "unbind" or (name == "__getitem__" and _is_basic(args[1]))) and not _is_custom(args[0]):
            with compat.without_torch_dispatch():  # the commonest views, which need no record
                return function(*args, **kwargs)
        if args and self.follows(tensor := args[0]):
            if name in _UNSEEN:
                self.graph.refuse(f"the tracer cannot follow a tensor through {name}")
            if name in ("item", "tolist", "__repr__", "__format__") or (
                name == "numpy" and not tensor.requires_grad
            ):
                return self._taken_out(name, self._read(tensor))
            if name == "__array__" and not tensor.requires_grad:
                if _is_running(qp.math.allclose):  # which then tries ``numpy()``, and so stays traced
                    raise TypeError("A recorded tensor is no plain array.")
                self.graph.refuse("a NumPy function is applied to a tensor")
        if function in _CONSTRUCTORS and args and not torch.is_tensor(args[-1]):
            return self._constructed(function, args, kwargs)
        if graph_in([args, kwargs]) is not None:
            beside = next(iter(_tensors_in(args)), None)
            args, kwargs = nested(
                lambda v: self.tensor_of(v, beside) if isinstance(v, Traced) else v, (args, kwargs)
            )
        return function(*args, **kwargs)

    def _taken_out(self, name: str, value: Any) -> Any:
        if name.startswith("__"):
            return str(value)
        if is_live(value):
            self.graph.refuse(f"a weight leaves torch through {name}(), which drops its derivative")
        return value if name == "numpy" else getattr(value, name)()

    def _constructed(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Return ``torch.tensor`` of a list of tensors, or of traced numbers."""
        content = nested(lambda item: self._read(item) if self.follows(item) else item, args[-1])
        if graph_in(content) is None:
            return function(*args, **kwargs)

        def stand_in(item: Any) -> Any:
            return np.zeros(item.shape, item.dtype)[()] if isinstance(item, Traced) else item

        plain = function(*args[:-1], nested(stand_in, args[-1]), **kwargs)
        entries = np.array(
            nested(lambda item: item.tolist() if torch.is_tensor(item) else item, content), object
        )
        value = converted(entries, aten_rules.numpy_dtype(plain.dtype), self.graph)
        if is_live(value):
            self.graph.refuse(
                f"a weight passes through torch.{function.__name__}, which drops its derivative"
            )
        return self.tensor_of(value, dtype=plain.dtype, device=plain.device)

    def _read(self, tensor: Any) -> Any:
        """Return any tensor as a traced value, with a derivative only where autograd would give it one."""
        dtype = aten_rules.numpy_dtype(tensor.dtype)
        if not self.follows(tensor):
            return as_dtype(to_numpy(tensor, "a constant").astype(object), dtype, self.graph)
        numbers = self._view(tensor)
        if tensor.is_conj():
            numbers = mapped(lambda number: number.conjugate(), numbers)
        if tensor.is_neg():
            numbers = mapped(lambda number: -number, numbers)
        if (tensor.grad_fn is None and id(tensor) not in self._resolved) or not torch.is_grad_enabled():
            self.has_stopped_gradients = self.has_stopped_gradients or is_live(numbers)
            numbers = mapped(stopped, numbers)
        return as_dtype(numbers, dtype, self.graph)

    def _view(self, tensor: Any) -> Array:
        """Return the part of its mirror that a recorded tensor shows."""
        owner, numbers = self._mirrors[_address(tensor)]
        if tensor.dtype != owner.dtype:
            if tensor.dtype.to_real() != owner.dtype.to_real():
                self.graph.refuse("a tensor's memory is read as another dtype")
            numbers = _paired(numbers, self.graph) if tensor.is_complex() else _unpaired(numbers)
        start = tensor.storage_offset()
        if not tensor.ndim:
            return numbers[start : start + 1].reshape(())
        return as_strided(
            numbers[start:], tensor.shape, [numbers.itemsize * step for step in tensor.stride()]
        )

    def _prepare_update(self, target: Any) -> None:
        """Give a tensor a mirror before it is updated in place, or refuse the update."""
        if not self.follows(target):
            size = target.untyped_storage().nbytes() // target.element_size()
            before = to_numpy(target.detach().as_strided((size,), (1,), 0), "a constant")
            self._mirror(target, before.astype(object))
        elif (
            target.dtype != self._mirrors[_address(target)].tensor.dtype
            or target.is_conj()
            or target.is_neg()
        ):
            self.graph.refuse("a part of a complex tensor is updated in place")
        elif (target.grad_fn is None or not torch.is_grad_enabled()) and is_live(self._view(target)):
            self.graph.refuse("a weight is updated in place, hidden from autograd")

    def _mirror(self, tensor: Any, numbers: Array) -> None:
        if len(numbers):  # all empty tensors have the same address
            self._mirrors[_address(tensor)] = _Mirror(tensor, numbers)

    def _write(self, tensor: Any, numbers: Array) -> None:
        if not self.follows(tensor):
            self._mirror(tensor, np.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), object))
        if tensor.numel():
            self._view(tensor)[...] = (
                np.broadcast_to(numbers, tensor.shape)[()] if numbers.size > 1 else numbers.item()
            )


class _Operations(compat.TorchDispatchMode):
    """Hands each ATen operation to a recorder."""

    def __init__(self, recorder: TorchRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import torch's compiler, which takes a second

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.operation(function, args, kwargs or {})


def _is_custom(tensor: Any) -> bool:
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


def _is_basic(index: Any) -> bool:
    """Whether `index` is made of plain integers and slices, and so gives a view."""
    if type(index) is slice:
        index = index.start, index.stop, index.step
    return all(map(_is_basic, index)) if type(index) is tuple else type(index) in _BASIC_INDICES


def _address(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _tensors_in(values: Any) -> list[Any]:
    groups = (value if type(value) in (list, tuple) else (value,) for value in values)
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


def _paired(parts: Array, graph: Graph) -> Array:
    return mapped(lambda real, imag: Complex(real, imag, graph), parts[:-1:2], parts[1::2])


def _unpaired(numbers: Array) -> Array:
    return np.fromiter(real_parts(numbers), object)


def _is_running(function: Any) -> bool:
    """Whether `function` is among the callers."""
    frame: Any = compat.frame_of_caller()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame is not None
