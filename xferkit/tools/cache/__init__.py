"""`xferkit cache`: what the tiers of a config hold, and removing it, beside running servers.

It reads a tier a page at a time, through the `Listing` capability, and keeps only sums. So it needs
the same memory however many records there are. It takes no lock that a server would wait long for.
"""
