"""`xferkit proxy` before stand-in instances. tests/vllm runs it before real ones."""

import asyncio
import contextlib
import gzip
import io
import itertools
import json
import socket

import pytest
from aiohttp import ClientPayloadError, web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server
from prometheus_client.parser import text_string_to_metric_families

from xferkit.tools.cli import main
from xferkit.tools.proxy.routes import GENERATING
from xferkit.tools.proxy.server import MAX_UNPACKED_BYTES, Proxy

WHERE = {"remote_host": "127.0.0.1", "remote_port": 7400}
BODY = {"prompt": "hello", "max_tokens": 50, "stream": True, "stream_options": {}}

LONG_LINES = {"max_line_size": 1 << 20, "max_field_size": 1 << 20}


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
            assert wanted["remote_only_sequence"] is True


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


class Instance:
    """Answers any request, and keeps it. It stalls while `go_on` is clear."""

    def __init__(self, port):
        self.port, self.requests, self.health, self.answer = port, [], 200, None
        self.go_on, self.checks_go_on = asyncio.Event(), asyncio.Event()
        self.go_on.set()
        self.checks_go_on.set()

    async def handle(self, request):
        if request.path == "/health":
            await self.checks_go_on.wait()
            return web.Response(status=self.health)
        self.requests.append((request, data := await request.read()))
        await self.go_on.wait()
        if self.answer:
            return await self.answer(request)
        if self.health != 200:
            return web.Response(status=500)
        params = {"remote_host": "127.0.0.1", "remote_port": self.port, "remote_engine_id": "e"}
        params["remote_prefill_cached_tokens"] = 128
        usage = {"prompt_tokens_details": {"cached_tokens": 128, "created_cache_tokens": 256}}
        answer = {"id": f"resp_{self.port}", "kv_transfer_params": params, "usage": usage}
        return web.json_response(answer if b"do_remote_decode" in data else {"id": answer["id"]})


@contextlib.asynccontextmanager
async def fleet(kind=Instance, login="", **options):
    """A client of the proxy, two prefill instances and two decode instances."""
    instances, urls = [kind(port) for port in range(1, 5)], []
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(100):
        for instance in instances:
            app = web.Application(client_max_size=0, handler_args=LONG_LINES | {"max_headers": 999})
            app.router.add_route("*", "/{rest:.*}", instance.handle)
            instance.server = await stack.enter_async_context(Server(app))
            instance.url = str(instance.server.make_url(""))
            urls.append(instance.url.replace("://", f"://{login}"))
        proxy = Proxy(urls[:2], urls[2:], timeout=3600, check_interval=0.02, **options)
        yield (
            await stack.enter_async_context(Client(Server(proxy.app()), **LONG_LINES)),
            instances[:2],
            instances[2:],
        )


async def figure(client, name, **labels):
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    samples = [one for family in families for one in family.samples]
    wanted = [one for one in samples if one.name == f"xferkit_proxy_{name}"]
    return sum(one.value for one in wanted if labels.items() <= one.labels.items())


async def reaches(client, value, name, **labels):
    while await figure(client, name, **labels) != value:
        await asyncio.sleep(0.01)


async def complete(client, prompt="hello", path="/v1/completions", **more):
    response = await client.post(path, json={"prompt": prompt, **more})
    assert response.status == 200
    return await response.json()


def counts(instances):
    return [len(one.requests) for one in instances]


@in_a_loop
async def test_a_prefill_that_dies_is_replaced_in_the_same_request_and_used_again_when_it_is_back():
    async with fleet() as (client, prefills, decodes):
        for _ in range(4):
            await complete(client)
        assert counts(prefills) == counts(decodes) == [2, 2]
        prefills[0].health = 503
        for _ in range(4):
            await complete(client)
        await reaches(client, 0, "up", server=prefills[0].url)
        tried = counts(prefills)[0]  # It gets requests only until a check has found it down.
        for _ in range(4):
            await complete(client)
        assert counts(prefills)[0] == tried
        assert await figure(client, "prompts_total", way="prefill_failed") == 0
        await prefills[1].server.close()
        await complete(client)
        assert (await client.get("/health")).status == 200
        prefills[0].health, before = 200, counts(prefills)[0]
        await reaches(client, 1, "up", role="prefill")
        await complete(client)
        assert counts(prefills)[0] == before + 1
        for decode in decodes:
            await decode.server.close()
        await reaches(client, 0, "up", role="decode")
        assert (await client.get("/health")).status == 503
        response = await client.post("/v1/completions", json={"prompt": "a"})
        assert response.status == 502 and "no decode" in (await response.json())["error"]["message"]


@pytest.mark.parametrize("how", ["paused", "draining", "first event", "dead engine"])
def test_an_instance_that_turns_a_request_away_is_passed_over(how, monkeypatch):
    monkeypatch.setattr("xferkit.tools.proxy.fleet._SECONDS_AVOIDED", 3600)
    status = 500 if how == "draining" else 503

    async def unavailable(request):
        return web.Response(status=status)

    async def test():
        async def error_event(request):
            decodes[0].health, code = (503, 500) if "dead" in how else (200, 503)
            text = f'data: {{"error": {{"code": {code}}}}}\n\ndata: [DONE]\n\n'
            return web.Response(text=text, content_type="text/event-stream")

        async with fleet() as (client, prefills, decodes):
            prefills[0].answer = unavailable
            decodes[0].answer = unavailable if how in ("paused", "draining") else error_event
            assert [await complete(client) for _ in range(3)] == [{"id": "resp_4"}] * 3
            assert counts(prefills) == counts(decodes) == [1, 3]
            decodes[0].answer = decodes[1].answer = unavailable
            assert (await client.post("/v1/completions", json=BODY)).status == status

    asyncio.run(test())


def test_a_request_stops_waiting_for_an_instance_that_has_vanished(monkeypatch):
    async def test():
        async with fleet() as (client, prefills, decodes):
            monkeypatch.setattr("xferkit.tools.proxy.fleet.CHECK_TIMEOUT", 0.3)
            for frozen in (prefills[0], decodes[0]):
                frozen.go_on.clear()
            waiting = asyncio.create_task(complete(client))
            for role, frozen in (("prefill", prefills[0]), ("decode", decodes[0])):
                await reaches(client, 1, "in_flight", role=role, server=frozen.url)
                frozen.checks_go_on.clear()
            assert await waiting == {"id": "resp_4"}

    asyncio.run(test())


@pytest.mark.parametrize("ending", ["decode refuses", "the client leaves"])
def test_a_prefill_that_decode_has_not_taken_is_given_up(ending):
    async def refuse(request):
        return web.Response(status=400)

    async def test():
        async with fleet() as (client, prefills, decodes):
            if ending == "decode refuses":
                decodes[0].answer = refuse
                assert (await client.post("/v1/completions", json=BODY)).status == 400
            else:
                decodes[0].go_on.clear()
                waiting = asyncio.create_task(complete(client))
                while not decodes[0].requests:
                    await asyncio.sleep(0.01)
                waiting.cancel()
            while len(decodes[0].requests) < 2:
                await asyncio.sleep(0.01)
            decodes[0].go_on.set()
            offered = json.loads(prefills[0].requests[0][1])["kv_transfer_params"]
            last = json.loads(decodes[0].requests[1][1])
            assert last["use_beam_search"] and last["stream"]
            assert last["kv_transfer_params"]["transfer_id"] == offered["transfer_id"]

    asyncio.run(test())


@in_a_loop
async def test_a_shared_prefix_draws_requests_until_its_instance_is_busy():
    async with fleet() as (client, prefills, decodes):
        for turn in range(4):
            for chat in "ab":
                await complete(client, chat * 5000 + "more" * 100 * turn)
        for instances in (prefills, decodes):
            seen = [
                {json.loads(data)["prompt"][0] for _, data in one.requests} for one in instances
            ]
            assert seen == [{"a"}, {"b"}]
        for instance in (*prefills, *decodes):
            instance.go_on.clear()
        waiting = []
        for number in range(1, 5):
            waiting.append(asyncio.create_task(complete(client, "a" * 5000 + str(number) * 3000)))
            await reaches(client, 2 * number, "in_flight")
        for instance in (*prefills, *decodes):
            instance.go_on.set()
        await asyncio.gather(*waiting)
        assert counts(prefills)[1] > 4 and counts(decodes)[1] > 4
        await reaches(client, 0, "in_flight")


@in_a_loop
async def test_usage_is_corrected_however_a_stream_is_cut_and_nothing_else_is_touched():
    text = b'data: {"text": "say \\"cached_tokens\\" \xc3\xa9", "logprob": -1e-07}\n\n'
    usage = {"input_tokens": 1, "cache_read_input_tokens": 399, "cache_creation_input_tokens": 0}
    stream = text + b"event: x\ndata: %s\n\ndata: [DONE]" % json.dumps({"usage": usage}).encode()

    async def in_pieces(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for start in range(0, len(stream), 7):
            await response.write(stream[start : start + 7])
            await asyncio.sleep(0.001)
        return response

    async with fleet() as (client, _, decodes):
        decodes[0].answer = decodes[1].answer = in_pieces
        for _ in range(3):
            got = await (await client.post("/v1/messages", json={"messages": []})).read()
            right = b'{"input_tokens":16,"cache_read_input_tokens":128,'
            right += b'"cache_creation_input_tokens":256}'
            assert got == text + b'event: x\ndata: {"usage":%s}\n\ndata: [DONE]' % right
        assert await figure(client, "prompts_total", way="overlapped") == 1


@in_a_loop
async def test_other_routes_are_passed_on_and_changes_of_state_reach_every_instance():
    async def teapot(request):
        return web.Response(status=418, body=b"\xff", headers={"X-Own": "1"})

    async with fleet() as (client, prefills, decodes):
        decodes[0].answer = teapot
        headers = {"X-Api-Key": "k", "Content-Type": "audio/wav"}
        response = await client.put("/any/a%2Fb?x=%20", data=b"\0raw", headers=headers)
        assert (response.status, await response.read(), response.headers["X-Own"]) == (
            418,
            b"\xff",
            "1",
        )
        ((request, data),) = decodes[0].requests
        assert (request.method, request.raw_path, data) == ("PUT", "/any/a%2Fb?x=%20", b"\0raw")
        assert all(request.headers[name] == value for name, value in headers.items())
        assert (await client.post("/v1/load_lora_adapter", json={})).status == 418
        assert counts([*prefills, *decodes]) == [1, 1, 2, 1]
        assert await figure(client, "requests_total", route="other", status="418") == 2
        await client.post("/collective_rpc", json={"method": "reload_weights"})
        assert counts([*prefills, *decodes]) == [2, 2, 3, 2]


@in_a_loop
async def test_a_stored_response_is_asked_of_the_instance_that_has_it():
    async with fleet() as (client, prefills, decodes):
        ids = [(await complete(client, path="/v1/responses", store=True))["id"] for _ in range(2)]
        assert sorted(ids) == ["resp_3", "resp_4"]
        assert json.loads(prefills[0].requests[0][1])["store"] is False
        for name in (ids[1], ids[1], ids[0], ids[0]):
            assert await (await client.post(f"/v1/responses/{name}/cancel")).json() == {"id": name}
            again = await complete(client, path="/v1/responses", previous_response_id=name)
            assert again == {"id": name}
        assert counts(prefills) == [1, 1] and counts(decodes) == [5, 5]


@in_a_loop
async def test_odd_bodies_are_served_and_one_past_the_limit_is_refused():
    async with fleet(max_body_bytes=1000) as (client, prefills, decodes):
        response = await client.post("/v1/completions", data=b" " * 1001)
        assert response.status == 413 and "limit" in (await response.json())["error"]["message"]
        split = [
            b'{"prompt": [ 1, 2]}',
            b'{"prompt": ["a"], "echo": true}',
            b'{"prompt": [[1, 2]]}',
        ]
        split.append(b'{"prompt": "\\ud800", "logit_bias": {"1": -Infinity}}')
        alone = [b'{"prompt": "a", "prompt_logprobs": 0}', b'{"prompt": [[1], [2]]}', b"{}"]
        alone.append(b'{"prompt": "a", "echo": true, "logprobs": 0}')
        for data in (*split, *alone):
            assert (await client.post("/v1/completions", data=data)).status == 200
        assert (sum(counts(prefills)), sum(counts(decodes))) == (len(split), len(split + alone))


@in_a_loop
async def test_a_request_that_reads_no_cache_goes_to_decode_alone():
    async with fleet() as (client, prefills, _):
        path = "/inference/v1/generate"
        for sampling in ({"skip_reading_prefix_cache": True}, {"prompt_logprob_token_ids": [5]}):
            await complete(client, path=path, sampling_params=sampling)
        await client.post("/v1/chat/completions", json={"messages": [], "echo": True})
        assert counts(prefills) == [0, 0]
        odd = {"skip_reading_prefix_cache": False, "stop": ["\ud800"], "min_p": -float("inf")}
        await complete(client, path=path, sampling_params=odd)
        (sent,) = take_bodies(prefills)
        assert json.loads(sent)["sampling_params"] == odd | {"max_tokens": 1}


@in_a_loop
async def test_a_body_has_no_limit_unless_it_is_compressed():
    async with fleet() as (client, prefills, _):
        small = b'{"prompt": "a"}'
        large, packed = small + b" " * MAX_UNPACKED_BYTES, {"Content-Encoding": "gzip"}
        for data, headers, status in [
            (large, {}, 200),
            (gzip.compress(small), packed, 200),
            (gzip.compress(large, 1), packed, 413),
            (small, packed, 400),
        ]:
            response = await client.post("/v1/completions", data=io.BytesIO(data), headers=headers)
            assert response.status == status
        assert sum(counts(prefills)) == 2 and not await figure(client, "failures_total")


@in_a_loop
async def test_long_urls_and_long_or_many_headers_go_both_ways():
    async def echo(request):
        return web.Response(headers={"X-Request-Id": request.headers["X-Request-Id"]})

    async with fleet() as (client, prefills, decodes):
        decodes[0].answer = echo
        headers = {"X-Request-Id": "x" * 100_000} | {f"X-{n}": "é" for n in range(300)}
        path = "/v1/completions?q=" + "y" * 50_000
        response = await client.post(path, json={"prompt": "a"}, headers=headers)
        assert (response.status, response.headers["X-Request-Id"]) == (200, "x" * 100_000)
        for instance in (prefills[0], decodes[0]):
            ((request, _),) = instance.requests
            assert request.raw_path == path
            assert all(request.headers[name] == value for name, value in headers.items())


@in_a_loop
async def test_an_instance_with_a_login_in_its_url_serves_clients_that_have_a_key():
    async with fleet(login="me:p%40ss@") as (client, prefills, decodes):
        headers = {"Authorization": "Bearer key"}
        assert (await client.post("/v1/completions", json=BODY, headers=headers)).status == 200
        for instance in (prefills[0], decodes[0]):
            ((request, _),) = instance.requests
            assert request.headers.getall("Authorization") == ["Basic bWU6cEBzcw=="]


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:hunter2@127.0.0.1",
        "me:hunter2@127.0.0.1:port",
        "http://me:12/hunter2@127.0.0.1:1",
        "http://127.0.0.1:1?key=hunter2",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, capsys):
    with pytest.raises(SystemExit):
        main(["proxy", "--prefill", url, "--decode", url, "--timeout=-1"])
    said = capsys.readouterr().err
    assert "give URLs like" in said and "hunter2" not in said


@in_a_loop
async def test_a_connection_that_an_instance_closes_as_it_is_used_fails_nothing():
    async with fleet() as (client, prefills, decodes):
        for instance in (*prefills, *decodes):

            async def drop(request, instance=instance):
                instance.answer = None
                request.transport.close()
                return web.Response()

            instance.answer = drop
        await complete(client)
        assert counts(prefills) == counts(decodes) == [2, 0]
        assert not await figure(client, "failures_total")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_a_bad_request_gets_the_instances_own_error_and_counts_against_none(stream):
    error = b'{"error":{"message":"retain must be a number","code":400}}'
    status, text = (200, b"data: %s\n\ndata: [DONE]\n\n" % error) if stream else (400, error)

    async def refuse(request):
        if (await request.json()).get("stream"):
            return web.Response(body=text, content_type="text/event-stream")
        return web.Response(status=400, body=error, content_type="application/json")

    async def test():
        async with fleet() as (client, prefills, decodes):
            for instance in (*prefills, *decodes):
                instance.answer = refuse
            response = await client.post("/v1/completions", json={"prompt": "a", "stream": stream})
            assert (response.status, await response.read()) == (status, text)
            assert counts(prefills) == counts(decodes) == [1, 0]
            assert not await figure(client, "failures_total")
            assert not await figure(client, "prompts_total", way="prefill_failed")

    asyncio.run(test())


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_decodes_account_comes_with_prefills_inside_it(stream):
    first, second = {"missed": {"never_seen": 9}}, {"loaded": {"tcp": 8}, "more": [1.5, None]}

    async def explain(request):
        body = await request.json()
        given = body["kv_transfer_params"]
        assert "xferkit" not in given
        is_prefill = given.get("do_remote_decode")
        params = {"xferkit": first if is_prefill else second} if given.get("explain") else {}
        text = json.dumps({"kv_transfer_params": params | WHERE if is_prefill else params})
        if body.get("stream"):
            return web.Response(text=f"data: {text}\n\n", content_type="text/event-stream")
        return web.Response(text=text, content_type="application/json")

    async def test():
        async with fleet() as (client, prefills, decodes):

            async def params(**more):
                body = {"prompt": "a", "stream": stream, "kv_transfer_params": {"explain": True}}
                response = await client.post("/v1/completions", json=body | more)
                answer = json.loads((await response.text()).removeprefix("data: "))
                return answer["kv_transfer_params"]

            for instance in (*prefills, *decodes):
                instance.answer = explain
            for _ in range(3):
                assert await params() == {"xferkit": second | {"prefill": first}}
            assert await figure(client, "prompts_total", way="overlapped") == 1
            assert await params(n=2) == {"xferkit": second}
            assert await params(kv_transfer_params=None) == {}

    asyncio.run(test())


LIMITS = {"max_offload_tokens": 0, "max_load_tokens": 7, "retain": 60, "explain": True}
FORGED = {"do_remote_prefill": True, "transfer_id": "forged", "remote_host": "forged"}
PLACES = [
    lambda params: params,
    lambda params: {"vllm_xargs": params},
    lambda params: {"sampling_params": {"extra_args": params}},
]


def take_bodies(instances):
    bodies = [data for one in instances for _, data in one.requests]
    for one in instances:
        one.requests.clear()
    return bodies


@in_a_loop
async def test_a_clients_limits_reach_every_instance_that_gets_its_prompt():
    async def refuse(request):
        return web.Response(status=400)

    async with fleet() as (client, prefills, decodes):
        for answer, more, halves in ((refuse, {}, 2), (None, {}, 2), (None, {"n": 2}, 1)):
            prefills[0].answer = prefills[1].answer = answer
            for path, place in itertools.product(GENERATING, PLACES):
                body = place({"kv_transfer_params": LIMITS | FORGED})
                body["sampling_params"] = body.get("sampling_params", {}) | more
                await complete(client, path=path, **body, **more)
                sent = [one for one in take_bodies([*prefills, *decodes]) if b"hello" in one]
                assert len(sent) >= halves and not any(b"forged" in data for data in sent)
                for data in sent:
                    assert json.loads(data)["kv_transfer_params"].items() >= LIMITS.items()
        ways = ("overlapped", "in_turn", "decode_alone", "prefill_failed")
        assert all([await figure(client, "prompts_total", way=way) for way in ways])


@in_a_loop
async def test_a_route_that_is_not_split_gets_no_hand_off_from_a_client():
    pushed = {"hash": {"transfer_id": "pushed"}}
    order = {"consumer_zmq": "tcp://forged:1", "ec_items": [{"transfer_id": "forged"}]}
    given = {"kv_transfer_params": LIMITS | FORGED, "ec_transfer_params": pushed | order}
    wanted = {"kv_transfer_params": LIMITS, "ec_transfer_params": pushed}
    async with fleet() as (client, _, decodes):
        path = "/v1/chat/completions/batch"
        for place, encoding in itertools.product(PLACES, ("utf-8", "utf-16")):
            text = json.dumps(place(given)).replace("_transfer", "\\u005ftransfer")
            await client.post(path, data=text.encode(encoding))
            assert [*map(json.loads, take_bodies(decodes))] == [place(wanted)]
        unread = await client.post(path, data=json.dumps({"\ud800": 0, **given}))
        assert unread.status == 400 and not take_bodies(decodes)
        await client.post(path, data=b'{ "messages" : [] }')
        assert take_bodies(decodes) == [b'{ "messages" : [] }']


@in_a_loop
async def test_parameters_of_a_wrong_type_are_never_dropped():
    async with fleet() as (client, prefills, decodes):
        for path, place in itertools.product(("/v1/completions", "/any"), PLACES):
            for wrong in (json.dumps(LIMITS), [LIMITS], 0):
                body = {"prompt": "a", **place({"kv_transfer_params": wrong})}
                response = await client.post(path, json=body)
                assert response.status == 400 and "JSON object" in await response.text()
        assert not take_bodies([*prefills, *decodes])
        for limit in ("0", False, 0.0, float("nan")):
            await complete(client, kv_transfer_params={"max_offload_tokens": limit})
            written = f'"max_offload_tokens":{json.dumps(limit)}'.encode()
            assert [written in data for data in take_bodies([*prefills, *decodes])] == [True] * 2


@in_a_loop
async def test_new_weights_are_not_given_to_just_one_instance():
    async with fleet() as (client, prefills, decodes):
        assert (await client.post("/update_weights", json={})).status == 501
        assert not take_bodies([*prefills, *decodes])
