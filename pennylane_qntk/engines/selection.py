"""Chooses the engine: the first candidate that suits the device and takes the circuit."""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from pennylane_qntk.circuits.errors import Refused, Unsupported
from pennylane_qntk.circuits.source import Source
from pennylane_qntk.engines.engine import EngineCandidate, Offer
from pennylane_qntk.engines.qiskit.offers import offer_aer, offer_aer_on_simulator, offer_runtime
from pennylane_qntk.engines.run import RunContext
from pennylane_qntk.engines.shifts.offers import offer_device, offer_simulated_shots
from pennylane_qntk.engines.simulator.offers import offer_simulator

Result = TypeVar("Result")


def refuse(source: Source, context: RunContext, reason: str) -> NoReturn:
    """Refuse a circuit that every engine has turned down. This is the last offer."""
    raise Refused(f"The circuit cannot be differentiated: {reason}.")


# Best first.
OFFERS: list[Offer] = [
    offer_runtime,
    offer_aer_on_simulator,
    offer_aer,
    offer_simulated_shots,
    offer_simulator,
    offer_device,
    refuse,
]


class Selection:
    """Goes down a list of `offers` for one circuit, by default `OFFERS`.

    Attributes:
        candidate: The best that has not turned the circuit down.
    """

    def __init__(self, source: Source, context: RunContext, offers: Sequence[Offer] = OFFERS) -> None:
        self.source, self.context, self._offers = source, context, offers
        self._position = -1
        self.pass_on("")

    def attempt(
        self, action: Callable[[EngineCandidate], Result], on_change: Callable[[str], None] | None = None
    ) -> Result:
        """Return `action` of the first candidate for which it does not raise `Unsupported`.

        `on_change` gets the reason for each step down the list. At the end of the list the error stands.
        """
        while True:
            candidate = self.candidate
            try:
                return action(candidate)
            except Unsupported as error:
                if candidate is not self.candidate:  # under jit, another thread may have moved on already
                    continue
                self.pass_on(str(error))
                if on_change is not None:
                    on_change(str(error))

    def pass_on(self, reason: str) -> None:
        """Move to the next candidate, because of `reason`."""
        start = self._position + 1
        for position, offer in enumerate(self._offers[start:], start):
            answer = offer(self.source, self.context, reason)
            if isinstance(answer, EngineCandidate):
                self.candidate, self._position = answer, position
                return
            reason = answer
        raise Unsupported(reason)
