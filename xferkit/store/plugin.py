"""An open storage plugin, whichever capabilities it has. It serves in a helper process too."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from xferkit.contracts import Reporting
from xferkit.contracts.storage import Bounded, Evicting, Listing, Registering, Reordering, Touching
from xferkit.registry import Registry
from xferkit.staging.regions import Region
from xferkit.store.expiry import Sweeper

# More than a tier ever has calls in flight, so that no call's deadline runs while it is queued.
THREADS = 64
# A record starts with its magic and the checksum of its header.
SEAL_BYTES = 16


class StoragePlugin:
    def __init__(self, registry: Registry, name: str) -> None:
        self.storage = registry.open("storage", name)
        self._traits = registry.traits(name)
        self.evicts = self.offers(Evicting) or self.offers(Touching)
        self._names_evicted = self.offers(Evicting)
        self.capacity: int | None = self.storage.capacity if self.offers(Bounded) else None
        self._reports, self._reorders = self.offers(Reporting), self.offers(Reordering)
        tier, ttl = registry.settings.tier(name), registry.settings.ttl
        self._sweeper: Sweeper | None = None
        if ttl and tier and not tier.read_only and self.offers(Listing):
            self._sweeper = Sweeper(name, self.storage, ttl)

    def offers(self, capability: type[Any]) -> bool:
        return self._traits.offers(self.storage, capability)

    def method(self, name: str) -> Callable[..., Any]:
        """Storage that does not count uses has no `reorder`, and its `touch` does the same."""
        if name == "read_seals":
            return lambda names: self.storage.read_starts(names, SEAL_BYTES)
        return getattr(self.storage, "touch" if name == "reorder" and not self._reorders else name)

    def register(self, regions: Iterable[Region]) -> None:
        if self.offers(Registering):
            for region in regions:
                self.storage.register(region)

    def take_evicted(self) -> Sequence[str]:
        return self.storage.take_evicted() if self._names_evicted else ()

    def stats(self) -> Mapping[str, str | int | float]:
        return self.storage.stats() if self._reports else {}

    def close(self) -> None:
        if self._sweeper:
            self._sweeper.close()
        self.storage.close()
