"""Drops the pushes that reach a rank after it has given up their request. Until they expired, they
would keep other requests out of its pool."""

import contextlib

from xferkit import Connector, InputError
from xferkit.vllm.handoff.recent import Recent


class Strays:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._given_up: Recent[str, None] = Recent()
        connector.watch_arrivals(self._drop_if_stray)

    def give_up(self, nonce: str) -> None:
        self._given_up[nonce] = None
        for id in self._connector.arrivals():
            self._drop_if_stray(id)

    def _drop_if_stray(self, id: str) -> None:
        if id.partition("/")[0] in self._given_up:
            with contextlib.suppress(InputError):  # The connector is closing.
                self._connector.discard(id)
