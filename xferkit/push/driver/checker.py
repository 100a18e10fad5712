"""Checks fragments against their checksums, and copies them to the destination of a receive."""

import contextlib
from collections.abc import Sequence

import torch

from xferkit.errors import TransferError, XferkitError
from xferkit.push.driver.base import INLINE_BYTES, log
from xferkit.push.protocol.incoming import Check, Incoming
from xferkit.push.protocol.queues import CheckQueue
from xferkit.staging.regions import Slot, checksum
from xferkit.staging.stager import Stager
from xferkit.staging.values import DTYPES, Piece, Value

# How many fragments one check takes. A GPU's copy must be worth the fixed cost of starting it.
_CPU_FRAGMENTS = 1
_GPU_FRAGMENTS = 64


class Checker:
    def __init__(self, checks: CheckQueue, stager: Stager) -> None:
        self._checks = checks
        self._stager = stager

    def take(self, *, only_small: bool = False) -> Check | None:
        """The next check. Called on the loop."""
        push = self._checks.first
        if push is None or (only_small and (push.nbytes > INLINE_BYTES or _needs_gpu(push))):
            return None
        if push.receive and push.receive.call.value is None:
            with contextlib.suppress(RuntimeError):  # `run` reports that there is no memory.
                dtype, shape = push.kind
                push.receive.call.value = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        return self._checks.take(_GPU_FRAGMENTS if _needs_gpu(push) else _CPU_FRAGMENTS)

    def run(self, check: Check) -> bool | Exception:
        """Whether the checksums are right, or what kept it from finding out."""
        try:
            if check.receive is None:
                return self._checksums(check.slots) == check.checksums
            call = check.receive.call
            # The table ignores the error of a receive that has ended, which has no value either.
            with call.outcome.copying():
                return self._copy_out(check, call.value)
        except Exception as error:
            kind = type(error) if isinstance(error, TransferError) else TransferError
            if not isinstance(error, XferkitError):
                log.debug("a copy failed", exc_info=error)
            return kind(f"receive {check.push.id!r:.80}: {error}")

    def _copy_out(self, check: Check, into: Value | None) -> bool:
        if into is None:
            raise TransferError("there is no memory for a new tensor. Pass into=.")
        rows = zip(check.numbers, check.slots, strict=True)
        pieces = [Piece(into, number * self._checks.fragment_bytes, slot) for number, slot in rows]
        return not check.push.nbytes or all(self._stager.scatter(pieces, check.checksums))

    def _checksums(self, slots: Sequence[Slot]) -> list[int]:
        if not slots[0].nbytes:
            return [checksum(b"")]
        if slots[0].region.on_host:
            return [checksum(slot.view) for slot in slots]
        # Staging hashes on the device as it copies, so each slot is copied onto itself.
        return self._stager.gather([Piece(slot.tensor, 0, slot) for slot in slots])


def _needs_gpu(push: Incoming) -> bool:
    in_gpu_pool = push.grant and not push.grant.slot.region.on_host
    return bool(in_gpu_pool or (push.receive and push.receive.on_gpu))
