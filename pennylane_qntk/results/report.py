"""What the kernel at the starting weights says about training."""

import dataclasses
import math
from typing import Any

import numpy as np

from pennylane_qntk.results.table import as_html, as_text
from pennylane_qntk.support.arrays import Array

_LISTED_WEIGHTS = 8


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """The result of `diagnose`: plain numbers, strings and NumPy arrays. Rates and losses follow `loss`.

    Everything from `hessian_learning_rate` on needs targets, and is None without them.

    Attributes:
        n_outputs: ``M``, the number of real outputs. A complex one counts twice.
        n_weights: ``P``.
        loss: The convention, ``"sum"`` or ``"mean"``.
        eigenvalues: The kernel's non-zero eigenvalues, descending.
        rank: Their number.
        effective_rank: The exponential of their entropy: how many matter.
        condition_number: The largest over the smallest. Infinite at rank 0.
        noise_level: With shots, the eigenvalue that noise alone can reach; smaller ones are cut. Else 0.
        idle_weights: Flat indices of the weights that move no output at the start.
        redundant_weights: Further weights which can all be held fixed without lowering the rank.
        max_learning_rate: The stability limit of the frozen kernel. Real training can fail below it.
        fastest_learning_rate: The rate at which the frozen kernel's worst mode converges fastest.
        hessian_learning_rate: The stability limit of the loss Hessian at the start.
        recommended_learning_rate: The rate to train with. None at rank 0.
        learning_rate: The rate that step counts refer to: the one given, or else the recommended one.
        initial_loss: The loss at the start.
        loss_floor: The lowest loss of the frozen kernel. Training that is not lazy can end on either side.
        target_loss: The one given, or else the loss nine tenths of the way to the floor.
        steps_to_target: The frozen forecast's steps to it, or infinity. Trust it if `verdict` is lazy.
        reliable_steps: The last step at which the frozen outputs are within 10% of how far they have moved.
        verdict: ``"lazy"``, ``"not lazy"``, or ``"stationary"`` if the gradient is zero.
        alignment: ``y K y / (|K| |y|^2)``, with the Frobenius norm and without centring.
        label_shares: The fraction of ``|y|^2`` in each mode.
        residual_shares: The same for the starting residual, which is what training has to remove.
        probed_outputs: On how many of the outputs `verdict` and `reliable_steps` rest.
    """

    n_outputs: int
    n_weights: int
    loss: str
    eigenvalues: Array
    rank: int
    effective_rank: float
    condition_number: float
    noise_level: float
    idle_weights: Array
    redundant_weights: Array
    max_learning_rate: float
    fastest_learning_rate: float
    hessian_learning_rate: float | None = None
    recommended_learning_rate: float | None = None
    learning_rate: float | None = None
    initial_loss: float | None = None
    loss_floor: float | None = None
    target_loss: float | None = None
    steps_to_target: float | None = None
    reliable_steps: float | None = None
    verdict: str | None = None
    alignment: float | None = None
    label_shares: Array | None = None
    residual_shares: Array | None = None
    probed_outputs: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return every field by name, with copies of the arrays. ``Report(**fields)`` restores the report."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return as_text(*self._table())

    def _repr_html_(self) -> str:
        return as_html(*self._table())

    def _table(self) -> tuple[str, list[tuple[str, str]], str]:
        title = f"Report on {self.n_outputs} outputs and {self.n_weights} weights, loss={self.loss!r}"
        return title, self._kernel_rows() + self._training_rows(), self._conclusion()

    def _kernel_rows(self) -> list[tuple[str, str]]:
        limit, fastest = self.max_learning_rate, self.fastest_learning_rate
        rows = [("rank", f"{self.rank}, effectively {self.effective_rank:.1f}")]
        if self.rank:
            span = f"{self.eigenvalues[0]:.3g} to {self.eigenvalues[-1]:.3g}"
            rows.append(("eigenvalues", f"{span}, condition number {self.condition_number:.3g}"))
        if self.noise_level:
            rows.append(("shot noise", f"hides eigenvalues below {self.noise_level:.3g}"))
        return [
            *rows,
            ("idle weights", _listed(self.idle_weights)),
            ("redundant weights", _listed(self.redundant_weights)),
            ("frozen kernel", f"stable below rate {limit:.3g}, fastest at {fastest:.3g}"),
        ]

    def _training_rows(self) -> list[tuple[str, str]]:
        if self.label_shares is None:
            return []
        rate, steps = self.recommended_learning_rate, self.steps_to_target
        when = "never" if steps else "from the start"
        if steps and steps < math.inf:
            when = f"at step {steps:.6g} with rate {self.learning_rate:.3g}"
        rows = [
            ("loss Hessian", f"stable below rate {self.hessian_learning_rate:.3g}"),
            ("recommended rate", "none" if rate is None else f"{rate:.3g}"),
            ("labels", f"alignment {self.alignment:.3f}, {np.sum(self.label_shares):.0%} within the modes"),
            ("loss", f"{self.initial_loss:.4g}, frozen floor {self.loss_floor:.4g}"),
            ("frozen forecast", f"loss {self.target_loss:.4g} {when}"),
        ]
        if self.probed_outputs != self.n_outputs:
            rows.append(("verdict", f"estimated from {self.probed_outputs} outputs"))
        return rows

    def _conclusion(self) -> str:
        if self.verdict is None:
            return "Pass y= for a recommended rate, a step count and a verdict."
        if self.verdict == "stationary":
            return "Stationary: no gradient is detectable at these weights."
        span = "throughout" if self.reliable_steps == math.inf else f"up to step {self.reliable_steps:.6g}"
        if self.verdict == "lazy":
            return f"Lazy: the frozen forecast holds {span}."
        holds = f"hold {span}" if self.reliable_steps else "fail from the first step"
        return f"Not lazy: the frozen outputs {holds}. Do not rely on the step count or the floor."


def _listed(indices: Array) -> str:
    if not len(indices):
        return "none"
    shown = ", ".join(map(str, indices[:_LISTED_WEIGHTS]))
    return f"{len(indices)}, at [{shown}{', ...' * (len(indices) > _LISTED_WEIGHTS)}]"
