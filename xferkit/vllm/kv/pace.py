"""Lets an engine that only waits for loads start a request as soon as its load has ended.

vLLM's loop queues a second step before it reads the first one's output, and sleeps for 1 ms after
each step that computes nothing. So two sleeps and an empty step would lie between the end of a load
and its request's first step. That takes as long as loading 1,000 tokens of an 8B model.
"""

from collections.abc import Callable
from typing import Any

from xferkit.vllm import callers
from xferkit.vllm.weights import intercept


class Pace:
    """Make it in a call from vLLM's engine, and use it on the step thread."""

    def __init__(self, vllm_config: Any) -> None:
        # Whether every request waited for a load when the latest step was scheduled.
        self.only_loads = False
        self._step_is_due = False
        self._core = core = callers.engine_core()
        # An engine in its caller's process has no such loop, and never sleeps.
        self._take_step = getattr(core, "_process_engine_step", None)
        # Data-parallel engines count their steps, to stay in time with each other.
        if self._take_step and vllm_config.parallel_config.data_parallel_size == 1:
            intercept(core.scheduler, "should_schedule", self._around_should_schedule)
            intercept(core, "post_step", self._around_post_step)

    def load_ended(self) -> None:
        self._step_is_due = self.only_loads

    def _around_should_schedule(self, should_schedule: Callable[[], bool]) -> bool:
        """The output of the step in the queue is read first, since it may say that a load ended."""
        return should_schedule() and not (self.only_loads and self._core.batch_queue)

    def _around_post_step(self, post_step: Callable[[bool], None], model_executed: bool) -> None:
        """The loop calls this just before it sleeps. The GPU then computes during that sleep."""
        post_step(model_executed)
        if self._step_is_due and self._take_step:
            self._step_is_due = False
            self._take_step()
