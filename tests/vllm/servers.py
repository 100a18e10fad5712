"""Real `vllm serve` processes on loopback."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually
from tests.vllm.launcher import Forked

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 128  # Tokens in a block, on a CPU.

_VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port(count=1):
    """The first of `count` free ports in a row, below the range that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(15000, 32000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def kv_config(role="kv_both", **extra):
    if "storage" in extra or "transport" not in extra:
        # On a busy machine any store can be slower than a tiny model.
        extra.setdefault("decline_slow_loads", False)
    return {"kv_connector": "XferkitConnector", "kv_role": role, "kv_connector_extra_config": extra}


def multi_config(*configs):
    extra = {"connectors": configs}
    return configs[0] | {"kv_connector": "MultiConnector", "kv_connector_extra_config": extra}


def prompt(length, seed=0, vocabulary=1000):
    """Random token ids."""
    return random.Random(seed).choices(range(20, vocabulary), k=length)


def tiny_model(folder, seed=0, **changes):
    """A small Llama with random weights. Every token of a prompt sways its output, so wrong KV
    shows, and in float32 no two tokens tie."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        **{
            "model_type": "llama",
            "vocab_size": 1000,
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "max_position_embeddings": 4096,
            "initializer_range": 0.1,
        }
        | changes
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def post(url, body, timeout=240):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with _http.open(request, timeout=timeout) as response:
        return json.load(response)


def completion(tokens, max_tokens=8, **more):
    fixed = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"model": "model", "prompt": tokens, "max_tokens": max_tokens, **fixed, **more}


class Process:
    """A program that serves HTTP on `port`, and can be stopped and started again."""

    health = "/health"

    def __init__(self, log, command, port, env=None):
        self.log, self.command, self.port = log, command, port
        self.url = f"http://127.0.0.1:{port}"
        self.env = os.environ | (env or {})
        self.start()

    def start(self):
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=self.env, start_new_session=True
            )
        return self

    def ready(self):
        deadline = time.monotonic() + 280
        while True:
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            assert time.monotonic() < deadline, self.log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                _http.open(self.url + self.health, timeout=5).close()
                return self
            time.sleep(0.25)

    def refusal(self):
        """Waits for a start that is meant to fail, and gives its log."""
        assert self.process.wait(280) != 0
        return self.log.read_text()

    def stop(self):
        self.process.terminate()
        self.process.wait(60)
        self.kill()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def metric(self, name, **labels):
        """The sum of the samples of that name that have these labels."""
        with _http.open(f"{self.url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [one for family in families for one in family.samples if one.name == name]
        return sum(one.value for one in samples if labels.items() <= one.labels.items())

    def tokens(self, tokens, max_tokens=8, **more):
        """The greedy continuation of a prompt."""
        answer = post(f"{self.url}/v1/completions", completion(tokens, max_tokens, **more))
        return answer["choices"][0]["token_ids"]


class Server(Process):
    def __init__(self, log, model=MODEL, kv=None, *arguments, env=None, prefix=()):
        port = free_port()
        command = [*prefix, *_VLLM, "serve", model]
        command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=model"]
        command += ["--enforce-eager", "--kv-cache-memory-bytes=268435456", "--max-model-len=2048"]
        command += ["--distributed-executor-backend=uni", "--gpu-memory-utilization=0.05"]
        if os.path.isdir(model) and not os.path.exists(f"{model}/tokenizer.json"):
            command += ["--skip-tokenizer-init", "--dtype=float32"]
        if kv:
            command += [f"--kv-transfer-config={json.dumps(kv)}"]
        # Without the second, a CPU gets a worker process whatever the executor asked for.
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (env or {})
        super().__init__(log, [*command, *arguments], port, env)

    def start(self):
        # A prefix or a hash seed needs a new interpreter.
        if self.command[: len(_VLLM)] != _VLLM or "PYTHONHASHSEED" in self.env:
            return super().start()
        self.process = Forked(self.command[len(_VLLM) :], self.log, self.env)
        return self

    def count(self, name, plugin="all"):
        return self.metric(f"xferkit_{name}_total", plugin=plugin)

    def wait_count(self, name, value, plugin="all"):
        eventually(lambda: self.count(name, plugin) >= value, timeout=60)
        assert self.count(name, plugin) == value

    def forget(self):
        """Empties vLLM's own prefix cache. It can do so only when every block has come back."""
        eventually(lambda: post(f"{self.url}/reset_prefix_cache", {})["success"], timeout=90)
