"""Loads that bring the first layers of all their destinations first.

A value's flat form runs layer by layer, so the first record of every key has the first layers.
`Layers` plans a load's chunks in that order, and knows how many layers are complete.

`Announcer` calls back when a layer has landed and been checked. That is too late for a model that
computes during the load. So `Stages` *promises* a layer as soon as its copies are queued on the
device, with a mark that the model's stream can wait for. It cuts packed records at their sections,
so that a layer waits for little more than its own bytes.

The thread that queues the stages also has to launch the model. So once that has begun, the stages
stay only one ahead of it.
"""

import bisect
import functools
import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from xferkit.contracts.staging import Mark, Unpacking
from xferkit.errors import InputError
from xferkit.runtime.backoff import backoff
from xferkit.runtime.loop import Loop
from xferkit.staging.copies import AnyCopy
from xferkit.staging.sections import MAX_SECTIONS, SECTION_BYTES
from xferkit.staging.values import Blocks, Value
from xferkit.store.chunk import MAX_RECORDS, Chunk
from xferkit.store.job import Attended, Job
from xferkit.store.record import HEADER_BYTES, MAX_RECORD_BYTES, PART_BYTES, count_parts

# More stages would cost the host more time than they save the model.
_MOST_STAGES, _LEAST_STAGE_BYTES = 16, 64 << 20
# Planning a record takes a fifth of the time that the link takes for it. So in a long load, that
# share of the first records goes ahead whole. It keeps the link busy while the others are planned.
_HEAD_START_SHARE, _LONG_LOAD = 5, 200
_LONGEST_POLL = 200e-6


class _Form(NamedTuple):
    """Values that have the same number of blocks of one cache."""

    owners: list[int]
    nbytes: int
    # Where each layer ends in such a value.
    ends: list[int]


class Layers:
    """Each destination's tensors count as `count` layers, or without it as one layer each."""

    def __init__(self, values: Sequence[Blocks], count: int | None = None) -> None:
        owners = defaultdict(list)
        for owner, value in enumerate(values):
            owners[value.cache, len(value.ids)].append(owner)
        self.forms = []
        for (cache, blocks), own in owners.items():
            tensors = len(cache.layers)
            if count and tensors % count:
                raise InputError(
                    f"a destination has {tensors} tensors, which do not make {count} layers. "
                    "Give layers a number that divides the tensors of every PagedCache."
                )
            step = tensors // (count or tensors)
            ends = [blocks * end for end in cache.page_ends[step - 1 :: step]]
            self.forms.append(_Form(own, ends[-1], ends))
        self.forms.sort(key=lambda form: -len(form.owners))
        self.count = min((len(form.ends) for form in self.forms), default=0)
        self.nbytes = sum(len(form.owners) * form.nbytes for form in self.forms)
        self._form_of = {owner: form for form in self.forms for owner in form.owners}
        # For each first layer and part, the values whose record is still to come.
        self._awaited: dict[tuple[int, int], set[int]] = defaultdict(set)
        for form in self.forms:
            for part in range(count_parts(form.nbytes)):
                self._awaited[_first_layer(form, part), part].update(form.owners)

    @property
    def complete(self) -> int:
        """How many layers wait for no record."""
        return min([self.count, *(layer for layer, _ in self._awaited)])

    def chunks(self, keys: Sequence[str], limit: int, ahead: int = 0) -> deque[tuple[int, Chunk]]:
        """Each has one part of values of one form, and comes with the first layer that it holds.
        With `ahead`, the first has that many records."""
        planned: list[tuple[int, Chunk]] = []
        for form in self.forms:
            for part in range(count_parts(form.nbytes)):
                size = HEADER_BYTES + min(form.nbytes - part * PART_BYTES, PART_BYTES)
                owners, groups = form.owners, []
                if ahead and not planned:
                    groups, owners = [owners[:ahead]], owners[ahead:]
                count = -(-len(owners) // max(min(limit // size, MAX_RECORDS), 1))
                length = -(-len(owners) // count)
                groups += [owners[at : at + length] for at in range(0, len(owners), length)]
                for own in groups:
                    chunk = Chunk(keys, own, [part] * len(own), [size] * len(own))
                    planned.append((_first_layer(form, part), chunk))
        return deque(sorted(planned, key=lambda pair: pair[0]))

    def sections_before(self, layer: int, chunk: Chunk) -> int:
        """How many sections of the chunk's records hold some of the layers before this one."""
        form = self._form_of[chunk.owners[0]]
        end = form.ends[layer - 1] if layer < self.count else math.inf
        sections = min((end - chunk.parts[0] * PART_BYTES) / SECTION_BYTES, MAX_SECTIONS)
        return max(math.ceil(sections), 0)

    def arrived(self, chunk: Chunk) -> None:
        """Takes some records of one of `chunks`."""
        if len(chunk):
            part = chunk.parts[0]
            place = _first_layer(self._form_of[chunk.owners[0]], part), part
            self._awaited[place].difference_update(chunk.owners)
            if not self._awaited[place]:
                del self._awaited[place]


def _first_layer(form: _Form, part: int) -> int:
    return bisect.bisect_right(form.ends, part * PART_BYTES) if part else 0


class Announcer:
    """The caller's function runs on a thread of its own, one layer after another."""

    def __init__(self, job: Job[Any], layers: Layers, on_layer: Callable[[int], None]) -> None:
        self._job, self._layers, self._on_layer = job, layers, on_layer
        self._told = 0
        self._telling = False

    def arrived(self, chunk: Chunk) -> None:
        self._layers.arrived(chunk)
        if self._told < self._layers.complete and not self._telling:
            self._job.spawn(self._tell())

    async def _tell(self) -> None:
        job, self._telling = self._job, True
        while self._told < self._layers.complete:
            job.check()
            await job.loop.on_thread(job.tiers.announcing, self._on_layer, self._told)
            self._told += 1
        self._telling = False


class LayeredLoad(Attended[dict[str, Value]]):
    """The future of `Connector.load_by_layer`."""

    def __init__(self, withdraw: Callable[[], object], loop: Loop, layers: int) -> None:
        super().__init__(withdraw, loop)
        self._layers = layers
        # So many layers will have landed at each mark. Only the loop appends.
        self._promises: list[tuple[int, Mark | None]] = [(0, None)]
        self._passed = 0
        self._wanted = 0  # How many layers the caller has asked for.

    @property
    def layers_loaded(self) -> int:
        """How many layers have landed. Only the result says whether they are sound."""
        if self.done():
            return self._layers
        passed = self._passed
        for _, mark in self._promises[passed + 1 :]:
            if mark and not mark.query():
                break
            passed += 1
        self._passed = passed
        return self._promises[passed][0]

    def wait_for_layer(self, layer: int) -> None:
        """Makes the current stream wait until this layer, and all before it, have landed. The
        thread waits only until their copies are queued, or on a CPU until they have ended.

        It also returns if the load fails. So use nothing that was computed from the destinations
        until the result has every key.
        """
        if not 0 <= layer < self._layers:
            raise InputError(f"this load has layers 0 to {self._layers - 1}, and no layer {layer}")

        def is_promised() -> bool:
            return self._promises[-1][0] > layer or self.done()

        self._check_process()
        self._wanted = max(self._wanted, layer + 1)
        self._loop.turn()
        if not is_promised():
            self._loop.attend(is_promised, math.inf)
            # The load has deadlines of its own, so this ends.
            for _ in backoff(math.inf, longest=_LONGEST_POLL):
                if is_promised():
                    break
        if not self.done():
            place = bisect.bisect_right(self._promises, layer, key=lambda promise: promise[0])
            if mark := self._promises[place][1]:
                mark.hold_stream()


class Stages:
    """Queues a load a few layers at a time. `new_mark` is None if its device gives no marks."""

    def __init__(
        self,
        job: Job[Any],
        layers: Layers,
        future: LayeredLoad,
        new_mark: Callable[[], Mark] | None,
    ) -> None:
        self._job, self._layers, self._new_mark = job, layers, new_mark
        self._future, self._promises = future, future._promises
        # The layers before `_stop` are being queued, and for a new copy those before `_reach`.
        self._stop, self._reach = 0, layers.count
        # The copies that have sections left, with their records and how many sections are queued.
        self._open: dict[Unpacking, tuple[Chunk, int]] = {}
        self._mark: Mark | None = None
        self._mark_is_stale = False

    async def drive(
        self, keys: Sequence[str], limit: int, start: Callable[[Chunk], Awaitable[None]]
    ) -> None:
        """Calls `start` with each chunk of up to `limit` bytes, when its first layer is due."""
        layers, ahead = self._layers, 0
        if self._new_mark and (most := len(layers.forms[0].owners)) >= _LONG_LOAD:
            ahead = min(most // _HEAD_START_SHARE, MAX_RECORDS, limit // MAX_RECORD_BYTES)
        chunks = layers.chunks(keys, limit, ahead)
        if ahead:
            await start(chunks.popleft()[1])
        stages = max(min(_MOST_STAGES, layers.count, layers.nbytes // _LEAST_STAGE_BYTES), 1)
        # The first and the last are half as long, since nothing hides the wait for those.
        halves = [*range(1, 2 * stages, 2), 2 * stages] if stages > 1 else [2]
        stops = sorted({-(-layers.count * half // (2 * stages)) for half in halves})
        for number, stop in enumerate(stops):
            if number > 1:
                await self._job.loop.until(functools.partial(self._has_begun, stops[number - 2]))
            self._job.check()
            for copy in list(self._open):
                self._queue(copy, stop)
            self._stop = self._reach = stop
            while chunks and (chunks[0][0] < stop or stop == layers.count):
                await start(chunks.popleft()[1])
            self._promise()
            await self._job.loop.pause()

    async def run(self, copy: AnyCopy, chunk: Chunk) -> Sequence[Any]:
        """As `Job.run_copy`, for a device that gives marks. The chunk counts as arrived at once."""
        job = self._job
        await job.await_caller()
        with job.outcome.copying():
            try:
                if isinstance(copy, Unpacking):
                    self._open[copy] = chunk, 0
                    self._queue(copy, self._reach)
                else:
                    copy.start()
                    self._mark_is_stale = True
                self.arrived(chunk)
            except Exception as error:
                job.stop(error=error)  # What has been queued must end before the future does.

            def has_ended() -> bool:
                return (copy not in self._open or job.stopped) and copy.query()

            await job.loop.until(has_ended)
            job.check()
            return copy.checksums()

    def arrived(self, chunk: Chunk) -> None:
        self._layers.arrived(chunk)
        self._promise()

    def _has_begun(self, layer: int) -> bool:
        """Whether the model has asked for this layer, or the link has got to it. It is true too
        while no model runs, and while earlier layers are held up by a slower tier."""
        future = self._future
        if not future._wanted or future._wanted > layer or self._job.stopped:
            return True
        return future.layers_loaded >= layer or self._promises[-1][0] < layer

    def _queue(self, copy: Unpacking, stop: int) -> None:
        chunk, queued = self._open[copy]
        if (sections := self._layers.sections_before(stop, chunk)) > queued:
            copy.start_sections(sections)
            self._mark_is_stale = True
            self._open[copy] = chunk, sections
        if sections == MAX_SECTIONS:
            del self._open[copy]

    def _promise(self) -> None:
        if (layers := min(self._stop, self._layers.complete)) > self._promises[-1][0]:
            if self._mark_is_stale and self._new_mark:
                self._mark, self._mark_is_stale = self._new_mark(), False
            self._promises.append((layers, self._mark))
