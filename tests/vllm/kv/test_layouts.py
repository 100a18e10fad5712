"""Every layout moves exactly the right bytes between any two parallel sizes."""

import itertools

import pytest

from tests.vllm.engines import BLOCK, PAGES, KVCacheLayout, Model, continuation, run
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

LENGTH = 4 * BLOCK + 7
LAYOUTS = [{"layout": layout.name} for layout in KVCacheLayout]
LAYOUTS += [{"page": page} for page in PAGES if page != "fused"]


def both_ways(tmp_path):
    transport = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
    return {"storage": "file", "file": {"path": str(tmp_path), "threads": 1}, **transport}


def move(source, target, seed):
    """Hands one prompt over by pushes and another through the store. Gives how many of the tokens
    of each the target did not compute."""
    pushed, stored = prompt(LENGTH, 2 * seed), prompt(LENGTH, 2 * seed + 1)
    prefill = source.add(pushed, 1, {"do_remote_decode": True})
    source.add(stored, 1)
    run(source, until=lambda: prefill.reason)
    answers = [target.add(pushed, 2, prefill.params)]
    run(source, target)
    target.forget()
    answers.append(target.add(stored, 2))
    run(target)
    assert [one.tokens for one in answers] == [continuation(pushed, 2), continuation(stored, 2)]
    assert source.blocks_in_use == target.blocks_in_use == 0
    return [LENGTH + 1 - answer.computed for answer in answers]


@pytest.mark.parametrize("heads", [1, 2, 8])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: next(iter(layout.values())))
def test_every_pair_of_tp_sizes_moves_the_right_bytes(start, tmp_path, layout, heads):
    model = Model(heads, **layout)
    engines = {tp: start(both_ways(tmp_path), model, tp=tp) for tp in (1, 2, 4, 8)}
    for seed, (a, b) in enumerate(itertools.product(engines, repeat=2)):
        source = engines[a] if a != b else start(both_ways(tmp_path), model, tp=a)
        assert move(source, engines[b], seed) == [LENGTH - 1, 4 * BLOCK], (a, b)


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "async scheduling"])
@pytest.mark.parametrize(
    ("layers", "sizes"),
    [(("window", "full") * 2, (2, 4)), (("state", "full") * 2, (2, 2))],
    ids=["sliding window", "mamba"],
)
def test_several_groups_move_together(start, tmp_path, layers, sizes, overlap, layout):
    model = Model(layers=layers, layout=layout)
    source, target = (start(both_ways(tmp_path), model, tp=tp, overlap=overlap) for tp in sizes)
    assert move(source, target, 0) == [LENGTH - 1, 4 * BLOCK]


@pytest.mark.parametrize(("a", "b"), [(2, 2), (1, 2), (4, 2), (2, 1)])
def test_pipelines_push_between_any_splits_and_store_within_one(start, tmp_path, a, b):
    model = Model(layers=("full",) * 4)
    source = start(both_ways(tmp_path), model, pp=a)
    target = start(both_ways(tmp_path), model, pp=b, tp=2)
    assert move(source, target, 0) == [LENGTH - 1, 4 * BLOCK if a == b else 0]


@pytest.mark.parametrize(
    ("a", "b", "tp"),
    [
        (Model(layout="LBNHC"), Model(layout="LBHNC"), 1),
        (Model(page="fused"), Model(page="split"), 1),
        (Model(page="fp8"), Model(page="fp8", k_scale=0.5), 1),
        (Model(layers=("state", "full")), Model(layers=("state", "full")), 2),
    ],
    ids=["layout", "packing", "scale", "mamba under another tp"],
)
def test_pages_that_mean_something_else_are_never_moved(start, tmp_path, a, b, tp, caplog):
    source = start(both_ways(tmp_path) | {"handoff_timeout": 0.1}, a)
    assert move(source, start(both_ways(tmp_path), b, tp=tp), 0) == [0, 0]
    assert "the two instances differ in: KV layout" in caplog.text


def test_the_stand_in_ranks_notice_one_wrong_byte(start, tmp_path):
    engine = start(both_ways(tmp_path))
    answer = engine.add(prompt(LENGTH))
    run(engine, until=lambda: answer.tokens)
    ranks = engine.core.model_executor
    ranks.ranks[0].caches["layers.1.attn"][ranks.tables[answer.name][0][2], 1, 3, 5] ^= 1
    with pytest.raises(AssertionError, match="wrong KV"):
        run(engine)
