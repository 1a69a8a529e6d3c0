"""The hybrid layers and networks of Liu et al., section IV."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import pennylane as qp
import torch

from pennylane_qntk.engines.options import SeedlessKeywords, takes_options
from pennylane_qntk.nn.observables import fewest_qubits, pauli_observables
from pennylane_qntk.nn.quantum_layer import QuantumLayer
from pennylane_qntk.support.checks import instance_of, magnitude, one_of, positive_number, whole_number

_DEFAULT_WIDTH, _DEFAULT_DEPTH = 16, 2
# More features than this share qubits, or a table with 30 columns would ask for 30.
_MOST_DEFAULT_QUBITS = 8

Template = Callable[..., Any]


def as_generator(seed: Any) -> torch.Generator | None:
    """Return the generator for `seed`. None stands for torch's global one."""
    if seed is None or isinstance(seed, torch.Generator):
        return seed
    return torch.Generator().manual_seed(whole_number(seed, "seed", minimum=0))


def _rotate_by_features(inputs: Any, wires: Sequence[int]) -> None:
    """Rotate a wire by each feature. Too few repeat; too many take more rounds, after a chain of CZ."""
    features = inputs.shape[-1]
    for index in range(max(features, len(wires))):
        if index and not index % len(wires):
            for pair in itertools.pairwise(wires):
                qp.CZ(pair)
        # Alternating axes keep the features of a lone qubit from simply adding up.
        rotation = qp.RX if index // len(wires) % 2 else qp.RY
        rotation(inputs[..., index % features], wires[index % len(wires)])


@dataclass(frozen=True, eq=False)
class _Circuit:
    """A hybrid layer's circuit. Unlike a closure, its bound method can be pickled."""

    feature_map: Template
    ansatz: Template
    observables: tuple[Any, ...]
    n_qubits: int

    def measure(self, inputs: Any, angles: Any) -> list[Any]:
        wires = list(range(self.n_qubits))
        self.feature_map(inputs, wires=wires)
        self.ansatz(angles, wires=wires)
        return [qp.expval(observable) for observable in self.observables]


class HybridLayer(torch.nn.Module):
    """A feature map, an ansatz, `width` expectation values ``q``, and ``activation(W q + b)``.

    Angles start uniform in ``[0, 2 pi)``. ``W`` and ``b`` start Gaussian, with variances ``C_W / width`` and
    ``C_b``. The parameters are ``weight``, ``bias`` and ``quantum.angles``.

    Args:
        in_features: The length of one sample.
        out_features: The number of neurons.
        width: The number of observables: 16, or as many as `observables` holds.
        n_qubits: By default one for each feature up to eight, or more if the observables need them.
        feature_map: Called as ``feature_map(x, wires=)`` for one sample. By default a rotation by each
            feature.
        ansatz: Called as ``ansatz(angles, wires=)``. By default ``qp.StronglyEntanglingLayers``.
        angle_shape: The shape of the angles, needed with `ansatz`.
        depth: The number of layers of the default ansatz, two unless given.
        observables: Operators on wires ``0 .. n_qubits - 1``. By default the most local Pauli words.
        activation: A function or a module. By default there is none.
        weight_variance: ``C_W``.
        bias_variance: ``C_b``.
        parametrization: ``"lecun"`` stores ``W`` and ``b``. ``"ntk"`` stores them times ``sqrt(width)`` and
            divides by that when called. One seed gives the same function in both.
        seed: A whole number or a ``torch.Generator``. By default torch's global generator is used.
        quantum_device: The PennyLane device, by default ``default.qubit``.
        dtype: The type of the parameters, by default torch's.
        **options: Engine options of `QuantumLayer`, which refuses ``inputs`` and ``argnums``, and at the
            first call ``amplitudes``. With the default feature map, ansatz and device nothing can go stale,
            so ``jit`` is then on.

    >>> layer = pq.nn.HybridLayer(3, 2, width=40, seed=0)
    >>> tuple(layer(torch.zeros(5, 3)).shape), tuple(layer.weight.shape)
    ((5, 2), (2, 40))
    """

    @takes_options
    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int | None = None,
        *,
        n_qubits: int | None = None,
        feature_map: Template | None = None,
        ansatz: Template | None = None,
        angle_shape: int | Sequence[int] | None = None,
        depth: int | None = None,
        observables: Sequence[Any] | None = None,
        activation: Callable[[Any], Any] | None = None,
        weight_variance: float = 1.0,
        bias_variance: float = 0.0,
        parametrization: str = "lecun",
        seed: Any = None,
        quantum_device: Any = None,
        dtype: Any = None,
        **options: Unpack[SeedlessKeywords],
    ) -> None:
        super().__init__()
        one_of(parametrization, "parametrization", ("lecun", "ntk"))
        for name, function in ("feature_map", feature_map), ("ansatz", ansatz), ("activation", activation):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable or None, got {function!r}. Pass a function.")
        self.in_features = whole_number(in_features, "in_features")
        self.out_features = whole_number(out_features, "out_features")
        self.weight_variance = magnitude(weight_variance, "weight_variance")
        self.bias_variance = magnitude(bias_variance, "bias_variance")
        self.parametrization = parametrization
        self.observables, self.n_qubits = _read_observables(observables, width, n_qubits, self.in_features)
        self.width = len(self.observables)

        templates = feature_map or _rotate_by_features, ansatz or qp.StronglyEntanglingLayers
        circuit = _Circuit(*templates, self.observables, self.n_qubits)
        if feature_map is None and ansatz is None and quantum_device is None:
            options.setdefault("jit", True)
        # A seed of its own keeps the default device from drawing on NumPy's global generator.
        device = qp.device("default.qubit", seed=None) if quantum_device is None else quantum_device
        self.quantum = QuantumLayer(
            qp.QNode(circuit.measure, device),
            {"angles": _read_angle_shape(ansatz, angle_shape, depth, self.n_qubits)},
            init_method=torch.nn.init.zeros_,
            **options,
        )
        self.weight = torch.nn.Parameter(torch.empty(self.out_features, self.width))
        self.bias = torch.nn.Parameter(torch.empty(self.out_features))
        self.activation = activation
        self.to(dtype or torch.get_default_dtype())
        self.reset_parameters(seed)

    @property
    def _stored_scale(self) -> float:
        return math.sqrt(self.width) if self.parametrization == "ntk" else 1.0

    def draw(self, count: int, seed: Any = None) -> dict[str, Any]:
        """Return `count` initial values of each parameter, by name, along a new first axis, in float64."""
        count = whole_number(count, "count")
        source = {"generator": as_generator(seed), "dtype": torch.float64}
        weight_scale = self._stored_scale * math.sqrt(self.weight_variance / self.width)
        bias_scale = self._stored_scale * math.sqrt(self.bias_variance)
        return {
            "weight": weight_scale * torch.randn(count, *self.weight.shape, **source),
            "bias": bias_scale * torch.randn(count, *self.bias.shape, **source),
            "quantum.angles": math.tau * torch.rand(count, *self.quantum.angles.shape, **source),
        }

    def reset_parameters(self, seed: Any = None) -> None:
        """Draw the angles, ``W`` and ``b`` afresh."""
        with torch.no_grad():
            for name, values in self.draw(1, seed).items():
                parameter = self.get_parameter(name)
                parameter.copy_(values[0].to(parameter.dtype))

    def relative_rates(self) -> dict[str, float]:
        """Return each trained parameter's learning rate, by name, in units of the angles' rate."""
        linear = 1.0 if self.parametrization == "ntk" else 1 / self.width
        return {
            name: linear if name in ("weight", "bias") else 1.0
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        """Return optimiser groups with which SGD takes the same path in both parametrisations.

        The angles get `lr`. ``W`` and ``b`` get `lr` in the NTK form and ``lr / width`` in LeCun's.
        """
        lr, rates = positive_number(lr, "lr"), self.relative_rates()
        groups = {
            "quantum": [name for name in rates if name.startswith("quantum.")],
            "classical": [name for name in rates if name in ("weight", "bias")],
            "activation": [name for name in rates if name.startswith("activation.")],
        }
        return [
            {"params": [self.get_parameter(name) for name in names], "lr": lr * rates[names[0]], "name": part}
            for part, names in groups.items()
            if names
        ]

    def expectations(self, inputs: Any) -> Any:
        """Return ``q``. It refuses samples of another length, which a feature map might cut or repeat."""
        instance_of(inputs, "inputs", torch.Tensor, "Use torch.as_tensor", "a tensor")
        if inputs.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"inputs has shape {tuple(inputs.shape)}, but in_features={self.in_features}. "
                f"Pass a batch of shape (N, {self.in_features})."
            )
        # The circuit's outputs have the precision of its inputs.
        inputs = inputs.to(torch.promote_types(inputs.dtype, self.weight.dtype))
        return self.quantum(inputs).reshape(*inputs.shape[:-1], self.width)

    def preactivation(self, expectations: Any, weight: Any, bias: Any) -> Any:
        """Return ``W q + b``, given `weight` and `bias` as this parametrisation stores them."""
        return (expectations.to(weight.dtype) @ weight.T + bias) / self._stored_scale

    def forward(self, inputs: Any) -> Any:
        """Map ``(..., in_features)`` to ``(..., out_features)``."""
        outputs = self.preactivation(self.expectations(inputs), self.weight, self.bias)
        return outputs if self.activation is None else self.activation(outputs)

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "width", "n_qubits", "parametrization")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _read_observables(
    observables: Sequence[Any] | None, width: int | None, n_qubits: int | None, in_features: int
) -> tuple[tuple[Any, ...], int]:
    n_qubits = None if n_qubits is None else whole_number(n_qubits, "n_qubits")
    for_features = min(in_features, _MOST_DEFAULT_QUBITS)
    if observables is None:
        width = _DEFAULT_WIDTH if width is None else whole_number(width, "width")
        n_qubits = n_qubits or max(for_features, fewest_qubits(width))
        return tuple(pauli_observables(width, n_qubits)), n_qubits
    operators = observables if isinstance(observables, list | tuple) else ()
    if not operators or not all(isinstance(item, qp.operation.Operator) for item in operators):
        raise TypeError(f"observables must be a list of operators such as [qp.Z(0)], got {observables!r}.")
    if width is not None and width != len(operators):
        raise ValueError(f"width={width!r}, but observables holds {len(operators)}. Leave width out.")
    wires = {wire for operator in operators for wire in operator.wires}
    numbered = [int(wire) + 1 for wire in wires if isinstance(wire, int | np.integer)]
    n_qubits = n_qubits or max([for_features, *numbered])
    if outside := wires - set(range(n_qubits)):
        raise ValueError(
            f"observables act on wire {outside.pop()!r}, but the layer has wires 0 to {n_qubits - 1}. "
            "Use those, or raise n_qubits."
        )
    return tuple(operators), n_qubits


def _read_angle_shape(ansatz: Any, angle_shape: Any, depth: int | None, n_qubits: int) -> tuple[int, ...]:
    if ansatz is None and angle_shape is None:
        return (_DEFAULT_DEPTH if depth is None else whole_number(depth, "depth"), n_qubits, 3)
    if ansatz is None or angle_shape is None or depth is not None:
        raise ValueError(
            f"Got ansatz={ansatz!r}, angle_shape={angle_shape!r} and depth={depth!r}. Pass ansatz and "
            "angle_shape together, or depth alone for the default ansatz."
        )
    return tuple(whole_number(size, "angle_shape") for size in np.ravel(angle_shape))


class HybridNetwork(torch.nn.Module):
    """Hybrid layers in a row, each encoding the activations of the one before. The last has no activation.

    Args:
        features: The length of a sample, then the number of neurons of each layer in `layers`.
        width: The number of observables, for all layers or as a list with one for each.
        activation: What follows every layer but the last.
        weight_variance: ``C_W``, for all layers or for each.
        bias_variance: ``C_b``, for all layers or for each.
        seed: A whole number or a ``torch.Generator``. By default torch's global generator is used.
        **options: Passed to every `HybridLayer`, which refuses ``inputs`` and ``argnums``. For a different
            circuit in each, put hybrid layers in a ``torch.nn.Sequential``.

    >>> network = pq.nn.HybridNetwork([4, 3, 1], width=[30, 10], seed=0)
    >>> optimiser = torch.optim.SGD(network.parameter_groups(0.3))
    >>> [(group["name"], round(group["lr"], 2)) for group in optimiser.param_groups]
    [('0.quantum', 0.3), ('0.classical', 0.01), ('1.quantum', 0.3), ('1.classical', 0.03)]
    """

    @functools.partial(takes_options, passed_to=HybridLayer.__init__)
    def __init__(
        self,
        features: Sequence[int],
        width: int | Sequence[int] | None = None,
        *,
        activation: Callable[[Any], Any] | None = torch.tanh,
        weight_variance: float | Sequence[float] = 1.0,
        bias_variance: float | Sequence[float] = 0.0,
        seed: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if np.ndim(features) != 1 or len(features) < 2:
            raise ValueError(f"features must list at least two sizes, as in [4, 1], got {features!r}.")
        sizes = [whole_number(size, "features") for size in features]
        count, generator = len(sizes) - 1, as_generator(seed)
        widths = _for_each_layer(width, "width", count)
        weight_variances = _for_each_layer(weight_variance, "weight_variance", count)
        bias_variances = _for_each_layer(bias_variance, "bias_variance", count)
        self.layers = torch.nn.ModuleList(
            HybridLayer(
                sizes[index],
                sizes[index + 1],
                widths[index],
                activation=_unshared(activation) if index < count - 1 else None,
                weight_variance=weight_variances[index],
                bias_variance=bias_variances[index],
                seed=generator,
                **options,
            )
            for index in range(count)
        )

    def reset_parameters(self, seed: Any = None) -> None:
        """Draw every layer afresh."""
        generator = as_generator(seed)
        for layer in self.layers:
            layer.reset_parameters(generator)

    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        """Return the groups of `HybridLayer.parameter_groups` for all layers, named as in ``0.quantum``."""
        return [
            {**group, "name": f"{index}.{group['name']}"}
            for index, layer in enumerate(self.layers)
            for group in layer.parameter_groups(lr)
        ]

    def forward(self, inputs: Any) -> Any:
        """Map ``(..., features[0])`` to ``(..., features[-1])``."""
        for layer in self.layers:
            inputs = layer(inputs)
        return inputs


def _unshared(activation: Any) -> Any:
    """Return a function as it is, and a copy of a module, whose parameters belong to one layer."""
    return copy.deepcopy(activation) if isinstance(activation, torch.nn.Module) else activation


def _for_each_layer(value: Any, name: str, count: int) -> list[Any]:
    values = list(value) if np.ndim(value) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name}={value!r} must be one value, or one for each of the {count} layers.")
    return values
