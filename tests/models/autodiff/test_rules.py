"""Every entry of the table of rules, as each autodiff library reaches it."""

import functools

import autograd
import jax
import jax.test_util
import numpy as np
import pennylane as qp
import pytest
import torch
from autograd.test_util import check_grads
from torch.autograd import gradcheck, gradgradcheck

import pennylane_qntk as pq
from pennylane_qntk.models.autodiff import for_autograd, for_jax, for_torch
from pennylane_qntk.models.autodiff.rules import Rows
from pennylane_qntk.models.building import builder_for
from tests.support.models import W, X, qnode, two_outputs
from tests.support.oracle import assert_close, oracle_of

RANDOM, DATA, REFUSAL = np.random.default_rng(0), X[:2], "No third derivative"
WEIGHTS = W + RANDOM.normal(size=(2, 3)) / 2
VECTORS = {"c": RANDOM.normal(size=(2, 2)), "v": RANDOM.normal(size=(2, 3)), "w": RANDOM.normal(size=(2, 3))}
# The names of an entry's vectors, and its formula from each sample's derivatives of that order.
TABLE = {
    "z": ("", "na->na"),
    "c J": ("c", "nap,na->np"),
    "J v": ("v", "nap,np->na"),
    "c H[v]": ("cv", "napq,na,nq->np"),
    "H[v, w]": ("vw", "napq,np,nq->na"),
}
entries = pytest.mark.parametrize("entry", TABLE)
BOTH_MODES = {"check_forward_ad": True, "check_batched_grad": False}


@functools.cache
def derivatives():
    oracles = [oracle_of(qnode(two_outputs), x[None], w) for x, w in zip(DATA, WEIGHTS, strict=True)]
    return [
        np.array([getattr(each, name) for each in oracles]) for name in ("outputs", "jacobian", "hessian")
    ]


def expected(entry):
    names, formula = TABLE[entry]
    return np.einsum(formula, derivatives()[len(names)], *map(VECTORS.get, names))


def vectors_of(entry, convert=np.asarray):
    names = TABLE[entry][0]
    return [None] * ("c" not in names) + [convert(VECTORS[name]) for name in names]


def leaf(array):
    return torch.tensor(array, requires_grad=True)


@pytest.fixture(autouse=True)
def _seeded():
    """The gradient checks of torch and autograd draw their vectors from the global streams."""
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture
def rows():
    model = builder_for(qnode(two_outputs), pq.Options())((DATA, W), {})
    return Rows(model, model.data, REFUSAL)


@entries
def test_each_entry_is_its_formula_and_further_rows_repeat_the_batch(rows, entry):
    assert_close(rows.derivative(None, WEIGHTS, 2, vectors_of(entry)), expected(entry))
    twice = functools.partial(np.tile, reps=(2, 1))
    assert_close(rows.derivative(None, twice(WEIGHTS), 4, vectors_of(entry, twice)), twice(expected(entry)))


@pytest.mark.parametrize("entry", list(TABLE)[1:])
def test_a_vector_that_overflowed_spoils_only_its_row(rows, entry):
    vectors = vectors_of(entry, np.copy)
    vectors[-1][0, 0] = np.inf
    result = rows.derivative(None, WEIGHTS, 2, vectors)
    assert np.isnan(result[0]).all()
    assert_close(result[1], expected(entry)[1])


@entries
def test_torch_differentiates_each_entry_in_each_operand(rows, entry):
    """The weights take part as long as that needs no third derivative."""
    order, vectors = len(TABLE[entry][0]), vectors_of(entry, leaf)
    function = functools.partial(for_torch.derivative, rows, None)
    assert_close(function(leaf(WEIGHTS), *vectors), expected(entry))
    assert gradcheck(function, (leaf(WEIGHTS).requires_grad_(order < 2), *vectors), **BOTH_MODES)
    operands = leaf(WEIGHTS).requires_grad_(order < 1), *vectors
    assert gradgradcheck(function, operands, check_fwd_over_rev=True)


def autograd_vjp(function, at, cotangents):
    return autograd.make_vjp(function)(at)[0](cotangents)


# For each library: its adapter, its arrays, and its products with a Jacobian from the left and the right.
LIBRARIES = {
    "torch": (
        for_torch,
        torch.tensor,
        lambda function, at, cotangents: torch.func.vjp(function, at)[1](cotangents)[0],
        lambda function, at, move: torch.func.jvp(function, (at,), (move,))[1],
    ),
    "jax": (
        for_jax,
        jax.numpy.array,
        lambda function, at, cotangents: jax.vjp(function, at)[1](cotangents)[0],
        lambda function, at, move: jax.jvp(function, (at,), (move,))[1],
    ),
    "autograd": (for_autograd, np.array, autograd_vjp, None),
}
# Each is the entry that it must equal, and a way to it from the outputs ``z`` at the weights ``t``.
ROUTES = {
    "reverse": ("c J", lambda vjp, jvp, z, t, c, v, w: vjp(z, t, c)),
    "reverse, then reverse in c": ("J v", lambda vjp, jvp, z, t, c, v, w: vjp(lambda c: vjp(z, t, c), c, v)),
    "reverse twice": ("c H[v]", lambda vjp, jvp, z, t, c, v, w: vjp(lambda t: vjp(z, t, c), t, v)),
    "reverse twice, then reverse in c": (
        "H[v, w]",
        lambda vjp, jvp, z, t, c, v, w: vjp(lambda c: vjp(lambda t: vjp(z, t, c), t, v), c, w),
    ),
    "reverse twice, then reverse in w": (
        "c H[v]",
        lambda vjp, jvp, z, t, c, v, w: vjp(lambda w: vjp(lambda t: vjp(z, t, c), t, w), w, v),
    ),
    "forward": ("J v", lambda vjp, jvp, z, t, c, v, w: jvp(z, t, v)),
    "forward over reverse": ("c H[v]", lambda vjp, jvp, z, t, c, v, w: jvp(lambda t: vjp(z, t, c), t, v)),
    "reverse over forward": ("c H[v]", lambda vjp, jvp, z, t, c, v, w: vjp(lambda t: jvp(z, t, v), t, c)),
    "forward twice": ("H[v, w]", lambda vjp, jvp, z, t, c, v, w: jvp(lambda t: jvp(z, t, v), t, w)),
}


# PennyLane uses autograd in reverse mode only.
@pytest.mark.parametrize(
    ("library", "route"),
    [(name, route) for name in LIBRARIES for route in ROUTES if LIBRARIES[name][3] or "forward" not in route],
)
def test_every_route_to_an_entry_gives_that_entry(rows, library, route):
    (adapter, array, vjp, jvp), (entry, follow) = LIBRARIES[library], ROUTES[route]
    outputs = functools.partial(adapter.outputs, rows)
    assert_close(follow(vjp, jvp, outputs, *map(array, (WEIGHTS, *VECTORS.values()))), expected(entry))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_third_derivative_is_refused(rows, library):
    adapter, array, vjp, _ = LIBRARIES[library]
    function = functools.partial(adapter.outputs, rows)
    for name in "cvw":
        function = functools.partial(vjp, function, cotangents=array(VECTORS[name]))
    with pytest.raises(NotImplementedError, match=REFUSAL):
        function(array(WEIGHTS))


def test_autograd_agrees_with_finite_differences(rows):
    check_grads(functools.partial(for_autograd.outputs, rows), modes=["rev"], order=2)(WEIGHTS)


def test_jax_agrees_with_finite_differences(rows):
    outputs = functools.partial(for_jax.outputs, rows)
    jax.test_util.check_grads(outputs, (jax.numpy.array(WEIGHTS),), order=2, modes=["fwd", "rev"])


@pytest.mark.parametrize(("library", "vmap"), [("torch", torch.vmap), ("jax", jax.vmap)])
def test_vmap_runs_more_rows(rows, library, vmap):
    adapter, array, vjp, _ = LIBRARIES[library]
    outputs, factors = functools.partial(adapter.outputs, rows), np.array([1.0, -2.0, 3.0])[:, None, None]
    gradients = vmap(functools.partial(vjp, outputs, array(WEIGHTS)))(array(factors * VECTORS["c"]))
    assert_close(gradients, factors * expected("c J"))
    assert_close(vmap(outputs)(array(np.array([WEIGHTS + 1, WEIGHTS])))[1], expected("z"))


def without_weights(inputs):
    return two_outputs(inputs, W)


def with_weights(inputs, weights):
    return two_outputs(inputs, weights)


def test_a_layer_has_both_derivatives_in_its_inputs_and_weights():
    layer = pq.nn.QuantumLayer(qnode(with_weights), {"weights": 3}, jit=True).double()

    def outputs(inputs, weights):
        return torch.func.functional_call(layer, {"weights": weights}, (inputs,))

    assert gradcheck(outputs, (leaf(DATA), leaf(W)), **BOTH_MODES)
    assert gradgradcheck(outputs, (leaf(DATA), leaf(W)), check_fwd_over_rev=True)


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_a_layer_without_weights_is_differentiable_in_its_inputs(engine):
    layer = pq.nn.QuantumLayer(qnode(without_weights), {}, jit=True, engine=engine)
    outputs = layer(torch.tensor(DATA))
    assert_close(outputs, [qnode(without_weights)(x) for x in DATA])
    assert not outputs.requires_grad
    assert gradcheck(layer, leaf(DATA), fast_mode=True, **BOTH_MODES)
    assert gradgradcheck(layer, leaf(DATA), fast_mode=True, check_fwd_over_rev=True)


def without_parameters():
    qp.Hadamard(0)
    qp.CNOT([0, 1])
    qp.T(1)
    return qp.expval(qp.X(0) @ qp.X(1))


@pytest.mark.parametrize("interface", [None, *LIBRARIES])
def test_the_plugin_runs_tapes_without_weights(interface):
    constant, fixed = (
        qnode(f, "qntk.qubit", interface=interface) for f in (without_parameters, without_weights)
    )
    assert_close(constant(), 0.5**0.5)
    assert_close(qp.math.stack(fixed(DATA[0])), qnode(without_weights)(DATA[0]))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_tape_without_weights_is_a_constant_beside_one_with_them(library):
    _, array, vjp, _ = LIBRARIES[library]
    device = qp.device("qntk.qubit")
    if library == "torch":  # under torch.func, the plugin hands its tapes to default.qubit

        def vjp(function, at, cotangents):
            return torch.autograd.functional.vjp(function, at, cotangents, create_graph=True)[1]

    def product(angle):
        rotated = qp.tape.QuantumScript([qp.RY(angle, 0)], [qp.expval(qp.Z(0))])
        tapes = [qp.tape.make_qscript(without_parameters)(), rotated]
        constant, cosine = qp.execute(tapes, device, diff_method="best", interface=library)
        return constant * cosine

    angle, one = array(np.float64(0.3)), array(np.float64(1))
    assert_close(vjp(product, angle, one), -(0.5**0.5) * np.sin(0.3))
    assert_close(vjp(lambda at: vjp(product, at, one), angle, one), -(0.5**0.5) * np.cos(0.3))
