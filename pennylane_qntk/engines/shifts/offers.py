"""When derivatives come from parameter shifts, and on which source of outcomes."""

import functools
from collections.abc import Sequence

from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.engine import Candidate
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.engine import Backend, ShiftEngine
from pennylane_qntk.engines.shifts.on_device import DeviceSampler, ExactBackend, Execute, device_executor
from pennylane_qntk.engines.shifts.rules import runs_as_written
from pennylane_qntk.engines.shifts.sampler import Sampler
from pennylane_qntk.engines.shifts.sampling import SampledBackend
from pennylane_qntk.engines.shifts.shifted import ShiftedCircuit
from pennylane_qntk.engines.shifts.simulated_shots import SimulatedSampler
from pennylane_qntk.engines.simulator.offers import WRITTEN_NOISE
from pennylane_qntk.engines.traits import traits_of

AS_WRITTEN = Target(runs_as_written, defers=False)


def offer_simulated_shots(source: Source, context: RunContext, reason: str) -> Candidate | str:
    """Offer shots from the simulator's probabilities, in place of those of ``default.mixed``."""
    options = context.options
    if (
        options.engine == "auto"
        and (source.shots or options.mitigation)
        and traits_of(source.device).family == "mixed"
    ):
        return on_sampler("compiled", WRITTEN_NOISE, SimulatedSampler(source.device), context)
    return reason


def offer_device(
    source: Source, context: RunContext, reason: str, execute: Execute | None = None, order: int = 0
) -> Candidate:
    """Offer tapes for any device. They go to `execute` if given, always for at least `order` derivatives."""
    execute = execute or device_executor(source, context)

    def backend(circuits: Sequence[ShiftedCircuit]) -> Backend:
        if context.options.mitigation or any(circuit.shots for circuit in circuits):
            return SampledBackend(circuits, DeviceSampler(source.device, execute), context)
        return ExactBackend(circuits, source.device, execute)

    growth = traits_of(source.device).amplitudes_per_wire
    build = functools.partial(ShiftEngine, backend=backend, order=order, growth=growth)
    return Candidate("device", reason, build, AS_WRITTEN, uses_shifts=True)


def on_sampler(
    name: str, reason: str, sampler: Sampler, context: RunContext, noisy_target: Target | None = None
) -> Candidate:
    """Return shifts on a `sampler`. A `noisy_target` keeps the gates whose rules hold under its noise."""
    backend = functools.partial(SampledBackend, sampler=sampler, context=context)
    build = functools.partial(ShiftEngine, backend=backend, defers=noisy_target is not None)
    return Candidate(name, reason, build, noisy_target or AS_WRITTEN, uses_shifts=True)
