"""Reads a request trace, and replays it on one tier alone, to compare its eviction with LRU.

A block of the trace is stored as a tiny value, since hits depend only on how many fit. The calls
are those of the vLLM adapter, with no GPU cache in front. They are made one after another, as fast
as possible, in the order that the trace's times give. `hits.py` has the replay behind an engine.
"""

import contextlib
import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import msgspec
import torch

from xferkit.config.config import Config
from xferkit.config.options import with_role
from xferkit.connector import Connector
from xferkit.contracts.storage import Bounded, Evicting
from xferkit.errors import InputError
from xferkit.registry import Registry
from xferkit.staging.values import PagedCache
from xferkit.store.record import HEADER_BYTES
from xferkit.tools.bench.harness import require
from xferkit.tools.trial import one_tier

# The most blocks that fit in a tier of 8 GiB.
MAX_BLOCKS = 1 << 20

_VALUE_BYTES = 4096
_RECORD_BYTES = HEADER_BYTES + _VALUE_BYTES
# What an engine computes and saves in one step, if a block has 512 tokens.
_BLOCKS_A_STEP = 16
_MILLISECONDS_A_TOKEN = 30


class Request(msgspec.Struct):
    """A line of a trace. An id stands for a block together with all that comes before it."""

    hash_ids: list[int | str]
    timestamp: float = 0
    output_length: int = 0


@attrs.frozen
class Point:
    tier: str
    blocks: int
    # Blocks loaded, over blocks asked for.
    hit_ratio: float
    lru_hit_ratio: float


class Cache(Protocol):
    def load_prefix(self, keys: Sequence[str]) -> int: ...

    def save(self, keys: Sequence[str]) -> None: ...

    def touch(self, keys: Sequence[str]) -> None: ...


def read_trace(path: Path) -> list[Request]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Unpack or convert it first.") from None
    requests = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                requests.append(msgspec.json.decode(line, type=Request))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}: {error}. "
                'A line is one request, like {"hash_ids": [0, 1]}.'
            ) from None
    if not any(request.hash_ids for request in requests):
        raise InputError(f"{path} has no request with any hash_ids.")
    return sorted(requests, key=lambda request: request.timestamp)


def default_sizes(requests: Sequence[Request]) -> list[int]:
    """From 1,000 blocks, by fours, while they cannot hold the whole trace."""
    distinct = len({block for request in requests for block in request.hash_ids})
    return [size for size in (1000 * 4**n for n in range(6)) if size < distinct] or [1000]


def measure(
    requests: Sequence[Request],
    values: Mapping[str, Any],
    tier: str,
    blocks: int,
    scratch: Path,
    advance: Callable[[], None],
) -> Point:
    """`advance` is called after each request."""
    with open_tier(values, tier, blocks, scratch) as connector:
        hit_ratio = replay(requests, TierCache(connector), advance)
    return Point(tier, blocks, hit_ratio, replay(requests, LruCache(blocks)))


def replay(
    requests: Sequence[Request], cache: Cache, advance: Callable[[], None] = lambda: None
) -> float:
    hits = 0
    # A heap of the requests that are still answering: when each ends, its number, and its keys.
    decoding: list[tuple[float, int, list[str]]] = []
    for number, request in enumerate(requests):
        while decoding and decoding[0][0] <= request.timestamp:
            cache.touch(heapq.heappop(decoding)[2])
        keys = list(map(str, dict.fromkeys(request.hash_ids)))
        found = cache.load_prefix(keys)
        hits += found
        for start in range(found, len(keys), _BLOCKS_A_STEP):
            cache.save(keys[start : start + _BLOCKS_A_STEP])
        cache.touch(keys)
        if request.output_length and request.timestamp:
            ends_at = request.timestamp + request.output_length * _MILLISECONDS_A_TOKEN
            heapq.heappush(decoding, (ends_at, number, keys))
        advance()
    return hits / sum(len(set(request.hash_ids)) for request in requests)


class TierCache:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._block = PagedCache([torch.zeros((1, _VALUE_BYTES), dtype=torch.uint8)]).blocks([0])

    def load_prefix(self, keys: Sequence[str]) -> int:
        found = [*self._connector.contains(keys), False].index(False)
        into = dict.fromkeys(keys[:found], self._block)
        return len(self._connector.load(into, into).result()) if into else 0

    def save(self, keys: Sequence[str]) -> None:
        saving = self._connector.save(dict.fromkeys(keys, self._block), overwrite=False)
        require(all(saving.result().values()), "a save in the replay failed. See the log.")

    def touch(self, keys: Sequence[str]) -> None:
        self._connector.touch(dict.fromkeys(keys, _VALUE_BYTES)).result()


class LruCache:
    """Plain LRU, which also takes a prefix's tail before its head."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._oldest_first: OrderedDict[str, None] = OrderedDict()

    def load_prefix(self, keys: Sequence[str]) -> int:
        found = [*map(self._oldest_first.__contains__, keys), False].index(False)
        self.touch(keys[:found])
        return found

    def save(self, keys: Sequence[str]) -> None:
        self._oldest_first.update(dict.fromkeys(keys))
        self.touch(keys)
        while len(self._oldest_first) > self._blocks:
            self._oldest_first.popitem(last=False)

    def touch(self, keys: Sequence[str]) -> None:
        for key in filter(self._oldest_first.__contains__, reversed(keys)):
            self._oldest_first.move_to_end(key)


@contextlib.contextmanager
def open_tier(
    values: Mapping[str, Any], tier: str, blocks: int, scratch: Path
) -> Iterator[Connector]:
    """A new tier with room for just that many blocks, apart from any that is in use."""
    registry = Registry(values)
    unset = set(with_role(registry.options_class(tier), "directory")) - set(registry.table(tier))
    config = Config(**one_tier(values, tier, **dict.fromkeys(unset, scratch)))
    capacity = blocks * _RECORD_BYTES
    # A tier may keep its index within its capacity, so that is raised until the blocks fit.
    for _ in range(8):
        with config.scratch(tier, capacity) as area:
            own = one_tier(config, tier, **area.options)
            room = _room(Registry(own), tier) if area.capacity else None
            if room is None:
                break
            if room // _RECORD_BYTES >= blocks:
                with Connector(**own) as connector:
                    yield connector
                return
        capacity += blocks * _RECORD_BYTES - room
    raise InputError(
        f'storage "{tier}" does not evict within a capacity of its own, so there is nothing to '
        'measure. Name "memory" or "file".'
    )


def _room(registry: Registry, tier: str) -> int | None:
    with contextlib.closing(registry.open("storage", tier)) as storage:
        offers = registry.traits(tier).offers
        return storage.capacity if offers(storage, Bounded) and offers(storage, Evicting) else None
