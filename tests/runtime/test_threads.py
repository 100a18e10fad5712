import threading

import pytest

from tests.support import eventually
from xferkit import Threads


@pytest.fixture
def threads():
    threads = Threads("test", 4)
    yield threads
    threads.close(timeout=30)


def test_map_keeps_the_order_of_calls_that_end_in_reverse(threads):
    ended = [threading.Event() for _ in range(5)]
    ended[4].set()

    def after_the_next(number):
        assert ended[number + 1].wait(30)
        ended[number].set()
        return number * 10

    assert threads.map(after_the_next, range(4)) == [0, 10, 20, 30]
    assert threads.map(after_the_next, []) == []


@pytest.mark.parametrize("on_caller", [True, False])
def test_map_raises_only_when_all_calls_have_ended(threads, on_caller):
    caller, running, ended = threading.current_thread(), threading.Barrier(4), []

    def call(number):
        running.wait(30)
        try:
            if (threading.current_thread() is caller) == on_caller:
                raise OSError("broken")
            threading.Event().wait(0.1)
        finally:
            ended.append(number)

    with pytest.raises(OSError, match="broken"):
        threads.map(call, range(4))
    assert sorted(ended) == [0, 1, 2, 3]


def test_map_gets_on_when_every_thread_is_stuck_or_closed(threads):
    gate = threading.Event()
    for _ in range(4):
        threads.submit(gate.wait, 60)
    assert threads.map(str, range(9)) == list("012345678") and threads.busy
    gate.set()
    eventually(lambda: not threads.busy)
    threads.close(timeout=30)
    assert threads.map(str, range(9)) == list("012345678")
    assert threads.submit(str, 1).cancelled()


def test_quick_calls_stay_on_the_callers_thread(threads):
    idents = threads.map(lambda _: threading.get_ident(), range(50), if_slower_than=60)
    assert set(idents) == {threading.get_ident()}
