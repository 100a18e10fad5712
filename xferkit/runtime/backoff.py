"""Polling with pauses that grow."""

import time
from collections.abc import Iterator


def backoff(timeout: float, *, first: float = 20e-6, longest: float = 2e-3) -> Iterator[None]:
    """Yields at once, and then after each pause, until `timeout` seconds have passed.

    Try in the body of a `for` loop, and leave it on success. Its `else` is the timeout.
    """
    deadline, pause = time.monotonic() + timeout, first
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, longest)
        yield
