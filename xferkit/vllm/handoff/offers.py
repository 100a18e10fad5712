"""A prefill instance's offers: the sequences whose blocks a decode instance may ask for."""

import math
import re
import uuid
from collections.abc import Iterator
from typing import Any

import attrs

from xferkit import InputError
from xferkit.vllm.handoff.cuts import BlockRun
from xferkit.vllm.handoff.messages import BlockRequest
from xferkit.vllm.handoff.recent import Recent
from xferkit.vllm.kv.request import Phase, RequestState

# What vLLM puts around a client's request id: a sample's number before it, a prompt's number after
# it, and then eight random digits.
_SEQUENCE_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.*?)-\d+|(.*?))(?:-[0-9a-f]{8})?", re.S)


@attrs.define(eq=False)
class Offer:
    transfer_id: str
    # The same for all sequences of one client's request.
    family: str
    state: RequestState
    # The request's `handed_tokens`.
    tokens: int
    # The tokens that the steps so far compute.
    computed: int = 0
    # Once the prompt is computed: every block that could be wanted, by (group, block number).
    held: dict[tuple[int, int], Any] | None = None
    deadline: float = math.inf
    asked: BlockRequest | None = None
    # What names the model and its weights, as they were when it was first computed or asked for.
    root: str = ""
    cuts: list[int] = attrs.Factory(list)
    unsent: list[BlockRun] = attrs.Factory(list)

    @property
    def digest(self) -> str | None:
        return self.state.handed_digest

    @property
    def awaits_digest(self) -> bool:
        return self.state.phase is Phase.NEW and not self.state.prefixes

    @property
    def is_queued(self) -> bool:
        return self.state.request.status.name in ("WAITING", "PREEMPTED")

    @property
    def answered(self) -> bool:
        return self.state.phase is Phase.FINISHED


class Offers:
    def __init__(self) -> None:
        self._open: dict[str, list[Offer]] = {}
        self._ids_by_family: Recent[str, str] = Recent()
        # The digests of each transfer's offers that have ended. None stands for an unknown one.
        self.ended: Recent[str, set[str | None]] = Recent()

    def __bool__(self) -> bool:
        return bool(self._open)

    def __iter__(self) -> Iterator[Offer]:
        return iter([offer for offers in self._open.values() for offer in offers])

    def __contains__(self, offer: Offer) -> bool:
        return offer in self.of(offer.transfer_id)

    def of(self, transfer_id: str) -> list[Offer]:
        return list(self._open.get(transfer_id, ()))

    def add(self, state: RequestState, transfer_id: str | None) -> Offer:
        """A client is given the parameters of only one of its sequences, so all get the same id."""
        parts = _SEQUENCE_ID.fullmatch(state.request.request_id)
        assert parts
        family = parts[1] or parts[2]
        if transfer_id is None:
            if (transfer_id := self._ids_by_family.get(family)) not in self._open:
                transfer_id = self._ids_by_family[family] = uuid.uuid4().hex
            assert transfer_id
        others = self.of(transfer_id)
        if others and all(other.answered and other.family != family for other in others):
            raise InputError("transfer_id belongs to another request. Give each its own.")
        offer = Offer(transfer_id, family, state, state.handed_tokens)
        self._open.setdefault(transfer_id, []).append(offer)
        return offer

    def remove(self, offer: Offer) -> None:
        siblings = self._open[offer.transfer_id]
        siblings.remove(offer)
        if not siblings:
            del self._open[offer.transfer_id]
        self.ended.setdefault(offer.transfer_id, set()).add(offer.digest)
