"""Tells a load's caller which layers have arrived."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from xferkit.staging.values import Blocks
from xferkit.store.chunk import Chunk
from xferkit.store.job import Job
from xferkit.store.record import PART_BYTES


class Layers:
    """The caller's function runs on a thread of its own, one layer after another."""

    def __init__(
        self, job: Job[Any], values: Sequence[Blocks], on_layer: Callable[[int], None]
    ) -> None:
        self._job = job
        self._values = values
        self._on_layer = on_layer
        self._parts = [0] * len(values)  # A bit for each part that has arrived.
        self._whole = self._told = 0
        self._telling = False
        self._laggard = len(values) - 1

    def arrived(self, chunk: Chunk) -> None:
        for owner, part in zip(chunk.owners, chunk.parts, strict=True):
            self._parts[owner] |= 1 << part
        # Most calls end at the key that held up the last one, without asking all the others.
        if self._whole_layers(self._laggard) <= self._whole:
            return
        counts = list(map(self._whole_layers, range(len(self._values))))
        self._whole = min(counts)
        self._laggard = len(counts) - 1 - counts[::-1].index(self._whole)
        if not self._telling:
            self._job.spawn(self._tell())

    async def _tell(self) -> None:
        job, self._telling = self._job, True
        while self._told < self._whole:
            job.check()
            await job.loop.on_thread(job.tiers.announcing, self._on_layer, self._told)
            self._told += 1
        self._telling = False

    def _whole_layers(self, owner: int) -> int:
        value, arrived = self._values[owner], self._parts[owner]
        parts = (arrived ^ (arrived + 1)).bit_length() - 1  # Up to the first gap.
        ends, count = value.cache.page_ends, len(value.ids)
        if not parts or not count:
            return len(ends) if parts else 0
        return bisect.bisect_right(ends, parts * PART_BYTES // count)
