"""Checks fragments against their digests, and copies them to the destination of a receive."""

import contextlib
import os
import time
from collections.abc import Sequence

import torch

from xferkit.errors import TransferError, XferkitError
from xferkit.push.driver.base import INLINE_BYTES, Parts, log
from xferkit.push.protocol.incoming import Check, Incoming
from xferkit.push.protocol.receiver_table import ReceiverTable
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import Slot, checksum
from xferkit.staging.sections import Digest, Sections
from xferkit.staging.values import DTYPES, Piece, Value

# A thread checks and copies about as fast as one or two connections deliver.
_THREADS = 4 if (os.cpu_count() or 1) >= 8 else 2
# How many fragments one check takes. A GPU's copy must be worth the fixed cost of starting it.
_CPU_FRAGMENTS = 1
_GPU_FRAGMENTS = 64


class Checker:
    """It lives on the loop, and has threads for all checks but the smallest."""

    def __init__(self, parts: Parts, table: ReceiverTable) -> None:
        self._parts, self._table, self._stager = parts, table, parts.stager
        self.threads = Threads("check", _THREADS)
        self._on_threads = 0  # How many checks are under way there.

    def start_checks(self) -> None:
        checks = self._table.checks
        while (push := checks.first) and self._is_quick(push):
            check = self._take(push)
            self._table.on_check(check, self._run(check), time.monotonic())
        while self._on_threads < _THREADS and (push := checks.first):
            self._on_threads += 1
            self._parts.control.loop.spawn(self._run_on_thread(self._take(push)))

    def _is_quick(self, push: Incoming) -> bool:
        # A staging plugin that the config names may be slow, and must not hold up the loop.
        may_be_slow = self._parts.registry.settings.staging or _needs_gpu(push)
        return push.nbytes <= INLINE_BYTES and not may_be_slow

    def _take(self, push: Incoming) -> Check:
        if push.receive and push.receive.call.value is None:
            with contextlib.suppress(RuntimeError):  # `_run` reports that there is no memory.
                dtype, shape = push.kind
                push.receive.call.value = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        check = self._table.checks.take(_GPU_FRAGMENTS if _needs_gpu(push) else _CPU_FRAGMENTS)
        assert check
        return check

    async def _run_on_thread(self, check: Check) -> None:
        sound: bool | Exception
        try:
            sound = await self._parts.on_thread(self.threads, self._run, check)
        except Exception as error:
            sound = error
        self._on_threads -= 1
        self._table.on_check(check, sound, time.monotonic())

    def _run(self, check: Check) -> bool | Exception:
        """Whether the checksums are right, or what kept it from finding out."""
        try:
            if check.receive is None:
                return self._are_sound(check.slots, check.digests)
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
        rows, size = zip(check.numbers, check.slots, strict=True), self._table.checks.fragment_bytes
        pieces = [Piece(into, number * size, slot) for number, slot in rows]
        return not check.push.nbytes or all(self._stager.scatter(pieces, check.digests))

    def _are_sound(self, slots: Sequence[Slot], digests: Sequence[Digest]) -> bool:
        if not slots[0].nbytes:
            return digests == [checksum(b"")]
        if slots[0].region.on_host:
            return all(map(_matches, slots, digests))
        # Staging hashes on the device as it copies, so each slot is copied onto itself.
        return self._stager.gather([Piece(slot.tensor, 0, slot) for slot in slots]) == digests


def _matches(slot: Slot, digest: Digest) -> bool:
    if isinstance(digest, Sections):
        return digest.matches(slot.view[: digest.nbytes])
    return checksum(slot.view) == digest


def _needs_gpu(push: Incoming) -> bool:
    in_gpu_pool = push.grant and not push.grant.slot.region.on_host
    return bool(in_gpu_pool or (push.receive and push.receive.on_gpu))
