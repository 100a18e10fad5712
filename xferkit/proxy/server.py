"""Splits each request between a prefill and a decode instance."""

import asyncio
import contextlib
import json
import logging
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import aiohttp
from aiohttp import web

from xferkit.errors import ConfigError

log = logging.getLogger("xferkit.proxy")

MAX_BODY_BYTES = 64 << 20
_SPLIT_PATHS = ("/v1/completions", "/v1/chat/completions")
_PASSED_HEADERS = ("Authorization", "X-Request-Id")
_LENGTH_KEYS = ("stream_options", "min_tokens", "min_completion_tokens", "max_completion_tokens")


class Proxy:
    def __init__(self, prefills: Sequence[str], decodes: Sequence[str], timeout: float) -> None:
        self._prefills, self._decodes = list(prefills), list(decodes)
        self._timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=timeout)
        # Where each prefill instance takes requests for KV, as it last said itself.
        self._addresses: dict[str, dict[str, Any]] = {}
        self._session: aiohttp.ClientSession

    def serve(self, host: str, port: int) -> None:
        try:
            # Cancelling a handler closes its requests, which aborts them in vLLM.
            web.run_app(self.app(), host=host, port=port, handler_cancellation=True)
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"cannot listen on {host}:{port} ({error}). Change --host or --port."
            ) from None

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.cleanup_ctx.append(self._connect)
        app.add_routes([web.post(path, self._generate) for path in _SPLIT_PATHS])
        app.add_routes([web.get(path, self._look_up) for path in ("/health", "/v1/models")])
        return app

    async def _connect(self, _: web.Application) -> AsyncIterator[None]:
        # vLLM drops idle connections after 5 s, and a POST on a dropped one is not sent again.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
        async with aiohttp.ClientSession(connector=connector, timeout=self._timeout) as session:
            self._session = session
            yield

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        return await _relay(request, *await self._decode(request, None))

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = json.loads(await request.read())
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise _error(web.HTTPBadRequest, "the body must be a JSON object")
        body.pop("kv_transfer_params", None)  # These are the proxy's to set.
        if not _is_one_sequence(body):
            return await _relay(request, *await self._decode(request, body))
        url, transfer_id = _next(self._prefills), uuid.uuid4().hex
        known = self._addresses.get(url)
        prefill = asyncio.create_task(self._prefill(request, url, body, transfer_id))
        try:
            if known:
                # Both at once, so that chunks travel while the prefill still runs.
                params = {"do_remote_prefill": True, "transfer_id": transfer_id, **known}
                if answer := await self._decode_beside(prefill, request, body, params):
                    return await _relay(request, *answer)
            # Without parameters, the decode instance computes the prompt itself.
            body["kv_transfer_params"] = await prefill
            return await _relay(request, *await self._decode(request, body))
        finally:
            prefill.cancel()

    async def _decode_beside(
        self,
        prefill: asyncio.Task[dict[str, Any] | None],
        request: web.Request,
        body: Mapping[str, Any],
        params: Mapping[str, Any],
    ) -> tuple[aiohttp.ClientResponse, bytes] | None:
        """None if the prefill failed or has moved, so that decode would wait in vain."""
        decode = asyncio.create_task(self._decode(request, {**body, "kv_transfer_params": params}))
        try:
            await asyncio.wait((prefill, decode), return_when=asyncio.FIRST_COMPLETED)
            if decode.done() or _address(prefill.result()) == _address(params):
                return await decode
            return None
        finally:
            decode.cancel()

    async def _prefill(
        self, request: web.Request, url: str, body: Mapping[str, Any], transfer_id: str
    ) -> dict[str, Any] | None:
        short = {key: value for key, value in body.items() if key not in _LENGTH_KEYS}
        short |= {"stream": False, "max_tokens": 1}
        short["kv_transfer_params"] = {"do_remote_decode": True, "transfer_id": transfer_id}
        try:
            async with self._send(request, url, short) as response:
                if 400 <= response.status < 500:
                    return None  # The client's fault, which decode will tell it.
                response.raise_for_status()
                params = (await response.json())["kv_transfer_params"]
            self._addresses[url] = {key: params[key] for key in ("remote_host", "remote_port")}
            return params
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            log.warning("prefill instance %s gave no KV, so decode computes it: %r", url, error)
            self._addresses.pop(url, None)
            return None

    async def _decode(
        self, request: web.Request, body: Mapping[str, Any] | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """A response and its first bytes, from the first instance that gives any."""
        for url in [_next(self._decodes), *self._decodes[:-1]]:
            with contextlib.ExitStack() as stack:
                try:
                    response = await self._send(request, url, body)
                    stack.callback(response.close)
                    first = await response.content.readany()
                except (aiohttp.ClientError, TimeoutError) as error:
                    log.warning("decode instance %s gave no answer: %r", url, error)
                    continue
                stack.pop_all()
                return response, first
        raise _error(web.HTTPBadGateway, "no decode instance answered. See the proxy's log.")

    def _send(self, request: web.Request, url: str, body: Mapping[str, Any] | None) -> Any:
        headers = {
            name: request.headers[name] for name in _PASSED_HEADERS if name in request.headers
        }
        headers["Content-Type"] = "application/json"
        return self._session.request(
            request.method, url + request.path, json=body, headers=headers, allow_redirects=False
        )


async def _relay(
    request: web.Request, upstream: aiohttp.ClientResponse, first: bytes
) -> web.StreamResponse:
    async with upstream:
        kind = upstream.headers.get("Content-Type", "application/json")
        response = web.StreamResponse(status=upstream.status, headers={"Content-Type": kind})
        await response.prepare(request)
        await response.write(first)
        # An error here cuts the connection, so the client cannot take a part for the whole.
        async for data in upstream.content.iter_any():
            await response.write(data)
        await response.write_eof()
        return response


def _is_one_sequence(body: Mapping[str, Any]) -> bool:
    """A transfer carries one prompt to one sequence. Other requests run on decode alone."""
    prompt = body.get("prompt")
    batch = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return not batch and body.get("n") in (None, 1) and not body.get("use_beam_search")


def _address(params: Mapping[str, Any] | None) -> tuple[Any, Any] | None:
    return (params["remote_host"], params["remote_port"]) if params else None


def _next(urls: list[str]) -> str:
    urls.append(urls.pop(0))
    return urls[-1]


def _error(kind: type[web.HTTPError], message: str) -> web.HTTPError:
    return kind(text=json.dumps({"error": {"message": message}}), content_type="application/json")
