import json
import sys

import msgspec
import pytest

from tests.store.eviction.traffic import BLOCKS, documents_among_one_offs


def write(path, lines):
    path.write_text("\ufeff" + "".join(f"{line}\r\n" for line in lines) + "\r\n")
    return path


@pytest.mark.parametrize("tier", ["memory", "file"])
def test_a_tier_has_room_for_just_the_blocks_that_are_asked_for(cli, tmp_path, tier):
    """Two rounds of 100 blocks. With room for one less, LRU has always just lost the next."""
    lines = [json.dumps({"hash_ids": list(range(at, at + 10))}) for at in range(0, 100, 10)]
    trace = write(tmp_path / "trace", lines * 2)
    arguments = ["--blocks", "100, 90", "--block-size=1MiB", "--json", "--dir", tmp_path]
    status, out, _ = cli("bench", tier, "--trace", trace, *arguments)
    assert status == 0
    assert json.loads(out) == [
        {"tier": tier, "blocks": n, "bytes": n << 20, "hit_ratio": ratio, "lru_hit_ratio": ratio}
        for n, ratio in ((100, 0.5), (90, 0))
    ]
    assert list(tmp_path.iterdir()) == [trace]


def test_through_a_connector_the_memory_tier_beats_lru(cli, tmp_path):
    lines = [msgspec.json.encode(one).decode() for one in documents_among_one_offs(400)]
    status, out, _ = cli("bench", "--trace", write(tmp_path / "t", lines), "--blocks", BLOCKS)
    tier, blocks, size, _, _, _, gain = out.splitlines()[-1].split()
    assert (status, tier, blocks, size) == (0, "memory", "320", "20.0")
    assert float(gain.removesuffix("x")) > 1.3


def test_requests_are_replayed_in_the_order_of_their_times(cli, tmp_path):
    """Eight chats take turns, and only two fit. In the file's order, most turns would hit."""
    lines = [
        json.dumps({"timestamp": 10 * turn + chat, "hash_ids": [f"{chat}-{n}" for n in range(30)]})
        for chat in range(8)
        for turn in range(3)
    ]
    _, out, _ = cli("bench", "--trace", write(tmp_path / "t", lines), "--blocks=64", "--json")
    assert json.loads(out)[0]["hit_ratio"] == 0


def test_a_gpu_cache_needs_vllm(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    trace = write(tmp_path / "t", ['{"hash_ids": [1]}'])
    status, out, err = cli("bench", "--trace", trace, "--gpu-blocks=9")
    assert (status, out) == (2, "") and "Install vLLM" in err


@pytest.mark.parametrize(
    ("lines", "arguments", "text"),
    [
        (None, [], "cannot read"),
        ([], [], "no request"),
        (['{"hash_ids": [1]}', '{"ids": [1]}'], [], "line 2: Object missing required field"),
        (['{"hash_ids": [1]}'], ["--blocks=4k"], "--blocks must be numbers"),
        (['{"hash_ids": [1]}'], ["--block-size=x"], "--block-size must be"),
        (['{"hash_ids": [1]}'], ["outsider"], "does not evict"),
        (['{"hash_ids": [1]}'], ["memroy"], "memory"),
        (['{"hash_ids": [1]}'], ["--gpu-blocks=0"], "--gpu-blocks must be"),
        (['{"hash_ids": [1]}'], ["--gpu-blocks=9", "--block-tokens=100"], "multiple of 64"),
        (['{"hash_ids": [1]}'], ["--gpu-blocks=9", "--at-once=0"], "--at-once must be"),
        (['{"hash_ids": [1]}'], ["--gpu-blocks=9", "memroy"], "memory"),
    ],
)
def test_bad_input_is_explained(cli, tmp_path, outsider, lines, arguments, text):
    if lines is not None:
        write(tmp_path / "trace", lines)
    status, out, err = cli("bench", *arguments, "--trace", tmp_path / "trace")
    assert (status, out) == (2, "") and text in err
