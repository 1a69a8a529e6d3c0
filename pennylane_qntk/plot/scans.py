"""Scans over width or size: points with error bars, and the laws fitted to them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pennylane_qntk.plot.canvas import axis_or_new
from pennylane_qntk.theory.ensembles.width import WidthScan
from pennylane_qntk.theory.estimates import ConcentrationScan, ExponentialLaw, Law, PowerLaw

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def width_scan(scan: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw points with error bars and their fitted lines on logarithmic axes. The legend gives the slopes.

    Args:
        scan: A `WidthScan`, one of its `PowerLaw` members, or a dict from label to `PowerLaw`.
        ax: The axis to draw on. By default, that of a new figure.
    """
    ax = _draw_laws(_labelled(scan, WidthScan, PowerLaw, "pq.width_scan"), "slope", ax)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlabel("width")
    return ax


def concentration_scan(scan: Any, *, xlabel: str = "size", ax: "Axes | None" = None) -> "Axes":
    """Draw points with error bars and their fitted lines. The legend gives the factor for each unit of size.

    Args:
        scan: A `ConcentrationScan`, one of its members, or a dict from label to `ExponentialLaw`.
        xlabel: What the sizes count, such as ``"qubits"``.
        ax: The axis to draw on. By default, that of a new figure.
    """
    laws = _labelled(scan, ConcentrationScan, ExponentialLaw, "pq.concentration_scan")
    ax = _draw_laws(laws, "factor", ax)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.set_xlabel(xlabel)
    return ax


def _labelled(scan: Any, scan_type: Any, law_type: type[Law], source: str) -> Mapping[Any, Law]:
    """Return the laws of a scan, a law or a dict, by label."""
    if isinstance(scan, scan_type):
        return {law.name: law for law in scan if isinstance(law, law_type)}
    if isinstance(scan, law_type):
        return {scan.name: scan}
    if isinstance(scan, Mapping) and scan and all(isinstance(law, law_type) for law in scan.values()):
        return scan
    raise TypeError(
        f"scan must be a {scan_type.__name__}, one {law_type.__name__} or a dict of them, got {scan!r}. "
        f"Pass the result of {source}, or a member such as scan.{scan_type._fields[0]}."
    )


def _draw_laws(laws: Mapping[Any, Law], parameter: str, ax: "Axes | None") -> "Axes":
    """Draw on a logarithmic y axis, with each law's fitted `parameter` in the legend."""
    ax = axis_or_new(ax)
    for label, law in laws.items():
        fit = (
            r"{} ${:.2f} \pm {:.2f}$".format(parameter, *getattr(law, parameter)) if law.has_fit else "no fit"
        )
        shown = law.values > 0
        points = ax.errorbar(
            law.sizes[shown], law.values[shown], law.errors[shown], fmt="o", label=f"{label}: {fit}"
        )
        if law.has_fit:
            ends = [law.sizes.min(), law.sizes.max()]
            ax.plot(ends, law.fitted(ends), "--", color=points.lines[0].get_color())
    names = {law.name for law in laws.values()}
    ax.set(yscale="log", ylabel=names.pop() if len(names) == 1 else "size")
    ax.legend()
    return ax
