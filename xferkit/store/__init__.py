"""Saving and loading.

How it works
------------
A save or a load is a *job*. A job cuts its values into records, and deals with them in *chunks* of
up to 480, by column. Each chunk gets *room* in pinned host memory, and then makes two moves:

    the caller's values  <== staging ==>  room  <== a call to a tier ==>  storage

If the first tier lends its memory, it is the *hub*, and its records are the room. A load from it
needs no call at all. A save ends there as far as the caller's values go, and the slower tiers are
filled from it afterwards, each by a queue in `behind.py`. Without a hub, room comes from the
connector's pool.

Every decision is made in coroutines on one `Loop`, so the store's state needs no locks. The loop
never waits. Whatever can wait runs somewhere else, and the loop hears of its end:

- A GPU runs its copies from a queue, and the loop polls an event.
- A storage plugin runs in a helper process if it can, and otherwise on threads.
- Copies between CPU tensors run on threads.

Whichever thread is at hand turns the loop: the one that starts a job, waits for it or polls. The
loop's own thread wakes only when nobody else does. So a load from the hub to a GPU changes threads
not once, and an engine that keeps the GIL busy cannot delay it.

Connectors that share tiers do not hear of each other. `copies.py` says how they agree all the same.

Two rules keep bytes right. Room is reused only when nothing can touch it any more, however late
that is. And a record reaches a value only after its header and its checksum have been checked.
"""
