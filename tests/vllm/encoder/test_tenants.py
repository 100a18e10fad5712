"""Encoder outputs are named by their content, belong to a salt, and heed an opt-out.

The engines raise if a step gets another picture's output than its request shows.
"""

import threading

import pytest
import yaml
from vllm.v1.request import RequestStatus

from tests.support import eventually
from tests.vllm.encoder.engine import ROWS
from tests.vllm.encoder.pair import DONE, FAILED, Pair, idle, unawaited
from xferkit.tools.cli import main
from xferkit.vllm import media

pytestmark = pytest.mark.vllm


def records(tmp_path):
    return len(list(tmp_path.glob("store/records/*/*.xfk")))


@pytest.mark.parametrize("uuid", ["uuid:photo", "content:" + "ab" * 32, "renderer0-mm-1-image-0"])
def test_a_store_goes_by_the_picture_and_not_by_what_it_is_called(start, store, uuid):
    first, second = (start("ec_both", **store) for _ in range(2))
    first.answer(f"red as {uuid}")
    assert second.run(f"blue as {uuid}", "red as another") == DONE
    assert second.encoded == {"blue": 1}


def test_what_vllms_cache_has_under_a_uuid_is_not_saved_as_another_picture(start, store):
    first, second = (start("ec_both", **store) for _ in range(2))
    for picture in ("red", "blue", "red", "blue"):
        first.answer(f"{picture} as photo", first=7)
    first.answer("green as twice", "black as twice")
    assert first.encoded == {"red": 1, "blue": 1, "green": 1, "black": 1}
    assert (second.run("red", "blue", "green", "black"), second.encoded) == (DONE, {})


def test_a_uuid_with_no_media_finds_nothing_in_the_store(start, store):
    start("ec_producer", **store).answer("red as photo")
    consumer = start("ec_consumer", **store)
    assert consumer.run("red as photo", params={"photo": {}}, media=False) == FAILED
    assert consumer.stat("hits") == consumer.stat("misses") == 0


@pytest.mark.parametrize("with_answer", [False, True])
@pytest.mark.parametrize("with_media", [False, True])
def test_each_request_gets_its_own_push_under_a_shared_uuid(start, with_media, with_answer):
    pair, requests = Pair(start), []
    for name in ("red as photo", "blue as photo"):
        there, here = pair.params(name)
        answer = pair.producer.answer(name, params=there)
        requests.append((name, here | answer if with_answer else here))
    for name, params in requests:
        assert pair.consumer.run(name, params=params, media=with_media, first=7) == DONE
    assert not pair.consumer.encoded
    pair.wait_until_empty()


def test_a_consumer_takes_no_push_of_another_picture_than_its_own(start):
    pair = Pair(start, handoff_timeout=1000)
    assert pair.consumer.run("blue as photo", params=pair.push("red as photo")) == DONE
    assert (pair.consumer.encoded, pair.consumer.count("recomputes")) == ({"blue": 1}, 1)
    pair.wait_until_empty()


def test_a_consumer_finds_a_push_that_the_producer_knew_by_another_hash(start):
    pair = Pair(start)
    answer = pair.producer.answer("red as photo", params={"consumer_zmq": pair.address})
    assert (pair.consumer.run("red", params=answer), pair.consumer.encoded) == (DONE, {})
    pair.wait_until_empty()


def test_a_push_of_unknown_content_is_not_saved(start, store, tmp_path):
    pair = Pair(start)
    pair.consumer.close()
    both = {"transport": "tcp", "listen": pair.address, "peers": [pair.address]}
    consumer = start("ec_both", **both, **store)
    assert consumer.answer("red", params=pair.push("red"), media=False)["red"]["stored_as"] is None
    assert records(tmp_path) == 0


def test_a_request_that_ends_while_it_is_hashed_gives_up_its_push(start, monkeypatch):
    pair, hashable, digest = Pair(start, hold_timeout=1000), threading.Event(), media._digest
    params = pair.push("red")
    monkeypatch.setattr(media, "_digest", lambda value: hashable.wait(60) and digest(value))
    id = pair.consumer.add("red", params=params)
    idle(pair.consumer)
    pair.consumer.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)
    hashable.set()
    pair.wait_until_empty()
    eventually(lambda: pair.consumer.step() and not pair.consumer.scheduler.has_requests())


def test_an_output_belongs_to_its_salt_and_a_purge_reaches_it(start, store, tmp_path):
    producer = start("ec_producer", **store)
    answers = {salt: producer.answer("red", salt=salt) for salt in ("alice", "bob")}
    assert records(tmp_path) == 2

    def finds(salt, answer=answers["alice"]):
        consumer = start("ec_consumer", handoff_timeout=1000, **store)
        return consumer.run("red", params=answer, media=False, salt=salt) == DONE

    assert [finds(salt) for salt in ("alice", "bob", "eve", None)] == [True, True, False, False]
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(store))
    assert main(["cache", "purge", "--config", str(config), "--salt", "alice"]) == 0
    assert records(tmp_path) == 1
    assert [finds(salt, unawaited(answers[salt])) for salt in answers] == [False, True]


def test_a_proxy_that_tells_the_producer_of_no_salt_still_delivers(start, store):
    pair = Pair(start)
    assert pair.consumer.run("red", params=pair.push("red"), media=False, salt="alice") == DONE
    answer = start("ec_producer", **store).answer("red")
    consumer = start("ec_consumer", **store)
    assert consumer.run("red", params=answer, media=False, salt="alice") == DONE


@pytest.mark.parametrize(
    ("limits", "saved"),
    [
        ({"max_offload_tokens": 0}, 0),
        ({"max_offload_tokens": "0"}, 0),
        ([0], 0),
        ({"max_offload_tokens": 2 * ROWS}, 1),
        ({"max_load_tokens": 0}, 2),
    ],
)
def test_only_the_outputs_that_a_request_allows_are_saved(start, store, tmp_path, limits, saved):
    answer = start("ec_producer", **store).answer("red", "blue", limits=limits)
    assert records(tmp_path) == saved
    consumer = start("ec_consumer", handoff_timeout=1000, **store)
    assert consumer.run("red", "blue", params=answer) == DONE
    assert len(consumer.encoded) == 2 - saved


def test_the_output_of_a_request_that_opts_out_is_pushed_all_the_same(start, store, tmp_path):
    pair = Pair(start, producer=store)
    params = pair.push("red", limits={"max_offload_tokens": 0})
    assert pair.consumer.run("red", params=params, media=False) == DONE
    assert records(tmp_path) == 0
