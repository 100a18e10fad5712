"""Keeps the schedulers of `external_launcher` in step.

There each rank has a scheduler of its own, and all must decide alike, or their model steps no
longer match. So all that depends on timing is exchanged before any scheduler acts on it: the first
rank's lookups, and what each worker reports. Every rank must make the same calls in the same order.
"""

import itertools
from collections import Counter
from typing import TypeVar

import attrs
import msgspec
import torch.distributed
from vllm.distributed import get_tp_group

from xferkit.vllm.kv.commands import KVReport

T = TypeVar("T")


class Lockstep:
    def __init__(self) -> None:
        self._group = get_tp_group()
        self.leads = self._group.rank_in_group == 0
        # Each rank has its own name for a request, so loads are known by the order of their start.
        self._loads: dict[str, str] = {}
        self._numbers = map(str, itertools.count())
        self._ranks_ended: Counter[str] = Counter()
        self._unsent = KVReport()

    def gather(self, own: T, kind: type[T]) -> list[T]:
        """Each rank's value. The waits have the deadline of vLLM's own process group."""
        data = msgspec.msgpack.encode(own)
        sizes = self._all_gather(torch.tensor([len(data)], device="cpu")).flatten().tolist()
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        rows = zip(self._all_gather(padded).numpy(), sizes, strict=True)
        return [msgspec.msgpack.decode(row[:size].data, type=kind) for row, size in rows]

    def load_began(self, name: str) -> None:
        self._loads[name] = next(self._numbers)

    def merge(
        self, report: KVReport, ended: set[str], *, awaited: bool
    ) -> tuple[KVReport, set[str]]:
        """All ranks' reports as one, and the loads that have now ended on all of them. A step in
        which no report is `awaited` costs no exchange."""
        self._unsent = self._unsent.aggregate(report)
        foreign = ended - self._loads.keys()  # Another connector's, under `MultiConnector`.
        if not (awaited or self._loads):
            return KVReport(), foreign
        own, self._unsent = _renamed(self._unsent, self._loads), KVReport()
        names, merged = {number: name for name, number in self._loads.items()}, KVReport()
        own_ended = [self._loads[name] for name in ended - foreign]
        for theirs, numbers in self.gather((own, own_ended), tuple[KVReport, list[str]]):
            merged = merged.aggregate(_renamed(theirs, names))
            self._ranks_ended.update(names[number] for number in numbers)
        ended = {name for name, n in self._ranks_ended.items() if n == self._group.world_size}
        for name in ended:
            del self._loads[name], self._ranks_ended[name]
        return merged, ended | foreign

    def _all_gather(self, own: torch.Tensor) -> torch.Tensor:
        every = own.new_empty(self._group.world_size, len(own))
        torch.distributed.all_gather(list(every), own, self._group.cpu_group)
        return every


def _renamed(report: KVReport, names: dict[str, str]) -> KVReport:
    return attrs.evolve(
        report,
        sound_tokens=[(names[name], tokens) for name, tokens in report.sound_tokens],
        faults=[(names[name], tier, fault) for name, tier, fault in report.faults],
        load_seconds=[(names[name], seconds) for name, seconds in report.load_seconds],
    )
