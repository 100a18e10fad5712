"""Instances that shut down, and that come back without what they had been given."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.tools.proxy.test_proxy import (
    Instance,
    complete,
    counts,
    figure,
    fleet,
    in_a_loop,
    reaches,
    take_bodies,
)

ABORT = '{"choices":[{"finish_reason":"abort"}]}'
# What vLLM 0.36 answers on each API to a request that its engine aborts, cut down.
ABORTED = {
    "whole": ABORT,
    "whole Responses": '{"id":"r","object":"response","usage":{"output_tokens":0}}',
    "whole Harmony": '{"id":"r","object":"response","status":"cancelled"}',
    "whole Anthropic": '{"id":"m","type":"message","role":"assistant","content":[]}',
    "whole Cohere": '{"usage":{"billed_units":{"input_tokens":5.0,"output_tokens":0.0}}}',
    "chat": ['data: {"choices":[{"delta":{"role":"assistant","content":""}}]}', f"data: {ABORT}"],
    "Responses": [
        "event: response.created\ndata: {}",
        "event: response.in_progress\ndata: {}",
        'event: response.completed\ndata: {"response":{"object":"response","status":"cancelled"}}',
    ],
    "Anthropic": [
        "event: message_start\ndata: {}",
        'event: message_delta\ndata: {"type":"message_delta","delta":{"stop_reason":null}}',
    ],
}


def answering(text, pause=0.01):
    """A list stands for the events of a stream."""

    async def answer(request):
        if isinstance(text, str) or (await request.json()).get("prompt") == [0]:
            return web.Response(text=text if isinstance(text, str) else ABORT)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in text:
            await response.write(f"{event}\n\n".encode())
            await asyncio.sleep(pause)
        return response

    return answer


@pytest.mark.parametrize("api", ABORTED)
def test_a_request_that_an_instance_aborts_as_it_shuts_down_goes_to_another(api):
    async def test():
        async with fleet() as (client, _, decodes):
            decodes[0].answer = answering(ABORTED[api])
            assert await complete(client) == {"id": "resp_4"}
            assert await figure(client, "failures_total", server=decodes[0].url) == 1

    asyncio.run(test())


@pytest.mark.parametrize("is_stopping", [False, True])
@pytest.mark.parametrize(
    "text", ['{"object":"response","status":"completed"}', '{"finish_reason":"COMPLETE"}']
)
def test_an_answer_that_may_be_half_made_counts_unless_its_instance_is_stopping(text, is_stopping):
    async def answer(request):
        status = 500 if is_stopping and request.path == "/tokenize" else 200
        return web.Response(text=text, status=status, content_type="application/json")

    async def test():
        async with fleet() as (client, _, decodes):
            decodes[0].answer = answer
            assert await complete(client) == ({"id": "resp_4"} if is_stopping else json.loads(text))

    asyncio.run(test())


@pytest.mark.parametrize("how", ["through the proxy", "directly", "by a pause"])
def test_an_abort_that_was_asked_for_is_passed_on(how):
    async def test():
        async def abort(request):
            if (await request.json()).get("prompt") == [0] and how != "through the proxy":
                return web.json_response({}, status=503 if how == "by a pause" else 200)
            return web.Response(text=ABORT, content_type="application/json")

        async with fleet() as (client, _, decodes):
            decodes[0].answer = abort
            decodes[0].go_on.clear()
            waiting = [asyncio.create_task(complete(client))]
            await reaches(client, 1, "in_flight", role="decode")
            if how == "through the proxy":
                waiting.append(asyncio.create_task(client.post("/abort_requests", json={})))
                await reaches(client, 2, "in_flight", server=decodes[0].url)
            decodes[0].go_on.set()
            assert (await asyncio.gather(*waiting))[0] == json.loads(ABORT)
            assert not await figure(client, "failures_total")

    asyncio.run(test())


def test_the_opening_of_a_stream_is_not_held_for_long(monkeypatch):
    monkeypatch.setattr("xferkit.tools.proxy.answers._SECONDS_AN_OPENING_IS_HELD", 0.05)

    async def test():
        async with fleet() as (client, _, decodes):
            decodes[0].answer = answering(ABORTED["Responses"], pause=3600)
            response = await client.post("/v1/completions", json={"prompt": "a"})
            assert await response.content.readline() == b"event: response.created\n"
            response.close()

    asyncio.run(test())


@in_a_loop
async def test_a_stream_outlasts_the_failed_checks_of_an_instance_that_drains():
    async with fleet() as (client, _, decodes):
        decodes[0].answer = answering(["data: 1", "data: 2"], pause=0.3)
        response = await client.post("/v1/completions", json={"prompt": "a"})
        decodes[0].health = 503
        assert await response.read() == b"data: 1\n\ndata: 2\n\n"
        assert await figure(client, "up", role="decode") == 1


@in_a_loop
async def test_an_instance_that_is_back_serves_before_a_check_has_found_it_up():
    async def unavailable(request):
        return web.Response(status=500)

    async with fleet() as (client, _, decodes):
        decodes[1].health = 503
        await reaches(client, 1, "up", role="decode")
        decodes[0].answer, decodes[1].answer = unavailable, answering("{}")
        assert (await client.post("/v1/completions", json={"prompt": "a"})).status == 200


class WithAdapters(Instance):
    """Keeps adapters as vLLM does, and asks for a key."""

    def __init__(self, port):
        super().__init__(port)
        self.adapters, self.loads = {}, []

    async def handle(self, request):
        if request.path == "/health":
            return await super().handle(request)
        if self.health != 200 or request.headers.get("Authorization") != "Bearer key":
            return web.Response(status=401 if self.health == 200 else 503)
        if request.path == "/v1/models":
            cards = [{"id": n, "root": path, "parent": "base"} for n, path in self.adapters.items()]
            return web.json_response({"data": [{"id": "base", "parent": None}, *cards]})
        body = await request.json()
        name = body.get("lora_name") or body.get("model")
        if request.path == "/v1/load_lora_adapter":
            if name in self.adapters:
                return web.Response(status=400, text="has already been loaded")
            self.loads.append(body)
            self.adapters[name] = body["lora_path"]
        elif name and name not in self.adapters:
            return web.Response(status=404, text="does not exist")
        elif request.path == "/v1/unload_lora_adapter":
            del self.adapters[name]
        return await super().handle(request)


LOAD = {"lora_name": "sql", "lora_path": "/sql", "is_3d_lora_weight": True}


async def restart(client, instance):
    instance.health = 503
    await reaches(client, 0, "up", server=instance.url)
    instance.adapters, instance.health = {}, 200
    await reaches(client, 1, "up", server=instance.url)


async def ask(client, path="/v1/completions", body=None):
    body = body or {"prompt": "a", "model": "sql"}
    return (await client.post(path, json=body, headers={"Authorization": "Bearer key"})).status


@in_a_loop
async def test_an_adapter_that_nobody_uses_outlasts_the_restart_of_every_instance():
    async with fleet(WithAdapters) as (client, prefills, decodes):
        assert await ask(client, "/v1/load_lora_adapter", LOAD | {"load_inplace": True}) == 200
        for instance in (*prefills, *decodes):
            await restart(client, instance)
            while not instance.adapters:
                await asyncio.sleep(0.01)
            assert instance.loads[1:] == [LOAD]


@pytest.mark.parametrize("loaded", ["through this proxy", "through another"])
def test_requests_for_an_adapter_are_served_by_instances_that_have_lost_it(loaded):
    async def test():
        async with fleet(WithAdapters) as (client, prefills, decodes):
            instances = [*prefills, *decodes]
            if loaded == "through this proxy":
                await ask(client, "/v1/load_lora_adapter", LOAD)
            for instance in instances:
                instance.adapters["sql"] = "/newer"
            for instance in (prefills[0], decodes[0]):
                if loaded == "through this proxy":
                    instance.adapters.clear()  # No check has seen its restart.
                else:
                    await restart(client, instance)
            take_bodies(instances)
            assert await asyncio.gather(*(ask(client) for _ in range(8))) == [200] * 8
            assert [one.adapters for one in instances] == [{"sql": "/newer"}] * 4
            assert all(counts(instances))
            assert not await figure(client, "prompts_total", way="prefill_failed")

    asyncio.run(test())


@pytest.mark.parametrize("unloaded", ["through this proxy", "through another"])
def test_an_adapter_that_was_unloaded_stays_unloaded(unloaded):
    async def test():
        async with fleet(WithAdapters) as (client, prefills, decodes):
            await ask(client, "/v1/load_lora_adapter", LOAD)
            if unloaded == "through this proxy":
                decodes[1].adapters.clear()
                assert await ask(client, "/v1/unload_lora_adapter", {"lora_name": "sql"}) == 200
            else:
                for instance in (*prefills, *decodes):
                    instance.adapters.clear()
            await restart(client, decodes[0])
            assert await ask(client) == 404
            assert not any(one.adapters for one in (*prefills, *decodes))
            assert not await figure(client, "failures_total")

    asyncio.run(test())


@in_a_loop
async def test_an_adapter_that_only_some_instances_were_given_is_served_by_those():
    async with fleet(WithAdapters) as (client, prefills, decodes):
        prefills[1].adapters["sql"] = decodes[1].adapters["sql"] = "/sql"
        assert await ask(client) == 200
        assert counts(prefills) == counts(decodes) == [0, 1]
        assert not prefills[0].adapters and not decodes[0].adapters


@in_a_loop
async def test_a_response_that_was_stored_through_another_proxy_is_found():
    async def not_found(request):
        return web.Response(status=404)

    async with fleet() as (client, _, decodes):
        decodes[0].answer = not_found
        for _ in range(2):
            assert await (await client.get("/v1/responses/old")).json() == {"id": "resp_4"}
            again = await complete(client, path="/v1/responses", previous_response_id="old")
            assert again == {"id": "resp_4"}
        decodes[1].answer = not_found
        assert (await client.get("/v1/responses/old")).status == 404
        assert not await figure(client, "failures_total")


@in_a_loop
async def test_the_other_routes_for_adapters_and_aborts_reach_every_instance():
    async with fleet() as (client, prefills, decodes):
        await client.post("/adapters", json={"name": "sql", "src": "/sql"})
        await client.delete("/adapters/sql")
        await client.post("/inference/v1/abort_requests", json={"request_ids": ["a"]})
        assert counts([*prefills, *decodes]) == [3] * 4
