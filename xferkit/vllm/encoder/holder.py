"""One rank's inbound work: it holds each output once, for as long as any request may want it.

A push waits in the connector's pool, which is bounded and pushes back, until a request fetches it.
"""

import logging
import threading
import time
from collections.abc import Mapping

import attrs
import torch

from xferkit import Connector
from xferkit.prefix.recent import Recent
from xferkit.vllm.encoder.commands import Fetch, FetchResult, Output, Release
from xferkit.vllm.encoder.instance import EncoderInstance
from xferkit.vllm.encoder.publisher import Label
from xferkit.vllm.encoder.reader import Reader, Reading

log = logging.getLogger("xferkit")

REMEMBERED_TRANSFERS = 8192
_LONGEST_PAUSE = 0.25  # The most seconds between looks for a record that is still being saved.
# vLLM sleeps after a step that has computed nothing, so such a step waits this long for its reads.
_IDLE_PATIENCE = 0.002


@attrs.define
class _Holding:
    """All that is here of one output."""

    push: str | None = None
    own: torch.Tensor | None = None
    # The tensor in vLLM's cache, which could be evicted before the request that needs it runs.
    borrowed: torch.Tensor | None = None
    reading: Reading | None = None
    jobs: set[int] = attrs.Factory(set)
    # Transfers that have come before their requests, and until when those are waited for.
    unclaimed: dict[str, float] = attrs.Factory(dict)


@attrs.define
class _Attempt:
    fetch: Fetch
    started_at: float
    # When to ask the store next. None if that is of no more use.
    look_at: float | None
    look: Reading | None = None


class Holder:
    """Used on the step thread, but for `_arrived`. No method holds up a step that computes."""

    def __init__(
        self, connector: Connector, instance: EncoderInstance, device: torch.device
    ) -> None:
        self._connector = connector
        self._settings, self._hold_timeout = instance.settings, instance.hold_timeout
        self._device = device
        self._reader = Reader(connector, device)
        self._attempts: dict[int, _Attempt] = {}
        self._lock = threading.Lock()  # Guards the four below. The connector is called without.
        self._entries: dict[str, _Holding] = {}
        self._entry_of_job: dict[int, _Holding] = {}
        # The label that each transfer brought, and the transfers whose requests ended before them.
        self._pushed: Recent[str, Label] = Recent(REMEMBERED_TRANSFERS)
        self._claimed: Recent[tuple[str | None, str], bool] = Recent(REMEMBERED_TRANSFERS)
        if instance.receives:
            connector.watch_arrivals(self._arrived)

    def fetch(self, command: Fetch) -> None:
        now = time.monotonic()
        self._attempts[command.job] = _Attempt(command, now, now if command.record else None)
        with self._lock:
            self._join(command.job, command.output.key or f"job {command.job}")

    def value(self, job: int) -> torch.Tensor:
        """The output of a fetch that was reported as held, and has not been released."""
        with self._lock:
            entry = self._entry_of_job[job]
            value = entry.own if entry.borrowed is None else entry.borrowed
        assert value is not None
        return value.to(self._device, non_blocking=True)

    def release(self, command: Release) -> None:
        output = command.output
        with self._lock:
            if command.job is not None:
                self._attempts.pop(command.job, None)
                self._leave(command.job)
            for transfer in command.transfers:
                if (label := self._pushed.get(transfer)) is None:
                    self._claimed[output.alias, transfer] = True
                    self._claimed[output.key, transfer] = True
                elif _is_meant_for(output, label) and label.key in self._entries:
                    self._entries[label.key].unclaimed.pop(transfer, None)

    def poll(
        self, cache: Mapping[str, torch.Tensor], *, is_idle: bool
    ) -> list[tuple[int, FetchResult]]:
        """The fetches that have ended. `cache` is vLLM's."""
        ended = self._advance_all(cache)
        if self._reader.start(_IDLE_PATIENCE if is_idle else 0):
            ended += self._advance_all(cache)
            self._reader.start()
        with self._lock:
            spare = self._sweep(time.monotonic())
        for id in spare:
            self._connector.discard(id)
        return ended

    def close(self) -> None:
        self._reader.close()
        with self._lock:
            self._entries.clear()
            self._entry_of_job.clear()

    def _join(self, job: int, key: str) -> _Holding:
        self._leave(job)
        entry = self._entry_of_job[job] = self._entries.setdefault(key, _Holding())
        entry.jobs.add(job)
        return entry

    def _leave(self, job: int) -> None:
        if entry := self._entry_of_job.pop(job, None):
            entry.jobs.discard(job)

    def _arrived(self, id: str) -> None:
        transfer, alias, key = label = Label.read(id)
        with self._lock:
            self._pushed[transfer] = label
            entry = self._entries.setdefault(key, _Holding())
            claims = [self._claimed.pop((name, transfer), False) for name in (key, alias)]
            if not any(claims):
                entry.unclaimed[transfer] = time.monotonic() + self._hold_timeout
            spare: str | None = id
            if entry.own is None and (entry.jobs or entry.unclaimed):
                spare, entry.push = entry.push, id  # The newer copy expires later.
        if spare:
            self._connector.discard(spare)

    def _advance_all(self, cache: Mapping[str, torch.Tensor]) -> list[tuple[int, FetchResult]]:
        now, ended = time.monotonic(), []
        with self._lock:
            for job, attempt in list(self._attempts.items()):
                if outcome := self._advance(attempt, cache, now):
                    ended.append((job, outcome))
                    del self._attempts[job]
        return ended

    def _advance(
        self, attempt: _Attempt, cache: Mapping[str, torch.Tensor], now: float
    ) -> FetchResult | None:
        output, transfers = attempt.fetch.output, attempt.fetch.transfers
        pushed = [self._pushed[transfer] for transfer in transfers if transfer in self._pushed]
        meant = [label for label in pushed if _is_meant_for(output, label)]
        entry = self._entry_of_job[attempt.fetch.job]
        # An output of unknown content is whatever its transfer brings. What vLLM's cache has under
        # its identifier may be something else, and must not pass for that content.
        adopts = output.key is None and bool(meant)
        if adopts:
            entry = self._join(attempt.fetch.job, meant[0].key)
        _settle(entry, output)
        if entry.own is None and entry.borrowed is None and not adopts:
            cached = cache.get(output.identifier)
            entry.borrowed = cached if output.fits(cached) else None
        if entry.own is not None or entry.borrowed is not None:
            return FetchResult.HELD
        if entry.reading:
            return None
        if entry.push:
            entry.reading, entry.push = self._reader.collect(entry.push), None
            return None
        if pushed and not meant:
            return FetchResult.FOREIGN
        if attempt.look and attempt.look.exception():
            attempt.look_at = None
        may_come = attempt.look_at is not None or (transfers and self._settings.transport)
        waited = now - attempt.started_at
        # A push that has come and is not here has expired, or was made from other content.
        waits = attempt.fetch.promised and may_come and not pushed
        waits = bool(waits) and waited < self._settings.handoff_timeout
        record = attempt.fetch.record
        if record and attempt.look_at is not None and (now >= attempt.look_at or not waits):
            attempt.look_at = now + min(waited / 4, _LONGEST_PAUSE) if waits else None
            attempt.look = entry.reading = self._reader.load(record, output.rows, is_early=waits)
            return None
        return None if waits else FetchResult.MISSING

    def _sweep(self, now: float) -> list[str]:
        """Forgets what nobody wants, and gives the pushes that are to be discarded."""
        spare, room = [], self._settings.pool_size
        for key, entry in reversed(list(self._entries.items())):
            entry.unclaimed = {name: end for name, end in entry.unclaimed.items() if end > now}
            unwanted = False
            if not entry.jobs:
                entry.borrowed = None
                size = 0 if entry.own is None else entry.own.nbytes
                unwanted = not entry.unclaimed or size > room
                if not unwanted:
                    room -= size
            if entry.push and (unwanted or entry.own is not None):
                spare.append(entry.push)
                entry.push = None
            if unwanted:
                del self._entries[key]
        return spare


def _is_meant_for(output: Output, label: Label) -> bool:
    return label.key == output.key or label.alias == output.alias


def _settle(entry: _Holding, output: Output) -> None:
    if entry.reading and entry.reading.done():
        reading, entry.reading = entry.reading, None
        if error := reading.exception():
            log.warning("cannot read the encoder output %r: %s", output.identifier[:80], error)
        elif output.fits(reading.result()):
            entry.own = reading.result()
