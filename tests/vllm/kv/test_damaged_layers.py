"""Overlap in real vLLM on a CPU. `test_on_gpu.py` has the same on a GPU."""

import pytest

from tests.vllm.kv import damaged_layers
from tests.vllm.servers import tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


def test_a_layer_that_is_damaged_under_the_pass_changes_no_logprob(tmp_path, shm_path):
    """Each layer of a block is a record of its own, so a later one can fail in mid-pass."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    arguments = {
        "model": tiny_model(tmp_path / "model", num_hidden_layers=3, **heads),
        "dtype": "float32",
        "max_model_len": 512,
        "kv_cache_memory_bytes": 160 << 20,
        "compilation_config": {"mode": 0},
    }
    with damaged_layers.start(tmp_path, shm_path, "160MiB", **arguments) as engine:
        damaged_layers.check(engine, shm_path, blocks=3, layers=3)
