"""Per-sample derivatives of a module, by ``vmap`` or by a plain loop.

Both take ``weights (P,)`` or ``(N, P)``, ``samples (N, ...)`` and ``cotangents (N, C, width)``. Without
directions they return the outputs ``(N, width)`` and the gradients ``(N, C, P)``; with directions
``(D, N, P)``, the derivatives of those gradients, ``(D, N, C, P)``. Reverse mode is used twice, since more of
torch supports it than forward mode.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.func import vjp, vmap

from pennylane_qntk.support.fallbacks import Fallback, fall_back, user_line

OneSample = Callable[[Any, Any], Any]

VMAP_FAILURES = (RuntimeError, TypeError, ValueError, IndexError)
LOOP = "the module runs one sample at a time"
# The second derivative of a constant is rounding, with nothing to compare it to.
_FLOOR = 1e-12


class Tolerances(NamedTuple):
    """The errors to allow in one precision. All but the `step` of a finite difference are relative.

    A `nudge` of the weights moves the outputs by more than rounding does.
    """

    outputs: float
    gradients: float
    step: float
    difference_rounding: float
    slopes: float
    nudge: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Tolerances":
        if dtype == torch.float64:  # above single-precision rounding, which a closure may bring in
            return cls(1e-5, 1e-5, 1e-6, 1e-7, 1e-10, 1e-13)
        # Gradients get more room: in a large network, rounding moves some unit across a kink.
        eps = torch.finfo(dtype).eps
        return cls(eps ** (2 / 3), eps ** (1 / 3), eps**0.4, 10 * eps**0.6, eps**0.5, 10 * eps)


class Vectorised(NamedTuple):
    """Runs the `function` of one sample on all samples at once."""

    function: OneSample

    def gradients(self, weights: Any, samples: Any, cotangents: Any) -> tuple[Any, Any]:
        return vmap(self._gradients, (_sample_axis(weights), 0, 0))(weights, samples, cotangents)

    def slopes(self, weights: Any, samples: Any, cotangents: Any, directions: Any) -> Any:
        def along(weights: Any, sample: Any, cotangent: Any, directions: Any) -> Any:
            _, pull = vjp(lambda w: self._gradients(w, sample, cotangent[None])[1][0], weights)
            return vmap(pull)(directions)[0]

        # Not out_dims=, which fails for a result that does not depend on the batch, as in a linear module.
        each_output = vmap(along, (None, None, 0, None))
        each_sample = vmap(each_output, (_sample_axis(weights), 0, 0, 1))
        return each_sample(weights, samples, cotangents, directions).permute(2, 0, 1, 3)

    def _gradients(self, weights: Any, sample: Any, cotangents: Any) -> tuple[Any, Any]:
        outputs, pull = vjp(lambda w: self.function(w, sample), weights)
        return outputs, vmap(pull)(cotangents)[0]


class Looped(NamedTuple):
    """Runs `function` on one sample at a time: it branches on its data, or ``vmap`` cannot enter it."""

    function: OneSample

    def gradients(self, weights: Any, samples: Any, cotangents: Any) -> tuple[Any, Any]:
        outputs, gradients = [], []
        for (leaf, values), vectors in zip(self._forward_passes(weights, samples), cotangents, strict=True):
            gradients.append(torch.stack([pull_back(values, leaf, cotangent) for cotangent in vectors]))
            outputs.append(values.detach())
        return torch.stack(outputs), torch.stack(gradients)

    def slopes(self, weights: Any, samples: Any, cotangents: Any, directions: Any) -> Any:
        slopes = weights.new_empty((len(directions), *cotangents.shape[:2], weights.shape[-1]))
        for n, (leaf, outputs) in enumerate(self._forward_passes(weights, samples)):
            for c, cotangent in enumerate(cotangents[n]):
                gradient = pull_back(outputs, leaf, cotangent, create_graph=True)
                for d, direction in enumerate(directions[:, n]):
                    slopes[d, n, c] = pull_back(gradient, leaf, direction)
        return slopes

    def _forward_passes(self, weights: Any, samples: Any) -> Iterator[tuple[Any, Any]]:
        for row, sample in zip(weights.detach().expand(len(samples), -1), samples, strict=True):
            yield (leaf := row.clone().requires_grad_()), self.function(leaf, sample)


def _sample_axis(weights: Any) -> int | None:
    return 0 if weights.ndim > 1 else None


def looped_because(error: Exception) -> Fallback:
    """Record that ``vmap`` gave way to the loop with this error."""
    reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return fall_back(LOOP, f"torch.vmap cannot run it: {reason}", user_line(error))


def check_slopes(
    function: OneSample, weights: Any, samples: Any, width: int, tolerances: Tolerances, try_vmap: bool
) -> Fallback | None:
    """Refuse wrong second derivatives. If only those of ``vmap`` are wrong, return the reason to loop.

    Some of torch's batching rules, and some custom backward passes, drop terms of the Hessian in silence.
    """
    loop, step = Looped(function), tolerances.step
    direction = generic(weights.shape, weights.device)
    cotangents = generic((len(samples), 1, width), weights.device)
    arguments = weights, samples, cotangents, direction.expand(1, len(samples), -1)
    slopes = loop.slopes(*arguments)
    behind, here, ahead = (
        loop.gradients(weights + move * direction, samples, cotangents)[1] for move in (-step, 0, step)
    )
    kink = (ahead - 2 * here + behind).nan_to_num(0, 0, 0).norm() / step
    rounding = tolerances.difference_rounding * here.nan_to_num(0, 0, 0).norm()
    differences = (ahead - behind) / (2 * step)
    if not agree(differences, slopes[0], tolerances.gradients, float(kink + rounding) + _FLOOR):
        raise ValueError(
            "The module's second derivative disagrees with finite differences: part of it has no double "
            "backward, or detaches a value. Try model.eval(). "
            "If it calls a QNode directly, put that in a "
            'pq.nn.QuantumLayer or give it diff_method="backprop".'
        )
    try:
        if not try_vmap or agree(slopes, Vectorised(function).slopes(*arguments), tolerances.slopes, _FLOOR):
            return None
    except VMAP_FAILURES as error:
        return looped_because(error)
    return fall_back(LOOP, "its second derivatives are wrong under torch.vmap")


def pull_back(value: Any, weights: Any, cotangent: Any, create_graph: bool = False) -> Any:
    """Return the gradient of ``value . cotangent``, which is zero if `value` does not depend on `weights`."""
    if not value.requires_grad:
        return torch.zeros_like(weights)
    return torch.autograd.grad(
        value, weights, cotangent, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def generic(shape: Any, device: Any) -> Any:
    """Return fixed numbers without a pattern, to test a derivative along."""
    counts = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=device)
    return counts.square().cos().view(shape)


def agree(expected: Any, actual: Any, tolerance: float, floor: float = 0.0) -> bool:
    """Compare in norm. Entries that are not finite in `expected` are skipped, for the caller to report."""
    finite = expected.isfinite()
    expected, actual = expected.detach()[finite], actual.detach()[finite]
    return bool((expected - actual).norm() <= tolerance * expected.norm() + floor)
