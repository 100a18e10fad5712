"""Saves and loads of an 8B model's blocks through `memory`: from a GPU if there is one."""

import itertools
import time
from collections.abc import Iterator

import attrs
import torch

from xferkit.bench.harness import Case, Contender, Setup
from xferkit.bench.suites import _gpu
from xferkit.errors import TransferError


def cases(setup: Setup) -> Iterator[Case]:
    # A GPU gets four times the size, which by default is the cache of 8,192 tokens.
    on_gpu = torch.cuda.is_available()
    large = attrs.evolve(setup, size=4 * setup.size) if on_gpu else setup
    for heads, blocks_a_key in ((8, 1), (1, 1), (1, 16)):
        yield from _shape(large, heads, blocks_a_key)
    if on_gpu:
        yield from _shape(setup, 8, 1)


def _shape(setup: Setup, heads: int, blocks_a_key: int) -> Iterator[Case]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data, other = (
        _gpu.Scattered(_gpu.page_bytes(heads), setup.size, blocks_a_key, device) for _ in range(2)
    )
    name = f"{data.nbytes >> 20} MiB, {heads} KV heads, {blocks_a_key} blocks a key"
    # The tier is full and every save has new keys, so the figures include eviction.
    with _gpu.connect(setup, "memory", 7 * data.nbytes // 2) as connector:
        serial = itertools.count()
        for _ in range(3):
            _gpu.save(connector, data.values(next(serial)))
        kept = other.values("kept")

        def save() -> float:
            values = data.values(next(serial))
            began = time.perf_counter()
            _gpu.save(connector, values)
            return time.perf_counter() - began

        def both() -> float:
            values = data.values(next(serial))
            began = time.perf_counter()
            saving, loading = connector.save(values), connector.load(kept, into=kept)
            if not all(saving.result().values()) or len(loading.result()) < len(kept):
                raise TransferError("a save or a load in the benchmark failed. See the log.")
            return time.perf_counter() - began

        outward, inward, together = _baselines(data)
        yield Case(f"memory save, {name}", data.nbytes, {"memory": save, **outward})
        other.check_round_trip(connector, kept)
        loads = {"memory": lambda: _gpu.load(connector, kept), **inward}
        yield Case(f"memory load, {name}", data.nbytes, loads)
        yield Case(f"memory both ways, {name}", 2 * data.nbytes, {"memory": both, **together})


def _baselines(data: _gpu.Scattered) -> list[dict[str, Contender]]:
    if data.cache.device.type == "cuda":
        link = _gpu.Link(data)
        both: Contender = lambda: link.copy(True, True)  # noqa: E731
        return [link.baselines(True), link.baselines(False), {"contiguous copy": both}]
    source, target = torch.ones((2, data.nbytes), dtype=torch.uint8).numpy()

    def copy(times: int = 1) -> None:
        for _ in range(times):
            target[:] = source

    return [{"memcpy": copy}, {"memcpy": copy}, {"memcpy": lambda: copy(2)}]
