"""Optimisers, losses and the descent loop."""
