import contextlib
import importlib.util

import pytest

from tests.vllm.servers import Server, kv_config

# Without vLLM these files cannot even be imported. `pytest -m vllm` then runs nothing, and fails.
if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def _configured_log():
    """vLLM would otherwise do this in the first test, and take pytest's handler off its logger."""
    from vllm.config.logging import LoggingConfig
    from vllm.logger import configure_logging_if_needed

    configure_logging_if_needed(LoggingConfig())


def _servers(folder):
    started = []

    def serve(*arguments, **keywords):
        started.append(Server(folder / f"server-{len(started)}.log", *arguments, **keywords))
        return started[-1]

    try:
        yield serve
    finally:
        for server in started:
            server.kill()


@pytest.fixture
def serve(tmp_path):
    """Starts `vllm serve` without waiting for it, so that several start side by side."""
    yield from _servers(tmp_path)


@pytest.fixture(scope="module")
def serve_for_module(tmp_path_factory):
    yield from _servers(tmp_path_factory.mktemp("servers"))


@pytest.fixture
def start():
    """Makes engines of `engines.py`, each with the connector config given."""
    from tests.vllm.engines import Engine, Model

    with contextlib.ExitStack() as stack:

        def start(config, model=Model(), *, kv=None, **keywords):  # noqa: B008
            kv = kv or kv_config(**{"weights_id": "w", "pool_size": "8MiB"} | config)
            return stack.enter_context(contextlib.closing(Engine(kv, model, **keywords)))

        yield start
