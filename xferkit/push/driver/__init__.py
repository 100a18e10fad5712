"""What the protocol's tables lack: locks, threads, a clock, channels and memory.

`Sender` and `Receiver` are each a `Driver`, which is a lock around a table. A sender has a `Peer`
for each receiver, and a peer has a `Writer` for each pool that it writes to. A receiver has a
`Gate` that lets messages in, and a `Checker` for the fragments that have landed. Every writer and
every pool has an `Endpoint`, which is its own object of the transport plugin.
"""
