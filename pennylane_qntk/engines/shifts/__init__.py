"""Derivatives by parameter shifts, from a device or any other source of exact outcomes or of shots."""
