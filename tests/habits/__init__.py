"""Everyday array code inside circuits, compared with the plain QNode. See ``python -m tests.habits -h``."""
