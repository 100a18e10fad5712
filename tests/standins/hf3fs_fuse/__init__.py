"""A stand-in for the Python binding of 3FS, for tests. It is found only on PYTHONPATH, and works
only on a mount of the stand-in daemon beside it."""
