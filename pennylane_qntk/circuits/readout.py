"""Reduces every measurement to outcomes that are linear in the state or in its density matrix.

Variances, purities and trained coefficients become arithmetic on those outcomes. Shift rules and adjoint
sweeps are right for linear outcomes, and silently wrong for the rest.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pennylane as qp
from pennylane.measurements import DensityMatrixMP, ExpectationMP, ProbabilityMP, PurityMP, VarianceMP
from scipy.sparse import csr_matrix

from pennylane_qntk.circuits.amplitudes import Amplitudes, as_amplitudes
from pennylane_qntk.circuits.errors import Refused, Untraceable
from pennylane_qntk.circuits.gates import MAX_TRAINED_MATRIX_WIRES
from pennylane_qntk.circuits.parameters import in_numpy, trains, varies
from pennylane_qntk.circuits.unitaries import pauli_components, pauli_words
from pennylane_qntk.circuits.whole_state import Density, as_whole_state
from pennylane_qntk.support.arrays import finite_array

_MAX_TOMOGRAPHY_WIRES = 5
_MAX_PROBABILITY_WIRES = 20


class Readout(NamedTuple):
    """A measurement, with its observable as fixed `terms` times `parameters`."""

    measurement: Any
    terms: tuple[Any, ...] = ()
    parameters: tuple[Any, ...] = ()
    has_shots: bool = False


class Repeated:
    """Marks a measurement that must not share its shots with the others.

    The square of one sampled mean is too large, and so are its derivatives. A product of two is unbiased.
    """


class RepeatedExpectation(Repeated, ExpectationMP):
    pass


class RepeatedProbability(Repeated, ProbabilityMP):
    pass


def split(measurement: Any, shots: Any) -> Readout:
    """Return a measurement as fixed terms and their coefficients, or refuse one that has no derivative."""
    if state := as_amplitudes(measurement) or as_whole_state(measurement):
        return Readout(state)
    kind = type(measurement)
    if kind not in (ExpectationMP, VarianceMP, ProbabilityMP, PurityMP, DensityMatrixMP):
        raise Refused(
            f"The circuit returns {kind.__name__.removesuffix('MP')} ({measurement}), which has no "
            "derivative here. Return qp.expval, qp.probs, qp.var or qp.state instead."
        )
    if kind in (PurityMP, DensityMatrixMP) and (shots or len(measurement.wires) > _MAX_TOMOGRAPHY_WIRES):
        raise Refused(
            f"{measurement} needs an exact simulator and at most {_MAX_TOMOGRAPHY_WIRES} wires. "
            "Return qp.expval of Pauli words instead."
        )
    if (measurement.obs is None or kind is ProbabilityMP) and len(measurement.wires) > _MAX_PROBABILITY_WIRES:
        raise Refused(
            f"The circuit returns 2^{len(measurement.wires)} probabilities for each sample, too many to "
            f"differentiate. Name at most {_MAX_PROBABILITY_WIRES} wires in qp.probs."
        )
    if measurement.obs is None:
        return Readout(measurement, has_shots=bool(shots))
    if kind is ProbabilityMP:
        if varies(measurement.obs):
            raise Untraceable(
                f"the basis of {measurement} must be fixed: rotate the state with gates instead"
            )
        return Readout(ProbabilityMP(obs=in_numpy(measurement.obs)))
    coefficients, terms = zip(*_terms(measurement.obs), strict=True)
    return Readout(measurement, terms, coefficients, bool(shots))


def _terms(observable: Any) -> list[tuple[Any, Any]]:
    """Return pairs of a coefficient and a fixed observable, whose products add up to `observable`."""
    if not varies(observable):
        return [(1.0, in_numpy(observable))]
    if isinstance(observable, qp.ops.SProd):
        return [(observable.scalar * weight, term) for weight, term in _terms(observable.base)]
    if isinstance(observable, qp.ops.Sum):
        return [pair for operand in observable.operands for pair in _terms(operand)]
    if isinstance(observable, qp.ops.Prod):
        return [
            (functools.reduce(lambda a, b: a * b, [w for w, _ in pairs]), qp.prod(*(t for _, t in pairs)))
            for pairs in itertools.product(*map(_terms, observable.operands))
        ]
    if not trains(observable):
        raise Untraceable("an observable's matrix depends on the data")
    if len(observable.wires) > MAX_TRAINED_MATRIX_WIRES:
        raise Refused(
            f"A trained {observable.name} may act on {MAX_TRAINED_MATRIX_WIRES} wires, not "
            f"{len(observable.wires)}. Write it as a sum of Pauli words with trained coefficients."
        )
    matrix = observable.data[0] if isinstance(observable, qp.Hermitian) else observable.matrix()
    components = pauli_components(matrix, observable.wires)
    return [(weight, word.operation(wire_order=observable.wires)) for word, weight in components]


def assemble(readout: Readout, measure: Callable[[Any], Any]) -> Any:
    """Return the traced result of `readout`, given `measure`, which returns traced linear outcomes."""
    measurement = readout.measurement

    def expectation(observable: Any, kind: type = ExpectationMP) -> Any:
        words = observable.pauli_rep
        if words is not None and not any(words):  # a multiple of the identity
            return float(np.real(sum(words.values())))
        return measure(kind(obs=observable))

    if type(measurement) is Amplitudes:
        parts = measure(measurement)
        return parts[::2] + 1j * parts[1::2]
    if type(measurement) in (ProbabilityMP, Density):
        return measure(measurement)
    if type(measurement) in (PurityMP, DensityMatrixMP):
        wires = measurement.wires
        means = ((word, expectation(word.operation())) for word in pauli_words(wires))
        if type(measurement) is PurityMP:
            return sum(mean**2 for _, mean in means) / 2 ** len(wires)
        return sum(mean * word.to_mat(wires).astype(complex) for word, mean in means) / 2 ** len(wires)
    if measurement.obs is None:  # a value for each bit string, of the wires or of mid-circuit measurements
        if measurement.mv is None:
            bits = {"wires": measurement.wires}
        else:
            bits = {"obs": [qp.ops.MeasurementValue([m]) for m in measurement.mv.measurements]}
        chances, values = measure(ProbabilityMP(**bits)), finite_array(measurement.eigvals(), "eigvals")
        mean = chances @ values
        if type(measurement) is ExpectationMP:
            return mean
        again = measure(RepeatedProbability(**bits)) @ values if readout.has_shots else mean
        return chances @ values**2 - mean * again
    pairs = list(zip((weight.real for weight in readout.parameters), readout.terms, strict=True))
    mean = sum(weight * expectation(term) for weight, term in pairs)
    if type(measurement) is ExpectationMP:
        return mean
    square = sum(
        (1 if i == j else 2) * weight * other_weight * expectation(_symmetric_product(term, other_term))
        for i, (weight, term) in enumerate(pairs)
        for j, (other_weight, other_term) in enumerate(pairs[i:], i)
    )
    if not readout.has_shots:
        return square - mean * mean
    return square - mean * sum(weight * expectation(term, RepeatedExpectation) for weight, term in pairs)


def _symmetric_product(a: Any, b: Any) -> Any:
    """Return the observable ``(ab + ba) / 2``."""
    wires = a.wires + b.wires
    if a.pauli_rep is not None and b.pauli_rep is not None:
        product = a.pauli_rep @ b.pauli_rep
        words = {word: np.real(weight) for word, weight in product.items() if np.real(weight)}
        return qp.pauli.PauliSentence(words).operation(wire_order=wires)
    product = sparse_matrix(a, wires) @ sparse_matrix(b, wires)
    product = (product + product.conj().T) / 2
    if a.has_matrix and b.has_matrix:
        return qp.Hermitian(product.toarray(), wires)
    return qp.SparseHamiltonian(product.tocsr(), wires)


def sparse_matrix(observable: Any, wires: Any) -> Any:
    if observable.has_sparse_matrix and not isinstance(observable, qp.ops.CompositeOp):
        return csr_matrix(observable.sparse_matrix(wire_order=wires))
    if isinstance(observable, qp.ops.Sum):
        return sum(sparse_matrix(operand, wires) for operand in observable.operands)
    if isinstance(observable, qp.ops.Prod):
        return functools.reduce(lambda a, b: a @ b, (sparse_matrix(o, wires) for o in observable.operands))
    return qp.math.expand_matrix(csr_matrix(observable.matrix()), observable.wires, wire_order=wires)
