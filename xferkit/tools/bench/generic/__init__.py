"""The benchmarks of a plugin, one for each hook. They are the same for every plugin.

Each compares three things: xferkit using the plugin, the *bare* plugin with none of the core's
staging, checksums or protocol around it, and what the hardware can do. Their data is random
bytes, which do not pack, so all three move the same number of bytes.
"""
