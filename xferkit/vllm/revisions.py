"""Keeps a scheduler's keys in step with its ranks' weights, which may change while vLLM runs.

The scheduler makes keys from the revisions that the ranks last reported, and sends their numbers
with each step. A rank that has another revision moves no bytes, and reports it: see `Weights`.
After a reset of vLLM's cache, and after any call to the workers that may have changed the weights,
the next step that computes has them checked, and new requests wait for the reports.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs

from xferkit.vllm.hashes import digest
from xferkit.vllm.identity import RESIDENT
from xferkit.vllm.internals import Core


class Revision(NamedTuple):
    """The weights that one rank runs."""

    # Goes up with each change. It is 0 only for the configured weights, before any change.
    number: int
    checksum: str
    # Whether they are those that the model's files, or `weights_id`, stand for.
    is_configured: bool


@attrs.define(kw_only=True)
class Step:
    """What the commands of both connectors say about their step."""

    # Whether it runs the model.
    computes: bool = False
    # For each rank, the number of the revision that the keys were made for.
    revisions: tuple[int, ...] = ()
    # Whether each rank must report its weights, and whether a call may have written to them.
    check_weights: bool = False
    weights_written: bool = False


class Revisions:
    def __init__(
        self,
        core: Core,
        configured: Mapping[str, str],
        first: Sequence[Revision | None],
        on_change: Callable[[], None],
    ) -> None:
        """`configured` describes the model that the engine started with. `first` has None for a
        rank that has not reported yet. `on_change` is called when a rank has other weights."""
        self._core, self._configured, self._on_change = core, configured, on_change
        self._can_name_weights = named = configured["weights"] != RESIDENT
        assumed = Revision(0 if named else -1, "", named)
        self._known = [revision or assumed for revision in first]
        self._due = not (named or all(first))
        self._written = self._asking = False
        self._awaited: set[int] = set()
        core.before_weights_may_change(self._may_be_written)

    @property
    def model(self) -> dict[str, str]:
        """What the ranks run. Weights that are not the configured ones are known by each rank's
        checksum."""
        named, model = self._can_name_weights, dict(self._configured)
        checksums = ["" if named and one.is_configured else one.checksum for one in self._known]
        if any(checksums):
            model["weights"] = digest([one or model["weights"] for one in checksums])
        return model

    @property
    def unknown(self) -> bool:
        return self._asking or bool(self._awaited)

    def suspect(self) -> None:
        """The ranks may be asleep now, so they are asked only when their weights are needed."""
        self._due = True

    def check(self) -> bool:
        """Call it before a request is given its keys. False if that must wait for the ranks."""
        self._asking, self._due = self._asking or self._due, False
        return not self.unknown

    def describe(self, step: Step) -> None:
        step.revisions = tuple(revision.number for revision in self._known)
        if (self._asking or (self._due and step.computes)) and not self._core.is_asleep:
            step.check_weights, step.weights_written = True, self._written
            self._due = self._written = self._asking = False
            self._awaited = set(range(len(self._known)))

    def hear(self, revisions: Sequence[tuple[int, Revision]]) -> None:
        changed = False
        for rank, revision in revisions:
            if revision.number > self._known[rank].number:
                self._known[rank], changed = revision, True
            self._awaited.discard(rank)
        if changed:
            self._on_change()

    def _may_be_written(self) -> None:
        self._due = self._written = True
