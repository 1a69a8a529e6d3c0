"""Statistics of the last layer of a hybrid network, over random initialisations of all its layers."""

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


def _hybrid_layers(model: Any) -> list[HybridLayer]:
    """Return the layers of `model` in the order in which they run."""
    if isinstance(model, HybridLayer):
        return [model]
    if isinstance(model, HybridNetwork):
        return list(model.layers)
    if isinstance(model, torch.nn.Sequential | torch.nn.ModuleList) and len(model):
        return [layer for part in model for layer in _hybrid_layers(part)]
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
        if not is_preactivation:
            return expectations
        return last.preactivation(expectations, last.weight, last.bias)[:, 0]


class LastLayerDraws:
    """`draws` independent initialisations of `model`, on the samples `inputs`. The model is left as it is.

    They are drawn as its `Ensemble` draws plain hybrid layers, frozen parameters included.
    """

    def __init__(self, model: Any, inputs: Any, draws: int, seed: Any) -> None:
        self._layers = layers = _hybrid_layers(model)
        if len(set(layers)) < len(layers):
            raise ValueError("The model uses one layer twice, so its layers are not independent. Copy it.")
        shape, features = finite_array(inputs, "X").shape, layers[0].in_features
        if shape[1:] != (features,) or not shape[0]:
            raise ValueError(f"X has shape {shape}. Pass a batch of shape (N, {features}).")
        network, self._inputs = _UpToLastLayer(*layers), inputs
        self._build = ModuleBuilder(network, Options(progress=False), with_frozen=True)
        self._model = built = self._build([inputs, False], {})
        if not built.is_exact and not all(call.model.is_exact for call in built.layer_calls(built.data)[:-1]):
            raise ValueError(
                "Shots before the last layer would bias its statistics, since a circuit is not linear in its "
                "inputs. Build the earlier layers on a device without shots."
            )
        drawn = draws_of_layers(network, draws, as_generator(seed))
        self._weights = np.tile(built.weights, (draws, 1))
        for block in built.tree.blocks:
            self._weights[:, block.columns] = drawn.get(block.names[0], built.weights[block.columns])

    def preactivations(self) -> Preactivations:
        """Return the statistics that follow from the last layer's expectation values."""
        model, last = self._model, self._layers[-1]
        batches, shape = WeightBatches(model, model.data), (len(self._weights), model.data.samples, -1)
        parts = list(batches.chunks(self._weights, Progress(0, False), with_jacobians=False))
        runs = [
            np.concatenate([batches.outputs(part) for part in parts]).reshape(shape)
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
        rates = np.zeros(len(model.weights))
        for block in model.tree.blocks:
            rates[block.columns] = by_name.get(block.names[0], 0.0)
        batches, parts = WeightBatches(model, model.data), []
        for chunk in batches.chunks(self._weights, Progress(0, False)):
            outputs, jacobians = batches.jacobians(chunk)
            steps = rates * jacobians
            meta_kernels = batches.meta_kernel_diagonals(chunk, steps, steps)
            parts.append([outputs, np.vecdot(jacobians, steps), meta_kernels])
        return np.concatenate(parts, axis=1)
