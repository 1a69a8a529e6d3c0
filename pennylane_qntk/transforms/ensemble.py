"""A model over its initialisations."""

import functools
import sys
from typing import Any, Unpack

import numpy as np

from pennylane_qntk.engines.options import SeedlessKeywords
from pennylane_qntk.models.initialisation import Init, check_init, draw_weights, new_seed
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.transforming import OfArguments, Subject, transform, verb
from pennylane_qntk.results.ensemble import Ensemble
from pennylane_qntk.support.arrays import library_of
from pennylane_qntk.support.checks import checked_seed, whole_number
from pennylane_qntk.theory import Preactivations
from pennylane_qntk.theory.ensembles.width import FEWEST_DRAWS


@verb
def ensemble(
    model: Subject | None = None,
    /,
    *,
    draws: int = 1000,
    init: Init = None,
    seed: Any = None,
    **options: Unpack[SeedlessKeywords],
) -> OfArguments[Ensemble]:
    """Transform a QNode or a module into its `Ensemble` over random initialisations.

    The result takes the model's own arguments. Weights that train give only their shapes and are not
    changed; all others keep their values.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        draws: The number of initialisations. Errors fall as its square root.
        init: ``init(rng, shape)`` returns all draws of one array of weights: `shape` starts with `draws`,
            and `rng` is a NumPy generator. A dict gives such functions by the name of an argument, parameter
            or submodule. By default, the weights of a QNode or a quantum layer are uniform in ``[0, 2 pi)``,
            and other layers use their ``reset_parameters``.
        seed: A whole number, or a NumPy or torch generator. It fixes the draws and the shots. By default, a
            module uses torch's global generator.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def circuit(x, weights):
    ...     qp.RY(x + weights[0], 0)
    ...     return qp.expval(qp.Z(0))
    >>> kernel = pq.ensemble(circuit, draws=100_000, seed=0)([0, np.pi], np.zeros(1)).kernel()
    >>> kernel.mean.value.round(2)
    array([[ 0.5, -0.5],
           [-0.5,  0.5]])
    """
    draws = whole_number(draws, "draws", minimum=FEWEST_DRAWS)
    check_init(init)
    if model is None:
        return lambda model: ensemble(model, draws=draws, init=init, seed=seed, **options)  # type: ignore[return-value]
    subject = model
    if library_of(subject) == "torch" and type(subject) is sys.modules["torch"].nn.ModuleList:
        subject = sys.modules["torch"].nn.Sequential(*subject)  # type: ignore[misc]
    seed = checked_seed(seed)

    def compute(model: Model) -> Ensemble:
        draws_seed, data = (seed is None and model.default_seed()) or new_seed(seed), model.data.copy()

        def preactivations() -> Preactivations:
            from pennylane_qntk.nn.last_layer import LastLayerDraws

            if init is not None:
                raise ValueError("preactivations follows the layers' own distributions. Leave init= out.")
            inputs = np.stack([data.sample(row) for row in data.rows])
            return LastLayerDraws(subject, inputs, draws, draws_seed).preactivations()

        model.data = data
        draw = functools.partial(draw_weights, model, init, draws, draws_seed)
        return Ensemble(model, draws, draw, preactivations)

    return transform(subject, compute, {**options, "seed": seed})
