"""Storage on 3FS and on Mooncake Store is checked in tests/plugins, beside its servers."""

import pytest

import xferkit_conformance as conformance
from tests.conformance.outcomes import USES, assert_conforms

EVICTING = ["storage.capacity", "storage.evicts-oldest", "storage.evictions-reported"]
EVICTING += ["storage.bounded", *USES]
LENDING = ["storage.publish", "storage.borrow-pins", "storage.loans-return", "storage.immediate"]
LENDING += ["storage.scattered-room", "storage.shorten"]
RANKING = ["storage.spare-first", "storage.spare-ends", "storage.retain", "storage.retain-bound"]
RANKING += ["storage.pressure"]
REVOKING = ["write.grants", "write.revoke", "write.revoke-mid-write"]
# The connector's rules for these two would repeat those of `tcp` and `file`, which use them.
ONLY = {"host": ["staging.*"], "zmq": ["reservation.*", "notify.*"]}
HASHING = ["staging.checksums", "staging.checked"]
PACKING = ["staging.packs", "staging.unpacks", "staging.packed-blocks", "staging.split-slots"]
PACKING += ["staging.sections", "staging.mark", "staging.packed-checked", "staging.packed-bounds"]
PACKING += ["staging.changed-value"]


@pytest.mark.parametrize(
    ("name", "capabilities"),
    [
        ("file", EVICTING),
        ("memory", EVICTING + LENDING + RANKING),
        ("host", []),
        ("tcp", REVOKING),
        ("shm", ["write.sharing"]),
        ("zmq", []),
        pytest.param(
            "uva",
            [*HASHING, *PACKING, "staging.own-stream", "staging.queued"],
            marks=pytest.mark.gpu,
        ),
        pytest.param("cuda-ipc", ["write.sharing"], marks=pytest.mark.gpu),
    ],
)
def test_a_shipped_plugin_conforms(name, capabilities):
    assert_conforms(conformance.run(name, only=ONLY.get(name, ())), capabilities)


def test_the_stand_in_for_staging_that_packs_conforms(install):
    install("packer", "tests.store.packing_staging")
    assert_conforms(conformance.run("packer", only=PACKING), PACKING)
