"""`xferkit proxy` before stand-in instances. tests/vllm runs it before real ones."""

import asyncio
import contextlib
import socket

import pytest
from aiohttp import ClientPayloadError, web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from xferkit.cli import main
from xferkit.proxy.server import Proxy

WHERE = {"remote_host": "127.0.0.1", "remote_port": 7400}
BODY = {"prompt": "hello", "max_tokens": 50, "stream": True, "stream_options": {}}


class Instances:
    def __init__(self):
        self.prefilled, self.decoded = [], []
        self.prefill_fails = self.decode_dies = False
        self.go_on = asyncio.Event()

    async def prefill(self, request):
        self.prefilled.append(body := await request.json())
        if self.prefill_fails:
            raise web.HTTPInternalServerError
        name = body["kv_transfer_params"]["transfer_id"]
        return web.json_response({"kv_transfer_params": {"transfer_id": name, **WHERE}})

    async def decode(self, request):
        self.decoded.append(body := await request.json())
        if self.prefill_fails and body["kv_transfer_params"]:
            await asyncio.sleep(100)  # For KV that never comes.
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"first\n")
        await self.go_on.wait()
        if self.decode_dies:
            request.transport.abort()
        await response.write(b"last\n")
        return response


@contextlib.asynccontextmanager
async def proxied(dead_decodes=()):
    instances, urls = Instances(), []
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(60):
        for handler in (instances.prefill, instances.decode):
            app = web.Application()
            app.router.add_post("/v1/completions", handler)
            urls.append(str((await stack.enter_async_context(Server(app))).make_url("")))
        proxy = Proxy(urls[:1], [*dead_decodes, urls[1]], timeout=60)
        client = await stack.enter_async_context(Client(Server(proxy.app())))
        yield instances, lambda **keywords: client.post("/v1/completions", **keywords)


def in_a_loop(test):
    return lambda: asyncio.run(test())


@in_a_loop
async def test_an_answer_streams_and_the_two_halves_share_an_id():
    async with proxied() as (instances, post):
        for turn in range(2):
            instances.go_on.clear()
            response = await post(json=BODY | {"kv_transfer_params": {"remote_host": "mine"}})
            assert await response.content.readline() == b"first\n"
            instances.go_on.set()
            assert await response.read() == b"last\n"
            short, whole = instances.prefilled[turn], instances.decoded[turn]
            offered, wanted = short.pop("kv_transfer_params"), whole.pop("kv_transfer_params")
            assert short == {"prompt": "hello", "max_tokens": 1, "stream": False} and whole == BODY
            assert wanted.items() >= (WHERE | {"transfer_id": offered["transfer_id"]}).items()


@in_a_loop
async def test_decode_computes_the_prompt_when_prefill_fails():
    async with proxied() as (instances, post):
        instances.go_on.set()
        await (await post(json=BODY)).read()
        instances.prefill_fails = True
        assert await (await post(json=BODY)).read() == b"first\nlast\n"
        assert None in [body["kv_transfer_params"] for body in instances.decoded]


@in_a_loop
async def test_a_dead_decode_instance_is_passed_over():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with proxied([f"http://127.0.0.1:{closed.getsockname()[1]}"]) as (instances, post):
            instances.go_on.set()
            assert [(await post(json=BODY)).status for _ in range(3)] == [200] * 3


@in_a_loop
async def test_an_answer_that_breaks_off_does_not_look_whole():
    async with proxied() as (instances, post):
        response = await post(json=BODY)
        instances.decode_dies = True
        instances.go_on.set()
        with pytest.raises(ClientPayloadError):
            await response.read()


@in_a_loop
async def test_batches_go_to_decode_alone_and_bad_bodies_nowhere():
    async with proxied() as (instances, post):
        instances.go_on.set()
        assert [(await post(data=data)).status for data in (b"{", b"[]", b"\xff")] == [400] * 3
        for body in ({"prompt": ["a", "b"]}, {"prompt": "a", "n": 2}):
            await (await post(json=body)).read()
        assert (len(instances.prefilled), len(instances.decoded)) == (0, 2)


def test_a_busy_port_names_the_flag(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        url = f"127.0.0.1:{port}"
        assert main(["proxy", "--prefill", url, "--decode", url, "--port", port]) == 2
    assert "Change --host or --port" in capsys.readouterr().err
