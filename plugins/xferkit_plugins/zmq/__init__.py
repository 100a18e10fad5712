"""Carries reservations and notices over ZeroMQ: a listener is a ROUTER, and a channel a DEALER.

With a secret, connections are encrypted, and a stranger gets no further than the handshake.
Without one, whoever reaches a port is a peer, and libzmq does not bound what a peer makes it keep.
"""

import xferkit
from xferkit_plugins.zmq.curve import CurveKeys
from xferkit_plugins.zmq.ends import OnRequest, Send, ZmqChannel, ZmqListener
from xferkit_plugins.zmq.sockets import Reader

CONTRACT = 2
TRAITS = xferkit.Traits()


class ZmqReservation:
    def __init__(self, secret: str | None) -> None:
        self._keys = CurveKeys(secret) if secret else None
        self._reader = Reader()

    def listen(self, host: str, port: int, on_request: OnRequest) -> int:
        return ZmqListener(self._reader, self._keys, host, port, on_request).port

    def connect(self, host: str, port: int, on_reply: Send) -> xferkit.Channel:
        return ZmqChannel(self._reader, self._keys, host, port, on_reply)

    def close(self) -> None:
        self._reader.close()


class ZmqNotify:
    def __init__(self, secret: str | None) -> None:
        self._requests = ZmqReservation(secret)

    def listen(self, host: str, port: int, on_notice: Send) -> int:
        return self._requests.listen(host, port, lambda notice, _: on_notice(notice))

    def connect(self, host: str, port: int) -> xferkit.Channel:
        return self._requests.connect(host, port, lambda _: None)

    def close(self) -> None:
        self._requests.close()


@xferkit.hookimpl
def xferkit_reservation(secret: str | None) -> ZmqReservation:
    return ZmqReservation(secret)


@xferkit.hookimpl
def xferkit_notify(secret: str | None) -> ZmqNotify:
    return ZmqNotify(secret)
