"""Watches the kernel of a module from inside the user's own training loop."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Self, Unpack

import numpy as np
import torch

from pennylane_qntk.engines.options import Keywords, Options, takes_options
from pennylane_qntk.inputs.data import read_data, require_same_index
from pennylane_qntk.models.layout import Layout
from pennylane_qntk.models.measurement import Measurement
from pennylane_qntk.models.model import Model, NotFiniteError
from pennylane_qntk.models.modules.model import ModuleBuilder
from pennylane_qntk.models.modules.watching import rewinding
from pennylane_qntk.results.history import History, Record, record_bytes
from pennylane_qntk.results.view import View
from pennylane_qntk.support.arrays import Array, copied, to_numpy
from pennylane_qntk.support.blas import inner_products, quiet_blas
from pennylane_qntk.support.checks import instance_of, one_of, whole_number
from pennylane_qntk.support.compat import device_stream
from pennylane_qntk.support.memory import TooLarge, chunks
from pennylane_qntk.theory.spectrum import Spectrum, factoring_entries
from pennylane_qntk.training.losses import one_hot
from pennylane_qntk.training.objectives import SquaredError
from pennylane_qntk.training.target_shapes import without_broadcasting

_BLOCK_BYTES = 1 << 24
_SCALARS_BYTES = 500


class KernelMonitor:
    """Records the kernel on a probe batch, now and after every few steps of an optimiser.

    The module is evaluated in eval mode and double precision, and training takes the same path as without
    the monitor. The kernel is the plain ``J J^T``, whatever the optimiser and its rates.

    Args:
        model: Any torch module that the transforms take.
        optimizer: Any torch optimiser. With None, call `step` yourself after each update.
        x: The probe batch. It is copied.
        y: Its targets, in the shape of the outputs, or integer class labels. They give loss and alignment.
        every: The number of steps between records.
        loss: ``"mean"`` or ``"sum"`` as in `train`, or a function of the outputs and `y`, such as
            ``torch.nn.CrossEntropyLoss()``. Class labels count as one-hot targets in the first two.
        log: Called as ``log(scalars, step)`` at each record.
        **options: See `Options`. ``inputs``, ``argnums`` and ``amplitudes`` are for QNodes, and raise a
            `ValueError`.

    Attributes:
        scalars: For each recorded step, a dict of floats: ``max_eigenvalue``, ``min_eigenvalue`` (the least
            that is not zero), ``trace``, ``rank``, ``drift`` (``|K - K_0| / |K_0|`` in the Frobenius
            norm), and with targets ``loss`` and ``alignment`` (``y K y / (|K| |y|^2)``). With shots they
            are those of the unbiased kernel, and ``rank`` counts the modes that the shots resolve.

    >>> import torch
    >>> model, X = torch.nn.Linear(2, 1), torch.eye(2)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> monitor = pq.nn.KernelMonitor(model, optimizer, X, every=5)
    >>> for _ in range(10):
    ...     model(X).sum().backward()
    ...     optimizer.step()
    >>> monitor.history.steps.tolist(), round(monitor.latest["max_eigenvalue"], 6), monitor.latest["drift"]
    ([0, 5, 10], 3.0, 0.0)
    """

    @takes_options
    def __init__(
        self,
        model: Any,
        optimizer: Any,
        x: Any,
        y: Any = None,
        *,
        every: int = 1,
        loss: str | Callable[[Any, Any], Any] = "mean",
        log: Callable[[dict[str, float], int], Any] | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        instance_of(model, "model", torch.nn.Module, "Put a QNode in a QuantumLayer", "a torch module")
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimiser or None, got a {type(optimizer).__name__}.")
        if not callable(loss):
            one_of(loss, "loss", ("mean", "sum"))
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function of (scalars, step), got {log!r}.")
        self._every, self._loss, self._log = whole_number(every, "every"), loss, log
        options.setdefault("progress", False)
        self._build = ModuleBuilder(model, Options(**options), evaluation=True)
        self._x = copied(x.detach() if torch.is_tensor(x) else to_numpy(x, "x"))
        self._y = None if y is None else to_numpy(y, "y").copy()
        require_same_index(read_data(x, "x").row_index, "x", y)

        start = self._build([self._x], {})
        self._view, self._tracked = View.of(start), start.originals
        layout = self._view.train
        self._targets = None if self._y is None else _flat_targets(self._y, layout)
        if self._y is not None and callable(loss):
            dtype = np.int64 if self._y.dtype.kind in "iu" else complex if layout.is_complex else float
            with torch.device(self._view.convert(np.zeros(0)).device):  # the loss may hold tensors there
                self._y = without_broadcasting(loss, self._y.astype(dtype), layout)
        if self._targets is not None and not start.is_exact:  # a faulty loss should cost no shots
            self._loss_of(layout.stand_in())
        self._records: list[Record] = []
        self._steps, self._status = 0, "finished"
        self.scalars: dict[int, dict[str, float]] = {}
        self.record()
        self._hook = None if optimizer is None else optimizer.register_step_post_hook(lambda *_: self.step())

    @property
    def latest(self) -> dict[str, float]:
        """The scalars of the last record."""
        return self.scalars[self._records[-1].step]

    @property
    def history(self) -> History:
        """The records so far. Its loss is that of the probe batch, and NaN between records."""
        losses = np.full(self._records[-1].step + 1, math.nan)
        losses[list(self.scalars)] = [scalars.get("loss", math.nan) for scalars in self.scalars.values()]
        # Freezing a layer during the run can narrow the Jacobian.
        columns = max(record.jacobian.shape[1] for record in self._records)
        records = [
            record._replace(jacobian=np.pad(record.jacobian, ((0, 0), (0, missing))))
            if (missing := columns - record.jacobian.shape[1])
            else record
            for record in self._records
        ]
        return History(losses.tolist(), records, self._status, self._view)

    def step(self) -> None:
        """Count one update, and record if that is due. Divergence or a full memory ends the recording."""
        self._steps += 1
        if self._steps % self._every or self._status != "finished":
            return
        try:
            if not all(parameter.isfinite().all() for parameter in self._tracked):
                raise NotFiniteError("A weight is not finite.")
            self.record()
        except (NotFiniteError, TooLarge) as error:
            self._status = "diverged" if isinstance(error, NotFiniteError) else "interrupted"
            warnings.warn(f"The monitor stopped at step {self._steps}. {error}", RuntimeWarning, stacklevel=2)

    def record(self) -> dict[str, float]:
        """Record the present step, due or not, and return its scalars."""
        model = self._build([self._x], {})
        self._require_room(model)
        # Rewound afterwards, so that a seeded run draws the shots it would have drawn without the monitor.
        layers = model.function.layers.values()
        streams = [device_stream(layer.qnode.device) for layer in layers]
        streams += [getattr(vars(layer).get("engine_options"), "seed", None) for layer in layers]
        with model.run, rewinding(streams):
            model.require_budget((model.data, "jacobian", model.measurement_runs))
            measured = model.measure(model.data, model.weights)
        outputs, jacobian, bias = measured.outputs, measured.jacobian, measured.kernel_bias()
        if jacobian.shape[1] > len(jacobian):  # a square factor holds the same kernel in less memory
            with quiet_blas(jacobian.size * len(jacobian)):
                jacobian = np.transpose(np.linalg.qr(jacobian.T, mode="r"))
        weights = np.concatenate([to_numpy(tensor, "a parameter") for tensor in self._tracked], axis=None)
        if self._records and self._records[-1].step == self._steps:
            self._records.pop()
        self._records.append(Record(self._steps, weights, outputs, jacobian, None, bias))
        scalars = self.scalars[self._steps] = self._summary(self._records[-1], measured)
        if self._log is not None:
            self._log(dict(scalars), self._steps)
        return scalars

    def close(self) -> None:
        """Stop following the optimiser. The records stay."""
        if self._hook is not None:
            self._hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_room(self, model: Model) -> None:
        """Refuse one more record, if it does not fit in memory beside the others."""
        layout, has_shots, count = self._view.train, not model.is_exact, len(self._records) + 1
        rows, weights = layout.rows, len(model.weights)
        record = record_bytes(layout, min(rows, weights), weights, has_shots) + _SCALARS_BYTES
        kernels = 2 * layout.kernel_numbers(rows, weights) if has_shots else 0
        working = model.jacobians_held() * rows * weights + max(factoring_entries(rows, weights), kernels)
        what = f"Record {count} of a kernel on {rows} outputs"
        model.require_room(count * record / 8 + working, what, "Use a smaller probe batch, raise every")

    def _summary(self, record: Record, measured: Measurement) -> dict[str, float]:
        layout, targets = self._view.train, self._targets
        spectrum = Spectrum.of_jacobian(record.jacobian, noise_floor=measured.noise_floor() or None)
        if record.bias is None:
            eigenvalues = layout.eigenvalues(spectrum.eigenvalues)
        else:
            with quiet_blas(layout.rows**3):
                eigenvalues = np.linalg.eigvalsh(layout.unbiased_kernel(record.jacobian, record.bias))[::-1]
        size, start, change, along_targets = self._kernel_sums(record)
        scalars = {
            "max_eigenvalue": eigenvalues.max(initial=0),
            "min_eigenvalue": eigenvalues[spectrum.rank - 1] if spectrum.rank else 0,
            "trace": eigenvalues.sum(),
            "rank": spectrum.rank,
            "drift": _ratio(change**0.5, start**0.5),
        }
        if targets is not None:
            scalars["alignment"] = _ratio(along_targets, size**0.5 * (targets @ targets))
            scalars["loss"] = self._loss_of(record.outputs) - measured.loss_bias(self._loss_of)
        return {name: float(value) for name, value in scalars.items()}

    def _kernel_sums(self, record: Record) -> Array:
        """Return ``|K|^2``, ``|K_0|^2``, ``|K - K_0|^2`` and ``y K y``, from a few rows of each at a time."""
        samples, rows = len(self._x), self._view.train.rows
        width, sums = rows // samples, np.zeros(4)
        targets = np.zeros(rows) if self._targets is None else self._targets
        for chosen in chunks(samples, 8 * rows * width, self._view.max_memory // 4, _BLOCK_BYTES):
            now, start = (_kernel_rows(each, chosen, width) for each in (record, self._records[0]))
            along = targets[chosen.start * width : chosen.stop * width] @ now @ targets
            sums += [*(np.vdot(part, part) for part in (now, start, now - start)), along]
        return sums

    def _loss_of(self, outputs: Array) -> float:
        layout, convert, targets = self._view.train, self._view.convert, self._targets
        assert targets is not None
        if not callable(self._loss):
            return SquaredError(targets, self._loss).value(outputs)  # type: ignore[arg-type]
        assert self._y is not None
        with torch.no_grad():
            return float(self._loss(convert(layout.outputs(outputs).copy()), convert(self._y.copy())))


def _flat_targets(y: Array, layout: Layout) -> Array:
    """Return `y` as flat targets. One integer for each sample of several outputs is a class label."""
    if y.dtype.kind in "iu" and y.ndim == 1 and y.shape == layout.shape[:-1] and layout.shape[1] > 1:
        y = one_hot(y, layout.shape[1])
    return layout.targets(y)


def _kernel_rows(record: Record, samples: slice, width: int) -> Array:
    """Return these samples' rows of the unbiased kernel of the real outputs."""
    rows = slice(samples.start * width, samples.stop * width)
    kernel = inner_products(record.jacobian[rows], record.jacobian)
    if record.bias is not None:
        real = Layout((samples.stop - samples.start, width), is_complex=False)
        real.remove_bias(kernel[:, rows], record.bias[samples])
    return kernel


def _ratio(above: Any, below: Any) -> float:
    return above / below if below else math.inf if above else 0.0
