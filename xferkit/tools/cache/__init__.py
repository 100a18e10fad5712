"""`xferkit cache` and `xferkit store`: what tiers hold, and removing it, beside running servers.

Both read a tier a page at a time, through the `Listing` capability, and keep only sums. So they
need the same memory however many records there are. They take no lock that a server would wait long
for.
"""
