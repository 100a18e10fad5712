"""Carries notices over plain TCP."""

from collections.abc import Callable

import xferkit

from .link import Link

CONTRACT = 2


class TcpNotify:
    """An `xferkit.Notify`: a link on which nobody replies."""

    def __init__(self) -> None:
        self.link = Link()

    def listen(self, host: str, port: int, on_notice: Callable[[bytes], None]) -> int:
        return self.link.listen(host, port, lambda message, _: on_notice(message))

    def connect(self, host: str, port: int) -> xferkit.Channel:
        return self.link.connect(host, port, lambda _: None)

    def close(self) -> None:
        self.link.close()


@xferkit.hookimpl
def xferkit_notify() -> xferkit.Notify:
    return TcpNotify()
