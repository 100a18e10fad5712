"""The contracts of `xferkit_reservation`, `xferkit_write` and `xferkit_notify`."""

from typing import Protocol


class Reservation(Protocol):
    def close(self) -> None: ...


class Transport(Protocol):
    def close(self) -> None: ...


class Notify(Protocol):
    def close(self) -> None: ...
