"""When derivatives come from parameter shifts, and on which source of outcomes."""

import functools

from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.engine import Engine, EngineCandidate
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.on_device import DeviceSampler, ExactShiftEngine, Execute, device_executor
from pennylane_qntk.engines.shifts.rules import runs_as_written
from pennylane_qntk.engines.shifts.sampler import Sampler
from pennylane_qntk.engines.shifts.sampling import SampledShiftEngine
from pennylane_qntk.engines.shifts.simulated_shots import SimulatedSampler
from pennylane_qntk.engines.simulator.offers import WRITTEN_NOISE
from pennylane_qntk.engines.traits import traits_of

AS_WRITTEN = Target(runs_as_written, defers=False)


def offer_simulated_shots(source: Source, context: RunContext, reason: str) -> EngineCandidate | str:
    """Offer shots from the simulator's probabilities, in place of those of ``default.mixed``."""
    options, family = context.options, traits_of(source.device).family
    if options.engine == "auto" and (source.shots or options.mitigation) and family == "mixed":
        return on_sampler("compiled", WRITTEN_NOISE, SimulatedSampler(source.device), context)
    return reason


def offer_device(
    source: Source, context: RunContext, reason: str, execute: Execute | None = None, order: int = 0
) -> EngineCandidate:
    """Offer tapes for any device. They go to `execute` if given, always for at least `order` derivatives."""
    execute = execute or device_executor(source, context)
    growth = traits_of(source.device).amplitudes_per_wire

    def build(program: Program) -> Engine:
        if context.options.mitigation or any(circuit.shots for circuit in program.circuits):
            sampler = DeviceSampler(source.device, execute, context.options.memory_limit())
            return SampledShiftEngine(program, sampler, context, order, growth)
        return ExactShiftEngine(program, source.device, execute, order, growth)

    return EngineCandidate("device", reason, build, AS_WRITTEN, uses_shifts=True)


def on_sampler(
    name: str, reason: str, sampler: Sampler, context: RunContext, noisy_target: Target | None = None
) -> EngineCandidate:
    """Return shifts on a `sampler`. A `noisy_target` keeps the gates whose rules hold under its noise."""
    defers = noisy_target is not None
    build = functools.partial(SampledShiftEngine, sampler=sampler, context=context, defers=defers)
    return EngineCandidate(name, reason, build, noisy_target or AS_WRITTEN, uses_shifts=True)
