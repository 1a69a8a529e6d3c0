"""What NumPy, torch and JAX operations mean, written as steps of a graph."""
