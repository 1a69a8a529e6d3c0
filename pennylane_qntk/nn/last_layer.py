"""The last of some hybrid layers, over the initialisations of them all."""

import copy
from typing import Any

import numpy as np
import torch

from pennylane_qntk.engines.options import Options
from pennylane_qntk.models.modules.model import ModuleBuilder
from pennylane_qntk.models.modules.resetting import draws_of_layers
from pennylane_qntk.models.weight_batches import WeightBatches
from pennylane_qntk.nn.hybrid import HybridLayer, HybridNetwork, as_generator
from pennylane_qntk.support.arrays import Array, finite_array
from pennylane_qntk.support.progress import Progress
from pennylane_qntk.theory.ensembles.width import FACTORS, Preactivations


def hybrid_layers(model: Any) -> list[HybridLayer]:
    """Return the layers of `model` in the order in which they run."""
    if isinstance(model, HybridLayer):
        return [model]
    if isinstance(model, HybridNetwork):
        return list(model.layers)
    if isinstance(model, torch.nn.Sequential | torch.nn.ModuleList) and len(model):
        return [layer for part in model for layer in hybrid_layers(part)]
    raise TypeError(
        f"Cannot tell how to initialise {type(model).__name__}. Pass a HybridLayer, a HybridNetwork, or a "
        "Sequential of them."
    )


class _UpToLastLayer(torch.nn.Sequential):
    """Hybrid layers that end in the last one's expectation values, or in its first preactivation."""

    def forward(self, inputs: Any, is_preactivation: bool) -> Any:
        *earlier, last = self
        for layer in earlier:
            inputs = layer(inputs)
        expectations = last.expectations(inputs)
        return (
            last.preactivation(expectations, last.weight, last.bias)[:, 0]
            if is_preactivation
            else expectations
        )


class LastLayerDraws:
    """`draws` independent initialisations of `model`, on the samples `inputs`. The model is left as it is.

    For one seed they are the draws of its `Ensemble`, with frozen parameters drawn too.
    """

    def __init__(self, model: Any, inputs: Any, draws: int, seed: Any) -> None:
        self._layers = layers = hybrid_layers(model)
        if len(set(layers)) < len(layers):
            raise ValueError("The model uses one layer twice, so its layers are not independent. Copy it.")
        shape, features = finite_array(inputs, "X").shape, layers[0].in_features
        if shape[1:] != (features,) or not shape[0]:
            raise ValueError(f"X has shape {shape}. Pass a batch of shape (N, {features}).")
        devices = {id(layer.quantum.qnode.device): layer.quantum.qnode.device for layer in layers}
        network = _UpToLastLayer(*copy.deepcopy(layers, devices)).requires_grad_()
        self._build, self._inputs = ModuleBuilder(network, Options(progress=False)), inputs
        self._model = expectations = self._build([inputs, False], {})
        if not expectations.is_exact and not all(
            use.model.is_exact for use in expectations.layer_uses(expectations.data)[:-1]
        ):
            raise ValueError(
                "Shots before the last layer would bias its statistics, since a circuit is not linear in its "
                "inputs. Build the earlier layers on a device without shots."
            )
        drawn, self._weights = (
            draws_of_layers(network, draws, as_generator(seed)),
            np.tile(expectations.weights, (draws, 1)),
        )
        for block in expectations.tree.blocks:
            self._weights[:, block.columns] = drawn.get(block.names[0], expectations.weights[block.columns])

    def preactivations(self) -> Preactivations:
        """Return the statistics that follow from the last layer's expectation values."""
        model, last = self._model, self._layers[-1]
        batches, shape = WeightBatches(model, model.data), (len(self._weights), model.data.samples, -1)
        runs = [
            np.concatenate(
                [
                    *map(
                        batches.outputs,
                        batches.chunks(self._weights, Progress(0, False), with_jacobians=False),
                    )
                ]
            ).reshape(shape)
            for _ in range(1 if model.is_exact else FACTORS)
        ]
        return Preactivations(runs[0] if model.is_exact else runs, last.weight_variance, last.bias_variance)

    def diagonals(self) -> Array:
        """Return ``z[a]``, ``K[a, a]`` and ``mu[a, a, a]`` of the last layer's first preactivation.

        The shape is ``(3, draws, N)``. Parameters are weighted by their `HybridLayer.relative_rates`.
        """
        if not self._model.is_exact:
            raise ValueError(
                "Shots would bias the size of the meta-kernel. Pass meta_kernel=False, or build the model on "
                "a device without shots."
            )
        by_name = {
            f"{k}.{name}": rate
            for k, layer in enumerate(self._layers)
            for name, rate in layer.relative_rates().items()
        }
        if not by_name:
            raise ValueError("Every parameter of the model is frozen. Pass meta_kernel=False, or free some.")
        model = self._build([self._inputs, True], {})
        rates = np.concatenate(
            [np.full(block.size, by_name.get(block.names[0], 0.0)) for block in model.tree.blocks]
        )
        batches, parts = WeightBatches(model, model.data), []
        for chunk in batches.chunks(self._weights, Progress(0, False)):
            outputs, jacobians = batches.jacobians(chunk)
            steps = rates * jacobians
            parts.append(
                [outputs, np.vecdot(jacobians, steps), batches.meta_kernel_diagonals(chunk, steps, steps)]
            )
        return np.concatenate(parts, axis=1)
