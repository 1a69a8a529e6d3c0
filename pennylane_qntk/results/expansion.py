"""A model's Taylor expansion in its weights, as a function that any optimiser can differentiate."""

import contextlib
import importlib
import sys
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np

from pennylane_qntk.inputs.weights import Block
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array, device_for_doubles, library_of


class Terms(NamedTuple):
    """The coefficients of an expansion, shapes ``(M,)``, ``(M, P)`` and ``(P, M, P)``."""

    outputs: Any
    jacobian: Any
    hessians: Any


class Expansion:
    """``z + J a``, plus ``H[a, a] / 2`` at second order, where ``a`` is the change of the weights.

    Call it with weights in the form of `weights`, or as one flat vector. No circuit runs. The result is in
    the library of the argument, and torch, JAX and ``qp.grad`` can differentiate it. JAX flattens a dict
    by its sorted keys, so with JAX a flat vector is refused where that is not the order of the columns.

    Attributes:
        order: 1 for the linearised model, 2 for the quadratic one.
    """

    def __init__(self, start: Array, train: Terms, test: Terms | None, view: View) -> None:
        self.order = 1 if train.hessians is None else 2
        self._start, self._train, self._test, self._view = start, train, test, view

    @property
    def weights(self) -> Any:
        """A copy of the starting weights in the form they were given: for a module, a dict by name."""
        return self._view.weights(self._start.copy())

    def __call__(self, *weights: Any) -> Any:
        """Return the outputs on the training data, shape ``(N,)`` or ``(N, d)``."""
        return self._outputs(self._train, self._view.train, weights)

    def test(self, *weights: Any) -> Any:
        """Return the outputs on ``x_test``."""
        return self._outputs(self._test, self._view.require_test(), weights)

    def jacobian(self, *weights: Any) -> Any:
        """Return the Jacobian on the training data, shape ``(M, P)``, for optimisers that do not find it."""
        step, terms = self._step(self._train, weights)
        change = 0.0 if terms.hessians is None else (terms.hessians @ step).T
        return self._view.train.jacobian(terms.jacobian + change)

    def _outputs(self, terms: Any, layout: Layout, weights: tuple[Any, ...]) -> Any:
        step, terms = self._step(terms, weights)
        rows = terms.outputs + terms.jacobian @ step
        if terms.hessians is not None:
            rows = rows + step @ (terms.hessians @ step) / 2
        return layout.jacobian(rows).reshape(layout.shape)

    def _step(self, terms: Terms, weights: tuple[Any, ...]) -> tuple[Any, Terms]:
        """Return the flat change of the weights, and `terms` in the same library."""
        pieces = self._pieces(weights[0] if len(weights) == 1 else weights)
        libraries = [library_of(piece) for piece in pieces]
        if "torch" not in libraries:
            library = importlib.import_module("jax.numpy") if "jax" in libraries else anp
            flat = library.concatenate([library.ravel(library.array(piece)) for piece in pieces])
            return flat - self._start, terms
        torch, device = sys.modules["torch"], device_for_doubles(pieces[libraries.index("torch")].device)

        def tensor(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.to(device).double()
            return None if value is None else torch.as_tensor(value, dtype=torch.float64, device=device)

        flat = torch.cat([tensor(piece).reshape(-1) for piece in pieces])
        return flat - tensor(self._start), Terms(*map(tensor, terms))

    def _pieces(self, weights: Any) -> list[Any]:
        if getattr(weights, "shape", None) == self._start.shape:
            if "jax" in map(library_of, (weights, *(block.original for block in self._view.tree.blocks))):
                self._require_order_of_jax()
            return [weights]
        shapes = [block.shape for block in self._view.tree.blocks]
        with contextlib.suppress(LookupError):
            pieces = self._view.tree.arrays_in(weights)
            if [tuple(np.shape(piece)) for piece in pieces] == shapes:
                return pieces
        raise ValueError(
            f"The weights must have the form of expansion.weights, with arrays of shapes {shapes}, "
            f"or be one flat vector of {len(self._start)} numbers."
        )

    def _require_order_of_jax(self) -> None:
        leaves = sys.modules["jax"].tree.leaves(self._view.tree.structure)
        starts = [leaf.start for leaf in leaves if isinstance(leaf, Block)]
        if starts != sorted(starts):
            raise ValueError(
                "A flat vector is ambiguous for these weights: JAX sorts the keys of a dict, but the columns "
                "follow the order in which they were given. Pass the weights in the form of "
                "expansion.weights, or make the expansion from a dict with sorted keys."
            )

    def __repr__(self) -> str:
        shape, count = self._view.train.shape, len(self._start)
        return f"<Expansion of order {self.order}: outputs {shape}, {count} weights>"
