"""Looks into an engine's `file` store, and asks how much of a prompt it gives."""

from pathlib import Path

from tests.vllm.engines import BLOCK, continuation, run
from tests.vllm.servers import prompt
from xferkit.store import record

TOKENS = prompt(6 * BLOCK + 5)
PUSHING = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}


def paths(store):
    """Each record's path, the head of a prefix first."""
    found = Path(store["file"]["path"]).glob("records/*/*.xfk")
    return sorted(found, key=lambda path: -path.stat().st_mtime_ns)


def records(store):
    """Each record's key and path, in the same order."""
    return {record.verify(path.read_bytes(), path.stem).key.decode(): path for path in paths(store)}


def damage(path):
    path.write_bytes(path.read_bytes()[:-1])


def answered(engine, tokens, count, **more):
    answer = engine.add(tokens, count, **more)
    run(engine)
    assert answer.tokens == continuation(tokens, count) and engine.blocks_in_use == 0
    return answer


def skipped(engine, tokens=TOKENS, **more):
    """Runs a prompt, and gives how many of its tokens were not computed."""
    return len(tokens) - answered(engine, tokens, 1, **more).computed


def loaded(engine, tokens=TOKENS, **more):
    """The same, with vLLM's own cache empty."""
    engine.forget()
    return skipped(engine, tokens, **more)
