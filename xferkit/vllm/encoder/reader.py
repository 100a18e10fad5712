"""Brings outputs from the connector into host memory, from where a GPU can fetch them at once.

A video has many outputs, and a call of the connector costs more than a small output's bytes do. So
all that is asked for in one step is read together.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import torch

from xferkit import Connector, InputError, Threads, TransferError

_THREADS = 4

# Its result is None if the output is not there.
Reading = Future[torch.Tensor | None]
_Outcome = torch.Tensor | BaseException | None


class _Wish(NamedTuple):
    """For a push by its id, or for a record by its key."""

    name: str
    reading: Reading
    is_early: bool = False
    rows: int = 0


class Reader:
    """Used on the step thread. It reads on threads of its own."""

    def __init__(self, connector: Connector, device: torch.device) -> None:
        self._connector, self._device = connector, device
        # From pinned memory, the step thread's copy to the GPU does not wait.
        self._pins = device.type == "cuda"
        self._threads = Threads("encoder", _THREADS)
        self._pushes: list[_Wish] = []
        self._records: list[_Wish] = []
        # The dtype, and the shape of a row, of an output that was loaded. vLLM tells a consumer
        # neither, but nearly all outputs of a model are alike.
        self._usual: tuple[torch.dtype, torch.Size] | None = None

    def collect(self, id: str) -> Reading:
        self._pushes.append(wish := _Wish(id, Future()))
        return wish.reading

    def load(self, key: str, rows: int, *, is_early: bool) -> Reading:
        """A look that may be early is not counted as a miss."""
        self._records.append(wish := _Wish(key, Future(), is_early, rows))
        return wish.reading

    def start(self, patience: float = 0) -> bool:
        """Begins to read what has been asked for since the last call, and waits for that up to
        `patience`. Gives whether any of it has ended."""
        batches = ((self._collect, self._pushes), (self._load, self._records))
        self._pushes, self._records = [], []
        started = [self._threads.submit(self._fulfil, *batch) for batch in batches if batch[1]]
        return bool(started and wait(started, patience).done)

    def close(self) -> None:
        self._threads.close(timeout=1)

    def _fulfil(
        self, read: Callable[[Sequence[_Wish]], Iterator[_Outcome]], wishes: Sequence[_Wish]
    ) -> None:
        outcomes: Sequence[_Outcome]
        try:
            with torch.cuda.device(self._device if self._pins else -1):
                outcomes = list(read(wishes))
        except Exception as error:
            outcomes = [error] * len(wishes)
        for wish, outcome in zip(wishes, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                wish.reading.set_exception(outcome)
            else:
                wish.reading.set_result(outcome)

    def _collect(self, wishes: Sequence[_Wish]) -> Iterator[_Outcome]:
        arrivals, receives = self._connector.arrivals(), {}
        for id in (wish.name for wish in wishes if wish.name in arrivals):
            dtype, shape = arrivals[id]
            into = self._empty(shape, dtype)
            receives[id] = self._connector.receive(id, into), into
        for wish in wishes:
            if wish.name in receives:
                receive, into = receives[wish.name]
                yield receive.exception() or into
            else:
                yield None

    def _load(self, wishes: Sequence[_Wish]) -> Iterator[_Outcome]:
        early = [wish.name for wish in wishes if wish.is_early]
        is_stored = dict(zip(early, self._connector.contains(early), strict=True)) if early else {}
        values = self._load_all([one for one in wishes if not one.is_early or is_stored[one.name]])
        for wish in wishes:
            if isinstance(value := values.get(wish.name), torch.Tensor):
                self._usual = value.dtype, value.shape[1:]
                yield value.pin_memory() if self._pins else value
            elif wish.is_early and is_stored[wish.name]:
                yield TransferError("its record is damaged or gone")
            else:
                yield None

    def _load_all(self, wishes: Sequence[_Wish]) -> Mapping[str, object]:
        """Straight into pinned memory, if they are like the usual output."""
        keys = [wish.name for wish in wishes]
        if keys and self._usual:
            dtype, row = self._usual
            into = {wish.name: self._empty((wish.rows, *row), dtype) for wish in wishes}
            with contextlib.suppress(InputError):
                return self._connector.load(keys, into).result()
        return self._connector.load(keys).result() if keys else {}

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pins)
