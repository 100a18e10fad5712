import pytest


@pytest.fixture
def start():
    from tests.vllm.encoder.engine import Engine, vllm_config

    engines = []

    def start(role, ranks=1, *, edit=None, engine=None, **extra):
        config = vllm_config(role, ranks, **extra)
        if edit:
            edit(config)
        engines.append(Engine(config, **(engine or {})))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def store(tmp_path):
    return {"storage": "file", "file": {"path": str(tmp_path / "store")}}
