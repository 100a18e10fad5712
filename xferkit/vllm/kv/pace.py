"""Lets an engine that only waits for loads start a request as soon as its load has ended.

vLLM's loop queues a second step before it reads the first one's output, and sleeps for 1 ms after
each step that computes nothing. So two sleeps and an empty step would lie between the end of a load
and its request's first step. That takes as long as loading 1,000 tokens of an 8B model.
"""

from typing import Any

from xferkit.vllm.internals import KVCore


class Pace:
    """Used on the step thread."""

    def __init__(self, vllm_config: Any, core: KVCore) -> None:
        # Whether every request waited for a load when the latest step was scheduled.
        self.only_loads = False
        self._step_is_due = False
        # Data-parallel engines count their steps, to stay in time with each other.
        if core.has_loop and vllm_config.parallel_config.data_parallel_size == 1:
            # The output of the step in the queue may say that a load has ended.
            core.read_output_first(when=lambda: self.only_loads)
            core.step_before_sleeping(when=self._take_due_step)

    def load_ended(self) -> None:
        self._step_is_due = self.only_loads

    def _take_due_step(self) -> bool:
        is_due, self._step_is_due = self._step_is_due, False
        return is_due
