"""Turns the arguments of a call into a batch of data, a tree of weights, and constants."""
