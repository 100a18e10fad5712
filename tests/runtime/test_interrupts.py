import os
import signal
import threading

import pytest

from xferkit.runtime.interrupts import uninterrupted


@pytest.fixture(autouse=True)
def _like_ctrl_c():
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield
    signal.signal(signal.SIGUSR1, usual)


def test_a_signal_takes_effect_after_the_outermost_section():
    steps = []

    def section():
        uninterrupted(signal.raise_signal, signal.SIGUSR1)
        steps.append("ended")

    with pytest.raises(KeyboardInterrupt):
        uninterrupted(section)
    assert steps == ["ended"]
    assert signal.getsignal(signal.SIGUSR1) is signal.default_int_handler


def test_a_child_that_another_thread_forks_meanwhile_still_hears_signals():
    statuses = []

    def fork():
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGUSR1)
            except KeyboardInterrupt:
                os._exit(0)
            finally:
                os._exit(1)
        statuses.append(os.waitpid(child, 0)[1])

    forker = threading.Thread(target=fork)
    uninterrupted(lambda: (forker.start(), forker.join()))
    assert statuses == [0]
