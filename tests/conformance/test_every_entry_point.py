"""Every row of the table, and every order of the arguments, gives the same numbers at every entry point."""

import itertools

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from tests.conformance import entry_points
from tests.conformance.table import CASES, WEIGHTS, Case, batch, expected, reuploading
from tests.support.oracle import assert_close, plain

every_case = pytest.mark.parametrize("case", CASES, ids=str)
both_engines = pytest.mark.parametrize("engine", ["auto", "device"])
with_and_without_jit = pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])


def for_a_stock_layer(case):
    """It casts its weights to the dtype of the inputs, so it needs floating ones."""
    return case._replace(second=case.second if case.second.startswith("float") else "float32")


@every_case
def test_the_oracle_holds_for_a_batch_on_default_qubit_under_torch(case):
    entry_points.the_device(case, "torch", device="default.qubit")


@every_case
@both_engines
@with_and_without_jit
def test_transforms_of_a_qnode(case, engine, jit):
    entry_points.transforms_of_a_qnode(case, "numpy", engine=engine, jit=jit)


@pytest.mark.parametrize("row", range(len(CASES)), ids=lambda row: str(CASES[row]))
@pytest.mark.parametrize(("turn", "library"), [(0, "autograd"), (1, "torch"), (2, "jax")])
@pytest.mark.falls_back("decided by rounding")
def test_transforms_of_a_qnode_in_other_libraries(row, turn, library):
    engine, jit = list(itertools.product(["auto", "device"], [False, True]))[(row + turn) % 4]
    entry_points.transforms_of_a_qnode(CASES[row], library, engine=engine, jit=jit)


@pytest.mark.parametrize(
    "case", [for_a_stock_layer(case) for case in CASES if case.data.startswith("float")], ids=str
)
@both_engines
@with_and_without_jit
@pytest.mark.falls_back("in its own precision")
def test_transforms_of_a_stock_layer(case, engine, jit):
    entry_points.transforms_of_a_layer(case, qp.qnn.TorchLayer, engine=engine, jit=jit)


@every_case
@both_engines
@with_and_without_jit
@pytest.mark.falls_back("in its own precision")
def test_transforms_of_a_quantum_layer(case, engine, jit):
    entry_points.transforms_of_a_layer(case, pq.nn.QuantumLayer, engine=engine, jit=jit)


@every_case
@both_engines
@with_and_without_jit
def test_the_layer_itself(case, engine, jit):
    entry_points.the_layer_itself(case, engine=engine, jit=jit)


@every_case
@pytest.mark.parametrize(("library", "jit"), [("autograd", False), ("torch", False), ("jax", True)])
def test_the_device(case, library, jit, request):
    if case.circuit.__name__ == "symbolic_operators":
        request.applymarker(pytest.mark.falls_back("run by default.qubit"))
    entry_points.the_device(case, library, jit)


@pytest.mark.parametrize("case", CASES[::4], ids=str)
def test_the_device_under_eager_jax(case):
    entry_points.the_device(case, "jax")


def permuted_cases():
    """Each signature, with keywords from each position on in turn, and each order of the weights in turn."""
    orders = itertools.cycle(itertools.permutations(WEIGHTS))
    for index, names in enumerate(itertools.permutations(["inputs", *WEIGHTS])):
        positional = index % 5
        signature = names if positional == 4 else (*names[:positional], "*", *names[positional:])
        yield Case(reuploading, ", ".join(signature), " ".join(next(orders)))


@pytest.mark.parametrize("case", list(permuted_cases()), ids=str)
def test_every_order_of_the_arguments(case):
    entry_points.transforms_of_a_qnode(case, "numpy")
    entry_points.transforms_of_a_layer(case, qp.qnn.TorchLayer)
    entry_points.transforms_of_a_layer(case, pq.nn.QuantumLayer)
    entry_points.the_layer_itself(case)
    entry_points.the_device(case, "torch")


@both_engines
@with_and_without_jit
def test_one_transform_takes_keywords_in_any_order(engine, jit):
    case = Case(reuploading, "inputs, phi, gain, theta")
    jacobian = pq.jacobian(case.qnode(), engine=engine, jit=jit)
    arguments = {"inputs": batch("float64"), **WEIGHTS}
    for names in list(itertools.permutations(arguments))[::5]:
        result = jacobian(**{name: arguments[name] for name in names})
        assert_close(result, expected(reuploading, "float64").jacobian(case.parameters))


@pytest.mark.parametrize(
    ("library", "engine"),
    [("numpy", "device"), *((name, "auto") for name in ("numpy", "autograd", "torch", "jax"))],
)
@with_and_without_jit
def test_one_transform_takes_a_dict_in_any_order(library, engine, jit):
    qnode = qp.QNode(lambda x, weights: reuploading(x, **weights), qp.device("default.qubit"))
    jacobian, linearize = (
        transform(qnode, engine=engine, jit=jit) for transform in (pq.jacobian, pq.linearize)
    )
    data, _, weights = entry_points.arguments_of(Case(reuploading), library)
    wanted = expected(reuploading, "float64")
    for names in itertools.permutations(weights):
        ordered = {name: weights[name] for name in names}
        assert_close(jacobian(data, ordered), wanted.jacobian(names))
        moved = weights | {"phi": weights["phi"] + 0.5}
        linear = wanted.outputs.ravel() + 0.5 * wanted.blocks["phi"].sum(axis=1)
        assert_close(linearize(data, ordered)(moved), linear)


@with_and_without_jit
def test_a_state_dict_is_matched_by_name(jit):
    stock = entry_points.layer_of(Case(reuploading, order="phi gain theta"), qp.qnn.TorchLayer)
    qnode = Case(reuploading, "gain, inputs, phi, theta").qnode()
    layer = pq.nn.QuantumLayer(qnode, {"theta": 2, "phi": 2, "gain": ()}, jit=jit).double()
    data = torch.tensor(batch("float64"))
    layer(data)
    layer.load_state_dict(stock.state_dict())
    assert_close(layer(data), expected(reuploading, "float64").outputs.ravel())


def test_a_stock_layer_on_integers_gives_its_own_forward_pass_or_is_refused():
    layer = entry_points.layer_of(Case(reuploading), qp.qnn.TorchLayer)
    data = torch.tensor(batch("int64"))
    try:
        expansion = pq.linearize(layer)(data)
    except (TypeError, ValueError) as refusal:
        assert "float" in str(refusal)
    else:
        assert_close(expansion(expansion.weights), plain(layer(data)).astype(np.float64), 1e-5)
