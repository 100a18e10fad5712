"""Real vLLM workers, in processes of their own, under tensor and pipeline parallelism."""

import contextlib

import pytest

from tests.support import eventually
from tests.vllm.offline import Offline
from tests.vllm.servers import BLOCK, kv_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

LENGTH, WHOLE = 3 * BLOCK + 9, 3 * BLOCK
TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Starts engines of one model on one store."""
    folder = tmp_path_factory.mktemp("parallel")
    model = tiny_model(folder / "model", num_hidden_layers=2)
    transport = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
    config = kv_config(storage="file", file={"path": str(folder / "store")}, **transport)
    config["kv_connector_extra_config"] |= {"pool_size": "32MiB", "decline_slow_loads": False}
    usual = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 32 << 20}
    with contextlib.ExitStack() as stack:

        def engine(name, **sizes):
            started = Offline(
                folder / name, model=model, kv_transfer_config=config, **usual, **sizes
            )
            return stack.enter_context(contextlib.closing(started))

        yield engine


@pytest.fixture(scope="module")
def single(engine):
    return engine("single")


def store(engine, tokens, ranks):
    before = engine.metric("xferkit_saves_total")
    answer = engine.ask(tokens, 8)
    eventually(
        lambda: engine.forget() or engine.metric("xferkit_saves_total") == before + 3 * ranks
    )
    assert answer.cached == 0
    return answer


def assert_alike(answer, expected, cached):
    assert (answer.cached, answer.tokens) == (cached, expected.tokens)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize(("name", "sizes"), [("tp", TP2), ("pp", PP2)], ids=["TP 2", "PP 2"])
def test_two_ranks_hit_after_a_restart_and_work_with_one_rank(engine, single, name, sizes):
    own, theirs, handed = (prompt(LENGTH, f"{name} {seed}") for seed in range(3))
    first = engine(name, **sizes)
    expected = store(first, own, ranks=2)
    first.close()
    double = engine(f"{name}-again", **sizes)
    assert_alike(double.ask(own, 8), expected, WHOLE)

    # Records are cut by pipeline stage, so only tensor parallelism shares a store with one rank.
    computed = store(single, theirs, ranks=1)
    assert_alike(double.ask(theirs, 8), computed, WHOLE if sizes is TP2 else 0)

    unsaved = {"max_offload_tokens": 0}
    expected = single.ask(handed, 8, unsaved)
    single.forget()
    params = double.ask(handed, 1, {"do_remote_decode": True, **unsaved}).params
    assert_alike(single.ask(handed, 8, params), expected, LENGTH - 1)
    assert (
        single.metric("xferkit_recomputes_total") == double.metric("xferkit_recomputes_total") == 0
    )
    double.close()
