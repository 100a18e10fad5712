"""Makes changes that have a name in common take turns. A name is a key's or a record's."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from xferkit.runtime.loop import Pending


class Order:
    def __init__(self) -> None:
        # For each name, the end of the last change that was asked for.
        self._last_change: dict[str, Pending[None]] = {}
        # A change that runs alone, as most do, is entered there only if another comes.
        self._alone: tuple[Sequence[str], Pending[None]] | None = None
        # By the end of each change that is under way: when additions may follow it.
        self._admitting: dict[Pending[None], Pending[None]] = {}
        # The end of each addition that is under way, and its names.
        self._additions: dict[Pending[None], Sequence[str]] = {}

    @contextlib.asynccontextmanager
    async def change(self, names: Sequence[str]) -> AsyncIterator[Callable[[], None]]:
        """Encloses a change. It begins when all that came earlier for these names has ended. It
        gives a function that lets additions follow before its end."""
        ended: Pending[None] = Pending()
        admitting = self._admitting[ended] = Pending()
        last_change, earlier = self._last_change, self._changes_of(names)
        if self._additions:
            own = set(names)
            earlier.update(end for end, some in self._additions.items() if not own.isdisjoint(some))
        if last_change:
            last_change.update(dict.fromkeys(names, ended))
        else:
            self._alone = names, ended
        try:
            for end in earlier:
                await end
            yield admitting.set
        finally:
            if self._alone and self._alone[1] is ended:
                self._alone = None
            else:
                for name in names:
                    if last_change.get(name) is ended:
                        del last_change[name]
            self._admitting.pop(ended).set()
            ended.set()

    @contextlib.asynccontextmanager
    async def addition(self, names: Sequence[str]) -> AsyncIterator[None]:
        """As `change`, for one that replaces nothing. Additions do not wait for each other."""
        ended: Pending[None] = Pending()
        self._additions[ended] = names
        try:
            for admitting in [self._admitting[end] for end in self._changes_of(names)]:
                await admitting
            yield
        finally:
            del self._additions[ended]
            ended.set()

    def _changes_of(self, names: Sequence[str]) -> set[Pending[None]]:
        if self._alone:
            self._last_change.update(dict.fromkeys(*self._alone))
            self._alone = None
        return set(filter(None, map(self._last_change.get, names))) if self._last_change else set()
