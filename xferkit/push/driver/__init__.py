"""What the protocol's tables lack: a loop, threads, channels and memory.

`Sender` and `Receiver` are each a `Driver`, which runs a table on the loop that the two share. A
sender has a `Peer` for each receiver, and a peer has a `Writer` for each pool that it writes to. A
receiver has a `Checker` for the fragments that have landed. Every writer and every pool has an
`Endpoint`, which is its own object of the transport plugin. Large copies and calls of the
transport run on threads, and all else runs on the loop.

Pushes, greetings and small messages all travel in a session, which has a `Dialer` at one end and a
`Gate` at the other.
"""
