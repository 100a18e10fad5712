"""How far each of S3's errors reaches, against a stand-in that gives those that AWS documents."""

import secrets
import threading

import pytest
import torch

import xferkit
from tests.plugins import late

VALUES = {key: torch.full((8,), number) for number, key in enumerate("abc")}


def connect(s3):
    connector = xferkit.Connector(storage="s3", s3=s3.options, pool_size="16MiB", helpers=False)
    assert all(connector.save(VALUES).result().values())
    return connector


def tier(connector):
    return connector.stats()["plugins"]["s3"]


def key_of(connector, key):
    return f"p/{connector.record_name(key)}"


@pytest.mark.parametrize("call", ["contains", "load"])
@pytest.mark.parametrize(
    ("refusal", "said"),
    [
        ((400, "ExpiredToken"), "400 ExpiredToken. Renew"),
        ((403, "AccessDenied"), "403 AccessDenied. Check the credentials"),
        ((404, "NoSuchBucket"), "404 NoSuchBucket. Create the bucket"),
        ((404, ""), "404. Check bucket and endpoint"),  # A gateway has lost its route.
        ((301, "PermanentRedirect"), "another region"),
        ((500, "InternalError"), "500"),
        ((503, "SlowDown"), "503"),
    ],
)
def test_an_error_of_the_whole_bucket_is_a_failure_with_its_cause(s3, caplog, call, refusal, said):
    with connect(s3) as connector:
        s3.refuse = lambda method, key: refusal
        if call == "contains":
            assert connector.contains(["a"]) == [False]
        else:
            assert connector.load(["a"]).result() == {}
        assert (tier(connector)["up"], tier(connector)["failures"]) == (0, 1)
        assert tier(connector)["misses"] == 0 and said in caplog.text


def test_a_server_that_refuses_every_head_is_down(s3):
    with connect(s3) as connector:
        s3.refuse = lambda method, key: (403,) if method == "HEAD" else None
        assert connector.contains(["a"]) == [False] and not tier(connector)["up"]


def test_a_user_whose_misses_are_403_is_refused_at_the_start(s3):
    """AWS answers so without s3:ListBucket."""
    s3.refuse = lambda method, key: (403, "AccessDenied") if key and key not in s3.objects else None
    with pytest.raises(xferkit.Unavailable, match="s3:ListBucket on the bucket with no condition"):
        connect(s3)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ((403, "InvalidObjectState"), "is archived"),
        ((403, "AccessDenied"), "403 AccessDenied"),
        ((400, "KMS.DisabledException"), "KMS.DisabledException. Check that the object's KMS key"),
        ((500, "InternalError"), "500 InternalError"),
        ("truncated", "cannot read a record"),
        ("empty", ""),
        ("longer", ""),
    ],
)
def test_one_bad_object_is_one_miss(s3, caplog, fault, said):
    with connect(s3) as connector:
        bad = key_of(connector, "b")
        if fault == "truncated":
            s3.truncated.add(bad)
        elif isinstance(fault, str):
            s3.objects[bad] = b"" if fault == "empty" else s3.objects[bad] + bytes(9 << 20)
        else:
            s3.refuse = lambda method, key: fault if (method, key) == ("GET", bad) else None
        for _ in range(2):
            found = connector.load(VALUES).result()
            assert {key: value[0].item() for key, value in found.items()} == {"a": 0, "c": 2}
        assert tier(connector)["up"] and said in caplog.text
        assert tier(connector)["failures"] + tier(connector)["corrupt"] > 0


def test_an_archived_object_is_replaced_by_the_next_save(s3):
    with connect(s3) as connector:
        archived = {key_of(connector, "b")}

        def refuse(method, key):
            if method == "PUT":
                archived.discard(key)
            return (403, "InvalidObjectState") if method == "GET" and key in archived else None

        s3.refuse = refuse
        assert connector.load(["b"]).result() == {}
        assert connector.contains(VALUES) == [True, False, True]
        assert all(connector.save(VALUES, overwrite=False).result().values())
        assert connector.contains(["b"]) == [True] and connector.load(["b"]).result()


def test_a_lookup_of_a_denied_object_is_one_miss_and_one_failure(s3):
    with connect(s3) as connector:
        bad = key_of(connector, "b")
        s3.refuse = lambda method, key: (403, "AccessDenied") if key == bad else None
        assert connector.contains(VALUES) == [True, False, True]
        assert (tier(connector)["up"], tier(connector)["failures"]) == (1, 1)


def test_a_denied_object_fails_alone_in_every_call(s3):
    names, slot = [secrets.token_hex(32) for _ in range(3)], xferkit.Region.allocate(8).slot(0, 8)
    with late.opened("s3", s3.options) as storage:
        s3.refuse = lambda method, key: (403, "AccessDenied") if names[1] in key else None
        for (first, denied, last), expected in [
            (storage.write(names, [slot] * 3), None),
            (storage.contains(names), True),
            (storage.read(names, [slot] * 3), 8),
            (storage.delete(names), None),
        ]:
            assert first == last == expected and "answers 403" in str(denied)
    assert s3.objects == {}


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_bucket_that_refuses_every_change_fails_the_call(s3, method):
    with late.opened("s3", s3.options) as storage:
        s3.refuse = lambda asked, key: (403, "AccessDenied") if asked == method else None
        with pytest.raises(xferkit.TransferError, match="403 AccessDenied"):
            late.change(storage, b"x" if method == "PUT" else None)


def test_a_put_that_was_sent_twice_cannot_come_back_after_a_delete(s3):
    """A gateway gave up on the first copy, and may still pass it on."""
    refusals = [(504,)]
    with late.opened("s3", s3.options) as storage:
        s3.refuse = lambda method, key: refusals.pop() if method == "PUT" and refusals else None
        assert late.change(storage, b"late") == late.change(storage, None) == [None]
        s3.objects.setdefault(f"p/{late.NAME}", b"late")
        assert not refusals and late.stored(storage) is None


@pytest.mark.parametrize("method", ["contains", "read", "write", "delete"])
def test_all_the_requests_of_a_call_are_in_flight_at_once(s3, method):
    """The server answers nobody until all have come."""
    count = 64 if method in ("write", "delete") else 256
    names, slot = (
        [secrets.token_hex(32) for _ in range(count)],
        xferkit.Region.allocate(8).slot(0, 8),
    )
    slots = [[slot] * count] if method in ("read", "write") else []
    everyone = threading.Barrier(count, timeout=60)

    def wait_for_all(_, key):
        if key[2:] in names:
            everyone.wait()

    with late.opened("s3", s3.options | {"timeout": 60}) as storage:
        s3.refuse = wait_for_all
        results = getattr(storage, method)(names, *slots)
    assert len(results) == count and not any(results) and not everyone.broken
