"""Ranks that share out a sequence's tokens, or that run on several hosts."""

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import PUSHING, answered, loaded, paths, records, skipped
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

WHOLE = 6 * BLOCK


def context_parallel(size, interleave=1):
    def change(config):
        config.parallel_config.decode_context_parallel_size = size
        config.parallel_config.cp_kv_cache_interleave_size = interleave

    return {"tp": 4, "change": change}


@pytest.mark.parametrize(
    "model",
    [Model(page="mla"), Model(heads=2), Model(page="mla", layers=("state", "full"))],
    ids=["MLA", "replicated heads", "MLA with state"],
)
def test_context_parallel_ranks_each_keep_their_own_tokens(start, memory, model):
    first, second = (start(memory | PUSHING, model, **context_parallel(2)) for _ in range(2))
    assert [loaded(first), loaded(second)] == [0, WHOLE]

    tokens = prompt(5 * BLOCK + 4, seed=1)
    prefill = first.add(tokens, 1, {"do_remote_decode": True})
    run(first, until=lambda: prefill.reason)
    answer = second.add(tokens, 3, prefill.params)
    run(first, second)
    assert (answer.tokens, answer.computed) == (continuation(tokens, 3), 3)


@pytest.mark.parametrize("other", [(1,), (4,), (2, BLOCK)], ids=["none", "wider", "interleaved"])
def test_another_split_of_the_tokens_gives_no_hit(start, memory, other):
    loaded(start(memory, Model(page="mla"), **context_parallel(2)))
    assert loaded(start(memory, Model(page="mla"), **context_parallel(*other))) == 0


@pytest.mark.parametrize(
    ("page", "sizes"), [("fused", {"tp": 2}), ("mla", {"tp": 4}), ("fused", {"pp": 2})], ids=str
)
def test_each_host_keeps_and_answers_for_its_own_records(start, store, tmp_path, page, sizes):
    far = {"file": {"path": str(tmp_path / "far")}}
    engine = start(store, Model(page=page), hosts=[store, far], **sizes)
    assert loaded(engine) == 0
    fifth = paths(far)[4]
    assert loaded(engine) == WHOLE
    assert len(paths(store)) == len(paths(far)) == 6 and not engine.counts["recomputes"]

    fifth.unlink()
    assert [loaded(engine), loaded(engine)] == [4 * BLOCK, WHOLE]
    assert engine.counts["recomputes"] == 1


@pytest.mark.parametrize("lost", ["the span", "single blocks"])
def test_a_host_gets_back_what_it_lost_in_the_form_that_lookups_find(start, store, tmp_path, lost):
    far = {"file": {"path": str(tmp_path / "far")}}
    engine, tokens = start(store, hosts=[store, far], tp=2), prompt(1500)
    loaded(engine, tokens[:1300])  # One span, and the first single block of the next.
    head = set(records(far))
    tokens += answered(engine, tokens, 70).tokens + prompt(300, seed=1)
    loaded(engine, tokens)
    for key, path in records(far).items():
        if "/span" in key if lost == "the span" else key not in head:
            path.unlink()
    for _ in range(2):
        loaded(engine, tokens[: 1024 + BLOCK + 1], params={"max_load_tokens": 1024})
        found = skipped(engine, tokens)
    assert (found, engine.counts["recomputes"]) == (len(tokens) // BLOCK * BLOCK, 1)


@pytest.mark.parametrize("other", ["window", "state"])
def test_a_host_gets_back_the_end_of_a_shared_prefix(start, store, tmp_path, other):
    far = {"file": {"path": str(tmp_path / "far")}}
    engine = start(store, Model(layers=(other, "full")), hosts=[store, far], tp=2)
    forks = [prompt(WHOLE) + prompt(4 * BLOCK, seed) for seed in range(1, 6)]
    assert [loaded(engine, tokens) for tokens in forks[:3]] == [0, 0, WHOLE]
    for path in paths(far):
        path.unlink()
    assert [loaded(engine, tokens) for tokens in forks[3:]] == [0, WHOLE]
