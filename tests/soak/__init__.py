"""Saves, loads and pushes among four processes, under kills, freezes, a full disk, lost links,
damage, cancels, slow callbacks, forks, Ctrl-C, oversized values and peers without the secret.

    python -m tests.soak --seconds 1200 --faults 300 --seed 1

It needs root, and runs in namespaces of its own. The seed fixes the work and the faults, though not
how they interleave. It fails on a wrong byte, an outdated value, a late write, a hang, an error
that is not xferkit's, a path or key that does not recover, or growth in memory or descriptors.
"""
