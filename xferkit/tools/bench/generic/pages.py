"""Scattered pages, laid out alike for every contender in a push."""

import numpy as np
import torch
import xxhash

from xferkit.staging.regions import Region
from xferkit.staging.values import Blocks, PagedCache

PAGE_BYTES = 32 << 10
LAYERS = 32


def rounded(size: int) -> int:
    return max(size // (LAYERS * PAGE_BYTES), 1) * LAYERS * PAGE_BYTES


class Pages:
    """A cache, and half of its blocks in random order. They hold normally distributed bf16, which
    packs about as KV does."""

    def __init__(self, size: int, *, source: bool, device: str = "cpu") -> None:
        count = rounded(size) // (LAYERS * PAGE_BYTES)
        self.region = Region.allocate(2 * rounded(size))
        random = np.random.default_rng(1 if source else 0)
        ids = random.permutation(2 * count)[:count]
        # Each page's number within the region, in packed order.
        self.numbers = (np.arange(LAYERS)[:, None] * 2 * count + ids).ravel()
        rows = self.region.tensor.numpy().reshape(-1, PAGE_BYTES)
        if source:
            rows[:] = torch.randn(PAGE_BYTES // 2, dtype=torch.bfloat16).view(torch.uint8).numpy()
            rows.view(np.int64)[:, 0] = np.arange(len(rows))
        else:
            rows[:] = 0
        self._layers = self.region.tensor.view(LAYERS, 2 * count, PAGE_BYTES).to(device)
        self.blocks: Blocks = PagedCache(list(self._layers.view(torch.bfloat16))).blocks(ids)
        self.sent_digest = self.digest()

    def prepare(self) -> None:
        """Spoils a destination, so that only a real transfer restores its digest."""
        self._layers[:, :, ::4096] ^= 0xFF
        if self._layers.is_cuda:
            torch.cuda.synchronize(self._layers.device)

    def digest(self) -> int:
        rows = self._layers.cpu().numpy().reshape(-1, PAGE_BYTES)
        state = xxhash.xxh3_64()
        for number in self.numbers:
            state.update(rows[number])
        return state.intdigest()
