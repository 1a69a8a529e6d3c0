"""Ridge regression with a kernel that is measured under noise and finite shots (Beigi)."""
