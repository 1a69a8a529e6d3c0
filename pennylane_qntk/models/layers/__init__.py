"""Runs the circuit of a quantum layer on the engines. Importing a module here loads torch."""
