"""Addressing, certificates and S3 Express, against a stand-in."""

import pytest

import xferkit
from tests import cloud
from tests.plugins import late
from xferkit_plugins.s3 import express
from xferkit_plugins.s3.access import Access
from xferkit_plugins.s3.options import Options

EXPRESS = "kv--usw2-az1--x-s3"


def round_trip(options):
    with late.opened("s3", options) as storage:
        for value in (b"first", None, b"second", b"third"):
            assert late.change(storage, value) == [None] and late.stored(storage) == value
        assert [entry[:2] for page in storage.pages() for entry in page] == [(late.NAME, 5)]


@pytest.mark.parametrize("host", ["0.0.1", "127.0.0.1"])
def test_a_virtual_hosted_request_names_the_bucket_in_its_host(stand_in, host):
    """This bucket and this endpoint add up to 127.0.0.1, so no name is looked up."""
    s3 = stand_in("127")
    options = s3.options | {"endpoint": f"http://{host}:{s3.port}", "virtual_hosted": True}
    if host == "127.0.0.1":
        with pytest.raises(xferkit.ConfigError, match="endpoint has an IP address"):
            round_trip(options)
    else:
        round_trip(options)
        assert ("PUT", f"/p/{late.NAME}") in s3.requests


@pytest.mark.parametrize(
    ("options", "url"),
    [
        ({"bucket": "kv", "endpoint": "https://s3.test"}, "https://s3.test"),
        (
            {"bucket": "kv", "endpoint": "https://s3.test", "virtual_hosted": True},
            "https://kv.s3.test",
        ),
        (
            {"bucket": "kv", "endpoint": "https://kv.s3.test", "virtual_hosted": True},
            "https://kv.s3.test",
        ),
        ({"bucket": EXPRESS, "endpoint": "https://s3.test"}, f"https://{EXPRESS}.s3.test"),
        (
            {"bucket": "a--b--usw2-lax1-az1--x-s3", "region": "us-west-2"},
            "https://a--b--usw2-lax1-az1--x-s3.s3express-usw2-lax1-az1.us-west-2.amazonaws.com",
        ),
    ],
)
def test_the_address_follows_from_the_options(options, url):
    """It makes no client."""
    assert Access(Options(**options, **cloud.KEYS)).url == url


@pytest.mark.parametrize("bucket", ["kv", EXPRESS])
def test_a_ca_bundle_is_trusted_from_each_source(stand_in, tmp_path, monkeypatch, bucket):
    files = cloud.certificates(tmp_path)
    (other := tmp_path / "other").mkdir()
    both = [cloud.certificates(other)["ca_file"].read_text(), files["ca_file"].read_text()]
    (bundle := tmp_path / "bundle.pem").write_text("".join(both))
    options = stand_in(bucket, files).options
    with pytest.raises(xferkit.Unavailable, match=r"not trusted\. Set ca_file"):
        round_trip(options | {"ca_file": other / "ca_file.pem"})
    round_trip(options | {"ca_file": bundle})
    with monkeypatch.context() as patch:
        patch.setenv("AWS_CA_BUNDLE", str(bundle))
        round_trip(options)
    profile = [f"aws_{name} = {options.pop(name)}" for name in cloud.KEYS]
    (tmp_path / "aws-config").write_text(
        "\n".join(["[default]", f"ca_bundle = {bundle}", *profile])
    )
    round_trip(options)
    bundle.write_text("no certificate")
    with pytest.raises(xferkit.ConfigError, match="No certificates found"):
        round_trip(options)


def test_express_signs_with_a_session_and_renews_it_in_time(stand_in, monkeypatch):
    s3 = stand_in(EXPRESS)
    round_trip(s3.options)
    assert len(s3.sessions) == 2  # One is botocore's own, for listings.
    monkeypatch.setattr(express, "RENEW_AFTER", 0)
    with late.opened("s3", s3.options) as storage:
        s3.sessions.clear()
        assert late.stored(storage) == b"third"


def test_an_express_session_that_ends_early_is_replaced(stand_in):
    s3 = stand_in(EXPRESS)
    with late.opened("s3", s3.options) as storage:
        assert late.change(storage, b"kept") == [None]
        s3.sessions.clear()
        s3.refuse = lambda method, key: None if key else (400, "ExpiredToken")
        for said in ("403 AccessDenied", "400 ExpiredToken. Renew"):
            with pytest.raises(xferkit.TransferError, match=said):
                late.change(storage, b"lost")
        s3.refuse = lambda method, key: None
        assert late.stored(storage) == b"kept"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"access_key_id": "nobody"}, "InvalidAccessKeyId. Check access_key_id"),
        ({"bucket": "other--usw2-az1--x-s3"}, "NoSuchBucket. Create the bucket"),
        ({"virtual_hosted": False}, "takes no path-style request"),
    ],
)
def test_express_refuses_bad_input_with_its_cause_and_fix(stand_in, change, said):
    with pytest.raises(xferkit.XferkitError, match=said) as caught:
        round_trip(stand_in(EXPRESS).options | change)
    assert "hunter2" not in str(caught.value)
