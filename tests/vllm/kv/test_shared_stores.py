"""Two servers that share KV through Mooncake Store, and through `hf3fs` on its stand-in."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import services
from tests.support import eventually
from tests.vllm.servers import BLOCK, kv_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

BLOCKS = 5


@pytest.fixture
def master():
    with services.loopback_only(), contextlib.closing(services.Master()) as master:
        master.add_memory(256 << 20)
        yield master


@pytest.fixture
def mount(tmp_path):
    with services.Mount(tmp_path / "cluster", tmp_path / "3fs", seed="1") as mount:
        yield mount


def test_two_servers_share_prefixes_and_outlive_the_master(master, mount, serve, tmp_path):
    store = mount.point / "kv"
    config = kv_config(
        storage=["mooncake", "hf3fs"],
        mooncake=master.options,
        hf3fs={"path": str(store)},
        tier_rest=0.5,
    )
    env = {"PYTHONPATH": str(services.STANDINS)}
    model = tiny_model(tmp_path / "model")
    first, second = serve(model, config, env=env), serve(model, config, env=env)
    first.ready()
    second.ready()
    seeds = itertools.count()

    def computed():
        """A new prompt, and its answer from the first server, which had no KV for it."""
        tokens, saves = prompt(BLOCKS * BLOCK + 9, next(seeds)), first.count("saves")
        answer = first.tokens(tokens)
        first.wait_count("saves", saves + BLOCKS)
        return tokens, answer

    def loaded(tokens, answer):
        """How many blocks the second server took from each tier to give the right answer."""
        before = {tier: second.count("hits", tier) for tier in ("all", "mooncake", "hf3fs")}
        assert second.tokens(tokens) == answer
        second.wait_count("hits", before.pop("all") + BLOCKS)
        return tuple(second.count("hits", tier) - hits for tier, hits in before.items())

    assert loaded(*computed()) == (BLOCKS, 0)
    assert second.metric("vllm:external_prefix_cache_hits_total") == BLOCKS * BLOCK

    # These are in Mooncake alone, and its master dies while they are being asked for.
    asked = [computed() for _ in range(12)]
    for record in store.glob("records/*/*.xfk"):
        record.unlink()
    with ThreadPoolExecutor(3) as clients:
        answers = [clients.submit(second.tokens, tokens) for tokens, _ in asked]
        answers[0].result()
        master.kill()
        assert not answers[-1].done()
    assert [answer.result() for answer in answers] == [answer for _, answer in asked]
    second.forget()
    assert second.count("failures", "mooncake") > 0

    assert loaded(*computed()) == (0, BLOCKS)

    master.start()
    eventually(lambda: loaded(*computed()) == (BLOCKS, 0), timeout=120)
    assert first.count("hits") == second.count("corrupt") == 0
