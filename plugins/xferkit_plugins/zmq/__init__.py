"""Carries reservations and notices over TCP, in ZeroMQ's wire protocol.

It does not use libzmq, which keeps every part of a message until the last has come, and has no
limit on their number or on its connections. Anyone who reached a port could fill the host's memory.
"""

from collections.abc import Callable

import xferkit
from xferkit_plugins.zmq.hub import Hub

CONTRACT = 2
TRAITS = xferkit.Traits()

Send = Callable[[bytes], None]


class ZmqReservation:
    def __init__(self) -> None:
        self._hub = Hub()
        self.close = self._hub.close

    def listen(self, host: str, port: int, on_request: Callable[[bytes, Send], None]) -> int:
        return self._hub.listen(b"ROUTER", host, port, on_request)

    def connect(self, host: str, port: int, on_reply: Send) -> xferkit.Channel:
        return self._hub.connect(b"DEALER", host, port, lambda message, _: on_reply(message))


class ZmqNotify:
    def __init__(self) -> None:
        self._hub = Hub()
        self.close = self._hub.close

    def listen(self, host: str, port: int, on_notice: Send) -> int:
        return self._hub.listen(b"PULL", host, port, lambda message, _: on_notice(message))

    def connect(self, host: str, port: int) -> xferkit.Channel:
        return self._hub.connect(b"PUSH", host, port, lambda *_: None)


@xferkit.hookimpl
def xferkit_reservation() -> ZmqReservation:
    return ZmqReservation()


@xferkit.hookimpl
def xferkit_notify() -> ZmqNotify:
    return ZmqNotify()
