"""A model together with the data and weights of one call."""

import copy
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pennylane_qntk.arrays import Array, converter_like, library_of
from pennylane_qntk.circuits.arguments import (
    ArgumentNames,
    Call,
    Data,
    Leaf,
    leaves_of,
    promoted,
    read_data,
    requiring_gradients,
)
from pennylane_qntk.engines.circuit_model import CircuitModel, one_run
from pennylane_qntk.engines.seam import Binding, Block, Model
from pennylane_qntk.results.layout import Layout, View
from pennylane_qntk.transforms.groups import Rates
from pennylane_qntk.transforms.rescaled import RescaledModel

_CURVATURE_BYTES = 1 << 26
_SINGLE_PRECISION = 1e-5


class Problem:
    """`weights` is flat. `convert` moves a result to the array library of the user's weights.

    `given` holds the arguments as the user passed them, or None for a tape.
    A unit of `weights` is `scales` of the model's own.
    """

    def __init__(self, model: Model, call: Binding, given: Any = ()) -> None:
        self.model, self.data, self.weights = model, call.data, call.weights
        self._rescaling: tuple[Array, Array] | None = None
        self.scales: Array | float = 1.0
        self._source: Any = model
        self._call, self._given = call, given
        self.convert: Callable[[Any], Any] = converter_like(call.originals)

    @property
    def engine(self) -> str:
        return self._source.choice.name if isinstance(self._source, CircuitModel) else "torch"

    @property
    def uses_shifts(self) -> bool:
        return isinstance(self._source, CircuitModel) and self._source.choice.uses_shifts

    @property
    def redraws(self) -> bool:
        """Whether the model is random, so that only the results of one evaluation belong together."""
        return isinstance(self._source, CircuitModel) and self._source.redraws

    @property
    def argument_names(self) -> ArgumentNames | None:
        """The names of the arguments that a QNode was called with, or None for a module."""
        return self._call.names if isinstance(self._call, Call) else None

    def require_one_draw(self, job: str) -> None:
        """Refuse a `job` that combines two evaluations, if the model is random."""
        if self.redraws:
            self._source.refuse_second_draw(job)

    def blocks(self) -> list[Block]:
        """Return the arrays that make up `weights`. Those of a QNode bear the name of their argument."""
        call = self._call
        if not isinstance(call, Call):
            return self._source.function.blocks
        places = [
            (name, leaf.start)
            for name in call.trained
            for leaf in leaves_of(call.slots[name])
            if type(leaf) is Leaf
        ]
        bounds = itertools.pairwise([*(start for _, start in places), len(call.weights)])
        return [
            Block((name,), slice(*bound), original, True)
            for (name, _), bound, original in zip(places, bounds, call.originals, strict=True)
        ]

    def at_one_rate(self, rates: Rates) -> tuple["Problem", float]:
        """Return the problem that takes the same steps at a single rate, and that rate: the largest."""
        if rates.common is not None:
            return self, rates.common
        each = rates.of_columns(self.blocks())
        rescaled = copy.copy(self)
        rescaled.scales = scales = np.sqrt(each / each.max())
        rescaled.model = RescaledModel(self.model, self.weights, scales)
        rescaled.weights = np.zeros(len(each))
        rescaled._rescaling = self.weights, scales
        return rescaled, float(each.max())

    def tracks_gradients(self, *more: Any) -> bool:
        """Whether the result is a torch tensor that depends on one which requires a gradient."""
        libraries = (library for value in self._call.originals if (library := library_of(value)) != "numpy")
        return (
            next(libraries, None) == "torch"
            and sys.modules["torch"].is_grad_enabled()
            and bool(
                requiring_gradients([self._call.originals, self._given, more]) or self._outsiders(self.data)
            )
        )

    def _outsiders(self, data: Data) -> list[Any]:
        """Return the tensors that require a gradient and reach the outputs by no argument or parameter."""
        return (self._source.probe(data) if self.engine == "torch" else self._source.readings).outsiders

    def linked_jacobian(self, data: Data, given: Any = None) -> Any:
        """Return the Jacobian in torch's graph. `given` is `data` as passed, if it is not the call's own."""
        from pennylane_qntk.engines.torch_refusal import refusing
        from pennylane_qntk.nn.differentiable import linked_jacobian

        originals = self._call.originals
        if self._given is None:
            message = "The kernel of a tape is not differentiable. Transform the QNode instead."
            return refusing(self.convert(self.jacobian(data)[1]), requiring_gradients(originals), message)
        jacobian = linked_jacobian(
            self.model, data, self.weights, originals, self.convert(np.zeros(0)).device
        )
        others = requiring_gradients([self._given, given]) + self._outsiders(data)
        return refusing(
            jacobian,
            [tensor for tensor in others if not any(tensor is original for original in originals)],
            "The Jacobian and the kernel have gradients to the weights only. Detach the data and the other "
            "tensors, or make the steps that produce them part of the module.",
        )

    def other_data(self, value: Any, name: str) -> Data:
        data = read_data(value, name, like=self.data)
        if self.engine == "torch":  # before anything takes a part of it
            self._source.probe(data)
        return data

    def join(self, first: Data, second: Data) -> Data:
        """Return one batch with the samples of both."""
        for given, common in zip((first, second), joined := promoted(first, second), strict=True):
            if given.type.dtype != common.type.dtype and not self._treats_alike(given, common):
                raise ValueError(
                    f"{first.name} has dtype {first.type.dtype} and {second.name} has {second.type.dtype}, "
                    "and the model may treat those differently. Give both the same dtype."
                )
        first, second = joined
        return first._replace(rows=np.concatenate([first.rows, second.rows]), row_index=None)

    def _treats_alike(self, one: Data, other: Data) -> bool:
        """Whether the same samples in two dtypes are known to give the same outputs."""
        self.layout(one)  # reading the circuit shows whether it has shots
        if not self.model.is_exact:
            return False
        outputs, others = (self.model.outputs(data, self.weights) for data in (one, other))
        return bool(abs(outputs - others).max() <= _SINGLE_PRECISION * abs(outputs).max())

    def layout(self, data: Data) -> Layout:
        signature = self.model.signature(self.data, self.weights)
        return Layout((len(data.rows), *signature.shape), signature.is_complex)

    def view(self, test: Data | None) -> View:
        test_layout = None if test is None else self.layout(test)
        return View(self.layout(self.data), test_layout, self.convert, self._call.unflatten, self._rescaling)

    def jacobian(self, data: Data) -> tuple[Array, Array]:
        return self.model.jacobian(data, self.weights)

    def require_budget(self, *needs: tuple[Data | None, int, int]) -> None:
        """Refuse a run before its first job. A need is (data or None, order of derivative, times)."""
        self.layout(self.data)  # reading the circuit shows whether it has shots
        if not self.model.is_exact:
            present = [(data, order, times) for data, order, times in needs if data is not None]
            self.model.require_budget(present, self.weights)

    def keep_job_records(self) -> None:
        """Let the same call resume, although this one returns normally."""
        with one_run(self._source) as ledger:
            ledger.on_success.clear()

    def hessian_along(self, data: Data, directions: Array) -> Array:
        """Return ``H[v]`` for each direction, shape ``(D, M, P)``."""
        return self.model.hessian_along(data, self.weights, directions)

    def curvature(self, data: Data, directions: Array, cotangents: Array) -> Array:
        """Return ``sum_a cotangents[a] H_a[v]`` for each direction, shape ``(D, P)``, in bounded memory."""
        cotangents = cotangents.reshape(len(data.rows), -1)
        step = max(1, min(_CURVATURE_BYTES, self.model.max_memory // 4) // max(directions.nbytes, 1))
        total = np.zeros(directions.shape)
        for start in range(0, len(data.rows), step):
            part = data._replace(rows=data.rows[start : start + step])
            total += self.model.hessian_along(
                part, self.weights, directions, cotangents[start : start + step]
            ).sum(1)
        return total
