"""Overlaps from real circuits: one for each pair of samples, run by the engines like any other batch."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.circuits.errors import Refused
from pennylane_qntk.engines.options import Options
from pennylane_qntk.engines.task import Request
from pennylane_qntk.inputs.data import Data, promoted
from pennylane_qntk.kernels.feature_map import FeatureMap, Register, relabelled
from pennylane_qntk.models.circuit import CircuitModel
from pennylane_qntk.models.model import Workload
from pennylane_qntk.models.readings import Readings
from pennylane_qntk.support.arrays import Array, ArrayType
from pennylane_qntk.support.memory import require, slices

# The engines look each outcome up in a table over all bit strings of the measured wires.
_MAX_MEASURED_WIRES = 20
_TABLE_BYTES = 1 << 28


class _BitFunction(qp.operation.Operator):
    """An observable that is diagonal in the computational basis."""

    is_verified_hermitian = True

    @staticmethod
    def compute_diagonalizing_gates(wires: Any) -> list[Any]:
        return []


class AllZeros(_BitFunction):
    """1 if every bit is 0, else 0."""

    def eigvals(self) -> Array:
        return np.eye(1, 2 ** len(self.wires))[0]


class SingletParity(_BitFunction):
    """-1 if an odd number of the pairs of consecutive bits are 11, else 1."""

    def eigvals(self) -> Array:
        return functools.reduce(np.kron, [np.array([1.0, 1, 1, -1])] * (len(self.wires) // 2))


class PairCircuits:
    """The tests of one kernel: its upper triangle with the diagonal, or every entry against ``x2``.

    A test acts on the wires of its own two samples, so that its noise depends on no other sample.
    """

    def __init__(self, feature_map: FeatureMap, method: str, shots: int | None, options: Options) -> None:
        self._map, self._method, self._options = feature_map, method, options
        self._shots = qp.measurements.Shots(shots)
        self._joined = promoted(*feature_map.batches)
        self._types = feature_map.batches[0].type, feature_map.batches[-1].type
        self._shape = len(feature_map.batches[0].rows), len(feature_map.batches[-1].rows)
        self._is_square = len(feature_map.batches) == 1
        wires = feature_map.first_register().wires
        _spare_wires(wires, feature_map.source.device, method)
        self._measured = _measured_wires(len(wires), method)

    @property
    def memory(self) -> int:
        """The bytes for the kernel, and for the pairs of samples with their places in it."""
        return 8 * self._shape[0] * self._shape[1] * (6 + 4 * self._joined[0].rows.shape[1])

    def workloads(self) -> list[Workload]:
        return [work for pairs in self._batches for work in self._model_of(pairs).workloads(pairs, "outputs")]

    def shots_per_entry(self) -> int | None:
        """Return the shots of one test. A device may have default shots of its own."""
        return next(self.workloads()[0].shares())[0].sample_cost(Request(), 1).shots or None

    def run(self) -> Array:
        """Return each pair's estimate."""
        model = self._model_of(self._batches[0])
        for workload in self.workloads():  # a fault in any pair shows before a circuit is sent
            list(workload.shares())
        model.require_budget(*[(pairs, "outputs", 1) for pairs in self._batches])
        return np.concatenate([model.outputs(pairs, model.weights) for pairs in self._batches])

    def as_matrix(self, entries: Array) -> Array:
        kernel = np.empty(self._shape)
        kernel[self.places] = entries
        if self._is_square:
            kernel.T[self.places] = entries
        return kernel

    @functools.cached_property
    def places(self) -> tuple[Array, ...]:
        """The row and the column of each pair in the kernel."""
        require(self.memory, self._options.memory_limit(), f"A kernel of shape {self._shape}")
        if self._is_square:
            return np.triu_indices(self._shape[0])
        return tuple(np.indices(self._shape).reshape(2, -1))

    @functools.cached_property
    def _batches(self) -> list[Data]:
        left, right = self._joined[0], self._joined[-1]
        rows = np.hstack([left.rows[self.places[0]], right.rows[self.places[1]]])
        pairs = Data(rows, (2, *left.shape), left.type, "pairs")
        return [pairs.take(part) for part in slices(len(rows), _TABLE_BYTES // (8 << self._measured))]

    def _model_of(self, pairs: Data) -> CircuitModel:
        bare = self._map.source._replace(transforms=qp.CompilePipeline())  # each half has had them
        source = bare._replace(build=self._build, shots=self._shots)
        return self._map.model(pairs, ("pairs", self._types), lambda: Readings(source, self._options))

    def _build(self, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        first, second = (self._half(args, kwargs, side) for side in range(2))
        register = Register.of(first).joined(Register.of(second))
        require_invertible(register, self._method)
        device = self._map.source.device
        wires = register.wires or (device.wires[0] if device.wires else 0,)
        spare = _spare_wires(wires, device, self._method)
        _measured_wires(len(wires), self._method)
        if self._method == "inversion":
            undone = [qp.adjoint(part) for op in second.operations for part in _invertible(op)][::-1]
            gates, observable = undone, AllZeros(wires=wires)
        else:
            twins = dict(zip(wires, spare, strict=False))
            gates = relabelled(second, twins).operations
            if self._method == "swap":
                ancilla = spare[-1]
                swaps = [qp.CSWAP([ancilla, *pair]) for pair in twins.items()]
                gates, observable = [*gates, qp.H(ancilla), *swaps, qp.H(ancilla)], qp.Z(ancilla)
            else:  # in the Bell basis, SWAP is -1 on the singlet and 1 elsewhere
                gates = [*gates, *map(qp.CNOT, twins.items()), *map(qp.H, wires)]
                observable = SingletParity(wires=[wire for pair in twins.items() for wire in pair])
        measurement = qp.expval(observable)
        if isinstance(observable, _BitFunction) and not self._shots:  # it would go to the device as it is
            measurement = qp.measurements.ExpectationMP(wires=observable.wires, eigvals=observable.eigvals())
        return qp.tape.QuantumScript([*first.operations, *gates], [measurement], self._shots), True

    def _half(self, args: Sequence[Any], kwargs: dict[str, Any], side: int) -> Any:
        """Return the feature map's tape for the first or the second sample of a pair."""
        values: dict[Any, Any] = dict(zip(self._map.call.slots, args, strict=False)) | kwargs
        name = self._map.call.data_name
        values[name] = _as_given(values[name][side], self._joined[0].type, self._types[side])
        items = list(values.items())
        return self._map.tape([value for _, value in items[: len(args)]], dict(items[len(args) :]))


def require_invertible(register: Register, method: str) -> None:
    if method == "inversion" and register.is_mixed:
        raise Refused(
            'method="inversion" undoes the feature map, which noise or a mid-circuit measurement makes '
            'impossible. Use method="swap" or "ancilla_free".'
        )


def _as_given(sample: Any, joined: ArrayType, given: ArrayType) -> Any:
    """Undo the promotion that joining the two batches needed."""
    if given.dtype == joined.dtype:
        return sample
    sample = sample.real if joined.kind == "c" and given.kind != "c" else sample
    return qp.math.cast(sample, given.numpy_dtype)


def _measured_wires(wires: int, method: str) -> int:
    measured = {"swap": 1, "ancilla_free": 2 * wires, "inversion": wires}[method]
    if measured > _MAX_MEASURED_WIRES:
        raise Refused(
            f"method={method!r} would measure {measured} wires, and at most {_MAX_MEASURED_WIRES} "
            'are supported. Use method="swap", which measures one.'
        )
    return measured


def _invertible(op: Any) -> list[Any]:
    """Return `op` as gates that have an inverse, which a state preparation lacks."""
    if isinstance(op, qp.operation.StatePrepBase):
        return [gate for part in op.decomposition() for gate in _invertible(part)]
    return [] if isinstance(op, qp.Barrier) else [op]


def _spare_wires(wires: Sequence[Hashable], device: Any, method: str) -> list[Hashable]:
    """Return the wires of the second state, and then the ancilla."""
    needed = {"swap": len(wires) + 1, "ancilla_free": len(wires), "inversion": 0}[method]
    idle = [wire for wire in device.wires or range(len(wires) + needed) if wire not in wires]
    if len(idle) < needed:
        raise Refused(
            f"method={method!r} needs {len(wires) + needed} wires for a feature map on {len(wires)}, but "
            f'{device.name} has {len(device.wires)}. Give the device more wires, or use method="inversion".'
        )
    return idle[:needed]
