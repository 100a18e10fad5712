"""Which record a full tier gives up. `memory` and the store directory share this policy.

Most blocks are never asked for again, and one that has been is more likely to be once more. Under
plain LRU the first kind pushes out the second. So a tier keeps its records in order of last use as
ever, with one exception: a record with too few uses is *on probation*, and goes first once it has
lain untouched for a short time. The others then stay longer.

Whether that pays depends on the traffic and on the tier's size, so it is measured. The *history*
remembers the uses of every record, for long after its eviction, and so sees the hits that the tier
has missed as well as those that it had. From these it makes a *plan*: how many uses end probation,
and how long it lasts. The plan takes effect only while it would clearly have beaten LRU on the
traffic that came after it was made. At all other times the tier is exactly LRU.

Time is counted in *epochs*. One ends whenever the tier has evicted a sixteenth of its records.

A prefix keeps losing its tail first. Whoever uses a block uses all before it, so a head is never
older than its tail and never has fewer uses.

A *spare* record is one that an engine holds, and will save again before it lets go. That save is no
sign of demand, so the next use after the mark only renews the record's age.

The history is only advice. Whatever becomes of its file, no record is lost or changed.
"""

EPOCHS_A_TURNOVER = 16
# What an entry of the journal says of its record. Of the first three, a later one says more.
REORDERED, WRITTEN, USED, SPARE = range(4)
