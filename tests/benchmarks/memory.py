"""Saves and loads of an 8B model's blocks through `memory`: from a GPU if there is one."""

import itertools
import time
from collections.abc import Iterator, Mapping

import attrs
import torch

from tests.benchmarks import _gpu
from tests.benchmarks._storage import load_all, save_all
from xferkit.errors import TransferError
from xferkit.registry import Registry
from xferkit.tools.bench.harness import BenchSetup, Case, Contender, beside_busy_thread, median_time


def cases(setup: BenchSetup) -> Iterator[Case]:
    # A GPU gets four times the size, which by default is the cache of 8,192 tokens.
    on_gpu = torch.cuda.is_available()
    large = attrs.evolve(setup, size=4 * setup.size) if on_gpu else setup
    for heads, blocks_a_key in ((8, 1), (1, 1), (1, 16)):
        yield from _shape(large, heads, blocks_a_key)
    if on_gpu:
        yield from _layers(large)
    for tiers in (["memory"], ["memory", "file"], ["file"]):
        yield from _beside_python(large, tiers)


def _shape(setup: BenchSetup, heads: int, blocks_a_key: int) -> Iterator[Case]:
    page = _gpu.page_bytes(heads)
    data, other = (_gpu.Scattered(page, setup.size, blocks_a_key) for _ in range(2))
    name = f"{data.nbytes >> 20} MiB, {heads} KV heads, {blocks_a_key} blocks a key"
    if data.cache.device.type == "cuda" and Registry(setup.config).settings.packing:
        name += ", packed"
    # The tier is full and every save has new keys, so the figures include eviction.
    with _gpu.connect(setup, ["memory"], 7 * data.nbytes // 2) as connector:
        serial = itertools.count()
        for _ in range(6):  # Enough to fill it with packed records too.
            save_all(connector, data.values(next(serial)))
        kept = other.values("kept")

        def save() -> float:
            values = data.values(next(serial))
            return median_time(lambda: save_all(connector, values))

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
        loads = {"memory": lambda: load_all(connector, kept), **inward}
        yield Case(f"memory load, {name}", data.nbytes, loads)
        yield Case(f"memory both ways, {name}", 2 * data.nbytes, {"memory": both, **together})


def _layers(setup: BenchSetup) -> Iterator[Case]:
    data = _gpu.Scattered(_gpu.page_bytes(8), setup.size, 64)
    values = data.values("prompt")
    with _gpu.connect(setup, ["memory"], 2 * data.nbytes) as connector:
        data.check_round_trip(connector, values)

        def until(layer: int) -> float:
            times: list[float] = []
            began = time.perf_counter()
            connector.load(
                values, values, on_layer=lambda _: times.append(time.perf_counter())
            ).result()
            return times[layer] - began

        contenders = {"first layer": lambda: until(0), "last layer": lambda: until(-1)}
        yield Case("memory load by layer, 64 blocks a key", 0, contenders)


def _beside_python(setup: BenchSetup, tiers: list[str]) -> Iterator[Case]:
    data = _gpu.Scattered(_gpu.page_bytes(8), setup.size, 4)
    values = data.values("prompt")
    with _gpu.connect(setup, tiers, 2 * data.nbytes) as connector:
        data.check_round_trip(connector, values)

        def alone() -> float:
            return median_time(lambda: load_all(connector, values))

        contenders = {"beside a busy thread": lambda: beside_busy_thread(alone), "alone": alone}
        yield Case(f"load from {' and '.join(tiers)}, on tmpfs", data.nbytes, contenders)


def _baselines(data: _gpu.Scattered) -> list[Mapping[str, Contender]]:
    """Those for a save, for a load, and for both at once."""
    if data.cache.device.type == "cuda":
        link = _gpu.Link(data)
        both = {"contiguous copy": lambda: link.copy(to_host=True, to_gpu=True)}
        return [link.baselines(to_host=True), link.baselines(to_host=False), both]
    source, target = torch.ones((2, data.nbytes), dtype=torch.uint8).numpy()

    def copy(times: int = 1) -> None:
        for _ in range(times):
            target[:] = source

    return [{"memcpy": copy}, {"memcpy": copy}, {"memcpy": lambda: copy(2)}]
