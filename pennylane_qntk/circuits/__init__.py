"""From a QNode and its arguments to a program: gates, observables, and the map to gate angles."""

import pennylane_qntk.circuits.tracer.array_functions  # noqa: F401 (it fills the table of NumPy's rules)
