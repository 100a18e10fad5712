"""One client's request, and the requests to instances that serve it."""

import asyncio
import contextlib
import json
import logging
import re
import time
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any

import aiohttp
import attrs
from aiohttp import web
from multidict import CIMultiDict

from xferkit.tools.proxy import answers, open_files, usage
from xferkit.tools.proxy.adapters import Adapters, adapter_in
from xferkit.tools.proxy.fleet import CHECK_TIMEOUT, NO_ANSWER, Fleet, HashedPrompt, ServingInstance
from xferkit.tools.proxy.metrics import ProxyMetrics
from xferkit.tools.proxy.params import KV, text_field, without_handoff
from xferkit.tools.proxy.routes import ABORTING, UNLOAD_ADAPTER, Body, giving_up
from xferkit.tools.proxy.usage import CacheUse

log = logging.getLogger("xferkit.proxy")

# These describe one connection or one encoding of a body, so each side sets its own.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("host", "content-length", "content-encoding", "accept-encoding", "date", "server"),
    *("proxy-authenticate", "proxy-authorization"),
}
_RESPONSE_ID = re.compile(rb'"id": ?"([^"]{1,256})"')
_MAX_RESPONSES = 100_000
# With this, a prefill whose prompt renders differently from decode's is let go at once.
_ONLY_SEQUENCE = {"remote_only_sequence": True}


class Upstream:
    """What all exchanges share."""

    session: aiohttp.ClientSession  # The server sets it as it starts.

    def __init__(self, prefills: Sequence[str], decodes: Sequence[str]) -> None:
        self.prefills, self.decodes = Fleet("prefill", prefills), Fleet("decode", decodes)
        self.instances = [*self.prefills.instances, *self.decodes.instances]
        self.metrics = ProxyMetrics(self.instances)
        # The decode instance that keeps each recent answer of the Responses API.
        self.keepers: OrderedDict[str, ServingInstance] = OrderedDict()
        self.adapters = Adapters(self.instances)
        self.aborted_at = 0.0  # When it last passed on an order to abort requests.
        # Tasks that no client waits for.
        self.background: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None]) -> None:
        self.background.add(task := asyncio.create_task(work))
        task.add_done_callback(self.background.discard)


class _TurnedAway(Exception):
    """The client is to get this answer only if no other instance has a better one."""

    def __init__(self, answer: web.Response) -> None:
        self.answer = answer


@attrs.frozen
class _Prefilled:
    """Without `params`, the prefill gave no KV."""

    params: dict[str, Any] | None = None
    use: CacheUse = CacheUse()
    # The status with which the instance found fault with the request, if it did.
    refusal: int | None = None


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
        self._decode_refused = False  # Whether decode has found fault with the request.

    async def pass_on(self, response_id: str | None = None) -> web.StreamResponse:
        return await self._decode(without_handoff(await self._request.read()), response_id)

    async def tell_all(self) -> web.Response:
        """Gives the first refusal, or else the last instance's answer."""
        upstream, path, data = self._upstream, self._request.path, await self._request.read()
        if path in ABORTING:
            upstream.aborted_at = time.monotonic()

        async def tell(instance: ServingInstance) -> web.Response:
            try:
                async with instance.serving(self._prompt), self._send(instance, data) as reply:
                    return _whole(reply, await reply.read())
            except NO_ANSWER as error:
                if open_files.have_run_out(error):
                    return _out_of_files()
                self._note_no_answer(instance, error)
                return failure(502, f"{instance.role} instance {instance.name} gave no answer.")

        adapter = adapter_in(path, data)
        async with upstream.adapters.changing(adapter) if adapter else contextlib.nullcontext():
            given = await asyncio.gather(*map(tell, upstream.instances))
            if any(one.status == 200 for one in given):
                if path == UNLOAD_ADAPTER or self._request.method == "DELETE":
                    # An instance that has restarted may have no such adapter to unload.
                    given = [one for one in given if one.status != 404]
                if adapter and not any(400 <= one.status < 500 for one in given):
                    upstream.adapters.note(path, adapter, data, self._headers)
        # vLLM answers 200 to a reset that it could not do.
        refusals = (one for one in given if one.status >= 400 or one.body == b'{"success":false}')
        return next(refusals, given[-1])

    async def generate(self, body: Body) -> web.StreamResponse:
        self._headers["Content-Type"] = "application/json"
        self._prompt, self._stateful = HashedPrompt(body.prompt_text()), body.route.stateful
        count = self._upstream.metrics.prompts.labels
        if not body.can_be_split():
            count("decode_alone").inc()
            earlier = body.get("previous_response_id") if self._stateful else None
            return await self._decode(body.for_decode(None), earlier)
        tried: list[ServingInstance] = []
        refusal = None
        while (instance := self._upstream.prefills.choose(self._prompt, tried)) and instance.up:
            tried.append(instance)
            if (response := await self._split(body, instance)) is not None:
                return response
            assert self._prefill
            refusal = self._prefill.result().refusal
            if refusal not in (None, 404):  # Another would refuse this request too.
                break
        self._prefill, way = None, "prefill_failed"
        try:
            response = await self._decode(body.for_decode(None))
            if refusal and self._decode_refused:
                way = "decode_alone"  # A bad request is no failure of prefill.
            return response
        finally:
            count(way).inc()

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
                self._upstream.start(self._free_prefill(_claim(transfer_id, address)))

    async def _free_prefill(self, params: Mapping[str, Any]) -> None:
        """No engine hears of a request that fails vLLM's validation, or whose client leaves early.
        Its prefill would then keep its blocks until the lease ends."""
        instance = min(self._upstream.decodes.instances, key=lambda i: (not i.up, i.is_avoided))
        session, body = self._upstream.session, giving_up(params)
        with contextlib.suppress(*NO_ANSWER):
            async with (
                asyncio.timeout(CHECK_TIMEOUT),
                instance.post_json(session, "/v1/completions", body, self._headers) as reply,
            ):
                await reply.read()

    async def _ask_prefill(
        self, body: Body, instance: ServingInstance, transfer_id: str
    ) -> _Prefilled:
        began, text = time.monotonic(), b""
        try:
            async with self._ask(instance, body.for_prefill(transfer_id)) as reply:
                if 400 <= reply.status < 500:
                    return _Prefilled(refusal=reply.status)  # Decode will tell the client.
                reply.raise_for_status()
                text = await reply.read()
            answer = json.loads(text)
            use, params = CacheUse.of(answer), answer[KV] | _ONLY_SEQUENCE
            params.pop(usage.ACCOUNT, None)
            instance.note_kv_address(_address(params))
        except NO_ANSWER as error:
            if open_files.have_run_out(error):
                return _Prefilled()
            self._note_no_answer(instance, error)
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "its answer has no kv_transfer_params. Give it a kv_role and a transport"
            self._note_failure(instance, "it was aborted" if answers.was_aborted(text) else problem)
        else:
            self._upstream.metrics.prefill_seconds.observe(time.monotonic() - began)
            return _Prefilled(params, use)
        instance.note_kv_address(None)
        instance.avoid()
        if instance.up:
            await instance.check(self._upstream.session)
        return _Prefilled()

    async def _decode(self, data: bytes, response_id: object = None) -> web.StreamResponse:
        """Relays the answer of the first instance that serves the request."""
        upstream, tried = self._upstream, list[ServingInstance]()
        keeper = upstream.keepers.get(response_id) if isinstance(response_id, str) else None
        first, refusals = keeper, list[web.Response]()
        while instance := first or upstream.decodes.choose(self._prompt, tried):
            if not instance.up and self._decode_refused:
                break
            first = None
            tried.append(instance)
            try:
                async with self._ask(instance, data) as reply:
                    start = await answers.read_start(reply)
                    await self._judge(instance, reply, start)
                    relay = self._relay_stream if answers.is_stream(reply) else self._relay_whole
                    return await relay(instance, reply, start)
            except _TurnedAway as turned:
                refusals.append(turned.answer)
                if instance is keeper:
                    break
            except NO_ANSWER as error:
                client = self._request.transport
                if client is None or client.is_closing():
                    raise asyncio.CancelledError from None  # It was the client that went away.
                if open_files.have_run_out(error) and not self._answering:
                    refusals.append(_out_of_files())
                    continue
                self._note_no_answer(instance, error)
                if self._answering:
                    client.abort()  # A clean end would make a part look like the whole answer.
                    raise asyncio.CancelledError from None
        if refusals:
            return min(refusals, key=lambda one: one.status)
        return failure(502, "no decode instance answered. See the proxy's log.")

    async def _judge(
        self, instance: ServingInstance, reply: aiohttp.ClientResponse, start: bytes
    ) -> None:
        """Raises `_TurnedAway` if another instance may do better than the answer that starts so."""
        if answers.has_failed(reply, start):
            problem = "it answered with an error of its own"
        elif await self._was_cut_by_shutdown(instance, start):
            problem = "it is shutting down"
        else:
            self._decode_refused = answers.is_error(reply, start)
            if reply.status == 404:  # Another may have the adapter, or the stored response.
                raise _TurnedAway(_whole(reply, start))
            return
        self._note_failure(instance, problem)
        instance.avoid()
        rest = await reply.content.read()
        await instance.check(self._upstream.session)
        raise _TurnedAway(_whole(reply, start + rest))

    async def _was_cut_by_shutdown(self, instance: ServingInstance, start: bytes) -> bool:
        upstream, is_about_a_stored_response = self._upstream, "id" in self._request.match_info
        if is_about_a_stored_response or upstream.aborted_at > self._began:
            return False
        if answers.was_aborted(start):
            return await instance.is_shutting_down(upstream.session, self._headers)
        if answers.may_hide_an_abort(start):
            return await instance.has_stopped_rendering(upstream.session, self._headers)
        return False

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
            instance.has_spoken = True
            lines, newline, unfinished = (unfinished + data).rpartition(b"\n")
            if self._prefill and usage.mentions_cache(lines):
                lines = usage.correct_events(lines, (await asyncio.shield(self._prefill)).use)
            await response.write(lines + newline)
            data = await reply.content.readany()
        await response.write_eof(unfinished)
        return response

    @contextlib.asynccontextmanager
    async def _ask(
        self, instance: ServingInstance, data: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends the request again if the instance closed an idle connection just as it was used,
        or has restarted without the request's adapter."""
        upstream = self._upstream
        async with instance.serving(self._prompt):
            try:
                reply = await self._send(instance, data)
            except aiohttp.ClientConnectorError:
                raise
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                reply = await self._send(instance, data)
            if reply.status == 404 and (model := text_field(data, "model")):
                await reply.read()
                if await upstream.adapters.restore(
                    upstream.session, instance, model, self._headers
                ):
                    reply = await self._send(instance, data)
            async with reply:
                yield reply

    def _send(self, instance: ServingInstance, data: bytes) -> Any:
        upstream, request = self._upstream, self._request
        upstream.metrics.sent.labels(instance.role, instance.name).inc()
        path = request.rel_url.raw_path_qs
        return instance.send(upstream.session, request.method, path, data or None, self._headers)

    def _note_keeper(self, instance: ServingInstance, start: bytes) -> None:
        if self._stateful and (found := _RESPONSE_ID.search(start)):
            keepers = self._upstream.keepers
            keepers[found[1].decode(errors="replace")] = instance
            if len(keepers) > _MAX_RESPONSES:
                keepers.popitem(last=False)

    def _note_no_answer(self, instance: ServingInstance, error: Exception) -> None:
        # An error's own text may quote the request's headers, with the client's key.
        problem = f"it gave no whole answer ({type(error).__name__})"
        if isinstance(error, aiohttp.ClientResponseError):
            problem = f"it answered {error.status}"
        elif isinstance(error, aiohttp.ClientConnectorError):
            instance.mark_down(problem)
        self._note_failure(instance, problem)

    def _note_failure(self, instance: ServingInstance, problem: str) -> None:
        self._upstream.metrics.failures.labels(instance.role, instance.name).inc()
        if instance.up:
            message = "a request to %s instance %s failed: %s"
            log.warning(message, instance.role, instance.name, problem)


def failure(status: int, message: str) -> web.Response:
    """An error in the form that vLLM gives its own."""
    kind = "BadRequestError" if status < 500 else "InternalServerError"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


def _out_of_files() -> web.Response:
    response = failure(503, open_files.shortage())
    response.headers["Retry-After"] = "1"
    response.force_close()
    return response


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
    return {"do_remote_prefill": True, "transfer_id": transfer_id, **address, **_ONLY_SEQUENCE}
