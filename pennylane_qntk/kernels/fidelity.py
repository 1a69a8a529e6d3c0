"""The fidelity kernel of a feature map, exact or as a noisy experiment would measure it."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any, Unpack

import numpy as np
import pennylane as qp

from pennylane_qntk.engines.options import Options, SeedlessKeywords, takes_options
from pennylane_qntk.engines.run import Run, RunContext, current_run
from pennylane_qntk.engines.selection import Selection
from pennylane_qntk.engines.task import Cost
from pennylane_qntk.inputs.binding import Binder
from pennylane_qntk.kernels.feature_map import FeatureMap, FeatureMapCache, Register
from pennylane_qntk.kernels.gradients import refusing_backward, tracked_tensors
from pennylane_qntk.kernels.outcomes import LOW_OUTCOMES, Outcomes, PairDimensions
from pennylane_qntk.kernels.overlaps import overlaps
from pennylane_qntk.kernels.pair_circuits import PairCircuits, require_invertible
from pennylane_qntk.kernels.states import States
from pennylane_qntk.models.jit_cache import JitCache
from pennylane_qntk.results.plan import Plan
from pennylane_qntk.support.arrays import Array, UserArray, converter_like, finite_array
from pennylane_qntk.support.checks import instance_of, one_of, whole_number
from pennylane_qntk.support.compat import device_stream

_MAX_SHOTS = 2**62


class FidelityKernel:
    """What `fidelity_kernel` returns. Its methods take the QNode's arguments, with a batch as the data."""

    def __init__(
        self, qnode: Any, shots: int | None, depolarizing: float, method: str, options: Options
    ) -> None:
        instance_of(qnode, "qnode", qp.QNode, "Decorate it with @qp.qnode(device)")
        self._qnode, self._options = qnode, options
        self._shots, self._depolarizing, self._method = shots, depolarizing, method
        self._signature = inspect.signature(qnode.func)

    @functools.cached_property
    def _cache(self) -> JitCache[FeatureMapCache]:
        return JitCache(self._qnode, self._options.jit)

    def __call__(self, *args: Any, x2: Any = None, **kwargs: Any) -> UserArray:
        """Return the kernel, ``(N, N)``, or ``(N, N2)`` against `x2`."""
        tensors = tracked_tensors({"args": dict(enumerate(args)), "x2": x2, "kwargs": kwargs})
        convert = converter_like([*args, *kwargs.values(), *tensors])
        feature_map = self._bind(args, kwargs, x2)
        states = self._states(feature_map)
        with Run():
            kernel = self._from_states(feature_map, states) if states else self._from_circuits(feature_map)
        return refusing_backward(convert(kernel), [*tensors, *feature_map.cache.tensors.values()])

    def plan(self, *args: Any, x2: Any = None, **kwargs: Any) -> Plan:
        """Return what the same call would cost. No circuit is run."""
        feature_map = self._bind(args, kwargs, x2)
        counts = [data.samples for data in feature_map.batches]
        shape = counts[0], counts[-1]
        if (states := self._states(feature_map)) is None:
            dimension, pairs = feature_map.register().dimension, self._pairs(feature_map)
            workloads, shots = pairs.workloads(), pairs.shots_per_entry()
            with Run():
                cost = sum((workload.cost() for workload in workloads), Cost())
            return Plan.of(workloads, cost, shape, pairs.memory, dimension=dimension, shots_per_entry=shots)
        plan, shots = Plan.of(states.read(), Cost(), shape, 0), self._shots_for(states.register)
        entries = counts[0] * (counts[0] + 1) // 2 if len(counts) == 1 else counts[0] * counts[1]
        return dataclasses.replace(
            plan,
            engine=states.engine,
            reason=states.reason,
            dimension=states.register.dimension,
            qubits=len(states.register.wires),
            circuits=sum(counts),
            shots_per_entry=shots,
            shots=entries * (shots or 0),
            jobs=sum(counts) * (states.engine == "device"),
            memory=states.memory,
        )

    def dimension(self, *args: Any, x2: Any = None, **kwargs: Any) -> int:
        """Return ``D``: two to the number of wires on which the gates of any of these samples act."""
        return self._bind(args, kwargs, x2).register().dimension

    def wire_sets(self, *args: Any, x2: Any = None, **kwargs: Any) -> set[frozenset[Hashable]]:
        """Return the distinct sets of wires on which the samples act."""
        feature_map = self._bind(args, kwargs, x2)
        return {frozenset(register.wires) for batch in feature_map.sample_registers for register in batch}

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], x2: Any) -> FeatureMap:
        kinds = [parameter.kind for parameter in self._signature.parameters.values()]
        takes_one = len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL
        if takes_one and len(args) == 2 and x2 is None:  # kernel(X, X2), as scikit-learn calls it
            args, x2 = args[:1], args[-1]
        if not args and not kwargs:
            raise TypeError("The kernel was called without data. Pass a batch of samples.")
        call = Binder(self._qnode.func, self._options.inputs, needs_data=True).bind_data(args, kwargs)
        return FeatureMap(self._qnode, call, x2, self._cache.get(call, None, FeatureMapCache))

    def _states(self, feature_map: FeatureMap) -> States | None:
        """Return the exact states if the device is a simulator whose shots can be drawn from them."""
        exact = feature_map.source._replace(shots=qp.measurements.Shots(None))
        options = dataclasses.replace(self._options, mitigation=None)
        candidate = Selection(exact, RunContext(options)).candidate
        return States(feature_map, candidate, options) if candidate.gives_states else None

    def _shots_for(self, register: Register) -> int | None:
        require_invertible(register, self._method)
        return self._shots or register.shots

    def _from_states(self, feature_map: FeatureMap, states: States) -> Array:
        self._shots_for(states.register)  # refuse before the work, where the first sample is enough to tell
        left, *right = states.prepare()
        shots, measure, dimensions = self._shots_for(states.register), None, None
        if self._depolarizing:
            dimensions = PairDimensions([states.wires(batch) for batch in range(len(feature_map.batches))])
        if shots or self._depolarizing:
            measure = self._outcomes(feature_map, dimensions, shots).measure
        return overlaps(left, right[0] if right else None, measure)

    def _pairs(self, feature_map: FeatureMap) -> PairCircuits:
        if self._depolarizing and self._options.mitigation:
            raise ValueError(
                f"depolarizing={self._depolarizing} acts on single shots, which mitigation= does not keep. "
                "Leave one of them out."
            )
        shots = self._shots_for(feature_map.first_register())
        return PairCircuits(feature_map, self._method, shots, self._options)

    def _from_circuits(self, feature_map: FeatureMap) -> Array:
        if not self._options.jit:
            self._shots_for(feature_map.register())  # names a faulty sample, where a pair's trace cannot
        pairs, dimensions = self._pairs(feature_map), None
        if self._depolarizing:
            dimensions = PairDimensions([[r.wires for r in batch] for batch in feature_map.sample_registers])
        rows = [data.rows for data in feature_map.batches]
        current_run().call = "fidelity_kernel", self._depolarizing, rows
        entries = pairs.run()
        if self._depolarizing:
            outcomes = self._outcomes(feature_map, dimensions, pairs.shots_per_entry())
            entries = outcomes.depolarize(entries, *pairs.places)
        return pairs.as_matrix(entries)

    def _outcomes(
        self, feature_map: FeatureMap, dimensions: PairDimensions | None, shots: int | None
    ) -> Outcomes:
        stream = RunContext(self._options).stream(device_stream(feature_map.source.device))
        return Outcomes(self._method, shots, self._depolarizing, dimensions, stream)


@takes_options
def fidelity_kernel(
    qnode: Any = None,
    /,
    shots: int | None = None,
    depolarizing: float = 0.0,
    seed: int | np.random.Generator | None = None,
    *,
    method: str = "swap",
    **options: Unpack[SeedlessKeywords],
) -> FidelityKernel:
    """Transform a feature map into its kernel, ``K[i, j] = tr(rho_i rho_j)``.

    A simulator prepares each state once. Any other device runs one test circuit for each entry of the upper
    triangle. Either way the diagonal is measured like any entry, and estimates are not clipped.

    Args:
        qnode: Prepares the state of one sample. Its measurements are ignored, and its other arguments are
            constants. Leave it out to get a decorator.
        shots: The tests behind each entry. By default the QNode's own shots, if it has any.
        depolarizing: ``p`` in ``rho -> (1 - p) rho + p I / D``, applied to both states of an entry. ``D`` is
            two to the number of wires on which either of them acts.
        seed: Reproduces the shots.
        method: ``"swap"`` (``2n + 1`` qubits), ``"ancilla_free"`` (``2n``) or ``"inversion"`` (``n``).
        **options: See `Options`.

    Returns:
        A `FidelityKernel`, called as ``kernel(X)`` or ``kernel(X, x2=X2)``.

    >>> @qp.qnode(qp.device("default.qubit"))
    ... def feature_map(x):
    ...     qp.RY(x, 0)
    ...     return qp.state()
    >>> pq.fidelity_kernel(feature_map)([0, np.pi / 2]).round(3)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    checked = Options(seed=seed, **options)
    one_of(method, "method", tuple(LOW_OUTCOMES))
    if shots is not None and (shots := whole_number(shots, "shots")) > _MAX_SHOTS:
        raise ValueError(f"shots={shots:.3g} is more than can be counted. Pass shots=None for exact entries.")
    strength = finite_array(depolarizing, "depolarizing")
    if strength.ndim or not 0 <= strength <= 1:
        raise ValueError(f"depolarizing must be one number from 0 to 1, got {depolarizing!r}.")
    if checked.inputs is None or checked.argnums is not None or checked.amplitudes is not None:
        raise ValueError(
            "A fidelity kernel needs data, has no weights and compares whole states. "
            "Leave out inputs=None, argnums= and amplitudes=."
        )
    make = functools.partial(
        FidelityKernel, shots=shots, depolarizing=float(strength), method=method, options=checked
    )
    return make if qnode is None else make(qnode)  # type: ignore[return-value]


def dimension(qnode: Any, /, *args: Any, **kwargs: Any) -> int:
    """Return ``D``: two to the number of wires on which the feature map's gates act, for any of the samples.

    A device's idle wires do not count. To include a wire, apply ``qp.Identity`` to it.
    """
    return int(fidelity_kernel(qnode).dimension(*args, **kwargs))
