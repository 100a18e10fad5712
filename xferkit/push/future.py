"""The future of a push or a receive, which also guards the caller's value."""

import contextlib
import copy
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, TypeVar

from xferkit.contracts.staging import Fence
from xferkit.values import Value

R = TypeVar("R")

_changed = threading.Condition(threading.Lock())  # Guards every future's copies and outcome.


class _Publishing(threading.local):
    depth = 0


_publishing = _Publishing()


class Guarded(Future[R]):
    """Once it is done, however it ended, the value is never touched again. So `cancel` succeeds at
    any time before the outcome is known, and waits only for the copies under way.
    """

    def __init__(self, withdraw: Callable[[], object]) -> None:
        super().__init__()
        self.value: Value | None = None
        self.fences: Sequence[Fence] = ()
        self._withdraw: Callable[[], object] | None = withdraw
        self._copies = 0
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._announced = False

    def cancel(self) -> bool:
        if withdraw := self._withdraw:
            withdraw()
        with _changed:
            _changed.wait_for(lambda: not self._copies)
        self.publish()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> R:
        if error := super().exception(timeout):
            raise copy.copy(error)
        assert self._outcome
        return self._outcome[0]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """A copy. Raising an error ties the caller's frames to it, and tombstones keep futures."""
        error = super().exception(timeout)
        return error and copy.copy(error)

    def decide(self, result: R | None, error: BaseException | None) -> None:
        """Fixes the outcome and lets go of the value. No copy starts after this."""
        with _changed:
            self._outcome = (result, error)
            self.value, self.fences, self._withdraw = None, (), None

    def publish(self) -> None:
        """Completes the future, if the outcome is fixed and no copy is under way. That runs the
        caller's callbacks, so no lock may be held. Any number of threads may try."""
        with _changed:
            if self._outcome is None or self._copies:
                return
            result, error = self._outcome
            first, self._announced = not self._announced, True
        _publishing.depth += 1
        try:
            if isinstance(error, CancelledError):
                super().cancel()
                if first:
                    self.set_running_or_notify_cancel()  # Wakes `concurrent.futures.wait`.
            elif error:
                self.set_exception(error)
            else:
                self.set_result(result)
        except InvalidStateError:
            pass
        finally:
            _publishing.depth -= 1


@contextlib.contextmanager
def borrowed(futures: Collection[Guarded[Any]]) -> Iterator[dict[Guarded[Any], Value]]:
    """Encloses every touch of callers' values. Gives those that may still be touched."""
    with _changed:
        values = {future: future.value for future in futures if future.value is not None}
        for future in values:
            future._copies += 1
    try:
        yield values
    finally:
        with _changed:
            for future in values:
                future._copies -= 1
            if ended := [future for future in values if future._outcome]:
                _changed.notify_all()
        values.clear()
        for future in ended:
            future.publish()


def in_callback() -> bool:
    """Whether this thread is running a done-callback of one of these futures."""
    return bool(_publishing.depth)
