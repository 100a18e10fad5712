"""The layout on a file system that `file` and `hf3fs` share. docs/formats.md gives the format.

A record is a file, and its mtime says when it was last used. The file system is the only index, so
a lookup or a read takes no lock, and works whatever has become of the writers.

A write has three steps. The writer *claims* room in a *ledger*, and evicts if the claim would pass
the capacity. The plugin then writes each record as a *draft*, under a name that no reader looks
for. Last, a rename *publishes* each draft, and the ledger books its bytes.

To find victims, a writer *surveys* the store: it lists a few thousand records at a time, and keeps
the oldest in mind. A survey also counts the records, which corrects the ledger. No call lists or
evicts more than a bounded part of the store, however large that is.

The store notes its `capacity` for writers that were given none, and `access` makes every file and
folder, so that other users can read none of them.

Ledgers and drafts come in two kinds. On a `local` file system all processes share one ledger under
a lock, so the capacity is exact. On a `network` file system each call is a round trip, locks may
not work, and what a host sees may be half a minute old. There each writer keeps a ledger of its
own, nothing is locked, and regular counts keep the total close to the truth.
"""
