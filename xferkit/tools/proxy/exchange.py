"""One client's request, and the requests to instances that serve it."""

import asyncio
import contextlib
import logging
import re
import time
import uuid
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
import attrs
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from xferkit.tools.proxy import usage
from xferkit.tools.proxy.fleet import CHECK_TIMEOUT, Fleet, HashedPrompt, ServingInstance
from xferkit.tools.proxy.metrics import ProxyMetrics
from xferkit.tools.proxy.params import without_handoff
from xferkit.tools.proxy.routes import Body, giving_up
from xferkit.tools.proxy.usage import CacheUse

log = logging.getLogger("xferkit.proxy")

# These describe one connection or one encoding of a body, so each side sets its own.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("host", "content-length", "content-encoding", "accept-encoding", "date", "server"),
    *("proxy-authenticate", "proxy-authorization"),
}
_NO_ANSWER = (aiohttp.ClientError, TimeoutError)
_RESPONSE_ID = re.compile(rb'"id": ?"([^"]{1,256})"')
# A stream has status 200 before any engine has seen it, so its first event may be the error.
_ERROR_EVENT = re.compile(rb'event: ?error|data: ?\{"error"')
_SERVERS_FAULT = re.compile(rb'"code": ?5\d\d|"overloaded_error"|"api_error"')
_MAX_RESPONSES = 100_000


class Upstream:
    """What all exchanges share."""

    session: aiohttp.ClientSession  # The server sets it as it starts.

    def __init__(self, prefills: Sequence[str], decodes: Sequence[str]) -> None:
        self.prefills, self.decodes = Fleet("prefill", prefills), Fleet("decode", decodes)
        self.instances = [*self.prefills.instances, *self.decodes.instances]
        self.metrics = ProxyMetrics(self.instances)
        # The decode instance that keeps each recent answer of the Responses API.
        self.keepers: OrderedDict[str, ServingInstance] = OrderedDict()
        # Tasks that no client waits for.
        self.background: set[asyncio.Task[None]] = set()


class _Failed(aiohttp.ClientError):
    """An instance has answered with an error of its own."""


@attrs.frozen
class _Prefilled:
    """Without `params`, the prefill gave no KV."""

    params: dict[str, Any] | None = None
    use: CacheUse = CacheUse()


class Exchange:
    def __init__(self, upstream: Upstream, request: web.Request) -> None:
        self._upstream, self._request = upstream, request
        self._headers = _without_own(request.headers)
        self._began = time.monotonic()
        self._prompt = HashedPrompt()
        self._stateful = False
        # The prefill whose KV the decode instance has been told to fetch.
        self._prefill: asyncio.Task[_Prefilled] | None = None
        self._answering = False  # Whether the client has been sent anything.

    async def pass_on(self, response_id: str | None = None) -> web.StreamResponse:
        return await self._decode(without_handoff(await self._request.read()), response_id)

    async def tell_all(self) -> web.Response:
        """Gives the first refusal, or else the last instance's answer."""
        data = await self._request.read()

        async def tell(instance: ServingInstance) -> web.Response:
            try:
                async with instance.serving(self._prompt), self._send(instance, data) as reply:
                    return _whole(reply, await reply.read())
            except _NO_ANSWER as error:
                self._note_failure(instance, error)
                return failure(502, f"{instance.role} instance {instance.name} gave no answer.")

        answers = await asyncio.gather(*map(tell, self._upstream.instances))
        # vLLM answers 200 to a reset that it could not do.
        refusals = (a for a in answers if a.status >= 400 or a.body == b'{"success":false}')
        return next(refusals, answers[-1])

    async def generate(self, body: Body) -> web.StreamResponse:
        self._headers["Content-Type"] = "application/json"
        self._prompt, self._stateful = HashedPrompt(body.prompt_text()), body.route.stateful
        count = self._upstream.metrics.prompts.labels
        if not body.can_be_split():
            count("decode_alone").inc()
            earlier = body.get("previous_response_id") if self._stateful else None
            return await self._decode(body.for_decode(None), earlier)
        tried: list[ServingInstance] = []
        while (instance := self._upstream.prefills.choose(self._prompt, tried)) and instance.up:
            tried.append(instance)
            if (response := await self._split(body, instance)) is not None:
                return response
            if instance.up and not instance.is_avoided:  # Another would refuse this request too.
                break
        count("prefill_failed").inc()
        self._prefill = None
        return await self._decode(body.for_decode(None))

    async def _split(self, body: Body, instance: ServingInstance) -> web.StreamResponse | None:
        """None if this instance gave no KV."""
        transfer_id, count = uuid.uuid4().hex, self._upstream.metrics.prompts.labels
        address, decode = instance.kv_address, None
        prefill = self._prefill = asyncio.create_task(
            self._ask_prefill(body, instance, transfer_id)
        )
        response = None
        try:
            # A stream of the Responses API starts before it has any KV, and could not be retried.
            if address and not (self._stateful and body.get("stream")):
                params = _claim(transfer_id, address)
                decode = asyncio.create_task(self._decode(body.for_decode(params)))
                await asyncio.wait((prefill, decode), return_when=asyncio.FIRST_COMPLETED)
                if decode.done() or self._answering or _address(prefill.result().params) == address:
                    count("overlapped").inc()
                    response = await decode
                    return response
                decode.cancel()  # The prefill failed or has moved, so decode would wait in vain.
            if (given := (await prefill).params) is None:
                return None
            count("in_turn").inc()
            response = await self._decode(body.for_decode(given))
            return response
        finally:
            if prefill.done() and not prefill.cancelled():
                address = _address(prefill.result().params)
            prefill.cancel()
            if decode:
                decode.cancel()
            # A stream starts only once it has its KV, except one of the Responses API.
            started = self._answering and not self._stateful
            taken = started if response is None else response.status < 400
            if address and not taken:
                task = asyncio.create_task(self._free_prefill(_claim(transfer_id, address)))
                self._upstream.background.add(task)
                task.add_done_callback(self._upstream.background.discard)

    async def _free_prefill(self, params: Mapping[str, Any]) -> None:
        """No engine hears of a request that fails vLLM's validation, or whose client leaves early.
        Its prefill would then keep its blocks until the lease ends."""
        instance = min(self._upstream.decodes.instances, key=lambda i: (not i.up, i.is_avoided))
        url, data = f"{instance.url}/v1/completions", giving_up(params)
        with contextlib.suppress(*_NO_ANSWER):
            async with (
                asyncio.timeout(CHECK_TIMEOUT),
                self._upstream.session.post(url, data=data, headers=self._headers) as reply,
            ):
                await reply.read()

    async def _ask_prefill(
        self, body: Body, instance: ServingInstance, transfer_id: str
    ) -> _Prefilled:
        began, data = time.monotonic(), body.for_prefill(transfer_id)
        try:
            async with instance.serving(self._prompt), self._send(instance, data) as reply:
                if 400 <= reply.status < 500:
                    return _Prefilled()  # It is the client's fault, which decode will tell it.
                reply.raise_for_status()
                answer = await reply.json()
            prefilled = _Prefilled(answer["kv_transfer_params"], CacheUse.of(answer))
            instance.note_kv_address(_address(prefilled.params))
        except (*_NO_ANSWER, ValueError, LookupError, TypeError, AttributeError) as error:
            self._note_failure(instance, error)
            instance.note_kv_address(None)
            instance.avoid()
            if instance.up:
                await instance.check(self._upstream.session)
            return _Prefilled()
        self._upstream.metrics.prefill_seconds.observe(time.monotonic() - began)
        return prefilled

    async def _decode(self, data: bytes, response_id: object = None) -> web.StreamResponse:
        """Relays the answer of the first instance that gives one."""
        upstream, tried = self._upstream, list[ServingInstance]()
        keeper = upstream.keepers.get(response_id) if isinstance(response_id, str) else None
        first = keeper
        while instance := first or upstream.decodes.choose(self._prompt, tried):
            first = None
            tried.append(instance)
            try:
                async with instance.serving(self._prompt), self._send(instance, data) as reply:
                    streams = reply.content_type == "text/event-stream"
                    start = await reply.content.readany() if streams else await reply.read()
                    if _has_failed(reply, start):
                        instance.avoid()
                        others = (one for one in upstream.decodes.instances if one not in tried)
                        has_another = not keeper and any(one.up for one in others)
                        if not await instance.check(upstream.session) or has_another:
                            raise _Failed
                    relay = self._relay_stream if streams else self._relay_whole
                    return await relay(instance, reply, start)
            except _NO_ANSWER as error:
                client = self._request.transport
                if client is None or client.is_closing():
                    raise asyncio.CancelledError from None  # It was the client that went away.
                self._note_failure(instance, error)
                if self._answering:
                    client.abort()  # A clean end would make a part look like the whole answer.
                    raise asyncio.CancelledError from None
        return failure(502, "no decode instance answered. See the proxy's log.")

    async def _relay_whole(
        self, instance: ServingInstance, reply: aiohttp.ClientResponse, data: bytes
    ) -> web.StreamResponse:
        self._note_keeper(instance, data)
        if self._prefill and usage.mentions_cache(data):
            data = usage.correct(data, (await asyncio.shield(self._prefill)).use)
        return _whole(reply, data)

    async def _relay_stream(
        self, instance: ServingInstance, reply: aiohttp.ClientResponse, data: bytes
    ) -> web.StreamResponse:
        self._answering = True
        self._note_keeper(instance, data)
        self._upstream.metrics.first_bytes_seconds.observe(time.monotonic() - self._began)
        response = web.StreamResponse(status=reply.status, headers=_without_own(reply.headers))
        await response.prepare(self._request)
        unfinished = b""
        while data:
            lines, newline, unfinished = (unfinished + data).rpartition(b"\n")
            if self._prefill and usage.mentions_cache(lines):
                lines = usage.correct_events(lines, (await asyncio.shield(self._prefill)).use)
            await response.write(lines + newline)
            data = await reply.content.readany()
        await response.write_eof(unfinished)
        return response

    def _send(self, instance: ServingInstance, data: bytes) -> Any:
        self._upstream.metrics.sent.labels(instance.role, instance.name).inc()
        return self._upstream.session.request(
            self._request.method,
            URL(instance.url + self._request.rel_url.raw_path_qs, encoded=True),
            data=data or None,
            headers=self._headers,
            allow_redirects=False,
        )

    def _note_keeper(self, instance: ServingInstance, start: bytes) -> None:
        if self._stateful and (found := _RESPONSE_ID.search(start)):
            keepers = self._upstream.keepers
            keepers[found[1].decode(errors="replace")] = instance
            if len(keepers) > _MAX_RESPONSES:
                keepers.popitem(last=False)

    def _note_failure(self, instance: ServingInstance, error: Exception) -> None:
        self._upstream.metrics.failures.labels(instance.role, instance.name).inc()
        # An error's own text may quote the request's headers, with the client's key.
        if isinstance(error, aiohttp.ClientResponseError):
            problem = f"it answered {error.status}"
        elif isinstance(error, _Failed):
            problem = "it answered with an error of its own"
        elif isinstance(error, _NO_ANSWER):
            problem = f"it gave no whole answer ({type(error).__name__})"
        else:
            problem = "its answer has no kv_transfer_params. Give it a kv_role and a transport"
        if isinstance(error, aiohttp.ClientConnectorError):
            instance.mark_down(problem)
        else:
            log.warning(
                "a request to %s instance %s failed: %s", instance.role, instance.name, problem
            )


def failure(status: int, message: str) -> web.Response:
    """An error in the form that vLLM gives its own."""
    kind = "BadRequestError" if status < 500 else "InternalServerError"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


def _has_failed(reply: aiohttp.ClientResponse, start: bytes) -> bool:
    """Whether the answer that starts so is an error for which the instance is to blame."""
    if reply.status >= 500:
        return reply.status != 501  # No instance would have what was asked for.
    return bool(_ERROR_EVENT.match(start) and _SERVERS_FAULT.search(start))


def _whole(reply: aiohttp.ClientResponse, data: bytes) -> web.Response:
    headers = _without_own(reply.headers)
    if "Location" in headers:  # A redirect must lead through the proxy.
        headers["Location"] = headers["Location"].removeprefix(str(reply.url.origin()))
    return web.Response(status=reply.status, body=data, headers=headers)


def _without_own(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in _OWN_HEADERS)


def _address(params: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return {key: params[key] for key in ("remote_host", "remote_port")} if params else None


def _claim(transfer_id: str, address: Mapping[str, Any]) -> dict[str, Any]:
    return {"do_remote_prefill": True, "transfer_id": transfer_id, **address}
