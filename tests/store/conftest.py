import contextlib

import pytest

import xferkit
from tests.store.late_staging import device
from tests.store.tiers import far, near


@pytest.fixture
def connect(install, shm_path):
    """Makes connectors that may use `near`, `far`, `late` and `packing`. `hub` is their memory
    tier's size."""
    install("near", "tests.store.tiers:near")
    install("far", "tests.store.tiers:far")
    install("late", "tests.store.late_staging")
    install("packing", "tests.store.packing_staging")
    for stand_in in (near, far, device):
        stand_in.reset()
    with contextlib.ExitStack() as stack:

        def connect(storage=("near", "far"), tier_rest=0.01, hub="64MiB", **config):
            if "memory" in storage:
                config["memory"] = {"directory": shm_path, "capacity": hub}
            connector = xferkit.Connector(storage=storage, tier_rest=tier_rest, **config)
            return stack.enter_context(connector)

        yield connect
        device.stream.set()
        device.link.set()
