"""The push protocol, with no socket, thread or clock.

Theory of operation
-------------------

A *transfer* is one call of `push`. It has one *delivery* for each receiver, which goes like this:

    sender                                    receiver
    Reserve(id, dtype, shape)  ------------>  finds room in its pool, or queues the push
                               <------------  Granted(slot), or Queued until there is room
    writes a fragment          ===========>   (the transport moves the bytes)
    Written(number, digest)    ------------>  checks the fragment
                               <------------  Granted(fragments checked so far)
                               <------------  Delivered, once all are checked

A value is cut into *fragments*, so that one is gathered while another is written. A slot has room
for a *window* of them. If a `receive` has named the destination, the window is small and is reused
as each fragment is copied out. If not, it covers the value, which is held until it is received.

A grant says whether its receiver can unpack on a device. If so, a fragment may be *packed*: it
fills only the start of its place in the slot, and its digest is a table of sections. The digest
of any other fragment is its checksum.

A small value is *enclosed* in its reservation, and `Delivered` is then the only answer.

Each side is a table: `SenderTable` and `ReceiverTable`. A driver calls a table with an event and
the time, and then takes what has piled up in it: messages to send, bytes to move, and calls that
have ended. So a test can put both tables through any order of events. Three rules keep them sound.

1. Any message may be lost, repeated or reordered. A sender repeats all that is unanswered a few
   times in each timeout, and a receiver only answers, with the delivery's present state.
   Deliveries that only wait share one message for that.
2. A grant lives as long as its *lease*, which each message of the sender renews. A deadline is
   measured from the last progress, and to wait behind earlier pushes that move is progress.
3. A write cannot be called back. So a slot whose push ends early is quarantined until the sender
   says that nothing is under way (`Abandoned`). If it cannot, the transport revokes the grant, or
   else the receiver retires the whole pool and opens another.
"""
