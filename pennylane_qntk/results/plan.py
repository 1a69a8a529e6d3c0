"""What a call will cost, found without running a circuit."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pennylane_qntk.circuits.reader import METHODS
from pennylane_qntk.engines.task import Cost
from pennylane_qntk.models.model import Workload
from pennylane_qntk.results.table import as_html
from pennylane_qntk.support.checks import positive_number
from pennylane_qntk.support.fallbacks import Fallback
from pennylane_qntk.support.memory import readable


@dataclass(frozen=True)
class Plan:
    """How the Jacobian, or the fidelity kernel, of one call will be computed.

    Attributes:
        engine: ``"compiled"``, ``"device"`` or ``"qiskit"``; for a module without circuits, ``"torch"``.
        reason: Why that engine was chosen.
        tracing: ``"traced"`` if a reading of the circuit serves many samples, else the slower method used.
        traces: How many readings the batch needs: one for each branch that its samples take.
        shape: The Jacobian's shape, ``(M, P)``, or the fidelity kernel's.
        qubits: The most qubits that are simulated or run at once.
        circuits: The circuit runs, counting every sample, shift and calibration.
        shots: The shots of all those runs together, or 0 if they are exact.
        jobs: The batches sent to the device, or 0 on the compiled engine.
        memory: The bytes needed for the result and for working space.
        fallbacks: For each faster path that was not taken, the reason and the line of your code.
        dimension: For a fidelity kernel, two to the number of wires on which any of the samples acts.
        shots_per_entry: For a fidelity kernel, the shots behind each entry, or None if it is exact.
    """

    engine: str
    reason: str
    tracing: str
    traces: int
    shape: tuple[int, int]
    qubits: int
    circuits: int
    shots: int
    jobs: int
    memory: int
    fallbacks: tuple[str, ...] = ()
    dimension: int | None = None
    shots_per_entry: int | None = None
    _one_shot_error: Callable[[], float] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        workloads: Sequence[Workload],
        cost: Cost,
        shape: tuple[int, int],
        memory: int,
        fallbacks: Iterable[Fallback] = (),
        **more: Any,
    ) -> "Plan":
        """Describe `workloads` of this `cost`, whose result has this `shape` and takes `memory` bytes."""
        readings = [workload.readings for workload in workloads]
        candidates = [each.selection.candidate for each in readings]
        slowest = max(candidates, key=lambda candidate: candidate.name != "compiled", default=None)
        reasons = map(str, itertools.chain(fallbacks, *(each.fallbacks for each in readings)))
        return cls(
            engine=slowest.name if slowest else "torch",
            reason=slowest.reason if slowest else "the module has no quantum layers",
            tracing=METHODS[max(each.method for each in readings)] if readings else "none",
            traces=len({engine for workload in workloads for engine, _ in workload.shares()}),
            shape=shape,
            qubits=cost.qubits,
            circuits=cost.circuits + cost.calibration_circuits,
            shots=cost.shots + cost.calibration_shots,
            jobs=cost.jobs,
            memory=memory + cost.memory,
            fallbacks=tuple(dict.fromkeys(reasons)),
            **more,
        )

    def shots_for(self, precision: float) -> int:
        """Return the shots for each circuit that give each Jacobian entry this standard error, or less.

        It assumes that all bit strings are equally likely, which is the worst case for a Pauli word. A kernel
        entry then errs by at most ``2 * precision * sqrt(max(diag K))``. Readout mitigation widens both.
        """
        precision = positive_number(precision, "precision")
        if self._one_shot_error is None:
            raise ValueError(
                "shots_for takes the plan of a QNode, not of a module or a fidelity kernel. Plan the layers' "
                "QNodes, or use pq.kernels.required_shots."
            )
        return max(2, math.ceil((self._one_shot_error() / precision) ** 2))

    def __repr__(self) -> str:
        return "\n".join(["Plan", *(f"  {name:<9}{text}" for name, text in self._rows())])

    def _repr_html_(self) -> str:
        return as_html("Plan", self._rows())

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("engine", f"{self.engine} ({self.reason})"),
            ("tracing", f"{self.tracing}, {self.traces} reading{'s' * (self.traces != 1)}"),
            ("kernel" if self.dimension else "jacobian", f"{self.shape[0]} x {self.shape[1]}"),
            *((name, f"{getattr(self, name):,}") for name in ("qubits", "circuits", "shots", "jobs")),
            ("memory", readable(self.memory)),
            *(("fallback", text) for text in self.fallbacks),
        ]
