"""Two servers that share KV through real Redis and S3 servers."""

import contextlib
import itertools

import pytest

from tests import cloud
from tests.support import eventually
from tests.vllm.servers import BLOCK, kv_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

BLOCKS = 5


def test_two_servers_share_prefixes_through_each_and_outlive_both(serve, tmp_path, monkeypatch):
    cloud.forbid_other_credentials(monkeypatch, tmp_path)
    (tmp_path / "s3").mkdir()
    with (
        contextlib.closing(cloud.Seaweed(tmp_path / "s3")) as s3,
        contextlib.closing(cloud.Redis(tmp_path / "redis", password="hunter2")) as redis,
    ):
        options = redis.options | {"password": "${REDIS_PASSWORD}"}
        keys = {"secret_access_key": "${S3_KEY}"}
        config = kv_config(storage=["redis", "s3"], redis=options, s3=s3.options | keys)
        env = {"REDIS_PASSWORD": "hunter2", "S3_KEY": cloud.KEYS["secret_access_key"]}
        model = tiny_model(tmp_path / "model")
        first, second = serve(model, config, env=env), serve(model, config, env=env)
        first.ready()
        second.ready()
        seeds = itertools.count()

        def computed():
            """A new prompt, and its answer from the first server, once both tiers have its KV."""
            tokens, saves = prompt(BLOCKS * BLOCK + 9, next(seeds)), first.count("saves")
            answer = first.tokens(tokens)
            eventually(lambda: first.count("saves") > saves, timeout=60)
            return tokens, answer

        def hit_tokens(tokens, answer):
            before = second.metric("vllm:external_prefix_cache_hits_total")
            assert second.tokens(tokens) == answer
            return second.metric("vllm:external_prefix_cache_hits_total") - before

        in_redis, in_s3, in_neither = computed(), computed(), computed()
        first.forget()
        assert hit_tokens(*in_redis) == BLOCKS * BLOCK
        eventually(lambda: second.count("hits", "redis"))
        assert second.count("hits", "s3") == 0
        redis.close()
        assert hit_tokens(*in_s3) == BLOCKS * BLOCK
        eventually(lambda: second.count("hits", "s3"))
        s3.close()
        assert hit_tokens(*in_neither) == 0
        second.forget()
        assert second.count("corrupt") == 0
        assert "hunter2" not in first.log.read_text() + second.log.read_text()
