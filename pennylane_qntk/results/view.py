"""How a result shows its flat arrays to the user."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from pennylane_qntk.inputs.data import Data
from pennylane_qntk.inputs.weights import WeightTree
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.models.model import Model
from pennylane_qntk.support.arrays import Array
from pennylane_qntk.support.memory import require


class View(NamedTuple):
    """The shapes of the outputs and weights. `convert` moves an array to the user's library.

    `max_memory` holds for each method of a result, as it did for the call that made it.
    """

    train: Layout
    test: Layout | None
    convert: Callable[[Any], Any]
    tree: WeightTree
    max_memory: int

    @classmethod
    def of(cls, model: Model, test: Data | None = None) -> Self:
        layouts = model.layout(model.data), test and model.layout(test)
        return cls(*layouts, model.convert, model.tree, model.max_memory)

    @property
    def rows(self) -> int:
        """The real outputs on the training and test data together."""
        return self.train.rows + (self.test.rows if self.test else 0)

    def require_test(self) -> Layout:
        """Return the layout of the test outputs, or raise if there are none."""
        if self.test is None:
            raise ValueError("This result has no test points. Pass x_test= when you make it.")
        return self.test

    def require_room(self, numbers: int, what: str, fix: str) -> None:
        """Refuse to allocate this many real numbers if they do not fit."""
        require(8 * numbers, self.max_memory, what, fix)

    def weights(self, flat: Array) -> Any:
        """Return flat weights, with any leading axes, in the form and library that the user gave."""
        return self.tree.unflatten(self.convert(flat))
