"""How far a forecast can be trusted."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Reliability:
    """The warning signs of a forecast at one time. Every theory here needs both numbers to be small.

    Attributes:
        step: ``||a||``, how far the weights have moved at leading order. For gate angles, in radians.
        correction: ``||b|| / ||a||``, the size of the next order. ``None`` if the theory has none.
        limit_exists: Whether the weights come to rest. ``None`` if the theory cannot tell.

    >>> Reliability(step=0.25, correction=0.04, limit_exists=True)
    <Reliability: weights move 0.25, correction 4% of that, the limit exists>
    """

    step: float
    correction: float | None = None
    limit_exists: bool | None = None

    def __repr__(self) -> str:
        parts = [f"weights move {self.step:.3g}"]
        if self.correction is not None:
            parts.append(f"correction {100 * self.correction:.3g}% of that")
        if self.limit_exists is not None:
            parts.append("the limit exists" if self.limit_exists else "the limit does not exist")
        return f"<Reliability: {', '.join(parts)}>"
