"""An engine starts only if vLLM has every internal that the adapters use."""

import inspect
import re
from pathlib import Path

import pytest
import vllm
from vllm.config import LoRAConfig, VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_coordinator import UnitaryKVCacheCoordinator
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from tests.vllm import engines
from tests.vllm.encoder import engine as encoder
from xferkit import ConfigError
from xferkit.vllm import internals

pytestmark = pytest.mark.vllm

# The class that has each owner's members here. Real workers start in the tests of real servers.
OWNERS = {
    "VllmConfig": VllmConfig,
    "EngineCore": EngineCore,
    "Executor": engines.Ranks,
    "Scheduler": Scheduler,
    "KVCacheCoordinator": UnitaryKVCacheCoordinator,
    "KVCacheManager": KVCacheManager,
    "BlockPool": BlockPool,
    "FreeKVCacheBlockQueue": FreeKVCacheBlockQueue,
    "MambaManager": MambaManager,
    "Request": Request,
    "Worker": engines.Rank,
    "ModelRunner": engines.Runner,
    "WorkerLoRAManager": engines.Adapters,
    "Model": engines.OneWeight,
    "SupportsMultiModal": encoder.Model,
    "SingleWriterShmObjectStorage": internals.SingleWriterShmObjectStorage,
    "Attention": engines.Attention,
}
EVERY = [(owner, name) for owner, names in internals.INTERNALS.items() for name in names]
ABSENT = object()


class Renamed:
    """A member that vLLM still uses, but that xferkit does not find."""

    def __init__(self, owner, name):
        self._name, self._real = name, inspect.getattr_static(owner, name, ABSENT)

    def __get__(self, instance, owner):
        if inspect.currentframe().f_back.f_globals["__name__"].startswith("xferkit"):
            raise AttributeError(self._name)
        found = vars(instance).get(self._name, ABSENT) if instance is not None else ABSENT
        if found is not ABSENT:
            return found
        return self._real.__get__(instance, owner) if hasattr(self._real, "__get__") else self._real

    def __set__(self, instance, value):
        vars(instance)[self._name] = value


@pytest.fixture
def start_both(start, tmp_path):
    """Starts engines that between them need every internal."""
    (tmp_path / "model.safetensors").touch()
    memory = {"storage": "memory", "memory": {"directory": str(tmp_path), "capacity": "8MiB"}}

    def change(config):
        config.lora_config, config.model_config.model = LoRAConfig(), str(tmp_path)

    def start_both():
        start(memory | {"weights_id": None}, change=change)
        encoder.Engine(encoder.vllm_config("ec_both", **memory)).close()

    return start_both


@pytest.mark.parametrize(("owner", "name"), EVERY)
def test_start_up_names_one_that_is_missing(start_both, monkeypatch, owner, name):
    if owner == "hints":  # A module has no descriptors.
        monkeypatch.delattr(internals.hints, name)
    else:
        monkeypatch.setattr(OWNERS[owner], name, Renamed(OWNERS[owner], name), raising=False)
    with pytest.raises(ConfigError, match=f"has no {owner}.{name}, which xferkit needs to "):
        start_both()


@pytest.mark.parametrize("caller", ["EngineCore", "WorkerBase"])
def test_start_up_names_a_caller_that_is_missing(start_both, monkeypatch, caller):
    monkeypatch.setattr(internals, caller, type(caller, (), {}))
    with pytest.raises(ConfigError, match=f"has no {caller} among the connector's callers"):
        start_both()


@pytest.fixture
def pretend_version(monkeypatch):
    def pretend(minor):
        monkeypatch.setattr(internals, "VERSION", (0, minor))
        monkeypatch.setattr(vllm, "__version__", f"0.{minor}.0")
        internals.check_version.cache_clear()

    yield pretend
    internals.check_version.cache_clear()


def test_an_older_vllm_is_refused(start_both, pretend_version):
    pretend_version(34)
    with pytest.raises(ConfigError, match=r"supports vLLM 0.35 and 0.36, and this is 0.34.0"):
        start_both()


def test_a_newer_vllm_is_said_to_be_untested(pretend_version, monkeypatch):
    said = []
    monkeypatch.setattr(internals.log, "warning", lambda text, *values: said.append(text % values))
    pretend_version(36)
    internals.check_version()
    assert not said
    pretend_version(37)
    internals.check_version()
    assert said[0].startswith("vLLM 0.37.0 is untested")


def test_no_other_module_patches_vllm_or_searches_the_stack():
    folder = Path(internals.__file__).parent
    pattern = re.compile(r"setattr\(|walk_stack|currentframe|_getframe|SLF001")
    found = [path.name for path in folder.rglob("*.py") if pattern.search(path.read_text())]
    assert found == ["internals.py"]
