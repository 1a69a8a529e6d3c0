"""What a source of shots must offer."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from scipy.sparse import csr_array

from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.support.arrays import Array


class Experiment(NamedTuple):
    """One parametrised circuit, read in the computational basis.

    Attributes:
        operations: Turns a vector of `parameters` numbers into operators, basis change included. The
            vector may be an object array of symbols, as long as every parametrised gate takes plain angles.
        wires: The measured wires. With `mid_circuit` values, those are the bits instead.
        shots: The shots for each parameter vector, or None for exact probabilities.
        example: The operators with any parameter values, to show the circuit's structure.
        broadcasts: Whether `operations` also takes a matrix of parameter vectors.
    """

    operations: Callable[[Array], list[Any]]
    parameters: int
    wires: Sequence[Hashable]
    shots: int | None
    example: Sequence[Any]
    broadcasts: bool = False
    mid_circuit: Any = None


class Counts(NamedTuple):
    """``frequencies[point, k]`` is the share of a point's shots that gave the bit string ``bits[k]``."""

    bits: Array
    frequencies: Any
    shots: int | None

    @classmethod
    def from_frequencies(cls, frequencies: Array, shots: int | None) -> "Counts":
        """Read an array over all bit strings, in PennyLane's order: the first wire is most significant."""
        return cls(all_bits(frequencies.shape[1].bit_length() - 1), csr_array(frequencies), shots)

    @classmethod
    def from_samples(cls, samples: Array) -> "Counts":
        """Count bits of shape ``(points, shots, wires)``."""
        points, shots, width = samples.shape
        strings = samples.reshape(-1, width)
        if width < 63:
            codes, columns = np.unique(to_indices(strings), return_inverse=True)
            bits = _to_bits(codes, width)
        else:
            bits, columns = np.unique(strings.astype(np.uint8), axis=0, return_inverse=True)
        places = (np.repeat(np.arange(points), shots), columns.ravel())
        return cls(bits, csr_array((np.ones(len(strings)), places), (points, len(bits))) / shots, shots)


def all_bits(width: int) -> Array:
    return _to_bits(np.arange(2**width), width)


def _to_bits(indices: Array, width: int) -> Array:
    return (indices[:, None] >> np.arange(width)[::-1] & 1).astype(np.uint8)


def to_indices(bits: Array) -> Array:
    indices = np.zeros(len(bits), np.int64)
    for column in bits.T:
        indices = 2 * indices + column
    return indices


def draw(probabilities: Array, shots: int | None, random: np.random.Generator) -> Counts:
    """Return the counts of `shots` draws from each row, or the rows themselves without shots."""
    if shots is not None:
        chances = probabilities.clip(0)
        probabilities = random.multinomial(shots, chances / chances.sum(axis=1, keepdims=True)) / shots
    return Counts.from_frequencies(probabilities, shots)


class Prepared(NamedTuple):
    """An experiment ready to run.

    Attributes:
        payload: Whatever the sampler needs.
        qubits: The hardware qubit behind each measured bit, which readout mitigation calibrates.
        shots: The shots that each point, or parameter vector, will get.
        seconds: A rough time for one point. Work is sent in batches of a few seconds, so 0 sends it all.
        size: The bytes that one point needs while it runs.
    """

    payload: Any
    qubits: tuple[Hashable, ...]
    shots: int | None
    seconds: float
    size: int


class Sampler(abc.ABC):
    """A source of shots. Shift rules, readout mitigation, budgets and error bars are built on it.

    Attributes:
        is_remote: Whether shots may cost money, so that the default budget applies.
        device_stream: The random stream of a seeded device, for `RunContext.stream`.
    """

    is_remote = False
    device_stream: np.random.Generator | None = None

    @abc.abstractmethod
    def prepare(self, experiment: Experiment) -> Prepared:
        """Compile an experiment, running nothing. Raise `Unsupported` to hand it to the next engine."""

    def prepare_calibration(
        self, qubits: Sequence[Hashable], ones: Sequence[int], shots: int | None
    ) -> Prepared:
        """Compile the circuit without parameters that sets these hardware qubits to `ones` and reads them."""
        gates = [qp.X(qubit) if one else qp.Identity(qubit) for qubit, one in zip(qubits, ones, strict=True)]
        return self.prepare(Experiment(lambda _: gates, 0, qubits, shots, gates))

    @abc.abstractmethod
    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        """Run each experiment at each row of its parameters, with independent shots."""

    def jobs(self, work: Sequence[tuple[Prepared, int]]) -> int:
        """Count the jobs that `run` submits for so many points of each experiment."""
        return 1


class LocalSampler(Sampler):
    """A sampler that submits no jobs. Each payload maps points, a stream and a memory limit to `Counts`."""

    def run(self, work: Sequence[tuple[Prepared, Array]], context: RunContext) -> list[Counts]:
        random, memory = context.stream(self.device_stream), context.options.memory_limit()
        return [prepared.payload(points, random, memory) for prepared, points in work]

    def jobs(self, work: Sequence[tuple[Prepared, int]]) -> int:
        return 0
