"""The circuit that is read is the circuit that a plain call runs."""

import math
import threading
import warnings

import autograd.extend
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qp
import pytest
import torch
from scipy import special

import pennylane_qntk as pq
from tests.circuits.probes import plain_jacobian, turning_by
from tests.support.oracle import assert_close

X, W = np.array([[0.2, 0.9, 0.5], [1.0, 0.5, 0.3], [0.7, 0.1, 0.0]]), np.array([0.4, -0.7, 0.2])
jits = pytest.mark.parametrize("jit", [False, True])
slow_reading = pytest.mark.falls_back("read as")


def check(angles, data=X, weights=W, tracing="traced", tolerance=1e-8, jit=False):
    circuit = turning_by(angles)
    assert_close(
        pq.jacobian(circuit, jit=jit)(data, weights), plain_jacobian(circuit, data, weights), tolerance
    )
    assert pq.plan(circuit)(data, weights).tracing == tracing


@jits
@pytest.mark.parametrize(
    "angles",
    [
        lambda x, w: w * x / x.std(),
        lambda x, w: w * x.repeat(2)[1:4],
        lambda x, w: w * torch.stack([x, 2 * x])[torch.tensor([1])].sum(0),
        lambda x, w: w * (torch.tanh(x) if torch.is_tensor(x) else x),
        lambda x, w: w * (x if type(x) is torch.Tensor else 2 * x),
    ],
)
def test_tensors_behave_as_tensors(angles, jit):
    check(angles, torch.tensor(X), torch.tensor(W), jit=jit)


def masked(x, w):
    mask = np.ones_like(np.outer(w, w))
    mask[0][1] = 0
    return (mask * w * x).sum(1)


def row_by_row(x, w):
    table = np.zeros_like(np.outer(w, w))
    for row in table:
        row += x
    return table.sum(0) * w


def guarded(x, w):
    try:
        x = x / x.std()
    except Exception:
        x = 0 * x
    return x * w


@jits
@pytest.mark.parametrize("angles", [masked, row_by_row, guarded])
def test_views_and_methods_of_numpy_arrays(angles, jit):
    check(angles, jit=jit)


def through_an_alias(x, w):
    same = np.asarray(x, dtype=float)
    same *= 2
    return x * w


def swallowing(x, w):
    try:
        return special.gamma(x + 1) * w
    except Exception:
        return x * w


def hidden_clip(x, w):
    return (np.minimum(x, 0.95) if type(x) is np.ndarray else x) * w


def shared_total(x, w):
    total = same = np.zeros(3)
    total += x
    return same * w


@jits
@slow_reading
@pytest.mark.parametrize("angles", [through_an_alias, swallowing, hidden_clip, shared_total])
def test_what_the_tracer_cannot_see_is_read_on_real_samples(angles, jit):
    check(angles, tracing="traced per sample", jit=jit)


def assigned(x, w):
    angles = np.zeros(3)
    for k in range(3):
        angles[k] = x[k] * w[k] ** 2
    return angles


@slow_reading
@pytest.mark.parametrize(
    "angles",
    [
        assigned,
        lambda x, w: [math.sin(w[0] * x[0]), w[1]],
        lambda x, w: x * (w if type(w) is np.ndarray else -w),
    ],
)
def test_what_no_autodiff_follows_is_differenced(angles):
    check(angles, tracing="differences per sample")


@slow_reading
def test_second_derivatives_by_differences():
    fast, slow = (pq.dqntk(turning_by(angles))(X, W) for angles in (lambda x, w: x * w**2, assigned))
    assert_close(slow, fast, 1e-8)


def test_a_jump_that_only_differences_could_cross_is_refused():
    with pytest.raises(ValueError, match="Move the weights slightly"):
        pq.jacobian(turning_by(lambda x, w: [math.copysign(1, w[0] - 0.4) + x[0]]))(X, W)


@pytest.mark.parametrize(
    ("angles", "data"),
    [
        (lambda x, w: w[x][:1], np.array([[True, False, True], [False, True, True]])),
        (lambda x, w: ~x * w, np.array([[True, False, True], [False, True, True]])),
        (lambda x, w: (x / 255 if x.dtype == np.uint8 else x) * w, np.array([[10, 200, 255]], np.uint8)),
        (lambda x, w: (x / 16 if np.issubdtype(x.dtype, np.integer) else x) * w, np.array([[1, 8, 16]])),
        (lambda x, w: (x > 0.1) * w, np.float32([[0.1, 0.5, 0.0], [0.2, 0.1, 0.1]])),
        (lambda x, w: np.floor(10 * x) * w, np.float32([[0.5, 0.5, 0.5], [0.7, 0.9, 0.3]])),
        (lambda x, w: 10 * (x % 0.1) * w, X),
        (lambda x, w: np.where(np.log(x - 0.6) <= 0, 1.0, 2.0) * w, X),
        (lambda x, w: np.arctan2(0 - x, -1.0) * w, X),
        (lambda x, w: np.log1p(1e-15 * x) * 1e15 * w, X),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_dtypes_and_floats_behave_as_in_numpy(angles, data):
    check(angles, data)


@pytest.mark.falls_back("decided by rounding", "overflows")
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(3))
def test_ties_on_a_grid_are_decided_as_the_library_decides_them(convert, dtype, seed):
    data = (np.random.default_rng(seed).integers(0, 4, (40, 9)) / 10).astype(dtype)
    circuit = turning_by(lambda x, w: w * (x[:3] > x.mean()) + w * (x.sum() >= 1.2) + w * (x[3:6] * 3 // 0.3))
    arguments = convert(data), convert(W)
    assert_close(pq.jacobian(circuit)(*arguments), plain_jacobian(circuit, *arguments), 1e-6)


@pytest.mark.falls_back("overflows uint8")
def test_only_the_samples_that_overflow_are_read_alone():
    data = np.array([[3, 4, 5], [0, 1, 200], *[[k, 7, 9] for k in range(1, 9)]], np.uint8)
    check(lambda x, w: (2 * x - 1) / 255 * w, data, tracing="traced per sample")
    assert pq.plan(turning_by(lambda x, w: (2 * x - 1) / 255 * w))(data, W).traces == 2


@pytest.mark.parametrize("convert", [qp.numpy.array, torch.tensor, jnp.array])
def test_a_detached_weight_stays_detached(convert):
    data = qp.numpy.array(X, requires_grad=False) if convert is qp.numpy.array else convert(X)
    check(lambda x, w: qp.math.detach(w) * x + w**2, data, convert(W))


@slow_reading
@pytest.mark.parametrize(("function", "tracing"), [(np.sin, "traced"), (special.gamma, "traced per sample")])
def test_detach_under_another_name_stays_detached_for_numpy_weights_too(function, tracing):
    from pennylane.math import detach

    circuit = turning_by(lambda x, w: detach(w) * function(x + 1) + w**2)
    assert_close(pq.jacobian(circuit)(X, W), plain_jacobian(circuit, X, qp.numpy.array(W)))
    assert pq.plan(circuit)(X, W).tracing == tracing


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, value: value.round())
    backward = staticmethod(lambda context, slope: slope)


@slow_reading
def test_custom_derivatives_are_followed_or_refused():
    rounded = autograd.extend.primitive(lambda value: np.round(value))
    autograd.extend.defvjp(rounded, lambda *_: lambda slope: slope)
    data = qp.numpy.array(X, requires_grad=False)
    check(lambda x, w: rounded(w) * x, data, qp.numpy.array(W), "autodiff per sample")
    rounded = jax.custom_jvp(lambda value: jnp.round(value))
    rounded.defjvp(lambda values, slopes: (rounded(*values), slopes[0]))
    check(lambda x, w: rounded(w) * x, jnp.array(X), jnp.array(W), "autodiff per sample")
    check(lambda x, w: StraightThrough.apply(w) * x, torch.tensor(X), torch.tensor(W), "autodiff per sample")


@slow_reading
def test_a_slope_that_autograd_loses_inside_numpy_is_not_taken_for_a_stop():
    def angles(x, w):
        return np.stack([w[1], w[0] * w[1], w[2]]) * x - w * math.exp(w[0])

    circuit = turning_by(angles)
    for weights in (W, qp.numpy.array(W)):
        assert_close(pq.jacobian(circuit)(X, weights), plain_jacobian(circuit, X, W), 1e-8)


@slow_reading
def test_an_entry_of_pennylane_data_is_updated_in_place():
    def angles(x, w):
        first = same = x[0]
        same += 1
        return [first, w[0]]

    check(angles, qp.numpy.array(X, requires_grad=False), qp.numpy.array(W), "traced per sample")


@pytest.mark.parametrize("convert", [qp.numpy.array, torch.tensor, jnp.array])
def test_a_kink_has_the_slope_that_the_weights_library_gives_it(convert):
    check(lambda x, w: abs(w) * x[0] + qp.math.clip(w, 0.0, 0.2) + 0.3, weights=convert(W * [0, 1, 1]))


def test_pennylane_constants_and_functions_stay_traced():
    scale = qp.numpy.array([1.0, 2.0, 3.0], requires_grad=False)
    check(lambda x, w: qp.numpy.where(scale * x > 1, scale * w, qp.numpy.array([w[1], x[0], 0.5])))


def test_a_circuit_for_another_library_gets_that_library_s_arrays():
    circuit = turning_by(lambda x, w: torch.sin(x) * w / x.std())
    assert_close(pq.jacobian(circuit)(X, W), plain_jacobian(circuit, torch.tensor(X), torch.tensor(W)))
    check(lambda x, w: jnp.tanh(x * w))


class Decomposed(qp.operation.Operation):
    @staticmethod
    def compute_decomposition(angles, wires):
        return [qp.RY(angles[0] / angles.std(), wires)]


class WithMatrix(qp.operation.Operation):
    @staticmethod
    def compute_matrix(angles):
        return qp.RY.compute_matrix(angles[0] / torch.std(angles))


@pytest.mark.parametrize("kind", [Decomposed, WithMatrix])
def test_a_user_s_operator_gets_tensors_too(kind):
    circuit = qp.QNode(lambda x, w: (kind(x * w, wires=0), qp.expval(qp.Z(0)))[1], qp.device("default.qubit"))
    arguments = torch.tensor(X), torch.tensor(W)
    assert_close(pq.jacobian(circuit)(*arguments), plain_jacobian(circuit, *arguments))


@pytest.mark.parametrize("engine", ["auto", "device"])
@pytest.mark.parametrize(
    "gate",
    [
        lambda angles: qp.evolve(qp.X(0), angles),
        lambda angles: qp.exp(qp.Y(0), -0.5j * angles),
        lambda angles: qp.prod(qp.RX(angles, 0), qp.RY(0.3, 0)),
        lambda angles: qp.adjoint(qp.prod(qp.RX(angles, 0), qp.RY(0.3, 0))),
    ],
)
def test_angles_broadcast_inside_composite_operators(gate, engine):
    circuit = qp.QNode(lambda w: (gate(w), qp.expval(qp.Z(0)))[1], qp.device("default.qubit"))
    expected = np.diag([plain_jacobian(lambda _, w: circuit(w[0]), X[:1], W[[k]]).item() for k in range(3)])
    assert_close(pq.jacobian(circuit, engine=engine)(W), expected, 1e-8)


def test_a_value_that_the_circuit_stores_is_a_plain_number():
    store = {}
    circuit = turning_by(lambda x, w: [w[0] * x / store.setdefault("scale", abs(x))])
    jacobian = pq.jacobian(circuit)([1.0, 2.0], W)
    assert type(store["scale"]) is np.float64
    assert_close(jacobian, plain_jacobian(circuit, np.array([1.0, 2.0]), W), 1e-8)


def test_a_kept_program_does_not_share_the_user_s_matrix():
    def circuit_with(matrix):
        @qp.qnode(qp.device("default.qubit"))
        def circuit(x, w):
            for wire in range(9):
                qp.RY(w[0] + x, wire)
            for wire in range(8, 0, -1):
                qp.CRX(w[1], [wire, wire - 1])
            qp.QubitUnitary(matrix, 0)
            return qp.expval(qp.Z(0))

        return circuit

    reused, data = np.eye(2, dtype=complex), np.linspace(0, 1, 16)
    expected = pq.jacobian(circuit_with(reused))(data, W)
    reused[:] = [[0, 1], [1, 0]]
    # A smaller batch compiles the kept program again, for another layout.
    assert_close(pq.jacobian(circuit_with(np.eye(2, dtype=complex)))(data[:2], W), expected[:2])


class Slotted:
    __slots__ = ("scale",)


@pytest.mark.parametrize("kind", [type("Settings", (), {}), Slotted, torch.nn.Module])
def test_jit_sees_a_change_inside_an_argument(kind):
    @qp.qnode(qp.device("default.qubit"))
    def circuit(x, w, settings):
        qp.RY(settings.scale * w[0] + x[0], 0)
        return qp.expval(qp.Z(0))

    jacobian, settings = pq.jacobian(circuit, jit=True), kind()
    for settings.scale in (1.0, 2.0):
        expected = plain_jacobian(lambda x, w: circuit(x, w, settings), X, W)
        assert_close(jacobian(X, W, settings), expected, 1e-8)


@pytest.mark.falls_back("QubitChannel is trained")
def test_unsupported_steps_are_named():
    @qp.qnode(qp.device("default.mixed", wires=1))
    def kraus(p):
        qp.QubitChannel([qp.math.sqrt(1 - p[0]) * np.eye(2), qp.math.sqrt(p[0]) * qp.X.compute_matrix()], 0)
        return qp.expval(qp.Z(0))

    with pytest.raises(ValueError, match="trained QubitChannel"):
        pq.jacobian(kraus)(np.array([0.1]))
    root = qp.QNode(
        lambda w: (qp.pow(qp.Rot(0.3, w[0], 0.2, 0), 0.5), qp.expval(qp.Z(0)))[1], qp.device("default.qubit")
    )
    with pytest.raises(ValueError, match="fractional power"):
        pq.jacobian(root)(W)


def test_a_huge_trained_angle_is_not_shifted():
    with pytest.raises(ValueError, match="swallow the shifts"):
        pq.jacobian(turning_by(lambda x, w: x * w), engine="device")(1e17 * X, W)


@slow_reading
def test_a_slow_reading_is_explained_once_at_the_user_s_line():
    def angles(x, w):
        return special.gamma(x + 1) * w

    circuit, data = turning_by(angles), np.random.default_rng(0).random((40, 3))
    line = angles.__code__.co_firstlineno + 1
    with pytest.warns(pq.FallbackWarning, match="no rule for np.gamma") as caught:
        pq.jacobian(circuit)(data, W)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plan = pq.plan(circuit)(data, W)
    assert plan.fallbacks == (
        f"read as 'traced per sample', because the tracer has no rule for np.gamma ({__file__}, line {line})",
    )
    assert plan.fallbacks[0] in repr(plan)


@pytest.mark.falls_back("run on the device engine")
def test_a_slower_engine_is_explained():
    circuit = qp.QNode(lambda p: (qp.BitFlip(p[0], 0), qp.expval(qp.Z(0)))[1], qp.device("default.mixed"))
    assert "the strength of BitFlip is trained" in pq.plan(circuit)(W).fallbacks[0]


def test_pennylane_is_left_as_it_was():
    before = [cell.cell_contents for cell in qp.math.detach.__closure__], dict(vars(qp.numpy.tensor))
    check(lambda x, w: x * w)
    assert (
        [cell.cell_contents for cell in qp.math.detach.__closure__],
        dict(vars(qp.numpy.tensor)),
    ) == before


def _through_views(x, w):
    angles = np.full((2, 2), 0.5)
    for row in angles:
        row += w[:2] * x[2]
    return angles


def _through_a_list(x, w):
    blocks = [np.ones(2), np.ones(2)]
    for block in blocks:
        block += w[:2] * x[2]
    return [blocks[0][0], blocks[1][1]]


@slow_reading
@pytest.mark.parametrize("angles", [_through_views, _through_a_list])
def test_an_update_in_place_reaches_other_names_even_if_it_is_zero_on_the_checked_samples(angles):
    data = np.array([[0.1, 0.2, 0.0], [-2.0, 3.0, 0.0], [0.3, 0.1, 1.0]])
    check(angles, data, tracing="differences per sample")


def test_an_update_of_an_array_with_one_name_is_traced():
    def angles(x, w):
        total = np.zeros(3)
        for k in range(2):
            total += w * x[k]
        return total

    check(angles)


@slow_reading
@pytest.mark.parametrize("divisor", [lambda x: x.tolist()[2], lambda x: round(x[2])])
def test_python_numbers_raise_on_division_by_zero(divisor):
    def angles(x, w):
        try:
            return w * np.tanh(1 / divisor(x))
        except ZeroDivisionError:
            return w * 0.3

    check(angles, np.array([[0.1, 0.2, 1.0], [-2.0, 3.0, 1.0], [0.3, 0.1, 0.0]]), tracing="traced per sample")


@pytest.mark.parametrize(
    "angles",
    [
        lambda x, w: w * np.array([x[0], x[1]]).mean() + np.std([w[0], x[1], w[2]]),
        lambda x, w: np.subtract.outer(x, w)[:2] * np.multiply.reduce(x + w),
        lambda x, w: np.add.accumulate(w * x) + np.maximum.reduce(x),
    ],
)
def test_statistics_of_lists_and_methods_of_ufuncs_are_traced(angles):
    check(angles)


def test_functions_of_qp_numpy_on_single_weights_are_traced():
    check(lambda x, w: qp.numpy.tanh(w[0]) * (x - x.mean()), weights=qp.numpy.array(W))


@slow_reading
@jits
def test_a_test_of_type_holds_on_samples_that_are_not_checked(jit):
    def angles(x, w):
        return w * (3 * x[0] if type(x[0]) is np.float64 and 0.2 < x[0] < 0.5 else x[0])

    check(angles, np.array([[0.9], [-1.0], [0.3]]), tracing="traced per sample", jit=jit)


def test_a_cond_may_guard_a_domain():
    def angles(x, w):
        return jax.lax.cond(x[0] > 0.5, lambda: w * jnp.sqrt(x[0] - 0.5), lambda: w)

    check(angles, jnp.asarray(X), jnp.asarray(W))


@slow_reading
@pytest.mark.parametrize("library", ["jax", "autograd"])
def test_circuits_with_equal_values_keep_their_own_derivatives(library):
    if library == "jax":
        convert, straight_through = jnp.asarray, jax.custom_jvp(jnp.floor)
        straight_through.defjvp(lambda values, tangents: (jnp.floor(values[0]), tangents[0]))
    else:
        convert, straight_through = qp.numpy.array, autograd.extend.primitive(lambda v: np.floor(v))
        autograd.extend.defvjp(straight_through, lambda *_: lambda cotangent: cotangent)
    plain = jnp.floor if library == "jax" else qp.numpy.floor
    for step in (plain, straight_through):
        circuit = turning_by(lambda x, w, step=step: [x[0] + step(w[0]), w[1]])
        assert_close(pq.jacobian(circuit)(X, convert(W)), plain_jacobian(circuit, X, convert(W)))


@pytest.mark.parametrize("first", [0.0, 1.0])
def test_a_tensor_in_a_closure_is_never_left_without_its_gradient(first):
    scale, data = torch.tensor(2.0, requires_grad=True), torch.tensor([[first], [1 - first]])

    @qp.qnode(qp.device("default.qubit"))
    def circuit(inputs, w):
        qp.RY(w * scale if inputs[0] > 0 else w, 0)
        return qp.expval(qp.Z(0))

    with pytest.raises(NotImplementedError, match="gradients to the weights only"):
        pq.qntk(circuit)(data, torch.tensor(0.3, requires_grad=True)).sum().backward()
    with pytest.raises(ValueError, match="not one of its arguments"):
        pq.nn.QuantumLayer(circuit, {"w": ()})(data)


@pytest.mark.falls_back("read at every call")
def test_jit_says_when_an_argument_keeps_it_from_reusing_a_reading():
    @qp.qnode(qp.device("default.qubit"))
    def circuit(x, w, settings):
        qp.RY(w[0] + x[0], 0)
        return qp.expval(qp.Z(0))

    with pytest.warns(pq.FallbackWarning, match="read at every call"):
        plan = pq.plan(circuit, jit=True)(X, W, threading.Lock())
    assert "changes jit=True would miss" in plan.fallbacks[0]


@slow_reading
@pytest.mark.parametrize("make", [lambda: torch.nn.GRUCell(3, 3), torch.nn.PReLU])
def test_a_layer_takes_a_frozen_module_in_single_precision(make):
    module = make().requires_grad_(False)

    @qp.qnode(qp.device("default.qubit"))
    def circuit(inputs, w):
        qp.RY(module(inputs * w)[..., 1], 0)
        return qp.expval(qp.Z(0))

    ours, stock = pq.nn.QuantumLayer(circuit, {"w": 3}), qp.qnn.TorchLayer(circuit, {"w": 3})
    stock.load_state_dict(ours.state_dict())
    for layer in (ours, stock):
        layer(torch.tensor(X).float()).sum().backward()
    assert_close(ours.w.grad, stock.w.grad, 1e-5)
