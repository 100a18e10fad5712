"""Replaces and deletes objects so that a PUT which arrives late undoes nothing.

S3 cannot cancel a request, but it can refuse one. Each PUT names what it replaces: nothing, or the
object with a certain ETag. So it fails once any connector has saved another object there.

A delete would make "nothing" true again. So while a PUT that this client has sent may still land,
it does not delete that object, but replaces it with a *tombstone*, which counts as absent.
"""

import logging
import secrets
import threading
import time
from typing import Any

from obstore.exceptions import AlreadyExistsError, PreconditionError
from obstore.store import S3Store

from xferkit import TransferError, backoff
from xferkit_plugins.s3.client import ERRORS, Problem

log = logging.getLogger("xferkit.s3")

_TOMBSTONE = b"xferkit: deleted "
# The rest is random, so that each tombstone has an ETag of its own.
TOMBSTONE_BYTES = len(_TOMBSTONE) + 16
# S3 refuses a request whose signature is older than 15 minutes. The rest allows for clocks.
LONGEST_DELAY = 1800.0
_NOT_IMPLEMENTED = 501


def is_tombstone(content: bytes | memoryview) -> bool:
    return len(content) == TOMBSTONE_BYTES and content[: len(_TOMBSTONE)] == _TOMBSTONE


class S3Changes:
    def __init__(self, store: S3Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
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
                    condition = {"e_tag": self._store.head(name)["e_tag"]}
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
            self._store.delete(name)

    def _send(self, name: str, body: bytes, condition: Any) -> None:
        mode: Any = condition if self._has_conditions else "overwrite"
        try:
            self._store.put(name, body, mode=mode, use_multipart=False)
        except (AlreadyExistsError, PreconditionError, FileNotFoundError):
            raise
        except ERRORS as error:
            status = Problem.of(error).status
            if status == _NOT_IMPLEMENTED and mode != "overwrite":
                self._store.put(name, body, use_multipart=False)
                self._forgo_conditions()
                return
            # A gateway may give up on a request that the server behind it still carries out.
            if status is None or status >= 500:
                self._note_unanswered(name)
            raise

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
