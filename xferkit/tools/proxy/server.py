"""The HTTP server: which route gets which treatment."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import aiohttp
import prometheus_client
from aiohttp import web

from xferkit.errors import ConfigError
from xferkit.tools.proxy.exchange import Exchange, Upstream, failure
from xferkit.tools.proxy.params import BadBody
from xferkit.tools.proxy.routes import FOR_A_NAMED_INSTANCE, FOR_EVERY_INSTANCE, GENERATING, Body

MAX_BODY_BYTES = 64 << 20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Proxy:
    def __init__(
        self,
        prefills: Sequence[str],
        decodes: Sequence[str],
        timeout: float,
        check_interval: float = 1.0,
    ) -> None:
        self._upstream = Upstream(prefills, decodes)
        self._timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=timeout)
        self._check_interval = check_interval

    def serve(self, host: str, port: int) -> None:
        try:
            # Cancelling a handler closes its requests, which aborts them in vLLM.
            web.run_app(self.app(), host=host, port=port, handler_cancellation=True)
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"cannot listen on {host}:{port} ({error}). Change --host or --port."
            ) from None

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._count])
        app.cleanup_ctx.append(self._connect)
        app.add_routes([web.get("/health", self._health), web.get("/metrics", self._show_metrics)])
        app.add_routes(web.post(path, self._generate) for path in GENERATING)
        app.add_routes(web.post(path, self._tell_all) for path in FOR_EVERY_INSTANCE)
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
        ) as session:
            self._upstream.session, instances = session, self._upstream.instances
            await asyncio.gather(*(one.check(session) for one in instances))
            watches = [
                asyncio.create_task(one.watch(session, self._check_interval)) for one in instances
            ]
            yield
            tasks = [*watches, *self._upstream.background]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        status = 499  # The client went away, or its answer broke off.
        try:
            response = await handler(request)
        except web.HTTPRequestEntityTooLarge:
            response = failure(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes.")
            status = 413
        except BadBody as error:
            response, status = failure(400, str(error)), 400
        else:
            status = response.status
        finally:
            if request.path not in ("/health", "/metrics"):
                route = request.path if request.path in GENERATING else "other"
                self._upstream.metrics.requests.labels(route, status).inc()
        return response

    async def _health(self, _: web.Request) -> web.Response:
        """A decode instance can serve alone, so a prefill instance is not needed."""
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
