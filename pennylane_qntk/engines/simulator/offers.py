"""When the simulator gives a device's own numbers, and so stands in for it."""

from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.engine import Engine, EngineCandidate
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.simulator.cpu.engine import SimulatorEngine
from pennylane_qntk.engines.simulator.lowering import is_native, is_native_or_channel
from pennylane_qntk.engines.traits import traits_of

DEVICE_REQUESTED = 'engine="device" was requested'
WRITTEN_NOISE = "default.mixed has only the noise that is written in the circuit"
PURE_TARGET, NOISY_TARGET = Target(is_native, defers=True), Target(is_native_or_channel, defers=True)


def offer_simulator(source: Source, context: RunContext, reason: str) -> EngineCandidate | str:
    """Offer adjoint derivatives for PennyLane's local simulators without shots."""
    family, options = traits_of(source.device).family, context.options
    if options.engine == "device":
        return reason or DEVICE_REQUESTED
    if source.shots:
        return reason or "the circuit has shots"
    if family == "mixed" and not options.mitigation:  # readout is calibrated on a sampler
        return simulator(WRITTEN_NOISE, NOISY_TARGET)
    if family == "ideal":
        return simulator(f"{source.device.name} is an ideal simulator")
    return reason or f"{source.device.name} is not one of PennyLane's ideal local simulators"


def simulator(reason: str, target: Target = PURE_TARGET) -> EngineCandidate:
    """Return the simulator as a candidate. With `NOISY_TARGET` it takes channels too."""
    return EngineCandidate("compiled", reason, _engine_of, target, gives_states=True)


def _engine_of(program: Program) -> Engine:
    if any(circuit.shots for circuit in program.circuits):
        raise Unsupported("a transform gives the circuit shots")
    if SimulatorEngine not in program.engines:
        program.engines[SimulatorEngine] = SimulatorEngine(program)
    return program.engines[SimulatorEngine]
