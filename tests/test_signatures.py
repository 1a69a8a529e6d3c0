"""What ``help`` and editors show is what the functions take, and the exported errors are those they raise."""

import dataclasses
import inspect
import pydoc
import re
import typing

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq
from pennylane_qntk.engines.options import Keywords
from tests.support.models import W, X, gates, qnode, refused

OPTIONS = {field.name: field.default for field in dataclasses.fields(pq.Options) if field.name[0] != "_"}
# Each verb that transforms a model: the settings it needs, and the second call's keywords and result.
VERBS = {
    "diagnose": ({}, ["y"], pq.Report),
    "dqntk": ({}, ["x_test", "contract"], np.ndarray),
    "ensemble": ({}, [], pq.Ensemble),
    "forecast": ({"learning_rate": 0.1}, ["y", "x_test"], pq.Forecast),
    "jacobian": ({}, [], np.ndarray),
    "kernel_operator": ({}, ["x2"], "LinearOperator"),
    "linearize": ({}, ["x_test"], pq.Expansion),
    "plan": ({}, ["x2"], pq.Plan),
    "qntk": ({}, ["x2"], np.ndarray),
    "train": ({"learning_rate": 0.1, "steps": 1}, ["y", "x_test"], pq.History),
}
WITH_OPTIONS = [
    *(getattr(pq, name) for name in VERBS),
    pq.compare,
    pq.concentration_scan,
    pq.fidelity_kernel,
    pq.Options,
    pq.PathKernel,
    pq.TangentKernel,
    pq.nn.HybridLayer,
    pq.nn.HybridNetwork,
    pq.nn.KernelMonitor,
    pq.nn.QuantumLayer,
]
WITHOUT_OPTIONS = [pq.load, pq.noisy_device, pq.save, pq.width_scan, pq.nn.pauli_observables]
with_options = pytest.mark.parametrize("function", WITH_OPTIONS, ids=lambda function: function.__name__)


def help_of(function):
    """Return what ``help`` prints, without the methods of torch that a layer inherits."""
    return pydoc.render_doc(function, renderer=pydoc.plaintext).partition("inherited from")[0]


def test_every_public_function_and_layer_is_listed_here():
    functions = {each for each in map(vars(pq).get, pq.__all__) if inspect.isfunction(each)}
    layers = {each for name, each in vars(pq.nn).items() if callable(each) and name != "find_spec"}
    assert (functions | layers) - {*WITH_OPTIONS, *WITHOUT_OPTIONS} == set()


def test_the_keywords_are_the_fields_of_options():
    assert (
        set(typing.get_type_hints(Keywords)) == set(OPTIONS) == set(inspect.signature(pq.Options).parameters)
    )
    assert not Keywords.__required_keys__
    assert re.findall(r"^    (\w+): ", inspect.getdoc(pq.Options), re.MULTILINE) == list(OPTIONS)


@with_options
def test_the_signature_and_the_help_show_every_option(function):
    parameters, text = inspect.signature(function).parameters, help_of(function)
    for name, default in OPTIONS.items():
        assert parameters[name].default == default
    for name, parameter in parameters.items():
        assert name != "options" and str(parameter) in text


@pytest.mark.parametrize("name", VERBS)
def test_a_misspelt_option_is_refused_at_once(name):
    with refused(f"{name} has no option max_memroy=", "Did you mean max_memory=", errors=TypeError):
        getattr(pq, name)(qnode(), max_memroy=1, **VERBS[name][0])


@pytest.mark.parametrize("name", VERBS)
@pytest.mark.parametrize(
    ("subject", "arguments"),
    [(qnode(), ["x", "w"]), (torch.nn.Linear(2, 1), ["X", "args", "kwargs"])],
    ids=["QNode", "module"],
)
def test_a_transformed_function_shows_its_keywords_and_result(name, subject, arguments):
    settings, keywords, result = VERBS[name]
    for function in getattr(pq, name)(subject, **settings), getattr(pq, name)(**settings)(subject):
        signature = inspect.signature(function)
        named = [each for each, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY]
        assert named == keywords
        assert [each for each in signature.parameters if each not in named] == arguments
        assert getattr(result, "__name__", result) in str(signature).partition("->")[2]
        assert str(signature) in help_of(function)


@pytest.mark.parametrize("name", VERBS)
def test_a_verbs_annotation_has_the_keywords_of_the_second_call(name):
    protocol = inspect.signature(getattr(pq, name)).return_annotation
    parameters = inspect.signature((typing.get_origin(protocol) or protocol).__call__).parameters
    assert [each for each, p in parameters.items() if p.kind is p.KEYWORD_ONLY] == VERBS[name][1]


def test_a_comparison_shows_its_targets_and_result():
    signature = inspect.signature(pq.compare({"only": (qnode(), (3,))}, steps=1))
    assert "y" in signature.parameters and signature.return_annotation is pq.Comparison


def test_too_large_is_raised_for_lack_of_memory():
    with pytest.raises(pq.TooLarge, match="max_memory") as caught:
        pq.qntk(qnode(), max_memory=16)(X, W)
    assert isinstance(caught.value, MemoryError) and isinstance(caught.value, ValueError)


def test_refused_is_raised_for_a_circuit_without_derivatives():
    def samples(x, w):
        gates(x, w)
        return qp.sample(wires=0)

    with pytest.raises(pq.Refused, match="sample") as caught:
        pq.qntk(qnode(samples, shots=10))(X, W)
    assert isinstance(caught.value, ValueError)


class Root(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.sqrt())


def root(x, w):
    qp.RY(qp.math.sqrt(x[0]) * w[0], 0)
    return qp.expval(qp.Z(0))


@pytest.mark.parametrize(
    ("subject", "weights"), [(qnode(root), [W]), (Root(1, 1), [])], ids=["QNode", "module"]
)
def test_not_finite_error_is_raised_with_the_sample(subject, weights):
    with pytest.raises(pq.NotFiniteError, match=r"[xX]\[2\]") as caught:
        pq.qntk(subject)(np.array([[1.0], [2.0], [-1.0]]), *weights)
    assert isinstance(caught.value, ValueError)
