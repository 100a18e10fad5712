"""What a server does when it is full, which depends on its policy and on `ttl`.

A policy `allkeys-*` evicts any record, and `volatile-*` only one that expires. Without `ttl`, our
only keys that expire are those of unfinished changes. A full server would then take each save only
to evict it halfway, so a save is refused before its bytes are sent.
"""

import logging
import math

from xferkit import TransferError
from xferkit_plugins.redis.server import Server

log = logging.getLogger("xferkit.redis")

_SET_POLICY = "maxmemory-policy to allkeys-lru or allkeys-lfu"
# A save takes this much of the server beyond its values, in buffers and in rounding.
_OVERHEAD_BYTES, _OVERHEAD_SHARE = 1 << 20, 0.25
# While the server has other keys to evict, it is asked again after this many bytes.
_ASK_AFTER = 256 << 20


class Eviction:
    def __init__(self, server: Server) -> None:
        """Warns of a server that evicts no record, with `ttl` or without."""
        self._server = server
        # A replica ignores its own settings, and drops what its primary drops.
        nodes = [info for info in server.infos() if info.get("role") not in ("slave", "replica")]
        policies = {str(info.get("maxmemory_policy")) for info in nodes}
        self._has_warned = False
        if not all(info.get("maxmemory", 1) for info in nodes):
            self._warn(
                "it has no maxmemory, so it may take all of its host's memory. Set that, and its "
                + _SET_POLICY
            )
        elif "noeviction" in policies:
            self._warn(f"saves fail whenever it is full. Set its {_SET_POLICY}")
        # The bytes that may be saved before the server is asked for its room.
        self._room = 0.0 if any(one.startswith("volatile") for one in policies) else math.inf

    def check_lasting_save(self, nbytes: int) -> None:
        """Call it before saving records that never expire. Raises if they cannot fit."""
        if self._room == math.inf:
            return
        self._warn(
            "its policy evicts only keys that expire, so saves fail once it is full. Set ttl, or "
            f"its {_SET_POLICY}"
        )
        needed = nbytes * (1 + _OVERHEAD_SHARE)
        if needed > self._room:
            self._room = self._ask_room(needed)
        if needed > self._room:
            raise TransferError(
                f"{self._server.address} is at its maxmemory, and has no key that it may evict. "
                f"Set ttl, or its {_SET_POLICY}."
            )
        self._room -= needed

    def _ask_room(self, needed: float) -> float:
        """That of the roomiest node. Where this is too much, the server refuses by itself."""
        rooms = []
        for info in self._server.infos():
            databases = [value for key, value in info.items() if key.startswith("db")]
            has_victims = any(isinstance(one, dict) and one.get("expires") for one in databases)
            is_volatile = str(info.get("maxmemory_policy")).startswith("volatile")
            if has_victims or not is_volatile or not info.get("maxmemory"):
                return needed + _ASK_AFTER
            used = info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)
            rooms.append(info["maxmemory"] - used - _OVERHEAD_BYTES)
        return max(rooms, default=needed)

    def _warn(self, consequence: str) -> None:
        if not self._has_warned:
            self._has_warned, address = True, self._server.address
            log.warning('storage "redis": %s never evicts these records: %s.', address, consequence)
