"""A stand-in for the Python binding of 3FS, for tests. It is found only on PYTHONPATH.

Any directory that holds `3fs-virt/iovs/` is a mount. `io` has the binding's surface, and `daemon`
plays the FUSE daemon on threads of this process, over real files and real shared memory.
"""
