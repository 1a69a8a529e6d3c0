"""Runs the user's function on real arrays, in their own library and dtype. That is right by definition."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from autograd.tracer import Box

from pennylane_qntk.circuits import autodiff
from pennylane_qntk.circuits.autodiff import held_as, native
from pennylane_qntk.circuits.errors import Refused, Unsupported
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.circuits.tracer.rounding import significant_bits
from pennylane_qntk.inputs.binding import Call
from pennylane_qntk.inputs.data import NO_DATA, Data
from pennylane_qntk.inputs.weights import Block, leaves_of
from pennylane_qntk.support.arrays import Array, ArrayType, device_for_doubles, is_tensor, to_numpy

# What a function raises when it is given the arrays of another library, or of mixed precision.
_WRONG_TYPE_ERRORS = (TypeError, AttributeError, RuntimeError)


class Conversion(NamedTuple):
    """How arguments differ from those passed: all in one `library`, and with `widens` in double precision."""

    library: str | None = None
    widens: bool = False

    def __call__(self, held: ArrayType) -> ArrayType:
        dtype = ("complex128" if held.kind == "c" else "float64") if self.widens else held.dtype
        return ArrayType(self.library or held.library, dtype)


class PlainRuns:
    """Calls the circuit's function on samples of `data`. Each call gets its own copy of every array."""

    def __init__(self, source: Source, call: Call, data: Data, conversion: Conversion) -> None:
        self._source, self._call, self._data, self._conversion = source, call, data, conversion
        self.blocks = call.blocks
        values = [*(block.original for block in call.blocks), *leaves_of(call.slots)]
        tensors = (value for value in values if is_tensor(value, "torch"))
        self.device = next((device_for_doubles(tensor.device) for tensor in tensors), None)

    @property
    def data_type(self) -> ArrayType:
        return self._conversion(self._data.type)

    def weight_type(self, block: Block) -> ArrayType:
        """Return the type in which the function gets one array of weights."""
        held = self._conversion(block.type)
        return held if held.kind == "f" else held._replace(dtype="float64")

    def types(self) -> list[ArrayType]:
        """Return the types of the weights, and then that of the data."""
        return [*map(self.weight_type, self.blocks), self.data_type]

    def fewest_bits(self) -> int:
        """Return the lowest precision among the arguments."""
        return min(significant_bits(held.dtype) for held in self.types())

    def libraries(self) -> list[str]:
        """Return the array libraries of the weights, and then that of the data."""
        return [held.library for held in self.types()]

    def has_autodiff(self) -> bool:
        """Whether the weights belong to a library that differentiates, and so can change a derivative."""
        return any(library != "numpy" for library in self.libraries()[:-1])

    def sample(self, row: Array, held: ArrayType | None = None) -> Any:
        """Return one row as the function gets it, or in the type `held`."""
        if self._data is NO_DATA:
            return None
        return held_as(self._data.sample(row), held or self.data_type, self.device)

    def on_batches(self, samples: int) -> "PlainRuns":
        """Return the runs that pass a batch of `samples` at once, as ``qp.qnn.TorchLayer`` does."""
        batch = self._data._replace(shape=(samples, self._data.shape[-1]))
        return PlainRuns(self._source, self._call, batch, self._conversion)

    def tape(self, row: Array, weights: Array) -> tuple[Any, bool]:
        """Return the tape at one sample and flat weights, and whether its result is a bare measurement."""
        return self.build(
            self.sample(row),
            lambda block: held_as(block.cut(weights), self.weight_type(block), self.device, True),
        )

    def build(
        self, sample: Any, weight_of: Callable[[Block], Any], constant_of: Callable[[Any], Any] | None = None
    ) -> tuple[Any, bool]:
        """Call the function with any kind of arrays in the places of the sample and of each weight."""
        constant_of = constant_of or self.constant
        args, kwargs = self._call.placed(
            sample, lambda v: weight_of(v) if type(v) is Block else constant_of(v)
        )
        widens = self._conversion.widens and "torch" in self.libraries()
        with np.errstate(all="ignore"), autodiff.widening_torch() if widens else contextlib.nullcontext():
            return self._source.build(*args, **kwargs)

    def followed_tape(self, variables: Any, sample: Any, constant_of: Any = None) -> tuple[Any, bool]:
        """Return the `tape` at flat `variables` that an autodiff follows.

        They are the weights, or with None for `sample`, one row of the data and then the weights.
        """
        data, features = self._data, self._data.rows.shape[1]
        if sample is None and features:
            row, variables = variables[:features], variables[features:]
            row = row[::2] + 1j * row[1::2] if data.kind == "c" else row
            sample = row.reshape(data.shape) if data.shape else row[0]
        if isinstance(variables, Box) and "autograd" in self.libraries():
            variables = variables * qp.numpy.tensor(1.0)  # the user's arrays are ``qp.numpy`` tensors
        tape, bare = self.build(sample, lambda block: block.cut(variables), constant_of)
        autodiff.require_followed(tape.get_parameters(trainable_only=False))
        return tape, bare

    def constant(self, value: Any) -> Any:
        """Return a copy of an argument that does not train."""
        if not (isinstance(value, np.ndarray) or is_tensor(value)):
            return value
        if self._conversion.library is not None and value.dtype != object:
            return native(to_numpy(value, "a constant"), self._conversion.library, self.device)
        return value.detach().clone() if is_tensor(value, "torch") else value.copy()


def first_accepted(
    source: Source, call: Call, data: Data, row: Array, weights: Array
) -> tuple[PlainRuns, Any]:
    """Return the way of calling the function that works, and the result of its `tape`.

    That is with the arguments as they were passed, unless the function is written for another library, as
    when it applies ``torch.sin`` to data that came from pandas.
    """
    first_error: Exception | None = None
    for conversion in _conversions(call, data):
        runs = PlainRuns(source, call, data, conversion)
        try:
            return runs, runs.tape(row, weights)
        except (Refused, Unsupported):
            raise
        except Exception as error:
            first_error = first_error or error
            if not isinstance(first_error, _WRONG_TYPE_ERRORS):
                break
    assert first_error is not None
    raise first_error


def _conversions(call: Call, data: Data) -> Iterator[Conversion]:
    yield Conversion()
    # JAX is tried only if it was passed, since it would accept an index out of range.
    libraries = [call.library, data.type.library, "numpy", *["torch"] * ("torch" in sys.modules)]
    for library in dict.fromkeys(libraries):
        yield from (Conversion(library, widens) for widens in (False, True))
