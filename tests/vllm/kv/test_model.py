"""Two engines on one store meet everything at once, in an order that a seed chooses.

The stand-in ranks check every byte of KV that they read. Besides that, every request must end with
the right tokens and every block must come back. When the faults have stopped, running a prompt must
make it a hit for everyone. XFERKIT_TEST_SEEDS says how many seeds to try.
"""

import contextlib
import math
import os
import random
import time

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import loaded, paths, skipped
from tests.vllm.servers import prompt
from xferkit import LayeredLoad
from xferkit.vllm.kv.spares import Spares
from xferkit.vllm.kv.speeds import Speeds

pytestmark = pytest.mark.vllm

LONGEST = 20 * BLOCK


class Player:
    """Does to one engine what its users and its operator may do."""

    prompts = 4

    def __init__(self, engine, store, chance):
        self.engine, self.store, self.chance = engine, store, chance
        self.asked = []

    def play(self):
        odds = {
            self.ask: 30,
            self.step: 40,
            self.abort: 5,
            self.preempt: 5,
            self.damage: 4,
            self.lose: 3,
            self.reset: 3,
            self.sleep: 3,
            self.change_weights: 1,
        }
        self.chance.choices(list(odds), list(odds.values()))[0]()

    def ask(self):
        chance = self.chance
        tokens = shared_prompt(chance.randrange(self.prompts))[: chance.randrange(1, LONGEST)]
        more = {"priority": chance.randrange(3), "prompt_logprobs": chance.choice([None] * 9 + [1])}
        self.asked.append((tokens, self.engine.add(tokens, chance.randrange(1, 40), **more)))

    def step(self):
        for _ in range(self.chance.randrange(30)):
            self.engine.step()
            time.sleep(0.0005)

    def abort(self):
        if self.asked:
            self.engine.abort(self.chance.choice(self.asked[-4:])[1])

    def preempt(self):
        """vLLM can preempt everything for a reset, unless a request holds blocks for a load."""
        scheduler = self.engine.scheduler
        tables = scheduler.kv_cache_manager.get_block_ids
        if all(
            one in scheduler.running or not any(tables(name))
            for name, one in scheduler.requests.items()
        ):
            with contextlib.suppress(RuntimeError):  # It frees nothing under a step in flight.
                scheduler.reset_prefix_cache(reset_running_requests=True)

    def damage(self):
        for path in self.some_records():
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                file.seek(4100)
                file.write(b"damaged!")

    def lose(self):
        for path in self.some_records():
            path.unlink(missing_ok=True)

    def reset(self):
        self.finish_requests()
        assert self.engine.scheduler.reset_prefix_cache()

    def sleep(self):
        self.finish_requests()
        self.engine.core.sleep(1)
        self.lose()
        self.engine.core.wake_up()

    def change_weights(self, version=None):
        self.finish_requests()
        self.engine.reload_weights(self.chance.randrange(2) if version is None else version)
        assert self.engine.scheduler.reset_prefix_cache()

    def finish_requests(self):
        """Takes no step more than `LLM.generate` would, so saves may still be under way."""
        engine = self.engine
        run(engine, until=lambda: not engine.scheduler.requests and not engine.core.batch_queue)

    def some_records(self):
        share = self.chance.choice([0.05, 0.3, 1])
        with contextlib.suppress(FileNotFoundError):
            return [path for path in paths(self.store) if self.chance.random() < share]
        return []


class PlayerOnMemory(Player):
    """It asks for more than its tier holds, which loses records enough."""

    prompts = 12

    def some_records(self):
        return []


def shared_prompt(number):
    return prompt(5 * BLOCK) + prompt(LONGEST - 5 * BLOCK + 1, seed=1 + number)


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr("xferkit.prefix.spans.SINGLE_TOKENS", 4 * BLOCK)
    monkeypatch.setattr("xferkit.prefix.spans.SPAN_TOKENS", 4 * BLOCK)


@pytest.fixture(autouse=True)
def early_starts(monkeypatch):
    """Half of the loads are thought to fit in a step, and the others to be half done at once."""
    chance = random.Random(0)
    monkeypatch.setattr(Speeds, "load_seconds", lambda *_: chance.choice([0, math.inf]))
    monkeypatch.setattr(Speeds, "seconds_a_token", 1.0)
    monkeypatch.setattr(LayeredLoad, "layers_loaded", 1)


@pytest.mark.parametrize("other", ["full", "window", "state", "draft", "full and draft"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("XFERKIT_TEST_SEEDS", 1))))
def test_every_request_ends_with_the_right_kv_and_every_block_comes_back(start, store, other, seed):
    chance, model = random.Random(f"{other} {seed}"), Model(layers=(other, "full"))
    if other == "draft":
        model = Model(layers=("state", "draft"), speculation="eagle")
    elif other == "full and draft":
        model = Model(layers=("full", "draft"), speculation="eagle")

    def change(config):
        config.scheduler_config.policy = "priority"
        config.cache_config.prefix_cache_retention_interval = 0 if other == "full" else None

    sizes = {"blocks": 70 if other == "full" else 90, "batch": 4 * BLOCK, "change": change}
    engines = [
        start(store, model, tp=tp, overlap=overlap, **sizes)
        for tp, overlap in (
            (2 if "state" in model.layers else 1, seed % 2 == 0),
            (2, seed % 2 == 1),
        )
    ]
    players = [Player(engine, store, chance) for engine in engines]
    starts_early = other.startswith("full")  # Only with one group, of full attention.

    def has_misread():
        return any(answer.misread for player in players for _, answer in player.asked)

    for turn in range(1500):
        if turn >= 300 and has_misread() == starts_early:
            break
        chance.choice(players).play()
    run(*engines)
    for player in players:
        for tokens, answer in player.asked:
            assert answer.tokens == continuation(tokens, len(answer.tokens))
            assert answer.reason in ("length", "abort")
        assert player.engine.blocks_in_use == 0
        assert player.engine.counts["hit_tokens"] == player.engine.sources.total()
        player.change_weights(0)
    assert all(sum(engine.counts[name] for engine in engines) for name in ("hits", "recomputes"))
    assert has_misread() == starts_early

    for number in range(4):
        tokens = shared_prompt(number)
        # The first run fills the gaps. The second mends the damage that lay behind them.
        for engine in engines:
            assert any(loaded(engine, tokens) == LONGEST for _ in range(3))
        if other == "full":
            for path in paths(store):
                path.unlink()
            assert skipped(engines[0], tokens) == loaded(engines[1], tokens) == LONGEST


@pytest.mark.parametrize("other", ["full", "draft"])
@pytest.mark.parametrize("seed", range(2 * int(os.environ.get("XFERKIT_TEST_SEEDS", 1))))
def test_an_engine_alone_on_a_small_full_tier_saves_only_the_right_kv(
    start, small, monkeypatch, other, seed
):
    chance, saved_again, save = random.Random(f"{other} {seed}"), [], Spares._save

    def noting(spares, values, head):
        saved_again.extend(values)
        save(spares, values, head)

    def change(config):
        config.scheduler_config.policy = "priority"

    monkeypatch.setattr(Spares, "_save", noting)
    small["memory"]["capacity"] = "512KiB"
    model = Model(layers=("full", other), speculation="eagle" if other == "draft" else None)
    sizes = {"blocks": 50, "batch": 4 * BLOCK, "tp": 1 + seed // 2 % 2, "overlap": seed % 2 == 0}
    engine = start(small, model, change=change, **sizes)
    player = PlayerOnMemory(engine, small, chance)
    for _ in range(400):
        player.play()
    run(engine)
    for tokens, answer in player.asked:
        assert answer.tokens == continuation(tokens, len(answer.tokens))
        assert answer.reason in ("length", "abort")
    assert engine.blocks_in_use == engine.counts["corrupt"] == 0
    assert saved_again and engine.counts["hits"]
    for number in range(player.prompts):
        loaded(engine, shared_prompt(number))
        assert loaded(engine, shared_prompt(number)) >= LONGEST - BLOCK
