"""The simulator on the CPU: its engine, the tables that describe a circuit, and the Numba loops."""
