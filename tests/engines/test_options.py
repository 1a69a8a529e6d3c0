"""Options remember which of them were given, and a misspelt one is answered with the right one."""

import copy
import dataclasses
import pickle

import pytest

import pennylane_qntk as pq
from pennylane_qntk.engines.options import Options
from tests.support.models import W, qnode, refused


def test_options_equal_to_their_defaults_count_as_given():
    options = Options(jit=False, seed=3.0)
    for kept in (options, copy.deepcopy(options), pickle.loads(pickle.dumps(options))):
        assert kept.given == {"jit": False, "seed": 3}
    assert dataclasses.replace(options, progress=False).given == options.given
    assert Options().given == {}
    assert Options(jit=False) == Options()


def test_options_pickled_without_a_record_of_what_was_given_load():
    options = Options(jit=True)
    del vars(options)["_given"]
    loaded = pickle.loads(pickle.dumps(options))
    assert loaded == dataclasses.replace(loaded) == Options(jit=True)
    assert loaded.given == {}


@pytest.mark.parametrize(
    ("call", "receiver", "closest"),
    [
        (lambda: pq.qntk(qnode(), eror=True), "qntk", "errors"),
        (lambda: pq.jacobian(argnum=1), "jacobian", "argnums"),
        (lambda: pq.train(qnode(), learning_rate=0.1, steps=2, strides=1), "train", "stride"),
        (lambda: pq.compare({"a": (qnode(), 3)}, draw=2), "compare", "draws"),
        (lambda: pq.TangentKernel(qnode(), W, input="x"), "TangentKernel", "inputs"),
        (lambda: pq.kernels.fidelity_kernel(qnode(), shot=10), "fidelity_kernel", "shots"),
        (lambda: pq.nn.QuantumLayer(qnode(lambda inputs, w: 0), {"w": 3}, jitt=True), "QuantumLayer", "jit"),
    ],
)
def test_a_misspelt_option_is_answered_with_the_closest(call, receiver, closest):
    with refused(f"^{receiver} has no option", f"Did you mean {closest}=", "max_memory", errors=TypeError):
        call()


@pytest.mark.parametrize("options", [{"checkpoint": 3}, {"max_job_executions": 0}])
def test_options_of_remote_runs_are_checked_at_once(options):
    with refused(*options):
        pq.jacobian(qnode(), **options)


def test_a_misspelt_option_names_the_layer_that_the_user_made():
    with refused("^HybridLayer has no option", "Did you mean width=", errors=TypeError):
        pq.nn.HybridLayer(2, 1, widht=3)
    with pytest.raises(TypeError, match=r"^HybridNetwork has no option .* Did you mean depth=") as caught:
        pq.nn.HybridNetwork([2, 1], dept=3)
    assert "weight_shapes" not in str(caught.value)
