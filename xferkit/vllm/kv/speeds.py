"""Measures loading and computing, to tell which is quicker and how much of a load a step hides."""

import logging
import math
import statistics
import time
from collections import defaultdict, deque
from typing import NamedTuple

log = logging.getLogger("xferkit")

# A smaller step mostly measures the engine's fixed costs.
_MIN_STEP_TOKENS = 64
# Loading leaves the GPU to other requests, so it must lose clearly before it is declined.
_MARGIN_FACTOR, _MARGIN_SECONDS = 1.1, 0.1
# A tier that is being declined still gets a load this often, to show whether it has recovered.
_RETRY_EVERY = 60.0


class _Sample(NamedTuple):
    tokens: int
    seconds: float


class Speeds:
    def __init__(self) -> None:
        self._started: deque[tuple[int, float]] = deque(maxlen=64)
        self._last_step_end = 0.0
        self._steps: deque[_Sample] = deque(maxlen=16)
        self._loads: dict[str, deque[_Sample]] = defaultdict(lambda: deque(maxlen=3))
        self._retry_at: dict[str, float] = {}

    def step_began(self, prompt_tokens: int) -> None:
        self._started.append((prompt_tokens, time.monotonic()))

    def step_ended(self) -> None:
        """Steps end in the order they began, and one may begin while another still runs."""
        now = time.monotonic()
        if self._started:
            tokens, began = self._started.popleft()
            if tokens >= _MIN_STEP_TOKENS:
                self._steps.append(_Sample(tokens, now - max(began, self._last_step_end)))
        self._last_step_end = now

    @property
    def seconds_a_token(self) -> float:
        """Of prefill, or 0 until that has been measured."""
        tokens = sum(step.tokens for step in self._steps)
        return sum(step.seconds for step in self._steps) / max(tokens, 1)

    def loaded(self, tier: str, tokens: int, seconds: float) -> None:
        self._loads[tier].append(_Sample(tokens, seconds))

    def load_seconds(self, tier: str, tokens: int) -> float:
        """What such a load is likely to take, or infinity until the tier has been measured."""
        # A longer load may have been all delay, so a shorter one is taken to be no quicker.
        times = [one.seconds * max(tokens / one.tokens, 1) for one in self._loads[tier]]
        return statistics.median(times) if times else math.inf

    def worth_loading(self, tier: str, tokens: int) -> bool:
        """True unless the tier's last loads, at least two, all say that computing is quicker."""
        loads = self._loads[tier]
        if len(loads) < 2 or not self._steps:
            return True
        # A short load may have been all delay, so it says little about a far longer one.
        loading = min(one.seconds * min(tokens / one.tokens, 2) for one in loads)
        computing = tokens * self.seconds_a_token
        now = time.monotonic()
        if loading < _MARGIN_FACTOR * computing + _MARGIN_SECONDS:
            return True
        if tier not in self._retry_at:
            self._retry_at[tier] = now + _RETRY_EVERY
            log.warning(
                'storage "%s" would take %.0f ms to load %d tokens that the model computes in %.0f '
                "ms, so such requests are computed. It is measured again in %g s.",
                *(tier, 1e3 * loading, tokens, 1e3 * computing, _RETRY_EVERY),
            )
        elif now > self._retry_at[tier]:
            del self._retry_at[tier]
            return True
        return False
