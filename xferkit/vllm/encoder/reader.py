"""Brings outputs from the connector into host memory, from where a GPU can fetch them at once.

A video has many outputs, and a call of the connector costs more than a small output's bytes do. So
all that is asked for in one step is read together.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from xferkit import Connector, Threads, TransferError

_THREADS = 4

# Its result is None if the output is not there.
Reading = Future[torch.Tensor | None]
_Outcome = torch.Tensor | BaseException | None


class _Wish(NamedTuple):
    """For a push by its id, or for a record by its key."""

    name: str
    is_early: bool
    reading: Reading


class Reader:
    """Used on the step thread. It reads on threads of its own."""

    def __init__(self, connector: Connector, device: torch.device) -> None:
        self._connector, self._device = connector, device
        # From pinned memory, the step thread's copy to the GPU does not wait.
        self._pins = device.type == "cuda"
        self._threads = Threads("encoder", _THREADS)
        self._pushes: list[_Wish] = []
        self._records: list[_Wish] = []

    def collect(self, id: str) -> Reading:
        self._pushes.append(wish := _Wish(id, False, Future()))
        return wish.reading

    def load(self, key: str, *, is_early: bool) -> Reading:
        """A look that may be early is not counted as a miss."""
        self._records.append(wish := _Wish(key, is_early, Future()))
        return wish.reading

    def start(self) -> None:
        """Begins to read what has been asked for since the last call."""
        for read, wishes in ((self._collect, self._pushes), (self._load, self._records)):
            if wishes:
                self._threads.submit(self._fulfil, read, wishes)
        self._pushes, self._records = [], []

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
            into = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pins)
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
        keys = [wish.name for wish in wishes if not wish.is_early or is_stored[wish.name]]
        values = self._connector.load(keys).result() if keys else {}
        for wish in wishes:
            if isinstance(value := values.get(wish.name), torch.Tensor):
                yield value.pin_memory() if self._pins else value
            elif wish.is_early and is_stored[wish.name]:
                yield TransferError("its record is damaged or gone")
            else:
                yield None
