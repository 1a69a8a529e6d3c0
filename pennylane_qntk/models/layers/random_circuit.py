"""Runs a layer whose circuit draws random numbers, as with dropout or noise on its weights.

The user's function runs as it does in `qp.qnn.TorchLayer`, inside torch's own autograd. The gate parameters
of that one draw are then the inputs of a fixed circuit, so that both passes see the same numbers.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pennylane as qp
import torch
from torch import Tensor

from pennylane_qntk.circuits.broadcasting import broadcast_flags, tape_at
from pennylane_qntk.circuits.randomness import has_random_template
from pennylane_qntk.circuits.source import alone_in_pennylane, qnode_source
from pennylane_qntk.models.layers.circuit import LayerCircuit


class DrawnCircuit:
    """Draws `circuit` once for a batch if it `takes_batches`, and otherwise once for each sample."""

    def __init__(self, circuit: LayerCircuit, takes_batches: bool) -> None:
        self._qnode, self._input_name, self._takes_batches = circuit.qnode, circuit.input_name, takes_batches
        # One stream for all draws, or each would get the same shots.
        stream = None if circuit.options.seed is None else np.random.default_rng(circuit.options.seed)
        self._options = dataclasses.replace(circuit.options, jit=False, seed=stream)

    def __call__(
        self, inputs: Tensor, weights: dict[str, Tensor], run: Callable[[LayerCircuit, Tensor], Tensor]
    ) -> Tensor:
        """Return the outputs. `run` evaluates a circuit without weights on a batch of inputs."""
        if inputs.is_floating_point():
            weights = {name: weight.to(inputs) for name, weight in weights.items()}
        samples = inputs.reshape(-1, inputs.shape[-1]) if inputs.ndim > 1 else inputs[None]
        draws = [samples] if self._takes_batches and inputs.ndim > 1 else samples
        outputs = torch.cat([run(*self._fixed(*self._draw(given, weights))) for given in draws])
        return outputs.reshape(*inputs.shape[:-1], *outputs.shape[1:])

    def _draw(self, inputs: Tensor, weights: dict[str, Tensor]) -> tuple[Any, bool]:
        with alone_in_pennylane():
            tape, bare = qnode_source(self._qnode).build(**{self._input_name: inputs}, **weights)
            while any(map(has_random_template, tape.operations)):
                parts = (op.decomposition() if has_random_template(op) else [op] for op in tape.operations)
                tape = tape.copy(operations=[op for ops in parts for op in ops])
        return tape, bare

    def _fixed(self, tape: Any, bare: bool) -> tuple[LayerCircuit, Tensor]:
        """Return a circuit whose inputs are the tape's real tensors, and a row of those for each sample."""
        values, count = tape.get_parameters(trainable_only=False), tape.batch_size or 1
        flags = [flag for op in tape.operations for flag in broadcast_flags(op)] + [False] * len(values)
        places = [k for k, value in enumerate(values) if torch.is_tensor(value)]
        if any(values[k].is_complex() for k in places):
            raise ValueError(
                "A circuit that draws random numbers must have real parameters. Draw before the layer."
            )
        blocks = [values[k].double().reshape(count if flags[k] else 1, -1).expand(count, -1) for k in places]
        shapes, sizes = [values[k].shape[flags[k] :] for k in places], [block.shape[1] for block in blocks]
        with alone_in_pennylane():
            first = tape_at(tape, 0)

        def replay(inputs: Any) -> Any:
            *parts, _ = inputs.split([*sizes, 1])
            parameters = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
            with qp.QueuingManager.stop_recording():
                bound = first.bind_new_parameters(parameters, places)
            measurements = [qp.apply(item) for item in bound][len(bound.operations) :]
            return measurements[0] if bare else measurements

        qnode = copy.copy(self._qnode)
        qnode.func = replay
        # One spare column, since a batch of data must not be empty.
        spare = torch.zeros(count, 1, dtype=torch.float64, device=blocks[0].device if blocks else None)
        return LayerCircuit(qnode, "inputs", self._options), torch.cat([*blocks, spare], dim=1)
