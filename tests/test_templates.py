import re

import jax
import numpy as np
import pennylane as qp
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit.quantum_info import Operator

from pennylane_qntk.templates import RealAmplitudes, ZZFeatureMap

all_entanglements = pytest.mark.parametrize(
    "entanglement", ["full", "linear", "reverse_linear", "pairwise", "circular", "sca"]
)


def angles(*shape):
    return np.random.default_rng(0).uniform(0, 2 * np.pi, shape)


def assert_same_unitary(template, circuit, values):
    # Qiskit's first qubit is the least significant.
    matrix = qp.matrix(template, wire_order=template.wires[::-1])
    assert_allclose(matrix, Operator(circuit.assign_parameters(values)).data, rtol=0, atol=1e-12)


@all_entanglements
@pytest.mark.parametrize(("n", "reps"), [(2, 2), (3, 5), (4, 1), (5, 3)])
def test_feature_map_equals_qiskits(n, reps, entanglement):
    template = ZZFeatureMap(angles(n), range(n), reps, entanglement)
    assert_same_unitary(template, zz_feature_map(n, reps=reps, entanglement=entanglement), angles(n))


@all_entanglements
@pytest.mark.parametrize(("n", "reps"), [(1, 2), (2, 2), (3, 0), (3, 5), (4, 1), (5, 3)])
def test_ansatz_equals_qiskits_for_flat_and_layered_weights(n, reps, entanglement):
    circuit = real_amplitudes(n, reps=reps, entanglement=entanglement)
    weights = angles(*RealAmplitudes.shape(reps, n))
    for form in (weights, weights.reshape(reps + 1, n)):
        assert_same_unitary(RealAmplitudes(form, range(n), entanglement=entanglement), circuit, weights)


def test_defaults_are_qiskits_with_lists_and_named_wires():
    wires = ["b", 7, "a"]
    assert_same_unitary(ZZFeatureMap([1, 2, 3], wires), zz_feature_map(3), [1, 2, 3])
    assert_same_unitary(RealAmplitudes(angles(4, 3).tolist(), wires), real_amplitudes(3), angles(12))


def test_a_single_feature_has_no_pairs():
    assert_same_unitary(ZZFeatureMap([0.3], wires=0), z_feature_map(1), [0.3])


@pytest.mark.parametrize(
    ("template", "shape"), [(ZZFeatureMap, (2,)), (RealAmplitudes, (4,)), (RealAmplitudes, (2, 2))]
)
def test_templates_are_valid_operations(template, shape):
    op = template(angles(*shape), wires=[1, 0], reps=1, entanglement="sca")
    # PennyLane's program capture accepts one version of JAX only.
    qp.ops.functions.assert_valid(op, skip_capture=jax.__version__ != "0.7.1")


@pytest.mark.parametrize(
    ("template", "shape", "options"),
    [
        (ZZFeatureMap, ZZFeatureMap.shape(3), {}),
        (RealAmplitudes, (3, 3), {}),
        (RealAmplitudes, (9,), {"reps": 2}),
        (RealAmplitudes, (3,), {"reps": 0}),
    ],
)
def test_a_batch_equals_its_samples_even_if_it_is_square(template, shape, options):
    @qp.qnode(qp.device("default.qubit"))
    def circuit(values):
        template(values, range(3), **options)
        return qp.state()

    batch = angles(3, *shape)
    assert template(batch, range(3), **options).batch_size == 3
    assert template(batch[0], range(3), **options).batch_size is None
    assert_allclose(circuit(batch), [circuit(sample) for sample in batch], rtol=0, atol=1e-13)


@pytest.mark.parametrize("library", ["autograd", "torch"])
@pytest.mark.parametrize("diff_method", ["backprop", "parameter-shift"])
def test_gradients_pass_through_lists_of_traced_values(library, diff_method):
    @qp.qnode(qp.device("default.qubit"), diff_method=diff_method)
    def circuit(v):
        ZZFeatureMap([v[0], 0.4], [0, 1])
        RealAmplitudes([[v[1], v[2]], [v[0], 1.1]], [0, 1])
        return qp.expval(qp.Z(0) @ qp.X(1))

    point = angles(3)
    expected = [(circuit(point + h) - circuit(point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    if library == "torch":
        torch = pytest.importorskip("torch")
        gradient = torch.autograd.functional.jacobian(circuit, torch.tensor(point)).numpy()
    else:
        gradient = qp.grad(circuit)(qp.numpy.array(point))
    assert_allclose(gradient, expected, rtol=0, atol=1e-8)


class Opaque:
    """An array that offers its shape, indexing and arithmetic, but never its values."""

    def __init__(self, hidden):
        self.hidden, self.shape, self.ndim = hidden, hidden.shape, hidden.ndim

    def __array__(self, *args, **kwargs):
        raise TypeError("The values are not known yet.")

    def __getitem__(self, index):
        return Opaque(self.hidden[index])

    def __mul__(self, other):
        return Opaque(self.hidden * getattr(other, "hidden", other))

    def __rsub__(self, other):
        return Opaque(other - self.hidden)

    __rmul__ = __mul__


@pytest.mark.parametrize(
    ("template", "shape"), [(ZZFeatureMap, (3,)), (RealAmplitudes, (6,)), (RealAmplitudes, (2, 3))]
)
def test_parameters_may_be_symbolic(template, shape):
    symbolic = template(Opaque(angles(*shape)), range(3)).decomposition()
    numeric = template(angles(*shape), range(3)).decomposition()
    assert [[p.hidden for p in gate.data] for gate in symbolic] == [list(gate.data) for gate in numeric]


@pytest.mark.parametrize(
    ("template", "shape", "options", "message"),
    [
        (ZZFeatureMap, (4,), {}, "x has shape (4,), but ZZFeatureMap on 3 wires needs (3,)"),
        (ZZFeatureMap, (3, 2), {}, "x has shape (3, 2)"),
        (ZZFeatureMap, (), {}, "x has shape ()"),
        (ZZFeatureMap, (3,), {"reps": 0}, "reps must be a whole number of at least 1, got 0"),
        (ZZFeatureMap, (3,), {"entanglement": "ring"}, "'circular', 'sca', got 'ring'"),
        (RealAmplitudes, (7,), {}, "weights has shape (7,)"),
        (RealAmplitudes, (0,), {}, "weights has shape (0,)"),
        (RealAmplitudes, (3, 6), {}, "weights has shape (3, 6)"),
        (RealAmplitudes, (9,), {"reps": 3}, "reps=3 on 3 wires needs (12,) or (4, 3)"),
        (RealAmplitudes, (3,), {"wires": []}, "wires is []"),
    ],
)
def test_bad_arguments_are_named(template, shape, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        template(angles(*shape), **{"wires": range(3)} | options)
