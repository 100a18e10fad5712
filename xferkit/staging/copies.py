"""The core's own kinds of `Copy`: one that a thread runs, and several that count as one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol


class AnyCopy(Protocol):
    """A `Copy` or a `PackingCopy`."""

    def start(self) -> None: ...

    def run(self) -> None: ...

    def query(self) -> bool: ...

    def checksums(self) -> Sequence[Any]: ...


class CopyOnThread:
    """The thread that starts it does the work, so the core starts it only on one that may wait."""

    def __init__(self, work: Callable[[], Sequence[Any]]) -> None:
        self._work: Callable[[], Sequence[Any]] | None = work
        self._checksums: Sequence[Any] = ()

    def run(self) -> None:
        work, self._work = self._work, None  # Nothing may keep a value once its future is done.
        assert work
        self._checksums = work()

    def start(self) -> None:
        self.run()

    def query(self) -> bool:
        return True

    def checksums(self) -> Sequence[Any]:
        return self._checksums


class _Several:
    def __init__(self, parts: Sequence[tuple[Sequence[int], AnyCopy]], count: int) -> None:
        self._parts, self._count = parts, count
        self._started: list[AnyCopy] = []
        self._error: Exception | None = None

    def start(self) -> None:
        """An error is kept for the end, since the copies before it are running."""
        try:
            for _, copy in self._parts:
                copy.start()
                self._started.append(copy)
        except Exception as error:
            self._error = error

    def run(self) -> None:
        for _, copy in self._parts:
            copy.run()

    def query(self) -> bool:
        return all(copy.query() for copy in self._started)

    def checksums(self) -> list[Any]:
        if self._error:
            raise self._error
        found: list[Any] = [None] * self._count
        for places, copy in self._parts:
            for place, one in zip(places, copy.checksums(), strict=True):
                found[place] = one
        return found


def as_one(parts: Sequence[tuple[Sequence[int], AnyCopy]], count: int) -> AnyCopy:
    """One copy of `count` pieces, from copies of those at some places. Any other piece's result
    is None. If one of them needs a thread, so does the whole."""
    if len(parts) == 1 and len(parts[0][0]) == count:
        return parts[0][1]
    several = _Several(parts, count)
    if not any(isinstance(copy, CopyOnThread) for _, copy in parts):
        return several
    return CopyOnThread(lambda: run(several))


def run(copy: AnyCopy) -> Sequence[Any]:
    """Waits for it, and gives its results."""
    copy.run()
    return copy.checksums()
