"""A storage plugin in a process of its own.

Each system call of a Python thread gives up the GIL, and beside a busy engine it takes 5 ms to win
back. A helper has an interpreter to itself. It also keeps a native client that crashes, or blocks
with the GIL held, away from the engine.

The helper maps its owner's pool and hub, so only names and offsets pass between the two. The kernel
kills it when its owner ends. If it ends by itself, its calls fail, and `Reopening` starts another.
"""
