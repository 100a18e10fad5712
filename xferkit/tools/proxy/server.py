"""The HTTP server: which route gets which treatment."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import aiohttp
import prometheus_client
from aiohttp import web

from xferkit.tools.proxy.exchange import Exchange, Upstream, failure
from xferkit.tools.proxy.fleet import ServingInstance
from xferkit.tools.proxy.params import BadBody
from xferkit.tools.proxy.routes import FOR_A_NAMED_INSTANCE, FOR_EVERY_INSTANCE, GENERATING, Body

error_log = logging.getLogger("xferkit.proxy.errors")

# vLLM limits no body, but a small one that is compressed could unpack to any size.
MAX_UNPACKED_BYTES = 64 << 20
# For a URL and for each header, as vLLM's --h11-max-incomplete-event-size.
_MAX_LINE_BYTES = 4 << 20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Proxy:
    def __init__(
        self,
        prefills: Sequence[str],
        decodes: Sequence[str],
        timeout: float,
        check_interval: float = 1.0,
        max_body_bytes: int = 0,
    ) -> None:
        self._upstream = Upstream(prefills, decodes)
        self._timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=timeout)
        self._check_interval, self._max_body_bytes = check_interval, max_body_bytes
        self.is_stopping = False
        # The task of each request, which ends when the answer has been written.
        self.handlers: set[asyncio.Task[object]] = set()

    def app(self) -> web.Application:
        options = {"max_line_size": _MAX_LINE_BYTES, "max_field_size": _MAX_LINE_BYTES}
        app = web.Application(
            client_max_size=self._max_body_bytes,
            middlewares=[self._count],
            handler_args={**options, "max_headers": 32768, "logger": error_log, "access_log": None},
        )
        app.on_response_prepare.append(self._close_if_stopping)
        app.cleanup_ctx.append(self._connect)
        app.add_routes([web.get("/health", self._health), web.get("/metrics", self._show_metrics)])
        app.add_routes(web.post(path, self._generate) for path in GENERATING)
        app.add_routes(web.post(path, self._tell_all) for path in FOR_EVERY_INSTANCE)
        app.router.add_delete("/adapters/{name}", self._tell_all)
        app.router.add_route("*", "/v1/responses/{id}{rest:(/.*)?}", self._pass_on)
        app.router.add_route("*", "/{rest:.*}", self._pass_on)
        return app

    async def _connect(self, _: web.Application) -> AsyncIterator[None]:
        # vLLM drops idle connections after 5 s, and a POST on a dropped one is not sent again.
        # Names are looked up anew each second, since a pod may come back at another address.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3, ttl_dns_cache=1)
        async with aiohttp.ClientSession(
            connector=connector,
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies are not another's.
            skip_auto_headers=["Accept-Encoding", "Content-Type"],
            max_field_size=_MAX_LINE_BYTES,  # An answer repeats the request's id, or its URL.
        ) as session:
            upstream = self._upstream
            upstream.session = session

            def came_back(instance: ServingInstance) -> None:
                upstream.start(upstream.adapters.restore_all(session, instance))

            await asyncio.gather(*(one.check(session) for one in upstream.instances))
            for instance in upstream.instances:
                upstream.start(instance.watch(session, self._check_interval, came_back))
            yield
            tasks = list(upstream.background)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        status = 499  # The client went away, or its answer broke off.
        is_own, limit = request.path in ("/health", "/metrics"), self._max_body_bytes
        if not is_own and (task := asyncio.current_task()):
            self.handlers.add(task)
            task.add_done_callback(self.handlers.discard)
        if request.headers.get("Content-Encoding", "identity") != "identity":
            limit = limit or MAX_UNPACKED_BYTES
            request = request.clone(client_max_size=limit)
        try:
            response = await handler(request)
        except web.HTTPRequestEntityTooLarge:
            problem = f"the body is larger than the limit of {limit} bytes (--max-body-bytes)."
            response, status = failure(413, problem), 413
        except web.RequestPayloadError:
            problem = "the body is not in the encoding that its headers name."
            response, status = failure(400, problem), 400
            response.force_close()
        except BadBody as error:
            response, status = failure(400, str(error)), 400
        else:
            status = response.status
        finally:
            if not is_own:
                route = request.path if request.path in GENERATING else "other"
                self._upstream.metrics.requests.labels(route, status).inc()
        return response

    async def _close_if_stopping(self, _: web.Request, response: web.StreamResponse) -> None:
        """The client's next request then goes through the load balancer, to another proxy."""
        if self.is_stopping:
            response.headers["Connection"] = "close"
            response.force_close()

    async def _health(self, _: web.Request) -> web.Response:
        """A decode instance can serve alone, so a prefill instance is not needed."""
        if self.is_stopping:
            return failure(503, "the proxy is stopping.")
        if any(one.up for one in self._upstream.decodes.instances):
            return web.Response()
        return failure(503, "no decode instance is up.")

    async def _show_metrics(self, _: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._upstream.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = Body(GENERATING[request.path], await request.read())
        return await Exchange(self._upstream, request).generate(body)

    async def _tell_all(self, request: web.Request) -> web.StreamResponse:
        return await Exchange(self._upstream, request).tell_all()

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        if "websocket" in request.headers.get("Upgrade", "").lower():
            return failure(501, "the proxy carries no WebSockets. Connect to an instance.")
        if request.path in FOR_A_NAMED_INSTANCE:
            return failure(501, f"{request.path} changes one instance. Send it to each directly.")
        return await Exchange(self._upstream, request).pass_on(request.match_info.get("id"))
