"""Several ansatzes on one task, ranked."""

import dataclasses
import math
from typing import Any

from pennylane_qntk.results.table import as_html, as_text
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.theory import Estimate

# Two means count as different when they are this many standard errors apart.
_SEPARATION = 2


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """One ansatz. Each `Estimate` is a mean over initialisations, with its standard error.

    Attributes:
        name: Its key in the dict given to `compare`.
        loss: The forecast of the training loss at the last step, which sets the ranking.
        curve: The same at each of `Comparison.steps`.
        alignment: As in `Report`, at the start.
        effective_rank: Likewise.
        learning_rate: The smallest rate recommended for any of the initialisations. None at rank 0.
        n_weights: The number of weights.
        qubits: The most qubits that are run at once.
        circuits: The circuit runs for one Jacobian on the ansatz's own engine, as in `Plan`.
        shots: Their shots, or 0 if they are exact.
    """

    name: str
    loss: Estimate
    curve: Estimate = dataclasses.field(repr=False)
    alignment: Estimate
    effective_rank: Estimate
    learning_rate: float | None
    n_weights: int
    qubits: int
    circuits: int
    shots: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison:
    """The result of `compare`. ``comparison[name]`` is one `Candidate`.

    Attributes:
        candidates: Best first.
        steps: The steps of each candidate's curve. The last is the one that was asked for.
        warmup: How many steps were real. The rest are forecast.
        draws: The number of initialisations of each.
    """

    candidates: tuple[Candidate, ...]
    steps: Array
    warmup: int
    draws: int

    @property
    def ranking(self) -> list[str]:
        """The names, best first."""
        return [candidate.name for candidate in self.candidates]

    @property
    def contenders(self) -> list[str]:
        """The best, and those within two standard errors of it."""
        best = self.candidates[0].loss
        return [
            other.name
            for other in self.candidates
            if other.loss.value - best.value <= _SEPARATION * math.hypot(best.error, other.loss.error)
        ]

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return a row of plain numbers for each name, best first. Errors go in columns ending ``_error``."""
        return {candidate.name: _flat(candidate) for candidate in self.candidates}

    def __getitem__(self, name: str) -> Candidate:
        if name not in self.ranking:
            raise KeyError(f"No ansatz is called {name!r}. Take one of {self.ranking}.")
        return self.candidates[self.ranking.index(name)]

    def __repr__(self) -> str:
        return as_text(*self._table())

    def _repr_html_(self) -> str:
        return as_html(*self._table(), has_header=True)

    def _table(self) -> tuple[str, list[list[str]], str]:
        rows = [
            ["ansatz", "loss", "alignment", "eff. rank", "rate", "weights", "qubits", "circuits", "shots"]
        ]
        for each in self.candidates:
            estimates = [f"{v:.3g} +- {e:.2g}" for v, e in (each.loss, each.alignment)]
            rate = "none" if each.learning_rate is None else f"{each.learning_rate:.3g}"
            costs = [f"{count:,}" for count in (each.n_weights, each.qubits, each.circuits, each.shots)]
            rows.append([each.name, *estimates, f"{each.effective_rank.value:.1f}", rate, *costs])
        if not any(each.shots for each in self.candidates):
            rows = [row[:-1] for row in rows]
        title = (
            f"Forecast for step {self.steps[-1]} from step {self.warmup}, over {self.draws} initialisations"
        )
        tied = self.contenders
        return title, rows, f"Too close to call: {', '.join(tied)}." if len(tied) > 1 else ""


def _flat(candidate: Candidate) -> dict[str, Any]:
    row = {}
    for name, value in vars(candidate).items():
        if name in ("name", "curve"):
            continue
        if isinstance(value, Estimate):
            row[name], row[f"{name}_error"] = value
        else:
            row[name] = value
    return row
