"""`xferkit bench --trace --gpu-blocks`, on traces whose hits can be worked out."""

import json

import pytest

from xferkit.tools.bench import hits
from xferkit.tools.bench.replay import Request

pytestmark = pytest.mark.vllm

SHAPES = {"large blocks": [], "spans": ["--block-tokens=128", "--block-size=512KiB"]}


@pytest.fixture(autouse=True)
def _own_log_settings(monkeypatch):
    """The replay would set these for good, and the servers of later tests would log nothing."""
    monkeypatch.setenv("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")


def two_rounds(blocks):
    """Prompts of 20 blocks. Each comes twice in a row, and the whole round comes twice."""
    return [list(range(at, at + 20)) for at in range(0, blocks, 20) for _ in range(2)] * 2


@pytest.fixture
def replay(cli, tmp_path):
    def run(prompts, config, *arguments):
        trace, file, scratch = tmp_path / "trace", tmp_path / "config.json", tmp_path / "scratch"
        trace.write_text("".join(json.dumps({"hash_ids": ids}) + "\n" for ids in prompts))
        file.write_text(json.dumps(config))
        scratch.mkdir(exist_ok=True)
        flags = ["--trace", trace, "--config", file, "--dir", scratch, "--gpu-blocks=24", "--json"]
        status, out, err = cli("bench", *flags, *arguments)
        assert not list(scratch.iterdir())
        assert status == 0, err
        return json.loads(out)[0]

    return run


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("packing", [True, False])
def test_a_round_fits_the_tier_only_when_it_is_packed(replay, shape, packing):
    point = replay(two_rounds(280), {"packing": packing}, "--blocks=220", *SHAPES[shape])
    assert point["gpu"] == pytest.approx(0.5, abs=0.01)
    assert point["computed"] + point["gpu"] + point["tiers"]["memory"] == pytest.approx(1)
    if packing:
        assert point["computed"] == pytest.approx(0.25, abs=0.01)
    else:
        assert point["computed"] > 0.28


def test_a_slower_tier_serves_what_the_first_has_lost(replay, tmp_path):
    config = {"storage": ["memory", "file"], "file": {"path": str(tmp_path / "store")}}
    point = replay(two_rounds(400), config, "--blocks=64")
    assert point["tiers"]["file"] > 0.15 and point["computed"] < 0.3
    assert not (tmp_path / "store").exists()


def test_prompts_of_any_length_may_arrive_together(replay):
    point = replay([list(range(100))] * 3 + [[]], {"packing": False}, "--blocks=64", "--at-once=2")
    assert point["computed"] == pytest.approx(1 / 3, abs=0.01)


def test_a_first_tier_needs_a_capacity(cli, tmp_path, outsider):
    (tmp_path / "trace").write_text('{"hash_ids": [1]}')
    status, _, err = cli("bench", "outsider", "--trace", "trace", "--gpu-blocks=9")
    assert status == 2 and 'storage "outsider"' in err


@pytest.mark.parametrize("peer", ["offload", "offload-arc", "simple-lazy"])
def test_a_peer_with_room_for_all_hits_in_the_second_round(peer):
    from tests.benchmarks._peer_hits import computed

    load = hits.Load([*map(Request, two_rounds(400))], 200, 512, 64 << 20, 1)
    assert 0.25 <= computed(load, peer, 1000) < 0.45
