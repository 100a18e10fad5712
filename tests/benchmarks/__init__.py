"""Benchmarks against rivals, and of single parts: `python -m tests.benchmarks NAME ...`.

They take the flags of `xferkit bench`, and run on its harness. Each module without an underscore
is one benchmark, and has a generator `cases(setup)`.
"""
