"""Modules at many weight vectors at once."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch

import pennylane_qntk as pq
from tests.support.oracle import assert_close

X = np.random.default_rng(0).normal(size=(4, 2))


class SometimesCentred(torch.nn.Module):
    """Mixes its samples only where the gate is positive, which it is not at the start."""

    def __init__(self):
        super().__init__()
        self.linear, self.gate = torch.nn.Linear(2, 1), torch.nn.Parameter(torch.tensor(-1.0))

    def forward(self, x):
        hidden = self.linear(x)
        return hidden - self.gate.relu() * hidden.mean(0)


@pytest.mark.parametrize("mixing_draw", [0, 3, 5])
def test_a_module_that_mixes_in_one_draw_keeps_its_outputs_and_has_no_kernel(mixing_draw):
    module, gates = SometimesCentred(), np.where(np.arange(6) == mixing_draw, 1.0, -1.0)
    drawn = pq.ensemble(module, draws=6, seed=0, init={"gate": lambda rng, shape: gates})(X)
    each = [{name: values[k] for name, values in drawn.weights.items()} for k in range(6)]
    outputs = torch.stack([torch.func.functional_call(module, draw, torch.tensor(X)) for draw in each])
    assert_close(drawn.outputs().mean.value.numpy(), outputs.mean(0).numpy())
    with pytest.raises(ValueError, match="changes with the rest of the batch"):
        drawn.kernel()


def test_preactivations_describe_the_ensembles_own_draws():
    layer = pq.nn.HybridLayer(2, 1, 3, dtype=torch.float64)
    drawn = pq.ensemble(layer, draws=5, seed=1)(X)
    for angles, expectations in zip(
        drawn.weights["quantum.angles"], drawn.preactivations.expectations, strict=True
    ):
        assert_close(
            expectations,
            torch.func.functional_call(layer.quantum, {"angles": angles}, torch.tensor(X)).numpy(),
        )


def test_preactivations_take_a_frozen_layer_that_cannot_be_copied():
    def expectations(**options):
        layer = pq.nn.HybridLayer(2, 1, 3, **options)
        layer.quantum.requires_grad_(not options)
        return pq.ensemble(layer, draws=5, seed=1)(X).preactivations.expectations

    with ThreadPoolExecutor(1) as executor:
        assert_close(expectations(executor=executor), expectations())


def test_plans_and_ensembles_of_modules_can_be_copied():
    plan = pq.plan(pq.nn.HybridLayer(2, 1, 3))(X)
    assert pickle.loads(pickle.dumps(plan)) == copy.deepcopy(plan) == plan
    drawn = pq.ensemble(torch.nn.Linear(2, 1), draws=5, seed=0)(X)
    assert torch.equal(pickle.loads(cloudpickle.dumps(drawn)).weights["bias"], drawn.weights["bias"])
