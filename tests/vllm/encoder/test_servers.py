"""An encoder server and a consumer server, with SmolVLM, behind vLLM's own proxy."""

import base64
import contextlib
import functools
import inspect
import io
import json
import os
import re
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase

from tests.services import loopback_only
from tests.support import eventually
from tests.vllm.encoder import shim
from tests.vllm.servers import Process, free_port, kv_config, post
from xferkit.vllm.encoder.connector import XferkitECConnector

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROXY = "examples/disaggregated/disaggregated_encoder/disagg_epd_proxy.py"
COLOURS = ("red", "blue")
# As docs/contributing.md lists them.
UNDRIVEN = {"register_caches", "requires_encoder_cache_readmission"}


@functools.cache
def model_folder():
    """Servers in a loopback-only network cannot ask the hub."""
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def question(colour, uuid=None, **more):
    from PIL import Image

    Image.new("RGB", (64, 64), colour).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    image = {"type": "image_url", "image_url": {"url": url}} | ({"uuid": uuid} if uuid else {})
    text = {"type": "text", "text": "What colour is this image? Answer in one word."}
    messages = [{"role": "user", "content": [image, text]}]
    fixed = {"max_tokens": 3, "temperature": 0, "logprobs": True}
    return {"model": "model", "messages": messages, **fixed, **more}


def ask(server, *arguments, **keywords):
    choice = post(f"{server.url}/v1/chat/completions", question(*arguments, **keywords))["choices"]
    logprobs = [token["logprob"] for token in choice[0]["logprobs"]["content"]]
    return choice[0]["message"]["content"], logprobs


def agrees(answer, expected):
    return answer[0] == expected[0] and answer[1] == pytest.approx(expected[1], abs=1e-3)


def encodes(server):
    return server.log.read_text().count(shim.ENCODED)


def uncalled(*servers):
    logs = "".join(server.log.read_text() for server in servers)
    ours = vars(XferkitECConnector).items()
    names = {name for name, method in ours if inspect.isfunction(method) and name[0] != "_"}
    names &= vars(ECConnectorBase).keys()
    return names - set(re.findall(shim.CALLED + r"(\w+)", logs))


def start(serve, folder, role=None, *, apart=False, kv=None, **extra):
    """With `apart`, the worker has a process of its own, which takes longer to start."""
    arguments = ["--dtype=float32", "--skip-mm-profiling", "--shutdown-timeout=50"]
    arguments += ["--max-num-seqs=4", "--max-num-batched-tokens=256"]
    arguments += ['--mm-processor-kwargs={"do_image_splitting": false}']
    arguments += ['--limit-mm-per-prompt={"image": 1}', "--trust-request-mm-kwargs"]
    if role:
        config = {"ec_connector": "XferkitECConnector", "ec_role": role}
        config["ec_connector_extra_config"] = extra
        arguments += [f"--ec-transfer-config={json.dumps(config)}"]
    env = shim.environment(folder) | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(apart))}
    return serve(model_folder(), kv, *arguments, env=env)


@contextlib.contextmanager
def proxy(folder, producer, consumer, *arguments):
    port = free_port()
    command = [sys.executable, str(Path(os.environ["VLLM_SOURCE"], PROXY)), *arguments]
    command += ["--host=127.0.0.1", f"--port={port}", "--decode-retries=0"]
    command += [f"--encode-servers-urls={producer.url}", f"--decode-servers-urls={consumer.url}"]
    process = Process(folder / "proxy.log", command, port)
    try:
        yield process.ready()
    finally:
        process.kill()


@pytest.fixture(scope="module")
def expected(serve_for_module, tmp_path_factory):
    """What a single server with no connector answers. It starts beside the first pair."""
    server = start(serve_for_module, tmp_path_factory.mktemp("single"))

    def answers():
        before = encodes(server.ready())
        found = {colour: ask(server, colour) for colour in COLOURS}
        assert all(colour in found[colour][0].lower() for colour in COLOURS), found
        assert encodes(server) == before + 2, "the shim must see an encoder that runs"
        server.kill()
        return found

    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(answers).result


def check_pair(front, producer, consumer, expected):
    """Each colour twice: the second time both servers have it already."""
    before = encodes(producer)
    for colour in COLOURS * 2:
        assert agrees(ask(front, colour), expected()[colour])
    assert (encodes(producer) - before, encodes(consumer)) == (2, 0)


def start_pushing_pair(serve, folder, *, apart=False, **config):
    address = f"127.0.0.1:{free_port(2)}"
    config |= {"secret": "s3cret", "pool_size": "16MiB"}
    producer = start(serve, folder, "ec_producer", peers=[address], **config)
    consumer = start(serve, folder, "ec_consumer", listen=address, apart=apart, **config)
    return producer.ready(), consumer.ready(), f"tcp://{address}"


def test_over_tcp_the_consumer_never_encodes_and_outlives_bad_requests(serve, tmp_path, expected):
    producer, consumer, address = start_pushing_pair(serve, tmp_path, apart=True, transport="tcp")
    route = f"--ec-consumer-zmq-addrs={address}"
    with proxy(tmp_path, producer, consumer, route, "--no-rewrite") as front:
        check_pair(front, producer, consumer, expected)
        producer.wait_count("pushes", 4, "tcp")

        unlisted = f"tcp://127.0.0.1:{consumer.port}"
        for server, params in [
            (producer, {"consumer_zmq": unlisted, "ec_items": [{"transfer_id": "t"}]}),
            (producer, {"consumer_zmq": 7}),
            (consumer, {"ec_items": [{"mm_hash": "a"}]}),
            (consumer, {"ec_items": [{"mm_hash": "of another request", "transfer_id": "t"}]}),
        ]:
            with pytest.raises(urllib.error.HTTPError, match="500"):
                ask(server, "red", ec_transfer_params=params)
        producer.wait_count("rejections", 2)
        consumer.wait_count("rejections", 2)
        assert "is not listed under peers" in producer.log.read_text()
        assert agrees(ask(front, "red"), expected()["red"])

    # Left to rewrite, the proxy passes on the producer's answer, and names the image by its uuid.
    with proxy(tmp_path, producer, consumer, route) as front:
        assert agrees(ask(front, "blue", uuid="picture-1"), expected()["blue"])
        # The proxy makes up a uuid for the producer alone.
        assert agrees(ask(front, "red"), expected()["red"])
    assert encodes(consumer) == 0
    assert consumer.count("recomputes") == 0

    for server in (producer, consumer):
        with contextlib.suppress(json.JSONDecodeError):  # Its answer has no body.
            post(f"{server.url}/reset_encoder_cache", {})
        server.stop()
    assert uncalled(producer, consumer) == UNDRIVEN


def test_over_mooncake_the_consumer_never_encodes(serve, tmp_path, expected):
    expected()  # Its server must start before this thread changes its network.
    with loopback_only():
        producer, consumer, address = start_pushing_pair(
            serve, tmp_path, transport="mooncake", mooncake={"protocol": "tcp"}
        )
        route = f"--ec-consumer-zmq-addrs={address}"
        with proxy(tmp_path, producer, consumer, route, "--no-rewrite") as front:
            check_pair(front, producer, consumer, expected)
        producer.wait_count("pushes", 4, "mooncake")


def test_through_file_the_consumer_never_encodes(serve, tmp_path, expected):
    config = {"storage": "file", "file": {"path": str(tmp_path / "store")}, "pool_size": "16MiB"}
    producer = start(serve, tmp_path, "ec_producer", **config)
    consumer = start(serve, tmp_path, "ec_consumer", **config)
    with proxy(tmp_path, producer.ready(), consumer.ready(), "--no-rewrite") as front:
        check_pair(front, producer, consumer, expected)
    eventually(lambda: consumer.count("hits") >= 2)
    assert len(list(tmp_path.glob("store/records/*/*.xfk"))) == 2


def test_one_uuid_for_two_pictures_gets_each_its_own_answer(serve, tmp_path, expected):
    """With both connectors, and vLLM's processor cache emptied as an eviction would."""
    config = {"file": {"path": str(tmp_path / "store")}, "pool_size": "16MiB"}
    server = start(serve, tmp_path, "ec_both", kv=kv_config(**config), **config).ready()
    before = encodes(server)

    def reset(*caches):
        for cache in caches:
            with contextlib.suppress(json.JSONDecodeError):  # Its answer has no body.
                post(f"{server.url}/reset_{cache}_cache", {})

    for options in ({}, {"mm_processor_kwargs": {"do_normalize": True}}):
        for colour in COLOURS:
            assert agrees(ask(server, colour, uuid="upload", **options), expected()[colour])
            reset("mm")
    eventually(lambda: len(list(tmp_path.glob("store/records/*/*.xfk"))) >= 2)
    reset("prefix", "encoder")
    for colour in COLOURS:
        assert agrees(ask(server, colour), expected()[colour])
    assert encodes(server) == before + 2
