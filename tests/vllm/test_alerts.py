"""The alerts whose faults need vLLM's scheduler. tests/docs/test_alerts.py has the others."""

import pytest

from tests.docs.exporter import Endpoint, check_alerts
from tests.vllm.engines import BLOCK, run
from tests.vllm.kv.stores import PUSHING, damage, loaded, paths, skipped
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

MINUTES = 9


def watch(engine, config):
    """An endpoint that gets the engine's stats, as vLLM's server would."""
    endpoint, step = Endpoint(config), engine.core.step_fn

    def step_and_export():
        result = step()
        for outputs in (result[0] or {}).values():
            if outputs.scheduler_stats:
                endpoint.step(outputs.scheduler_stats.kv_connector_stats)
        return result

    engine.core.step_fn = step_and_export
    return endpoint


@pytest.mark.parametrize("expected", [[], ["LoadsFailing", "Damage"]])
def test_loads_that_fail_after_their_lookup(start, tmp_path, expected):
    config = {"file": {"path": str(tmp_path / "store")}, "helpers": False}
    engine = start(config)
    endpoint, scrapes = watch(engine, config), []
    for minute in range(MINUTES):
        scrapes.append(endpoint.text())
        skipped(engine, tokens := prompt(4 * BLOCK + 1, minute))
        if expected:
            damage(paths(config)[0])
        assert (loaded(engine, tokens) < 4 * BLOCK) == bool(expected)
    check_alerts(scrapes, expected, tmp_path)


@pytest.mark.parametrize(
    ("fault", "of_prefill", "of_decode"),
    [
        (None, [], []),
        ("decode never asks", ["HandoffsFailing"], []),
        ("prefill is not among the peers", ["HandoffsFailing"], ["HandoffsFailing"]),
        ("prefill has died", [], ["HandoffsFailing", "LoadsFailing"]),
    ],
)
def test_handoffs_that_fail(start, tmp_path, fault, of_prefill, of_decode):
    config = PUSHING | {"handoff_timeout": 0.05 if fault else 30}
    peers = {"peers": ["127.0.0.2"]} if fault == "prefill is not among the peers" else {}
    engines = producer, consumer = start(config), start(config | peers)
    endpoints, scrapes, params = [watch(one, config) for one in engines], [], None
    for minute in range(MINUTES):
        scrapes.append([one.text() for one in endpoints])
        tokens = prompt(40, minute)
        if producer in engines:
            answer = producer.add(tokens, 1, {"do_remote_decode": True})
            run(producer, until=lambda answer=answer: answer.reason)
            params = answer.params
        if fault == "prefill has died" and producer in engines:
            producer.scheduler.connector._half.disconnect()
            engines = (consumer,)
        if fault != "decode never asks":
            consumer.add(tokens, 1, params)
        run(*engines)
    for own, expected in zip(zip(*scrapes, strict=True), (of_prefill, of_decode), strict=True):
        check_alerts(own, expected, tmp_path)
