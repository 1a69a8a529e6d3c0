"""Circuits on Qiskit: Aer simulators and Runtime backends. Every module here but `offers` loads Qiskit."""
