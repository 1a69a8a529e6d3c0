"""When a circuit runs on Aer, on a Runtime backend, or on the simulator with Aer's noise.

Qiskit is imported only for one of its devices.
"""

from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.engine import EngineCandidate
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.offers import AS_WRITTEN, on_sampler
from pennylane_qntk.engines.simulator.offers import DEVICE_REQUESTED
from pennylane_qntk.engines.traits import traits_of, without_facade


def offer_runtime(source: Source, context: RunContext, reason: str) -> EngineCandidate | str:
    """Offer Runtime's Sampler for ``qiskit.remote``."""
    if traits_of(source.device).family != "qiskit.remote":
        return reason
    from pennylane_qntk.engines.qiskit.runtime import RuntimeSampler

    reason = "qiskit.remote takes one parametrised circuit for all samples and shifts"
    candidate = on_sampler("qiskit", reason, RuntimeSampler(source, context), context)
    return candidate._replace(target=AS_WRITTEN._replace(always_samples=True))


def offer_aer_on_simulator(source: Source, context: RunContext, reason: str) -> EngineCandidate | str:
    """Offer the simulator for the transpiled circuit and its Aer noise."""
    if context.options.engine == "device":
        return reason or DEVICE_REQUESTED
    return offer_aer(source, context, reason, on_simulator=True)


def offer_aer(
    source: Source, context: RunContext, reason: str, on_simulator: bool = False
) -> EngineCandidate | str:
    """Offer Aer itself for ``qiskit.aer`` and for `noisy_device`."""
    family = traits_of(source.device).family
    if family not in ("qiskit.aer", "qntk.noisy"):
        return reason
    from pennylane_qntk.engines.qiskit import aer

    device, is_calibrated = without_facade(source.device), context.options.mitigation is not None
    if family == "qiskit.aer":
        setup, target = aer.plugin_setup(device, source.folds, is_calibrated), None
    else:
        setup, target = device.aer_setup(is_calibrated), aer.NOISY_TARGET
    if setup is None:
        return reason
    if on_simulator:
        reason = "the transpiled circuit and its Aer noise are simulated exactly"
        return on_sampler("compiled", reason, aer.CompiledAerSampler(setup), context, target)
    return on_sampler("qiskit", reason, aer.AerSampler(setup), context, target)
