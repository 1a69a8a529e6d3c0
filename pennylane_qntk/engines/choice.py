"""Picks the engine for a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from pennylane_qntk.circuits.errors import Unsupported
from pennylane_qntk.circuits.program import Program
from pennylane_qntk.circuits.sample import Target
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.compiled import engine as compiled
from pennylane_qntk.engines.device import engine as device
from pennylane_qntk.engines.device.shifted import ShiftedCircuit
from pennylane_qntk.engines.device.tapes import (
    DeviceSampler,
    ExactBackend,
    Execute,
    amplitudes_per_wire,
    device_executor,
)
from pennylane_qntk.engines.evaluation import Evaluator
from pennylane_qntk.engines.sampling.backend import SampledBackend
from pennylane_qntk.engines.sampling.local import SimulatedSampler
from pennylane_qntk.engines.sampling.sampler import Sampler
from pennylane_qntk.engines.session import Session
from pennylane_qntk.engines.traits import Family, traits_of, without_facade


class Choice(NamedTuple):
    """`fallback` gives the next choice, from the reason why this one raised `Unsupported`."""

    name: str
    reason: str
    target: Target
    evaluator: Callable[[Program], Evaluator]
    session: Session
    fallback: "Callable[[str], Choice] | None" = None

    @property
    def uses_shifts(self) -> bool:
        return self.evaluator is not compiled_evaluator


def choose(source: Source, session: Session) -> Choice:
    family, options = traits_of(source.device).family, session.options

    def fallback(reason: str) -> Choice:
        return on_device(source, reason, session)

    if choice := _on_qiskit(source, family, session, fallback):
        return choice
    if options.engine == "device":
        return fallback('engine="device" was requested')
    if family == "mixed":
        reason = "default.mixed has only the noise that is written in the circuit"
        if source.shots or options.mitigation:
            return by_sampler("compiled", reason, SimulatedSampler(source.device), session, fallback)
        return Choice("compiled", reason, compiled.NOISY_TARGET, compiled_evaluator, session, fallback)
    if source.shots:
        return fallback("the circuit has shots")
    if family != "ideal":
        return fallback(f"{source.device.name} is not one of PennyLane's ideal local simulators")
    return Choice(
        "compiled",
        f"{source.device.name} is an ideal simulator",
        compiled.TARGET,
        compiled_evaluator,
        session,
        fallback,
    )


def give_up(reason: str) -> NoReturn:
    """A `Choice.fallback` for a caller that has its own way on."""
    raise Unsupported(reason)


def on_device(
    source: Source, reason: str, session: Session, execute: Execute | None = None, order: int = 0
) -> Choice:
    """Run tapes through `execute` (by default on the device), always for at least `order` derivatives."""
    execute = execute or device_executor(source, session)

    def backend(circuits: Sequence[ShiftedCircuit]) -> Any:
        if session.options.mitigation or any(circuit.shots for circuit in circuits):
            return SampledBackend(circuits, DeviceSampler(source.device, execute), session)
        return ExactBackend(circuits, source.device, execute)

    return Choice(
        "device",
        reason,
        device.TARGET,
        lambda p: Evaluator(p, device.ShiftEngine(p, backend, order, amplitudes_per_wire(source.device))),
        session,
    )


def by_sampler(
    name: str,
    reason: str,
    sampler: Sampler,
    session: Session,
    fallback: Callable[[str], Choice] | None = None,
    noisy_target: Target | None = None,
) -> Choice:
    """Shift gates and sample. A `noisy_target` keeps only the gates whose rules hold under its noise."""

    def backend(circuits: Sequence[ShiftedCircuit]) -> SampledBackend:
        return SampledBackend(circuits, sampler, session)

    def evaluator(program: Program) -> Evaluator:
        return Evaluator(program, device.ShiftEngine(program, backend, defers=noisy_target is not None))

    return Choice(name, reason, noisy_target or device.TARGET, evaluator, session, fallback)


def _on_qiskit(
    source: Source, family: Family, session: Session, fallback: Callable[[str], Choice]
) -> Choice | None:
    """Return None for any other device, without importing Qiskit."""
    if family == "qiskit.remote":
        from pennylane_qntk.engines.qiskit.runtime import RuntimeSampler

        reason = "qiskit.remote takes one parametrised circuit for all samples and shifts"
        choice = by_sampler("qiskit", reason, RuntimeSampler(source, session), session, fallback)
        return choice._replace(target=choice.target._replace(always_samples=True))
    if family not in ("qiskit.aer", "qntk.noisy"):
        return None
    from pennylane_qntk.engines.qiskit import aer

    inner, is_calibrated = without_facade(source.device), session.options.mitigation is not None
    if family == "qiskit.aer":
        setup, target = aer.plugin_setup(inner, source.folds, is_calibrated), None
    else:
        setup, target = inner.aer_setup(is_calibrated), aer.NOISY_TARGET
    if setup is None:
        return None

    def on_aer(reason: str) -> Choice:
        return by_sampler("qiskit", reason, aer.AerSampler(setup), session, fallback, target)

    if session.options.engine == "device":
        return on_aer('engine="device" was requested')
    reason = "the transpiled circuit and its Aer noise are simulated exactly"
    return by_sampler("compiled", reason, aer.CompiledAerSampler(setup), session, on_aer, target)


def compiled_evaluator(program: Program) -> Evaluator:
    if any(circuit.shots for circuit in program.circuits):
        raise Unsupported("a transform gives the circuit shots")
    if "compiled" not in program.engines:
        program.engines["compiled"] = Evaluator(program, compiled.CompiledEngine(program))
    return program.engines["compiled"]
