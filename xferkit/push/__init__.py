"""Pushes. `protocol` decides, `driver` acts, and `pushes` is what a connector holds."""
