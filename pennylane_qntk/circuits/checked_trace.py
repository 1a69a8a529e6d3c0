"""Traces the user's function at one sample, and checks the trace against plain runs of it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pennylane_qntk.circuits import autodiff
from pennylane_qntk.circuits.agreement import Pair, are_close, paired, require_close
from pennylane_qntk.circuits.errors import StoppedGradient
from pennylane_qntk.circuits.graph import generic_direction
from pennylane_qntk.circuits.parameters import is_library_class, peek, undisguised, varies
from pennylane_qntk.circuits.sample import Sample
from pennylane_qntk.circuits.tracer.dtypes import leaves
from pennylane_qntk.circuits.tracer.rounding import agreement_at, rounding_of
from pennylane_qntk.circuits.tracer.scalars import Real
from pennylane_qntk.circuits.tracer.traced import objects_of, real_parts
from pennylane_qntk.inputs.data import NO_DATA
from pennylane_qntk.support.arrays import Array, is_tensor, to_numpy
from pennylane_qntk.support.memory import slices

# A step away from special values such as zeros, which would hide a fault. The longest that keeps the branch.
_NUDGES = (0.07, 1e-3, 0.0)
_MOST_REPLAYED_NUMBERS = 1 << 21


class Trace:
    """The tape of one sample, with parameters that are nodes of `graph`.

    Args:
        tracer: The library whose arrays the function gets: "numpy" for traced ones, "torch" or "jax".
        traces_data: Whether the data is traced too. If not, the function gets the real sample.
    """

    def __init__(self, sample: Sample, tracer: str, traces_data: bool) -> None:
        graph, runs = sample.graph(), sample.runs
        self._sample, self._runs, self.graph, self._tracer = sample, runs, graph, tracer
        self._features, self._traces_data = len(sample.row), traces_data and sample.data is not NO_DATA
        self._recorder: Any = None
        if "torch" in sample.libraries:
            from pennylane_qntk.circuits.tracer.torch_recorder import TorchRecorder

            self._recorder = TorchRecorder(graph)
        # torch's and JAX's own traces show where a gradient stops. Traced NumPy arrays may not.
        self._knows_slopes = tracer != "numpy" or not runs.has_autodiff()
        graph.imitated = set(runs.libraries()) - {"numpy"} if tracer == "numpy" else set()
        if not traces_data:
            graph.pin_leaves(self._features)
        try:
            self.tape, self.bare = self._run()
        except Exception:
            if graph.failure is None:
                raise
        if graph.failure is not None:
            raise graph.failure
        graph.require_no_aliases()
        graph.imitated, graph.has_python_numbers = set(), False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Open a block in which the tape's tensors stand for their traced values."""
        if self._recorder is None:
            yield
        else:
            with autodiff.following_gradients(), self._recorder.recording():
                yield

    def _run(self) -> tuple[Any, bool]:
        """Call the function on the tracer's arrays."""
        runs, graph, features = self._runs, self.graph, self._features
        held = runs.types()
        places = [(features + block.start, block.shape) for block in runs.blocks]
        places += [(0, self._sample.data.shape)] if self._traces_data else []
        arrays = [leaves(graph, *place, kind) for place, kind in zip(places, held, strict=False)]
        sample = None if self._traces_data else runs.sample(np.array(graph.values[:features]))

        def build(*given: Any) -> tuple[Any, bool]:
            weights = dict(zip(runs.blocks, given, strict=False))
            return runs.build(given[-1] if self._traces_data else sample, weights.__getitem__, self._constant)

        if self._tracer == "jax":
            from pennylane_qntk.circuits.tracer.jaxpr import JaxRecorder

            recorder = JaxRecorder(graph)
            built = recorder.tape_of(build, arrays)
            self._knows_slopes = not recorder.has_custom_derivatives
            return built
        if self._tracer == "torch":
            with autodiff.following_gradients():
                for k, (array, kind) in enumerate(zip(arrays, held, strict=False)):
                    if kind.library == "torch":
                        arrays[k] = self._recorder.tensor_of(array, dtype=kind.dtype, device=runs.device)
        with self.recording():
            tape, bare = build(*arrays)
        if self._recorder is not None and graph.failure is None:
            with self._recorder.adopting():  # once, as the tape is read several times
                operations = [undisguised(op) if is_library_class(type(op)) else op for op in tape.operations]
            tape = tape.copy(operations=operations)
        return tape, bare

    def _constant(self, value: Any) -> Any:
        value = self._runs.constant(value)
        if isinstance(value, np.ndarray):
            return np.asarray(value)  # qp.numpy would turn the traced arrays that it meets into bare objects
        return to_numpy(value, "a constant") if is_tensor(value, "jax") and self._tracer != "jax" else value

    def check(self, other_rows: Array, is_known: bool) -> None:
        """Raise unless the trace agrees with plain runs on its sample and on `other_rows`.

        Unless the same trace `is_known` to agree there, it is checked at moved weights too.
        """
        source = self._sample.source
        with self.recording():
            ours = source.rewritten(self.tape)
        point = np.array(self.graph.values[: self.graph.leaves])
        self._require_same(ours, source.rewritten(self._sample.plain_tape))
        rows = [row for row in other_rows if self._traces_data and self._holds(self._with_row(point, row))]
        knows_slopes = self._knows_slopes and not (self._recorder and self._recorder.has_stopped_gradients)
        is_known = is_known and knows_slopes  # the same values can come with other derivatives
        for row in rows[0 if is_known else 1 :]:
            self._require_same_at(ours, self._with_row(point, row))
        if is_known:
            return
        moved = self._moved(self._with_row(point, rows[0]) if rows else point, moves_data=not rows)
        if knows_slopes or not self._slopes_agree_at(moved) or source.transforms:
            self._require_same_at(ours, moved, may_be_invalid=True)

    def _require_same(self, ours: Any, plain: Any, point: Array | None = None) -> list[Pair]:
        """Raise unless traced tapes are the plain ones, at the traced sample or at another `point`."""
        with self.recording():
            pairs = paired(ours, plain)  # a user's operator adds nodes as it decomposes
        node_values = np.array(self.graph.values) if point is None else self.graph.replay([point])[0]
        require_close(pairs, node_values, rounding_of(self.graph).fewest_bits())
        return pairs

    def agrees_with_batch(self, tape: Any, rows: Array, weights: Array) -> Array:
        """Return for which `rows` the trace gives the parameters of `tape`, which is broadcast over them."""
        with self.recording():
            pairs = [(objects_of(ours), peek(theirs)) for _, ours, theirs in paired(self.tape, tape)]
        ours = np.concatenate([np.zeros(1, object), *(entries for entries, _ in pairs)], axis=None)
        parts = real_parts(ours)
        nodes = [part.node if type(part) is Real else self.graph.one for part in parts]
        scales = np.array([1.0 if type(part) is Real else part for part in parts], float)
        tolerance = agreement_at(rounding_of(self.graph).fewest_bits())
        agrees = np.zeros(len(rows), bool)
        for chosen in slices(len(rows), _MOST_REPLAYED_NUMBERS // len(self.graph.values)):
            count = len(rows[chosen])
            node_values = self.graph.replay(np.hstack([rows[chosen], np.tile(weights, (count, 1))]))
            theirs = np.zeros((count, len(ours)), complex)
            ends = np.cumsum([1, *(entries.size for entries, _ in pairs)])
            for (entries, values), start, stop in zip(pairs, ends[:-1], ends[1:], strict=True):
                is_shared = values.size == entries.size
                theirs[:, start:stop] = values.ravel() if is_shared else values.reshape(len(rows), -1)[chosen]
            errors = abs(node_values[:, nodes] * scales - theirs.view(float))
            is_close = (errors <= tolerance * (1 + abs(theirs.view(float)))).all(axis=1)
            agrees[chosen] = is_close & self.graph.holds_for(node_values)
        return agrees

    def _with_row(self, point: Array, row: Array) -> Array:
        return np.concatenate([row, point[self._features :]])

    def _holds(self, point: Array) -> bool:
        return not self.graph.guards or bool(self.graph.holds_for(self.graph.replay([point]))[0])

    def _moved(self, point: Array, moves_data: bool) -> Array:
        """Return a generic point near `point` that takes the same branches."""
        direction = generic_direction(len(point))
        moves_data = moves_data and self._traces_data and self._sample.data.kind == "f"
        for first in (0, self._features) if moves_data else (self._features,):
            for size in _NUDGES[: None if first == self._features else -1]:
                moved = point + size * direction * (np.arange(len(point)) >= first)
                if first < self._features:
                    rounded = self._runs.sample(moved[: self._features])
                    moved[: self._features] = to_numpy(rounded, "a sample").ravel()
                if self._holds(moved):
                    return moved
        return point

    def _require_same_at(self, ours: Any, point: Array, may_be_invalid: bool = False) -> None:
        """Raise unless traced tapes are those of a new plain run at `point`."""
        try:
            plain = self._sample.source.rewritten(self._runs.tape(*np.split(point, [self._features]))[0])
        except Exception:
            if may_be_invalid:  # the circuit need not accept numbers that its user never passed
                return
            raise
        self._require_same(ours, plain, point)

    def _slopes_agree_at(self, point: Array) -> bool:
        """Compare values and slopes with the library's own autodiff. Return False if that cannot run."""
        runs, features, first = self._runs, self._features, self.graph.first_variable
        library = next((name for name in runs.libraries() if name in ("torch", "jax")), "numpy")
        nodes, cotangents = [self.graph.one], [0.0]

        def weighted_sum(variables: Any) -> Any:
            tape = runs.followed_tape(variables, runs.sample(point[:first]) if first == features else None)[0]
            total = 0 * variables[0]
            for _, ours, plain in self._require_same(self.tape, tape, point):
                parts = [ours] if type(ours) is Real else [entry.real for entry in objects_of(ours).flat]
                factors = [2 + math.cos(len(nodes) + k) for k in range(len(parts))]
                nodes.extend(part.node if type(part) is Real else self.graph.one for part in parts)
                cotangents.extend(factors)
                if varies(plain):
                    total = total + autodiff.weighted_real_part(plain, factors)
            return total

        if first == len(point):
            return False
        try:
            theirs = autodiff.gradient(weighted_sum, point[first:], library, runs.device)
        except Exception:  # the function is not written for that autodiff, so it stops no gradient of it
            return False
        ours = self.graph.gradient(self.graph.replay([point])[0], np.array(nodes), np.array(cotangents))
        known = np.isfinite(theirs) & np.isfinite(ours)
        tolerance = 100 * agreement_at(rounding_of(self.graph).fewest_bits())
        if not are_close(ours[known], theirs[known], tolerance):
            raise StoppedGradient("the circuit gives a step a derivative of its own")
        return True
