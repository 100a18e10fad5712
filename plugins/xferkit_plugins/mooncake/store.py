"""Keeps records in Mooncake Store, moved straight between slots and other hosts' memory.

A read takes a lease on its record, and the master frees no memory under a lease unless it is forced
to. A write or a delete cannot wait seconds for that, so it does force it, and the reader may then
see a mixture. So it first leaves a *seal* beside the record, with the checksum of what comes next,
and a reader that finds a seal after its transfer checks what it got. Other records have none.
"""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from xferkit import Region, Slot, TransferError, backoff, checksum
from xferkit_plugins.mooncake.options import Options
from xferkit_plugins.mooncake.store_client import StoreClient

T = TypeVar("T")

# Over 2,048 transfers in flight to one peer can wedge it for good.
_BATCH = 64
_BATCHES_AT_ONCE = 15
_MAX_SPINNERS = 4
_SEAL_BYTES = 8
# Mooncake stops waiting for a transfer after 60 s, but does not stop the transfer.
_GIVES_UP_AFTER = 59.0
# How long a write waits for another of the same record, before it takes that one for dead.
_RIVAL_WAIT = 2.0
# The master evicts in the background once it has refused a write.
_ROOM_WAIT = 0.2
# A record that was written or touched is not touched again for one to two times this long.
_FRESH_SECONDS = 5.0

_NO_ROOM, _TOO_SMALL, _BEING_WRITTEN, _ABSENT, _LEASED = -200, -600, -703, -704, -706
_LEASE_EXPIRED, _TRANSFER_FAILED = -707, -800
# A call failed or timed out, or this master is not the leader.
_MASTER_SILENT = {-900, -901, -1010, -1011}
_REASONS = {
    _NO_ROOM: "the store has no room. Set mooncake.segment_size, or add a mooncake_client",
    _LEASE_EXPIRED: "the read outlasted its lease. Raise the master's --default_kv_lease_ttl",
    _TRANSFER_FAILED: "the transfer failed. Check the host whose memory holds the record",
}


class _StillMoving(Exception):
    """A transfer that was reported as failed may go on."""


class MooncakeStorage:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._client = StoreClient(options)
        self._lock = threading.Lock()  # Guards the change of client, and `_closed`.
        self._closed = False
        # Mooncake tells rival writers apart by client, so two threads must not seal at once.
        self._sealing = threading.Lock()
        # Each call spins a core while it waits, and would starve the threads that move the bytes.
        spinners = min(max(len(os.sched_getaffinity(0)) // 4, 1), _MAX_SPINNERS)
        self._getting, self._putting = threading.Semaphore(spinners), threading.Semaphore(spinners)
        # The names of the present period and of the one before, and when the present one ends.
        self._fresh, self._fresh_before, self._fresh_until = set[str](), set[str](), 0.0
        # A batch in flight owns one row of seals.
        row = _BATCH * _SEAL_BYTES
        seals = Region.allocate(_BATCHES_AT_ONCE * row)
        self._rows: SimpleQueue[Slot] = SimpleQueue()
        for at in range(0, seals.nbytes, row):
            self._rows.put(seals.slot(at, row))

    def contains(self, names: Sequence[str]) -> list[bool]:
        if not names:
            return []
        with self._use() as client:
            codes = _answered(client.store.batch_is_exist(_keys(names)))
        for error in filter(None, map(_error, set(codes) - {_ABSENT, _BEING_WRITTEN})):
            raise error
        return [code == 1 for code in codes]

    def touch(self, names: Sequence[str]) -> None:
        """The master takes a lookup for a use. It also leases the record, and a store that is full
        of leased records takes no write. So a record that was just written is left alone."""
        self.contains(self._freshen(names))

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        return self._in_batches(self._read, names, slots)

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        latest = dict(zip(names, slots, strict=True))
        errors = self._in_batches(self._write, list(latest), list(latest.values()))
        self._freshen(names)
        return list(map(dict(zip(latest, errors, strict=True)).__getitem__, names))

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        return self._in_batches(self._delete, names, [])

    def stats(self) -> dict[str, str]:
        return {"protocol": self._options.protocol, "master": str(self._options.master)}

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._client.retire()

    def _freshen(self, names: Sequence[str]) -> list[str]:
        """Notes that these are used now, and gives those that had not just been."""
        if (now := time.monotonic()) > self._fresh_until:
            is_next_period = now < self._fresh_until + _FRESH_SECONDS
            self._fresh, self._fresh_before = set(), self._fresh if is_next_period else set()
            self._fresh_until = now + _FRESH_SECONDS
        others = list(set(names) - self._fresh - self._fresh_before)
        self._fresh.update(others)
        return others

    @contextlib.contextmanager
    def _use(self) -> Iterator[StoreClient]:
        with self._lock:
            if self._client.closed.is_set() and not self._closed:
                self._client = StoreClient(self._options)
            client = self._client
        try:
            with client:
                yield client
        except _StillMoving:
            # Nothing but the end of its client stops a transfer.
            client.retire()
            client.closed.wait()
            raise TransferError("a transfer was stuck, so the store is joined anew") from None

    def _in_batches(
        self, action: Callable[..., list[T]], names: Sequence[str], slots: Sequence[Slot]
    ) -> list[T]:
        results: list[T] = []
        row = self._rows.get()
        try:
            with self._use() as client:
                # RDMA pins what is registered, so a process that only looks keys up never does.
                client.register([row.region, *(slot.region for slot in slots)])
                for at in range(0, len(names), _BATCH):
                    keys = _keys(names[at : at + _BATCH])
                    seals = [row.cut(i * _SEAL_BYTES, _SEAL_BYTES) for i in range(len(keys))]
                    results += action(client, keys, slots[at : at + _BATCH], seals)
        finally:
            self._rows.put(row)
        return results

    def _read(
        self, client: StoreClient, keys: list[str], slots: Sequence[Slot], seals: list[Slot]
    ) -> list[int | Exception | None]:
        with self._getting:
            sizes = _move(client.store.batch_get_into, keys, slots)
        results: list[int | Exception | None] = []
        for key, slot, size in zip(keys, slots, sizes, strict=True):
            if size == _TOO_SMALL:
                (size,) = _answered([client.store.get_size(key)])
                if 0 <= size <= slot.nbytes:  # It was replaced by one that fits, and was not read.
                    size = _ABSENT
            absent = size in (_ABSENT, _BEING_WRITTEN)
            results.append(None if absent else _error(size) or size)
        hits = [i for i, size in enumerate(sizes) if size > 0]
        codes = _move(client.store.batch_get_into, _seal_keys(keys, hits), [seals[i] for i in hits])
        for i, code in zip(hits, codes, strict=True):
            if code >= 0 and seals[i].view != _seal(slots[i].cut(0, sizes[i])):
                results[i] = None
            elif code < 0 and code != _ABSENT:
                # A seal that is being written or replaced says that its record is too.
                is_changing = code in (_BEING_WRITTEN, _LEASE_EXPIRED)
                results[i] = None if is_changing else _error(code)
        return results

    def _write(
        self, client: StoreClient, keys: list[str], slots: Sequence[Slot], seals: list[Slot]
    ) -> list[Exception | None]:
        codes = self._vacate(client, keys)
        # A put keeps the record of a rival that got in meanwhile, as if that one had come second.
        free = [i for i, code in enumerate(codes) if not code]
        with self._putting:
            stored = _move(
                client.store.batch_put_from,
                [keys[i] for i in free],
                [slots[i] for i in free],
                client.for_records,
            )
        for i, code in zip(free, stored, strict=True):
            codes[i] = code
        if leased := [i for i, code in enumerate(codes) if code == _LEASED]:
            for i in leased:
                seals[i].view[:] = _seal(slots[i])
            with self._sealing:
                ready = self._force_out(client, keys, leased, seals, codes)
                self._write_sealed(client, keys, ready, slots, seals, codes)
            if written := [i for i in ready if not codes[i]]:
                _lease_anew(client, _seal_keys(keys, written))
        return list(map(_error, codes))

    def _delete(
        self, client: StoreClient, keys: list[str], _: Sequence[Slot], seals: list[Slot]
    ) -> list[Exception | None]:
        codes = self._vacate(client, keys)
        if leased := [i for i, code in enumerate(codes) if code == _LEASED]:
            for i in leased:
                seals[i].view[:] = bytes(_SEAL_BYTES)
            with self._sealing:
                self._force_out(client, keys, leased, seals, codes)
                if unfinished := [i for i in leased if codes[i] == _BEING_WRITTEN]:
                    # That put may still end, and bring its record back. The master removes no such
                    # record, but it lets an upsert take the place of one.
                    names, filler = [keys[i] for i in unfinished], [seals[i] for i in unfinished]
                    _move(client.store.batch_upsert_from, names, filler, client.for_seals)
                    self._force_out(client, keys, unfinished, seals, codes)
        # A put that is unfinished even now began after this call did.
        return [None if code == _BEING_WRITTEN else _error(code) for code in codes]

    def _vacate(self, client: StoreClient, keys: list[str]) -> list[int]:
        """Removes each record and its seal. Gives 0, `_LEASED` if that needs force, or an error."""
        codes = [0] * len(keys)
        todo = list(range(len(keys)))
        for _ in backoff(_RIVAL_WAIT, first=0.001, longest=0.05):
            both = _answered(
                client.store.batch_remove([keys[i] for i in todo] + _seal_keys(keys, todo))
            )
            for i, *pair in zip(todo, both[: len(todo)], both[len(todo) :], strict=True):
                problems = set(pair) - {0, _ABSENT}
                codes[i] = _BEING_WRITTEN if _BEING_WRITTEN in pair else min(problems, default=0)
            if not (todo := [i for i in todo if codes[i] == _BEING_WRITTEN]):
                break
        return [_LEASED if code == _BEING_WRITTEN else code for code in codes]

    def _force_out(
        self,
        client: StoreClient,
        keys: list[str],
        which: list[int],
        seals: list[Slot],
        codes: list[int],
    ) -> list[int]:
        """Removes records under their readers, sets their `codes`, and says which are gone
        or only await the end of a put."""
        seal_keys = _seal_keys(keys, which)
        # If a seal fails the record must go all the same, and the core's checksum has to serve.
        _move(
            client.store.batch_upsert_from, seal_keys, [seals[i] for i in which], client.for_seals
        )
        # A lease of its own makes the seal outlast the readers, and tells the next writer of them.
        _answered(client.store.batch_is_exist(seal_keys))
        removed = _answered(client.store.batch_remove([keys[i] for i in which], True))
        for i, code in zip(which, removed, strict=True):
            codes[i] = 0 if code == _ABSENT else code
        return [i for i in which if codes[i] in (0, _BEING_WRITTEN)]

    def _write_sealed(
        self,
        client: StoreClient,
        keys: list[str],
        which: list[int],
        slots: Sequence[Slot],
        seals: list[Slot],
        codes: list[int],
    ) -> None:
        """A seal and its record go in one batch, so a rival that replaces either fails it."""
        for _ in backoff(_RIVAL_WAIT, first=0.005, longest=0.08):
            both = _move(
                client.store.batch_upsert_from,
                _seal_keys(keys, which) + [keys[i] for i in which],
                [seals[i] for i in which] + [slots[i] for i in which],
                client.for_records,
            )
            for i, *pair in zip(which, both[: len(which)], both[len(which) :], strict=True):
                codes[i] = min(pair)
            which = [i for i in which if codes[i] not in (0, _NO_ROOM, _TRANSFER_FAILED)]
            if not which:
                return


def _lease_anew(client: StoreClient, seal_keys: list[str]) -> None:
    """A seal that was taken over from a rival has lost its lease, so the next write would remove it
    under the readers. The master gives no lease while a rival is writing it. If a third writer
    removes the seal just before this, the core's checksum has to serve."""
    for _ in backoff(_RIVAL_WAIT, first=0.001, longest=0.05):
        codes = _answered(client.store.batch_is_exist(seal_keys))
        seal_keys = [key for key, code in zip(seal_keys, codes, strict=True) if code != 1]
        if not seal_keys:
            return


def _keys(names: Sequence[str]) -> list[str]:
    return [f"xferkit/{name}" for name in names]


def _seal_keys(keys: list[str], which: list[int]) -> list[str]:
    return [f"{keys[i]}/seal" for i in which]


def _seal(slot: Slot) -> bytes:
    return checksum(slot.view).to_bytes(_SEAL_BYTES, "little")


def _answered(codes: list[int]) -> list[int]:
    if not _MASTER_SILENT.isdisjoint(codes):
        raise ConnectionError("mooncake_master does not answer. It is used again once it is back.")
    return codes


def _move(
    call: Callable[..., list[int]], keys: list[str], slots: Sequence[Slot], *placement: Any
) -> list[int]:
    """Tries again what found no room: a write while the master evicts, or a read from disk while
    others fill the client's buffer. It goes on for as long as some get through."""
    codes = [_NO_ROOM] * len(keys)
    refused = list(range(len(keys)))
    while refused:
        for _ in backoff(_ROOM_WAIT, first=0.02, longest=0.1):
            began = time.monotonic()
            memory = [slots[i].address for i in refused], [slots[i].nbytes for i in refused]
            results = call([keys[i] for i in refused], *memory, *placement)
            # A failure that comes sooner is the engine's own report that the transfer has ended.
            if min(results) < 0 and time.monotonic() - began > _GIVES_UP_AFTER:
                raise _StillMoving
            if set(_answered(results)) != {_NO_ROOM}:
                break
        else:
            break
        for i, code in zip(refused, results, strict=True):
            codes[i] = code
        refused = [i for i in refused if codes[i] == _NO_ROOM]
    return codes


def _error(code: int) -> Exception | None:
    if code >= 0:
        return None
    reason = _REASONS.get(code, "see Mooncake's log on stderr")
    return OSError(errno.ENOSPC if code == _NO_ROOM else errno.EIO, f"error {code}: {reason}")
