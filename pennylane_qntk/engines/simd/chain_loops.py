"""The chain rule between weights and gate angles, and between outcomes and outputs, for every engine.

``values[direction, tile, node]`` holds a graph's nodes, eight samples to a tile, and
``adjoints[direction, tile, output, node]`` the derivatives of outputs by nodes. On dual rows the
same code gives the second-order rule. Lanes past the last sample repeat it.
"""

from typing import Any

from pennylane_qntk.circuits.scalar_functions import ADD, MULTIPLY, expand
from pennylane_qntk.engines.simd.lanes import has_tangents, multiply_add, rows, scalars
from pennylane_qntk.engines.simd.tiles import LANES
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.numba_jit import kernel, routine


@kernel
def load(
    values: Array, data: Array, weights: Array, directions: Array, constant_nodes: Array, constants: Array
) -> None:
    """Fill the leaves. `weights` and each of `directions` have one row, or one for each sample."""
    samples, features = data.shape
    leaves = features + weights.shape[1]
    for direction in range(values.shape[0]):
        for tile in range(values.shape[1]):
            nodes = rows(values[direction, tile])
            for node in range(values.shape[2]):
                nodes[node] = weights[0, node - features] if features <= node < leaves else 0.0
            for k in range(len(constants)):
                nodes[constant_nodes[k]] = constants[k]
            for lane in range(LANES):
                sample = min(tile * LANES + lane, samples - 1)
                for k in range(features):
                    scalars(nodes + k)[lane] = data[sample, k]
                for k in range(weights.shape[1] if len(weights) > 1 else 0):
                    scalars(nodes + features + k)[lane] = weights[sample, k]
                if has_tangents(nodes):
                    row, count = min(sample, directions.shape[1] - 1), directions.shape[2]
                    for k in range(count):
                        scalars(nodes + (leaves - count + k))[LANES + lane] = directions[direction, row, k]


@routine
def _apply(code: int, result: Any, a: Any, b: Any, a_live: bool, b_live: bool) -> None:
    """Write a function's value, and its two slopes in the rows that follow."""
    value, slope_a, slope_b = scalars(result), scalars(result + 1), scalars(result + 2)
    for lane in range(LANES):
        value[lane], by_a, by_b, by_aa, by_ab, by_bb = expand(code, scalars(a)[lane], scalars(b)[lane])
        slope_a[lane], slope_b[lane] = by_a, by_b
        if has_tangents(result):
            k = LANES + lane
            value[k] = slope_a[k] = slope_b[k] = 0.0
            if a_live:  # a fixed operand may have an infinite slope, as in arccos(1)
                value[k] += by_a * scalars(a)[k]
                slope_a[k] += by_aa * scalars(a)[k]
                slope_b[k] += by_ab * scalars(a)[k]
            if b_live:
                value[k] += by_b * scalars(b)[k]
                slope_a[k] += by_ab * scalars(b)[k]
                slope_b[k] += by_bb * scalars(b)[k]


@kernel
def evaluate(values: Array, steps: Array) -> None:
    """Compute the node of each step from its operands."""
    for tile in range(values.shape[0] * values.shape[1]):
        nodes = rows(values) + tile * values.shape[2]
        for k in range(len(steps)):
            code, node, a, b = steps[k, 0], steps[k, 1], steps[k, 2], steps[k, 3]
            if code == ADD:
                nodes[node] = nodes[a] + nodes[b]
            elif code == MULTIPLY:
                nodes[node] = nodes[a] * nodes[b]
            else:
                _apply(code, nodes + node, nodes + a, nodes + b, steps[k, 4] >= 0, steps[k, 5] >= 0)


@kernel
def seed(adjoints: Array, outputs: Array, cotangents: Array) -> None:
    """Start backward pass ``k`` from output ``k``, or the only pass from ``cotangents[sample]``."""
    for k in range(adjoints.size):
        rows(adjoints)[k] = 0.0
    for direction in range(adjoints.shape[0]):
        for tile in range(adjoints.shape[1]):
            for k in range(0 if cotangents.size else adjoints.shape[2]):
                rows(adjoints[direction, tile, k])[outputs[k]] = 1.0
            for k in range(cotangents.shape[1]):
                lanes = scalars(rows(adjoints[direction, tile, 0]) + outputs[k])
                for lane in range(min(LANES, len(cotangents) - tile * LANES)):
                    lanes[lane] += cotangents[tile * LANES + lane, k]


@kernel
def pull_back(values: Array, adjoints: Array, steps: Array) -> None:
    """Carry `adjoints` back through `steps`, from each node to its operands."""
    passes, count = adjoints.shape[2], adjoints.shape[3]
    for row in range(adjoints.size // count):
        nodes, adjoint = rows(values) + row // passes * count, rows(adjoints) + row * count
        for k in range(len(steps) - 1, -1, -1):
            for side in range(2):
                operand, slope = steps[k, 2 + side], steps[k, 4 + side]
                if slope >= 0:
                    adjoint[operand] = multiply_add(adjoint[steps[k, 1]], nodes[slope], adjoint[operand])


@kernel
def unload(source: Array, nodes: Array, target: Array) -> bool:
    """Copy ``source[direction, tile, row, nodes]`` (tangents, if any) to ``target[direction, sample, row]``.

    Returns whether all of it is finite.
    """
    part = LANES if has_tangents(rows(source)) else 0
    check = 0.0
    for direction in range(target.shape[0]):
        for sample in range(target.shape[1]):
            for row in range(target.shape[2]):
                tile_nodes = rows(source[direction, sample // LANES, row])
                for k in range(len(nodes)):
                    value = scalars(tile_nodes + nodes[k])[part + sample % LANES]
                    target[direction, sample, row, k] = value
                    if value - value != 0:
                        check = 1.0
    return check == 0
