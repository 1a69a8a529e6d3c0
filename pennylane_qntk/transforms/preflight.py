"""Checks of what a verb would otherwise first use after its circuits have run, and been paid for."""

from typing import Any

import numpy as np

from pennylane_qntk.arrays import Array
from pennylane_qntk.results.losses import objective_of
from pennylane_qntk.theory import Spectrum
from pennylane_qntk.transforms.problem import Problem


def check_rank_tolerance(rank_tolerance: float | None) -> None:
    if rank_tolerance is not None:
        Spectrum.of_jacobian([[1.0]], rank_tolerance=rank_tolerance)


def try_loss(problem: Problem, loss: Any, library: str, targets: Array | None, order: int) -> None:
    """Refuse a loss of the user's own if its derivatives up to `order` fail on the model's shape."""
    layout = problem.layout(problem.data)
    if not callable(loss) or (problem.engine == "compiled" and problem.model.is_exact):
        return
    outputs = layout.stand_in()
    with np.errstate(all="ignore"):
        try:
            objective = objective_of(loss, library, targets, layout, lambda: outputs)
        except ValueError as error:
            if error.__cause__ is None:  # it ran, but is not finite at the stand-ins, which it need not be
                return
            raise
        if order > 1:
            objective.curvature(outputs, outputs[:, None])
