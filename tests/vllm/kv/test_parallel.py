"""Real vLLM workers, in processes of their own, under tensor and pipeline parallelism."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually
from tests.vllm.offline import Offline
from tests.vllm.servers import BLOCK, free_port, kv_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

LENGTH, WHOLE = 3 * BLOCK + 9, 3 * BLOCK
TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
PUSHING = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parallel")


@pytest.fixture(scope="module")
def engine(folder):
    """Starts engines of one model on one store."""
    model = tiny_model(folder / "model", num_hidden_layers=2)
    usual = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 32 << 20}
    ours = {"storage": "file", "file": {"path": str(folder / "store")}, "pool_size": "32MiB"}
    with contextlib.ExitStack() as stack:

        def engine(name, pushing=PUSHING, **more):
            config = kv_config(**ours, **pushing)
            started = Offline(
                folder / name, model=model, kv_transfer_config=config, **usual, **more
            )
            return stack.enter_context(contextlib.closing(started))

        yield engine


@pytest.fixture(scope="module")
def single(engine):
    return engine("single")


def store(engine, tokens, ranks):
    before = engine.metric("xferkit_saves_total")
    answer = engine.ask(tokens, 8)
    saves = before + 3 * ranks
    eventually(lambda: engine.forget() or engine.metric("xferkit_saves_total") == saves, 120)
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
    assert_alike(single.ask(handed, 8, params | unsaved), expected, LENGTH - 1)
    assert (
        single.metric("xferkit_recomputes_total") == double.metric("xferkit_recomputes_total") == 0
    )
    double.close()


def test_ranks_that_each_have_a_scheduler_load_and_fail_together(engine, single, folder):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    meeting["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    ranks = [
        engine(
            f"launched-{rank}",
            pushing={},
            environment=meeting | {"RANK": rank, "LOCAL_RANK": rank},
            distributed_executor_backend="external_launcher",
            **TP2,
        )
        for rank in "01"
    ]
    tokens, before = prompt(LENGTH, "launched"), set(folder.glob("store/records/*/*.xfk"))
    expected = single.ask(tokens, 8, {"max_offload_tokens": 0})

    def both_answer(cached):
        for answer in threads.map(lambda rank: rank.ask(tokens, 8), ranks):
            assert_alike(answer, expected, cached)
        list(threads.map(lambda rank: rank.forget(), ranks))

    def both_count(metric, count):
        """Metrics travel with the engine's steps, at most once a second."""
        list(threads.map(lambda rank: rank.forget(), ranks))
        return sum(rank.metric(metric) for rank in ranks) >= count

    with ThreadPoolExecutor(2) as threads:
        both_answer(0)
        eventually(lambda: both_count("xferkit_saves_total", 6), timeout=120)
        both_answer(WHOLE)
        # Only one rank's load fails.
        for path in set(folder.glob("store/records/*/*.xfk")) - before:
            if b"/heads1-2" in (data := path.read_bytes()):
                path.write_bytes(data[:-1])
        both_answer(0)
        eventually(lambda: both_count("xferkit_recomputes_total", 2), timeout=120)
    assert [rank.metric("xferkit_recomputes_total") for rank in ranks] == [1, 1]
