"""What kind of device a device is: the one rule that engines and estimators share."""

from typing import Any, Literal, NamedTuple

Family = Literal["ideal", "mixed", "qiskit.aer", "qiskit.remote", "qntk.noisy", "other"]


class Traits(NamedTuple):
    """What is known about a device.

    Attributes:
        family: ``"ideal"`` has no noise, and ``"mixed"`` only the channels that are written in the circuit.
            The Qiskit devices go by their names, and nothing is assumed about any ``"other"``.
        amplitudes_per_wire: The factor by which each wire grows a state in this machine's memory, or 0.
        broadcasts: Whether it runs a broadcast tape quickly and rightly.
    """

    family: Family
    amplitudes_per_wire: int = 0
    broadcasts: bool = False


# By exact class, since a subclass may add noise. By path, so that no plugin has to be imported.
_TRAITS = {
    "pennylane.devices.default_qubit.DefaultQubit": Traits("ideal", 2, broadcasts=True),
    "pennylane.devices.default_mixed.DefaultMixed": Traits("mixed", 4, broadcasts=True),
    "pennylane_lightning.lightning_qubit.lightning_qubit.LightningQubit": Traits("ideal", 2),
    "pennylane_qntk.plugin.device.QntkQubit": Traits("ideal"),
    "pennylane_qiskit.aer.AerDevice": Traits("qiskit.aer"),
    "pennylane_qiskit.remote.RemoteDevice": Traits("qiskit.remote"),
    "pennylane_qntk.engines.qiskit.device.NoisyDevice": Traits("qntk.noisy"),
}
_UNKNOWN = Traits("other")


def traits_of(device: Any) -> Traits:
    """Return the traits of a `Source`'s device, from which transforms have already been taken off."""
    kind = type(without_facade(device))
    traits = _TRAITS.get(f"{kind.__module__}.{kind.__name__}", _UNKNOWN)
    if traits.family == "mixed" and device.readout_err is not None:
        return traits._replace(family="other")
    return traits


def without_facade(device: Any) -> Any:
    """Return the plugin's own device, if PennyLane has wrapped one of its older interface."""
    return getattr(device, "target_device", device)
