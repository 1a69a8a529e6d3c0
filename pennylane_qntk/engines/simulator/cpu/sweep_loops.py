"""Runs a whole circuit on tiles of samples: forwards, then backwards once for each output."""

from typing import Any

from pennylane_qntk.engines.simd.lanes import (
    as_complex,
    conjugate,
    count_ones,
    flip_lanes,
    is_set,
    is_zero,
    multiply_add,
    real,
    rows,
    scalars,
    sum_lanes,
    trailing_zeros,
    zero_like,
)
from pennylane_qntk.engines.simd.tiles import LANES
from pennylane_qntk.engines.simulator.cpu.gate_loops import apply, copy_block, distribute, fuse, undo
from pennylane_qntk.engines.simulator.cpu.tables import LINEAR, SAVE, Tables
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.numba_jit import inlined, kernel, routine

# Keeps equal addresses of different states in different cache sets.
_STAGGER = 17


def scratch_rows(tables: Tables, passes: int) -> int:
    """Count the rows that `sweep` needs: states and their backups, and a few for each gate and outcome."""
    states = 1 + min(passes, 2) + tables.backups * (passes > 0)
    gates = 7 * len(tables.operations) + 2 * len(tables.factors) + 2 * tables.widest_matrix
    return gates + len(tables.outcomes) + LANES + 2 * states * (tables.size + _STAGGER)


@inlined
def _signed(value: complex, bits: int) -> complex:
    sign = 1.0 - 2.0 * (count_ones(bits) & 1)
    return complex(sign * value.real, sign * value.imag)


@routine
def _observe(
    outcome: Any,
    tables: Tables,
    lane_signs: Any,
    ket: Any,
    bra: Any,
    cotangent: Any,
    backward: bool,
    halt: Array,
) -> Any:
    """Return an outcome's value. If `backward`, add its gradient times `cotangent` to `bra`."""
    masks, signs = tables.masks, tables.signs
    value = zero_like(cotangent)
    for t in range(outcome.first, outcome.stop):
        term = tables.terms[t]
        left, right, span, first, stop = term.left, term.right, term.span, term.first, term.stop
        lane_flip, lane_sign = term.lane_flip, term.lane_sign
        mask, leading = signs[first].mask, signs[first].value
        i = 0
        for step in range(1, (1 << term.rank) + 1):
            if is_set(halt):
                return value
            weight = _signed(leading, i & mask)
            for s in range(first + 1, stop):
                weight += _signed(signs[s].value, i & signs[s].mask)
            image = ket[i ^ right] * weight
            if lane_flip | lane_sign:
                image = flip_lanes(image * lane_signs[lane_sign], lane_flip)
            if left == LINEAR:
                value = value + real(image)
                if backward:
                    bra[i ^ right] = multiply_add(cotangent, weight.conjugate(), bra[i ^ right])
            else:
                value = value + real(conjugate(ket[i ^ left]) * image)
                if backward:
                    bra[i ^ left] = multiply_add(image, cotangent + cotangent, bra[i ^ left])
            i ^= masks[span + trailing_zeros(step)]
    return sum_lanes(value) if tables.is_spread else value


@kernel
def sweep(tables: Tables, values: Array, adjoints: Array, scratch: Array, measure: bool, halt: Array) -> bool:
    """Carry `adjoints` from the outcomes to the gate parameters. If `measure`, add to the outcomes' `values`.

    If there are backward passes, only the outcomes that they start from are measured. Returns False,
    with the work half done, if another thread sets ``halt[0]``.
    """
    size, masks, operations, entries = tables.size, tables.masks, tables.operations, tables.entries
    passes, count = adjoints.shape[2], values.shape[2]
    lane_signs = rows(scratch)
    measured = lane_signs + LANES
    torques = measured + len(tables.outcomes)
    gates = as_complex(torques + 3 * len(operations))
    turns = gates + 2 * len(operations)
    spare = turns + len(tables.factors)
    ket = spare + tables.widest_matrix
    bra = ket + (size + _STAGGER)
    backups = bra + (size + _STAGGER)
    final = backups + tables.backups * (size + _STAGGER)
    for mask in range(LANES if tables.is_spread else 0):
        lane_signs[mask] = 0.0
        for lane in range(LANES):
            scalars(lane_signs + mask)[lane] = 1 - 2 * (count_ones(mask & lane) & 1)

    for tile in range(values.shape[0] * values.shape[1]):
        nodes = rows(values) + tile * count
        fuse(operations, tables.factors, nodes, turns, gates)
        for i in range(size):
            ket[i] = 0.0
        for amplitude in tables.amplitudes:
            ket[amplitude.address] = multiply_add(
                nodes[amplitude.node] * nodes[amplitude.other], amplitude.scale, ket[amplitude.address]
            )
        for lane in range(1, LANES if tables.is_spread else 0):
            scalars(ket)[lane] = 0.0
        for stage in tables.passes:
            block = 0
            for step in range(1, (1 << stage.rank) + 1):
                for k in range(stage.first, stage.stop):
                    if is_set(halt):
                        return False
                    operation = operations[k]
                    if operation.kind != SAVE:
                        apply(operation, block, masks, entries, gates + 2 * k, ket, spare)
                    elif passes:
                        copy_block(operation, block, masks, ket, backups + operation.flip * (size + _STAGGER))
                block ^= masks[stage.span + trailing_zeros(step)]
        for i in range(size if passes > 1 else 0):
            final[i] = ket[i]

        for k in range(len(tables.outcomes)):
            measured[k] = 0.0
        backward, rewound = passes > 0, False
        for output in range(max(passes, 1)):
            adjoint = rows(adjoints) + (tile * passes + output) * count
            seeded = False
            for k in range(len(tables.outcomes)):
                outcome = tables.outcomes[k]
                cotangent = adjoint[outcome.node] if backward else nodes[0]
                if backward and is_zero(cotangent):
                    continue
                if backward and not seeded:
                    for i in range(size):
                        bra[i] = 0.0
                    for i in range(size if rewound else 0):
                        ket[i] = final[i]
                    seeded = rewound = True
                measured[k] = _observe(outcome, tables, lane_signs, ket, bra, cotangent, backward, halt)
            if not seeded:
                continue

            for k in range(3 * len(operations)):
                torques[k] = 0.0
            for p in range(len(tables.passes) - 1, -1, -1):
                stage, block = tables.passes[p], 0
                for step in range(1, (1 << stage.rank) + 1):
                    for k in range(stage.stop - 1, max(stage.first, tables.first_trained) - 1, -1):
                        if is_set(halt):
                            return False
                        operation, gate, torque = operations[k], gates + 2 * k, torques + 3 * k
                        if operation.kind != SAVE:
                            undo(operation, block, masks, entries, gate, ket, bra, torque, spare)
                        else:
                            copy_block(
                                operation, block, masks, backups + operation.flip * (size + _STAGGER), ket
                            )
                    block ^= masks[stage.span + trailing_zeros(step)]
            for k in range(3 * len(operations) if tables.is_spread else 0):
                torques[k] = sum_lanes(torques[k])
            distribute(operations, tables.factors, turns, torques, adjoint)
            for k in range(len(tables.amplitudes) if tables.first_trained < 0 else 0):
                amplitude = tables.amplitudes[k]
                gain = real(conjugate(bra[amplitude.address]) * amplitude.scale)
                adjoint[amplitude.node] = multiply_add(gain, nodes[amplitude.other], adjoint[amplitude.node])
                adjoint[amplitude.other] = multiply_add(gain, nodes[amplitude.node], adjoint[amplitude.other])
        for k in range(len(tables.outcomes) if measure else 0):
            nodes[tables.outcomes[k].node] = nodes[tables.outcomes[k].node] + measured[k]
    return not is_set(halt)
