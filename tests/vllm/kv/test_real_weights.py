"""Keys follow the weights in real vLLM. On a GPU vLLM sizes its own cache, as it does by default,
and so takes all of that GPU."""

import contextlib
import json
import os
import tempfile

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests.vllm.offline import Offline
from tests.vllm.servers import kv_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

LENGTH, WHOLE = 514, 512
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
on_both = pytest.mark.parametrize("engine", ["cpu", GPU], indirect=True)
on_gpu = pytest.mark.parametrize("engine", [GPU], indirect=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def engines(model, tmp_path_factory):
    """Gives the one engine of a device."""
    started = {}

    def start(device, shm):
        config = {"storage": "memory", "memory": {"directory": shm, "capacity": "256MiB"}}
        more = {"kv_cache_memory_bytes": 64 << 20, "dtype": "float32"}
        if device == "gpu":
            # The pool is larger than all that vLLM leaves free.
            config |= {"transport": "cuda-ipc", "pool_size": "4GiB"}
            config |= {"listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
            more = {"gpu_memory_utilization": None, "enable_sleep_mode": True, "dtype": "bfloat16"}
        return Offline(
            tmp_path_factory.mktemp(device) / "log",
            {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            model=model,
            max_model_len=1024,
            enable_lora=True,
            max_lora_rank=8,
            max_loras=2,
            distributed_executor_backend="uni",
            compilation_config={"mode": 0},
            kv_transfer_config=kv_config(**config),
            **more,
        )

    with contextlib.ExitStack() as stack:
        shm = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))

        def of(device):
            if device not in started:
                started[device] = stack.enter_context(contextlib.closing(start(device, shm)))
            return started[device]

        yield of


@pytest.fixture
def engine(request, engines):
    return engines(request.param)


def afresh(engine, tokens, **more):
    engine.forget()
    return engine.ask(tokens, 8, **more)


def write_adapter(folder, seed):
    torch.manual_seed(seed)
    weights = {}
    for module in ("k_proj", "v_proj"):
        at = f"base_model.model.model.layers.0.self_attn.{module}"
        weights[f"{at}.lora_A.weight"] = torch.randn(8, 256) * 0.2
        weights[f"{at}.lora_B.weight"] = torch.randn(128, 8) * 0.2
    save_file(weights, folder / "draft")
    os.replace(folder / "draft", folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


@on_both
def test_an_adapter_that_was_replaced_after_it_was_read_poisons_nothing(engine, tmp_path):
    tokens = prompt(LENGTH, seed=1)
    old = LoRARequest("old", 1, write_adapter(tmp_path, seed=1))
    engine.add_lora(old)
    new = LoRARequest("new", 2, write_adapter(tmp_path, seed=2))
    stale = afresh(engine, tokens, lora=old)
    computed = afresh(engine, tokens, lora=new)
    assert computed.cached == 0 and computed.tokens != stale.tokens
    assert afresh(engine, tokens, lora=new).cached == WHOLE


def scale(model):
    next(weight for name, weight in model.named_parameters() if "qkv" in name).data.mul_(2)


@on_both
@pytest.mark.parametrize("change", [("collective_rpc", "reset_weights"), ("apply_model", scale)])
def test_weights_that_change_with_no_reset_poison_nothing(engine, model, change):
    before, after = (prompt(LENGTH, seed=f"{change[0]} {one}") for one in range(2))
    afresh(engine, before)
    engine.forget()
    engine.call(*change)
    engine.ask(after)
    engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": model})
    assert [afresh(engine, tokens).cached for tokens in (after, before)] == [0, WHOLE]


@on_gpu
def test_the_store_outlasts_a_sleep_and_follows_new_weights(engine, model):
    tokens = prompt(LENGTH, seed=2)
    afresh(engine, tokens)
    own = engine.ask(tokens, 8)
    engine.sleep(1)
    assert engine.ask(tokens, 8) == own and own.cached == WHOLE
    engine.sleep(1, seed=1)
    changed = engine.ask(tokens, 8)
    assert changed.cached == 0 and changed.logprobs != own.logprobs
    engine.call("sleep", 2)
    engine.call("wake_up", ["kv_cache"])
    engine.call("wake_up", ["weights"])
    engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": model})
    assert engine.ask(tokens, 8) == own


@on_gpu
def test_the_store_outlasts_what_vllm_does_for_a_process_checkpoint(engine):
    tokens = prompt(LENGTH, seed=3)
    afresh(engine, tokens)
    own = engine.ask(tokens, 8)
    engine.checkpoint()
    assert engine.ask(tokens, 8) == own and own.cached == WHOLE
