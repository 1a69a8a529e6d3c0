"""Hybrid networks over their initialisations, against width. Torch is loaded on first use."""

from collections.abc import Callable, Sequence
from typing import Any

from pennylane_qntk.support.checks import different_sizes, one_of, whole_number
from pennylane_qntk.theory.ensembles.width import FEWEST_DRAWS, WidthScan, meta_kernel_sizes
from pennylane_qntk.theory.estimates import PowerLaw


def width_scan(
    build: Callable[[int], Any],
    /,
    widths: Sequence[int],
    *,
    draws: int = 1000,
    meta_kernel: bool = True,
    seed: Any = None,
) -> Callable[[Any], WidthScan]:
    """Return a function from a batch ``X`` to non-Gaussianity and meta-kernel size against width.

    The meta-kernel is that of the last layer's first preactivation, with the learning rates of
    ``parameter_groups(1)``, so both parametrisations give the same scan. For it ``W`` and ``b`` are drawn.

    Args:
        build: Makes a `HybridLayer`, a `HybridNetwork` or a ``Sequential`` of them for a width.
        widths: At least two different widths.
        draws: The number of initialisations at each width, independent of those at the others.
        meta_kernel: Whether to measure the meta-kernel, which costs second derivatives.
        seed: A whole number or a ``torch.Generator``. By default torch's global generator is used.

    >>> build = lambda width: pq.nn.HybridLayer(3, 1, width, depth=6)
    >>> scan = pq.width_scan(build, [2, 4, 8], draws=500, meta_kernel=False, seed=0)(np.zeros((1, 3)))
    >>> round(scan.kurtosis.slope.value)
    -1
    """
    from pennylane_qntk.nn.hybrid import as_generator
    from pennylane_qntk.nn.last_layer import LastLayerDraws

    if not callable(build) or hasattr(build, "parameters"):
        raise TypeError(
            f"build must make a model from a width, got {type(build).__name__}. Pass a function such as "
            "lambda width: pq.nn.HybridLayer(2, 1, width)."
        )
    sizes = different_sizes(widths, "widths")
    draws = whole_number(draws, "draws", minimum=FEWEST_DRAWS)
    one_of(meta_kernel, "meta_kernel", (False, True))

    def scan(X: Any) -> WidthScan:
        generator, ensembles, meta_sizes = as_generator(seed), [], []
        for width in sizes:
            drawn = LastLayerDraws(build(width), X, draws, generator)
            if meta_kernel:
                meta_sizes.append(meta_kernel_sizes(*drawn.diagonals()))
            ensembles.append(drawn.preactivations())
        kurtosis = PowerLaw(sizes, [each.kurtosis() for each in ensembles], "excess kurtosis")
        if not meta_kernel:
            return WidthScan(kurtosis, None, None, tuple(ensembles))
        absolute, relative = zip(*meta_sizes, strict=True)
        size = PowerLaw(sizes, absolute, "meta-kernel size")
        relative_size = PowerLaw(sizes, relative, "relative meta-kernel size")
        return WidthScan(kurtosis, size, relative_size, tuple(ensembles))

    return scan
