"""A PennyLane device that sends what it can to the compiled engine, and the rest to ``default.qubit``."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pennylane as qp
from pennylane.devices import DefaultQubit, ExecutionConfig
from pennylane.devices.modifiers import simulator_tracking, single_tape_support

from pennylane_qntk.circuits.parameters import varies
from pennylane_qntk.plugin.execution import Declined, holds_sparse, run_compiled
from pennylane_qntk.plugin.tape_derivatives import Linearised
from pennylane_qntk.support.fallbacks import fall_back, user_line

_ENGINE_METHODS = ("best", "adjoint", "device")
# Gates times amplitudes: about a tenth of a second on ``default.qubit``.
_MUCH_WORK = 1 << 24

# Without its tracking, which would count these tapes twice.
_simulate = inspect.unwrap(DefaultQubit.execute)


@simulator_tracking
@single_tape_support
class QntkQubit(DefaultQubit):
    """``qp.device("qntk.qubit")``: the results of ``default.qubit``, from the compiled engine.

    Args:
        wires: The number of wires or their labels. By default, whichever the circuit uses.
        shots: As for ``default.qubit``. Prefer ``qp.set_shots``.
        seed: Seeds the sampling, as for ``default.qubit``.

    >>> import pennylane as qp
    >>> @qp.qnode(qp.device("qntk.qubit"))
    ... def circuit(angle):
    ...     qp.RX(angle, 0)
    ...     return qp.expval(qp.Z(0))
    >>> print(f"{qp.grad(circuit)(qp.numpy.array(0.5)):.4f}")
    -0.4794
    """

    name = "qntk.qubit"
    # The option "compiled" marks a backpropagation in which the engine is one of the operations.
    _device_options = (*DefaultQubit._device_options, "compiled")
    _compiled = False
    _applied_modifiers: list[Any] = []  # noqa: RUF012  (the decorators would append to the parent's)

    def __init__(self, wires: Any = None, shots: Any = None, seed: Any = "global") -> None:
        super().__init__(wires=wires, shots=shots, seed=seed)

    def supports_derivatives(self, execution_config: Any = None, circuit: Any = None) -> bool:
        if execution_config is None:
            return True
        if execution_config.gradient_method in _ENGINE_METHODS or _uses_engine(execution_config):
            return circuit is None or not circuit.shots
        return super().supports_derivatives(execution_config, circuit)

    def setup_execution_config(self, config: Any = None, circuit: Any = None) -> Any:
        config = config or ExecutionConfig()
        if config.gradient_method in _ENGINE_METHODS:
            compiled = config.derivative_order <= 2 and not qp.capture.enabled()
            options = {**config.device_options, "compiled": compiled}
            config = replace(config, gradient_method="backprop", device_options=options)
        return super().setup_execution_config(config, circuit)

    def preprocess_transforms(self, execution_config: Any = None) -> Any:
        # Decomposing templates at every call would cost more than running them. `_run` does it on refusal.
        if execution_config is not None and _uses_engine(execution_config):
            return qp.CompilePipeline()
        return super().preprocess_transforms(execution_config)

    def execute(self, circuits: Sequence[Any], execution_config: Any = None) -> tuple[Any, ...]:
        config = execution_config or ExecutionConfig()
        return self._run(circuits, config, preprocessed=not _uses_engine(config))

    def compute_derivatives(self, circuits: Any, execution_config: Any = None) -> Any:
        return self._differentiate(Linearised.jacobian, circuits)[1]

    def compute_jvp(self, circuits: Any, tangents: Any, execution_config: Any = None) -> Any:
        return self._differentiate(Linearised.jvp, circuits, tangents)[1]

    def compute_vjp(self, circuits: Any, cotangents: Any, execution_config: Any = None) -> Any:
        return self._differentiate(Linearised.vjp, circuits, cotangents)[1]

    def execute_and_compute_derivatives(self, circuits: Any, execution_config: Any = None) -> Any:
        return self._differentiate(Linearised.jacobian, circuits)

    def execute_and_compute_jvp(self, circuits: Any, tangents: Any, execution_config: Any = None) -> Any:
        return self._differentiate(Linearised.jvp, circuits, tangents)

    def execute_and_compute_vjp(self, circuits: Any, cotangents: Any, execution_config: Any = None) -> Any:
        return self._differentiate(Linearised.vjp, circuits, cotangents)

    def _differentiate(self, derivative: Any, tapes: Sequence[Any], *vectors: Any) -> tuple[Any, Any]:
        """Return the result of each tape, and its `derivative`, a method of `Linearised`."""
        asked = ExecutionConfig(gradient_method="device", interface=qp.math.Interface.AUTOGRAD)
        config = self.setup_execution_config(asked)
        linearised = [Linearised(tape, lambda bound: self._run([bound], config, False)[0]) for tape in tapes]
        return tuple(each.result for each in linearised), tuple(map(derivative, linearised, *vectors))

    def _run(self, tapes: Sequence[Any], config: Any, preprocessed: bool) -> tuple[Any, ...]:
        """Run `tapes` on the engine. Those that it declines are decomposed, and then left to PennyLane."""
        results = [Declined("snapshots need PennyLane's state")] * len(tapes)
        if self._debugger is None:
            results = run_compiled(tapes, self, _uses_engine(config))
        refused = [tape for tape, result in zip(tapes, results, strict=True) if type(result) is Declined]
        if not refused:
            return tuple(results)
        if preprocessed:
            if _uses_engine(config):
                _refuse_lost_derivatives(refused)
            _report(refused, next(result for result in results if type(result) is Declined))
            others = iter(_simulate(self, refused, config))
        else:
            simpler, combine = super().preprocess_transforms(config)(refused)
            others = iter(combine(self._run(simpler, config, preprocessed=True)))
        return tuple(next(others) if type(result) is Declined else result for result in results)


def _report(tapes: Sequence[Any], declined: Declined) -> None:
    """Record that ``default.qubit`` takes over, and warn if the engine would have saved much time."""
    fallback = fall_back("run by default.qubit", declined.reason, user_line())
    work = sum(len(tape.operations) * (tape.batch_size or 1) * 2 ** len(tape.wires) for tape in tapes)
    if work >= _MUCH_WORK and not any(tape.shots for tape in tapes):
        fallback.warn("That makes the call much slower.")


def _refuse_lost_derivatives(tapes: Sequence[Any]) -> None:
    """Refuse to differentiate a sparse observable, for which ``default.qubit`` would give zeros."""
    for tape in tapes:
        if any(holds_sparse(m.obs) for m in tape.measurements) and varies(tape.operations):
            raise ValueError(
                "The simulator does not take this circuit, and backpropagation cannot pass its "
                'SparseHamiltonian. Use a sum of Pauli words, or diff_method="parameter-shift".'
            )


def _uses_engine(config: Any) -> bool:
    return config.device_options.get("compiled", False)
