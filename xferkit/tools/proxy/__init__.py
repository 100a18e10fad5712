"""An OpenAI-compatible front for prefill and decode instances.

How it works
------------
A request that generates is sent twice. A prefill instance gets it with a limit of one token, and
answers with the place where its KV can be had. A decode instance gets the whole request with that
place, and its answer is the client's. Once a prefill instance's place is known, both are sent at
once, so that the KV travels while the prefill still runs.

Nothing reaches the client until a decode instance has given its first output. Until then any
failure is mended: by another prefill, by another decode, or by decode computing the prompt itself.
"""
