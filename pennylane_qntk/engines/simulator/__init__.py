"""Simulates states and density matrices. Gates and light cones are prepared here for any hardware."""
