"""The instances behind the proxy: whether each is well, how busy it is, and what it has seen."""

import asyncio
import base64
import contextlib
import json
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Literal

import aiohttp
import xxhash
from multidict import CIMultiDict
from yarl import URL

from xferkit.tools.proxy import answers, open_files
from xferkit.tools.proxy.routes import SMALLEST_COMPLETION

log = logging.getLogger("xferkit.proxy")

Role = Literal["prefill", "decode"]

NO_ANSWER = (aiohttp.ClientError, TimeoutError)
CHECK_TIMEOUT = 5.0
_SECONDS_TO_TOKENIZE = 1.0
# After this many checks in a row with nothing from an instance, requests stop waiting for it.
_CHECKS_UNTIL_LOST = 3
# An instance that is paused, overloaded or shutting down passes its checks. It fails requests at
# once, so it has the fewest, and would otherwise be chosen first.
_SECONDS_AVOIDED = 5.0
# Prompts are compared in steps of this many bytes, up to a limit.
_STEP, _MAX_STEPS = 512, 1024
_MAX_REMEMBERED_STEPS = 1 << 16
# A decode instance that has seen all of a prompt is chosen while it has up to this many more
# requests than another.
_REQUESTS_WORTH_A_PREFIX = 2
# A prefill instance whose KV address has changed must give the same one this often before it is
# relied on again. Each of its data-parallel engines has its own.
_ANSWERS_UNTIL_SETTLED = 8


class HashedPrompt:
    """A prompt's length, and a hash of each of its prefixes."""

    def __init__(self, text: bytes = b"") -> None:
        self.nbytes = len(text)
        self.prefixes: list[int] = []
        digest = 0
        for end in range(_STEP, min(len(text), _STEP * _MAX_STEPS) + 1, _STEP):
            digest = xxhash.xxh3_64_intdigest(text[end - _STEP : end], digest)
            self.prefixes.append(digest)


class ServingInstance:
    def __init__(self, role: Role, url: str) -> None:
        parts = URL(url)
        # Its URL, with no credentials, since logs and metrics show it.
        self.role, self.name = role, str(parts.origin().with_path(parts.path)).rstrip("/")
        self._own_headers = {}
        if parts.user or parts.password:
            login = base64.b64encode(f"{parts.user or ''}:{parts.password or ''}".encode())
            self._own_headers["Authorization"] = f"Basic {login.decode()}"
        self.up = True
        self.up_since = 0.0  # When it last came back.
        self.has_spoken = False  # Whether anything has come from it since the last check.
        self.turn = 0  # When it was last chosen.
        self.queued_bytes = 0  # Of the prompts in flight, less what it has seen before.
        self._times_marked_down = 0
        self._probe: asyncio.Task[bool] | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._kv_address: dict[str, Any] | None = None
        self._unsettled = 0
        self._avoided_until = 0.0

    @property
    def requests(self) -> int:
        return len(self._waits)

    @property
    def kv_address(self) -> dict[str, Any] | None:
        """Where a prefill instance takes requests for KV, if that is known and steady."""
        return None if self._unsettled else self._kv_address

    @property
    def is_avoided(self) -> bool:
        return time.monotonic() < self._avoided_until

    def avoid(self) -> None:
        self._avoided_until = time.monotonic() + _SECONDS_AVOIDED

    def note_kv_address(self, address: dict[str, Any] | None) -> None:
        moved = address and self._kv_address and address != self._kv_address
        self._unsettled = _ANSWERS_UNTIL_SETTLED if moved else max(self._unsettled - 1, 0)
        self._kv_address = address

    def unseen_bytes(self, prompt: HashedPrompt) -> int:
        steps = 0
        while steps < len(prompt.prefixes) and prompt.prefixes[steps] in self._seen:
            steps += 1
        return prompt.nbytes - steps * _STEP

    @contextlib.asynccontextmanager
    async def serving(self, prompt: HashedPrompt) -> AsyncIterator[None]:
        """Encloses one request. It raises `TimeoutError` if the instance is lost meanwhile, since a
        host that has vanished never closes its connections."""
        work = self.unseen_bytes(prompt)
        for prefix in reversed(prompt.prefixes):  # A prompt's head is forgotten last.
            self._seen[prefix] = None
            self._seen.move_to_end(prefix)
        while len(self._seen) > _MAX_REMEMBERED_STEPS:
            self._seen.popitem(last=False)
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            self.queued_bytes += work
            try:
                yield
            finally:
                self._waits.remove(wait)
                self.queued_bytes -= work

    def send(
        self,
        session: aiohttp.ClientSession,
        method: str,
        path: str,
        data: bytes | None,
        headers: Mapping[str, str],
    ) -> Any:
        """aiohttp's request, to await or to enter."""
        headers = CIMultiDict(headers)
        headers.update(self._own_headers)
        url = URL(self.name + path, encoded=True)
        return session.request(method, url, data=data, headers=headers, allow_redirects=False)

    def post_json(
        self, session: aiohttp.ClientSession, path: str, body: object, headers: Mapping[str, str]
    ) -> Any:
        headers = CIMultiDict(headers)
        headers["Content-Type"] = "application/json"
        return self.send(session, "POST", path, json.dumps(body).encode(), headers)

    async def is_shutting_down(
        self, session: aiohttp.ClientSession, headers: Mapping[str, str]
    ) -> bool:
        """vLLM passes its checks while it shuts down, so only a request can tell. All who ask at
        the same time share one."""

        async def probe() -> bool:
            with contextlib.suppress(*NO_ANSWER):
                async with (
                    asyncio.timeout(CHECK_TIMEOUT),
                    self.post_json(session, "/v1/completions", SMALLEST_COMPLETION, headers) as one,
                ):
                    # One that is paused answers 503.
                    failed = one.status == 500 or answers.was_aborted(await one.read())
                return failed or not await self.check(session)
            return True

        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(probe())
        return await asyncio.shield(self._probe)

    async def has_stopped_rendering(
        self, session: aiohttp.ClientSession, headers: Mapping[str, str]
    ) -> bool:
        """That is the first step of vLLM's shutdown. Asking is cheap, since no engine is needed."""
        try:
            async with (
                asyncio.timeout(_SECONDS_TO_TOKENIZE),
                self.post_json(session, "/tokenize", {"prompt": "a"}, headers) as reply,
            ):
                await reply.read()
                return reply.status == 500
        except NO_ANSWER as error:
            return not (isinstance(error, TimeoutError) or open_files.have_run_out(error))

    async def check(self, session: aiohttp.ClientSession) -> bool:
        marks = self._times_marked_down  # A good answer does not count if it fails meanwhile.
        try:
            async with (
                asyncio.timeout(CHECK_TIMEOUT),
                self.send(session, "GET", "/health", None, {}) as reply,
            ):
                self.has_spoken = True
                problem = f"/health answers {reply.status}" if reply.status >= 500 else None
        except NO_ANSWER as error:
            if open_files.have_run_out(error):
                return self.up
            problem = f"/health gives no answer ({type(error).__name__})"
        if problem:
            self.mark_down(problem)
        elif not self.up and marks == self._times_marked_down:
            log.warning("%s instance %s is up", self.role, self.name)
            self.up, self.up_since, self._avoided_until = True, time.monotonic(), 0.0
        return self.up

    async def watch(
        self,
        session: aiohttp.ClientSession,
        interval: float,
        came_back: Callable[["ServingInstance"], None],
    ) -> None:
        """An instance that fails its checks but still speaks is draining or busy, and ends its
        requests by itself."""
        silent_checks, up_since = 0, self.up_since
        while True:
            await asyncio.sleep(interval)
            is_there = await self.check(session) or self.has_spoken
            silent_checks, self.has_spoken = 0 if is_there else silent_checks + 1, False
            if self.up_since != up_since:
                up_since = self.up_since
                came_back(self)
            if silent_checks >= _CHECKS_UNTIL_LOST:
                for wait in self._waits:
                    if not wait.expired():
                        wait.reschedule(0)

    def mark_down(self, problem: str) -> None:
        """It may come back with an empty cache and another address."""
        if self.up:
            log.warning("%s instance %s is down: %s", self.role, self.name, problem)
        self.up, self._kv_address = False, None
        self._times_marked_down += 1
        self._seen.clear()


class Fleet:
    """The instances of one role."""

    def __init__(self, role: Role, urls: Sequence[str]) -> None:
        self.instances = [ServingInstance(role, url) for url in dict.fromkeys(urls)]
        self._turns = 0

    def choose(
        self, prompt: HashedPrompt, tried: Sequence[ServingInstance]
    ) -> ServingInstance | None:
        """The best that has not been tried. One that is down comes last, and equals take turns."""
        left = [one for one in self.instances if one not in tried]
        best = min(
            left,
            key=lambda one: (not one.up, one.is_avoided, _cost(one, prompt), one.turn),
            default=None,
        )
        if best:
            self._turns = best.turn = self._turns + 1
        return best


def _cost(instance: ServingInstance, prompt: HashedPrompt) -> float:
    """Prefill takes time for each new byte of a prompt, and decode for each request."""
    unseen = instance.unseen_bytes(prompt)
    if instance.role == "prefill":
        return instance.queued_bytes + unseen
    return instance.requests + _REQUESTS_WORTH_A_PREFIX * unseen / max(prompt.nbytes, 1)
