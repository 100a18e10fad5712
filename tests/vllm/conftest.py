import importlib.util

import pytest

from tests.vllm.servers import Server

# Without vLLM these files cannot even be imported. `pytest -m vllm` then runs nothing, and fails.
if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]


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
