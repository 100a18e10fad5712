"""Every generating route of real vLLM, through `xferkit proxy` and from a single server."""

import http.client
import json
import random
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually
from tests.vllm.servers import MODEL, Process, _http, free_port, kv_config, post, tiny_model
from xferkit.tools.proxy import answers

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

# What differs between any two requests.
VOLATILE = {"id", "item_id", "request_id", "created", "created_at", "completed_at"}
VOLATILE |= {"system_fingerprint", "generation_id"}


def bodies(words, stream):
    """For each route, a greedy request about these words."""
    text, common = " ".join(words), {"model": "model", "temperature": 0, "stream": stream}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    chat = common | {"messages": [{"role": "user", "content": text}], "max_tokens": 6}
    tokens = [hash_of(word) for word in words]
    sampling = {"max_tokens": 6, "min_tokens": 3, "temperature": 0}
    return {
        "/v1/completions": common | usage | {"prompt": text, "max_tokens": 6, "min_tokens": 3},
        "/v1/chat/completions": chat | usage | {"max_completion_tokens": 7},
        "/v1/responses": common | {"input": text, "max_output_tokens": 6},
        "/v1/messages": chat,
        "/cohere/v2/chat": chat,
        "/inference/v1/generate": {
            "token_ids": tokens,
            "sampling_params": sampling,
            "stream": stream,
        }
        | usage,
        "/invocations": chat | usage,
    }


def hash_of(word):
    return int.from_bytes(word.encode()) % 40_000 + 100


def ask(server, path, body=None):
    """The answer, or the list of a stream's events, without what is volatile."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"})
    with _http.open(request, timeout=240) as response:
        return parsed(response.read().decode(), body and body.get("stream"))


def parsed(text, is_stream):
    def parse(text):
        return json.loads(text, object_hook=lambda d: {k: d[k] for k in d.keys() - VOLATILE})

    if not is_stream:
        return parse(text)
    events = [line[5:].strip() for line in text.splitlines() if line.startswith("data:")]
    return [event if event == "[DONE]" else parse(event) for event in events]


def joined(answer):
    """A stream as its text, its tokens and each `usage`, since vLLM merges events under load."""
    found = {"text": "", "token_ids": [], "usage": []}

    def walk(part, key=None):
        if key == "usage":
            found["usage"] += [part] if part else []
        elif key == "token_ids":
            found["token_ids"] += part or []
        elif isinstance(part, dict):
            for name in sorted(part):
                walk(part[name], name)
        elif isinstance(part, list):
            for item in part:
                walk(item)
        elif key in ("text", "content", "delta") and isinstance(part, str):
            found["text"] += part

    walk(answer)
    return found


def chat_model(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = tiny_model(folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    return model


@pytest.fixture(scope="module")
def servers(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    model = chat_model(folder / "model")
    port = free_port(4)
    addresses = [f"127.0.0.1:{port}", f"127.0.0.1:{port + 2}"]
    configs = [
        kv_config(role, transport="tcp", pool_size="64MiB", listen=own, peers=[other])
        for role, own, other in zip(
            ("kv_producer", "kv_consumer"), addresses, addresses[::-1], strict=True
        )
    ]
    flags = ["--dtype=float32", "--enable-prompt-tokens-details", "--enable-scale-out"]
    flags += ["--trust-request-chat-template"]
    env = {"VLLM_ENABLE_COHERE_API": "1"}
    started = [serve_for_module(model, config, *flags, env=env) for config in (None, *configs)]
    single, prefill, decode = (server.ready() for server in started)
    command = [sys.executable, "-m", "xferkit", "proxy", f"--port={(port := free_port())}"]
    command += ["--prefill", prefill.url, "--decode", decode.url]
    proxy = Process(folder / "proxy.log", command, port)
    try:
        yield single, proxy.ready(), decode, prefill
    finally:
        proxy.kill()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("path", bodies([], False))
def test_the_answer_and_its_usage_are_a_single_servers(servers, path, stream):
    single, proxy, decode, _ = servers
    words = random.Random(f"{path}{stream}").choices(
        ["the", "sea", "was", "red", "and", "old"], k=560
    )
    usages = []
    # A new prompt, one that shares two blocks with it, and that one again.
    for some in (words[:300], words, words):
        body = bodies(some, stream)[path]
        received, recomputes = decode.count("bytes_received"), decode.count("recomputes")
        expected, answer = ask(single, path, body), ask(proxy, path, body)
        assert joined(answer) == joined(expected) and (stream or answer == expected)
        assert joined(answer)["text"] or joined(answer)["token_ids"]
        usages.append(joined(answer)["usage"][-1])
        eventually(lambda: decode.count("bytes_received") > received)  # noqa: B023
        assert decode.count("recomputes") == recomputes
    assert "256" in json.dumps(usages[1]) and usages[1] != usages[2]
    assert proxy.metric("xferkit_proxy_failures_total") == 0


def test_what_is_not_split_or_does_not_generate_is_a_single_servers_too(servers):
    single, proxy, *_ = servers
    base = {"model": "model", "prompt": "the old sea " * 20, "max_tokens": 4, "temperature": 0}
    for path, body in [
        ("/v1/completions", base | {"prompt": ["the sea", "was red"]}),
        ("/v1/completions", base | {"n": 2, "temperature": 1, "seed": 1}),
        ("/v1/completions", base | {"prompt_logprobs": 0, "max_tokens": 1}),
        (
            "/v1/chat/completions/batch",
            {
                "model": "model",
                "messages": [[{"role": "user", "content": "sea"}]],
                "max_tokens": 4,
                "temperature": 0,
            },
        ),
        ("/v1/chat/completions", bodies(["sea"], False)["/v1/chat/completions"] | {"echo": True}),
        ("/tokenize", {"prompt": "the sea"}),
        ("/version", None),
    ]:
        assert ask(proxy, path, body) == ask(single, path, body), path
    errors = []
    for server in (single, proxy):
        with pytest.raises(urllib.error.HTTPError) as caught:
            ask(server, "/v1/completions", base | {"max_tokens": 10**6})
        errors.append((caught.value.code, caught.value.read()))
    assert errors[0] == errors[1]


def test_a_prompt_that_renders_differently_on_the_two_sides_is_computed_by_decode(servers):
    _, proxy, decode, prefill = servers
    recomputes, path = decode.count("recomputes"), "/v1/chat/completions"
    body = bodies(["the", "sea"] * 100, False)[path] | {"return_token_ids": True}
    template = "{{ strftime_now('%S%f') }} {{ messages[0].content }}"
    answer = ask(proxy, path, body | {"chat_template": template})
    expected = servers[0].tokens(answer["prompt_token_ids"], 7)
    assert answer["choices"][0]["token_ids"] == expected
    decode.wait_count("recomputes", recomputes + 1)
    prefill.forget()
    assert not prefill.count("expiries")


def test_headers_urls_and_bodies_that_one_server_takes_are_taken(servers):
    def outcome(server, query="", headers=None, padding=0):
        body = json.dumps({"prompt": "the sea", "max_tokens": 2, "temperature": 0}) + " " * padding
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=240)
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request("POST", f"/v1/completions{query}", body, headers)
        reply = connection.getresponse()
        status, text = reply.status, reply.read()
        connection.close()
        assert status == 200, text[:300]
        return json.loads(text)["choices"][0]["text"]

    for more in (
        {"query": "?a=" + "b" * 30_000},
        {"headers": {"Authorization": "Bearer " + "k" * 60_000}},
        {"headers": {f"X-{n}": "1" for n in range(200)}},
        {"headers": {"X-User": b"Ren\xe9"}},
        {"padding": 65 << 20},
    ):
        assert outcome(servers[1], **more) == outcome(servers[0], **more)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_the_proxy_can_tell_an_aborted_answer_on_every_route(servers, stream):
    def raw(path, body):
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        with _http.open(urllib.request.Request(single.url + path, data, headers)) as response:
            return response.read()

    single, asked = servers[0], bodies(["the", "sea"], stream)
    assert not any(answers.was_aborted(raw(*one)) for one in asked.items())
    post(f"{single.url}/pause?mode=keep&clear_cache=false", {})
    with ThreadPoolExecutor(len(asked)) as clients:
        try:
            waiting = {path: clients.submit(raw, path, body) for path, body in asked.items()}

            def all_are_aborted():
                post(f"{single.url}/abort_requests", {})
                return all(one.done() for one in waiting.values())

            eventually(all_are_aborted, timeout=60)
        finally:
            post(f"{single.url}/resume", {})
    texts = {path: one.result() for path, one in waiting.items()}
    assert not {path: text for path, text in texts.items() if not answers.was_aborted(text)}


def test_prefill_gets_its_blocks_back_when_only_decode_finds_a_request_invalid(servers):
    _, proxy, _, prefill = servers
    # The proxy sends this route's halves in turn, and replaces the bad value in prefill's.
    body = {"model": "model", "input": "the old sea " * 50, "stream": True}
    with pytest.raises(urllib.error.HTTPError, match="400"):
        ask(proxy, "/v1/responses", body | {"max_output_tokens": "many"})
    prefill.forget()
    assert not prefill.count("expiries")
