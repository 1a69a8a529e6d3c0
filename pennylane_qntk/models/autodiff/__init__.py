"""Makes a model differentiable by torch, JAX and autograd: one table of rules, and an adapter for each."""
