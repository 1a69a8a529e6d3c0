"""Single numbers that record what is done to them: `Real` and `Complex` in double precision, else `Typed`.

In an object array NumPy treats them as opaque, so ``np.sin(x)`` calls ``x.sin()``.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits import scalar_functions as f
from pennylane_qntk.circuits.graph import LATE, LIVE, Graph
from pennylane_qntk.circuits.tracer.rounding import rounding_of
from pennylane_qntk.circuits.tracer.traced import BOOL, COMPLEX, FLOAT, INT, Traced
from pennylane_qntk.support import compat
from pennylane_qntk.support.fallbacks import is_library

_REAL_TYPES = (float, int, np.floating, np.integer, np.bool_)
_COMPLEX_TYPES = (complex, np.complexfloating)
_WRAPPERS = ("autograd.", "numpy", "pennylane.numpy.")  # the modules between a user and np.isscalar


class Scalar(Traced):
    """Stands in for one of NumPy's scalars."""

    __slots__ = ()
    _fields: tuple[str, ...]  # the constructor's arguments: pickle would trust the reported class
    shape, ndim, size = (), 0, 1
    __iter__ = None
    number: Any = property(lambda self: self, doc="The value without its dtype.")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """NumPy's type of scalar. Other libraries have arrays without axes instead, so a user may not ask."""
        if self.graph.imitated:
            caller = compat.frame_of_caller(1)
            if caller.f_code.co_name == "__instancecheck__":
                caller = caller.f_back or caller
            elif caller.f_code.co_name == "isscalar":
                while caller.f_globals.get("__name__", "").startswith(_WRAPPERS) and caller.f_back:
                    caller = caller.f_back
            if not is_library(caller.f_globals.get("__name__")):
                self.graph.refuse("the circuit tests the type of a number")
        return self.dtype.type

    def objects(self) -> Any:
        holder = np.empty((), object)
        holder[()] = self
        return holder

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), tuple(getattr(self, name) for name in self._fields)

    def __hash__(self) -> int:
        return hash(float(self))

    def __bool__(self) -> bool:
        return bool(float(self)) if self.dtype == BOOL else not float(self.number.decide(f.EQUAL, 0.0))

    def __float__(self) -> float:
        return self.graph.observe(self.number.node)

    def __int__(self) -> int:
        return int(float(self.astype(INT)))

    def __floor__(self) -> Any:
        return np.floor(self).astype(INT).item()

    def __ceil__(self) -> Any:
        return np.ceil(self).astype(INT).item()

    def __trunc__(self) -> Any:
        return self.astype(INT).item()

    def __round__(self, digits: int | None = None) -> Any:
        return np.round(self).astype(INT).item() if digits is None else np.round(self, digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other


def _of_reals(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Extend a method of a `Real` and a real number to complex numbers, operators and arrays."""
    name = method.__name__

    def extended(self: "Real", other: Any) -> Any:
        kind = type(other)
        if kind is Real or kind is float:
            return method(self, other)
        if kind is Typed:
            return method(self, other.number)
        if issubclass(kind, _REAL_TYPES):
            return method(self, float(other))
        if kind is Complex or issubclass(kind, _COMPLEX_TYPES):
            return getattr(Complex(self, 0.0, self.graph), name)(other)
        return _with_another_kind(self, name, other)

    return extended


def _with_another_kind(scalar: Scalar, name: str, other: Any) -> Any:
    if name == "__mul__" and isinstance(other, qp.operation.Operator):
        return qp.s_prod(scalar.number, other, lazy=False)
    return getattr(Traced, name)(scalar, other)


class Real(Scalar):
    """One node of a graph."""

    __slots__ = ("node",)
    _fields = ("graph", "node")
    dtype = FLOAT
    imag = 0.0
    real = Scalar.number

    def __init__(self, graph: Graph, node: int) -> None:
        self.graph, self.node = graph, node

    @property
    def live(self) -> bool:
        return bool(self.graph.flags[self.node] & LIVE)

    def lift(self, other: Any) -> "Real":
        """Return a real number as one of this graph."""
        if type(other) is not Real:
            return Real(self.graph, self.graph.constant(float(other)))
        if other.graph is not self.graph:
            self.graph.refuse("a traced value was kept from an earlier call")
        return other

    def apply(self, code: int, other: Any = 1.0) -> "Real":
        return Real(self.graph, self.graph.apply(code, self.node, self.lift(other).node))

    def decide(self, code: int, other: Any = 1.0) -> "Real":
        """Apply a piecewise constant function, with the result that the user's own library gets."""
        return Real(self.graph, rounding_of(self.graph).decide(code, self.node, self.lift(other).node))

    def stopped(self) -> "Real":
        """Return the same value without a derivative."""
        return self.apply(f.STOP) if self.live else self

    def note_kink(self) -> None:
        """Note that a function has a kink where this number is zero."""
        if self.graph.imitated - {"autograd"} and self.live and self.graph.pin(self.apply(f.EQUAL, 0.0).node):
            self.graph.refuse("abs or clip is applied exactly at its kink")

    def _is_outcome_and(self, other: Any, value: float) -> bool:
        """Whether this depends on an outcome and `other` is the plain `value`, so that a step is trivial."""
        # Before the circuit, the sign of a zero or a NaN could matter.
        return type(other) is float and other == value and bool(self.graph.flags[self.node] & LATE)

    @_of_reals
    def __add__(self, other: Any) -> Any:
        return self if self._is_outcome_and(other, 0) else self.apply(f.ADD, other)

    @_of_reals
    def __sub__(self, other: Any) -> Any:
        return self + -other

    @_of_reals
    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> "Real":
        return self.apply(f.MULTIPLY, -1.0)

    @_of_reals
    def __mul__(self, other: Any) -> Any:
        if type(other) is float and other == 1:
            return self
        if type(other) is float:
            return 0.0 if self._is_outcome_and(other, 0) else self.apply(f.MULTIPLY, other)
        if other.node == self.node and self.node in self.graph.squares:
            return Real(self.graph, self.graph.squares[self.lift(other).node])
        return self.apply(f.MULTIPLY, other)

    __radd__, __rmul__ = __add__, __mul__

    @_of_reals
    def __truediv__(self, other: Any) -> Any:
        if type(other) is float and abs(math.frexp(other)[0]) == 0.5:  # exact, and cheaper
            return self * (1 / other)
        return self.apply(f.DIVIDE, other)

    @_of_reals
    def __rtruediv__(self, other: Any) -> Any:
        return self.lift(other).apply(f.DIVIDE, self)

    def modulus(self) -> "Real":
        """Return the root of this sum of squares."""
        root = self.apply(f.ROOT)
        self.graph.squares[root.node] = self.node
        return root

    def __repr__(self) -> str:
        # PennyLane hashes operators by this text, so it tells nodes apart.
        return f"traced[{self.node}]"


class Typed(Scalar):
    """A `Real` that the user's code sees as a boolean, an integer or a float of lower precision."""

    __slots__ = _fields = ("number", "dtype")
    imag = 0.0
    real = property(lambda self: self)

    def __init__(self, number: Real, dtype: Any) -> None:
        self.graph, self.number, self.dtype = number.graph, number, dtype

    def __add__(self, other: Any) -> Any:
        if self.dtype == BOOL and type(other) is Typed and other.dtype == BOOL:
            self.graph.refuse("NumPy adds two booleans as 'or', but counts them in a sum of a list")
        return _with_another_kind(self, "__add__", other)

    def __mul__(self, other: Any) -> Any:
        return _with_another_kind(self, "__mul__", other)

    def __index__(self) -> int:
        if self.dtype.kind == "f":
            raise TypeError(f"{self.dtype.name} cannot be interpreted as an integer")
        return int(float(self))

    def __repr__(self) -> str:
        return repr(self.number)


def _of_parts(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Extend a method of two `Complex` numbers to any number, to operators and to arrays."""

    def extended(self: "Complex", other: Any) -> Any:
        if type(other) is Typed:
            other = other.number
        if issubclass(type(other), (Real, Complex, *_REAL_TYPES, *_COMPLEX_TYPES)):
            return method(self, Complex(other.real, other.imag, self.graph))
        return _with_another_kind(self, method.__name__, other)

    return extended


def _is_zero(part: Any) -> bool:
    return type(part) is not Real and part == 0


def _plus(a: Any, b: Any) -> Any:
    return b if _is_zero(a) else a if _is_zero(b) else a + b


def _times(a: Any, b: Any) -> Any:
    return 0.0 if _is_zero(a) or _is_zero(b) else a * b


class Complex(Scalar):
    """A complex number. Each part is a `Real` or a float, and a plain zero if it is zero for all samples."""

    __slots__ = ("imag", "real")
    _fields = ("real", "imag", "graph")
    dtype = COMPLEX

    def __init__(self, real: Any, imag: Any, graph: Graph) -> None:
        self.real, self.imag, self.graph = real, imag, graph

    @_of_parts
    def __add__(self, other: "Complex") -> "Complex":
        return Complex(_plus(self.real, other.real), _plus(self.imag, other.imag), self.graph)

    @_of_parts
    def __sub__(self, other: "Complex") -> "Complex":
        return self + -other

    @_of_parts
    def __rsub__(self, other: "Complex") -> "Complex":
        return other - self

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag, self.graph)

    @_of_parts
    def __mul__(self, other: "Complex") -> "Complex":
        return Complex(
            _plus(_times(self.real, other.real), -_times(self.imag, other.imag)),
            _plus(_times(self.real, other.imag), _times(self.imag, other.real)),
            self.graph,
        )

    __radd__, __rmul__ = __add__, __mul__

    @_of_parts
    def __truediv__(self, other: "Complex") -> "Complex":
        return self * other.conjugate() * (1 / other.squared_modulus())

    @_of_parts
    def __rtruediv__(self, other: "Complex") -> "Complex":
        return other / self

    def squared_modulus(self) -> Any:
        return _plus(_times(self.real, self.real), _times(self.imag, self.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag, self.graph)

    def __bool__(self) -> bool:
        return bool(self.real) or bool(self.imag)

    def __complex__(self) -> complex:
        return complex(float(self.real), float(self.imag))

    def __float__(self) -> NoReturn:
        self.graph.refuse("a complex number is converted to a plain real one")

    def __repr__(self) -> str:
        return f"({self.real} + {self.imag}j)"
