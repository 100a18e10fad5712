"""Scattered pages, laid out alike for every contender of the write benchmarks."""

import numpy as np
import numpy.typing as npt
import xxhash

from xferkit.staging.regions import Region
from xferkit.staging.values import Blocks, PagedCache

PAGE_BYTES = 32 << 10
LAYERS = 32


def rounded(size: int) -> int:
    return max(size // (LAYERS * PAGE_BYTES), 1) * LAYERS * PAGE_BYTES


class Pages:
    """A cache, and half of its blocks in random order."""

    def __init__(self, size: int, *, source: bool) -> None:
        count = rounded(size) // (LAYERS * PAGE_BYTES)
        self.region = Region.allocate(2 * rounded(size))
        random = np.random.default_rng(int(source))
        ids = random.permutation(2 * count)[:count]
        layers = self.region.tensor.view(LAYERS, 2 * count, PAGE_BYTES)
        self.blocks: Blocks = PagedCache(list(layers)).blocks(ids)
        # Each page's number within the region, in packed order.
        self.numbers = (np.arange(LAYERS)[:, None] * 2 * count + ids).ravel()
        self._rows = self.region.tensor.numpy().reshape(-1, PAGE_BYTES)
        self._rows[:] = random.integers(256, size=PAGE_BYTES, dtype=np.uint8) if source else 0
        if source:
            self._rows.view(np.int64)[:, 0] = np.arange(len(self._rows))
            self.sent_digest = self.digest()

    @property
    def addresses(self) -> npt.NDArray[np.int64]:
        return self.region.address + self.numbers * PAGE_BYTES

    def prepare(self) -> None:
        """Spoils a destination, so that only a real transfer restores its digest."""
        self._rows[:, ::4096] ^= 0xFF

    def digest(self) -> int:
        state = xxhash.xxh3_64()
        for number in self.numbers:
            state.update(self._rows[number])
        return state.intdigest()
