"""`xferkit proxy` as a process, before stand-in instances: its files, its signals and its log."""

import argparse
import asyncio
import contextlib
import resource
import signal
import socket
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web

from tests.docs.test_configs import PODS
from tests.tools.proxy.rolling import Load
from tests.tools.proxy.test_proxy import WHERE, figure
from tests.vllm.servers import free_port
from xferkit.tools.cli.proxy import configure

HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
WHOLE = b"data: first\n\ndata: last\n\n"


class Instance:
    """It stops as vLLM does: it passes its checks, and aborts every request until it is gone."""

    def __init__(self):
        self.port, self.go_on, self.is_stopping, self.served = (
            free_port(),
            asyncio.Event(),
            False,
            0,
        )

    async def start(self):
        self.is_stopping, self.served = False, 0
        self.runner = web.ServerRunner(web.Server(self.handle), shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, backlog=4096).start()

    async def restart(self):
        self.is_stopping = True
        await asyncio.sleep(0.1)
        await self.runner.cleanup()
        await asyncio.sleep(0.1)
        await self.start()

    async def handle(self, request):
        if request.path == "/health":
            return web.Response()
        body = await request.json()
        await asyncio.sleep(0.02)
        if self.is_stopping:
            return web.json_response({"choices": [{"finish_reason": "abort"}]})
        self.served += 1
        if not body.get("stream"):
            return web.json_response({"kv_transfer_params": WHERE})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(b"data: first\n\n")
            await self.go_on.wait()
            await response.write_eof(b"data: last\n\n")
        return response


class Proxy:
    def __init__(self, log, instances, *flags, host="127.0.0.1", files=None):
        self.log, self.port, self.files = log, free_port(), files
        self.url = f"http://127.0.0.1:{self.port}"
        urls, half = [f"{host}:{one.port}" for one in instances], len(instances) // 2
        self.command = [sys.executable, "-m", "xferkit", "proxy", f"--port={self.port}", *flags]
        self.command += [
            "--check-interval=0.1",
            "--prefill",
            *urls[:half],
            "--decode",
            *urls[half:],
        ]
        if files:
            limits = f'ulimit -Sn {files[0]} && ulimit -Hn {files[1]} && exec "$@"'
            self.command = ["sh", "-c", limits, "sh", *self.command]

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    async def until_health_is(self, status):
        async with aiohttp.ClientSession() as session:
            while True:
                assert self.process.poll() is None, self.log.read_text()
                with contextlib.suppress(aiohttp.ClientError):
                    if (await session.get(f"{self.url}/health")).status == status:
                        return
                await asyncio.sleep(0.05)

    async def ended(self):
        return await asyncio.to_thread(self.process.wait, 60)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.asynccontextmanager
async def running(folder, *flags, proxies=1, instances=2, **options):
    """Gives a client of the first proxy, the proxies and the instances."""
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(200):
        instances = [Instance() for _ in range(instances)]
        for instance in instances:
            await instance.start()
            stack.push_async_callback(lambda instance=instance: instance.runner.cleanup())
        proxies = [Proxy(folder / f"{n}.log", instances, *flags, **options) for n in range(proxies)]
        for proxy in proxies:
            proxy.start()
            stack.callback(proxy.kill)
        for proxy in proxies:
            await proxy.until_health_is(200)
        client = aiohttp.ClientSession(proxies[0].url, connector=aiohttp.TCPConnector(limit=0))
        yield await stack.enter_async_context(client), proxies, instances


async def stream(client):
    return await client.post("/v1/completions", json={"prompt": "a", "stream": True})


@pytest.fixture
def many_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, HARD_LIMIT))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.usefixtures("many_files")
def test_2000_streams_are_open_at_once_at_the_usual_soft_limit_of_files(tmp_path):
    async def test():
        async with running(tmp_path, files=(1024, 8192)) as (client, _, (prefill, decode)):
            streams = []
            # On a busy machine, one burst of them all would outlast the deadline for connecting.
            while len(streams) < 2000:
                streams += await asyncio.gather(*(stream(client) for _ in range(100)))
            assert await figure(client, "in_flight", role="decode") == 2000
            decode.go_on.set()
            assert [await one.read() for one in streams] == [WHOLE] * 2000
            assert prefill.served == 2000 and not await figure(client, "failures_total")

    asyncio.run(test())


def test_a_proxy_that_is_out_of_files_says_so_and_blames_no_instance(tmp_path):
    async def test():
        async with running(tmp_path, files=(64, 64), host="localhost") as started:
            client, (proxy,), (_, decode) = started
            first = await stream(client)
            with contextlib.ExitStack() as stack:
                # These connections are open before the files run out.
                await asyncio.gather(*(figure(client, "up") for _ in range(10)))
                for _ in range(80):
                    stack.enter_context(socket.create_connection(("127.0.0.1", proxy.port)))
                await asyncio.sleep(1.2)  # Until names have to be looked up again.
                late = await asyncio.gather(*(stream(client) for _ in range(10)))
                refused = [await one.text() for one in late if one.status == 503]
                assert refused and all("run out of open files" in text for text in refused)
                await asyncio.sleep(0.5)  # For more checks than make an instance count as lost.
            decode.go_on.set()
            assert all([await one.read() == WHOLE for one in (first, *late) if one.status != 503])
            assert await (await stream(client)).read() == WHOLE
            assert not await figure(client, "failures_total")
            lines = proxy.log.read_text().splitlines()[1:]
            assert 0 < len(lines) < 10 and all("its limit is 64" in line for line in lines)

    asyncio.run(test())


def test_after_sigterm_it_serves_on_while_not_ready_and_then_lets_requests_end(tmp_path):
    async def test():
        async def slow_body():
            yield b'{"prompt": '
            await decode.go_on.wait()
            yield b'"a"}'

        async with running(tmp_path, "--shutdown-delay=3600") as (client, (proxy,), (_, decode)):
            before = await stream(client)
            upload = asyncio.ensure_future(client.post("/v1/completions", data=slow_body()))
            proxy.process.terminate()
            await proxy.until_health_is(503)
            after = await stream(client)
            assert after.headers["Connection"] == "close"
            proxy.process.send_signal(signal.SIGINT)  # It ends the delay.
            with pytest.raises(ConnectionError):
                while True:
                    socket.create_connection(("127.0.0.1", proxy.port)).close()
                    await asyncio.sleep(0.05)
            await asyncio.sleep(0.8)
            decode.go_on.set()
            assert await before.read() == await after.read() == WHOLE
            assert (await upload).status == 200 and await proxy.ended() == 0

    asyncio.run(test())


def test_no_credential_is_logged_and_a_stream_that_outlasts_the_shutdown_is_cut(tmp_path):
    async def test():
        flags, host = ("--shutdown-delay=0", "--shutdown-timeout=0.1"), "me:hunter2@127.0.0.1"
        async with running(tmp_path, *flags, host=host) as (client, (proxy,), (prefill, _)):
            for request in (
                b"GET /v1/models HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer hunter2\0\r\n\r\n",
                b"GET /v1/models HTTP/1.1\r\nHost: h\r\nAuthorization Bearer hunter2\r\n\r\n",
                b"GET /v1/models?key=hunter2 a HTTP/1.1\r\nHost: h\r\n\r\n",
            ):
                reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
                writer.write(request)
                assert b" 400 " in await reader.readline()
                writer.close()
            await prefill.runner.cleanup()
            headers = {"Authorization": "Bearer hunter2"}
            refusal = await client.post("/reset_prefix_cache?key=hunter2", headers=headers)
            assert refusal.status == 502
            shown = await refusal.text() + await (await client.get("/metrics")).text()
            endless = await stream(client)
            proxy.process.terminate()
            with pytest.raises(aiohttp.ClientPayloadError):
                await endless.read()
            assert await proxy.ended() == 0
            log = proxy.log.read_text()
            assert "is down" in log and "cutting off 1 " in log and "hunter2" not in log + shown

    asyncio.run(test())


def test_the_manifest_gives_the_proxy_the_time_that_its_stop_takes():
    (container,) = PODS["proxy"]["containers"]
    configure(parser := argparse.ArgumentParser())
    args = parser.parse_args([*container["command"][2:], *container["args"]])
    grace = PODS["proxy"]["terminationGracePeriodSeconds"]
    assert grace > args.shutdown_delay + args.shutdown_timeout


def test_a_rolling_restart_of_proxies_and_instances_fails_no_request(tmp_path):
    async def ask(session, url, number):
        body = {"prompt": "a", "stream": bool(number % 2)}
        async with session.post(f"{url}/v1/completions", json=body) as reply:
            text = await reply.read()
        return "whole" if text == WHOLE or b"remote_host" in text else text

    async def test():
        async with running(tmp_path, "--shutdown-delay=1.5", proxies=2, instances=4) as started:
            _, proxies, instances = started
            for instance in instances:
                instance.go_on.set()
            async with Load([one.url for one in proxies], ask).running(clients=8) as load:
                await load.more(20)
                proxies[0].process.terminate()
                assert await proxies[0].ended() == 0
                proxies[0].start()
                for instance in instances:
                    await instance.restart()
                    while not instance.served:
                        await load.more(1)
                await load.all_ready()
                await load.more(20)
            assert list(load.outcomes) == ["whole"]

    asyncio.run(test())
