"""How the KV of a prompt's prefix is named, found and handed over, with no engine in sight.

All of it follows from two plain values: a `Prompt`, and the `Geometry` of a KV cache.

    geometry.py  the KV groups, the ranks, and which blocks a prefix needs
    keys.py      a chain of digests over the prompt, which names each of its prefixes
    spans.py     which blocks are stored together as one value, and that value's key
    shards.py    which rank holds which layers and heads, and the suffix of its records' keys
    search.py    the rounds of keys that find the longest stored prefix
    history.py   what was once stored, which tells an eviction from a new prompt
    handoff/     the tables by which a prefill instance hands a prompt to a decode instance

Nothing here does I/O. An adapter, such as `xferkit.vllm`, translates its engine's types into these
values, and carries out what they decide. Stored keys come from here, so they must never change.
"""
