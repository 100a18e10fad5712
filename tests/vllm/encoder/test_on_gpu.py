"""On a GPU, a consumer gives the very logprobs of one server that encodes by itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.vllm.encoder import shim
from tests.vllm.encoder.test_servers import MODEL, encodes, question
from tests.vllm.servers import free_port, post

pytestmark = [pytest.mark.vllm, pytest.mark.gpu, pytest.mark.timeout(900)]

WAYS = ("tcp", "cuda-ipc", "memory")
# The first request has one image, and the second has several.
REQUESTS = (["red"], ["blue", "green", "yellow", "black", "white"])


def small_model(folder):
    """SmolVLM's processor, with small random weights that every image sways."""
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"]))
    config = transformers.AutoConfig.from_pretrained(source)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    for path in (*source.glob("*.json"), *source.glob("*.txt")):
        if not (folder / path.name).exists():
            shutil.copy(path, folder)
    return str(folder)


def ask(server, colours, params=None):
    body = question("red", ec_transfer_params=params)
    images = [question(colour)["messages"][0]["content"][0] for colour in colours]
    body["messages"][0]["content"][:1] = images
    return post(f"{server.url}/v1/chat/completions", body)


def logprobs(answer):
    return [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]


def test_pushed_and_stored_outputs_give_the_very_logprobs_of_one_server(serve, tmp_path, shm_path):
    model, env = small_model(tmp_path / "model"), shim.environment(tmp_path)

    def start(role=None, **extra):
        flags = ["--skip-mm-profiling", '--mm-processor-kwargs={"do_image_splitting": false}']
        if role:
            config = {"ec_connector": "XferkitECConnector", "ec_connector_extra_config": extra}
            flags.append(f"--ec-transfer-config={json.dumps(config | {'ec_role': role})}")
        # The prefix asks for a new interpreter, since CUDA does not survive a fork.
        return serve(model, None, *flags, env=env, prefix=["env"])

    def start_pair(way):
        if way == "memory":
            store = {"storage": way, way: {"directory": shm_path, "capacity": "64MiB"}}
            return start("ec_producer", **store), start("ec_consumer", **store), None
        address = f"127.0.0.1:{free_port(2)}"
        producer = start("ec_producer", transport=way, peers=[address])
        consumer = start("ec_consumer", transport=way, listen=address)
        return producer, consumer, {"consumer_zmq": f"tcp://{address}"}

    single, pairs = start(), {way: start_pair(way) for way in WAYS}
    expected = [logprobs(ask(single.ready(), colours)) for colours in REQUESTS]
    assert logprobs(ask(single, ["orange"])) != expected[0], "an image must sway the answer"
    for way, (producer, consumer, push) in pairs.items():
        before = encodes(consumer.ready())
        for colours, own in zip(REQUESTS, expected, strict=True):
            promise = ask(producer.ready(), colours, push)["ec_transfer_params"]
            assert logprobs(ask(consumer, colours, promise)) == own, way
        assert encodes(consumer) == before and encodes(producer) >= len(REQUESTS), way
