"""In real vLLM on a GPU, a loaded prefix gives the very logprobs of the GPU's own cache."""

import contextlib

import pytest

from tests.vllm.kv import damaged_layers
from tests.vllm.servers import prompt
from xferkit.tools.bench.race.heats import check_exact, engine_arguments
from xferkit.tools.bench.race.models import Shape
from xferkit.tools.bench.race.process import EngineProcess

pytestmark = [pytest.mark.vllm, pytest.mark.gpu, pytest.mark.timeout(900)]

SMALL = Shape(layers=4, hidden=1024, inner=2048, heads=8, kv_heads=2)
WINDOW = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "sliding_window": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_act": "gelu_pytorch_tanh",
}
MLA = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "head_dim": 64,
}
# By itself, vLLM 0.36 takes a kernel for fp8 that needs the CuTe DSL.
FP8 = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}
# The model's changes, its tiers, and vLLM's arguments. Small blocks are stored in spans.
CASES = {
    "dense from memory": ({}, ["memory"], {}),
    "dense from file, sized by vLLM": (
        {},
        ["file"],
        {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.06},
    ),
    "fp8 in 16-token blocks": ({}, ["memory", "file"], FP8 | {"block_size": 16}),
    "sliding windows": (WINDOW, ["memory"], {}),
    "MLA": (MLA, ["memory"], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_prefix_is_exact(tmp_path, shm_path, case):
    changes, tiers, more = CASES[case]
    options = {"memory": {"directory": shm_path}, "file": {"path": str(tmp_path / "store")}}
    config = {"storage": tiers, "weights_id": "random", **{tier: options[tier] for tier in tiers}}
    model = SMALL.write(tmp_path / "model", changes)
    arguments = engine_arguments(model, 1 << 30, ("XferkitConnector", config))
    arguments |= {"enforce_eager": True, "compilation_config": {"mode": 0}, **more}
    with contextlib.closing(EngineProcess(case, tmp_path / "log", arguments)) as engine:
        check_exact(engine)
        check_exact(engine, 2200)


def test_a_layer_that_is_damaged_under_the_pass_changes_no_logprob(tmp_path, shm_path):
    """A block is one record with a section for each layer, and a load is queued in two stages."""
    model = Shape(layers=12, hidden=1024, inner=2048, heads=8, kv_heads=8).write(tmp_path / "model")
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [1, 2, 16, 32]}
    arguments = {
        "model": str(model),
        "load_format": "dummy",
        "block_size": 64,
        "max_model_len": 4096,
        "max_num_batched_tokens": 4096,
        "kv_cache_memory_bytes": 1 << 30,
        "enable_prefix_caching": True,
        "enforce_eager": False,
        "compilation_config": {"mode": 0, **graphs},
    }
    breakable = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    with damaged_layers.start(tmp_path, shm_path, "1GiB", breakable, **arguments) as engine:
        assert damaged_layers.check(engine, shm_path, blocks=56, layers=12), "records are packed"

        # A prompt that is wholly stored has one token to compute, in a graph of the whole step.
        tokens = prompt(56 * 64 + 1, seed=50)
        engine.ask(tokens)
        own = engine.ask(tokens, 8)
        engine.forget()
        assert engine.ask(tokens, 8) == own and own.cached == 56 * 64
