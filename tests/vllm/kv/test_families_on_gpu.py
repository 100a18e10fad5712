"""Each family of models in real vLLM on a GPU, beside vLLM's own cache and `OffloadingConnector`.

All the engines start and work side by side. Each test then judges what one family's have found.
"""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.vllm.kv.test_on_gpu import FP8, MLA, SMALL, WINDOW
from tests.vllm.offline import Offline
from tests.vllm.servers import kv_config, prompt

pytestmark = [pytest.mark.vllm, pytest.mark.gpu, pytest.mark.timeout(900)]

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "num_nextn_predict_layers": 1}
DEEPSEEK = MLA | EXPERTS | {"n_routed_experts": 16, "n_group": 2, "topk_group": 1}
QWEN = EXPERTS | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "head_dim": 256,
    "num_experts": 8,
    "shared_expert_intermediate_size": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
# The model's changes, its method of speculation, and vLLM's arguments.
FAMILIES = {
    "dense with EAGLE": ({}, "eagle", {}),
    "MLA with MTP": (DEEPSEEK, "mtp", {}),
    "gated-delta with MTP": (QWEN, "mtp", {"gdn_prefill_backend": "triton"}),
    "gated-delta in units": (
        QWEN,
        None,
        {"gdn_prefill_backend": "triton", "prefix_match_unit": 64},
    ),
    "sliding windows": (WINDOW, None, {}),
    "fp8": ({}, None, FP8),
}
SPECULATING = [name for name, (_, method, _) in FAMILIES.items() if method]
HANDED_OVER = "gated-delta with MTP"
PUSHING = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
OFFLOADING = {"cpu_bytes_to_use": 1 << 30, "offload_prompt_only": False}
STORED_BYTES = {
    "xferkit": "xferkit_bytes_saved_total",
    "offloading": "vllm:kv_offload_store_bytes_total",
}
ANSWER = 48


def start(family, who, folder, shm):
    changes, method, more = FAMILIES[family]
    home = folder / family.replace(" ", "-")
    home.mkdir(exist_ok=True)
    if not (model := home / "model").exists():
        SMALL.write(model, changes)
        SMALL.write(home / "draft", {"num_hidden_layers": 1})
    if method:
        drafter = {"model": str(home / "draft")} if method == "eagle" else {}
        more = more | {
            "speculative_config": {"method": method, "num_speculative_tokens": 2, **drafter}
        }
    ours = {
        "weights_id": "random",
        "pool_size": "256MiB",
        **(PUSHING if family == HANDED_OVER else {}),
    }
    memory = {"directory": tempfile.mkdtemp(dir=shm), "capacity": "1GiB"}
    connectors = {
        "xferkit": kv_config(storage="memory", memory=memory, **ours),
        "decode": kv_config(**ours),
        "offloading": kv_config(**OFFLOADING) | {"kv_connector": "OffloadingConnector"},
    }
    return Offline(
        home / f"{who}.log",
        model=str(model),
        load_format="dummy",
        max_model_len=8192,
        kv_cache_memory_bytes=1 << 30,
        enable_prefix_caching=True,
        compilation_config={"mode": 0},
        kv_transfer_config=connectors.get(who),
        **more,
    )


def work(engine, who):
    def afresh(tokens, *arguments):
        engine.forget()
        return engine.ask(tokens, *arguments)

    # The answer fills a block, and the next turn ends in the block after that.
    block = engine.block_size()
    tokens = prompt(-(-2048 // block) * block - 20)
    forks = [tokens[: len(tokens) // 2 + 30] + prompt(900, seed) for seed in (1, 2, 3)]
    found = {"tokens": tokens, "hits": [afresh(one).cached for one in (tokens, tokens, *forks)]}
    engine.forget()
    found["bytes"] = engine.metric(STORED_BYTES.get(who))

    # Nothing is loaded or saved while vLLM's own cache gives the measure.
    alone = {"max_load_tokens": 0, "max_offload_tokens": 0} if who != "none" else None
    engine.ask(tokens, 1, alone)
    found["own"] = engine.ask(tokens, ANSWER, alone)
    turn = tokens + found["own"].tokens + prompt(5)
    found["own turn"] = engine.ask(turn, 8, alone)
    found["loaded"] = afresh(tokens, ANSWER)
    found["loaded turn"] = afresh(turn, 8)
    found["hits"] += [found["loaded"].cached, found["loaded turn"].cached]
    found["other"] = afresh(prompt(len(tokens) - 10, seed=4) + tokens[-10:], ANSWER)
    return found


@pytest.fixture(scope="module")
def trial(request, tmp_path_factory):
    """Gives an engine and what it has found, by its family and its connector."""
    folder, chosen = (
        tmp_path_factory.mktemp("families"),
        [one.name for one in request.session.items],
    )
    places = [(family, "none") for family in reversed(SPECULATING)] + [(HANDED_OVER, "decode")]
    places += [(family, who) for family in FAMILIES for who in STORED_BYTES]
    places = [place for place in places if any(f"[{place[0]}]" in name for name in chosen)]
    with contextlib.ExitStack() as stack:
        shm = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        threads, trials = stack.enter_context(ThreadPoolExecutor(len(places))), {}
        for family, who in places:
            engine = stack.enter_context(contextlib.closing(start(family, who, folder, shm)))
            task = (engine.forget,) if who == "decode" else (work, engine, who)
            trials[family, who] = (engine, threads.submit(*task))
        yield lambda *place: (trials[place][0], trials[place][1].result())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_prefix_gives_the_very_logprobs_and_drafts_of_vllms_own_cache(trial, family):
    found = trial(family, "xferkit")[1]
    print(family, {name: found[name].cached for name in found if "own" in name or "load" in name})
    assert found["loaded"] == found["own"] and found["own"].cached
    assert found["other"].logprobs != found["own"].logprobs
    assert found["loaded turn"].cached > found["loaded"].cached
    if family != "sliding windows":  # vLLM's own cache does not keep those of an answer.
        assert found["loaded turn"] == found["own turn"]


@pytest.mark.parametrize("family", SPECULATING)
def test_drafts_are_accepted_as_often_as_without_the_connector(trial, family):
    found, without = trial(family, "xferkit")[1], trial(family, "none")[1]["own"]
    print(family, "accepted", found["loaded"].accepted, "and without", without.accepted)
    print(
        found["loaded"].logprobs[:3],
        without.logprobs[:3],
        trial(family, "offloading")[1]["own"].logprobs[:3],
    )
    assert found["other"].drafts != found["own"].drafts
    assert found["loaded"].accepted == without.accepted > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_it_hits_as_much_as_vllms_offloading_and_stores_no_more(trial, family):
    ours, theirs = (trial(family, who)[1] for who in STORED_BYTES)
    print(family, [(one["hits"], one["bytes"]) for one in (ours, theirs)])
    assert all(a >= b for a, b in zip(ours["hits"], theirs["hits"], strict=True))
    assert any(theirs["hits"]) and 0 < ours["bytes"] <= theirs["bytes"]


@pytest.mark.parametrize("family", [HANDED_OVER])
def test_prefill_hands_state_and_draft_kv_to_decode(trial, family):
    (prefill, found), decode = trial(family, "xferkit"), trial(family, "decode")[0]
    tokens, own = found["tokens"], found["own"]
    offer = prefill.ask(tokens, 1, {"do_remote_decode": True})
    answer = decode.ask(tokens, ANSWER, offer.params)
    print(
        "accepted",
        answer.accepted,
        "and by one engine",
        own.accepted,
        answer.logprobs[:4],
        own.logprobs[:4],
    )
    assert (offer.tokens, answer.cached) == (tokens[-1:], len(tokens) - 1)
    # The last token goes through another kernel here.
    assert (answer.tokens[:4], answer.drafts[0]) == (own.tokens[:4], own.drafts[0])
    assert answer.logprobs[:4] == pytest.approx(own.logprobs[:4], abs=0.1)
