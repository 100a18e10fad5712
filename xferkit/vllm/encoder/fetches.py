"""The scheduler half's inbound work. An item is a hit only once every rank holds it."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import attrs

from xferkit.vllm.encoder.commands import Command, Fetch, FetchResult, Release
from xferkit.vllm.encoder.instance import EncoderInstance
from xferkit.vllm.encoder.requests import EncoderRequest, Item, ItemStatus

# A promised item that takes longer has not come yet, so it takes up no memory.
_LATE_SECONDS = 1.0


@attrs.define
class _RunningFetch:
    state: EncoderRequest
    item: Item
    unheard: int
    started_at: float


class Fetches:
    def __init__(self, instance: EncoderInstance, send: Callable[[Command], None]) -> None:
        settings, model = instance.settings, instance.vllm_config.model_config
        self._send = send
        self._ranks = instance.ranks
        self._possible = instance.fetches
        # Ranks end their own fetches. This is for one that is never heard from.
        self._patience = settings.handoff_timeout + 2 * settings.timeout
        self._numbers = itertools.count()
        self._jobs: dict[int, _RunningFetch] = {}
        self._users: Counter[str] = Counter()
        self._rows = 0
        self._most_rows = settings.pool_size // (model.get_hidden_size() * model.dtype.itemsize)

    def is_worth_trying(self, item: Item) -> bool:
        """Without a store, only what was pushed, or what vLLM has, can be found."""
        likely = item.loaded_from is not None or item.promised or not item.name.has_media
        return self._possible and item.output is not None and likely

    def has_room(self, items: Iterable[Item]) -> bool:
        """Keeps a long queue from loading all its items at once. One request always fits.

        Late items do not count: their pushes may be waiting for the slots that these would free.
        """
        outputs = [item.output for item in items if item.output]
        more = sum(output.rows for output in outputs if output.identifier not in self._users)
        if not more:
            return True
        waiting = (self._jobs[number].item for number in self._older_than(_LATE_SECONDS))
        late = {item.output for item in waiting if item.promised}
        rows = self._rows - sum(output.rows for output in late if output)
        return rows <= 0 or rows + more <= self._most_rows

    def start(self, state: EncoderRequest, item: Item) -> None:
        assert item.output
        item.status, item.job = ItemStatus.FETCHING, next(self._numbers)
        self._jobs[item.job] = _RunningFetch(state, item, self._ranks, time.monotonic())
        if item.output.identifier not in self._users:
            self._rows += item.output.rows
        self._users[item.output.identifier] += 1
        self._send(Fetch(item.job, item.output, item.loaded_from, item.transfers, item.promised))

    def release(self, item: Item) -> None:
        """Gives up the item's pushes too, so a later fetch does not wait for them."""
        output = item.output
        if output and self._possible and (item.job is not None or item.transfers):
            self._send(Release(item.job, output, item.transfers))
        if output and item.job is not None:
            self._jobs.pop(item.job, None)
            self._users[output.identifier] -= 1
            if not self._users[output.identifier]:
                del self._users[output.identifier]
                self._rows -= output.rows
        item.status, item.job, item.transfers, item.promised = ItemStatus.IDLE, None, (), False

    def absorb(
        self, fetched: Sequence[tuple[int, FetchResult]]
    ) -> list[tuple[EncoderRequest, Item, FetchResult]]:
        """Gives the items that cannot be had."""
        lost: list[tuple[EncoderRequest, Item, FetchResult]] = []
        overdue = self._older_than(self._patience)
        for number, outcome in [*fetched, *((number, FetchResult.MISSING) for number in overdue)]:
            if (job := self._jobs.get(number)) is None:
                continue
            job.unheard -= 1
            if outcome is not FetchResult.HELD:
                lost.append((job.state, job.item, outcome))
                del self._jobs[number]
            elif not job.unheard:
                job.item.status = ItemStatus.HELD
                del self._jobs[number]
        return lost

    def _older_than(self, seconds: float) -> list[int]:
        then = time.monotonic() - seconds
        return [*itertools.takewhile(lambda job: self._jobs[job].started_at < then, self._jobs)]
