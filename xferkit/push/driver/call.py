"""One call of `push` or `receive`: its future, and the caller's value while it may be touched."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from typing import Any

from xferkit.runtime.future import Operation, Outcome
from xferkit.staging.values import Value


class Call:
    def __init__(self, withdraw: Callable[[], object]) -> None:
        self.future: Operation[Any] = Operation(withdraw)
        self.outcome = Outcome(self.future)
        # The value is None once the table has ended the call.
        self.value: Value | None = None
        self.started_at = 0.0

    def end(self, result: Value | None, error: BaseException | None) -> None:
        self.value = None
        self.outcome.decide(result, error)


@contextlib.contextmanager
def borrowed(calls: Collection[Call]) -> Iterator[dict[Call, Value]]:
    """Gives the values that may still be touched. Their futures stay pending until it ends."""
    with contextlib.ExitStack() as stack:
        started = []
        for call in calls:
            with contextlib.suppress(CancelledError):
                stack.enter_context(call.outcome.copying())
                started.append(call)
        values = {call: value for call in started if (value := call.value) is not None}
        value = None
        stack.callback(values.clear)  # Nothing may keep a value once its future is done.
        yield values


def wait_for(calls: Collection[Call], timeout: float) -> None:
    """Unlike `concurrent.futures.wait`, this holds no lock that a Ctrl-C could leave held."""
    deadline = time.monotonic() + timeout
    for call in calls:
        with contextlib.suppress(TimeoutError, CancelledError):
            call.future.exception(deadline - time.monotonic())
