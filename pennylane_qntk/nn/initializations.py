"""Many initialisations of a hybrid network, run as one batch in which every row has its own weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.func import functional_call, vmap

from pennylane_qntk.arrays import Array, finite_array
from pennylane_qntk.engines.options import Options
from pennylane_qntk.nn.hybrid import HybridLayer, HybridNetwork, as_generator
from pennylane_qntk.nn.module_model import ModuleModels

# Rows run in chunks that hold about this many parameters in all.
_CHUNK_ENTRIES = 1 << 21

Parameters = list[dict[str, Any]]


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


class Initializations:
    """`draws` independent initialisations of `model`, on the samples `inputs`. The model is left as it is."""

    def __init__(self, model: Any, inputs: Any, draws: int, seed: Any) -> None:
        self.layers, self._draws = hybrid_layers(model), draws
        if len(set(self.layers)) < len(self.layers):
            raise ValueError("The model uses one layer twice, so its layers are not independent. Copy it.")
        shape, features = finite_array(inputs, "X").shape, self.layers[0].in_features
        if shape[1:] != (features,) or not shape[0]:
            raise ValueError(f"X has shape {shape}. Pass a batch of shape (N, {features}).")
        self._inputs, is_widened, self.is_exact = _checked_inputs(self.layers, inputs)
        generator = as_generator(seed)
        self._parameters = [_drawn_parameters(layer, draws, generator, is_widened) for layer in self.layers]

    def expectations(self) -> Array:
        """Return the last layer's ``q``, shape ``(draws, N, width)``."""
        with torch.no_grad():
            chunks = [vmap(self._expectations)(*chunk) for chunk in self._chunks()]
        return torch.cat(chunks).double().numpy().reshape(self._draws, len(self._inputs), -1)

    def diagonals(self) -> Array:
        """Return ``z[a]``, ``K[a, a]`` and ``mu[a, a, a]`` of the last layer's first preactivation.

        The shape is ``(3, draws, N)``. Parameters are weighted by their `HybridLayer.relative_rates`.
        """
        if not self.is_exact:
            raise ValueError(
                "Shots would bias the size of the meta-kernel. Pass meta_kernel=False, or build the model on "
                "a device without shots."
            )
        with torch.enable_grad():
            chunks = [self._diagonals(*chunk) for chunk in self._chunks()]
        return torch.cat(chunks, 1).double().numpy().reshape(3, self._draws, -1)

    def _chunks(self) -> Iterator[tuple[Parameters, Any]]:
        samples = len(self._inputs)
        entries = sum(values[0].numel() for own in self._parameters for values in own.values())
        for rows in torch.arange(self._draws * samples).split(max(1, _CHUNK_ENTRIES // entries)):
            yield (
                [{name: values[rows // samples] for name, values in own.items()} for own in self._parameters],
                self._inputs[rows % samples],
            )

    def _expectations(self, parameters: Parameters, sample: Any) -> Any:
        *earlier, last = self.layers
        batch = sample[None]
        for layer, own in zip(earlier, parameters[:-1], strict=True):
            batch = functional_call(layer, own, batch)
        last.check_inputs(batch)
        angles = parameters[-1]["quantum.angles"]
        batch = batch.to(torch.promote_types(batch.dtype, angles.dtype))
        return functional_call(last.quantum, {"angles": angles}, batch).reshape(last.width)

    def _first_preactivation(self, parameters: Parameters, sample: Any) -> Any:
        weight, bias = parameters[-1]["weight"], parameters[-1]["bias"]
        return self.layers[-1].preactivation(self._expectations(parameters, sample), weight, bias)[0]

    def _diagonals(self, parameters: Parameters, samples: Any) -> Any:
        trained, rates = [], []
        for layer, own in zip(self.layers, parameters, strict=True):
            for name, rate in layer.relative_rates().items():
                trained.append(own[name].requires_grad_())
                rates.append(rate)
        if not trained:
            raise ValueError("Every parameter of the model is frozen. Pass meta_kernel=False, or free some.")
        # No two rows share a weight, so the gradient of a sum over rows holds each row's own.
        outputs = vmap(self._first_preactivation)(parameters, samples)
        gradients = torch.autograd.grad(outputs.sum(), trained, create_graph=True)
        steps = [rate * gradient.detach() for rate, gradient in zip(rates, gradients, strict=True)]
        kernels = _row_products(gradients, steps)
        meta_kernels = torch.zeros_like(kernels)
        if kernels.requires_grad:  # else the model is linear in what trains
            curvatures = torch.autograd.grad(kernels.sum(), trained, materialize_grads=True)
            meta_kernels = _row_products(curvatures, steps)
        return torch.stack([outputs, kernels, meta_kernels]).detach()


def _checked_inputs(layers: list[HybridLayer], inputs: Any) -> tuple[Any, bool, bool]:
    """Refuse layers that mix samples, and shots before the last layer.

    Return the inputs, whether double precision changes nothing, and whether the last layer has no shots.
    """
    network = torch.nn.Sequential(*layers)
    network.idle = torch.nn.Parameter(torch.zeros(()))  # every layer may be frozen
    model, call = ModuleModels(network, Options(progress=False))([inputs], {})
    known = model.probe(call.data)
    if not model.is_exact and not all(circuit.is_exact for circuit, *_ in model.readings(call.data)[:-1]):
        raise ValueError(
            "Shots before the last layer would bias its statistics, since a circuit is not linear in its "
            "inputs. Build the earlier layers on a device without shots."
        )
    return known.batch(call.data).cpu(), known.function.is_widened, model.is_exact


def _drawn_parameters(layer: HybridLayer, draws: int, generator: Any, is_widened: bool) -> dict[str, Any]:
    """Return each parameter `draws` times. Those of the activation keep their values."""
    drawn = layer.draw(draws, generator)
    return {
        name: drawn.get(name, value.detach().cpu().expand(draws, *value.shape)).to(
            torch.float64 if is_widened else value.dtype
        )
        for name, value in layer.named_parameters()
    }


def _row_products(left: Any, right: Any) -> Any:
    return sum((a * b).reshape(len(a), -1).sum(1) for a, b in zip(left, right, strict=True))
