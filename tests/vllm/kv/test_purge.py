"""Tenants of a real server with three tiers: what the metrics say of them, and purging one."""

import contextlib
import json
import re
import types
from operator import truediv

import pytest

from tests import cloud
from tests.support import eventually
from tests.vllm.engines import run
from tests.vllm.servers import BLOCK, kv_config, prompt, tiny_model
from xferkit.vllm import identity

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

BLOCKS = 5
TIERS = ["memory", "file", "s3"]


def test_purging_a_salt_makes_that_tenant_miss_in_every_tier_and_no_other(
    serve, cli, tmp_path, shm_path, monkeypatch, pytestconfig
):
    cloud.forbid_other_credentials(monkeypatch, tmp_path)
    (tmp_path / "s3").mkdir()
    with contextlib.closing(cloud.Seaweed(tmp_path / "s3")) as s3:
        monkeypatch.setenv("S3_KEY", cloud.KEYS["secret_access_key"])  # vLLM logs its arguments.
        options = {"memory": {"directory": shm_path, "capacity": "64MiB"}}
        options["s3"] = s3.options | {"secret_access_key": "${S3_KEY}"}
        options["file"] = {"path": str(tmp_path / "store")}
        config = kv_config(storage=TIERS, **options)
        server = serve(model := tiny_model(tmp_path / "model"), config).ready()
        tokens, answers = prompt(BLOCKS * BLOCK + 9), []

        def cache(action, *arguments, tier=None):
            own = {"storage": tier, tier: options[tier]} if tier else config
            status, out, _ = cli("cache", action, "--config", json.dumps(own), "--json", *arguments)
            assert status == 0
            return json.loads(out)["tiers"]

        def hit_tokens(salt):
            server.forget()
            before = server.metric("vllm:external_prefix_cache_hits_total")
            answers.append(server.tokens(tokens, cache_salt=salt))
            return server.metric("vllm:external_prefix_cache_hits_total") - before

        def every_tier_has(records):
            eventually(lambda: {tier["total"]["records"] for tier in cache("info")} == {records})

        assert (hit_tokens("alice-hunter2"), hit_tokens("bob")) == (0, 0)
        every_tier_has(2 * BLOCKS)
        assert [list(tier["models"]) for tier in cache("info")] == [[model]] * 3
        assert hit_tokens("alice-hunter2") == BLOCKS * BLOCK
        server.forget()
        removed = [tier["removed"]["records"] for tier in cache("purge", "--salt=alice-hunter2")]
        assert removed == [BLOCKS] * 3
        for faster in range(3):  # Bob's prefix is still in each tier.
            server.forget()
            for tier in TIERS[:faster]:
                cache("purge", "--all", tier=tier)
            assert hit_tokens("bob") == BLOCKS * BLOCK
        assert hit_tokens("alice-hunter2") == 0
        assert answers == [answers[0]] * 7
        server.tokens([*tokens, *prompt(2 * BLOCK, 1)], cache_salt="alice-hunter2")
        server.forget()
        check_metrics(server, pytestconfig.rootpath / "docs/grafana.json")
        every_tier_has(2 * BLOCKS + 2)
        cache("purge", "--model=model")
        every_tier_has(0)
        assert "hunter2" not in server.log.read_text()
        (line,) = re.findall("xferkit stores KV in: (.*)", server.log.read_text())
        assert all(place in line for place in (shm_path, str(tmp_path / "store"), "s3://kv-cache"))


def check_metrics(server, dashboard):
    """After two hits in memory, and one in each of the other tiers."""
    server.wait_count("hit_tokens", 4 * BLOCKS * BLOCK)
    hits = [server.count("hit_tokens", tier) for tier in TIERS]
    assert hits == [count * BLOCKS * BLOCK for count in (2, 1, 1)]
    for tier in TIERS:
        eventually(lambda tier=tier: server.count("prefill_seconds_saved", tier))
        assert server.metric("xferkit_lookup_seconds_count", plugin=tier)
    for tier in TIERS[:2]:
        used, room = (
            server.metric(f"xferkit_{n}_bytes", plugin=tier) for n in ("used", "capacity")
        )
        assert 0 < used < room

    def total(term):
        name, labels = re.fullmatch(r"sum\(rate\((.*)\{(.*)\}\[.*\]\)\)", term).groups()
        return server.metric(name, **dict(re.findall(r'(\w+)="(\w+)"', labels)))

    panels = {panel["title"]: panel for panel in json.loads(dashboard.read_text())["panels"]}
    shown = truediv(*map(total, panels["Hit ratio"]["targets"][0]["expr"].split(" / ")))
    own = (server.metric(f"vllm:external_prefix_cache_{n}_total") for n in ("hits", "queries"))
    assert shown == truediv(*own) and 0.4 < shown < 0.6


def test_tenants_that_are_saved_in_one_step_each_keep_their_own_tag(start, cli, tmp_path):
    config = {"file": {"path": str(tmp_path / "store")}, "helpers": False}
    engine, salts = start(config), ["a", None, "b", "a"]
    for seed, salt in enumerate(salts):
        engine.add(prompt(40, seed), cache_salt=salt)
    run(engine)
    engine.forget()
    assert cli("cache", "purge", "--config", json.dumps(config), "--salt=a")[0] == 0
    again = [engine.add(prompt(40, seed), cache_salt=salt) for seed, salt in enumerate(salts)]
    run(engine)
    assert [one.computed for one in again] == [42, 10, 10, 42]


def test_a_model_that_is_served_offline_is_tagged_with_its_name_on_the_hub():
    path = "/root/.cache/huggingface/hub/models--org--big-8b/snapshots/0123abc"
    model = types.SimpleNamespace(model=path, model_weights="", served_model_name="chat")
    tag = identity.tag(types.SimpleNamespace(model_config=model))
    assert tag.model == "org/big-8b" and tag.is_of_model("chat")
