"""Drives several connectors on shared tiers, under cancels, timeouts, kills, damage and eviction,
and behind tiers that are slow or keep failing.

    python -m tests.store.model --seeds 0 50 --setups memory+file/helpers

A load must give a value that may still be current, or a miss. Once the faults have stopped, one
save must make any key loadable. The seed fixes the steps, though not how threads interleave.

It uses only names that the first release has, so it also runs against that release, in the set-ups
whose name has no slash.
"""

# The tiers, and after a slash what else is used: helper processes, or staging with a queue.
SETUPS = (
    "memory",
    "memory/queueing",
    "file",
    "file/helpers",
    "file/queueing",
    "memory+file",
    "memory+file/helpers",
    "memory+file/helpers/queueing",
)
PLUGINS = {"gated": "tests.store.model.gated", "late": "tests.store.late_staging"}
