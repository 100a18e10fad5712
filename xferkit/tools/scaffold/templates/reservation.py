"""Carries reservations and their replies over plain TCP."""

import xferkit

from .link import Link

CONTRACT = 2


@xferkit.hookimpl
def xferkit_reservation() -> xferkit.Reservation:
    return Link()
