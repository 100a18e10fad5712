"""Asking one tier what it has, and which tiers belong to this host."""

import pytest
import torch

import xferkit
from tests.store.tiers import far, name_of, near


def test_each_tier_answers_for_itself(connect):
    connector, keys = connect(), [f"{number}" for number in range(1000)]
    connector.save({key: torch.ones(1) for key in ("0", "1", "999")}).result()
    del near.records[name_of("0", 0)], far.records[name_of("999", 0)]
    for tier, stored in (("near", ["1", "999"]), ("far", ["0", "1"])):
        assert connector.locate_in(tier, keys).result() == [key in stored for key in keys]


def test_a_tier_that_is_down_is_not_taken_for_an_empty_one(connect):
    connector = connect()
    far.down = True
    with pytest.raises(xferkit.TransferError, match='storage "far"'):
        connector.locate_in("far", ["a"]).result()
    assert connector.locate_in("near", ["a"]).result() == [False]


def test_an_unknown_tier_is_refused_with_the_known_ones(connect):
    with pytest.raises(xferkit.InputError, match=r"no tier 's3'. Name one of \['near', 'far'\]"):
        connect().locate_in("s3", ["a"])


@pytest.mark.parametrize("helpers", [True, False])
def test_memory_and_a_local_disk_belong_to_this_host(connect, tmp_path, helpers):
    connector = connect(["memory", "file", "far"], file={"path": tmp_path}, helpers=helpers)
    assert connector.local_tiers() == ["memory", "file"]
