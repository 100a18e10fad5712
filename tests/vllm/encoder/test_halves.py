"""The two halves of `XferkitECConnector` under vLLM's real scheduler, with real plugins."""

import inspect
import json
import random
import re
import select
import socket
import threading

import pytest
from vllm.config import LoRAConfig
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorRole
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from tests.support import eventually
from tests.vllm.encoder.engine import NBYTES, ROWS, vllm_config
from tests.vllm.encoder.pair import DONE, FAILED, Pair, idle, unawaited
from tests.vllm.servers import free_port
from xferkit import ConfigError, Connector, InputError
from xferkit.vllm.encoder.connector import XferkitECConnector
from xferkit.vllm.identity import Adapters

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(("transport", "ranks"), [("tcp", 1), ("tcp", 4), ("shm", 2)])
def test_every_rank_gets_each_output_and_the_consumer_encodes_none(start, transport, ranks):
    pair = Pair(start, ranks, transport)
    params = pair.push("a", "b", "a")
    assert pair.consumer.run("a", "b", "a", params=params, media=False) == DONE
    assert (pair.producer.encoded, pair.consumer.encoded) == ({"a": 1, "b": 1}, {})
    assert pair.producer.stat("bytes_pushed") == 2 * ranks * NBYTES
    pair.wait_until_empty()


def test_the_producers_answer_serves_as_the_consumers_parameters(start):
    pair = Pair(start)
    id = pair.producer.add("a", "b", "a", params={"consumer_zmq": pair.address})
    pair.producer.finish(id)
    answer = pair.producer.results[id].ec_transfer_params
    assert answer["a"].keys() == {
        "modality",
        "item_indices",
        "metadata",
        "transfer_id",
        "content",
        "stored_as",
    }
    assert (answer["a"]["item_indices"], answer["b"]["item_indices"]) == ([0, 2], [1])
    assert pair.consumer.run("a", "b", "a", params=answer) == DONE
    assert not pair.consumer.encoded


def test_every_rank_has_granted_its_slot_before_the_encoder_runs(start):
    pair, seen = Pair(start, 2), []

    def before_encoder(step):
        if step.scheduled_encoder_inputs:
            eventually(lambda: all(pair.consumer.stat("pool_used_bytes", n) for n in (0, 1)))
            seen.append(dict(pair.producer.encoded))

    pair.producer.add("a", params=pair.params("a")[0])
    eventually(lambda: pair.producer.step(before_encoder) and seen)
    assert seen == [{}]


def test_an_output_of_an_unexpected_width_is_pushed_all_the_same(start):
    wide = {"width": 1152}
    pair = Pair(start, producer={"engine": wide}, engine=wide)
    assert pair.consumer.run("a", params=pair.push("a"), media=False) == DONE
    pair.wait_until_empty()


def test_an_image_of_many_requests_is_encoded_once_and_held_once(start):
    pair = Pair(start)
    params = [pair.push("a") for _ in range(8)]
    assert pair.producer.encoded == {"a": 1}
    eventually(lambda: pair.consumer.stat("held_values") == 1)
    assert pair.consumer.stat("receipts") == 8
    ids = [pair.consumer.add("a", params=one, media=False) for one in params[:4]]
    assert pair.consumer.finish(*ids) == [DONE] * 4

    # The other four were promised it too, so it outlives vLLM's own copy.
    pair.consumer.forget()
    ids = [pair.consumer.add("a", params=one, media=False) for one in params[4:]]
    assert pair.consumer.finish(*ids) == [DONE] * 4
    pair.wait_until_empty()


def test_a_producer_pushes_an_image_that_its_prefix_cache_covers(start):
    pair = Pair(start)
    assert pair.producer.run("a", first=7) == DONE
    pair.producer.forget()
    assert pair.consumer.run("a", params=pair.push("a", first=7), media=False) == DONE


def test_a_request_waits_for_a_late_push_and_others_pass_it(start):
    pair = Pair(start, 2)
    there, here = pair.params("a")
    waiting = pair.consumer.add("a", params=here)
    idle(pair.consumer)
    assert pair.consumer.run("b") == DONE
    assert waiting not in pair.consumer.results
    pair.producer.run("a", params=there)
    assert pair.consumer.finish(waiting) == [DONE]
    assert pair.consumer.encoded == {"b": 1}


def test_a_request_whose_push_waits_for_a_slot_lets_the_slots_owner_pass(start):
    patient = {"timeout": 1000, "handoff_timeout": 1000}
    pair = Pair(start, pool_size=NBYTES * 3 // 2, producer=patient, **patient)
    first = pair.push("a")
    there, second = pair.params("b")
    pair.producer.run("b", params=there)
    ids = [pair.consumer.add(n, params=p, media=False) for n, p in (("b", second), ("a", first))]
    assert pair.consumer.finish(*ids) == [DONE] * 2


def test_a_push_that_cannot_start_spares_the_producer(start, monkeypatch, caplog):
    def refuse(*_, **__):
        raise InputError("not this one")

    pair = Pair(start, handoff_timeout=0.2)
    with monkeypatch.context() as patch:
        patch.setattr(Connector, "reserve", refuse)
        patch.setattr(Connector, "push", refuse)
        assert pair.consumer.run("a", params=pair.push("a"), media=False) == FAILED
    assert "was not delivered: not this one" in caplog.text
    pair.push("b")
    assert pair.consumer.stat("receipts") == 1


def test_a_lost_item_is_encoded_again_or_fails_one_request(start):
    pair = Pair(start, handoff_timeout=0.2)
    late, here = pair.params("a")
    with_media = pair.consumer.add("a", params=here)
    without = pair.consumer.add("b", params=pair.params("b")[1], media=False)
    assert pair.consumer.finish(with_media, without) == [DONE, FAILED]
    assert pair.consumer.encoded == {"a": 1}
    assert (pair.consumer.count("recomputes"), pair.consumer.count("failures")) == (1, 1)

    pair.producer.run("a", params=late)
    eventually(lambda: pair.consumer.stat("receipts") == 1)
    pair.wait_until_empty()


def test_an_item_that_one_rank_lacks_is_no_hit(start):
    pair = Pair(start, 2, handoff_timeout=1000)
    params = pair.push("a")
    connector = pair.consumer.workers[1]._half._connector
    assert connector.discard(*connector.arrivals())
    assert pair.consumer.run("a", params=params) == DONE
    assert pair.consumer.encoded == {"a": 1}
    pair.wait_until_empty()


def test_a_push_that_nobody_asks_for_expires(start):
    pair = Pair(start, hold_timeout=0.2)
    pair.push("a")
    eventually(lambda: pair.consumer.stat("expiries") == 1)
    pair.wait_until_empty()


def test_an_abort_takes_back_what_was_reserved(start):
    def in_chunks(config):
        config.scheduler_config.max_num_scheduled_tokens = ROWS

    pair = Pair(start, timeout=1000, producer={"edit": in_chunks, "timeout": 1000})
    there, here = pair.params("a", "b")
    waiting = pair.consumer.add("a", "b", params=here)
    id = pair.producer.add("a", "b", params=there)
    eventually(lambda: pair.producer.step() and pair.producer.encoded)
    eventually(lambda: pair.consumer.stat("pool_used_bytes") >= 2 * NBYTES)
    idle(pair.consumer)
    pair.producer.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)
    pair.consumer.scheduler.finish_requests(waiting, RequestStatus.FINISHED_ABORTED)
    pair.producer.drain()
    assert (pair.producer.encoded, pair.producer.stat("pending_pushes")) == ({"a": 1}, 0)
    pair.wait_until_empty()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_random_traffic_through_small_caches_gets_the_right_bytes(start, asynchronous):
    def in_chunks(config):
        config.scheduler_config.async_scheduling = asynchronous
        config.scheduler_config.max_num_scheduled_tokens = 100

    small = {"engine": {"cache_rows": 3 * ROWS}, "edit": in_chunks}
    pair, dice, kept = Pair(start, 2, producer=small, **small), random.Random(1), []
    for _ in range(60):
        names = dice.choices("abcdefgh", k=dice.randint(1, 3))
        there, here = pair.params(*names)
        pair.producer.add(*names, params=there)
        id = pair.consumer.add(*names, params=here, media=False)
        for engine in dice.choices([pair.producer, pair.consumer], k=dice.randint(0, 6)):
            engine.step()
        if dice.random() < 0.3:
            pair.consumer.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)
        else:
            kept.append(id)
    pair.producer.drain()
    assert pair.consumer.finish(*kept) == [DONE] * len(kept)
    assert sum(pair.producer.encoded.values()) > 8, "nothing was evicted"
    pair.wait_until_empty()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_preempted_request_gets_its_output_again(start, store, asynchronous):
    def few_blocks(config):
        config.scheduler_config.async_scheduling = asynchronous
        config.cache_config.num_gpu_blocks, config.cache_config.enable_prefix_caching = 24, False

    answer = start("ec_producer", **store).answer(*"abcdef")
    consumer = start("ec_consumer", 2, edit=few_blocks, engine={"cache_rows": ROWS}, **store)
    ids = [consumer.add(name, params=answer, media=False, tokens=60) for name in "abcdef"]
    requests = [consumer.scheduler.requests[id] for id in ids]
    assert consumer.finish(*ids) == [DONE] * 6
    assert any(request.num_preemptions for request in requests)
    eventually(lambda: consumer.step() and consumer.holds_nothing())


def test_bad_parameters_fail_their_request_alone(start):
    pair = Pair(start)
    item = {"transfer_id": "t"}
    bad = [
        "text",
        [1],
        {"ec_items": "text"},
        {"ec_items": [None]},
        {"ec_items": [{}]},
        {"ec_items": [{"transfer_id": 7}]},
        {"ec_items": [{"transfer_id": ""}]},
        {"ec_items": [{"transfer_id": "two words"}]},
        {"ec_items": [{"transfer_id": "\ud800"}]},
        {"ec_items": [{"transfer_id": "t" * 257}]},
        {"ec_items": [item] * 5000},
        {"ec_items": [item, item]},
        {"ec_items": [item | {"mm_hash": ["a"]}]},
        {"ec_items": [item | {"mm_hash": "of another request"}]},
        {"a": "text"},
        {"a": {"transfer_id": {}}},
        {"consumer_zmq": ["127.0.0.1", 1]},
        {"consumer_zmq": "127.0.0.1"},
        {"consumer_zmq": f"ipc://{pair.address}"},
    ]
    there, here = pair.params("c")
    for engine, good in ((pair.producer, there), (pair.consumer, here)):
        ids = [engine.add("a", "b", params=params) for params in bad]
        assert engine.finish(*ids, engine.add("c", params=good)) == [FAILED] * len(bad) + [DONE]
        assert engine.count("rejections") == len(bad)
    assert pair.consumer.run("a", params={"consumer_zmq": pair.address}) == FAILED
    assert pair.producer.run("a", params={"ec_items": [item]}) == FAILED
    assert (pair.producer.encoded, pair.consumer.encoded) == ({"c": 1}, {})


def test_a_producer_never_waits_for_what_it_is_meant_to_encode(start, store):
    producer = start("ec_producer", handoff_timeout=1000, **store)
    assert producer.run("a", params={"a": {"metadata": {}}}) == DONE


def test_another_requests_transfer_id_takes_nothing_from_it(start):
    pair = Pair(start, handoff_timeout=1000)
    params = pair.push("a")
    stolen = {"ec_items": [{"transfer_id": params["ec_items"][0]["transfer_id"]}]}
    assert pair.producer.run("b", params=stolen | {"consumer_zmq": pair.address}) == FAILED
    assert pair.consumer.run("b", params=stolen) == FAILED
    assert pair.consumer.run("a", params=params, media=False) == DONE


def test_an_address_outside_peers_is_never_contacted(start):
    pair = Pair(start)
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        port = unlisted.getsockname()[1]
        for address in (f"tcp://127.0.0.1:{port}", f"tcp://{pair.address};127.0.0.1:{port}"):
            assert pair.producer.run("a", params={"consumer_zmq": address}) == FAILED
        pair.push("a")
        assert not select.select([unlisted], [], [], 0.1)[0]


def test_an_instance_logs_its_tiers_as_it_starts(start, store, caplog):
    with caplog.at_level("INFO", "xferkit"):
        start("ec_producer", **store)
    assert "xferkit stores encoder outputs in: file" in caplog.text


def test_outputs_have_a_namespace_and_an_instance_names_the_models_other_one(
    start, store, caplog, cli, monkeypatch
):
    caplog.set_level("INFO", "xferkit")
    with monkeypatch.context() as patch:
        patch.setattr("vllm.__version__", "0.31.0")
        start("ec_both", **store).answer("red")
    start("ec_both", **store).answer("red", "blue")
    old, new = re.findall(r"namespace for encoder outputs is (\S+)", caplog.text)
    eventually(lambda: f"namespace {old}, which differs in: vLLM version (0.31 " in caplog.text)
    assert cli("cache", "purge", "--config", json.dumps(store), "--namespace", old)[0] == 0
    (tier,) = json.loads(cli("cache", "info", "--json", "--config", json.dumps(store))[1])["tiers"]
    assert {name: one["records"] for name, one in tier["namespaces"].items()} == {new: 2}


def test_each_side_of_a_pair_logs_its_listener_and_its_peers(start, caplog):
    caplog.set_level("INFO", "xferkit")
    port = free_port(2)
    start("ec_consumer", transport="tcp", listen=f"127.0.0.1:{port}")
    start("ec_producer", transport="tcp", peers=[f"127.0.0.1:{port}"])
    assert re.findall("hands over encoder outputs by tcp: (.*)", caplog.text) == [
        f"listens on 127.0.0.1:{port}; its ranks on 127.0.0.1:{port + 1}; peers: none",
        f"does not listen; peers: 127.0.0.1:{port}",
    ]


def test_a_consumer_with_another_secret_is_a_warning_at_start_up(start, caplog):
    address = f"127.0.0.1:{free_port(2)}"
    start("ec_consumer", transport="tcp", listen=address, secret="one")
    start("ec_producer", transport="tcp", peers=[address], secret="another")
    assert [one.levelname for one in caplog.records if "secret" in one.getMessage()] == ["WARNING"]


@pytest.mark.parametrize(
    ("consumer", "complaint"),
    [
        (None, "nobody answers"),
        ({"secret": "another"}, "the same secret"),
        ({"weights_id": "another"}, "differs from this instance in: weights"),
        ({"transport": "shm"}, "differs from this instance in: transport"),
        ({"pool_size": NBYTES // 2}, "needs a larger pool_size"),
    ],
)
def test_a_consumer_that_cannot_take_a_push_fails_the_request(start, caplog, consumer, complaint):
    address = f"127.0.0.1:{free_port(2)}"
    timeout = 0.3 if "differs" not in complaint and "pool" not in complaint else 30
    producer = start("ec_producer", transport="tcp", peers=["127.0.0.1"], timeout=timeout)
    if consumer:
        start("ec_consumer", **{"transport": "tcp", "listen": address} | consumer)
    assert producer.run("a", params={"consumer_zmq": address}) == FAILED
    assert complaint in caplog.text
    assert producer.run("a") == DONE


def test_a_producer_does_not_start_beside_a_consumer_of_another_model(start, monkeypatch):
    monkeypatch.setattr("xferkit.vllm.contacts._START_UP_SECONDS", 30)
    with pytest.raises(ConfigError, match="differs from this instance in: weights"):
        Pair(start, weights_id="another")


def test_a_consumer_that_restarts_gets_pushes_again(start):
    pair = Pair(start)
    pair.push("a")
    pair.consumer.close()
    consumer = start("ec_consumer", transport="tcp", listen=pair.address)
    assert consumer.run("b", params=pair.push("b"), media=False) == DONE


def test_instances_of_every_role_share_through_a_store(start, store):
    first = start("ec_both", 2, **store)
    assert first.run("a", "b") == DONE
    first.drain()
    assert (first.encoded, first.stat("saves"), first.stat("saves", 1)) == ({"a": 1, "b": 1}, 2, 0)
    for role in ("ec_producer", "ec_consumer", "ec_both"):
        other = start(role, 2, **store)
        ids = [other.add("a", "b") for _ in range(3)]
        assert other.finish(*ids) == [DONE] * 3
        assert (other.encoded, other.stat("hits", 0), other.stat("hits", 1)) == ({}, 2, 2)


def test_a_videos_outputs_are_loaded_together_whatever_width_the_last_one_had(start, store):
    producer, consumer = start("ec_producer", **store), start("ec_consumer", **store)
    for number, width in enumerate((64, 64, 1152, 64)):
        producer.width = consumer.width = width
        frames = [f"frame {frame} of video {number}" for frame in range(8)]
        assert consumer.run(*frames, params=producer.answer(*frames), media=False) == DONE
    assert (consumer.encoded, consumer.stat("hits")) == ({}, 32)
    assert sum(consumer.stat("load_seconds")["counts"]) == 4


@pytest.mark.parametrize("given", [{}, {"packing": True}])
def test_outputs_are_packed_only_on_request(start, store, given):
    stager = start("ec_producer", **store, **given).workers[0]._half._connector._stager
    assert stager.may_pack == bool(given)


def test_a_consumer_waits_for_a_push_that_it_was_told_of_before_the_producer(start):
    pair, promise = Pair(start), {"ec_items": [{"transfer_id": "first"}, {"transfer_id": "second"}]}
    waiting = pair.consumer.add("a", "b", params=promise)
    idle(pair.consumer)
    pair.producer.answer("a", "b", params=promise | {"consumer_zmq": f"tcp://{pair.address}"})
    assert (pair.consumer.finish(waiting), pair.consumer.encoded) == ([DONE], {})


def test_a_consumer_waits_for_a_save_only_if_it_was_promised_one(start, store):
    producer, consumer = start("ec_producer", **store), start("ec_consumer", **store)
    assert consumer.run("b") == DONE
    assert consumer.run("c", media=False) == FAILED
    waiting = consumer.add("a", params={"a": {"metadata": {}}})
    idle(consumer)
    producer.run("a")
    assert consumer.finish(waiting) == [DONE]
    assert (consumer.encoded, consumer.stat("saves")) == ({"b": 1}, 0)


def test_a_damaged_record_is_a_miss_and_the_producer_saves_it_again(start, store, tmp_path):
    producer = start("ec_producer", **store)
    consumer = start("ec_consumer", handoff_timeout=1000, **store)
    answer = producer.answer("a")
    (record,) = tmp_path.glob("store/records/*/*.xfk")
    data = bytearray(record.read_bytes())
    data[len(data) // 2] ^= 1
    record.write_bytes(data)
    assert consumer.run("a", params=answer, media=False) == FAILED
    assert consumer.stat("corrupt") == 1
    producer.run("a")
    assert consumer.run("a", params=answer, media=False) == DONE
    assert producer.encoded == {"a": 1}


def test_an_item_that_is_evicted_while_its_request_is_scheduled_is_loaded_again(start, store):
    producer = start("ec_producer", **store)
    producer.run(*"abc")
    producer.drain()
    consumer = start("ec_consumer", engine={"cache_rows": 2 * ROWS}, **store)
    assert [consumer.run("b"), consumer.run("c")] == [DONE] * 2
    assert consumer.run("a", "b", params={"a": {}, "b": {}}) == DONE
    assert not consumer.encoded


def test_a_long_queue_holds_no_more_than_the_pool_size(start, store, monkeypatch):
    monkeypatch.setattr("xferkit.vllm.encoder.fetches._LATE_SECONDS", 600)  # Late ones don't count.
    names = [f"image-{number}" for number in range(12)]
    producer = start("ec_producer", **store)
    answer = producer.answer(*names)
    consumer, held = start("ec_consumer", pool_size=3 * NBYTES, **store), []
    ids = [consumer.add(name, params=answer, media=False) for name in names]
    while len(consumer.results) < len(ids):
        consumer.step()
        held.append(len(consumer.workers[0]._half._holder._entries))
    assert (consumer.finish(*ids), max(held)) == ([DONE] * 12, 3)


def test_only_the_same_model_processing_and_size_share(start, store):
    def processing(**options):
        return lambda config: config.model_config.multimodal_config.mm_processor_kwargs.update(
            options
        )

    def other_config(config):
        config.model_config.hf_config.vision_config.layer_norm_eps = 0.5

    def as_vllm_sets_up_an_encoder(config):
        processing(device="cpu")(config)
        decoding = {"backend": "torchcodec", "device": "cuda"}
        config.model_config.multimodal_config.media_io_kwargs["video"] = decoding

    producer = start("ec_producer", edit=as_vllm_sets_up_an_encoder, **store)
    bare = {"params": unawaited(producer.answer("a")), "media": False}
    for difference in (
        {"weights_id": "another"},
        {"edit": other_config},
        {"edit": processing(do_normalize=False)},
    ):
        assert start("ec_consumer", **difference, **store).run("a", **bare) == FAILED
    consumer = start("ec_consumer", **store)
    assert consumer.run("a", rows=ROWS // 2, **bare) == FAILED
    assert consumer.run("a", **bare) == DONE


def test_an_adapter_of_the_encoder_counts_by_its_content(start, store, tmp_path):
    def adapter(number, folder, weights):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "adapter_model.safetensors").write_text(weights)
        return LoRARequest(folder, number, str(tmp_path / folder))

    def with_lora(config):
        config.lora_config = LoRAConfig(enable_tower_connector_lora=True)

    producer = start("ec_producer", edit=with_lora, **store)
    consumer = start("ec_consumer", edit=with_lora, **store)
    producer.run("a", lora=adapter(1, "one", "first"))
    # Under the same name, vLLM serves the first adapter's output from its own cache.
    producer.run("a", lora=adapter(2, "one", "second"))
    producer.drain()
    requests = [None, adapter(3, "changed", "second"), adapter(4, "copy", "first")]
    for lora, encodes in zip(requests, (1, 2, 2), strict=True):
        assert (consumer.run("a", lora=lora), consumer.encoded) == (DONE, {"a": encodes})


def reload(engine, value, rank=0):
    engine.models[rank].reload_weights(value)
    engine.forget()


@pytest.mark.parametrize(("ranks", "changed"), [(1, 0), (2, 0), (2, 1)])
def test_outputs_are_keyed_by_the_weights_that_run_now(start, store, ranks, changed):
    engine, other = (start("ec_both", ranks, **store) for _ in range(2))
    engine.run("a")
    engine.drain()
    reload(engine, 1, changed)
    assert engine.run("a", "b") == DONE
    engine.drain()
    assert other.run("a", "b") == DONE
    assert (engine.encoded, other.encoded) == ({"a": 2, "b": 1}, {"b": 1})

    other.drain()
    reload(other, 1, changed)
    reload(engine, 0, changed)
    assert (engine.run("a", "b"), other.run("a", "b")) == (DONE, DONE)
    assert (engine.encoded, other.encoded) == ({"a": 2, "b": 1}, {"b": 1})


def test_an_encoder_only_producer_pairs_with_its_consumer_after_both_reload(start):
    pair = Pair(start)
    reload(pair.producer, 1)
    assert pair.consumer.run("a", params=pair.push("a"), media=False) == FAILED
    reload(pair.consumer, 1)
    assert pair.consumer.run("a", params=pair.push("a"), media=False) == DONE


def test_a_reload_with_no_reset_loads_no_old_output_and_files_none_as_new(start, store):
    first, second = (start("ec_both", **store) for _ in range(2))
    first.run("a")
    first.drain()
    second.run("b")
    second.drain()
    second.models[0].reload_weights(1)
    assert (second.run("a"), second.encoded) == (DONE, {"a": 1, "b": 1})
    with pytest.raises(AssertionError):  # vLLM's own cache serves the old output.
        second.run("b")
    second.close()
    reload(first, 1)
    assert (first.run("b"), first.encoded) == (DONE, {"a": 1, "b": 1})


def test_an_adapter_whose_files_changed_after_it_was_loaded_shares_nothing(start, store, tmp_path):
    def with_lora(config):
        config.lora_config = LoRAConfig(enable_tower_connector_lora=True)

    stale, fresh = (start("ec_both", edit=with_lora, **store) for _ in range(2))
    lora, file = LoRARequest("one", 1, str(tmp_path)), tmp_path / "adapter_model.safetensors"
    file.write_text("first")
    stale.models[0].model_runner.lora_manager._load_adapter(lora)
    file.write_text("second")
    fresh.run("a", lora=lora)
    fresh.drain()
    assert stale.run("a", "b", lora=lora) == DONE
    stale.drain()
    assert (stale.encoded, stale.stat("saves")) == ({"a": 1, "b": 1}, 0)


def test_an_adapter_that_cannot_be_read_in_time_holds_up_no_request(start, store, monkeypatch):
    def with_lora(config):
        config.lora_config = LoRAConfig(enable_tower_connector_lora=True)

    readable = threading.Event()
    monkeypatch.setattr(Adapters, "_read", lambda *_: readable.wait(100))
    engine = start("ec_both", edit=with_lora, timeout=0.2, **store)
    assert engine.run("a", lora=LoRARequest("slow", 1, "/nowhere")) == DONE
    assert (engine.encoded, engine.stat("saves")) == ({"a": 1}, 0)
    readable.set()


def test_what_cannot_work_is_refused_at_the_start(store):
    def refusal(config, role=ECConnectorRole.SCHEDULER):
        with pytest.raises(ConfigError) as caught:
            XferkitECConnector(config, role)
        return str(caught.value)

    assert "the role 'router'" in refusal(vllm_config("ec_both", **store), "router")
    config = vllm_config("ec_both", **store)
    config.ec_transfer_config.ec_role = "ec_router"
    assert "the ec_role 'ec_router'" in refusal(config)
    assert 'Did you mean "transport"' in refusal(vllm_config("ec_both", transprot="tcp"))
    assert "peers" in refusal(vllm_config("ec_producer", transport="tcp"))
    assert "fixed port" in refusal(vllm_config("ec_both", transport="tcp", listen="127.0.0.1:0"))


def test_shutdown_may_be_repeated_and_frees_the_ports(start):
    port = free_port(6)

    def second_replica(config):
        config.ec_transfer_config.ec_port = port
        config.parallel_config.data_parallel_index = 1

    engine = start("ec_consumer", 2, edit=second_replica, transport="tcp")
    for taken in range(port + 3, port + 6):
        socket.create_connection(("127.0.0.1", taken)).close()
    engine.add("a", params={"a": {"transfer_id": "t"}})
    idle(engine)
    engine.close()
    engine.close()
    for taken in range(port + 3, port + 6):
        socket.create_server(("127.0.0.1", taken)).close()


def test_the_facade_has_every_callback_and_each_half_only_its_own(start, store):
    inherited = {"bind_connector_metadata", "clear_connector_metadata"}
    # vLLM 0.36 has these for connectors that keep a cache of their own in step with its cache.
    inherited |= {"get_cache_publication_rows", "commit_cache_publication", "commit_local_encode"}
    inherited |= {"on_encoder_cache_allocated", "cancel_pending_load", "request_shutdown"}
    inherited |= {"set_waiting_lora_blocked", "set_waiting_kv_lookup_blocked"}
    callbacks = {name for name, _ in inspect.getmembers(ECConnectorBase, inspect.isroutine)}
    missing = callbacks - inherited - vars(XferkitECConnector).keys()
    assert not {name for name in missing if not name.startswith("_")}
    engine = start("ec_both", **store)
    with pytest.raises(InputError, match="a scheduler's callback"):
        engine.workers[0].has_cache_item("a")
    with pytest.raises(InputError, match="a worker's callback"):
        engine.scheduler.ec_connector.save_caches({}, "a")
