"""In a server's own loop, no sleep and no empty step lie between a load's end and its request."""

import queue
import time
import types

import pytest
from vllm.v1.engine import core

from tests.vllm.engines import BLOCK, continuation
from tests.vllm.kv.stores import TOKENS, damage, loaded, paths
from tests.vllm.servers import prompt
from xferkit.vllm import internals
from xferkit.vllm.kv.worker import Worker

pytestmark = pytest.mark.vllm


class Loop:
    """Gives engines a server's way to take a step, and notes what happens in it."""

    def __init__(self, monkeypatch):
        self.events, self.outputs = [], queue.SimpleQueue()
        poll, begin_step = Worker.poll, Worker.begin_step

        def noting_poll(worker):
            ended, fatal = poll(worker)
            self.events += ["load ended"] * len(ended)
            return ended, fatal

        def noting_step(worker, commands):
            self.events.append("computes" if commands.computes else "empty step")
            begin_step(worker, commands)

        def sleep(seconds):
            self.events.append("sleep")
            time.sleep(seconds)

        monkeypatch.setattr(Worker, "poll", noting_poll)
        monkeypatch.setattr(Worker, "begin_step", noting_step)
        monkeypatch.setattr(core, "time", types.SimpleNamespace(**vars(time) | {"sleep": sleep}))
        step = core.EngineCoreProc._process_engine_step
        monkeypatch.setattr(internals, "EngineCoreProc", core.EngineCore)
        monkeypatch.setattr(core.EngineCore, "_process_engine_step", step, raising=False)
        monkeypatch.setattr(core.EngineCore, "output_queue", self.outputs, raising=False)

    def run(self, engine, until):
        deadline = time.monotonic() + 50
        while not until():
            assert time.monotonic() < deadline
            engine.core._process_engine_step()
            while not self.outputs.empty():
                for output in self.outputs.get()[1].outputs:
                    engine.answers[output.request_id].tokens += output.new_token_ids


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_starts_at_once_when_its_load_ends(start, store, monkeypatch, overlap, damaged):
    loaded(start(store))
    if damaged:
        damage(paths(store)[0])
    loop = Loop(monkeypatch)
    engine = start(store, overlap=overlap)
    answer = engine.add(TOKENS, 4)
    loop.run(engine, until=lambda: engine.idle)
    assert loop.events[loop.events.index("load ended") + 1] == "computes"
    assert answer.tokens == continuation(TOKENS, 4) and engine.blocks_in_use == 0
    assert answer.computed == len(TOKENS) + 3 - (0 if damaged else 6 * BLOCK)


def test_an_engine_that_waits_for_a_load_still_serves_others(start, store, monkeypatch, gate):
    loaded(start(store))
    loop = Loop(monkeypatch)
    engine = start(store, overlap=True)
    gate.clear()
    waiting = engine.add(TOKENS, 1)
    loop.run(engine, until=lambda: engine.blocks_in_use and "sleep" in loop.events)
    other = engine.add(prompt(10, seed=1), 5)
    loop.run(engine, until=lambda: len(other.tokens) == 5)
    assert other.tokens == continuation(prompt(10, seed=1), 5) and not waiting.tokens
    gate.set()
    loop.run(engine, until=lambda: engine.idle)
    assert waiting.tokens == continuation(TOKENS, 1)
