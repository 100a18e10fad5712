"""Families whose kernels need another GPU, with the cache specs that vLLM's own layers give."""

import functools

import pytest
import torch
from vllm.model_executor.layers.attention import chunked_local_attention as llama4
from vllm.models.deepseek_v4 import attention as v4
from vllm.models.deepseek_v4 import compressor as v4_compressor
from vllm.models.deepseek_v41 import attention as v41
from vllm.models.deepseek_v41 import compressor as v41_compressor
from vllm.models.glm5next.common import attention as glm
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

from tests.vllm.engines import Model, continuation, run
from tests.vllm.kv.stores import PUSHING, answered, loaded
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

LENGTH, WHOLE = 1024 + 77, 1024


def layer(kind, **fields):
    """Asks one of vLLM's layers for its spec, without building its weights and kernels."""

    def spec(config):
        bare = object.__new__(type(kind.__name__, (kind,), dict.fromkeys(abstract(kind))))
        vars(bare).update(fields, cache_config=config.cache_config)
        return bare.get_kv_cache_config(config)

    return spec


def abstract(kind):
    return getattr(kind, "__abstractmethods__", ())


BF16 = {"kv_cache_dtype": "auto", "kv_cache_torch_dtype": torch.bfloat16}
window = functools.partial(
    layer, DeepseekV4SWACache, block_size=64, window_size=128, head_dim=512, dtype=torch.bfloat16
)
indexer = functools.partial(layer, head_dim=132, dtype=torch.uint8)
compressor = functools.partial(layer, v4_compressor.CompressorStateCache, dtype=torch.float32)
DEEPSEEK_V4 = (
    layer(v4.DeepseekV4Attention, compress_ratio=4, head_dim=512, **BF16),
    layer(v4.DeepseekV4Attention, compress_ratio=128, head_dim=512, **BF16),
    indexer(v4.DeepseekV4IndexerCache, compress_ratio=4),
    window(bounded_replay=False),
    compressor(block_size=4, sliding_window=8, state_dim=2048),
    compressor(block_size=8, sliding_window=128, state_dim=1024),
)
DEEPSEEK_V41 = (
    layer(v41.DeepseekV4Attention, is_kv_source=True, compress_ratio=2, head_dim=512, **BF16),
    indexer(v41.DeepseekV4IndexerCache, compress_ratio=2, rocm_mxfp4=False, sparse_logits=False),
    window(bounded_replay=True),
    layer(v41_compressor.CompressorStateCache, block_size=8, state_dim=1024, dtype=torch.float32),
)
GLM5_NEXT = (
    "full",
    "state",
    indexer(glm.Glm5NextIndexerCache, _index_kpool=4),
    layer(glm.Glm5NextTailCache, _index_kpool=4, head_dim=128),
)
LLAMA4 = (
    "full",
    layer(
        llama4.ChunkedLocalAttention, attention_chunk_size=768, num_kv_heads=2, head_size=8, **BF16
    ),
)
# The layers, the records that a prompt leaves, and the tokens that vLLM computes again at a hit.
FAMILIES = {
    # Four blocks of compressed KV, and the last 2, 2 and 16 of its three windows.
    "DeepSeek V4": (Model(layers=DEEPSEEK_V4, layout="BLHNC", block=256), 4 + 2 + 2 + 16, 0),
    "DeepSeek V4.1": (Model(layers=DEEPSEEK_V41, layout="BLHNC", block=256), 4, 128),
    "GLM5-Next": (Model(layers=GLM5_NEXT, layout="BLHNC", block=256, page="mla"), 4 + 1, 0),
    "Llama 4": (Model(layers=LLAMA4, block=256), 4 + 1, 0),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_hits_with_few_records_and_is_handed_over(start, memory, family):
    model, records, replayed = FAMILIES[family]
    first, second = (start(memory | PUSHING, model, blocks=600) for _ in range(2))
    tokens = prompt(LENGTH)
    answered(first, tokens, 3)
    assert first.counts["saves"] == records
    assert loaded(second, tokens) == WHOLE - replayed

    tokens = prompt(LENGTH + 1, seed=1)
    prefill = first.add(tokens, 1, {"do_remote_decode": True})
    run(first, until=lambda: prefill.reason)
    answer = second.add(tokens, 3, prefill.params)
    run(first, second)
    assert (answer.tokens, answer.computed) == (continuation(tokens, 3), 3)
