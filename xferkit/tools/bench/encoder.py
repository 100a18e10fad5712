"""The first token when one real vLLM server encodes the images and another answers.

The client asks the two in turn, as vLLM's proxy does with `--no-rewrite`. xferkit's consumer can
wait for an output, so its pair is also asked at once. The model takes SmolVLM's images, but has
random weights and next to no layers, so the hand-over is not lost in its time. Each image's output
has 512 KiB, as 64 tokens of an 8B model have.
"""

import base64
import contextlib
import functools
import importlib
import io
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import torch

from xferkit.tools.bench.harness import MODEL, BenchSetup, Case, median_time, require
from xferkit.tools.bench.servers import (
    SMALL,
    LocalServer,
    ServerGroup,
    free_port,
    has_nixl,
    require_vllm,
)

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FRAMES = 64
_OURS, _ROLES = "XferkitECConnector", ("ec_consumer", "ec_producer")


@attrs.frozen
class _Route:
    consumer: LocalServer
    producer: LocalServer | None = None
    # What asks the producer for a push.
    push: dict[str, Any] | None = None
    # The consumer's counter of outputs that it has been given.
    counter: str | None = None
    at_once: bool = False

    def first_token(self, images: int) -> float:
        content = [*(_random_image() for _ in range(images)), {"type": "text", "text": "What?"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}

        def chat(server: LocalServer, params: object) -> dict[str, Any]:
            return server.post("/v1/chat/completions", body | {"ec_transfer_params": params})

        def in_turn() -> None:
            answer = chat(self.producer, self.push) if self.producer else {}
            chat(self.consumer, answer.get("ec_transfer_params"))

        def at_once() -> None:
            assert self.producer
            promise = {"ec_items": [{"transfer_id": uuid.uuid4().hex} for _ in range(images)]}
            with ThreadPoolExecutor(1) as beside:
                produced = beside.submit(chat, self.producer, self.push and promise | self.push)
                chat(self.consumer, promise)
                produced.result()

        before = self._given()
        seconds = median_time(at_once if self.at_once else in_turn)
        is_whole = not self.counter or self._given() - before >= images
        require(is_whole, "a consumer encoded images by itself.")
        return seconds

    def _given(self) -> float:
        return self.consumer.count(self.counter) if self.counter else 0


def cases(setup: BenchSetup) -> Iterator[Case]:
    require_vllm()
    model = _MODEL if setup.model == MODEL else setup.model

    def new_group() -> contextlib.closing[ServerGroup]:
        return contextlib.closing(ServerGroup(model, setup.scratch, _flags()))

    with tempfile.TemporaryDirectory("", "xferkit-", "/dev/shm") as shared, new_group() as staying:
        others: dict[str, _Route] = {}
        # xferkit's pairs come one after the other, to spare memory.
        for way, start in (
            ("pushed", functools.partial(_pushing, {"transport": "shm", **setup.config})),
            ("stored", functools.partial(_storing, shared)),
        ):
            counts = {f"{way}: one image": 1, f"{way}: {_FRAMES} frames": _FRAMES}
            if not any(map(setup.wants, counts)):
                continue
            others = others or _others(shared, staying)
            with new_group() as visiting:
                ours = start(visiting)
                routes = {"xferkit": ours, "xferkit, at once": attrs.evolve(ours, at_once=True)}
                routes |= others
                for group in (staying, visiting):
                    group.ready()
                for name, images in counts.items():
                    turns = {
                        who: functools.partial(one.first_token, images)
                        for who, one in routes.items()
                    }
                    yield Case(name, 0, turns)


def _flags() -> list[str]:
    small = {"num_hidden_layers": 1, "intermediate_size": 128, "num_attention_heads": 2}
    # A CPU runs in 32 bits.
    text = small | {"hidden_size": 4096 if torch.cuda.is_available() else 2048}
    text["num_key_value_heads"] = 2
    shape = {"vision_config": small | {"hidden_size": 128}, "text_config": text}
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    return [
        *(*SMALL, "--max-model-len=8192", "--load-format=dummy", "--skip-mm-profiling"),
        "--mm-processor-cache-gb=0.25",  # No image comes twice.
        f"--hf-overrides={json.dumps(shape)}",
        f"--limit-mm-per-prompt={json.dumps({'image': _FRAMES})}",
        f"--mm-processor-kwargs={json.dumps(one_tile)}",
    ]


def _pushing(link: Mapping[str, Any], group: ServerGroup) -> _Route:
    address, link = f"127.0.0.1:{free_port()}", {"weights_id": "random", **link}
    return _Route(
        _serve(group, _OURS, "ec_consumer", {**link, "listen": address}),
        _serve(group, _OURS, "ec_producer", {**link, "peers": [address]}),
        {"consumer_zmq": f"tcp://{address}"},
        "xferkit_receipts_total",
    )


def _storing(folder: str, group: ServerGroup) -> _Route:
    memory = {"directory": folder, "capacity": "512MiB"}
    store = {"weights_id": "random", "storage": "memory", "memory": memory}
    consumer, producer = (_serve(group, _OURS, role, store) for role in _ROLES)
    return _Route(consumer, producer, None, "xferkit_hits_total")


def _others(folder: str, group: ServerGroup) -> dict[str, _Route]:
    """vLLM's producer has its outputs ready before it answers, so they cannot be missed."""

    def pair(name: str, extra: Mapping[str, Any]) -> _Route:
        consumer, producer = (_serve(group, name, role, extra) for role in _ROLES)
        return _Route(consumer, producer)

    files = {"shared_storage_path": f"{folder}/vllm"}
    routes = {"ECExampleConnector on tmpfs": pair("ECExampleConnector", files)}
    if torch.cuda.is_available() and has_nixl("ECCPUConnector"):
        over_nixl = {"ec_enable_p2p": True, "ec_cpu_bytes": 512 << 20}
        routes["ECCPUConnector over NIXL"] = pair("ECCPUConnector", over_nixl)
    return routes | {"one server": _Route(group.serve(None))}


def _serve(group: ServerGroup, name: str, role: str, extra: Mapping[str, Any]) -> LocalServer:
    if role == "ec_producer" and not torch.cuda.is_available():
        role = "ec_both"  # On a CPU, vLLM refuses a server that only encodes.
    config = {"ec_connector": name, "ec_role": role, "ec_connector_extra_config": extra}
    return group.serve(None, f"--ec-transfer-config={json.dumps(config)}")


def _random_image() -> dict[str, object]:
    images, png = importlib.import_module("PIL.Image"), io.BytesIO()  # It comes with vLLM.
    images.frombytes("RGB", (32, 32), os.urandom(32 * 32 * 3)).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
