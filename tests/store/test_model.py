import logging
from pathlib import Path

import pytest

from tests.store.model import PLUGINS
from tests.store.model.driver import SIZES, drive


@pytest.mark.parametrize("setup", ["memory/queueing", "file", "memory+file/helpers"])
def test_loads_are_current_or_miss_and_one_save_heals(setup, install, shm_path, caplog):
    for name, module in PLUGINS.items():
        install(name, module)
    counts = drive(Path(shm_path), setup, seed=1, steps=30)
    assert counts["hits"] > 4 * len(SIZES)  # Healing alone gives that many.
    assert not [one for one in caplog.records if one.levelno >= logging.ERROR]
