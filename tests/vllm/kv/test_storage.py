"""KV reuse through `file`, in real vLLM."""

import shutil

import pytest

from tests.vllm.servers import BLOCK, MODEL, kv_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

WHOLE_BLOCKS = 1500 // BLOCK


def records(store):
    return sorted(store.glob("records/*/*.xfk"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def story():
    from transformers import AutoTokenizer

    text = " ".join(f"Box {n} of the archive holds {n * 7 % 31} letters." for n in range(200))
    return AutoTokenizer.from_pretrained(MODEL).encode(text)[:1500]


def test_a_prompt_is_loaded_after_a_restart_and_only_by_the_same_model(serve, tmp_path, story):
    store = tmp_path / "store"
    config = kv_config(storage="file", file={"path": str(store)})
    server = serve(MODEL, config, env={"PYTHONHASHSEED": "1"}).ready()
    expected = server.tokens(story)
    server.wait_count("saves", WHOLE_BLOCKS)
    assert (server.count("hits"), server.count("misses")) == (0, 1)
    server.stop()

    server.env["PYTHONHASHSEED"] = "2"
    assert server.start().ready().tokens(story) == expected
    server.wait_count("hits", WHOLE_BLOCKS)
    assert server.metric("vllm:external_prefix_cache_hits_total") == WHOLE_BLOCKS * BLOCK
    assert (server.count("misses"), server.count("saves")) == (0, 0)

    # One flipped byte: the sound blocks before it are used, the rest is computed and saved anew.
    server.forget()
    damaged = records(store)[8]
    data = bytearray(damaged.read_bytes())
    data[len(data) // 2] ^= 1
    damaged.write_bytes(data)
    assert server.tokens(story) == expected
    server.wait_count("saves", WHOLE_BLOCKS - 8)
    assert (server.count("corrupt"), server.count("recomputes")) == (1, 1)
    server.forget()
    hits = server.count("hits")
    assert server.tokens(story) == expected
    server.wait_count("hits", hits + WHOLE_BLOCKS)

    head = story[: 2 * BLOCK + 1]
    server.tokens(head, cache_salt="another tenant")
    server.wait_count("saves", WHOLE_BLOCKS - 8 + 2)
    assert server.count("hits") == hits + WHOLE_BLOCKS
    server.kill()

    others = (
        serve(changed_weights(tmp_path / "other"), config),
        serve(MODEL, config, "--dtype=half"),
    )
    for other in others:
        other.ready().tokens(head)
        other.wait_count("saves", 2)
        assert (other.count("hits"), other.count("misses")) == (0, 1)


def changed_weights(folder):
    """The model with one value of one weight changed."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]), folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.7.mlp.down_proj.weight"][3, 3] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def test_a_sliding_window_hybrid_gives_the_same_tokens_with_a_hit(serve, tmp_path):
    model = tiny_model(
        tmp_path / "model",
        model_type="ministral",
        architectures=["MistralForCausalLM"],
        sliding_window=200,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    store = tmp_path / "store"
    server = serve(model, kv_config(file={"path": str(store)}), "--max-num-batched-tokens=512")
    tokens = prompt(1100)
    expected = server.ready().tokens(tokens, 16)
    # All eight blocks of the full layers, and only the last two of the windowed ones.
    server.wait_count("saves", 8 + 2)

    server.forget()
    assert server.tokens(tokens, 16) == expected
    server.wait_count("hits", 8 + 2)

    server.forget()
    for record in records(store):
        record.write_bytes(record.read_bytes()[:-1])
    assert server.tokens(tokens, 16) == expected
    server.wait_count("recomputes", 1)


def test_a_server_that_is_stopped_saves_what_only_its_own_cache_holds(
    serve, tmp_path, shm_path, monkeypatch
):
    monkeypatch.delenv("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", raising=False)
    config = kv_config(storage="memory", memory={"directory": shm_path, "capacity": "20MiB"})
    server = serve(tiny_model(tmp_path / "model"), config).ready()
    prompts = [prompt(4 * BLOCK + 1, seed) for seed in range(16)]  # Each takes 2 MiB.
    answers = [server.tokens(tokens, 2) for tokens in prompts]
    server.stop()
    server.start().ready()
    assert [server.tokens(tokens, 2) for tokens in prompts[-4:]] == answers[-4:]
    assert server.metric("vllm:external_prefix_cache_hits_total") == 4 * 4 * BLOCK
