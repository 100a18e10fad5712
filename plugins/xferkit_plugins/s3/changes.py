"""Replaces and deletes objects so that a PUT which arrives late undoes nothing.

S3 cannot cancel a request, but it can refuse one. Each PUT names what it replaces: nothing, or the
object with a certain ETag. So it fails once any connector has saved another object there.

A delete would make "nothing" true again. So while a PUT that this client has sent may still land,
it does not delete that object, but replaces it with a *tombstone*, which counts as absent.
"""

import contextlib
import logging
import random
import secrets
import threading
import time
from typing import Any

from obstore.exceptions import AlreadyExistsError, PreconditionError

from xferkit import TransferError, backoff
from xferkit_plugins.s3.client import FIRST_PAUSE, LONGEST_PAUSE, RETRIES, Bucket
from xferkit_plugins.s3.problems import ERRORS, Problem

log = logging.getLogger("xferkit.s3")

_TOMBSTONE = b"xferkit: deleted "
# The rest is random, so that each tombstone has an ETag of its own.
TOMBSTONE_BYTES = len(_TOMBSTONE) + 16
# S3 refuses a request whose signature is older than 15 minutes. The rest allows for clocks.
LONGEST_DELAY = 1800.0
_NOT_IMPLEMENTED = 501
# No record has this name.
_TRIAL = "write-check"


def is_tombstone(content: bytes | memoryview) -> bool:
    return len(content) == TOMBSTONE_BYTES and content[: len(_TOMBSTONE)] == _TOMBSTONE


class S3Changes:
    def __init__(self, bucket: Bucket, timeout: float) -> None:
        self._bucket, self._timeout = bucket, timeout
        self._has_conditions = True
        self._lock = threading.Lock()  # Guards the dict below.
        # Until when an unanswered PUT of each name may land, the earliest first.
        self._unanswered: dict[str, float] = {}

    def put(self, name: str, body: bytes) -> None:
        """A new object takes one request. To replace one takes three."""
        condition: Any = "create"
        for _ in backoff(self._timeout):
            try:
                if condition != "create":
                    condition = {"e_tag": self._bucket.clients().retrying.head(name)["e_tag"]}
                return self._send(name, body, condition)
            except (AlreadyExistsError, PreconditionError):
                condition = None
            except FileNotFoundError:
                if condition == "create":
                    raise
                condition = "create"
        raise TransferError("others keep replacing this record")

    def delete(self, name: str) -> None:
        if time.monotonic() < self._unanswered.get(name, 0):
            self.put(name, _TOMBSTONE + secrets.token_bytes(TOMBSTONE_BYTES - len(_TOMBSTONE)))
        else:
            self._bucket.clients().retrying.delete(name)

    def try_put(self) -> None:
        """Raises if the bucket takes no object at all."""
        self._put_with_retries(_TRIAL, _TOMBSTONE, "overwrite")
        with contextlib.suppress(*ERRORS):
            self.try_delete()

    def try_delete(self) -> None:
        """Raises if the bucket lets no object be deleted."""
        with contextlib.suppress(FileNotFoundError):
            self._bucket.clients().retrying.delete(_TRIAL)

    def _send(self, name: str, body: bytes, condition: Any) -> None:
        mode: Any = condition if self._has_conditions else "overwrite"
        try:
            self._put_with_retries(name, body, mode)
        except ERRORS as error:
            if Problem.of(error).status != _NOT_IMPLEMENTED or mode == "overwrite":
                raise
            self._put_with_retries(name, body, "overwrite")
            self._forgo_conditions()

    def _put_with_retries(self, name: str, body: bytes, mode: Any) -> None:
        """obstore's own retries would hide an attempt that may still land."""
        deadline = time.monotonic() + self._timeout
        for retry in range(RETRIES + 1):
            try:
                self._bucket.clients().once.put(name, body, mode=mode, use_multipart=False)
                return
            except (AlreadyExistsError, PreconditionError):
                raise
            except ERRORS as error:
                problem = Problem.of(error)
                if problem.status == _NOT_IMPLEMENTED:
                    raise
                if problem.may_still_land:
                    self._note_unanswered(name)
                if not problem.is_passing or retry == RETRIES or time.monotonic() > deadline:
                    raise
            time.sleep(random.uniform(FIRST_PAUSE, min(FIRST_PAUSE * 2**retry, LONGEST_PAUSE)))

    def _forgo_conditions(self) -> None:
        if self._has_conditions:
            self._has_conditions = False
            log.warning(
                'storage "s3": the server has no conditional writes, so a save that times out may '
                "still undo a later one. Upgrade the server."
            )

    def _note_unanswered(self, name: str) -> None:
        with self._lock:
            now = time.monotonic()
            self._unanswered.pop(name, None)
            self._unanswered[name] = now + LONGEST_DELAY
            while self._unanswered[earliest := next(iter(self._unanswered))] < now:
                del self._unanswered[earliest]
