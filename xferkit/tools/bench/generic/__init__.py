"""Benchmarks for a plugin of which only the hook is known.

Each compares three things: xferkit using the plugin, the *bare* plugin with none of the core's
staging, checksums or protocol around it, and what the hardware can do.
"""
