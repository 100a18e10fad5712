"""The index that a router builds from KV events says what loads, whatever has happened before.

An engine meets traffic, resets and new weights, beside a neighbour that evicts from its tiers and
an operator who deletes records, in an order that a seed chooses. XFERKIT_TEST_SEEDS says how many
seeds to try.
"""

import os
import random
import time
from collections import Counter

import pytest
import torch

import xferkit
from tests.support import eventually
from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.router import followed, promised
from tests.vllm.kv.test_families import FAMILIES
from tests.vllm.servers import prompt
from xferkit.vllm.kv import watch

pytestmark = pytest.mark.vllm

MODELS = {
    "full": Model(),
    "window": Model(layers=("window", "full")),
    "state": Model(layers=("state", "full")),
    "tails": Model(layers=("state", "full"), block=4 * BLOCK),
    "ring": Model(layers=("ring", "full")),
    "replayed window": Model(layers=("replayed window", "full")),
    "draft": Model(layers=("full", "draft"), speculation="eagle"),
    "state and draft": Model(layers=("state", "draft"), speculation="eagle"),
    **{name: model for name, (model, _, _) in FAMILIES.items()},
}
TIERS = [["memory", "file"], ["memory"], ["file"]]
SEEDS = range(int(os.environ.get("XFERKIT_TEST_SEEDS", 1)))
PROMPTS = 6


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    """Without events, these prompts would be stored in spans."""
    monkeypatch.setattr("xferkit.prefix.spans.SINGLE_TOKENS", 4 * BLOCK)
    monkeypatch.setattr("xferkit.prefix.spans.SPAN_TOKENS", 4 * BLOCK)


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr("xferkit.store.behind._LINGER", 0.002)
    monkeypatch.setattr(watch, "_PAUSES", (0.002,))


@pytest.fixture
def sweeps(monkeypatch):
    """Makes sweeps quick, and counts those that each tier has begun."""
    begun, ask = Counter(), watch.Watch._ask

    def counting(self, tier):
        was_done = not tier.unswept
        ask(self, tier)
        begun[tier.name] += was_done and tier.is_sweeping

    monkeypatch.setattr(watch, "_SWEEP_EVERY", 0.005)
    monkeypatch.setattr(watch, "_SWEEP_SHARE", 0.5)
    monkeypatch.setattr(watch.Watch, "_ask", counting)
    return begun


class Day:
    def __init__(self, engine, router, config, block, chance, sweeps):
        self.engine, self.router, self.config = engine, router, config
        self.block, self.chance, self.sweeps = block, chance, sweeps
        self.longest = max(12 * BLOCK, 5 * block)
        self.asked, self.outcomes, self.weights = [], Counter(), 0

    def play(self):
        odds = {
            self.ask: 30,
            self.step: 25,
            self.abort: 2,
            self.crowd: 4,
            self.delete: 3,
            self.reset: 3,
            self.reset_connector: 1,
            self.change_weights: 1,
            self.compare: 12,
        }
        self.chance.choices(list(odds), list(odds.values()))[0]()

    def some_prompt(self):
        number = self.chance.randrange(PROMPTS)
        tokens = prompt(2 * self.block) + prompt(self.longest - 2 * self.block, 1 + number)
        length = self.chance.choice([self.longest - 3, self.chance.randrange(2, self.longest)])
        return tokens[:length], {"cache_salt": "tenant" if number == 0 else None}

    def ask(self):
        tokens, more = self.some_prompt()
        answer = self.engine.add(tokens, self.chance.randrange(1, 20), **more)
        self.asked.append((tokens, more, answer))

    def step(self):
        for _ in range(self.chance.randrange(12)):
            self.engine.step()
            time.sleep(0.0005)

    def abort(self):
        if self.asked:
            self.engine.abort(self.asked[-1][2])

    def crowd(self):
        """A neighbour takes some of each tier's room."""
        size = self.config[self.config["storage"][0]]["capacity"] // 30
        count = self.chance.randrange(5, 25)
        values = {f"{self.chance.random()}": torch.zeros(size // 4) for _ in range(count)}
        with xferkit.Connector(**self.config) as neighbour:
            neighbour.save(values).result()

    def delete(self):
        if "file" not in self.config:
            return
        for path in sorted(self.config["file"]["path"].glob("records/*/*.xfk")):
            if self.chance.random() < 0.15:
                path.unlink(missing_ok=True)

    def reset(self, **how):
        run(self.engine)
        assert self.engine.scheduler.reset_prefix_cache(**how)

    def reset_connector(self):
        self.reset(reset_connector=True)

    def change_weights(self):
        run(self.engine)
        self.weights += 1
        self.engine.reload_weights(self.weights)
        self.reset()

    def compare(self):
        """The GPU's cache is emptied without a reset, which would have all announced afresh."""
        engine, (tokens, more) = self.engine, self.some_prompt()
        if self.asked and self.chance.random() < 0.7:
            tokens, more, answer = self.chance.choice(self.asked[-4:])
            tokens = tokens + self.chance.choice([[], [*answer.tokens, 7]])
        run(engine)
        manager = engine.scheduler.kv_cache_manager
        manager.evict_blocks(set(range(1, manager.block_pool.num_gpu_blocks)))
        for tier, before in [(tier, self.sweeps[tier]) for tier in self.config["storage"]]:
            eventually(lambda: self.sweeps[tier] > before + 2)  # noqa: B023
        before = engine.sources.copy()
        answer = engine.add(tokens, 1, {"max_offload_tokens": 0}, **more)
        request = engine.scheduler.requests[answer.name]
        whole, from_memory = promised(engine, self.router, request)
        run(engine)
        sources = engine.sources - before
        assert answer.tokens == continuation(tokens, 1)
        assert sources.total() == whole
        if len(tokens) - answer.computed != max(whole - engine.scheduler.prefix_replay_tokens, 0):
            # Making room for this very load has evicted a block of it, and the router must hear so.
            eventually(lambda: promised(engine, self.router, request)[0] < whole)
        assert whole % self.block or sources["host"] == from_memory
        self.outcomes[whole > 0] += 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_the_index_that_events_build_equals_what_loads(
    start, tmp_path, shm_path, sweeps, name, seed
):
    model, chance, turn = MODELS[name], random.Random(f"{name} {seed}"), list(MODELS).index(name)
    # Each tier holds a few of the prompts.
    room = {"DeepSeek V4": 8 << 20, "DeepSeek V4.1": 2 << 20}.get(name, 512 << 10)
    options = {
        "memory": {"directory": shm_path, "capacity": room},
        "file": {"path": tmp_path / "store", "capacity": room * 3 // 2},
    }
    tiers = TIERS[(seed + turn) % len(TIERS)]
    config = {"storage": tiers, "helpers": False, "pool_size": "8MiB"}
    config |= {tier: options[tier] for tier in tiers}

    def change(config):
        config.cache_config.prefix_match_unit = BLOCK if name == "tails" else None

    sizes = {"blocks": 600 if name in FAMILIES else 70, "overlap": chance.random() < 0.5}
    sizes["tp"] = 1 if name in FAMILIES else chance.choice([1, 2])
    engine, router = followed(start, config, model, change, **sizes)
    day = Day(engine, router, config, model.block, chance, sweeps)
    for turn in range(600):
        removed = router.counts["BlockRemoved", "CPU"] + router.counts["BlockRemoved", "STORAGE"]
        if turn >= 70 and removed and day.outcomes[True] >= 3:
            break
        day.play()
    assert removed and day.outcomes[True] >= 3
    run(engine)
    router.check()
    assert router.on_gpu.keys() & router.in_store.keys()
