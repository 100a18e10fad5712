"""One call of `push` or `receive`: its future, and the caller's value while it may be touched."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from xferkit.contracts.staging import Fence
from xferkit.runtime.future import Operation, Outcome
from xferkit.values import Value


class Call:
    def __init__(self, withdraw: Callable[[], object]) -> None:
        self.future: Operation[Any] = Operation(withdraw)
        self.outcome = Outcome(self.future)
        self.value: Value | None = None
        self.fences: Sequence[Fence] = ()


@contextlib.contextmanager
def borrowed(calls: Collection[Call]) -> Iterator[dict[Call, Value]]:
    """Encloses every touch of callers' values. Gives those that may still be touched."""
    started = [call for call in calls if call.outcome.start_copy()]
    values = {call: value for call in started if (value := call.value) is not None}
    try:
        yield values
    finally:
        values.clear()
        for call in started:
            call.outcome.end_copy()
