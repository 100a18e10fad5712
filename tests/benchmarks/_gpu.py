"""What the GPU benchmarks share: an 8B model's cache, a scratch `memory` tier, and baselines."""

import contextlib
import ctypes
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from tests.benchmarks._storage import load_all, save_all
from xferkit.config.config import Config
from xferkit.connector import Connector
from xferkit.errors import TransferError, Unavailable
from xferkit.staging.values import Blocks, PagedCache
from xferkit.tools.bench.harness import BenchSetup, Contender

LAYERS, HEAD_SIZE, BLOCK_TOKENS = 32, 128, 16


def require() -> None:
    if not torch.cuda.is_available():
        raise Unavailable("this benchmark needs a CUDA device", "Run it on a machine with one.")


def page_bytes(heads: int) -> int:
    return heads * BLOCK_TOKENS * 2 * HEAD_SIZE * 2


class Scattered:
    """About `nbytes` of random blocks, in a cache twice as large, as the values of some keys.
    They are on the GPU if there is one.

    They are normally distributed bf16, which packs about as KV does. So with `packing` on, a
    connector moves fewer bytes than `Link` does, and its speed counts the bytes before packing.
    """

    def __init__(self, page: int, nbytes: int, blocks_a_key: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        keys = max(nbytes // (LAYERS * page * blocks_a_key), 1)
        count = keys * blocks_a_key
        shape = (2 * count, page // 2)
        self.cache = PagedCache(
            [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(LAYERS)]
        )
        self.ids = np.random.default_rng(0).permutation(2 * count)[:count].reshape(keys, -1)
        self.blocks = [self.cache.blocks(ids) for ids in self.ids]
        self.nbytes = count * self.cache.block_bytes
        if device == "cuda":
            torch.cuda.synchronize()

    def values(self, prefix: object) -> dict[str, Blocks]:
        return {f"{prefix}-{index:064x}": blocks for index, blocks in enumerate(self.blocks)}

    def check_round_trip(self, connector: Connector, values: Mapping[str, Blocks]) -> None:
        """Saves, wipes and loads, so that no figure comes from a path that moves wrong bytes."""
        ids = torch.from_numpy(self.ids.ravel()).to(self.cache.device)
        before = [layer[ids] for layer in self.cache.layers]
        save_all(connector, values)
        for layer in self.cache.layers:
            layer[ids] = 0
        load_all(connector, values)
        if not all(map(torch.equal, before, (layer[ids] for layer in self.cache.layers))):
            raise TransferError("the benchmark loaded other bytes than it saved")


@contextlib.contextmanager
def connect(setup: BenchSetup, tiers: list[str], capacity: int) -> Iterator[Connector]:
    """A connector on `memory`, `file` or both, in a scratch directory on tmpfs."""
    with tempfile.TemporaryDirectory("", "xferkit-bench-", "/dev/shm") as directory:
        places = {"memory": {"directory": directory}, "file": {"path": f"{directory}/store"}}
        options = {tier: {**places[tier], "capacity": max(capacity, 256 << 20)} for tier in tiers}
        config = Config(**setup.config).narrow(
            storage=tiers, transport=None, listen=None, **options
        )
        with Connector(**config) as connector:
            yield connector


class Link:
    """The baselines for one `Scattered`, each to pinned memory and back."""

    def __init__(self, data: Scattered) -> None:
        self._host = torch.empty((2, data.nbytes), dtype=torch.uint8, pin_memory=True)
        self._device = torch.randint(256, (2, data.nbytes), dtype=torch.uint8, device="cuda")
        self._streams = torch.cuda.Stream(), torch.cuda.Stream()
        page = data.cache.page_bytes[0]
        bases = np.array([layer.data_ptr() for layer in data.cache.layers])
        self._pages = (bases[None, :, None] + data.ids[:, None, :] * page).ravel()
        self._packed = self._host.data_ptr() + np.arange(len(self._pages)) * page
        self._sizes = np.full_like(self._pages, page)
        self._batch(to_host=True)

    def baselines(self, to_host: bool) -> dict[str, Contender]:
        return {
            "contiguous copy": lambda: self.copy(to_host, not to_host),
            "cuMemcpyBatchAsync": lambda: self._batch(to_host),
        }

    def copy(self, to_host: bool, to_gpu: bool) -> None:
        if to_host:
            with torch.cuda.stream(self._streams[0]):
                self._host[1].copy_(self._device[1], non_blocking=True)
        if to_gpu:
            with torch.cuda.stream(self._streams[1]):
                self._device[0].copy_(self._host[0], non_blocking=True)
        torch.cuda.synchronize()

    def _batch(self, to_host: bool) -> None:
        ends = (self._packed, self._pages) if to_host else (self._pages, self._packed)
        # The source is read in stream order (1), or, from the host, at any time (3).
        attributes = (ctypes.c_int * 6)(1 if to_host else 3)
        error = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync(
            *(ctypes.c_void_p(array.ctypes.data) for array in (*ends, self._sizes)),
            ctypes.c_size_t(len(self._sizes)),
            attributes,
            (ctypes.c_size_t * 1)(),
            ctypes.c_size_t(1),
            (ctypes.c_size_t * 1)(),
            ctypes.c_void_p(self._streams[0].cuda_stream),
        )
        if error:
            raise TransferError(f"cuMemcpyBatchAsync gave the error {error}")
        self._streams[0].synchronize()
