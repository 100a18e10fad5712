"""Puts a deadline on every call into a plugin, and says where one is stuck."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from xferkit_conformance import process
from xferkit_conformance.failures import Failure, Raised, explain, locate


class Watchdog:
    """A stuck call cannot be interrupted, so this fails the rule and ends the process."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # What each call in flight is, its thread, its limit and when it began.
        self._calls: dict[object, tuple[str, int, float, float]] = {}
        threading.Thread(target=self._watch, name="conformance-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def watching(self, what: str, timeouts: int = 1) -> Iterator[None]:
        """The block may take this many timeouts. What it raises becomes a `Raised`."""
        key, limit = object(), timeouts * self._timeout
        self._calls[key] = (what, threading.get_ident(), limit, time.monotonic())
        try:
            yield
        except Failure:
            raise
        except Exception as error:
            raise Raised(f"{what} raised {explain(error)}") from error
        finally:
            del self._calls[key]

    def _watch(self) -> None:
        while True:
            time.sleep(0.1)
            for what, thread, limit, began in self._calls.copy().values():
                if time.monotonic() - began > limit:
                    where = locate(traceback.extract_stack(sys._current_frames().get(thread)))
                    process.abort(Failure(f"{what} did not return within {limit:g} s {where}"))


class Watched:
    """Stands for `inner`, with each method under the watchdog."""

    def __init__(self, inner: Any, watchdog: Watchdog, timeouts: int) -> None:
        self.inner = inner
        self._timeouts = timeouts
        self._watchdog = watchdog

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.inner, name)
        if not callable(found):
            return found

        def call(*arguments: Any, **keywords: Any) -> Any:
            with self._watchdog.watching(f"{name}()", self._timeouts):
                return found(*arguments, **keywords)

        return call
