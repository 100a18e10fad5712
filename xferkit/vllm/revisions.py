"""Keeps a scheduler's keys in step with its ranks' weights, which may change while vLLM runs.

The scheduler makes keys from the revisions that the ranks last reported, and sends those revisions
with each step. A rank that runs other weights moves no bytes, and reports its own: see `Weights`.
After a reset of vLLM's cache, which follows every reload, requests wait for fresh reports.
"""

from collections.abc import Callable, Sequence

import attrs


@attrs.define(kw_only=True)
class Step:
    """What the commands of both connectors say about their step."""

    # Whether it runs the model.
    computes: bool = False
    # The weights that each rank is taken to run. Empty for those that all started with.
    revisions: tuple[str, ...] = ()
    # Whether each rank must report the weights that it does run.
    check_weights: bool = False


class Revisions:
    def __init__(self, ranks: int, on_change: Callable[[Sequence[str]], None]) -> None:
        self._known = [""] * ranks
        self._on_change = on_change
        self._due = self._asking = False
        self._awaited: set[int] = set()

    @property
    def unknown(self) -> bool:
        return self._asking or bool(self._awaited)

    def suspect(self) -> None:
        """The ranks may be asleep now, so they are asked only when a request comes."""
        self._due = True

    def check(self) -> bool:
        """Call it before a request is given its keys. False if that must wait for the ranks."""
        if self._due:
            self._due, self._asking = False, True
        return not self.unknown

    def describe(self, step: Step) -> None:
        step.revisions = tuple(self._known) if any(self._known) else ()
        if self._asking:
            step.check_weights, self._asking = True, False
            self._awaited = set(range(len(self._known)))

    def hear(self, revisions: Sequence[tuple[int, str]]) -> None:
        changed = False
        for rank, revision in revisions:
            changed = changed or self._known[rank] != revision
            self._known[rank] = revision
            self._awaited.discard(rank)
        if changed:
            self._on_change(self._known)
