"""What a client asks to have retained outlasts the traffic that would evict it."""

import json
import time

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.vllm.engines import BLOCK, Model, run
from tests.vllm.kv.stores import answered, loaded, skipped
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

WHOLE = 10 * BLOCK
SYSTEM = prompt(WHOLE + 1, seed=1)
QUESTION = SYSTEM + prompt(40, seed=2)


@pytest.fixture
def engine(start, small):
    return start(small, blocks=40)


def survives(engine, tokens=QUESTION, **more):
    """How much of a prompt hits after more traffic than the GPU and the tier hold."""
    for _ in range(10):
        skipped(engine, prompt(20 * BLOCK + 1, seed=1000 + len(engine.answers)))
    return loaded(engine, tokens, **more)


def hint(action, **payload):
    actions = [KvHintAction("a", f"cpu.{action}", "1.0", payload)]
    return {"kv_hints": KvHintsEnvelope("0.1", f"{action} {payload}", actions)}


@pytest.mark.parametrize("source", ["computed", "from vLLM's cache", "loaded"])
def test_a_warmed_system_prompt_is_kept_until_it_is_released(engine, source):
    assert survives(engine, SYSTEM, params={"max_offload_tokens": 0}) == 0
    if source != "from vLLM's cache":
        engine.forget()
    if source == "loaded":
        skipped(engine, SYSTEM)
        engine.forget()
    answered(engine, SYSTEM, 1, params={"retain": 3600})
    assert survives(engine) == WHOLE
    answered(engine, SYSTEM, 1, params={"retain": 0})
    assert survives(engine) == 0


def test_a_prompt_is_retained_with_its_windows(start, small):
    engine = start(small, Model(layers=("window", "full")), blocks=80)
    skipped(engine, SYSTEM, params={"retain": 3600})
    assert survives(engine) == WHOLE


def test_retention_ends_with_its_time(engine):
    skipped(engine, SYSTEM, params={"retain": 0.1})
    time.sleep(2.1)
    assert survives(engine) == 0


def test_a_shorter_time_for_a_longer_prompt_leaves_their_shared_head_retained(engine):
    skipped(engine, SYSTEM, params={"retain": 1e300})
    for seconds in (60, 0):
        skipped(engine, QUESTION, params={"retain": seconds})
    assert survives(engine) == WHOLE


def test_no_client_retains_more_than_a_share_of_the_tier(engine):
    prompts = [prompt(WHOLE + 1, seed) for seed in range(10, 22)]
    for tokens in prompts:
        skipped(engine, tokens, params={"retain": 3600})
    kept = [survives(engine, tokens) for tokens in prompts[::-1][:5]]
    assert kept[0] == WHOLE and sum(kept) <= 32 * BLOCK


def test_a_hint_retains_until_every_lease_is_released(engine):
    for lease in ("one", "other"):
        skipped(engine, SYSTEM, **hint("retain", lease_id=lease, ttl_s=600))
    skipped(engine, [1, 2], **hint("release", lease_id="one"))
    skipped(engine, [1, 2], cache_salt="stranger", **hint("release", lease_id="other"))
    skipped(engine, [1, 2], **hint("retain", lease_id="other", ttl_s="never"))
    assert survives(engine) == WHOLE
    skipped(engine, [1, 2], **hint("release", lease_id="other"))
    assert survives(engine) == 0


def test_a_release_cancels_the_lease_of_a_request_that_still_runs(engine):
    engine.add(SYSTEM, 20, **hint("retain", lease_id="one"))
    engine.add([1, 2], 1, **hint("release", lease_id="one"))
    run(engine)
    assert survives(engine) == 0


def test_a_conversation_is_fetched_from_a_far_tier_ahead_of_its_turn(start, small, store, cli):
    config = small | store | {"storage": ["memory", "file"], "decline_slow_loads": False}
    earlier = start(config, blocks=40)
    skipped(earlier, SYSTEM)
    earlier.close()
    assert cli("cache", "purge", "--config", json.dumps(small), "--all")[0] == 0
    engine = start(config, blocks=40)
    assert skipped(engine, SYSTEM, params={"retain": 60}) == WHOLE
    assert survives(engine) == WHOLE
    assert engine.sources == {"disk": WHOLE, "host": WHOLE}
